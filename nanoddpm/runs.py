"""What surrounds a training loop: its log, its stop signals, and saving and resuming it safely."""

import os
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import batched
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.optim import Optimizer

from nanoddpm import checkpoint, data, progress
from nanoddpm.algorithms import copies
from nanoddpm.system import cli, devices, files
from nanoddpm.system.cli import InputError

CHECKPOINT_COUNT = 40  # in a run
MIN_CHECKPOINT_INTERVAL = 100  # steps; a short run has fewer checkpoints
LOG_INTERVAL_SECONDS = 10
MAX_LOSS_FACTOR = 2  # from one checkpoint to the next; a larger rise is divergence
FIRST_LOSS_COUNT = 10  # the highest of these stands for the loss before a run's first checkpoint
SCHEDULE_FIELDS = ("steps", "lr", "batch")  # a start that changes one of these is no plain resume
SMALL_IMAGE_COUNT = 50  # a dataset with fewer images is largely copied
HIGH_COPY_RATE = 0.15  # several times that of a good run on a few hundred images


class Run:
    """A loop with its state in one file. Call `restore`, then `log` and `save` inside `start`."""

    def __init__(self, resume_path: Path, advice: str, overwrite: bool = False) -> None:
        self.resume_path = resume_path
        self.model_path: Path | None = None  # where each save also writes the model alone
        self.advice = advice  # for a start that does not match the saved run
        self.file_time = resume_path.exists() and resume_path.stat().st_mtime_ns
        self.saved = checkpoint.read(resume_path) if self.file_time and not overwrite else {}
        if self.saved and "step" not in self.saved:
            raise InputError(f"{resume_path} holds no training state; {advice}")
        self.step: int = self.saved.get("step", 0)  # of the last save
        self.identity = self.saved.get("identity", {})
        self.recent_loss = self.saved.get("recent_loss")
        self.history: list[progress.Row] = self.saved.get("history", [])  # a row for each save
        self.columns: dict[str, list[Tensor]] = defaultdict(list)  # what was logged since the last
        self.signal_number = 0
        self.is_interrupted = False

    def check_identity(self, **parts: object) -> None:
        """Record what the run depends on, and reject a start in which any of it differs."""
        for name, value in parts.items():
            if self.identity.setdefault(name, value) != value:
                raise InputError(f"the run in {self.resume_path} had other {name}; {self.advice}")

    def restore(self, model: checkpoint.Model, network: nn.Module, optimizer: Optimizer) -> int:
        """Load any saved state into the EMA model, network and optimizer, and return its step."""
        self.model, self.network, self.optimizer = model, network, optimizer
        if devices.get_max_over_ranks(self.step) != -devices.get_max_over_ranks(-self.step):
            raise InputError("the ranks disagree on the start step; every machine must see --out")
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
            if devices.get_rank() == 0:
                self.prepare_files()
            if 0 < self.step < step_count:
                self.print_line(f"resuming at step {self.step}")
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
            rate = (step - last_step) / max(seconds, 1e-9)
            minutes, seconds = divmod(round((self.step_count - step) / rate), 60)
            speed = f"{self.images_per_step * rate:.1f} images/s  {minutes}:{seconds:02} left"
            self.print_line(f"step {step}/{self.step_count}  {means}  {speed}")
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
        if not all(parameter.isfinite().all() for parameter in self.network.parameters()):
            loss = torch.nan
        if devices.get_max_over_ranks(int(not loss <= MAX_LOSS_FACTOR * previous)):
            cause = f"the loss went from {previous:.3g} to {loss:.3g}"
            raise InputError(f"diverged by step {step}: {cause}; step {self.step} is kept")
        self.step, self.recent_loss = step, loss
        self.history.append({"step": step, "loss": None, "copies": None} | self.get_means())
        self.columns.clear()
        if devices.get_rank() == 0:
            self.write_files()

    def prepare_files(self) -> None:
        self.write_files()

    def write_files(self, has_new_weights: bool = True) -> None:
        """Write any model_path first, so that resume_path is never ahead of it."""
        if self.resume_path.exists() and self.resume_path.stat().st_mtime_ns != self.file_time:
            raise InputError(f"another run has written {self.resume_path}; choose another --out")
        if self.model_path and has_new_weights and self.step:  # step 0 is not worth sampling
            files.write_atomically(self.model_path, self.model.serialize())
        state = self.optimizer.state
        content = self.model.serialize(
            step=self.step,
            live=self.network.state_dict(),
            optimizer={name: state[p] for name, p in self.network.named_parameters() if p in state},
            history=self.history,
            identity=self.identity,
            recent_loss=self.recent_loss,
        )
        files.write_atomically(self.resume_path, content)
        self.file_time = self.resume_path.stat().st_mtime_ns


