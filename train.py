"""Train a diffusion model on a directory of images: python train.py --data emojis/

The defaults depart from Ho et al. to save time and to avoid copies; `--preset baseline` follows
the paper. Stop a run at any time. The same command resumes from the last step.
"""

import copy
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from nanoddpm import checkpoint, configuration, data, ddpm, runs, sample, unet
from nanoddpm.algorithms import clusters, copies, muon, variance, windows
from nanoddpm.system import cli, devices
from nanoddpm.system.cli import define_flag as flag

STEPS_PER_IMAGE = 14  # of a default run; the more often an image is seen, the more it is copied
MIN_STEPS = 1500  # of a default run, however small the dataset
MAX_STEPS = 4000  # and however large; these take about ten minutes on a CPU
MAX_UNPATCHED_SIZE = 32  # larger images are folded into 2 x 2 patches
EMA_WARMUP = 10  # after n steps the EMA's decay is n / (n + this), until that reaches ema_decay
PREVIEW_STEPS = 6  # sampling steps; few, since a run has up to 40 previews

PRESETS: dict[str, dict[str, Any]] = {"default": {}}  # each changes TrainingConfig's defaults
PRESETS["gpu"] = {"widths": (64, 128, 256), "bottleneck": 256, "batch": 64, "steps": 18_000}
HO_METHOD = {  # turns off our optional techniques; docs/equations.md lists the small remainder
    "schedule": "linear", "shift": 1, "predict": "eps", "timestep_power": 1, "edge_loss_weight": 0,
    "color_loss_weight": 0, "low_noise_weighting": False, "window": 0, "clusters": 1,
    "tokens": False, "transparency": False, "optimizer": "adam", "embedding_lr_factor": 1,
    "weight_decay": 0, "lr_decay_fraction": 0, "norm": "group", "pointwise_levels": 0, "patch": 1,
}  # fmt: skip
PRESETS["baseline"] = HO_METHOD | {  # the paper, small enough for a CPU
    "T": 1000, "sample_all_timesteps": True, "size": 24, "lr": 1e-3, "steps": 3000,
    "copy_samples": 0,
}  # fmt: skip
PRESETS["classic"] = HO_METHOD | {  # a large U-Net and T = 200, as in many tutorials; for a GPU
    "widths": (96, 192, 384, 384), "bottleneck": 768, "blocks": 2, "batch": 64, "lr": 1e-4,
    "ema_decay": 0.995, "steps": 8000,
}  # fmt: skip


