"""Where a training configuration's values come from, and which of them do not fit each other."""

import inspect
from dataclasses import Field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from nanoddpm import checkpoint, runs, unet
from nanoddpm.algorithms import windows
from nanoddpm.system import cli
from nanoddpm.system.cli import InputError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

MUTABLE_FIELDS = ("steps", "batch", "lr", "bf16", "compile", "previews", "copy_samples", "start")
# Fields that --from takes from its checkpoint, besides the parameters of the U-Net.
INHERITED_FIELDS = ("network", "gate", "T", "schedule", "shift", "predict", "variance")
MIN_LONGER_SIDE = 16  # the U-Net halves an image several times

Values = dict[str, Any]


def merge_config[Config: DataclassInstance](
    config_class: type[Config], presets: dict[str, Values], flags: Values, run: runs.TrainingRun
) -> Config:
    """Combine the preset, the saved run or the parent, and the flags. The later ones win."""
    known = {field.name: field for field in fields(config_class)}
    flags = normalize_flags(flags)
    saved = {name: value for name, value in run.settings.get("config", {}).items() if name in known}
    preset = presets.get((saved | flags).get("preset", "default"), {})
    defaults = {name: field.default for name, field in known.items()} | preset
    if run.inherited and flags.get("size") == run.inherited["shape"][1:]:
        del flags["size"]  # the saved size may be spelled as one number
    if run.parent:
        names = (*INHERITED_FIELDS, *inspect.signature(unet.UNet).parameters)
        parent = run.parent.settings["config"]
        saved = {name: parent[name] for name in names if name in parent and name in known}
        requested = preset | flags if "preset" in flags else flags
        reject_conflicts(known, requested, saved, "--from", "it is fixed")
    elif saved:
        if flags.get("window") == 0:
            flags["window"] = run.settings["shape"][1]
        if "steps" in flags:
            flags["steps"] = max(flags["steps"], run.step)
        fixed = {n: value for n, value in (defaults | saved).items() if n not in MUTABLE_FIELDS}
        reject_conflicts(known, flags, fixed, f"the run in --out {run.directory}", run.advice)
        # A default that was edited in the source does not apply to a saved run, so say which.
        changed = [n for n in saved if n not in flags and defaults[n] not in (None, saved[n])]
        if kept := " ".join(cli.format_flag(known[name], saved[name]) for name in changed):
            run.print_line(f"this run keeps flags that differ from the defaults: {kept}")
    return config_class(**preset | saved | flags)


def normalize_flags(flags: Values) -> Values:
    """Drop the flags that are None, and convert the others to what a checkpoint holds."""
    flags = {name: value for name, value in flags.items() if value is not None}
    flags |= {name: tuple(value) for name, value in flags.items() if isinstance(value, list)}
    if isinstance(size := flags.get("size"), tuple) and len(size) == 1:
        flags["size"] = size = size[0]
    sides: tuple = size if isinstance(size, tuple) else (size, size)
    if size is not None and (len(sides) != 2 or max(sides) < MIN_LONGER_SIDE):
        raise InputError(f"--size takes N or H W, with a longer side of {MIN_LONGER_SIDE} or more")
    if "start" in flags:  # people share checkpoints, so these hold no directory names
        flags["start"] = Path(flags["start"]).name
    return flags


def reject_conflicts(
    known: dict[str, Field], flags: Values, fixed: Values, source: str, advice: str
) -> None:
    """Raise if a flag asks for another value than the one that `source` has fixed."""
    for name in flags:
        if name in fixed and flags[name] != fixed[name]:
            actual, requested = (cli.format_flag(known[name], v[name]) for v in (fixed, flags))
            raise InputError(f"{source} has {actual}, not {requested}; {advice}")


def validate_settings(settings: checkpoint.Settings) -> None:
    """Reject a combination of flags that cannot work, before anything is built from it."""
    config, height = settings["config"], settings["shape"][1]
    alpha_bar, widths = torch.tensor(settings["alpha_bar"]), config["widths"]
    if not (alpha_bar[-1] > 0 and (alpha_bar.diff() < 0).all()):  # the samplers divide by both
        raise InputError("under this --schedule and --T, alpha_bar does not fall and stay above 0")
    if not windows.MIN_HEIGHT <= (window := config["window"]) <= height:
        raise InputError(f"--window {window} is not from {windows.MIN_HEIGHT} to {height}")
    if config["gate"] and config["predict"] != "x0":
        raise InputError(f"--gate needs --predict x0, not {config['predict']}")
    if not widths or max(config["attention"], default=0) >= len(widths):
        raise InputError(
            f"--widths {widths} has too few levels for --attention {config['attention']}"
        )
    if any(widths[level] % config["attention_head_count"] for level in config["attention"]):
        raise InputError(f"--attention-head-count does not divide a width in --widths {widths}")
    if config["norm"] == "group" and any(width % config["group_count"] for width in widths):
        raise InputError(f"--group-count does not divide all of --widths {widths}")
