"""The same ddpm.py on 2-D points, as an interactive page: python toy.py, then open toy.html"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from nanoddpm import ddpm
from nanoddpm.algorithms import ideal, solvers
from nanoddpm.utils import cli, drawings, files, images, pages
from nanoddpm.utils.errors import InputError, handle_cli_errors

SEED = 0  # the same shape always gives the same page

# The dataset
DATASET_SIZE = 100_000  # points; too many for the network to memorize
SHAPE_RADIUS = 2  # the largest coordinate, which gives the points about the noise's unit variance
CURVE_THICKNESS = 0.05  # the standard deviation of the points around a curve
CLASS_COUNT = 3  # every shape is split into this many classes, for guidance to choose from
NO_CLASS = CLASS_COUNT  # the label of the unconditional model
CURVES: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {  # u in [0, 1] -> radius, angle
    "spiral": lambda u: (0.3 + 1.7 * u.sqrt(), 3.5 * math.pi * u.sqrt()),
    "ring": lambda u: (torch.full_like(u, 2), 2 * math.pi * u),
    "flower": lambda u: (1.4 + 0.6 * (10 * math.pi * u).cos(), 2 * math.pi * u),
}

# The network and its training, sized to take under a minute on one CPU core
HIDDEN_DIM = 128
HIDDEN_LAYER_COUNT = 3
FREQUENCIES = (1, 2, 4, 8)  # of the inputs' sines and cosines, which let an MLP fit thin lines
TRAINING_STEPS = 4000
BATCH_SIZE = 512
LEARNING_RATE = 5e-3  # at the first step; it falls linearly to 0, so no EMA is needed
CONDITION_DROPOUT = 0.5  # three of the page's four sections use only the unconditional model

# The page, sized to stay under 5 MB
PLOT_POINT_COUNT = 900  # in each frame
TIMESTEP_STRIDE = 4  # between frames
ARROW_GRID_SIZE = 15  # arrows along each side of the plot
ARROW_GRID_RADIUS = 2.9  # just inside the plot
MAX_ARROW_LENGTH = 1 / 3  # less than the grid's spacing
IDEAL_EXAMPLE_COUNT = 30  # few enough to see that the ideal denoiser only copies
SAMPLER_STEP_COUNTS = (5, 10, 25)  # few enough for the samplers to differ
GUIDANCE_WEIGHTS = tuple(index / 2 for index in range(15))  # w from 0 to 7
GUIDANCE_STEP_COUNT = 50
REFERENCE_POINT_COUNT = 7200  # stand for the shape when distances to it are measured
OFF_SHAPE_DISTANCE = 0.1  # twice CURVE_THICKNESS


def sample_shape(name: str, count: int = DATASET_SIZE) -> tuple[Tensor, Tensor]:
    """Return (count, 2) points on a curve or on an image's drawing, and their class labels."""
    if name in CURVES:
        u = torch.rand(count)
        radius, angle = CURVES[name](u)
        points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
        return points + CURVE_THICKNESS * torch.randn(count, 2), (u * CLASS_COUNT).long()
    if not Path(name).exists():
        raise InputError(f"--shape {name} is neither an image file nor one of {', '.join(CURVES)}")
    ink = torch.from_numpy(drawings.find_ink(images.open_image(name, drawings.MAX_IMAGE_SIZE)))
    if len(ink) == 0:
        raise InputError(f"--shape {name} has no drawing: no pixel differs from the background")
    rows, columns = ink[torch.randint(len(ink), (count,))].T
    points = torch.stack([columns, -rows], dim=1) + torch.rand(count, 2)  # y points up
    low, high = points.aminmax(dim=0)
    points = SHAPE_RADIUS * (2 * points - low - high) / (high - low).max()
    rank = points[:, 0].argsort().argsort()  # equal classes, from left to right
    return points, rank * CLASS_COUNT // count


