"""Generate images from a checkpoint: python sample.py --ckpt ema.pt"""

import os
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched

if __name__ == "__main__":  # torch's idle threads would spin, which wastes a busy machine's cores
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch
from PIL import Image
from torch import Tensor

from nanoddpm import checkpoint, data, ddpm, progress, requests
from nanoddpm.algorithms import composition, editing, solvers
from nanoddpm.inputs.images import Source
from nanoddpm.system import cli, devices
from nanoddpm.system.cli import define_flag as flag

# The departures from Ho's Algorithm 2. By default, `--preset baseline` has only the clipping.
STEPS = 20  # of the T timesteps; more gain little
TIMESTEP_POWER = 2.2  # spaces them closer together at low noise, where detail is generated
NOISELESS_SIGMA = 0.15  # no new noise from here down, as it would stay as grain; more dulls colors
EXTRAPOLATION = 0.75  # of the x0 estimate's last change; 0 gives plain images, and 1 harsh ones
CLUSTER_GUIDANCE = 0.5  # w toward a sample's cluster, without a prompt; at 1, strokes thicken
CLUSTER_GUIDANCE_END = 0.5  # of T; below it the layout is fixed, so the second call is saved
PROMPT_GUIDANCE = 2.0  # w: 0 is the conditional model itself, and more exaggerates the prompt
FEATURE_GUIDANCE = 1.0  # w for a prompt with local features, which reinforce themselves
MAX_X0 = 1  # the x0 estimate is clipped to +-this, the range of the pixels

SAMPLE_BATCH_SIZE = 20  # samples generated at once, which bounds the memory
RANDOM_SEED_COUNT = 1_000_000  # so that a printed seed is short enough to retype
SAMPLERS: dict[str, Callable[..., Iterator[Tensor]]] = {  # the choices of --sampler; add yours here
    "ddpm": ddpm.ancestral,
    "ddim": solvers.sample_ddim,
    "dpm++": solvers.sample_dpm_solver,
    "unipc": partial(solvers.sample_dpm_solver, use_corrector=True),
}


@dataclass(frozen=True)
class Request:
    """What to generate. Each field is the flag of the same name."""

    n: int = flag(10, "number of samples", (1, 1_000_000))
    seed: int = flag(0, "of the noise (default: random, or 0 in Python)", (0, cli.MAX_SEED))
    sampler: str = flag("ddpm", "of the reverse process", choices=SAMPLERS)
    steps: int | None = flag(None, f"of the reverse process (default: {STEPS})", (1, 10**8))
    eta: float | None = flag(None, "new noise in ddim (default: 0)", (0, 1))
    prompt: str | None = flag(None, "tokens to condition on; --words lists them")
    negative: str | None = flag(None, "tokens to guide away from")
    guidance: float | None = flag(None, f"w (default: up to {PROMPT_GUIDANCE})", (0, 50))
    init: Source | None = flag(None, "an image to edit", is_path=True)
    strength: float | None = flag(None, f"of the edit (default: {requests.STRENGTH})", (0, 1))
    mask: Source | None = flag(None, "white or erased where --init is regenerated", is_path=True)
    interpolate: bool = flag(False, "generate --n images on a path from sample 0 to sample 1")

    def __post_init__(self) -> None:
        cli.validate_flags(self)


