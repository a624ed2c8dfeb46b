"""The measurements in docs/, as the rows of their tables. Run it on an idle machine."""

import math
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from nanoddpm import checkpoint, data, sample, train, unet
from nanoddpm.algorithms import scores, solvers
from nanoddpm.utils import cli, devices, features, peers
from nanoddpm.utils.errors import handle_cli_errors

REPOSITORY = Path(__file__).resolve().parent
OUTPUT_DIRECTORY = Path("runs/bench")
SCORE_SIZE = 64  # images are scored at this size, whatever the model's
SAMPLE_COUNT = 256  # of a scored row; kid then varies by about 1 between seeds
SHEET_COLUMNS = 16
SHEET_MARGIN = 190  # pixels for a row's label
SHEET_FONT_SIZE = 13
CALIBRATION_STEPS = (3, 23)  # the difference between two runs leaves out the start-up time

# The race. Its threshold for good samples is fixed here, before any run.
MAX_GOOD_KID = 15
MAX_GOOD_COPIES = 0.10
TARGET_SPEEDUP = 20  # a peer's first attempt takes this many times our time
PEER_TIME_MARGIN = 1.05  # on that time, since the step count for it is an estimate
FIRST_RACE_STEPS = 1200
MAX_RACE_SECONDS = 600  # for us: the ten minutes that the README promises
RACE_GROWTH = 1.5  # ratio of the step counts of adjacent attempts, on both sides
RACE_SAMPLING_STEPS = 25  # for both sides
TUNING_SAMPLE_COUNT = 48  # enough to rank the peers' settings
PEER_LEARNING_RATES = (2e-3, 7e-4, 5e-3)  # the first is used to choose the architecture
# A peer has its own network, Adam and the plain MSE. It shares our schedule, target, EMA and decay.
PEER_FLAGS = {
    "optimizer": "adam", "edge_loss_weight": 0, "low_noise_weighting": False, "timestep_power": 1,
    "color_loss_weight": 0, "clusters": 1, "tokens": False, "weight_decay": 0,
    "embedding_lr_factor": 1,
}  # fmt: skip

# Each row of the ablation sets these fields back from the baseline's values to the defaults.
ABLATION_SIZE = 24
ABLATIONS = {
    "baseline": (),
    "predict x0": ("predict",),
    "shifted cosine, T = 200": ("schedule", "shift", "T"),
    "learning rate decay": ("lr_decay_fraction",),
    "Muon": ("optimizer", "lr", "weight_decay", "embedding_lr_factor"),
    "slim network": ("pointwise_levels", "norm", "patch"),
    "output gate": ("gate",),
    "edge loss": ("edge_loss_weight",),
    "color loss": ("color_loss_weight",),
    "emphasis on low noise": ("low_noise_weighting", "timestep_power"),
    "windows": ("window",),
    "clusters": ("clusters",),
    "tokens and alpha (default)": ("tokens", "transparency"),
}
PROMPTS = (  # no training image has all the features of one, and none was used for tuning
    "halo zipper", "halo monocle", "cowboy tongue", "cowboy mask", "sunglasses vomiting",
    "sunglasses money", "nerd zipper", "heart tongue", "bandage mask", "monocle drooling",
    "halo heart tongue", "halo nerd vomiting", "halo sunglasses money", "halo sunglasses mask",
    "cowboy sunglasses zipper", "cowboy nerd tongue", "cowboy sunglasses vomiting",
    "halo star zipper", "bandage tear zipper", "halo spiral drooling",
)  # fmt: skip
COMMANDS = (
    "sample.py --help",
    "sample.py --ckpt {ckpt}",
    "sample.py --ckpt {ckpt} --prompt cowboy,tear,tongue",
    "sample.py --ckpt {ckpt} --sampler unipc --steps 12",
    "sample.py --ideal {data} --window 24",
    "novelty.py --data {data} --samples samples",
    "toy.py",
    "train.py --data {data} --steps 20 --copy-samples 0 --overwrite --size 16",
    "train.py --data {data} --steps 20 --copy-samples 0 --overwrite --size 128",
)

Scores = dict[str, float]


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells), "|")


