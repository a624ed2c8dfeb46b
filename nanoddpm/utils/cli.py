"""Command-line flags, declared as the fields of a dataclass."""

import argparse
import dataclasses
import types
import typing
from collections.abc import Collection
from typing import Any, NoReturn

from nanoddpm.utils.errors import InputError

MAX_SEED = 2**63
DEVICE_HELP = "cpu, cuda, cuda:1 or mps (default: auto)"


def define_flag(
    default: Any,
    help: str,
    bounds: tuple[float, float] | None = None,
    choices: Collection[str] | None = None,
    name: str | None = None,
) -> Any:
    """Return a dataclass field that is also a flag. `name` replaces the field's in the flag."""
    metadata = {"help": help, "bounds": bounds, "choices": choices, "name": name}
    return dataclasses.field(default=default, metadata=metadata)


def get_flag_name(field: dataclasses.Field) -> str:
    return "--" + (field.metadata["name"] or field.name.replace("_", "-"))


def format_value(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def format_flag(field: dataclasses.Field, value: Any) -> str:
    """Return the flag as it would be typed, such as `--widths 32 64` or `--no-mirror`."""
    name = get_flag_name(field)
    if isinstance(value, bool):
        return name if value else name.replace("--", "--no-")
    if value is None:
        return f"no {name}"
    return f"{name} {format_value(value)}"


def format_flags(options: Any, names: Collection[str]) -> str:
    """Return the named fields of a dataclass instance as a command line."""
    fields = [field for field in dataclasses.fields(options) if field.name in names]
    return " ".join(format_flag(field, getattr(options, field.name)) for field in fields)


def validate_flags(options: Any) -> None:
    """Check each field against its bounds or choices, for callers from Python too."""
    for field in dataclasses.fields(options):
        value = getattr(options, field.name)
        if value is None:
            continue
        if (choices := field.metadata["choices"]) and value not in choices:
            raise InputError(f"{format_flag(field, value)} is not one of {', '.join(choices)}")
        if bounds := field.metadata["bounds"]:
            low, high = bounds
            items = value if isinstance(value, tuple) else [value]
            if not all(low <= item <= high for item in items):
                raise InputError(f"{format_flag(field, value)} is not from {low} to {high}")


class Parser(argparse.ArgumentParser):
    """An argument parser that raises InputError, and can take its flags from a dataclass."""

    def add_fields(self, options_class: type, common_count: int | None = None) -> None:
        """Add a flag for each field. Only the flags that were typed appear in the result.

        The fields after the first `common_count` are listed apart in --help.
        """
        group: Any = self
        for index, field in enumerate(dataclasses.fields(options_class)):
            if index == common_count:
                group = self.add_argument_group("advanced options")
            group.add_argument(
                get_flag_name(field),
                dest=field.name,
                default=argparse.SUPPRESS,
                help=get_help_text(field),
                **get_parsing_options(field),
            )

    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def get_help_text(field: dataclasses.Field) -> str:
    text = field.metadata["help"]
    if field.default is None or "(default" in text:
        return text
    return f"{text} (default: {format_value(field.default)})"


def get_parsing_options(field: dataclasses.Field) -> dict[str, Any]:
    """Translate the field's type annotation into arguments of `add_argument`."""
    annotation: Any = field.type
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if field.metadata["choices"]:
        return {"choices": list(field.metadata["choices"])}
    if typing.get_origin(annotation) is tuple:
        item_type, last = typing.get_args(annotation)
        return {"type": item_type, "nargs": "*" if last is ... else 2, "metavar": "N"}
    if annotation in (int, float):
        return {"type": annotation, "metavar": "N" if annotation is int else "X"}
    return {"metavar": get_flag_name(field).removeprefix("--").upper()}
