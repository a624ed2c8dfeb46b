"""What every command needs: flags from a dataclass, one-line errors, and deferred stop signals."""

import argparse
import dataclasses
import io
import shlex
import signal
import sys
import types
import typing
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from threading import current_thread, main_thread
from typing import Any, NoReturn

MAX_SEED = 2**63
DEVICE_HELP = "cpu, cuda, cuda:1 or mps (default: auto)"
STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # each platform has some of them
SIGNAL_EXIT_BASE = 128  # shells report a signal as this plus its number
MAX_LISTED_ITEMS = 5  # in a line of a report
MAX_ITEM_LENGTH = 120  # characters; a caption with no spaces is one very long token


class InputError(ValueError):
    """A flag or a file is wrong. Any other exception is a bug, and keeps its traceback."""


@contextmanager
def handle_errors() -> Iterator[None]:
    """Decorate a `main`, so that bad input exits with one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # any console can then print any file name
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    warnings.filterwarnings("ignore", module="PIL")  # a file either loads or is reported by name
    try:
        yield
    except (InputError, OSError, MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "tried to allocate" not in str(error).lower():
            raise  # torch has no exception type that every device's allocator uses
        sys.exit(f"error: {' '.join(str(error).split()) or type(error).__name__}")
    except KeyboardInterrupt as error:  # its argument, if any, is the number of a deferred signal
        sys.exit(SIGNAL_EXIT_BASE + (error.args[0] if error.args else signal.SIGINT))


@contextmanager
def defer_signals(record_signal: Callable[[int], None]) -> Iterator[None]:
    """Pass each stop signal to `record_signal`, unless the process ignores it, as under nohup."""
    with ExitStack() as stack:
        numbers = [getattr(signal, name) for name in STOP_SIGNALS if hasattr(signal, name)]
        for number in numbers if current_thread() is main_thread() else []:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous_handler = signal.signal(number, lambda number, _: record_signal(number))
                stack.callback(signal.signal, number, previous_handler)
        yield


def format_items(items: Collection[object], limit: int = MAX_LISTED_ITEMS) -> str:
    """Return "a, b, c and 7 more"."""
    listed = ", ".join(str(item)[:MAX_ITEM_LENGTH] for item in islice(items, limit))
    return listed if len(items) <= limit else f"{listed} and {len(items) - limit} more"


def define_flag(
    default: Any, help: str, bounds: tuple[float, float] | None = None, **more: Any
) -> Any:
    """Return a dataclass field with a help text. `more` can be `choices`, `name` and `is_path`."""
    return dataclasses.field(default=default, metadata={"help": help, "bounds": bounds, **more})


def get_flag_name(field: dataclasses.Field) -> str:
    return "--" + field.metadata.get("name", field.name).replace("_", "-")


def format_flag(field: dataclasses.Field, value: Any) -> str:
    """Return the flag as it would be typed, such as `--widths 32 64` or `--no-mirror`."""
    name = get_flag_name(field)
    if isinstance(value, bool) or value is None:
        return name if value else name.replace("--", "--no-")
    return shlex.join(map(str, [name, *(value if isinstance(value, tuple) else [value])]))


def format_flags(options: Any, names: Collection[str]) -> str:
    """Return the named fields as a command line. Of a path, only the file's name is given."""
    words = []
    for field in dataclasses.fields(options):
        if field.name in names:
            value = getattr(options, field.name)
            words.append(
                format_flag(field, Path(value).name if "is_path" in field.metadata else value)
            )
    return " ".join(words)


def get_changed_fields(options: Any) -> dict[str, Any]:
    """Return the fields of a dataclass that differ from their defaults."""
    return {
        name: value
        for name, value in vars(options).items()
        if value != getattr(type(options), name)
    }


def validate_flags(options: Any) -> None:
    """Check each field of a dataclass against its bounds or choices, also for Python callers."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if value is None:
            continue
        if (choices := field.metadata.get("choices")) and value not in choices:
            raise InputError(f"{format_flag(field, value)} is not one of {', '.join(choices)}")
        if bounds := field.metadata.get("bounds"):
            low, high = bounds
            items = value if isinstance(value, tuple) else [value]
            if not all(low <= item <= high for item in items):
                raise InputError(f"{format_flag(field, value)} is not from {low} to {high}")


class Parser(argparse.ArgumentParser):
    """An argument parser that raises InputError, and can take its flags from a dataclass."""

    def add_fields(self, options_class: type) -> None:
        """Add a flag for each field. Only the flags that were typed appear in the result."""
        for field in dataclasses.fields(options_class):
            text = field.metadata.get("help", "")
            if field.default is not None and "(default" not in text:
                text += f" (default: {field.default})"
            options = {"dest": field.name, "default": argparse.SUPPRESS, "help": text}
            self.add_argument(get_flag_name(field), **options, **get_parsing_options(field))

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def get_parsing_options(field: dataclasses.Field) -> dict[str, Any]:
    """Translate the field's type annotation, or the first type of a union, for `add_argument`."""
    annotation: Any = field.type
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if choices := field.metadata.get("choices"):
        return {"choices": list(choices)}
    if typing.get_origin(annotation) is tuple:
        item_type, last = typing.get_args(annotation)
        return {"type": item_type, "nargs": "*" if last is ... else 2, "metavar": "N"}
    if annotation in (int, float):
        return {"type": annotation, "metavar": "N" if annotation is int else "X"}
    return {"metavar": get_flag_name(field).removeprefix("--").upper()}
