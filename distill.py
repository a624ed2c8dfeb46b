"""Distill a model into a student that samples in four network calls:
python distill.py --ckpt ema.pt --out fast.pt

Stop it at any time. The same command resumes from the last step.
"""

# A deterministic sampler is a function: every x on a trajectory leads to the same image. The
# teacher needs many calls to get there. The student learns to predict that end from any point of
# the trajectory, which makes it a consistency function (Song et al., arXiv 2303.01469, section 3).
# It is trained by regression on the teacher's trajectories (Luhman & Luhman, arXiv 2101.02388).

import copy
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from nanoddpm import checkpoint, ddpm, requests, runs, sample, train
from nanoddpm.algorithms import composition, solvers
from nanoddpm.system import cli, devices, files

STEPS = 1792  # with the teacher's trajectories, these take about as long as a default training run
# The student starts from the teacher's weights, so its rates are below those of training.
OPTIMIZATION = train.TrainingConfig(lr=3e-3, lr_decay_fraction=0.7, embedding_lr_factor=1)
# It samples in four calls. The second is at 0.35 T, where the noise hides flaws but not the layout.
STUDENT_SETTINGS = {"student": True, "steps": 4, "renoise_fraction": 0.35}
TEACHER_STEP_COUNT = 8  # per trajectory; more steps would leave time for fewer trajectories
TRAJECTORY_COUNT = 2  # in a batch
POINT_COUNT = 4  # from each trajectory; with many more, the student memorizes its noise
PROMPT_INTERVAL = 2  # one batch in this many has a prompt; the others are the default request
EXTRA_TOKEN_COUNT = 0.5  # in a prompt after its first token, on average; most prompts are short
EDGE_LOSS_WEIGHT = 8  # as in training, since a blurred edge costs little in the plain MSE
COLOR_LOSS_WEIGHT = 4  # likewise for a dull color
HUBER_THRESHOLD = 0.03  # an error below this, 4 of 255 levels, is penalized as its square
MIN_EPS_ALPHA_BAR = 0.01  # below this, converting eps to x0 multiplies its error by over 10


def distill(teacher_path: Path, out: Path, steps: int, seed: int, device: torch.device) -> None:
    """Train a student, or resume its training, and write it to `out`."""
    config = replace(OPTIMIZATION, steps=steps, seed=seed)
    teacher = checkpoint.load(teacher_path, device)
    if out.exists() or out.is_symlink():
        raise cli.InputError(f"--out {out} exists; choose another name")
    if teacher.settings["student"]:
        raise cli.InputError(f"--ckpt {teacher_path} is a student already; distill its teacher")
    if teacher.diffusion.predict == "eps" and teacher.diffusion.alpha_bar[-1] < MIN_EPS_ALPHA_BAR:
        raise cli.InputError("--ckpt predicts eps, which at pure noise says nothing about x0")
    resume_path = out.with_name(out.name.removesuffix(".pt") + ".resume.pt")
    run = runs.Run(resume_path, "choose another --out, or delete that file to restart")
    run.check_identity(ckpt=files.get_digest(teacher_path), seed=seed, steps=steps)

    # The student keeps the teacher's windows. On full images it copies more and loses rare tokens.
    student = replace(teacher, network=copy.deepcopy(teacher.network).train())
    ema = copy.deepcopy(teacher.network)
    model = checkpoint.Model(ema, teacher.diffusion, teacher.settings | STUDENT_SETTINGS)
    optimizer = train.build_optimizer(student.network, config, device)
    start_step = run.restore(model, student.network, optimizer)

    with run.start(steps, TRAJECTORY_COUNT * POINT_COUNT):
        for step in range(start_step + 1, steps + 1):
            devices.seed_torch(seed, step)
            with devices.use_bf16(device):
                x, t, endpoint, labels = get_batch(teacher, has_prompt=step % PROMPT_INTERVAL == 0)
                denoise = student.diffusion.denoiser(student.full_image_network, labels=labels)
                loss = get_loss(denoise(x, t) - endpoint)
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
    run.print_line(f"wrote {files.write_new_file(candidates, model.serialize())}")
    resume_path.unlink(missing_ok=True)


def get_loss(error: Tensor) -> Tensor:
    """Return the pseudo-Huber loss (Song & Dhariwal, arXiv 2310.14189) of pixels, edges and colors.

    Where the student cannot tell which of several images is the end, a squared error is lowest at
    their mean, which is a blur. Its root is lowest at their median, near the most likely of them.
    """
    squared_error = ddpm.get_mse(error, EDGE_LOSS_WEIGHT, COLOR_LOSS_WEIGHT)  # (B,)
    return (squared_error + HUBER_THRESHOLD**2).sqrt().mean()


@torch.no_grad()
def get_batch(teacher: checkpoint.Model, has_prompt: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Run the teacher. Return points x of its trajectories, their t, endpoints and labels."""
    is_chosen = torch.zeros(len(teacher.vocabulary))
    if has_prompt and teacher.vocabulary:
        is_chosen.bernoulli_(EXTRA_TOKEN_COUNT / len(is_chosen))
        is_chosen[torch.randint(len(is_chosen), ())] = 1
    prompt = composition.Prompt(tuple(is_chosen.nonzero().flatten().tolist()))
    cluster = requests.sample_cluster(teacher, prompt, torch.rand(TRAJECTORY_COUNT))
    denoise = sample.build_denoiser(teacher, prompt, cluster)  # the student learns its guidance too

    # The timesteps between T and 0 get a random offset, since an edit may start at any t.
    T = teacher.diffusion.T
    fractions = (torch.arange(TEACHER_STEP_COUNT - 1) + torch.rand(())) / (TEACHER_STEP_COUNT - 1)
    inner_times = (T * fractions**solvers.STUDENT_TIMESTEP_POWER).ceil().long().tolist()
    times = sorted({T, *inner_times, 0}, reverse=True)
    x = torch.randn(TRAJECTORY_COUNT, *teacher.shape, device=teacher.device)
    *points, endpoint = x, *sample.SAMPLERS["unipc"](teacher.diffusion, denoise, x, times, None)

    # The point at T is always among them, since the first call is the hardest.
    indices = [0, *(1 + torch.randperm(len(points) - 1)[: POINT_COUNT - 1]).tolist()]
    t = torch.tensor(times)[indices].repeat_interleave(TRAJECTORY_COUNT).to(x.device)
    labels = teacher.encode_labels(prompt.tokens, cluster).repeat(len(indices), 1)
    x = torch.cat([points[index] for index in indices])
    return x, t, endpoint.repeat(len(indices), 1, 1, 1), labels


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
