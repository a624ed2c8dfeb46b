"""The same ddpm.py on 2-D points, as an interactive page: python toy.py, then open toy.html"""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageChops, ImageFilter, ImageOps
from torch import Tensor, nn

from nanoddpm import ddpm, sample
from nanoddpm.algorithms import ideal
from nanoddpm.inputs import images
from nanoddpm.system import cli, files

SEED = 0  # the same shape always gives the same page

# The dataset
DATASET_SIZE = 100_000  # points; too many for the network to memorize
SHAPE_RADIUS = 2  # half the longer side, which gives the points about the noise's unit variance
CURVE_THICKNESS = 0.05  # the standard deviation of the points around a curve
CLASS_COUNT = 3  # every shape is split into this many classes, for guidance to choose from
NO_CLASS = CLASS_COUNT  # the label of the unconditional model
CURVES: dict[str, Callable[[Tensor], tuple[Tensor, Tensor]]] = {  # u in [0, 1] -> radius, angle
    "spiral": lambda u: (0.3 + 1.7 * u.sqrt(), 3.5 * math.pi * u.sqrt()),
    "ring": lambda u: (torch.full_like(u, 2), 2 * math.pi * u),
    "flower": lambda u: (1.4 + 0.6 * (10 * math.pi * u).cos(), 2 * math.pi * u),
}

# A drawing. Lengths are in pixels of the resized image, and contrasts are out of 255.
IMAGE_SIZE = 1024  # a thin line would fade in a smaller image
BLUR_RADIUS = 8  # wider than a pen's line, narrower than a soft shadow
MIN_CONTRAST = 10  # above JPEG artifacts
NOISE_MULTIPLE = 3  # of the median contrast, which measures sensor noise
MARGIN_FRACTION = 0.1  # of the image on each side, where a scanner's or a page's edge can be
MAX_MARGIN_COVERAGE = 0.7  # of a margin's length; a tightly cropped circle covers 0.6
MIN_PIXEL_COUNT = 500  # of the foreground; fewer are only specks
CONTRAST_RANK = 250  # the drawing's contrast is the 250th highest, since a speck has fewer pixels
MIN_CONTRAST_FRACTION = 0.26  # of the drawing's contrast; less is ruled paper or a line's halo
NEIGHBOR_DISTANCE = 200  # within which density is measured; wider than the gaps in a drawing
DENSITY_SAMPLE_COUNT = 100  # pixels to measure it against, which bounds the memory
MIN_DENSITY_FRACTION = 0.15  # of the median density; less is an isolated speck
OUTLIER_FRACTION = 0.02  # of the points on each side do not affect the scale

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
GUIDANCE_STEP_COUNT = 50  # fewer than T, since the section samples 45 times
REFERENCE_POINT_COUNT = 7200  # stand for the shape when distances to it are measured
SVG_UNITS = 100  # per unit of a plot; rounding to these keeps the page small

Frame = dict[str, Any]  # one position of a slider; page.html lists its keys
Section = dict[str, list[Frame]]  # by the values of the checked radio buttons, joined by commas


