"""Errors in the input or the machine, which end a command with one line and no traceback."""

import io
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

SIGNAL_EXIT_BASE = 128  # shells report a signal as this plus its number
# On the CPU and on MPS, torch reports a failed allocation as a plain RuntimeError with this text.
ALLOCATION_FAILURE = re.compile(
    r"DefaultCPUAllocator|std::bad_alloc|MPS backend out of memory|Invalid buffer size"
)


class InputError(ValueError):
    """A flag or a file is wrong. Any other exception is a bug, and keeps its traceback."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped a run, which was saved first."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal.Signals(signal_number).name)
        self.signal_number = signal_number


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(ALLOCATION_FAILURE.search(str(error)))


@contextmanager
def handle_cli_errors() -> Iterator[None]:
    """Decorate a `main`, so that bad input exits with one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # any console can then print any file name
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    warnings.filterwarnings("ignore", module="PIL")  # a file either loads or is reported by name
    try:
        yield
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sys.exit("error: out of memory; use a smaller --size or --batch, or fewer images")
    except KeyboardInterrupt as error:
        sys.exit(SIGNAL_EXIT_BASE + getattr(error, "signal_number", signal.SIGINT))
