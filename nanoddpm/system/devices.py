"""Devices and ranks: choosing them, their precision, and randomness that is the same on each."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, distributed, nn

from nanoddpm.system.cli import InputError

BF16_COMPUTE_CAPABILITY = 8  # NVIDIA's Ampere and later
# Once it has freed a block this large, glibc reuses memory instead of mapping each tensor anew.
HEAP_PRIMING_BYTES = 31 * 2**20
SHUTDOWN_SECONDS = 1  # a rank aborts if it exits while gloo's threads are still closing
UNIFORM_STREAM = 1  # separates a sample's uniform number from its Gaussian noise


def find_device(name: str = "auto") -> torch.device:
    """Return the named device. "auto" is any GPU on which torch can run a kernel, else the CPU."""
    if distributed.is_initialized() and name not in ("auto", "cpu", "cuda"):
        raise InputError(f"--device {name} is not cpu or cuda, as it must be under torchrun")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(accelerator or "cpu") if name == "auto" else torch.device(name)
        if device.type == "cuda" and distributed.is_initialized():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        torch.ones(1, device=device).exp().item()
    except (RuntimeError, AssertionError, ImportError) as error:  # each backend has its own
        message = f"torch fails on --device {name}: {str(error).splitlines()[0]}"
        if name != "auto":
            raise InputError(message) from None
        print(f"{message}; using the CPU", file=sys.stderr)
        return torch.device("cpu")
    return device


def move_network(network: nn.Module, device: torch.device | str) -> nn.Module:
    """Move the network, in the memory layout that is fastest on the device."""
    torch.empty(HEAP_PRIMING_BYTES, dtype=torch.uint8)
    is_mps = torch.device(device).type == "mps"
    layout = torch.contiguous_format if is_mps else torch.channels_last
    return network.to(device, memory_format=layout)  # type: ignore[call-overload]


def has_bf16(device: torch.device) -> bool:
    """Return whether the hardware has bfloat16. Emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).major >= BF16_COMPUTE_CAPABILITY
    if device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512":
        return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return False


def use_bf16(device: torch.device, enabled: bool = True) -> AbstractContextManager:
    """Run convolutions and matrix products in bfloat16, if the hardware has it."""
    if enabled and has_bf16(device):
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
    return nullcontext()


def use_full_precision() -> AbstractContextManager:
    """Stop cuDNN from rounding to TF32, with which a sample would depend on its batch."""
    cudnn = torch.backends.cudnn
    if cudnn.conv.fp32_precision != "tf32":  # type: ignore[attr-defined]
        return nullcontext()
    return cudnn.flags(enabled=cudnn.enabled, allow_tf32=False, fp32_precision="ieee")


@contextmanager
def join_ranks() -> Iterator[None]:
    """Under torchrun, connect to the other processes, or ranks, and leave together with them."""
    if "LOCAL_RANK" not in os.environ:
        yield
        return
    has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    distributed.init_process_group("cpu:gloo,cuda:nccl" if has_nccl else "gloo")
    try:
        yield
        get_max_over_ranks(0)
        time.sleep(SHUTDOWN_SECONDS)
    finally:
        distributed.destroy_process_group()


def distribute(network: nn.Module) -> Callable[..., Tensor]:
    is_distributed = distributed.is_initialized()
    return nn.parallel.DistributedDataParallel(network) if is_distributed else network


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_max_over_ranks(value: int) -> int:
    """Return the highest of the ranks' values. Each rank waits here for the others."""
    tensor = torch.tensor(value)
    if distributed.is_initialized():
        distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return int(tensor)


def seed_torch(*numbers: int) -> None:
    """Seed torch with a hash of the numbers, since its CPU generator reads only 32 bits."""
    torch.manual_seed(int(np.random.SeedSequence(numbers).generate_state(1)[0]))


def create_noise_source(
    seed: int, indices: Sequence[int], shape: Sequence[int], device: torch.device | str = "cpu"
) -> Callable[[], Tensor]:
    """Give each sample its own stream, so that sample 3 is the same in any batch, on any device."""
    generators = [np.random.default_rng([seed, index]) for index in indices]

    def sample_noise() -> Tensor:
        eps = np.stack([generator.standard_normal(shape, np.float32) for generator in generators])
        return torch.from_numpy(eps).to(device)

    return sample_noise


def sample_uniform(seed: int, indices: Sequence[int]) -> Tensor:
    """Return one number in [0, 1) for each sample, independent of its noise."""
    generators = [np.random.default_rng([seed, index, UNIFORM_STREAM]) for index in indices]
    return torch.tensor([generator.random(dtype=np.float32) for generator in generators])