class TrainingRun(Run):
    """The run of train.py, whose directory also has ema.pt and progress/."""

    def __init__(self, directory: Path, overwrite: bool, parent_path: Path | str | None) -> None:
        advice = "choose another --out (with --from, to fine-tune), or restart with --overwrite"
        super().__init__(directory / "resume.pt", advice, overwrite)
        self.directory = directory
        self.ema_path = self.model_path = directory / "ema.pt"
        if self.ema_path.exists() and not self.saved and not overwrite:
            raise InputError(f"--out {directory} has an ema.pt that cannot be resumed; {advice}")
        own_paths = (self.ema_path.resolve(), self.resume_path.resolve())
        if parent_path and Path(parent_path).resolve() in own_paths:
            raise InputError(f"--from {parent_path} would be overwritten; choose another --out")
        if parent_path or not self.saved:
            self.check_identity(parent=files.get_digest(parent_path) if parent_path else None)
        self.parent = checkpoint.load(parent_path) if parent_path and not self.saved else None
        self.settings: checkpoint.Settings = self.saved.get("settings", {})
        self.inherited = self.parent.settings if self.parent else self.settings

    def load_dataset(
        self, directory: Path | str, size: data.Size | None, has_alpha: bool, has_tokens: bool
    ) -> data.Dataset:
        """Load the images. A resumed run keeps its shape and tokens, and needs the same files."""
        size = self.inherited["shape"][1:] if self.inherited else size
        channels = None if has_alpha else 3
        if self.saved or self.inherited.get("variance") == "learned":  # its outputs follow alpha's
            channels = self.inherited["shape"][0]
        vocabulary = self.settings.get("words", None if has_tokens else [])
        dataset = data.load_dataset(directory, size, channels, vocabulary)
        # A run of format 1 or 2 has no digests, but its dataset has most of its tokens.
        used_count = int(dataset.labels.any(dim=0).sum())
        if "images" not in self.identity and used_count < len(dataset.vocabulary) / 2:
            raise InputError(f"the run in {self.resume_path} had other labels; {self.advice}")
        self.check_identity(**dataset.digests)
        self.report = dataset.report
        if len(dataset.images) < SMALL_IMAGE_COUNT:
            advice = "add images, or cut a sprite sheet into one file for each sprite"
            self.report.append(f"expect copies from under {SMALL_IMAGE_COUNT} images; {advice}")
        return dataset

    def prepare_files(self) -> None:
        """Describe the run, keep any model that it would replace, and save."""
        self.print_line("\n".join([progress.describe_model(self.model), *self.report]))
        if self.step >= self.step_count:
            self.print_line(f"the run is finished, at step {self.step}; more --steps continue it")
        if self.step < self.step_count and self.ema_path.exists() and not self.is_plain_resume():
            self.print_line(f"the ema.pt that was here is kept as {files.keep_copy(self.ema_path)}")
        if self.step < self.step_count or not self.ema_path.exists():
            self.write_files()
            self.write_progress()

    def is_plain_resume(self) -> bool:
        """Return whether ema.pt is this run's last checkpoint, and the run goes on as planned."""
        old, new = self.settings.get("config", {}), self.model.settings["config"]
        with suppress(InputError, KeyError):  # a file that is damaged, or of another network
            weights = checkpoint.read(self.ema_path)["weights"]
            is_own = all(torch.equal(weights[name], w) for name, w in self.saved["weights"].items())
            return is_own and all(old[name] == new[name] for name in SCHEDULE_FIELDS)
        return False

    def write_progress(self, preview: Iterable[Image.Image] = ()) -> None:
        """Update progress/. An error, as from loss.csv open in a spreadsheet, never ends a run."""
        try:
            if devices.get_rank() == 0:
                progress.write_report(self.directory, self.model, self.history, list(preview))
        except OSError as error:
            self.print_line(f"progress/ is not up to date: {error}")

    def report_copies(self, samples: Iterable[Image.Image], real: Tensor) -> None:
        """Print the fraction of `samples` that copy a `real` image, and record it for a rerun."""
        row, saved_config = self.history[-1], self.settings.get("config", {})
        sample_count = self.model.settings["config"]["copy_samples"]
        if row["copies"] is None or sample_count != saved_config.get("copy_samples"):
            self.print_line(f"{self.ema_path} is saved; testing its samples for copies")
            images: list[Image.Image] = []
            for batch in batched(samples, progress.SAMPLES_PER_LINE):
                images += batch
                self.print_line(f"generated {len(images)} samples")
            row["copies"] = copies.get_copy_rate(data.stack_images(images), real)
            self.write_files(has_new_weights=False)
            self.write_progress()
        real_rate = copies.is_copy(*copies.find_reference_neighbors(real)).float().mean()
        line = f"copies: {row['copies']:.0%} of the samples copy a training image, and "
        line += f"{real_rate:.0%} of the training images copy another"
        advice = "; for fewer, add images, or restart with a lower --steps, --window or --clusters"
        self.print_line(line + advice if row["copies"] > HIGH_COPY_RATE else line)