class MLP(nn.Module):
    """The network for points, with the U-Net's signature. Its only conditioning is `label`."""

    def __init__(self) -> None:
        super().__init__()
        self.input_layer = nn.Linear(3 * (1 + 2 * len(FREQUENCIES)), HIDDEN_DIM)
        self.label_embedding = nn.Embedding(CLASS_COUNT + 1, HIDDEN_DIM)
        self.layers = nn.Sequential()
        for output_dim in [HIDDEN_DIM] * HIDDEN_LAYER_COUNT + [2]:
            self.layers.extend([nn.SiLU(), nn.Linear(HIDDEN_DIM, output_dim)])

    def forward(self, x: Tensor, t: Tensor, **conditioning: Tensor) -> Tensor:
        label = conditioning.get("label", torch.tensor(NO_CLASS))
        # The square root spreads out the low timesteps, where the prediction changes fastest.
        time = SHAPE_RADIUS * (t[:, None] / ddpm.T).sqrt()
        inputs = torch.cat([x, time], dim=1)  # (B, 3)
        angles = torch.cat([frequency * inputs for frequency in FREQUENCIES], dim=1)
        features = torch.cat([inputs, angles.sin(), angles.cos()], dim=1)
        return self.layers(self.input_layer(features) + self.label_embedding(label))  # (B, 2)


def train_network(
    diffusion: ddpm.Diffusion, points: Tensor, labels: Tensor, steps: int = TRAINING_STEPS
) -> MLP:
    """Train an MLP on (N, 2) points and their (N,) class labels (Ho, Algorithm 1)."""
    network = MLP()
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    for step in range(steps):
        indices = torch.randint(len(points), (BATCH_SIZE,))  # line 2
        is_dropped = torch.rand(BATCH_SIZE) < CONDITION_DROPOUT
        label = labels[indices].masked_fill(is_dropped, NO_CLASS)
        loss = diffusion.loss(network, points[indices], label=label)  # lines 3 to 5
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return network


@torch.no_grad()
def sample_trajectory(
    diffusion: ddpm.Diffusion, denoise: ddpm.Denoiser, sampler: str, steps: int
) -> list[Tensor]:
    """Return x before and after each step. Every call uses the same noise, for comparison."""
    noise = partial(torch.randn, PLOT_POINT_COUNT, 2, generator=torch.Generator().manual_seed(SEED))
    x = noise()
    times = ddpm.timesteps(diffusion.T, steps)
    return [x, *solvers.SAMPLERS[sampler](diffusion, denoise, x, times, noise)]


def get_nearest_distances(x: Tensor, reference: Tensor) -> Tensor:
    """Return the distance from each point of x to the nearest reference point."""
    return torch.cdist(x, reference).amin(dim=1)


def get_chamfer_distance(x: Tensor, points: Tensor) -> float:
    """Score samples by nearest neighbors both ways, so that outliers and gaps both count."""
    reference = points[:REFERENCE_POINT_COUNT]
    distance = get_nearest_distances(x, reference).mean()
    return (distance + get_nearest_distances(reference, x).mean()).item()


def describe_outliers(x: Tensor, points: Tensor) -> str:
    distances = get_nearest_distances(x, points[:REFERENCE_POINT_COUNT])
    return f"{(distances > OFF_SHAPE_DISTANCE).float().mean():.1%} off the shape"


# ---- The page's four sections. Each maps a choice of its radio buttons to a list of frames. ----


def build_forward_section(
    diffusion: ddpm.Diffusion, points: Tensor, labels: Tensor
) -> pages.Section:
    """Add the same noise to the same points at each timestep."""
    x0 = points[:PLOT_POINT_COUNT]
    eps = torch.randn_like(x0)
    frames = []
    for t in range(0, diffusion.T + 1, TIMESTEP_STRIDE):
        frame = pages.create_frame(f"t = {t}", points=diffusion.q_sample(x0, t, eps))
        frame["classes"] = labels[:PLOT_POINT_COUNT].tolist()
        frame["step"] = t
        frame["alpha_bar"] = diffusion.alpha_bar[t].item()
        frames.append(frame)
    return {"": frames}


