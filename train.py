"""Train a diffusion model on a directory of images: python train.py --data emojis/

The defaults depart from Ho et al. to save time and to avoid copies; `--preset baseline` follows
the paper. Stop a run at any time. The same command resumes from the last step.
"""

import copy
import inspect
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from nanoddpm import checkpoint, data, ddpm, sample, unet
from nanoddpm.algorithms import clusters, copies, divergence, muon, variance, windows
from nanoddpm.algorithms.clusters import CLUSTER_COUNT_LIMIT
from nanoddpm.utils import (
    cli,
    configuration,
    devices,
    logs,
    progress,
    ranks,
    runs,
    seeding,
    summaries,
)
from nanoddpm.utils.cli import define_flag as flag
from nanoddpm.utils.errors import InputError, Interrupted, handle_cli_errors
from nanoddpm.utils.interrupts import Interrupt

MAX_STEPS = 4000  # of a default run, which then takes about ten minutes on a CPU
MIN_STEPS = 1500  # of a default run, however small the dataset
STEPS_PER_IMAGE = 60  # between those two
MAX_UNPATCHED_SIZE = 32  # larger images are folded into 2 x 2 patches
EMA_WARMUP = 10  # after n steps the EMA's decay is n / (n + this), until that reaches ema_decay
CHECKPOINT_COUNT = 40  # in a run, each with a preview
MIN_CHECKPOINT_INTERVAL = 100  # steps; a short run has fewer checkpoints
PREVIEW_STEPS = 8  # sampling steps; few, since a run has many previews
COMMON_FLAG_COUNT = 10  # --help lists this many fields of TrainingConfig first

PRESETS: dict[str, dict[str, Any]] = {}  # each is a set of changes to TrainingConfig's defaults
PRESETS["default"] = {}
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
# A large U-Net for a GPU, with the paper's betas at T = 200, as many tutorials have them. That is
# not the paper's schedule: x_T keeps 0.36 of x0, although sampling starts from pure noise.
PRESETS["classic"] = HO_METHOD | {
    "widths": (96, 192, 384, 384), "bottleneck": 768, "blocks": 2, "batch": 64, "lr": 1e-4,
    "ema_decay": 0.995, "steps": 8000,
}  # fmt: skip


@dataclass(frozen=True)
class TrainingConfig:
    """Every choice in a run. Each field is a flag. `resolve_config` replaces each None.

    The numbers were tuned on emojis/, for the best samples in ten minutes on a CPU.
    """

    preset: str = flag("default", "sets the defaults of the other flags", choices=PRESETS)
    steps: int = flag(None, f"(default: {MAX_STEPS}, or fewer for a small dataset)", (1, 10**8))
    size: int = flag(None, "side in pixels (default: 64, or the images' if less)", (16, 256))
    window: int = flag(
        None, "rows that the network sees; 0 is all (default: by the image count)", (0, 256)
    )
    clusters: int = flag(
        None, "k-means labels; 1 is off (default: by the image count)", (1, CLUSTER_COUNT_LIMIT)
    )
    mirror: bool = flag(False, "also train on every image flipped left to right")
    batch: int = flag(16, "images per step and device, or as many pixels in windows", (1, 4096))
    lr: float = flag(1e-2, "peak learning rate", (1e-9, 1))
    seed: int = flag(0, "of the weights and the batches", (0, cli.MAX_SEED))
    start: str | None = flag(None, "a checkpoint to fine-tune", name="from")
    # The diffusion (ddpm.py)
    T: int = flag(ddpm.T, "number of timesteps", (2, 4000))
    schedule: str = flag("cosine", "of the noise, shifted by --shift", choices=ddpm.SCHEDULES)
    shift: float = flag(None, "factor on sigma; 1 is unshifted (default: 3 at size 64)", (0.1, 100))
    predict: str = flag("x0", "the network's target", choices=ddpm.PREDICTION_TARGETS)
    variance: str = flag("posterior", "of a reverse step", choices=variance.VARIANCES)
    timestep_power: float = flag(1.4, "t = T u^this for uniform u; 1 is uniform", (0.1, 10))
    edge_loss_weight: float = flag(8, "of the error's edges; 0 is off", (0, 1000))
    color_loss_weight: float = flag(8, "of the error's color differences; 0 is off", (0, 1000))
    low_noise_weighting: bool = flag(True, "give the loss more weight at low noise")
    sample_all_timesteps: bool = flag(False, "make T the default of sample.py's --steps")
    inner_window_weight: float = flag(1, "in the blend; less gives fewer copies", (1e-6, 1))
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
    # The network (unet.py)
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
    frequency_range: tuple[float, float] = flag(unet.FREQUENCY_RANGE, "of the sines", (1e-9, 10))
    attention_head_count: int = flag(unet.ATTENTION_HEAD_COUNT, "per attention layer", (1, 64))
    group_count: int = flag(unet.GROUP_COUNT, "of --norm group", (1, 64))
    # The execution
    bf16: bool = flag(True, "compute in bfloat16, if the hardware has it")
    cuda_graph: bool = flag(None, "replay the step as a CUDA graph (default: for the U-Net)")
    previews: bool = flag(True, "sample a grid at every checkpoint")
    copy_samples: int = flag(100, "samples tested for copies at the end; 0 is off", (0, 10**5))

    def __post_init__(self) -> None:
        cli.validate_flags(self)


