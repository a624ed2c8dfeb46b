"""The measurements in docs/, as the rows of their tables. Run it on an idle machine."""

import importlib
import math
import subprocess
import sys
import time
from argparse import Namespace
from contextlib import chdir, redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import timeit
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from nanoddpm import checkpoint, data, sample, train, unet
from nanoddpm.algorithms import copies
from nanoddpm.system import cli, devices

REPOSITORY = Path(__file__).resolve().parent
OUTPUT_DIRECTORY = Path("runs/bench")
GRID_COLUMNS = 16
CALIBRATION_STEPS = (3, 23)  # the difference between two runs leaves out the start-up time

# The scores, which docs/results.md explains
SCORE_NAMES = ("kid", "kid_raw", "fresh", "coverage", "copies")
SCORE_SIZE = 64  # images are scored at this size, whatever the model's
FEATURE_MODEL = "facebook/dinov2-small"
FEATURE_SIZE = 112  # 8 x 8 of its patches
FEATURE_MEAN_AND_STD = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))  # ImageNet's, by channel
FEATURE_BATCH_SIZE = 32
DITHER = 0.03  # hides grain that the eye cannot see, but that would dominate the features
NEIGHBOR_COUNT = 3  # a training image's ball reaches this neighbor (Kynkaanniemi et al., 2019)
NEAR_COPY_RATIO = 1 / 2  # of the distances to the two nearest images; a near copy is not fresh