def build_reverse_section(diffusion: ddpm.Diffusion, network: MLP, points: Tensor) -> pages.Section:
    """Run the ancestral sampler with each denoiser, and show its -eps on a grid of arrows."""
    denoisers: dict[str, ddpm.Denoiser] = {
        "trained": diffusion.denoiser(network),
        "ideal": partial(ideal.estimate_x0, diffusion, points[:IDEAL_EXAMPLE_COUNT]),
    }
    axis = torch.linspace(-ARROW_GRID_RADIUS, ARROW_GRID_RADIUS, ARROW_GRID_SIZE)
    grid = torch.cartesian_prod(axis, axis)
    section: pages.Section = {name: [] for name in denoisers}
    for name, denoise in denoisers.items():
        trajectory = sample_trajectory(diffusion, denoise, "ddpm", diffusion.T)
        for t in range(0, diffusion.T + 1, TIMESTEP_STRIDE):
            arrow_t = max(t, 1)  # at t = 0 there is no noise to predict
            eps = diffusion.convert(grid, arrow_t, denoise(grid, arrow_t), "x0", "eps")
            length = torch.linalg.vector_norm(eps, dim=1, keepdim=True)
            arrows = torch.cat([grid, -MAX_ARROW_LENGTH * eps / (1 + length)], dim=1)
            x = trajectory[diffusion.T - t]
            section[name].append(pages.create_frame(f"t = {t}", points=x, arrows=arrows))
    return section


def build_sampler_section(diffusion: ddpm.Diffusion, network: MLP, points: Tensor) -> pages.Section:
    """Run each sampler with few steps, and score its last frame."""
    section = {}
    for sampler in solvers.SAMPLERS:
        for steps in SAMPLER_STEP_COUNTS:
            trajectory = sample_trajectory(diffusion, diffusion.denoiser(network), sampler, steps)
            frames = [
                pages.create_frame(f"step {index} of {steps}", points=x)
                for index, x in enumerate(trajectory[:-1])
            ]
            x = trajectory[-1]
            caption = f"step {steps}: {describe_outliers(x, points)}"
            last_frame = pages.create_frame(caption, points=x, dataset=points[:PLOT_POINT_COUNT])
            last_frame["score"] = get_chamfer_distance(x, points)
            section[f"{sampler},{steps}"] = [*frames, last_frame]
    return section


def build_guidance_section(
    diffusion: ddpm.Diffusion, network: MLP, points: Tensor
) -> pages.Section:
    """Sample each class with each guidance weight."""
    unconditional = diffusion.denoiser(network)
    section = {}
    for label in range(CLASS_COUNT):
        conditional = diffusion.denoiser(network, label=torch.tensor(label))
        frames = []
        for w in GUIDANCE_WEIGHTS:
            denoise = ddpm.apply_guidance(unconditional, conditional, w)
            x = sample_trajectory(diffusion, denoise, "ddpm", GUIDANCE_STEP_COUNT)[-1]
            caption = f"w = {w}: {describe_outliers(x, points)}"
            frame = pages.create_frame(caption, points=x, dataset=points[:PLOT_POINT_COUNT])
            frame["classes"] = [label] * PLOT_POINT_COUNT
            frame["w"] = w
            frame["spread"] = x.var(dim=0).sum().sqrt().item()
            frames.append(frame)
        section[str(label + 1)] = frames
    return section


@torch.no_grad()
def render_page(diffusion: ddpm.Diffusion, network: MLP, points: Tensor, labels: Tensor) -> bytes:
    sections = [
        build_forward_section(diffusion, points, labels),
        build_reverse_section(diffusion, network, points),
        build_sampler_section(diffusion, network, points),
        build_guidance_section(diffusion, network, points),
    ]
    width, height = points.amax(dim=0) - points.amin(dim=0)
    return pages.render_page(
        "explainer.html",
        sections,
        example_count=str(IDEAL_EXAMPLE_COUNT),
        dataset_score=f"{get_chamfer_distance(points[-PLOT_POINT_COUNT:], points):.3f}",
        off_shape_distance=str(OFF_SHAPE_DISTANCE),
        width=f"{width:.1f}",
        height=f"{height:.1f}",
    )


@dataclass(frozen=True)
class ToyOptions:
    shape: str = cli.define_flag("spiral", f"{', '.join(CURVES)}, or an image file of a drawing")


@handle_cli_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(description=__doc__)
    parser.add_fields(ToyOptions)
    options = ToyOptions(**vars(parser.parse_args(argv)))
    torch.manual_seed(SEED)
    points, labels = sample_shape(options.shape)
    diffusion = ddpm.Diffusion(ddpm.cosine_schedule(), predict="v")
    print(f"training for {TRAINING_STEPS} steps")
    network = train_network(diffusion, points, labels, TRAINING_STEPS)
    page = render_page(diffusion, network, points, labels)
    print(f"wrote {files.write_output(Path('toy.html'), page)}")


if __name__ == "__main__":
    main()