# The fields that are passed to the U-Net's constructor, under the same names.
ARCHITECTURE_FIELDS = (
    "widths", "bottleneck", "attention", "patch", "blocks", "norm", "pointwise_levels",
    "embedding_dim", "frequency_count", "frequency_range", "attention_head_count", "group_count",
)  # fmt: skip


def train(
    data_directory: Path | str,
    out: Path | str = ".",
    device: str = "auto",
    overwrite: bool = False,
    **flags: Any,
) -> checkpoint.Model:
    """Train, or resume the run in `out`, and return the EMA model. `flags` are TrainingConfig's."""
    with (
        ranks.open_process_group(device) as selected_device,
        runs.open_run_directory(Path(out), overwrite) as run,
    ):
        return run_training(
            data_directory, configuration.normalize_flags(flags), run, selected_device
        )


def run_training(
    data_directory: Path | str, flags: dict[str, Any], run: runs.RunDirectory, device: torch.device
) -> checkpoint.Model:
    # ---- The configuration and the dataset. A resumed run keeps those that it started with.
    parent = checkpoint.load(flags["start"]) if "start" in flags and not run.saved else None
    parent_settings = parent.settings if parent else {}
    config = configuration.merge_config(
        TrainingConfig, PRESETS, flags, run, parent_settings, ARCHITECTURE_FIELDS
    )
    dataset = data.load_dataset(data_directory, **configuration.get_dataset_options(config, run))
    run.check_dataset(data_directory, dataset.image_digest, dataset.label_digest, dataset.labels)
    config = resolve_config(config, dataset)  # nothing changes it from here on

    # Each image gets one more label, its k-means cluster: a broad attribute such as its color.
    centroids = run.settings.get("centroids")
    if centroids is None:
        centroids = clusters.find_centroids(dataset.images, config.clusters)
    labels = torch.cat([dataset.labels, clusters.assign_clusters(dataset.images, centroids)], dim=1)
    dataset = replace(dataset, images=dataset.images.to(device), labels=labels.to(device))

    # ---- The diffusion, the network, its EMA and the optimizer
    alpha_bar = build_schedule(config, parent_settings or run.settings)
    diffusion = variance.VARIANCES[config.variance](  # a ddpm.Diffusion, or a subclass of it
        alpha_bar.to(device),
        config.predict,
        config.timestep_power,
        config.edge_loss_weight,
        config.low_noise_weighting,
        config.color_loss_weight,
    )
    seeding.seed_torch(config.seed)
    network_arguments = get_network_arguments(config, dataset, alpha_bar)
    network = devices.move_network(unet.NETWORKS[config.network](**network_arguments), device)
    if parent:
        checkpoint.load_pretrained_weights(network, dataset.vocabulary, parent)
    ema = copy.deepcopy(network).eval()
    optimizer = build_optimizer(network, config, device)
    start_step = run.restore(network, ema, optimizer)
    settings = checkpoint.build_settings(diffusion, dataset, centroids, config.window)
    settings |= checkpoint.describe_training(asdict(config), network_arguments)
    model = checkpoint.Model(ema, diffusion, settings)

    # ---- One step: Ho's Algorithm 1, lines 2 to 5
    # x0 is a window: a band of an image's rows. A network that saw full images would memorize them.
    # sample.py blends the predictions for overlapping windows, which share a cluster.
    row_offsets = torch.tensor(
        windows.get_window_offsets(config.size, config.window), device=device
    )
    batch_size = config.batch * config.size // config.window

    def get_batch() -> tuple[Tensor, dict[str, Tensor]]:
        x0, conditioning = data.get_batch(
            dataset, batch_size, row_offsets, config.window, config.mirror
        )
        conditioning["labels"] = drop_labels(
            conditioning["labels"], len(dataset.vocabulary), config
        )
        return x0, conditioning

    def train_step(step: Tensor) -> Tensor:
        x0, conditioning = get_batch()  # line 2
        with devices.use_bf16(device, config.bf16):
            loss = diffusion.loss(network, x0, **conditioning)  # lines 3 to 5
        take_gradient_step(loss, network, optimizer, step, config)  # line 5
        update_ema(ema, network, step, config.ema_decay)
        return loss.detach()

    run_step = devices.apply_cuda_graph(train_step, device, [optimizer], config.cuda_graph)

    # ---- The loop
    is_main_rank = ranks.get_rank() == 0  # under torchrun, only one process samples and writes
    interrupt = Interrupt()
    logger = logs.StepLogger(start_step, config.steps, config.batch, interrupt)
    report = progress.ProgressReport(run.path, run.history, config.steps, dataset.vocabulary)
    detector = divergence.DivergenceDetector(diffusion, network, ema, get_batch())
    defaults = resolve_config(TrainingConfig(config.preset, **PRESETS[config.preset]), dataset)
    run.prepare(settings, ema, config.steps)
    with interrupt.defer_signals():
        logs.print_line(summaries.describe_run(config, defaults, dataset, model, run), interrupt)
        report.write()
        for step in range(start_step + 1, config.steps + 1):  # Algorithm 1, lines 1 and 6
            seeding.seed_torch(config.seed, step, ranks.get_rank())  # so that resuming is exact
            loss = run_step(torch.tensor(float(step)))
            logger.log_step(step, loss)

            stop_signal = ranks.all_reduce_max(interrupt.signal_number)
            if is_checkpoint_step(step, config.steps) or stop_signal:
                if cause := detector.find_divergence():
                    report.write(is_running=False)
                    raise InputError(
                        f"training diverged by step {step}: {cause}; {runs.DIVERGENCE_ADVICE}"
                    )
                preview = sample_preview(model) if config.previews and is_main_rank else None
                report.add_row(step, logger.pop_mean_loss(), preview)
                run.save(step, settings, network, ema, optimizer)
                report.write(is_running=not stop_signal)
            if stop_signal and step < config.steps:
                logs.print_line(f"saved at step {step}; to resume, rerun without --overwrite")
                raise Interrupted(stop_signal)

    # ---- The copy rate of the finished model
    if config.copy_samples and is_main_rank and not interrupt.signal_number:
        last_row = run.history[-1]
        if last_row["copies"] is None:
            logs.print_line(f"{run.ema_path} is saved; testing its samples for copies")
            last_row["copies"] = measure_copy_rate(model, dataset, config.copy_samples)
        if start_step < config.steps:
            run.save(config.steps, settings, network, ema, optimizer)
            report.write()
        logs.print_line(summaries.describe_copy_rate(last_row["copies"], config))
    return model