@torch.no_grad()
def generate(
    model: checkpoint.Model, request: Request, observe: progress.Observer | None = None
) -> Iterator[Image.Image]:
    """Yield the samples (Ho, Algorithm 2). `observe(x, t, x0)` is called at every step."""
    requests.validate_request(cli.get_changed_fields(request), model)
    prompt = requests.read_prompt(model, request.prompt, request.negative, build_denoiser)
    edit, restore = requests.read_edit(model, request.init, request.mask, request.strength, prompt)
    sampler = model.student_sampler or SAMPLERS[request.sampler]
    sampler = partial(sampler, eta=request.eta) if request.eta else sampler
    # The baseline, a student and the oldest models come with a step count, and keep plain steps.
    model_steps = model.settings["steps"] if request.sampler == "ddpm" else None
    is_tuned = request.sampler == "ddpm" and not model_steps  # by the constants above
    start_timestep = edit.start_timestep if edit else model.diffusion.T
    steps = min(request.steps or model_steps or STEPS, start_timestep)
    times = ddpm.timesteps(start_timestep, steps, TIMESTEP_POWER)

    def prepare_batch(indices: Sequence[int]) -> tuple[Tensor, ddpm.Denoiser, ddpm.NoiseSource]:
        uniform = devices.sample_uniform(request.seed, indices)
        cluster = requests.sample_cluster(model, prompt, uniform, edit)  # (B, clusters), one-hot
        noise = devices.create_noise_source(request.seed, indices, model.shape, model.device)
        return cluster, build_denoiser(model, prompt, cluster, request.guidance), noise

    for indices in batched(range(request.n), SAMPLE_BATCH_SIZE):
        if request.interpolate:
            cluster, denoise, noise = editing.interpolate(prepare_batch, indices, request.n)
        else:
            cluster, denoise, noise = prepare_batch(indices)
        diffusion = model.get_diffusion(cluster, NOISELESS_SIGMA if is_tuned else 0)
        x = noise()  # line 1: (B, C, H, W)
        if edit:
            x = diffusion.q_sample(edit.x0, start_timestep, x)
            denoise = edit.constrain_denoiser(denoise)
        denoise = progress.observe_denoiser(denoise, observe) if observe else denoise
        denoise = solvers.extrapolate_estimates(denoise, times, EXTRAPOLATION if is_tuned else 0)
        with devices.use_full_precision():
            for x in sampler(diffusion, denoise, x, times, noise):  # lines 2 to 5  # noqa: B020
                if not x.isfinite().all():
                    raise cli.InputError("the samples are not finite; check the model's schedule")
        yield from map(restore, data.convert_to_images(x, model.constraints))  # line 6


def build_denoiser(
    model: checkpoint.Model, prompt: composition.Prompt, cluster: Tensor, w: float | None = None
) -> ddpm.Denoiser:
    """Return `denoise(x, t) -> x0`, guided toward the prompt, or without one toward the cluster."""

    def condition(tokens: composition.Tokens = (), has_cluster: bool = True) -> ddpm.Denoiser:
        labels = model.encode_labels(tokens, cluster * has_cluster)
        return model.diffusion.denoiser(model.full_image_network, labels=labels)  # blends windows

    if model.student_sampler:  # a student has learned its teacher's guidance
        w = 0
    if prompt.tokens or prompt.negative:
        w = (FEATURE_GUIDANCE if prompt.features else PROMPT_GUIDANCE) if w is None else w
        can_occur = model.can_occur(prompt.negative, cluster)
        denoise = composition.compose_denoiser(model.diffusion, prompt, condition, w, can_occur)
    else:
        w = (CLUSTER_GUIDANCE if len(model.centroids) else 0) if w is None else w
        min_t = round(CLUSTER_GUIDANCE_END * model.diffusion.T)
        denoise = ddpm.apply_guidance(condition(has_cluster=False), condition(), w, min_t)
    return lambda x, t: denoise(x, t).clamp(-MAX_X0, MAX_X0)


@cli.handle_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--ckpt", metavar="FILE", help="the ema.pt that train.py wrote")
    source.add_argument("--ideal", metavar="DIR", help="sample from a dataset's ideal denoiser")
    parser.add_argument("--out", default="samples", metavar="DIR", help="(default: samples)")
    parser.add_fields(Request)
    parser.add_argument("--window", type=int, help="rows that --ideal sees at once (default: all)")
    parser.add_argument("--clusters", type=int, help="of --ideal (default: as in train.py)")
    parser.add_argument("--device", default="auto", help=cli.DEVICE_HELP)
    parser.add_argument("--gif", action="store_true", help="also animate x_t and its x0 estimate")
    parser.add_argument("--words", action="store_true", help="list the model's tokens, and exit")
    args = parser.parse_args(argv)
    flags = {name: value for name, value in vars(args).items() if hasattr(Request, name)}
    request = replace(Request(seed=random.randrange(RANDOM_SEED_COUNT)), **flags)
    if args.words and (flags or args.gif):
        parser.error("--words generates nothing, so it takes only --ckpt")
    if args.ideal is None and (args.window, args.clusters) != (None, None):
        parser.error("--window and --clusters need --ideal; a checkpoint has its own")
    device = devices.find_device(args.device)
    if args.ideal is None:
        model = checkpoint.load(args.ckpt, device)
    else:
        model = requests.build_ideal_model(args.ideal, args.window, args.clusters, device)
    if args.words:
        print(" ".join(model.vocabulary) or "this model has no tokens")
        return
    writer = progress.SampleWriter(args.out, model.diffusion.T)
    samples = generate(model, request, writer.observe if args.gif else None)
    typed_flags = cli.format_flags(request, flags)
    writer.write(samples, seed=str(request.seed), prompt=request.prompt or "", flags=typed_flags)


if __name__ == "__main__":
    main()
