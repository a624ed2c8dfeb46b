"""A run's directory: ema.pt and resume.pt, what may not change between starts, and safe saving."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanoddpm.utils import files, logs, ranks, storage
from nanoddpm.utils.errors import InputError

RESTART_ADVICE = "choose another --out, or restart with --overwrite"
DIVERGENCE_ADVICE = "any earlier checkpoint is kept; try a lower --lr"
# A save needs room for the EMA twice, the trained weights, and up to two moments of the optimizer.
WEIGHT_COPIES_PER_SAVE = 5


@contextmanager
def open_run_directory(path: Path, overwrite: bool) -> Iterator["RunDirectory"]:
    with files.lock_directory(path) if ranks.get_rank() == 0 else nullcontext():
        yield RunDirectory(path, overwrite)


def get_file_digest(path: Path | str) -> str:
    return sha256(Path(path).read_bytes()).hexdigest()


class RunDirectory:
    def __init__(self, path: Path, overwrite: bool) -> None:
        self.path = path
        self.ema_path = path / "ema.pt"
        self.resume_path = path / "resume.pt"
        self.restart_marker = path / ".restart"  # exists from an --overwrite to its first save
        self.overwrite = overwrite
        self.saved: dict[str, Any] = {}  # the contents of resume.pt; empty for a new run
        if self.resume_path.exists() and not overwrite:
            try:
                saved = storage.read_checkpoint(self.resume_path)
            except InputError as error:
                raise InputError(f"{error}; {RESTART_ADVICE}") from None
            self.saved = saved if saved.get("step") else {}
        if self.ema_path.exists() and not self.saved and not overwrite:
            raise InputError(f"--out {path} has an ema.pt that cannot be resumed; {RESTART_ADVICE}")
        self.settings: dict[str, Any] = self.saved.get("settings", {})
        self.ema_digest = self.saved.get("ema_digest")  # of the last ema.pt that this run wrote
        self.identity = dict(self.saved.get("identity", {}))
        self.history: list[dict[str, Any]] = self.saved.get("history", [])  # loss.csv's rows

    def check_parent(self, parent_path: Path | str | None) -> None:
        """Reject a --from that a save would replace, or that the saved run did not start from."""
        if parent_path is None:
            return
        if Path(parent_path).resolve() in (self.ema_path.resolve(), self.resume_path.resolve()):
            raise InputError(f"--from {parent_path} would be overwritten; choose another --out")
        digest = get_file_digest(parent_path)
        if self.saved:
            saved_path = self.settings["config"].get("start")
            if "parent" in self.identity:
                is_same = self.identity["parent"] == digest
            else:  # format 2 recorded only the name
                is_same = saved_path == Path(parent_path).name
            if not is_same:
                raise InputError(
                    f"--out {self.path} has a run that started from {saved_path or 'scratch'}, "
                    f"not from the weights in {parent_path}; {RESTART_ADVICE}"
                )
        self.identity["parent"] = digest

    def check_dataset(
        self, directory: Path | str, image_digest: str, label_digest: str, labels: Tensor
    ) -> None:
        """Reject a dataset whose images or labels differ from those of the saved run."""
        # A migrated run has no digests, but its dataset has most of its tokens.
        if self.saved and not self.identity and labels.any(dim=0).sum() < labels.shape[1] / 2:
            raise self.create_dataset_error(directory, "labels")
        for part, digest in {"images": image_digest, "labels": label_digest}.items():
            if self.identity.setdefault(part, digest) != digest:
                raise self.create_dataset_error(directory, part)
        self.identity.setdefault("data_directory", str(Path(directory).resolve()))
        self.identity.setdefault("start_time", datetime.now().strftime("%Y-%m-%d %H:%M:%S"))

    def create_dataset_error(self, directory: Path | str, part: str) -> InputError:
        return InputError(
            f"the {part} in {directory} are not those of the run in --out {self.path}; to train "
            f"its model on them, give --from {self.ema_path} and another --out, or restart with "
            "--overwrite"
        )

    def describe_saved_run(self, step_count: int) -> str:
        identity = self.saved["identity"]
        if not identity:
            description = "a run from an earlier release, whose images cannot be verified"
        else:
            description = (
                f"the run started at {identity['start_time']} on {identity['data_directory']}"
            )
        if self.restart_marker.exists():
            description += ", not the later --overwrite run, which stopped before its first save"
        if self.saved["step"] < step_count:
            return f"resuming at step {self.saved['step']}: {description}"
        return (
            f"{self.ema_path} is finished, at step {self.saved['step']}: {description}; "
            "a larger --steps continues it, and --overwrite restarts"
        )

    def prepare(self, settings: dict[str, Any], ema: nn.Module, step_count: int) -> None:
        """Fail before the first step if a save would fail, and replace a deleted ema.pt."""
        is_finished = self.saved.get("step", 0) >= step_count
        if ranks.get_rank() != 0 or (is_finished and self.ema_path.exists()):
            return
        ema_bytes = storage.serialize_checkpoint(
            {"settings": settings, "weights": ema.state_dict()}
        )
        files.check_writable(self.path, WEIGHT_COPIES_PER_SAVE * len(ema_bytes))
        if is_finished:
            files.write_atomically(self.ema_path, ema_bytes)
        if self.overwrite and self.resume_path.exists():
            self.restart_marker.touch()

    def restore(self, network: nn.Module, ema: nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Load any saved state into the three objects, and return the number of steps taken."""
        if not self.saved:
            return 0
        storage.load_weights(ema, self.saved["weights"], self.resume_path)
        storage.load_weights(network, self.saved["live"], self.resume_path)
        storage.load_optimizer_state(optimizer, network, self.saved["optimizer"])
        return self.saved["step"]

    def save(
        self,
        step: int,
        settings: dict[str, Any],
        network: nn.Module,
        ema: nn.Module,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        """Write both files. An ema.pt that this run did not write is kept under another name."""
        if ranks.get_rank() != 0:
            return
        if self.ema_path.exists() and get_file_digest(self.ema_path) != self.ema_digest:
            candidates = files.generate_alternative_paths(self.ema_path)
            backup_path = files.write_new_file(candidates, self.ema_path.read_bytes())
            logs.print_line(f"the ema.pt that was here is kept as {backup_path}")
        model = {"settings": settings, "weights": ema.state_dict()}
        ema_bytes = storage.serialize_checkpoint(model)
        self.ema_digest = sha256(ema_bytes).hexdigest()
        training_state = {
            "step": step,
            "live": network.state_dict(),
            "optimizer": storage.get_optimizer_state(optimizer, network),
            "history": self.history,
            "identity": self.identity,
            "ema_digest": self.ema_digest,
        }
        resume_bytes = storage.serialize_checkpoint(model | training_state)
        # A kill must leave neither an ema.pt that cannot be resumed, nor a finished run with an
        # older ema.pt.
        if not self.resume_path.exists():
            files.write_atomically(self.resume_path, resume_bytes)
        files.write_atomically(self.ema_path, ema_bytes)
        files.write_atomically(self.resume_path, resume_bytes)
        self.restart_marker.unlink(missing_ok=True)
