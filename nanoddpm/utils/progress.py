"""A run's progress/ directory: preview grids, loss.csv, training.gif and index.html."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image

from nanoddpm.utils import files, logs, pages, ranks

PREVIEW_NAME = re.compile(r"step-\d{6,}\.png")


class ProgressReport:
    def __init__(
        self,
        run_directory: Path,
        history: list[dict[str, Any]],
        step_count: int,
        vocabulary: list[str],
    ) -> None:
        self.directory = run_directory / "progress"
        self.history = history  # a row for each checkpoint: step, loss, copies and grid
        self.step_count = step_count
        self.vocabulary = vocabulary

    @contextmanager
    def tolerate_write_errors(self) -> Iterator[None]:
        """A locked file, such as loss.csv open in a spreadsheet, must not end the run."""
        try:
            yield
        except OSError as error:
            logs.print_line(f"progress/ is not up to date: {error}")

    def add_row(self, step: int, loss: float, preview: Image.Image | None) -> None:
        row = {"step": step, "loss": loss, "copies": None, "grid": ""}
        self.history.append(row)
        if preview:
            with self.tolerate_write_errors():
                self.directory.mkdir(exist_ok=True)
                path = self.directory / f"step-{step:06}.png"
                row["grid"] = files.write_output(path, files.encode_png(preview)).name

    def describe_status(self, is_running: bool) -> str:
        if not self.history:
            return f"No checkpoint of this run is saved yet. It has {self.step_count} steps."
        step = self.history[-1]["step"]
        if step >= self.step_count:
            return f"The run has finished, at step {step}."
        if is_running:
            return f"Last saved at step {step} of {self.step_count}. Reload for any new frames."
        return f"The run stopped, and is saved at step {step} of {self.step_count}."

    def write(self, is_running: bool = True) -> None:
        """Write the page, the table and the animation. Call it after the checkpoint is saved."""
        if ranks.get_rank() != 0:
            return
        with self.tolerate_write_errors():
            self.directory.mkdir(exist_ok=True)
            rows = {self.directory / row["grid"]: row for row in self.history}
            frames = [
                row | {"png": path.read_bytes()} for path, row in rows.items() if path.is_file()
            ]
            run_name = self.directory.parent.resolve().name
            status = self.describe_status(is_running)
            page = pages.render_progress_page(run_name, status, frames, self.vocabulary)
            files.write_output(self.directory / "index.html", page)
            if not self.history:
                return
            table = files.CSV_HEADER + "".join(map(format_csv_row, self.history))
            files.write_output(self.directory / "loss.csv", table.encode())
            if frames:
                animation = files.encode_gif([Image.open(io.BytesIO(f["png"])) for f in frames])
                files.write_output(self.directory / "training.gif", animation)
            for path in set(self.directory.iterdir()) - set(rows):
                if PREVIEW_NAME.fullmatch(path.name) and files.has_output_signature(path):
                    path.unlink()  # of a run that was replaced or killed


def format_csv_row(row: dict[str, Any]) -> str:
    copies = "" if row["copies"] is None else f"{row['copies']:.2f}"
    return f"{row['step']},{row['loss']:.6f},{copies}\n"