def find_foreground(image: Image.Image) -> Tensor:
    """Return the (N, 2) rows and columns where an RGBA image differs from a blurred copy."""
    # Premultiplied alpha is a fourth channel, and zeroes the colors of transparent pixels.
    image = ImageOps.contain(image, (IMAGE_SIZE, IMAGE_SIZE)).convert("RGBa")
    background = image.filter(ImageFilter.GaussianBlur(BLUR_RADIUS))
    contrast = np.asarray(ImageChops.difference(image, background)).max(axis=2)  # (H, W)
    contrast[contrast < MIN_CONTRAST + NOISE_MULTIPLE * np.median(contrast)] = 0
    for rotation, side in enumerate(["top", "right", "bottom", "left"]):
        rotated = np.rot90(contrast, rotation)  # a view, with this side on top
        margin = rotated[: int(MARGIN_FRACTION * len(rotated))]
        if margin.any(axis=0).sum() > MAX_MARGIN_COVERAGE * margin.shape[1]:
            print(f"ignoring the {side} margin as a page's edge; pad the image to keep it")
            margin[:] = 0
    drawing_contrast = np.sort(contrast, axis=None)[-CONTRAST_RANK:].min(initial=255)
    pixels = torch.tensor(np.argwhere(contrast > MIN_CONTRAST_FRACTION * drawing_contrast)).float()
    # A speck has far fewer foreground pixels near it than a line has.
    neighbors = pixels[:: len(pixels) // DENSITY_SAMPLE_COUNT + 1]
    density = (torch.cdist(pixels, neighbors) < NEIGHBOR_DISTANCE).sum(dim=1)  # (N,)
    return pixels[density > MIN_DENSITY_FRACTION * density.median()]


def sample_shape(name: str, count: int = DATASET_SIZE) -> tuple[Tensor, Tensor]:
    """Return up to `count` 2-D points on a curve or an image's drawing, and their labels."""
    if name in CURVES:
        u = torch.rand(count)
        radius, angle = CURVES[name](u)
        points = radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)
        return points + CURVE_THICKNESS * torch.randn(count, 2), (u * CLASS_COUNT).long()
    if not Path(name).exists():
        raise cli.InputError(f"--shape {name} is not an image file or one of {', '.join(CURVES)}")
    foreground = find_foreground(images.open_image(name, IMAGE_SIZE))
    if len(foreground) < MIN_PIXEL_COUNT:
        raise cli.InputError(f"--shape {name} has no drawing, or one too small for the image")
    rows, columns = foreground[torch.randint(len(foreground), (count,))].T
    points = torch.stack([columns, -rows], dim=1) + torch.rand(count, 2)  # y points up
    low, high = points.quantile(torch.tensor([OUTLIER_FRACTION, 1 - OUTLIER_FRACTION]), dim=0)
    points = SHAPE_RADIUS * (2 * points - low - high) / (high - low).max()
    points = points[points.abs().amax(dim=1) < ARROW_GRID_RADIUS]  # drop outliers beyond the plot
    rank = points[:, 0].argsort().argsort()  # equal classes, from left to right
    return points, rank * CLASS_COUNT // len(points)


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


def train_network(diffusion: ddpm.Diffusion, points: Tensor, labels: Tensor) -> MLP:
    """Train an MLP on (N, 2) points and their (N,) class labels (Ho, Algorithm 1)."""
    network = MLP()
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    for step in range(TRAINING_STEPS):
        indices = torch.randint(len(points), (BATCH_SIZE,))  # line 2
        is_dropped = torch.rand(BATCH_SIZE) < CONDITION_DROPOUT
        label = labels[indices].masked_fill(is_dropped, NO_CLASS)
        loss = diffusion.loss(network, points[indices], label=label)  # lines 3 to 5
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / TRAINING_STEPS)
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
    return [x, *sample.SAMPLERS[sampler](diffusion, denoise, x, times, noise)]


def get_chamfer_distance(x: Tensor, points: Tensor) -> float:
    """Score samples by nearest neighbors both ways, so that outliers and gaps both count."""
    distances = torch.cdist(x, points[:REFERENCE_POINT_COUNT])
    return (distances.amin(dim=1).mean() + distances.amin(dim=0).mean()).item()


# ---- The page's four sections. Each maps a choice of its radio buttons to a list of frames. ----


def create_frame(caption: str, **layers: Tensor) -> Frame:
    """Return a plot's frame. Its layers are `points` and `dataset` (N, 2), and `arrows` (N, 4)."""
    coordinates = {name: (SVG_UNITS * x).round().int().tolist() for name, x in layers.items()}
    return {"caption": caption, **coordinates}


def build_forward_section(diffusion: ddpm.Diffusion, points: Tensor, labels: Tensor) -> Section:
    """Add the same noise to the same points at each timestep."""
    x0 = points[:PLOT_POINT_COUNT]
    eps = torch.randn_like(x0)
    frames = []
    for t in range(0, diffusion.T + 1, TIMESTEP_STRIDE):
        frame = create_frame(f"t = {t}", points=diffusion.q_sample(x0, t, eps))
        frame["classes"] = labels[:PLOT_POINT_COUNT].tolist()
        frames.append(frame | {"step": t, "alpha_bar": diffusion.alpha_bar[t].item()})
    return {"": frames}


