"""Distill a model into a student that samples in four network calls:
python distill.py --ckpt ema.pt --out fast.pt

Stop it at any time. The same command resumes from the last step.
"""

# A deterministic sampler is a function: every x on a trajectory leads to the same image. The
# teacher needs many calls to get there. The student learns to predict that end from any point of
# the trajectory, which makes it a consistency function (Song et al., arXiv 2303.01469, section 3).
# It is trained by regression on the teacher's trajectories (Luhman & Luhman, arXiv 2101.02388).

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanoddpm import checkpoint, ddpm, sample, train
from nanoddpm.algorithms import divergence, solvers
from nanoddpm.utils import cli, devices, files, logs, runs, seeding, storage
from nanoddpm.utils.errors import InputError, Interrupted, handle_cli_errors
from nanoddpm.utils.interrupts import Interrupt

STEPS = 1792  # with the teacher's trajectories, these take no longer than a default training run
LEARNING_RATE = 3e-3  # below that of training, since the student starts from the teacher's weights
EMBEDDING_LR_FACTOR = 1  # a rare token has too few examples to be learned again
LR_DECAY_FRACTION = 0.7  # most of the sharpness comes while the learning rate falls
STUDENT_CALL_COUNT = 4  # the student's default for sample.py's --steps
RENOISE_FRACTION = 0.35  # of T, for its second call: sigma 2 hides flaws but keeps the layout
TEACHER_STEP_COUNT = 8  # per trajectory; 12 steps, for fewer trajectories, are no better
BATCH_SIZE = 8  # images; their overlapping windows have about as many pixels as a training batch
TEACHER_BATCH_SIZE = 16  # trajectories that are generated at once
BATCHES_PER_ROUND = 8  # of trajectories, shuffled together; a stop signal may wait for one round
EXAMPLES_PER_TRAJECTORY = 4  # with many more, the student memorizes the trajectories' noise
PURE_NOISE_FRACTION = 1 / 4  # of the examples are at t = T, the first call and the hardest
PROMPT_INTERVAL = 2  # one batch in this many has prompts; the others are the default request
EXTRA_TOKEN_COUNT = 0.5  # in a prompt after its first token, on average; most prompts are short
EDGE_LOSS_WEIGHT = 8  # as in training, since a blurred edge costs little in the plain MSE
COLOR_LOSS_WEIGHT = 4  # likewise for a dull color
HUBER_THRESHOLD = 0.03  # an error below this, 4 of 255 levels, is penalized as its square
MIN_EPS_ALPHA_BAR = 0.01  # below this, converting eps to x0 multiplies its error by over 10
RESUME_SUFFIX = ".resume.pt"  # fast.pt has its state in fast.resume.pt
ROUND_STREAM = 1  # separates the seed of a round from that of a step


@dataclass(frozen=True)
class Batch:
    x: Tensor  # (B, C, H, W): points on the teacher's trajectories
    t: Tensor  # (B,)
    end: Tensor  # (B, C, H, W): the images at which those trajectories end
    labels: Tensor  # (B, label_count)


