"""Checkpoint files as dicts of plain values, which are read without running any of their code."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nanoddpm.utils import migrations
from nanoddpm.utils.errors import InputError, is_out_of_memory


def serialize_checkpoint(contents: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    torch.save({"format": migrations.FORMAT, **contents}, buffer)
    return buffer.getvalue()


def read_checkpoint(path: Path | str) -> dict[str, Any]:
    """Return the file's contents, migrated to the current format."""
    with open(path, "rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch.load would not notice a flipped bit
                raise zipfile.BadZipFile
            file.seek(0)
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a bad file fails in many ways, each explained at length
            if is_out_of_memory(error):
                raise
            raise InputError(f"{path} is truncated, damaged or more than plain weights") from None
    if not isinstance(saved, dict) or not {"format", "settings", "weights"} <= saved.keys():
        raise InputError(f"{path} is not a nanoddpm checkpoint")
    if saved["format"] not in range(1, migrations.FORMAT + 1):
        raise InputError(f"{path} has format {saved['format']}, from a newer nanoddpm; upgrade")
    return migrations.migrate(saved)


def load_weights(network: nn.Module, weights: dict[str, Tensor], source: Path | str) -> None:
    """Load a state dict, or name the first tensor that the network's source no longer matches."""
    expected = {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}
    actual = {name: tuple(tensor.shape) for name, tensor in weights.items()}
    for name in expected | actual:
        if expected.get(name) != actual.get(name):
            raise InputError(
                f"the weights in {source} do not fit {type(network).__name__} as now defined: "
                f"{name} is {actual.get(name, 'missing')}, expected {expected.get(name, 'none')}"
            )
    if not all(tensor.isfinite().all() for tensor in weights.values()):
        raise InputError(f"{source} is damaged: its weights are not finite")
    network.load_state_dict(weights)


def get_optimizer_state(optimizer: torch.optim.Optimizer, network: nn.Module) -> dict[str, Any]:
    """Return the optimizer's state, keyed by parameter name."""
    return {
        name: optimizer.state[p] for name, p in network.named_parameters() if p in optimizer.state
    }


def load_optimizer_state(
    optimizer: torch.optim.Optimizer, network: nn.Module, state: dict[str, Any]
) -> None:
    """Restore the state in each parameter's device and memory layout, as fused Adam requires."""
    for name, saved_tensors in state.items():
        parameter = network.get_parameter(name)
        for key, saved in saved_tensors.items():
            if key == "step":
                optimizer.state[parameter][key] = saved.to(parameter.device)
            else:
                optimizer.state[parameter][key] = torch.empty_like(parameter).copy_(saved)
