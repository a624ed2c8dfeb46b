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
from itertools import count, islice
from pathlib import Path

import torch
from torch import Tensor, nn

from nanoddpm import checkpoint, ddpm, requests, runs, sample, train
from nanoddpm.algorithms.composition import Prompt
from nanoddpm.algorithms.solvers import STUDENT_TIMESTEP_POWER
from nanoddpm.system import cli, devices, files
from nanoddpm.system.cli import InputError

STEPS = 1792  # with the teacher's trajectories, these take no longer than a default training run
LEARNING_RATE = 3e-3  # below that of training, since the student starts from the teacher's weights
EMBEDDING_LR_FACTOR = 1  # a rare token has too few examples to be learned again
LR_DECAY_FRACTION = 0.7  # most of the sharpness comes while the learning rate falls
STUDENT_CALL_COUNT = 4  # the student's default for sample.py's --steps
RENOISE_FRACTION = 0.35  # of T, for its second call: sigma 2 hides flaws but keeps the layout
TEACHER_STEP_COUNT = 8  # per trajectory; more steps would leave time for fewer trajectories
BATCH_SIZE = 8  # images; their overlapping windows have about as many pixels as a training batch
TEACHER_BATCH_SIZE = 2  # trajectories that share a prompt; few, so that there are many prompts
BATCHES_PER_ROUND = 64  # of trajectories, shuffled together; a stop signal may wait for one round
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
    endpoint: Tensor  # (B, C, H, W): the images at which those trajectories end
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
    resume_path = out.with_name(out.name.removesuffix(".pt") + RESUME_SUFFIX)
    run = runs.Run(resume_path, "choose another --out, or delete that file to restart")
    run.check_identity(
        "another --{}", ckpt=runs.get_file_digest(teacher_path), seed=seed, steps=steps
    )

    # The student keeps the teacher's windows. On full images it copies more and loses rare tokens.
    own_settings = {
        "student": True,
        "steps": STUDENT_CALL_COUNT,
        "renoise_fraction": RENOISE_FRACTION,
    }
    student = replace(teacher, network=copy.deepcopy(teacher.network).train())
    ema = copy.deepcopy(teacher.network)
    model = checkpoint.Model(ema, teacher.diffusion, teacher.settings | own_settings)
    optimizer = train.build_optimizer(student.network, config, device)
    start_step = run.restore(model, student.network, optimizer)

    run.print_line(f"distilling {teacher_path} for {steps} steps on {device}")
    with run.start(steps, BATCH_SIZE):
        batches = generate_batches(teacher, seed, start_step)
        for step, batch in zip(range(start_step + 1, steps + 1), batches, strict=False):
            devices.seed_torch(seed, step)  # for a network that has dropout
            denoise = student.diffusion.denoiser(student.full_image_network, labels=batch.labels)
            with devices.use_bf16(device):
                loss = get_loss(denoise(batch.x, batch.t) - batch.endpoint)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(student.network.parameters(), config.grad_clip)
            train.set_learning_rate(optimizer, step, config)
            optimizer.step()
            train.update_ema(ema, student.network, step, config.ema_decay)

            run.log(step, loss=loss)
            if run.is_checkpoint_step(step) or run.is_interrupted:
                run.save(step)
            if run.is_interrupted:
                break

    candidates = files.generate_alternative_paths(out)  # `out` may have appeared meanwhile
    path = files.write_new_file(candidates, checkpoint.serialize(run.get_model_contents()))
    resume_path.unlink(missing_ok=True)
    run.print_line(f"wrote {path}")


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
    times = ddpm.timesteps(T, min(TEACHER_STEP_COUNT, T), STUDENT_TIMESTEP_POWER)
    for round_index in count(first_round):
        devices.seed_torch(seed, round_index, ROUND_STREAM)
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
    token_count = len(teacher.vocabulary)
    is_chosen = torch.zeros(token_count, dtype=torch.bool)
    if has_prompt and token_count:
        is_chosen.bernoulli_(EXTRA_TOKEN_COUNT / token_count)
        is_chosen[torch.randint(token_count, ())] = True
    prompt = Prompt(tuple(is_chosen.nonzero().flatten().tolist()))
    cluster = requests.sample_cluster(teacher, prompt, torch.rand(TEACHER_BATCH_SIZE))
    denoise = sample.build_denoiser(teacher, prompt, cluster)  # the student learns its guidance too
    x = torch.randn(TEACHER_BATCH_SIZE, *teacher.shape, device=teacher.device)
    with devices.use_bf16(teacher.device):
        trajectory = [x, *sample.SAMPLERS["unipc"](teacher.diffusion, denoise, x, times, None)]
    return torch.stack(trajectory, dim=1), teacher.encode_labels(prompt.tokens, cluster)


def split_into_batches(
    diffusion: ddpm.Diffusion, trajectories: Tensor, times: list[int], labels: Tensor
) -> Iterator[Batch]:
    """Yield points from all along each trajectory, in random order. An edit may start at any t."""
    device = trajectories.device
    order = torch.randperm(len(trajectories) * EXAMPLES_PER_TRAJECTORY, device=device)
    stratum = order % EXAMPLES_PER_TRAJECTORY  # each trajectory has one example in each
    uniform = (stratum + torch.rand(len(order), device=device)) / EXAMPLES_PER_TRAJECTORY
    fraction = (uniform / (1 - PURE_NOISE_FRACTION)).clamp(max=1)
    timesteps = (diffusion.T * fraction**STUDENT_TIMESTEP_POWER).ceil().long().clamp(min=1)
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


@cli.handle_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(description=__doc__)
    parser.add_argument("--ckpt", required=True, type=Path, help="the ema.pt that train.py wrote")
    parser.add_argument("--out", required=True, type=Path, help="a new file for the student")
    parser.add_argument("--steps", default=STEPS, type=int, help=f"of training (default: {STEPS})")
    parser.add_argument("--seed", default=0, type=int, help="of the trajectories (default: 0)")
    parser.add_argument("--device", default="auto", help=cli.DEVICE_HELP)
    args = parser.parse_args(argv)
    distill(args.ckpt, args.out, args.steps, args.seed, devices.find_device(args.device))


if __name__ == "__main__":
    main()