def distill(teacher_path: Path, out: Path, steps: int, seed: int, device: torch.device) -> None:
    """Train a student, or resume its training, and write it to `out`."""
    config = train.TrainingConfig(
        steps=steps,
        seed=seed,
        lr=LEARNING_RATE,
        lr_decay_fraction=LR_DECAY_FRACTION,
        embedding_lr_factor=EMBEDDING_LR_FACTOR,
    )
    if out.exists() or out.is_symlink():
        raise InputError(f"--out {out} exists; choose another name")
    teacher = load_teacher(teacher_path, device)

    # ---- The student, its EMA and the optimizer
    network = copy.deepcopy(teacher.network).train()
    ema = copy.deepcopy(teacher.network)
    optimizer = train.build_optimizer(network, config, device)
    # The student keeps the teacher's windows. On full images it copies more and loses rare tokens.
    settings: dict[str, Any] = teacher.settings | {"student": True, "steps": STUDENT_CALL_COUNT}
    settings["renoise_fraction"] = RENOISE_FRACTION
    student = replace(teacher, network=network)
    contents = {"settings": settings, "weights": ema.state_dict()}
    identity = {"ckpt": runs.get_file_digest(teacher_path), "seed": seed, "steps": steps}
    resume_path = out.with_name(out.name.removesuffix(".pt") + RESUME_SUFFIX)
    start_step = restore_state(resume_path, identity, network, ema, optimizer)
    # The old and the new state are both on the disk during a save.
    byte_count = 2 * runs.WEIGHT_COPIES_PER_SAVE * len(storage.serialize_checkpoint(contents))
    files.check_writable(out.parent, byte_count)

    # ---- The loop
    batches = generate_batches(teacher, seed, start_step=0)
    validation_batch = next(batches)  # the batch of step 1, also in a resumed run
    max_loss = get_max_loss(teacher, validation_batch)
    batches = chain([validation_batch], batches)
    if start_step:
        batches = generate_batches(teacher, seed, start_step)
    interrupt = Interrupt()
    logger = logs.StepLogger(start_step, steps, BATCH_SIZE, interrupt)
    with interrupt.defer_signals():
        logs.print_line(f"distilling {teacher_path} for {steps} steps on {device}", interrupt)
        if start_step:
            logs.print_line(f"resuming at step {start_step}", interrupt)
        for step, batch in zip(range(start_step + 1, steps + 1), batches, strict=False):
            seeding.seed_torch(seed, step)  # for a network that has dropout
            loss = get_loss(predict_end(student, batch) - batch.end)
            step_tensor = torch.tensor(float(step), device=device)
            train.take_gradient_step(loss, network, optimizer, step_tensor, config)
            train.update_ema(ema, network, step_tensor, config.ema_decay)
            logger.log_step(step, loss.detach())

            stop_signal = interrupt.signal_number
            if train.is_checkpoint_step(step, steps) or stop_signal:
                ema_loss = evaluate_loss(replace(student, network=ema), validation_batch)
                if not ema_loss <= max_loss:  # NaN fails this too
                    raise InputError(
                        f"distillation diverged by step {step}: the loss is {ema_loss:.3g}, "
                        f"expected at most {max_loss:.3g}; try another --seed and --out"
                    )
                state = {"step": step, "identity": identity, "live": network.state_dict()}
                state["optimizer"] = storage.get_optimizer_state(optimizer, network)
                files.write_atomically(resume_path, storage.serialize_checkpoint(contents | state))
            if stop_signal and step < steps:
                logs.print_line(f"saved at step {step} in {resume_path}; to resume, rerun")
                raise Interrupted(stop_signal)

        candidates = files.generate_alternative_paths(out)  # `out` may have appeared meanwhile
        path = files.write_new_file(candidates, storage.serialize_checkpoint(contents))
        resume_path.unlink(missing_ok=True)
        logs.print_line(f"wrote {path}")


def predict_end(model: checkpoint.Model, batch: Batch) -> Tensor:
    denoise = model.diffusion.denoiser(model.full_image_network, labels=batch.labels)
    with devices.use_bf16(batch.x.device):
        return denoise(batch.x, batch.t)


def get_loss(error: Tensor) -> Tensor:
    """Return the pseudo-Huber loss (Song & Dhariwal, arXiv 2310.14189) of pixels, edges and colors.

    Where the student cannot tell which of several images is the end, a squared error is lowest at
    their mean, which is a blur. Its root is lowest at their median, near the most likely of them.
    """
    squared_error = ddpm.get_mse(error, EDGE_LOSS_WEIGHT, COLOR_LOSS_WEIGHT)  # (B,)
    return (squared_error + HUBER_THRESHOLD**2).sqrt().mean()


# ---- The teacher's trajectories, which replace a dataset ----


