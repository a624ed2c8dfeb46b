"""Generate images from a checkpoint: python sample.py --ckpt ema.pt"""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import batched
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from nanoddpm import checkpoint, data, ddpm
from nanoddpm.algorithms import (
    clusters,
    composition,
    distillation,
    editing,
    solvers,
    variance,
)
from nanoddpm.algorithms.composition import Prompt, Tokens
from nanoddpm.utils import cli, devices, files, masks, outputs, requests, seeding
from nanoddpm.utils.cli import define_flag as flag
from nanoddpm.utils.errors import InputError, handle_cli_errors
from nanoddpm.utils.images import Source

OUTPUT_DIRECTORY = "samples"
ANCESTRAL_STEPS = 32  # of the ddpm sampler; more gain little
TIMESTEP_POWER = 1.5  # spaces the steps closer together at low noise, where detail is generated
SOLVER_STEPS = 20  # of the other samplers
PROMPT_GUIDANCE = 2.0  # w: 0 is the conditional model itself, and more exaggerates the prompt
FEATURE_GUIDANCE = 1.0  # w for a prompt with local features, which reinforce themselves
CLUSTER_GUIDANCE = 0.5  # w toward a sample's cluster, without a prompt; at 1, strokes thicken
STRENGTH = 0.4  # how far --init is noised: 0 is not at all, and 1 is all the way to T
SAMPLE_BATCH_SIZE = 20  # samples generated at once, which bounds the memory
RANDOM_SEED_COUNT = 1_000_000  # so that a printed seed is short enough to retype
PROBE_STEPS = 6  # of the samples that locate a token's feature; they need no detail


@dataclass(frozen=True)
class Request:
    """What to generate. Each field is the flag of the same name."""

    n: int = flag(10, "number of samples", (1, 1_000_000))
    seed: int = flag(
        0, "of the noise (default: random, and printed; in Python, 0)", (0, cli.MAX_SEED)
    )
    sampler: str = flag("ddpm", "of the reverse process", choices=solvers.SAMPLERS)
    steps: int | None = flag(
        None, f"(default: {ANCESTRAL_STEPS} for ddpm, else {SOLVER_STEPS})", (1, 10**8)
    )
    eta: float | None = flag(None, "new noise in ddim (default: 0)", (0, 1))
    prompt: str | None = flag(None, "tokens to condition on; --words lists them")
    negative: str | None = flag(None, "tokens to guide away from")
    guidance: float | None = flag(
        None, f"w (default: {FEATURE_GUIDANCE} or {PROMPT_GUIDANCE} with a prompt)", (0, 50)
    )
    init: Source | None = flag(None, "an image to edit")
    strength: float | None = flag(
        None, f"of the edit (default: {STRENGTH}; with a mask, 1)", (0, 1)
    )
    mask: Source | None = flag(None, "white or erased where --init is regenerated")
    interpolate: bool = flag(False, "generate --n images on a path from sample 0 to sample 1")

    def __post_init__(self) -> None:
        cli.validate_flags(self)


Observer = Callable[[Tensor, int, Tensor], None]  # called with x, t and the x0 estimate
SamplerInputs = tuple[ddpm.Diffusion, ddpm.Denoiser, ddpm.NoiseSource]


@torch.no_grad()
def generate(
    model: checkpoint.Model, request: Request, observe: Observer | None = None
) -> Iterator[Image.Image]:
    """Yield the samples, one by one (Ho, Algorithm 2).

    Unlike the paper's listing, this skips timesteps, clips the x0 estimate and applies guidance.
    """
    requests.validate_request(request, model.settings)
    sampler = select_sampler(model, request)
    prompt = read_prompt(model, request)
    edit, restore_kept_pixels = read_edit(model, request, prompt)
    start = edit.start if edit else model.diffusion.T
    times = ddpm.timesteps(start, min(get_step_count(model, request), start), TIMESTEP_POWER)

    for indices in batched(range(request.n), SAMPLE_BATCH_SIZE):
        prepare = prepare_interpolation if request.interpolate else prepare_batch
        diffusion, denoise, noise = prepare(model, request, prompt, edit, indices)
        x = noise()  # line 1: (B, C, H, W)
        if edit:
            x = diffusion.q_sample(edit.x0, start, x)
            denoise = edit.constrain_denoiser(denoise)
        if observe:
            denoise = observe_denoiser(denoise, observe)
        trajectory = sampler(diffusion, denoise, x, times, noise)  # by default, ddpm.ancestral
        with devices.use_full_precision():
            for x in trajectory:  # lines 2 to 5
                if not x.isfinite().all():
                    raise InputError("the samples are not finite; check the schedule and weights")
        images = data.convert_to_images(
            x, model.settings["palette"], model.settings["binary_alpha"]
        )
        yield from map(restore_kept_pixels, images)  # line 6