def take_gradient_step(
    loss: Tensor,
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    step: Tensor,
    config: TrainingConfig,
) -> None:
    optimizer.zero_grad()
    loss.backward()
    ranks.average_gradients(network)  # only under torchrun
    if config.grad_clip:  # limits the effect of an outlier batch
        nn.utils.clip_grad_norm_(network.parameters(), config.grad_clip)
    learning_rate = get_learning_rate(step, config)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * group["lr_factor"]
    optimizer.step()


def get_learning_rate(step: Tensor, config: TrainingConfig) -> Tensor:
    """Rise linearly, hold, and fall linearly. `step` counts from 1; a CUDA graph needs a tensor."""
    warmup = step / max(1, config.warmup_steps)
    decay = (config.steps + 1 - step) / max(1, config.lr_decay_fraction * config.steps)
    return config.lr * torch.minimum(warmup, decay).clamp(max=1)


@torch.no_grad()
def update_ema(ema: nn.Module, network: nn.Module, step: Tensor, ema_decay: float) -> None:
    """Update the exponential moving average of the weights, which samples better than they do."""
    decay = ((step - 1) / (step - 1 + EMA_WARMUP)).clamp(max=ema_decay)
    weight = 1 - decay
    for average, parameter in zip(ema.parameters(), network.parameters(), strict=True):
        average.lerp_(parameter, weight)
    for ema_buffer, buffer in zip(ema.buffers(), network.buffers(), strict=True):
        ema_buffer.copy_(buffer)  # such as the statistics of a BatchNorm


