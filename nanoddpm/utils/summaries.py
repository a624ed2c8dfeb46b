"""What train.py prints at the start and at the end of a run."""

import dataclasses
from typing import Any

from nanoddpm.utils import cli, devices, runs

HIGH_COPY_RATE = 0.15  # twice that of a good run on a few hundred images


def describe_run(
    config: Any, defaults: Any, dataset: Any, model: Any, run: runs.RunDirectory
) -> str:
    parameter_count = sum(parameter.numel() for parameter in model.network.parameters())
    precision = "bf16" if config.bf16 and devices.has_bf16(model.device) else "fp32"
    shift = "unshifted" if config.shift == 1 else f"shifted by {config.shift:g}"
    lines = [
        f"{len(dataset.images)} images, {config.steps} steps, {parameter_count:,} "
        f"parameters, {model.device} in {precision}, writing to {run.path.resolve()}",
        f"size {config.size}, window of {config.window} rows, {len(model.centroids)} clusters, "
        f"{config.schedule} schedule {shift}",
        *dataset.report,
    ]
    if run.saved:
        lines.append(run.describe_saved_run(config.steps))
        if differences := describe_differences(config, defaults):
            lines.append(f"this run keeps settings that differ from the defaults: {differences}")
    return "\n".join(lines)


def describe_differences(config: Any, defaults: Any) -> str:
    """List the fields in which `config` differs, as flags, each with its default."""
    differences = []
    for field in dataclasses.fields(config):
        actual = getattr(config, field.name)
        default = getattr(defaults, field.name)
        if actual != default and field.name != "start":
            differences.append(
                f"{cli.format_flag(field, actual)} (default: {cli.format_value(default)})"
            )
    return ", ".join(differences)


def describe_copy_rate(copy_rate: float, config: Any) -> str:
    line = f"copies: {copy_rate:.0%} of the samples copy a training image"
    if copy_rate > HIGH_COPY_RATE:
        clusters = f"--clusters below {config.clusters}, " if config.clusters > 1 else ""
        line += (
            f"; for fewer, add images, or restart with {clusters}a --window below "
            f"{config.window} or --steps below {config.steps}"
        )
    return line