def select_sampler(model: checkpoint.Model, request: Request) -> Callable[..., Iterator[Tensor]]:
    if model.settings["student"]:  # a model that distill.py trained to need few steps
        fraction = model.settings["renoise_fraction"]
        return partial(distillation.sample_student, renoise_fraction=fraction)
    sampler = solvers.SAMPLERS[request.sampler]  # those of ddpm.SAMPLERS, and the fast ones
    return partial(sampler, eta=request.eta) if request.eta else sampler


def get_step_count(model: checkpoint.Model, request: Request) -> int:
    if request.sampler == "ddpm":
        return request.steps or model.settings["steps"] or ANCESTRAL_STEPS
    return request.steps or SOLVER_STEPS


def prepare_batch(
    model: checkpoint.Model,
    request: Request,
    prompt: Prompt,
    edit: editing.Edit | None,
    indices: Sequence[int],
) -> SamplerInputs:
    """Return what a sampler needs for these samples. Each depends on the seed and its index."""
    cluster = sample_cluster(model, prompt, edit, seeding.sample_uniform(request.seed, indices))
    denoise = ddpm.clip_denoiser(build_guided_denoiser(model, request, prompt, cluster))
    noise = seeding.create_noise_source(request.seed, indices, model.shape, model.device)
    return bind_variance(model, cluster), denoise, noise


def sample_cluster(
    model: checkpoint.Model, prompt: Prompt, edit: editing.Edit | None, uniform: Tensor
) -> Tensor:
    """Return a cluster that suits the request for each number in `uniform`, as one-hot (B, K)."""
    if len(model.centroids) == 0:
        return torch.zeros(len(uniform), 0)
    logits = composition.get_cluster_log_prior(
        model.settings["cooccurrence"], len(model.centroids), prompt.tokens, prompt.negative
    )
    if edit:
        logits += edit.get_cluster_log_likelihood(model.centroids)
    return clusters.sample_clusters(logits.softmax(dim=0), uniform)


def build_guided_denoiser(
    model: checkpoint.Model, request: Request, prompt: Prompt, cluster: Tensor
) -> ddpm.Denoiser:
    """Guide toward the prompt, or without one toward the cluster."""
    w = get_default_guidance(model, prompt) if request.guidance is None else request.guidance
    build_conditional = partial(build_denoiser, model, cluster)
    if prompt.tokens or prompt.negative:
        return composition.compose_denoiser(model.diffusion, prompt, build_conditional, w)
    return ddpm.apply_guidance(build_denoiser(model, 0 * cluster), build_conditional(), w)


def get_default_guidance(model: checkpoint.Model, prompt: Prompt) -> float:
    if model.settings["student"]:  # it has learned its teacher's guidance
        return 0
    if prompt.tokens or prompt.negative:
        return FEATURE_GUIDANCE if prompt.features else PROMPT_GUIDANCE
    return CLUSTER_GUIDANCE if len(model.centroids) else 0


def build_denoiser(model: checkpoint.Model, cluster: Tensor, tokens: Tokens = ()) -> ddpm.Denoiser:
    return model.diffusion.denoiser(bind_labels(model, cluster, tokens))


def bind_labels(model: checkpoint.Model, cluster: Tensor, tokens: Tokens = ()) -> ddpm.Network:
    """Return the network for full images, conditioned on the tokens and the clusters."""
    multi_hot = torch.zeros(len(cluster), len(model.vocabulary))
    multi_hot[:, list(tokens)] = 1
    labels = torch.cat([multi_hot, cluster], dim=1).to(model.device)
    return partial(model.full_image_network, labels=labels)


def bind_variance(model: checkpoint.Model, cluster: Tensor) -> ddpm.Diffusion:
    """Return the model's diffusion, with the network that any learned variance needs."""
    if isinstance(model.diffusion, variance.LearnedVariance):
        return replace(model.diffusion, variance_network=bind_labels(model, cluster))
    return model.diffusion


# ---- Prompts, edits, interpolation and animation ----


def read_prompt(model: checkpoint.Model, request: Request) -> Prompt:
    """Parse the tokens, and find their features in a few quick samples of each."""
    prompt = Prompt(
        requests.read_tokens(request.prompt, model.settings),
        requests.read_tokens(request.negative, model.settings),
    )

    def sample_probes(tokens: Tokens, count: int) -> Tensor:
        # The seed is fixed, so that a prompt's masks are the same in every request.
        probe = Request(seed=0, guidance=None if tokens else 0)
        cluster = sample_cluster(model, prompt, None, (torch.arange(count) + 0.5) / count)
        denoise = ddpm.clip_denoiser(build_guided_denoiser(model, probe, Prompt(tokens), cluster))
        noise = seeding.create_noise_source(probe.seed, range(count), model.shape, model.device)
        diffusion = bind_variance(model, cluster)
        times = ddpm.timesteps(diffusion.T, min(PROBE_STEPS, diffusion.T))
        with devices.use_full_precision():
            *_, x = select_sampler(model, probe)(diffusion, denoise, noise(), times, noise)
        return x

    return composition.locate_features(prompt, model.settings["cooccurrence"], sample_probes)