def drop_labels(labels: Tensor, token_count: int, config: TrainingConfig) -> Tensor:
    """Drop labels at random, since guidance needs a network that also works without them."""
    tokens, cluster = labels.tensor_split([token_count], dim=1)
    tokens = tokens * (torch.rand_like(tokens) >= config.token_dropout)  # each must work alone
    tokens = tokens * (torch.rand_like(tokens[:, :1]) >= config.condition_dropout)
    cluster = cluster * (torch.rand_like(cluster[:, :1]) >= config.cluster_dropout)
    return torch.cat([tokens, cluster], dim=1)


def build_schedule(config: TrainingConfig, earlier_settings: dict[str, Any]) -> Tensor:
    """Return alpha_bar. Weights that are already trained keep the schedule that they had."""
    if earlier_settings:
        return torch.tensor(earlier_settings["alpha_bar"])
    alpha_bar = ddpm.shift_schedule(ddpm.SCHEDULES[config.schedule](config.T), config.shift)
    if not (alpha_bar[-1] > 0 and (alpha_bar.diff() < 0).all()):  # the samplers divide by both
        raise InputError(
            f"alpha_bar must fall at every timestep and stay above 0, and under --schedule "
            f"{config.schedule} --T {config.T} --shift {config.shift} it does not"
        )
    return alpha_bar


def build_optimizer(
    network: nn.Module, config: TrainingConfig, device: torch.device
) -> torch.optim.Optimizer:
    groups = muon.group_parameters(network, config.weight_decay, config.embedding_lr_factor)
    if config.optimizer == "adam":
        return torch.optim.AdamW(groups, betas=muon.ADAM_BETAS, weight_decay=0, fused=True)
    use_bf16 = config.bf16 and devices.has_bf16(device)
    return muon.Muon(groups, torch.bfloat16 if use_bf16 else torch.float32)