class Scorer:
    """Score samples against one dataset, and keep the first samples of each row for a sheet."""

    def __init__(self, data_directory: Path, size: int, device_name: str) -> None:
        pixels = data.load_dataset(data_directory, size, vocabulary=[]).images
        self.extract_features = features.load_extractor(devices.find_device(device_name))
        self.real = self.resize(data.convert_to_images(data.normalize(pixels)))
        self.real_features = self.extract_features(self.real)
        self.rows: dict[str, list[Image.Image]] = {}

    def resize(self, images: list[Image.Image]) -> Tensor:
        resized = [
            image.resize((SCORE_SIZE, SCORE_SIZE), Image.Resampling.LANCZOS) for image in images
        ]
        return data.stack_images(resized)[:, :3]

    def score_samples(self, label: str, images: list[Image.Image]) -> Scores:
        self.rows[label] = images
        pixels = self.resize(images)
        return scores.get_scores(
            pixels, self.extract_features(pixels), self.real, self.real_features
        )

    def write_sheet(self, name: str, column_count: int = SHEET_COLUMNS) -> None:
        column_count = min(column_count, *map(len, self.rows.values()))
        images = [image for row in self.rows.values() for image in row[:column_count]]
        sheet = ImageOps.expand(data.grid(images, column_count), (SHEET_MARGIN, 0, 0, 0), "white")
        for index, label in enumerate(self.rows):
            y = (index + 0.5) * sheet.height / len(self.rows)
            ImageDraw.Draw(sheet).text(
                (4, y), label, "black", anchor="lm", font_size=SHEET_FONT_SIZE
            )
        sheet.save(OUTPUT_DIRECTORY / f"{name}.png")


def train_quietly(args: Namespace, **flags: Any) -> tuple[checkpoint.Model, float]:
    """Run train.train without previews or the copy test. Return the model and the seconds."""
    for path in OUTPUT_DIRECTORY.glob("run/*.pt"):
        path.unlink()
    flags = {"seed": args.seed, "previews": False, "copy_samples": 0} | flags
    start_time = time.perf_counter()
    with redirect_stdout(None):
        model = train.train(args.data, OUTPUT_DIRECTORY / "run", args.device, **flags)
    return model, time.perf_counter() - start_time


def count_steps_within(args: Namespace, seconds: float, **flags: Any) -> int:
    """Return how many steps of a configuration fit in `seconds`, by timing a few."""
    few, many = CALIBRATION_STEPS
    train_quietly(args, steps=1, **flags)  # the first call also selects kernels
    durations = [train_quietly(args, steps=count, **flags)[1] for count in (few, many)]
    seconds_per_step = (durations[1] - durations[0]) / (many - few)
    seconds_per_step = max(seconds_per_step, durations[1] / many / 2)  # guards against timing noise
    return max(1, round(seconds / seconds_per_step))


def run_race(args: Namespace) -> None:
    """Measure the time to good samples, for us and for the better of the tuned peers."""
    scorer = Scorer(args.data, SCORE_SIZE, args.device)
    unet.NETWORKS.update(peers.NETWORKS)

    def run_attempt(steps: int, sample_count: int, **flags: Any) -> Scores:
        model, seconds = train_quietly(args, steps=steps, **flags)
        request = sample.Request(sample_count, args.seed, steps=RACE_SAMPLING_STEPS)
        name = flags.get("network", "nanoddpm")
        images = list(sample.generate(model, request))
        result = scorer.score_samples(f"{name}\n{seconds:.0f} s", images)
        lr = model.settings["config"]["lr"]
        print_row(name, lr, steps, round(seconds), sample_count, *result.values())
        scorer.write_sheet("race")
        return result | {"seconds": seconds, "steps": steps}

    def run_trial(network: str, lr: float) -> tuple[Scores, dict[str, Any]]:
        flags = PEER_FLAGS | {"network": network, "lr": lr}
        steps = count_steps_within(args, args.seconds, **flags)
        return run_attempt(steps, TUNING_SAMPLE_COUNT, **flags), flags

    print_row("network", "lr", "steps", "seconds", "samples", *scores.NAMES)
    run_ours = partial(run_attempt, sample_count=args.n)
    ours = find_shortest_run(run_ours, FIRST_RACE_STEPS, MAX_RACE_SECONDS)
    print(f"nanoddpm has {describe_run(ours)}")
    if not is_good(ours):
        return

    first_lr, *other_lrs = PEER_LEARNING_RATES
    trials = [run_trial(network, first_lr) for network in peers.NETWORKS]
    _, flags = min(trials, key=lambda trial: trial[0]["kid"])
    trials += [run_trial(flags["network"], lr) for lr in other_lrs]
    best, flags = min(trials, key=lambda trial: trial[0]["kid"])

    timeout = TARGET_SPEEDUP * ours["seconds"]
    steps = math.ceil(PEER_TIME_MARGIN * timeout * best["steps"] / best["seconds"])
    peer = find_shortest_run(partial(run_attempt, sample_count=args.n, **flags), steps, timeout)
    ratio = peer["seconds"] / ours["seconds"]
    print(f"{flags['network']} has {describe_run(peer)}, {ratio:.1f} times as long")