@dataclass(frozen=True)
class TrainingConfig:
    """Every choice in a run. Each field is a flag, and `flag` adds a help text and bounds."""

    preset: str = flag("default", "sets the defaults of the other flags", choices=PRESETS)
    steps: int = flag(None, f"(default: {STEPS_PER_IMAGE} an image, up to {MAX_STEPS})", (1, 10**8))
    size: tuple[int, ...] | int = flag(None, "longer side, or H W (default: up to 64)", (8, 256))
    window: int = flag(None, "rows the network sees; 0 is all (default: by image count)", (0, 256))
    clusters: int = flag(None, "k-means labels; 1 is off (default: by image count)", (1, 256))
    mirror: bool = flag(False, "also train on every image flipped left to right")
    batch: int = flag(16, "images per step and device, or as many pixels in windows", (1, 4096))
    lr: float = flag(1e-2, "peak learning rate", (1e-9, 1))
    seed: int = flag(0, "of the weights and the batches", (0, cli.MAX_SEED))
    start: str | None = flag(None, "a checkpoint to fine-tune", name="from")
    # The diffusion (ddpm.py), which `build_diffusion` passes them to
    T: int = flag(ddpm.T, "number of timesteps", (2, 4000))
    schedule: str = flag("cosine", "of the noise, shifted by --shift", choices=ddpm.SCHEDULES)
    shift: float = flag(None, "factor on sigma; 1 is unshifted (default: 3 at size 64)", (0.1, 100))
    predict: str = flag("x0", "the network's target", choices=ddpm.PREDICTION_TARGETS)
    variance: str = flag("posterior", "of a reverse step", choices=variance.VARIANCES)
    timestep_power: float = flag(1.4, "t = T u^this for uniform u; 1 is uniform", (0.1, 10))
    edge_loss_weight: float = flag(8, "of the error's edges; 0 is off", (0, 1000))
    color_loss_weight: float = flag(8, "of the error's color differences; 0 is off", (0, 1000))
    low_noise_weighting: bool = flag(True, "give the loss more weight at low noise")
    sample_all_timesteps: bool = flag(False, "make sample.py follow the paper, with all T steps")
    inner_window_weight: float = flag(1, "of inner windows; less gives fewer copies", (1e-6, 1))
    # The data and its labels
    transparency: bool = flag(True, "learn alpha, if most of the images have it")
    tokens: bool = flag(True, "condition on file names, directory names and captions")
    token_dropout: float = flag(0.3, "probability of dropping one token of an image", (0, 1))
    condition_dropout: float = flag(0.5, "probability of dropping all its tokens", (0, 1))
    cluster_dropout: float = flag(0.1, "probability of dropping its cluster", (0, 1))
    # The optimization
    optimizer: str = flag("muon", "of the weight matrices", choices=("muon", "adam"))
    embedding_lr_factor: float = flag(5, "on --lr, for position and label vectors", (0, 100))
    weight_decay: float = flag(0.015, "of the weight matrices", (0, 1))
    warmup_steps: int = flag(30, "over which the learning rate rises", (0, 10**8))
    lr_decay_fraction: float = flag(0.5, "last part of the run, in which it falls to 0", (0, 1))
    grad_clip: float = flag(1, "largest norm of the gradient; 0 is off", (0, 1000))
    ema_decay: float = flag(0.99, "of the EMA weights, which sample; 0 is off", (0, 0.99999))
    # The network (unet.py). The U-Net's constructor gets each field that it has a parameter for.
    network: str = flag("unet", "a class registered in unet.py", choices=unet.NETWORKS)
    widths: tuple[int, ...] = flag(unet.WIDTHS, "channels at each level", (1, 4096))
    bottleneck: int = flag(unet.BOTTLENECK, "channels inside the middle block", (1, 4096))
    attention: tuple[int, ...] = flag((2,), "levels with self-attention, from 0", (0, 7))
    patch: int = flag(None, "side of the input patches (default: 2 above size 32)", (1, 8))
    blocks: int = flag(1, "residual blocks per level and side", (1, 16))
    norm: str = flag("layer", "in the residual blocks", choices=unet.NORMS)
    pointwise_levels: int = flag(2, "top levels that save time with 1 x 1 convolutions", (0, 8))
    gate: bool = flag(None, "pass the input through at low noise (default: if predicting x0)")
    embedding_dim: int = flag(unet.EMBEDDING_DIM, "of t and the labels", (1, 4096))
    frequency_count: int = flag(unet.FREQUENCY_COUNT, "sine pairs that encode t", (1, 1024))
    frequency_range: tuple[float, float] = flag(unet.FREQUENCY_RANGE, "of t's sines", (1e-9, 10))
    attention_head_count: int = flag(unet.ATTENTION_HEAD_COUNT, "per attention layer", (1, 64))
    group_count: int = flag(unet.GROUP_COUNT, "of --norm group", (1, 64))
    # The execution
    bf16: bool = flag(True, "compute in bfloat16, if the hardware has it")
    compile: bool = flag(False, "run the network through torch.compile; for a GPU")
    previews: bool = flag(True, "sample a grid at every checkpoint")
    copy_samples: int | None = flag(None, "tested at the end (default: up to 100)", (0, 10**5))

    def __post_init__(self) -> None:
        cli.validate_flags(self)


