"""What surrounds a training loop: its log, its stop signals, and saving and resuming it safely."""

import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from nanoddpm import checkpoint, data, progress
from nanoddpm.algorithms import copies
from nanoddpm.inputs.images import Size
from nanoddpm.system import cli, devices, files
from nanoddpm.system.cli import InputError

CHECKPOINT_COUNT = 40  # in a run
MIN_CHECKPOINT_INTERVAL = 100  # steps; a short run has fewer checkpoints
LOG_INTERVAL_SECONDS = 10
MAX_LOSS_FACTOR = 2  # from one checkpoint to the next; a larger rise is divergence
FIRST_LOSS_COUNT = 10  # the highest of these stands for the loss before a run's first checkpoint
SCHEDULE_FIELDS = ("steps", "lr", "batch")  # a start that changes one of these is no plain resume
SMALL_IMAGE_COUNT = 50  # a dataset with fewer images is largely copied
HIGH_COPY_RATE = 0.15  # about twice that of a good run on a few hundred images


def get_file_digest(path: Path | str) -> str:
    return sha256(Path(path).read_bytes()).hexdigest()


class Run:
    """A loop with its state in one file. Call `restore`, then `log` and `save` inside `start`."""

    def __init__(self, resume_path: Path, advice: str, overwrite: bool = False) -> None:
        self.resume_path = resume_path
        self.advice = advice  # for a start that does not match the saved run
        self.file_version = self.get_file_version()
        try:
            self.saved = checkpoint.read(resume_path) if self.file_version and not overwrite else {}
        except InputError as error:
            raise InputError(f"{error}; {advice}") from None
        if self.saved and "step" not in self.saved:
            raise InputError(f"{resume_path} holds no training state; {advice}")
        self.step: int = self.saved.get("step", 0)  # of the last save
        self.identity: dict[str, Any] = self.saved.get("identity", {})
        self.history: list[progress.Row] = self.saved.get("history", [])  # a row for each save
        self.recent_loss: float | None = self.saved.get("recent_loss")
        self.columns: dict[str, list[Tensor]] = defaultdict(list)  # what was logged since then
        self.signal_number = 0
        self.is_interrupted = False

    def get_file_version(self) -> tuple[int, int] | None:
        """Return what changes whenever resume_path is replaced, or None if there is no such file."""
        status = self.resume_path.stat() if self.resume_path.exists() else None
        return (status.st_ino, status.st_mtime_ns) if status else None

    def check_identity(self, description: str, advice: str = "", **parts: object) -> None:
        """Record what the run depends on, and reject a start in which any of it differs."""
        for name, value in parts.items():
            if self.identity.setdefault(name, value) != value:
                source = f"{self.resume_path} is from a run with {description.format(name)}"
                raise InputError(f"{source}; {advice}{self.advice}")

    def restore(
        self, model: checkpoint.Model, network: nn.Module, optimizer: torch.optim.Optimizer
    ) -> int:
        """Load any saved state into the EMA model, the network and the optimizer. Return its step."""
        self.model, self.network, self.optimizer = model, network, optimizer
        lowest, highest = (
            -devices.get_max_over_ranks(-self.step),
            devices.get_max_over_ranks(self.step),
        )
        if lowest != highest:
            raise InputError(f"the ranks start at steps {lowest} to {highest}; each must see --out")
        if self.saved:
            checkpoint.load_weights(model.network, self.saved["weights"], self.resume_path)
            checkpoint.load_weights(network, self.saved["live"], self.resume_path)
        for name, state in self.saved.get("optimizer", {}).items():
            parameter = network.get_parameter(name)
            for key, value in state.items():  # fused Adam needs the parameter's memory layout
                like = parameter.new_empty(()) if key == "step" else torch.empty_like(parameter)
                optimizer.state[parameter][key] = like.copy_(value)
        return self.step

    @contextmanager
    def start(self, step_count: int, batch: int) -> Iterator[None]:
        """Save once, which finds a full disk. Then defer stop signals until the loop has ended."""
        self.step_count = step_count
        self.images_per_step = batch * int(os.environ.get("WORLD_SIZE", 1))
        self.last_line = self.step, time.monotonic()
        with cli.defer_signals(lambda number: setattr(self, "signal_number", number)):
            if 0 < self.step < step_count:
                self.print_line(f"resuming at step {self.step}")
            if devices.get_rank() == 0:
                self.prepare_files()
            yield
        if self.is_interrupted:
            self.print_line(f"saved at step {self.step}; to resume, rerun without any --overwrite")
            raise KeyboardInterrupt(self.signal_number or signal.SIGINT)

    def print_line(self, line: str) -> None:
        """Print on rank 0. A closed pipe or terminal stops the run, as a signal does."""
        try:
            if devices.get_rank() == 0:
                print(line, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            self.signal_number = signal.SIGTERM

    def log(self, step: int, **values: Tensor | float) -> None:
        """Record the values. The next `save` adds a row with the mean of each since the last."""
        for name, value in values.items():  # as tensors, since reading one would wait for a GPU
            self.columns[name].append(torch.as_tensor(value).detach().float())
        last_step, last_time = self.last_line
        seconds = time.monotonic() - last_time
        if step > last_step and (seconds > LOG_INTERVAL_SECONDS or step == self.step_count):
            means = "  ".join(f"{name} {mean:.4f}" for name, mean in self.get_means().items())
            steps_per_second = (step - last_step) / max(seconds, 1e-9)
            minutes, seconds = divmod(round((self.step_count - step) / steps_per_second), 60)
            speed = f"{self.images_per_step * steps_per_second:.1f} images/s"
            self.print_line(
                f"step {step}/{self.step_count}  {means}  {speed}  {minutes}:{seconds:02} left"
            )
            self.last_line = step, time.monotonic()
        self.is_interrupted = devices.get_max_over_ranks(self.signal_number) > 0

    def get_means(self) -> dict[str, float]:
        return {name: torch.stack(values).mean().item() for name, values in self.columns.items()}

    def is_checkpoint_step(self, step: int) -> bool:
        interval = max(MIN_CHECKPOINT_INTERVAL, self.step_count / CHECKPOINT_COUNT)
        return step == self.step_count or step // interval > (step - 1) // interval

    def save(self, step: int) -> None:
        """Write a checkpoint, unless the loss has doubled or anything is not finite."""
        losses = torch.stack(self.columns["loss"])
        previous = self.recent_loss or losses[:FIRST_LOSS_COUNT].max().item()
        # The mean of the few steps before a stop is noisy, so it counts in proportion.
        weight = min(1, len(losses) / MIN_CHECKPOINT_INTERVAL)
        loss = previous + weight * (losses.mean().item() - previous)
        is_finite = all(parameter.isfinite().all() for parameter in self.network.parameters())
        if devices.get_max_over_ranks(int(not (is_finite and loss <= MAX_LOSS_FACTOR * previous))):
            cause = f"the loss went from {previous:.3g} to {loss if is_finite else torch.nan:.3g}"
            raise InputError(f"diverged by step {step}: {cause}; step {self.step} is kept")
        self.step, self.recent_loss = step, loss
        self.history.append({"step": step, "loss": None, "copies": None} | self.get_means())
        self.columns.clear()
        if devices.get_rank() == 0:
            self.write_files()

    def get_model_contents(self) -> dict[str, Any]:
        return {"settings": self.model.settings, "weights": self.model.network.state_dict()}

    def prepare_files(self) -> None:
        self.write_files()

    def write_files(self, model_path: Path | None = None) -> None:
        """Write any model file first, so that resume_path is never ahead of it."""
        if self.get_file_version() not in (self.file_version, None):
            raise InputError(f"another run has written {self.resume_path}; choose another --out")
        contents = self.get_model_contents()
        if model_path:
            files.write_atomically(model_path, checkpoint.serialize(contents))
        state = self.optimizer.state
        self.saved = contents | {
            "step": self.step,
            "live": self.network.state_dict(),
            "optimizer": {
                name: state[p] for name, p in self.network.named_parameters() if p in state
            },
            "history": self.history,
            "identity": self.identity,
            "recent_loss": self.recent_loss,
        }
        self.write_saved_state()

    def write_saved_state(self) -> None:
        files.write_atomically(self.resume_path, checkpoint.serialize(self.saved))
        self.file_version = self.get_file_version()


class TrainingRun(Run):
    """The run of train.py, whose directory also has ema.pt and progress/."""

    def __init__(self, directory: Path, overwrite: bool, parent_path: Path | str | None) -> None:
        advice = "choose another --out, or restart with --overwrite"
        super().__init__(directory / "resume.pt", advice, overwrite)
        self.directory = directory
        self.ema_path = directory / "ema.pt"
        if self.ema_path.exists() and not self.saved and not overwrite:
            raise InputError(f"--out {directory} has an ema.pt that cannot be resumed; {advice}")
        if parent_path and Path(parent_path).resolve() in (
            self.ema_path.resolve(),
            self.resume_path.resolve(),
        ):
            raise InputError(f"--from {parent_path} would be overwritten; choose another --out")
        if parent_path or not self.saved:
            digest = get_file_digest(parent_path) if parent_path else None
            self.check_identity("other weights in --from, or none", parent=digest)
        self.parent = checkpoint.load(parent_path) if parent_path and not self.saved else None
        self.settings: checkpoint.Settings = self.saved.get("settings", {})
        self.inherited = self.parent.settings if self.parent else self.settings
        self.alpha_bar = torch.tensor(self.inherited["alpha_bar"]) if self.inherited else None

    def load_dataset(
        self, directory: Path | str, size: Size | None, has_alpha: bool, has_tokens: bool
    ) -> data.Dataset:
        """Load the images. A resumed run keeps its shape and vocabulary, and needs the same files."""
        size = self.inherited["shape"][1:] if self.inherited else size
        channels = self.settings["shape"][0] if self.saved else (None if has_alpha else 3)
        vocabulary = self.settings.get("words") or (None if has_tokens else [])
        dataset = data.load_dataset(directory, size, channels, vocabulary)
        token_count = len(self.settings.get("words", dataset.vocabulary))
        # A migrated run has no digest of its labels, but its dataset has most of its tokens.
        if (
            len(dataset.vocabulary) != token_count
            or dataset.labels.any(dim=0).sum() < token_count / 2
        ):
            self.identity["labels"] = None
        advice = f"to fine-tune it on these, give --from {self.ema_path} and a new --out; or "
        self.check_identity("other {} than --data has", advice, **dataset.digests)
        self.dataset_report = dataset.report
        if len(dataset.images) < SMALL_IMAGE_COUNT:
            warning = f"with under {SMALL_IMAGE_COUNT} images, many samples will be copies"
            self.dataset_report.append(
                f"{warning}; cut a sprite sheet into one file for each sprite"
            )
        return dataset

    def prepare_files(self) -> None:
        """Describe the run, keep any model that it would replace, and save."""
        settings, config = self.model.settings, self.model.settings["config"]
        parameter_count = sum(parameter.numel() for parameter in self.network.parameters())
        precision = "bf16" if config["bf16"] and devices.has_bf16(self.model.device) else "fp32"
        _, height, width = self.model.shape
        lines = [
            f"{settings['image_count']} images, {self.step_count} steps, {parameter_count:,} "
            f"parameters, {self.model.device} in {precision}, writing to {self.directory.resolve()}",
            f"size {height} x {width}, window of {config['window']} rows, "
            f"{len(self.model.centroids)} clusters, {config['schedule']} schedule, shift {config['shift']:.3g}",
        ]
        self.print_line("\n".join(lines + self.dataset_report))
        if self.step >= self.step_count:
            advice = "a larger --steps continues it, and --overwrite restarts"
            self.print_line(f"the run is finished, at step {self.step}; {advice}")
            if self.ema_path.exists():
                return
        if self.ema_path.exists() and not self.is_plain_resume():
            backup_path = files.keep_copy(self.ema_path)
            self.print_line(f"the ema.pt that was here is kept as {backup_path}")
        self.write_files()
        self.write_progress(None)

    def is_plain_resume(self) -> bool:
        """Return whether ema.pt is this run's last checkpoint, and the run goes on as planned."""
        old, new = self.settings.get("config", {}), self.model.settings["config"]
        with suppress(InputError, KeyError):  # a file that is damaged, or of another network
            weights = checkpoint.read(self.ema_path)["weights"]
            is_own = all(torch.equal(weights[name], w) for name, w in self.saved["weights"].items())
            return is_own and all(old[name] == new[name] for name in SCHEDULE_FIELDS)
        return False

    def write_files(self, model_path: Path | None = None) -> None:
        super().write_files(self.ema_path if self.step else None)  # step 0 is not worth sampling

    def write_progress(self, preview: Iterable[Image.Image] | None) -> None:
        """Update progress/. A failure, such as loss.csv open in a spreadsheet, never ends the run."""
        if devices.get_rank() != 0:
            return
        try:
            if preview is not None:
                with devices.use_bf16(self.model.device):
                    progress.write_preview(self.directory, self.step, data.grid(list(preview)))
            progress.write_report(
                self.directory, self.history, self.step_count, self.model.vocabulary
            )
        except OSError as error:
            self.print_line(f"progress/ is not up to date: {error}")

    def report_copies(self, samples: Iterable[Image.Image], count: int, dataset: Tensor) -> None:
        """Print the fraction of `samples` that copy an image of `dataset`, and record it once."""
        row = self.history[-1]
        if devices.get_rank() != 0:
            return
        if row["copies"] is None:
            self.print_line(f"{self.ema_path} is saved; testing {count} samples for copies")
            images = []
            for image in samples:
                images.append(image)
                if time.monotonic() - self.last_line[1] > LOG_INTERVAL_SECONDS:
                    self.print_line(f"sample {len(images)}/{count}")
                    self.last_line = self.step, time.monotonic()
            row["copies"] = copies.get_copy_rate(data.stack_images(images), dataset)
            self.write_saved_state()
            self.write_progress(None)
        real_rate = copies.get_copy_rate(copies.select_references(dataset), dataset, skip=1)
        line = f"copies: {row['copies']:.0%} of the samples copy a training image"
        line += f", and {real_rate:.0%} of the training images copy another"
        if row["copies"] > HIGH_COPY_RATE:
            line += (
                "; for fewer, add images, or restart with a lower --steps, --window or --clusters"
            )
        self.print_line(line)
