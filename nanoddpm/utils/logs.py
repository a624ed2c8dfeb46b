"""The lines that a run prints."""

import os
import signal
import sys
import time

import torch
from torch import Tensor

from nanoddpm.utils import ranks
from nanoddpm.utils.interrupts import Interrupt

LOG_INTERVAL_SECONDS = 10


def print_line(line: str, interrupt: Interrupt | None = None) -> None:
    """Print on rank 0. A closed pipe or terminal sets `interrupt`, so that the run is saved."""
    try:
        if ranks.get_rank() == 0:
            print(line, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if interrupt:
            interrupt.record_signal(getattr(signal, "SIGPIPE", signal.SIGTERM))


class StepLogger:
    """Print the step, the mean loss, the speed and the time left, every few seconds."""

    def __init__(self, start_step: int, step_count: int, batch: int, interrupt: Interrupt) -> None:
        self.step_count = step_count
        self.images_per_step = batch * ranks.get_world_size()
        self.interrupt = interrupt
        self.last_logged_step = start_step
        self.last_logged_time = time.monotonic()
        self.losses: list[Tensor] = []  # tensors, since reading each value would wait for a GPU

    def log_step(self, step: int, loss: Tensor) -> None:
        self.losses.append(loss.clone())
        seconds = time.monotonic() - self.last_logged_time
        if seconds < LOG_INTERVAL_SECONDS and step < self.step_count:
            return
        new_step_count = step - self.last_logged_step
        mean_loss = torch.stack(self.losses[-new_step_count:]).mean().item()
        seconds_per_step = max(seconds, 1e-9) / new_step_count
        minutes_left, seconds_left = divmod(round((self.step_count - step) * seconds_per_step), 60)
        print_line(
            f"step {step}/{self.step_count}  loss {mean_loss:.4f}  "
            f"{self.images_per_step / seconds_per_step:.1f} images/s  "
            f"{minutes_left}:{seconds_left:02} left",
            self.interrupt,
        )
        self.last_logged_step = step
        self.last_logged_time = time.monotonic()

    def pop_mean_loss(self) -> float:
        """Return the mean loss since the last call."""
        mean_loss = torch.stack(self.losses).mean().item()
        self.losses.clear()
        return mean_loss