@devices.join_ranks()  # only under torchrun, which starts one process for each GPU
def train(
    data_directory: Path | str,
    out: Path | str = ".",
    device: str = "auto",
    overwrite: bool = False,
    **flags: Any,
) -> checkpoint.Model:
    """Train, or resume the run in `out`, and return the EMA model. `flags` are TrainingConfig's."""
    target = devices.find_device(device)
    run = runs.TrainingRun(Path(out), overwrite, flags.get("start"))
    config = configuration.merge_config(TrainingConfig, PRESETS, flags, run)
    originals = run.load_dataset(data_directory, config.size, config.transparency, config.tokens)
    dataset = data.add_mirror_images(originals) if config.mirror else originals
    config = resolve_config(config, dataset)  # immutable from here on
    centroids = run.settings.get("centroids")  # a resumed run has them
    if centroids is None:
        centroids = clusters.find_centroids(dataset.images, config.clusters)
    dataset = data.add_clusters(dataset, centroids).to(target)

    diffusion = build_diffusion(config, run.inherited.get("alpha_bar"), target)
    settings = checkpoint.build_settings(asdict(config), diffusion, dataset, centroids)
    configuration.validate_settings(settings)
    devices.seed_torch(config.seed)
    network = checkpoint.build_network(settings, target, run.parent)  # by default, a unet.UNet
    ema = copy.deepcopy(network).eval()
    model = checkpoint.Model(ema, diffusion, settings)
    optimizer = build_optimizer(network, config, target)
    start_step = run.restore(model, network, optimizer)
    forward = devices.distribute(network)  # under torchrun, it averages the ranks' gradients
    if config.compile:
        forward = torch.compile(forward, mode="reduce-overhead")
    batch_size = config.batch * model.shape[1] // config.window  # in windows, not in images

    with run.start(config.steps, config.batch):
        for step in range(start_step + 1, config.steps + 1):  # Ho, Algorithm 1, lines 1 and 6
            devices.seed_torch(config.seed, step, devices.get_rank())  # so that resuming is exact
            x0, conditioning = data.get_batch(dataset, batch_size, config.window)  # line 2
            conditioning["labels"] = drop_labels(conditioning["labels"], len(centroids), config)
            with devices.use_bf16(target, config.bf16):
                loss = diffusion.loss(forward, x0, **conditioning)  # lines 3 to 5
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(network.parameters(), config.grad_clip or torch.inf)
            set_learning_rate(optimizer, step, config)
            optimizer.step()
            update_ema(ema, network, step, config.ema_decay)

            run.log(step, loss=loss)  # each keyword is a column of loss.csv, at any step
            if run.is_checkpoint_step(step) or run.is_interrupted:
                run.save(step)
                run.write_progress(sample_preview(model, config) if config.previews else ())
            if run.is_interrupted:
                break

    sample_count = copies.get_sample_count(config.copy_samples, config.steps * config.batch)
    if sample_count and devices.get_rank() == 0:
        run.report_copies(sample.generate(model, sample.Request(n=sample_count)), originals.images)
    return model


def resolve_config(config: TrainingConfig, dataset: data.Dataset) -> TrainingConfig:
    """Replace each None by the rule for it."""
    image_count, _, height, width = dataset.images.shape
    rules: dict[str, Any] = {
        "size": max(height, width),
        "steps": min(MAX_STEPS, max(MIN_STEPS, STEPS_PER_IMAGE * image_count)),
        "window": windows.get_default_height(height, image_count, unet.NETWORKS[config.network]),
        "clusters": clusters.get_default_count(image_count),
        "shift": checkpoint.get_default_shift(height, width),
        "patch": 2 if height * width > MAX_UNPATCHED_SIZE**2 else 1,
        "gate": config.predict == "x0",
    }
    config = replace(config, **{k: rule for k, rule in rules.items() if getattr(config, k) is None})
    return replace(config, window=config.window or height)