def read_edit(
    model: checkpoint.Model, request: Request, prompt: Prompt
) -> tuple[editing.Edit | None, Callable[[Image.Image], Image.Image]]:
    """Return any edit, and a function that restores the pixels that it keeps."""
    if request.init is None:
        return None, lambda image: image
    channels = model.shape[0]
    original, editable = masks.load_edit_input(request.init, request.mask, model.size, channels)
    strength = request.strength
    if strength is None:
        strength = STRENGTH if request.mask is None else 1
    editable = editable & (strength > 0)
    x0 = data.normalize(data.stack_images([original])[:, :channels]).to(model.device)
    strengths = editing.raise_strength(strength * torch.tensor(editable).to(x0), prompt.masks)
    restore = partial(masks.restore_kept_pixels, original=original, editable=editable)
    return editing.Edit(model.diffusion, x0, strengths), restore


def prepare_interpolation(
    model: checkpoint.Model,
    request: Request,
    prompt: Prompt,
    edit: editing.Edit | None,
    indices: Sequence[int],
) -> SamplerInputs:
    """Blend the noise and the denoiser, and so the cluster, of sample 0 into those of sample 1."""
    fractions = torch.tensor(indices) / (request.n - 1)
    prepare = partial(prepare_batch, model, request, prompt, edit)
    _, first, _ = prepare([0] * len(indices))
    _, last, _ = prepare([1] * len(indices))
    diffusion, _, _ = prepare(fractions.round().long().tolist())  # the nearer end's variance
    _, _, noise_pair = prepare([0, 1])
    noise = partial(editing.interpolate_noise, noise_pair, fractions)
    return diffusion, editing.interpolate_denoisers(first, last, fractions), noise


def observe_denoiser(denoise: ddpm.Denoiser, observe: Observer) -> ddpm.Denoiser:
    def observed_denoise(x: Tensor, t: ddpm.Timestep) -> Tensor:
        x0 = denoise(x, t)
        observe(x, int(t), x0)
        return x0

    return observed_denoise


@handle_cli_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--ckpt", metavar="FILE", help="the ema.pt that train.py wrote")
    source.add_argument("--ideal", metavar="DIR", help="sample from a dataset's ideal denoiser")
    parser.add_argument(
        "--out", metavar="DIR", help=f"for the samples (default: {OUTPUT_DIRECTORY})"
    )
    parser.add_fields(Request)
    parser.add_argument("--window", type=int, help="rows that --ideal sees at once (default: all)")
    parser.add_argument("--clusters", type=int, help="of --ideal (default: as in train.py)")
    parser.add_argument("--device", default="auto", help=cli.DEVICE_HELP)
    parser.add_argument("--gif", action="store_true", help="also animate x_t and its x0 estimate")
    parser.add_argument("--words", action="store_true", help="list the model's tokens, and exit")
    args = parser.parse_args(argv)
    flags = {f.name: getattr(args, f.name) for f in fields(Request) if hasattr(args, f.name)}
    if args.ckpt is not None and (args.window, args.clusters) != (None, None):
        parser.error("--window and --clusters need --ideal; a checkpoint has its own")
    if args.words and (flags or args.gif or args.out is not None):
        parser.error("--words generates nothing, so it takes only --ckpt")
    request = replace(Request(seed=random.randrange(RANDOM_SEED_COUNT)), **flags)

    device = devices.find_device(args.device)
    if args.ckpt is not None:
        model = checkpoint.load(args.ckpt, device)
    else:
        model = checkpoint.build_ideal_model(args.ideal, args.window, args.clusters, device)
    if args.words:
        print(" ".join(model.vocabulary) or "this model has no tokens")
        return

    directory = Path(OUTPUT_DIRECTORY if args.out is None else args.out)
    trajectory = outputs.TrajectoryFrames(model.diffusion.T, data.convert_to_images, data.grid)
    samples = generate(model, request, trajectory.observe if args.gif else None)
    text = {
        "seed": str(request.seed),
        "prompt": request.prompt or "",
        "flags": cli.format_flags(request, flags),
    }
    images, first_path = outputs.write_samples(samples, directory, SAMPLE_BATCH_SIZE, text)
    print(
        f"wrote {files.write_output(directory / 'grid.png', files.encode_png(data.grid(images)))}"
    )
    if args.gif:
        trajectory.add_frame(images[:SAMPLE_BATCH_SIZE], images[:SAMPLE_BATCH_SIZE])
        path = directory / f"walk-{first_path.stem}.gif"
        print(f"wrote {files.write_output(path, files.encode_gif(trajectory.frames))}")


if __name__ == "__main__":
    main()