def find_shortest_run(run_attempt: Callable[[int], Scores], steps: int, timeout: float) -> Scores:
    """Return the shortest good run, or else the longest run, of those around the threshold of kid.

    A run above the threshold is lengthened, within `timeout` seconds. One below it is shortened,
    since a shorter run also copies less.
    """
    results = [run_attempt(steps)]
    if results[0]["kid"] <= MAX_GOOD_KID:
        while results[-1]["kid"] <= MAX_GOOD_KID and steps > 1:
            steps = int(steps / RACE_GROWTH)
            results.append(run_attempt(steps))
    else:
        while results[-1]["kid"] > MAX_GOOD_KID and results[-1]["seconds"] * RACE_GROWTH <= timeout:
            steps = math.ceil(steps * RACE_GROWTH)
            results.append(run_attempt(steps))
    results.sort(key=lambda result: result["seconds"])
    return next(filter(is_good, results), results[-1])


def is_good(result: Scores) -> bool:
    return result["kid"] <= MAX_GOOD_KID and result["copies"] <= MAX_GOOD_COPIES


def describe_run(result: Scores) -> str:
    return f"{'good' if is_good(result) else 'no good'} samples after {result['seconds']:.0f} s"


def get_ablation_flags() -> dict[str, dict[str, Any]]:
    """Return each row's flags: those of the baseline that it has not yet set back."""
    remaining = train.PRESETS["baseline"] | {"gate": False}
    rows = {}
    for label, fields in ABLATIONS.items():
        remaining = {name: value for name, value in remaining.items() if name not in fields}
        rows[label] = {
            name: value
            for name, value in remaining.items()
            if any(name in f for f in ABLATIONS.values())
        }
    return rows


def run_ablation(args: Namespace) -> None:
    """Go from the baseline to the default, one change a row, at equal time and size."""
    scorer = Scorer(args.data, ABLATION_SIZE, args.device)
    print_row("change", "steps", "seconds", *scores.NAMES)
    for label, flags in get_ablation_flags().items():
        steps = count_steps_within(args, args.seconds, size=ABLATION_SIZE, **flags)
        model, seconds = train_quietly(args, size=ABLATION_SIZE, steps=steps, **flags)
        images = list(sample.generate(model, sample.Request(args.n, args.seed, steps=args.steps)))
        print_row(label, steps, round(seconds), *scorer.score_samples(label, images).values())
        scorer.write_sheet("ablation", column_count=10)


def compare_requests(name: str, rows: dict[str, dict[str, Any]], args: Namespace) -> None:
    """Time and score the samples of one checkpoint, for each row's flags."""
    model = checkpoint.load(args.ckpt, devices.find_device(args.device))
    scorer = Scorer(args.data, model.size, args.device)
    shared_flags = {"n": args.n, "seed": args.seed, "sampler": args.sampler, "steps": args.steps}
    print_row(name, "samples per second", *scores.NAMES)
    for label, flags in rows.items():
        start_time = time.perf_counter()
        images = list(sample.generate(model, sample.Request(**shared_flags | flags)))
        rate = len(images) / (time.perf_counter() - start_time)
        print_row(label, rate, *scorer.score_samples(label, images).values())
    scorer.write_sheet(name)


def time_commands(args: Namespace) -> None:
    """Time whole processes. `compare_requests` times sampling through import."""
    for command in COMMANDS:
        script, *flags = (
            word.format(ckpt=args.ckpt.resolve(), data=args.data.resolve())
            for word in command.split()
        )
        start_time = time.perf_counter()
        subprocess.check_output([sys.executable, REPOSITORY / script, *flags], cwd=OUTPUT_DIRECTORY)
        print_row(command, time.perf_counter() - start_time)


def get_parts() -> dict[str, Callable[[Namespace], None]]:
    samplers = {
        f"{name} {steps}": {"sampler": name, "steps": steps}
        for steps in (4, 12)
        for name in solvers.SAMPLERS
    }
    prompts = {prompt: {"prompt": prompt, "n": SHEET_COLUMNS} for prompt in PROMPTS}
    return {
        "race": run_race,
        "ablation": run_ablation,
        "speed": time_commands,
        "quality": partial(compare_requests, "quality", {"default": {}}),
        "samplers": partial(compare_requests, "samplers", samplers),
        "prompts": partial(compare_requests, "prompts", prompts),
    }


@handle_cli_errors()
def main(argv: list[str] | None = None) -> None:
    parts = get_parts()
    parser = cli.Parser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--data", type=Path, default=REPOSITORY / "emojis", help="the dataset")
    parser.add_argument(
        "--ckpt",
        type=Path,
        default=REPOSITORY / "pretrained/emojis.pt",
        help="a teacher or a student",
    )
    parser.add_argument("--n", type=int, default=SAMPLE_COUNT, help="samples in a scored row")
    parser.add_argument("--sampler", default="ddpm", help="as in sample.py")
    parser.add_argument("--steps", type=int, help="as in sample.py")
    parser.add_argument(
        "--seconds",
        type=float,
        default=60,
        help="of a row of the ablation, or of a peer's tuning run",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the training and the samples")
    parser.add_argument("--device", default="auto", help=cli.DEVICE_HELP)
    args = parser.parse_args(argv)
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