# The race. Its threshold for good samples is fixed here, before any run.
MAX_GOOD_KID = 15
MAX_GOOD_COPIES = 0.10
RACE_STEPS = (1500, 1800, 2200, 2700, 3300)  # our attempts, until one is good
PEER_TIME_FACTOR = 20 * 1.05  # of our time, with a margin since its step count is an estimate
PEER_CANDIDATES = ((8, 3e-3), (16, 3e-3), (32, 3e-3), (16, 1e-3), (16, 8e-3))  # width and rate
PEER = (16, 3e-3)  # the candidate with the lowest kid in `bench.py peers --seconds 300 --n 64`
# The peer has its own network, Adam and the plain MSE, and our schedule, target, EMA and sampler.
PEER_FLAGS = {
    "network": "peer", "optimizer": "adam", "edge_loss_weight": 0, "color_loss_weight": 0,
    "low_noise_weighting": False, "timestep_power": 1, "clusters": 1, "tokens": False,
    "weight_decay": 0, "embedding_lr_factor": 1,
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
PROMPTS = (  # no training image has all the features of one
    "halo zipper", "halo monocle", "cowboy tongue", "cowboy mask", "sunglasses vomiting",
    "sunglasses money", "nerd zipper", "heart tongue", "bandage mask", "monocle drooling",
    "halo heart tongue", "halo nerd vomiting", "halo sunglasses money", "halo sunglasses mask",
    "cowboy sunglasses zipper", "cowboy nerd tongue", "cowboy sunglasses vomiting",
    "halo star zipper", "bandage tear zipper", "halo spiral drooling",
)  # fmt: skip
COMMANDS = [
    "sample.py --ckpt {ckpt}",
    "sample.py --ckpt {ckpt} --n 100",
    "sample.py --ckpt {ckpt} --prompt cowboy,tear,tongue",
    "sample.py --ideal {data} --window 24",
    "toy.py",
]
for size in (16, 128):
    COMMANDS += [
        f"train.py --data {{data}} --size {size} --steps 20 --out {size}",
        f"sample.py --ckpt {size}/ema.pt --out {size}",
        f"novelty.py --data {{data}} --samples {size}",
        f"distill.py --ckpt {size}/ema.pt --steps 4 --out {size}/fast.pt",
    ]

Scores = dict[str, float]


def print_row(*cells: object) -> None:
    print("|", " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells), "|")


def get_kid(a: Tensor, b: Tensor) -> Tensor:
    """Return the unbiased squared MMD with a cubic kernel (Binkowski et al., arXiv 1801.01401)."""
    both = torch.cat([a, b])
    kernel = (both @ both.T / both.shape[1] + 1).pow(3).fill_diagonal_(torch.nan)
    n = len(a)
    return kernel[:n, :n].nanmean() + kernel[n:, n:].nanmean() - 2 * kernel[:n, n:].mean()


class Scorer:
    """Score samples against one dataset, and write the first of each row to a grid."""

    def __init__(self, name: str, args: Namespace, size: int | tuple[int, int]) -> None:
        from transformers import AutoModel

        self.name, self.device = name, devices.find_device(args.device)
        self.extractor = AutoModel.from_pretrained(FEATURE_MODEL).to(self.device)
        pixels = data.load_dataset(args.data, size, vocabulary=[]).images
        self.real, self.real_features = self.embed(data.convert_to_images(data.normalize(pixels)))
        self.grid_images: list[Image.Image] = []

    @torch.no_grad()
    def embed(self, images: list[Image.Image]) -> tuple[Tensor, Tensor]:
        """Return the pixels on white, and their (2, N, dim) features: dithered, and not."""
        resized = [image.resize((SCORE_SIZE,) * 2, Image.Resampling.LANCZOS) for image in images]
        pixels = data.stack_images(resized)[:, :3]
        noise = torch.randn(pixels.shape, generator=torch.Generator().manual_seed(len(pixels)))
        mean, std = torch.tensor(FEATURE_MEAN_AND_STD).view(2, 3, 1, 1)
        features = []
        for x in torch.cat([pixels / 255 + DITHER * noise, pixels / 255]).split(FEATURE_BATCH_SIZE):
            x = (F.interpolate(x, FEATURE_SIZE, mode="bicubic").clamp(0, 1) - mean) / std
            features.append(self.extractor(x.to(self.device)).pooler_output.cpu())
        return pixels, torch.cat(features).double().unflatten(0, (2, -1))

    def report_row(self, label: str, images: list[Image.Image], **cells: object) -> Scores:
        pixels, (features, raw_features) = self.embed(images)
        real_features, real_raw_features = self.real_features
        radius = torch.cdist(real_features, real_features).kthvalue(NEIGHBOR_COUNT + 1).values
        is_inside = torch.cdist(features, real_features) <= radius  # (samples, real)
        nearest, second = copies.get_distances(pixels, self.real).topk(2, largest=False).values.T
        values = (
            get_kid(features, real_features),
            get_kid(raw_features, real_raw_features),
            (is_inside.any(dim=1) & (nearest > NEAR_COPY_RATIO * second)).float().mean(),
            is_inside.any(dim=0).float().mean(),
            copies.get_copy_rate(pixels, self.real),
        )
        if not self.grid_images:
            print_row(self.name, *cells, *SCORE_NAMES)
        print_row(label, *cells.values(), *map(float, values))
        self.grid_images += images[:GRID_COLUMNS]
        grid = data.grid(self.grid_images, min(GRID_COLUMNS, len(images)))
        grid.save(OUTPUT_DIRECTORY / f"{self.name}.png")
        return dict(zip(SCORE_NAMES, map(float, values), strict=True))


def train_quietly(args: Namespace, **flags: Any) -> tuple[checkpoint.Model, float]:
    """Run train.train without previews or the copy test. Return the model and the CPU seconds."""
    flags = {"seed": args.seed, "previews": False, "copy_samples": 0} | flags
    start_time = time.process_time()
    with TemporaryDirectory() as directory, redirect_stdout(None):
        model = train.train(args.data, directory, args.device, **flags)
    return model, time.process_time() - start_time


def count_steps_within(args: Namespace, seconds: float, **flags: Any) -> int:
    """Return how many steps of a configuration fit in `seconds`, by timing a few."""
    few, many = CALIBRATION_STEPS
    train_quietly(args, steps=1, **flags)  # the first call also selects kernels
    short, long = (train_quietly(args, steps=count, **flags)[1] for count in (few, many))
    seconds_per_step = max((long - short) / (many - few), long / many / 2)  # despite timing noise
    return math.ceil(seconds / seconds_per_step)


def score_run(scorer: Scorer, label: str, args: Namespace, **flags: Any) -> Scores:
    model, seconds = train_quietly(args, **flags)
    images = list(sample.generate(model, sample.Request(args.n, args.seed, steps=args.steps)))
    scores = scorer.report_row(label, images, steps=flags["steps"], seconds=round(seconds))
    return scores | {"seconds": seconds}


def score_peer(scorer: Scorer, args: Namespace, seconds: float, width: int, lr: float) -> None:
    from diffusers import UNet2DModel

    class Peer(nn.Module):
        def __init__(self, channels: int) -> None:
            super().__init__()
            self.model = UNet2DModel(
                in_channels=channels,
                out_channels=channels,
                down_block_types=["DownBlock2D"] * 4,
                up_block_types=["UpBlock2D"] * 4,
                block_out_channels=[width * 2**level for level in range(4)],
                layers_per_block=1,
                norm_num_groups=4,
                attention_head_dim=32,
            )

        def forward(self, x: Tensor, t: Tensor, **conditioning: Tensor) -> Tensor:
            return self.model(x.contiguous(memory_format=torch.channels_last), t).sample.float()

    unet.NETWORKS["peer"] = Peer
    steps = count_steps_within(args, seconds, lr=lr, **PEER_FLAGS)
    score_run(scorer, f"diffusers, {width}, {lr}", args, steps=steps, lr=lr, **PEER_FLAGS)


def compare_peers(args: Namespace) -> None:
    scorer = Scorer("peers", args, SCORE_SIZE)
    for candidate in PEER_CANDIDATES:
        score_peer(scorer, args, args.seconds, *candidate)


def run_race(args: Namespace) -> None:
    """Measure our time to good samples, and then give the peer twenty times as long."""
    scorer = Scorer("race", args, SCORE_SIZE)
    for steps in RACE_STEPS:
        scores = score_run(scorer, "nanoddpm", args, steps=steps)
        if scores["kid"] <= MAX_GOOD_KID and scores["copies"] <= MAX_GOOD_COPIES:
            return score_peer(scorer, args, PEER_TIME_FACTOR * scores["seconds"], *PEER)


def run_ablation(args: Namespace) -> None:
    """Go from the baseline to the default, one change a row, at equal time and size."""
    scorer = Scorer("ablation", args, ABLATION_SIZE)
    baseline = train.PRESETS["baseline"] | {"gate": False}
    flags = {name: baseline[name] for names in ABLATIONS.values() for name in names}
    for label, names in ABLATIONS.items():
        flags = {name: value for name, value in flags.items() if name not in names}
        steps = count_steps_within(args, args.seconds, size=ABLATION_SIZE, **flags)
        score_run(scorer, label, args, size=ABLATION_SIZE, steps=steps, **flags)


def compare_requests(name: str, rows: dict[str, dict[str, Any]], args: Namespace) -> None:
    """Time and score the samples of one checkpoint, for each row's flags."""
    model = checkpoint.load(args.ckpt, devices.find_device(args.device))
    scorer = Scorer(name, args, model.size)
    shared_flags = {"n": args.n, "seed": args.seed, "sampler": args.sampler, "steps": args.steps}
    for label, flags in rows.items():
        start_time = time.perf_counter()
        images = list(sample.generate(model, sample.Request(**shared_flags | flags)))
        rate = len(images) / (time.perf_counter() - start_time)
        scorer.report_row(label, images, samples_per_second=rate)


def time_commands(args: Namespace) -> None:
    """Time each command as a whole process, and as a call of its imported `main`."""
    paths = {"ckpt": args.ckpt.resolve(), "data": args.data.resolve()}
    print_row("command", "process", "import")
    with TemporaryDirectory() as process_directory, TemporaryDirectory() as import_directory:
        for command in COMMANDS:
            script, *flags = (word.format(**paths) for word in command.split())
            module = importlib.import_module(f"nanoddpm.{Path(script).stem}")
            arguments = [sys.executable, REPOSITORY / script, *flags]
            run_process = partial(subprocess.check_output, arguments, cwd=process_directory)
            with chdir(import_directory), redirect_stdout(None):
                seconds = [timeit(f, number=1) for f in (run_process, partial(module.main, flags))]
            print_row(command, *seconds)


@cli.handle_errors()
def main(argv: list[str] | None = None) -> None:
    samplers = {f"{s} {n}": {"sampler": s, "steps": n} for n in (4, 12) for s in sample.SAMPLERS}
    prompts = {prompt: {"prompt": prompt, "n": GRID_COLUMNS} for prompt in PROMPTS}
    parts: dict[str, Any] = {
        "race": run_race,
        "peers": compare_peers,
        "ablation": run_ablation,
        "speed": time_commands,
        "quality": partial(compare_requests, "quality", {"default": {}}),
        "samplers": partial(compare_requests, "samplers", samplers),
        "prompts": partial(compare_requests, "prompts", prompts),
    }
    parser = cli.Parser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--data", type=Path, default=REPOSITORY / "emojis", help="the dataset")
    parser.add_argument("--ckpt", type=Path, default=REPOSITORY / "pretrained/emojis.pt")
    parser.add_argument("--n", type=int, default=256, help="samples in a scored row")
    parser.add_argument("--sampler", default="ddpm", help="as in sample.py")
    parser.add_argument("--steps", type=int, help="as in sample.py")
    parser.add_argument("--seconds", type=float, default=60, help="of a row of ablation or peers")
    parser.add_argument("--seed", type=int, default=0, help="of the training and the samples")
    parser.add_argument("--device", default="auto", help=cli.DEVICE_HELP)
    args = parser.parse_args(argv)
    OUTPUT_DIRECTORY.mkdir(parents=True, exist_ok=True)
    for part in args.parts:
        parts[part](args)


if __name__ == "__main__":
    main()