def generate_batches(teacher: checkpoint.Model, seed: int, start_step: int) -> Iterator[Batch]:
    """Yield the batches after `start_step`. A round depends only on the seed and its index."""
    example_count = BATCHES_PER_ROUND * TEACHER_BATCH_SIZE * EXAMPLES_PER_TRAJECTORY  # in a round
    first_round, skipped_count = divmod(start_step, math.ceil(example_count / BATCH_SIZE))
    T = teacher.diffusion.T
    times = ddpm.timesteps(T, min(TEACHER_STEP_COUNT, T), sample.TIMESTEP_POWER)
    for round_index in count(first_round):
        seeding.seed_torch(seed, round_index, ROUND_STREAM)
        parts = [
            sample_trajectories(teacher, times, has_prompt=index % PROMPT_INTERVAL == 0)
            for index in range(BATCHES_PER_ROUND)
        ]
        trajectories, labels = (torch.cat(tensors) for tensors in zip(*parts, strict=True))
        batches = split_into_batches(teacher.diffusion, trajectories, times, labels)
        yield from islice(batches, skipped_count, None)
        skipped_count = 0


@torch.no_grad()
def sample_trajectories(
    teacher: checkpoint.Model, times: list[int], has_prompt: bool
) -> tuple[Tensor, Tensor]:
    """Return x at each of `times`, as (B, len(times), C, H, W), and the labels."""
    has_prompt = has_prompt and bool(teacher.vocabulary)
    tokens = torch.zeros(TEACHER_BATCH_SIZE, len(teacher.vocabulary))
    if has_prompt:
        tokens.bernoulli_(EXTRA_TOKEN_COUNT / len(teacher.vocabulary))
        tokens[range(len(tokens)), torch.randint(len(teacher.vocabulary), (len(tokens),))] = 1
    prompts = [sample.Prompt(tuple(row.nonzero()[:, 0].tolist())) for row in tokens]
    cluster = torch.cat([sample.sample_cluster(teacher, p, None, torch.rand(1)) for p in prompts])
    labels = torch.cat([tokens, cluster], dim=1).to(teacher.device)

    # The student learns sample.py's default guidance, and then needs no second call.
    baseline = sample.build_denoiser(teacher, cluster if has_prompt else 0 * cluster)
    conditional = teacher.diffusion.denoiser(teacher.full_image_network, labels=labels)
    w = sample.get_default_guidance(teacher, prompts[0])
    denoise = ddpm.clip_denoiser(ddpm.apply_guidance(baseline, conditional, w))

    x = torch.randn(TEACHER_BATCH_SIZE, *teacher.shape, device=teacher.device)
    with devices.use_bf16(teacher.device):
        trajectory = [x, *solvers.SAMPLERS["unipc"](teacher.diffusion, denoise, x, times, None)]
    return torch.stack(trajectory, dim=1), labels


def split_into_batches(
    diffusion: ddpm.Diffusion, trajectories: Tensor, times: list[int], labels: Tensor
) -> Iterator[Batch]:
    """Yield points from all along each trajectory, in random order. An edit may start at any t."""
    device = trajectories.device
    order = torch.randperm(len(trajectories) * EXAMPLES_PER_TRAJECTORY, device=device)
    stratum = order % EXAMPLES_PER_TRAJECTORY  # each trajectory has one example in each
    uniform = (stratum + torch.rand(len(order), device=device)) / EXAMPLES_PER_TRAJECTORY
    fraction = (uniform / (1 - PURE_NOISE_FRACTION)).clamp(max=1)
    timesteps = (diffusion.T * fraction**sample.TIMESTEP_POWER).ceil().long().clamp(min=1)
    indices = order // EXAMPLES_PER_TRAJECTORY
    for index, t in zip(indices.split(BATCH_SIZE), timesteps.split(BATCH_SIZE), strict=True):
        x = interpolate_trajectories(diffusion, trajectories[index], times, t)
        yield Batch(x, t, trajectories[index, -1], labels[index])