def get_network_arguments(
    config: TrainingConfig, dataset: data.Dataset, alpha_bar: Tensor
) -> dict[str, Any]:
    """Return the constructor's arguments. Any network may name those of the first group."""
    network_class = unet.NETWORKS[config.network]
    arguments: dict[str, Any] = {
        "channels": dataset.images.shape[1],
        "size": config.size,
        "label_count": dataset.labels.shape[1],
        "output_count": 2 if config.variance == "learned" else 1,
    }
    if issubclass(network_class, unet.UNet):
        arguments |= {name: getattr(config, name) for name in ARCHITECTURE_FIELDS}
        return arguments | {"gate_alpha_bar": alpha_bar.tolist() if config.gate else None}
    return checkpoint.select_arguments(network_class, arguments)


def is_checkpoint_step(step: int, step_count: int) -> bool:
    interval = max(MIN_CHECKPOINT_INTERVAL, step_count / CHECKPOINT_COUNT)
    return step == step_count or step // interval > (step - 1) // interval


def sample_preview(model: checkpoint.Model) -> Image.Image:
    """Generate a quick grid, without guidance, from the same noise each time."""
    steps = min(PREVIEW_STEPS, model.diffusion.T)
    request = sample.Request(steps=steps, guidance=0 if len(model.centroids) else None)
    with devices.use_bf16(model.device):
        return data.grid(list(sample.generate(model, request)))


def measure_copy_rate(model: checkpoint.Model, dataset: data.Dataset, sample_count: int) -> float:
    """Return the fraction of sample.py's default samples that novelty.py would call copies."""
    samples = data.stack_images(list(sample.generate(model, sample.Request(n=sample_count))))
    distances = copies.find_two_nearest(samples, dataset.images.cpu())
    return copies.is_copy(*distances).sum().item() / sample_count


def resolve_config(config: TrainingConfig, dataset: data.Dataset) -> TrainingConfig:
    """Replace each None by the rule for it, and reject combinations that cannot work."""
    image_count, _, size, _ = dataset.images.shape
    network_class = unet.NETWORKS[config.network]
    is_unet = issubclass(network_class, unet.UNet)
    # A network that is not told where a window lies gets full images.
    takes_windows = "row_offset" in inspect.signature(network_class.forward).parameters
    rules: dict[str, Any] = {
        "size": size,
        "steps": min(MAX_STEPS, max(MIN_STEPS, STEPS_PER_IMAGE * image_count)),
        "window": windows.get_default_height(size, image_count) if takes_windows else size,
        "clusters": clusters.get_default_count(image_count),
        "shift": ddpm.get_default_shift(size),
        "patch": 2 if size > MAX_UNPATCHED_SIZE else 1,
        "gate": is_unet and config.predict == "x0",
        "cuda_graph": is_unet,
    }
    values = rules | configuration.normalize_flags(asdict(config))
    values["window"] = values["window"] or size
    config = TrainingConfig(**values)
    if not windows.MIN_WINDOW_HEIGHT <= config.window <= size:
        raise InputError(
            f"--window {config.window} is not from {windows.MIN_WINDOW_HEIGHT} to --size {size}"
        )
    if config.gate and config.predict != "x0":
        raise InputError(f"--gate needs --predict x0, not {config.predict}")
    if is_unet:
        configuration.validate_unet(config)
    return config


@handle_cli_errors()
def main(argv: list[str] | None = None) -> None:
    parser = cli.Parser(description=__doc__)
    parser.add_argument("--data", required=True, metavar="DIR", help="directory of images")
    parser.add_argument(
        "--out", default=".", metavar="DIR", help="for ema.pt, resume.pt and progress/ (default: .)"
    )
    parser.add_argument("--device", default="auto", help=cli.DEVICE_HELP)
    parser.add_argument("--overwrite", action="store_true", help="restart the run in --out")
    parser.add_fields(TrainingConfig, COMMON_FLAG_COUNT)
    flags = vars(parser.parse_args(argv))
    train(flags.pop("data"), **flags)


if __name__ == "__main__":
    main()
