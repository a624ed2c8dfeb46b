"""Several devices under torchrun, which starts one process, or rank, for each."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import distributed, nn

from nanoddpm.utils import devices
from nanoddpm.utils.errors import InputError

SHUTDOWN_SECONDS = 1  # a rank aborts if it exits while gloo's threads are still closing


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def all_reduce_max(value: int = 0) -> int:
    """Return the highest of the ranks' values. Each rank waits here for the others."""
    if not distributed.is_initialized():
        return value
    tensor = torch.tensor(value)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return int(tensor)


def average_gradients(network: nn.Module) -> None:
    """Replace each gradient by its mean over the ranks."""
    if get_world_size() == 1:
        return
    gradients = [parameter.grad for parameter in network.parameters() if parameter.grad is not None]
    flat = torch.cat([gradient.flatten() for gradient in gradients]) / get_world_size()
    distributed.all_reduce(flat)
    for gradient, mean in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(mean.view(gradient.shape))


@contextmanager
def open_process_group(device_name: str) -> Iterator[torch.device]:
    """Join the other ranks, if there are any, and yield this rank's device."""
    if "LOCAL_RANK" not in os.environ:
        with devices.select_device(device_name) as device:
            yield device
        return
    if device_name not in ("auto", "cpu", "cuda"):
        raise InputError(f"--device {device_name} is not cpu or cuda, as it must be under torchrun")
    is_cuda = devices.find_device(device_name).type == "cuda"
    with devices.select_device(f"cuda:{os.environ['LOCAL_RANK']}" if is_cuda else "cpu") as device:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if is_cuda else "gloo")
        try:
            yield device
            all_reduce_max()  # leave together
            time.sleep(SHUTDOWN_SECONDS)
        finally:
            distributed.destroy_process_group()