def interpolate_trajectories(
    diffusion: ddpm.Diffusion, trajectories: Tensor, times: list[int], t: Tensor
) -> Tensor:
    """Return each trajectory's x at its t. Within a step, x0 + sigma eps is linear in sigma."""
    time_tensor = torch.tensor(times, device=t.device)
    next_index = (time_tensor >= t[:, None]).sum(dim=1)  # (B,): of the first time below t

    def get_point(index: Tensor) -> tuple[Tensor, Tensor]:
        x = trajectories[range(len(t)), index]
        alpha_bar = diffusion.get_alpha_bar(time_tensor[index], like=x)
        return x / alpha_bar.sqrt(), diffusion.sigma[time_tensor[index]].view_as(alpha_bar)

    upper, upper_sigma = get_point(next_index - 1)
    lower, lower_sigma = get_point(next_index)
    weight = (diffusion.sigma[t].view_as(lower_sigma) - lower_sigma) / (upper_sigma - lower_sigma)
    return diffusion.get_alpha_bar(t, like=lower).sqrt() * lower.lerp(upper, weight)


# ---- Checks, and the state of a stopped run ----


def load_teacher(path: Path, device: torch.device) -> checkpoint.Model:
    teacher = checkpoint.load(path, device)
    if teacher.settings["student"]:
        raise InputError(f"--ckpt {path} is a student already; distill its teacher")
    if teacher.diffusion.predict == "eps" and teacher.diffusion.alpha_bar[-1] < MIN_EPS_ALPHA_BAR:
        raise InputError(
            f"--ckpt {path} predicts eps, which says nothing about x0 at pure noise; "
            "train with --predict x0 or v"
        )
    return teacher


@torch.no_grad()
def evaluate_loss(model: checkpoint.Model, batch: Batch) -> float:
    return get_loss(predict_end(model, batch) - batch.end).item()


def get_max_loss(teacher: checkpoint.Model, batch: Batch) -> float:
    """Return the loss above which a student has diverged, by the rule that train.py applies."""
    initial_loss = evaluate_loss(teacher, batch)
    zero_output_loss = get_loss(batch.end).item()
    return divergence.MAX_LOSS_FACTOR * initial_loss + divergence.EMA_MARGIN * zero_output_loss


def restore_state(
    path: Path,
    identity: dict[str, Any],
    network: nn.Module,
    ema: nn.Module,
    optimizer: torch.optim.Optimizer,
) -> int:
    """Load any state at `path` into the three objects, and return the number of steps taken."""
    if not path.exists():
        return 0
    advice = "choose another --out, or delete that file to restart"
    try:
        saved = checkpoint.read(path)
    except InputError as error:
        raise InputError(f"{error}; {advice}") from None
    for name, value in identity.items():
        saved_value = saved.get("identity", {}).get(name)
        if saved_value != value:
            actual = "another --ckpt" if name == "ckpt" else f"--{name} {saved_value}, not {value}"
            raise InputError(f"{path} is from a run with {actual}; {advice}")
    storage.load_weights(ema, saved["weights"], path)
    storage.load_weights(network, saved["live"], path)
    storage.load_optimizer_state(optimizer, network, saved["optimizer"])
    return saved["step"]


@handle_cli_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(description=__doc__)
    parser.add_argument(
        "--ckpt", required=True, type=Path, metavar="FILE", help="the ema.pt that train.py wrote"
    )
    parser.add_argument(
        "--out", required=True, type=Path, metavar="FILE", help="a new file for the student"
    )
    parser.add_argument(
        "--steps", default=STEPS, type=int, metavar="N", help=f"of training (default: {STEPS})"
    )
    parser.add_argument(
        "--seed", default=0, type=int, metavar="N", help="of the trajectories (default: 0)"
    )
    parser.add_argument("--device", default="auto", help=cli.DEVICE_HELP)
    args = parser.parse_args(argv)
    with devices.select_device(args.device) as device:
        distill(args.ckpt, args.out, args.steps, args.seed, device)


if __name__ == "__main__":
    main()