def build_reverse_section(diffusion: ddpm.Diffusion, network: MLP, points: Tensor) -> Section:
    """Run the ancestral sampler with each denoiser, and show its -eps on a grid of arrows."""
    denoisers: dict[str, ddpm.Denoiser] = {
        "trained": diffusion.denoiser(network),
        "ideal": partial(ideal.estimate_x0, diffusion, points[:IDEAL_EXAMPLE_COUNT]),
    }
    axis = torch.linspace(-ARROW_GRID_RADIUS, ARROW_GRID_RADIUS, ARROW_GRID_SIZE)
    grid = torch.cartesian_prod(axis, axis)
    section: Section = {name: [] for name in denoisers}
    for name, denoise in denoisers.items():
        trajectory = sample_trajectory(diffusion, denoise, "ddpm", diffusion.T)
        for t in range(0, diffusion.T + 1, TIMESTEP_STRIDE):
            arrow_t = max(t, 1)  # at t = 0 there is no noise to predict
            eps = diffusion.convert(grid, arrow_t, denoise(grid, arrow_t), "x0", "eps")
            length = torch.linalg.vector_norm(eps, dim=1, keepdim=True)
            arrows = torch.cat([grid, -MAX_ARROW_LENGTH * eps / (1 + length)], dim=1)
            x = trajectory[diffusion.T - t]
            section[name].append(create_frame(f"t = {t}", points=x, arrows=arrows))
    return section


def build_sampler_section(diffusion: ddpm.Diffusion, network: MLP, points: Tensor) -> Section:
    """Run each sampler with few steps, and score its last frame."""
    section = {}
    for sampler, steps in product(sample.SAMPLERS, SAMPLER_STEP_COUNTS):
        *trajectory, x = sample_trajectory(diffusion, diffusion.denoiser(network), sampler, steps)
        frames = [create_frame(f"step {i} of {steps}", points=trajectory[i]) for i in range(steps)]
        last = create_frame(f"step {steps} of {steps}", points=x, dataset=points[:PLOT_POINT_COUNT])
        section[f"{sampler},{steps}"] = [*frames, last | {"score": get_chamfer_distance(x, points)}]
    return section


def build_guidance_section(diffusion: ddpm.Diffusion, network: MLP, points: Tensor) -> Section:
    """Sample each class with each guidance weight."""
    unconditional = diffusion.denoiser(network)
    section = {}
    for label in range(CLASS_COUNT):
        conditional = diffusion.denoiser(network, label=torch.tensor(label))
        frames = []
        for w in GUIDANCE_WEIGHTS:
            denoise = ddpm.apply_guidance(unconditional, conditional, w)
            x = sample_trajectory(diffusion, denoise, "ddpm", GUIDANCE_STEP_COUNT)[-1]
            frame = create_frame(f"w = {w}", points=x, dataset=points[:PLOT_POINT_COUNT])
            frame["classes"] = [label] * PLOT_POINT_COUNT
            frames.append(frame | {"w": w, "spread": x.var(dim=0).sum().sqrt().item()})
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
    score = get_chamfer_distance(points[-PLOT_POINT_COUNT:], points)
    text = {"example_count": str(IDEAL_EXAMPLE_COUNT), "dataset_score": f"{score:.3f}"}
    return files.encode_page("explainer.html", sections, **text)


@cli.handle_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(description=__doc__)
    shape_help = f"{', '.join(CURVES)}, or an image file of a drawing (default: %(default)s)"
    parser.add_argument("--shape", default="spiral", help=shape_help)
    torch.manual_seed(SEED)
    points, labels = sample_shape(parser.parse_args(argv).shape)
    diffusion = ddpm.Diffusion(ddpm.cosine_schedule(), predict="v")
    print(f"training for {TRAINING_STEPS} steps")
    network = train_network(diffusion, points, labels)
    page = render_page(diffusion, network, points, labels)
    print(f"wrote {files.write_output(Path('toy.html'), page)}")


if __name__ == "__main__":
    main()