def build_diffusion(
    config: TrainingConfig, saved_alpha_bar: list[float] | None, device: torch.device
) -> ddpm.Diffusion:
    alpha_bar = ddpm.shift_schedule(ddpm.SCHEDULES[config.schedule](config.T), config.shift)
    if saved_alpha_bar:  # weights that are already trained keep their schedule
        alpha_bar = torch.tensor(saved_alpha_bar)
    return variance.VARIANCES[config.variance](  # ddpm.Diffusion, or a subclass of it
        alpha_bar.to(device),
        predict=config.predict,
        timestep_power=config.timestep_power,
        edge_loss_weight=config.edge_loss_weight,
        low_noise_weighting=config.low_noise_weighting,
        color_loss_weight=config.color_loss_weight,
    )


def build_optimizer(
    network: nn.Module, config: TrainingConfig, device: torch.device
) -> torch.optim.Optimizer:
    groups = muon.group_parameters(network, config.weight_decay, config.embedding_lr_factor)
    if config.optimizer == "adam":
        return torch.optim.AdamW(groups, betas=muon.ADAM_BETAS, weight_decay=0, fused=True)
    return muon.Muon(groups, use_bf16=config.bf16 and devices.has_bf16(device))


def drop_labels(labels: Tensor, cluster_count: int, config: TrainingConfig) -> Tensor:
    """Drop labels at random, since guidance needs a network that also works without them."""
    tokens, cluster = labels.split([labels.shape[1] - cluster_count, cluster_count], dim=1)
    tokens = tokens * (torch.rand_like(tokens) >= config.token_dropout)  # each must work alone
    tokens = tokens * (torch.rand_like(tokens[:, :1]) >= config.condition_dropout)
    cluster = cluster * (torch.rand_like(cluster[:, :1]) >= config.cluster_dropout)
    return torch.cat([tokens, cluster], dim=1)


def set_learning_rate(optimizer: torch.optim.Optimizer, step: int, config: TrainingConfig) -> None:
    """Rise linearly, hold, and fall linearly to 0. `step` counts from 1."""
    warmup = step / max(1, config.warmup_steps)
    decay = (config.steps + 1 - step) / max(1, config.lr_decay_fraction * config.steps)
    for group in optimizer.param_groups:
        group["lr"] = config.lr * min(warmup, 1, decay) * group["lr_factor"]


@torch.no_grad()
def update_ema(ema: nn.Module, network: nn.Module, step: int, ema_decay: float) -> None:
    """Update the exponential moving average of the weights, which samples better than they do."""
    decay = min(ema_decay, (step - 1) / (step - 1 + EMA_WARMUP))
    for average, parameter in zip(ema.parameters(), network.parameters(), strict=True):
        average.lerp_(parameter, 1 - decay)
    for ema_buffer, buffer in zip(ema.buffers(), network.buffers(), strict=True):
        ema_buffer.copy_(buffer)  # such as the statistics of a BatchNorm


def sample_preview(model: checkpoint.Model, config: TrainingConfig) -> Iterator[Image.Image]:
    """Yield ten quick samples, without guidance, from the same noise each time."""
    steps = min(PREVIEW_STEPS, config.T)
    request = sample.Request(steps=steps, guidance=0 if len(model.centroids) else None)
    with devices.use_bf16(model.device, config.bf16):
        yield from sample.generate(model, request)


@cli.handle_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(description=__doc__)
    parser.add_argument("--data", required=True, metavar="DIR", help="directory of images")
    parser.add_argument("--out", default=".", metavar="DIR", help="of the run (default: .)")
    parser.add_argument("--device", default="auto", help=cli.DEVICE_HELP)
    parser.add_argument("--overwrite", action="store_true", help="restart the run in --out")
    parser.add_fields(TrainingConfig)
    flags = vars(parser.parse_args(argv))
    train(flags.pop("data"), **flags)


if __name__ == "__main__":
    main()
