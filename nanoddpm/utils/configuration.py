"""Where a training configuration's values come from: flags, a saved run, a parent and a preset."""

import dataclasses
from collections.abc import Collection
from typing import Any

from nanoddpm.utils import cli, runs
from nanoddpm.utils.errors import InputError

# Fields that may change when a run resumes. RunDirectory compares "start" by its contents.
MUTABLE_FIELDS = ("steps", "batch", "lr", "bf16", "cuda_graph", "previews", "copy_samples", "start")
# Fields that --from takes from its checkpoint, besides those of the architecture.
INHERITED_FIELDS = ("network", "gate", "size", "T", "schedule", "shift", "predict", "variance")

Values = dict[str, Any]


def merge_config[Config](
    config_class: type[Config],
    presets: dict[str, Values],
    flags: Values,
    run: runs.RunDirectory,
    parent_settings: Values,
    architecture_fields: Collection[str],
) -> Config:
    """Combine the preset, the saved run or the parent, and the flags. The later ones win."""
    run.check_parent(flags.get("start"))
    earlier = run.settings.get("config", {})
    preset = presets.get((earlier | flags).get("preset", "default"), {})
    if earlier and flags.get("window") == 0:
        flags = flags | {"window": earlier["size"]}
    if parent_settings:
        earlier = {
            name: parent_settings["config"][name]
            for name in (*INHERITED_FIELDS, *architecture_fields)
        }
        requested = preset | flags if "preset" in flags else flags
        reject_conflicts(config_class, requested, earlier, "--from", "it is fixed")
    else:
        fixed = {name: value for name, value in earlier.items() if name not in MUTABLE_FIELDS}
        reject_conflicts(
            config_class, flags, fixed, f"the run in --out {run.path}", runs.RESTART_ADVICE
        )
    return config_class(**preset | earlier | flags)


def get_dataset_options(config: Any, run: runs.RunDirectory) -> Values:
    """Return the arguments of `load_dataset`. A resumed run keeps its channels and vocabulary."""
    channels = None if config.transparency else 3
    vocabulary: list[str] | None = None if config.tokens else []
    if run.saved:
        channels = run.settings["shape"][0]
        vocabulary = run.settings["words"] or vocabulary  # None finds captions added since
    return {"size": config.size, "channels": channels, "vocabulary": vocabulary}


def reject_conflicts(
    config_class: type, flags: Values, fixed: Values, holder: str, advice: str
) -> None:
    """Raise if a flag asks for another value than the one that `holder` has fixed."""
    for field in dataclasses.fields(config_class):
        if field.name in flags and field.name in fixed and flags[field.name] != fixed[field.name]:
            actual = cli.format_flag(field, fixed[field.name])
            requested = cli.format_flag(field, flags[field.name])
            raise InputError(f"{holder} has {actual}, not {requested}; {advice}")


def normalize_flags(flags: Values) -> Values:
    """Drop the flags that are None, and convert the others to the types that a checkpoint holds."""
    normalized = {}
    for name, value in flags.items():
        if value is not None:
            normalized[name] = tuple(value) if isinstance(value, list) else value
    if "start" in normalized:
        normalized["start"] = str(normalized["start"])
    return normalized


def validate_unet(config: Any) -> None:
    """Reject hyperparameters of the U-Net that do not fit each other."""
    widths = config.widths
    if not widths:
        raise InputError("--widths needs at least one number")
    for level in config.attention:
        if level >= len(widths):
            raise InputError(f"--attention {level} is not from 0 to {len(widths) - 1}")
        if widths[level] % config.attention_head_count:
            raise InputError(
                f"--attention-head-count {config.attention_head_count} does not divide "
                f"the width {widths[level]}"
            )
    if config.norm == "group" and any(width % config.group_count for width in widths):
        raise InputError(
            f"--group-count {config.group_count} does not divide all of --widths {widths}"
        )
