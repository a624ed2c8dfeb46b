"""Devices: choosing one, its precision and memory layout, and replaying a step as a CUDA graph."""

import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn

from nanoddpm.utils.errors import InputError

BF16_COMPUTE_CAPABILITY = 8  # NVIDIA's Ampere and later
EAGER_STEP_COUNT = 3  # before recording: cuDNN picks kernels, and the optimizer creates its state
# Once it has freed a block this large, glibc reuses memory instead of mapping each tensor anew.
HEAP_PRIMING_BYTES = 31 * 2**20


def find_device(name: str = "auto") -> torch.device:
    """Return the named device. "auto" is the first that works of CUDA, Apple's MPS and the CPU."""
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    available = [f"cuda:{index}" for index in range(gpu_count)]
    if torch.backends.mps.is_available():
        available.append("mps:0")
    available.append("cpu")
    if name == "auto":
        for candidate in available:
            if (failure := probe_device(candidate)) is None:
                return torch.device(candidate)
            print(f"not using {candidate}, where torch fails: {failure}", file=sys.stderr)
    if name not in available and f"{name}:0" not in available:
        raise InputError(
            f"--device {name} is not available; this machine has {', '.join(available)}"
        )
    if failure := probe_device(name):
        raise InputError(f"torch fails on --device {name}: {failure}")
    return torch.device(name)


def probe_device(name: str) -> str | None:
    """Run one kernel, and return any error. A build of torch may have none for an older GPU."""
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=name).exp().item()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return None


@contextmanager
def select_device(name: str) -> Iterator[torch.device]:
    """Find the device, and make it the current one, about which torch answers its queries."""
    device = find_device(name)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        yield device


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


def apply_cuda_graph(
    function: Callable[[Tensor], Tensor],
    device: torch.device,
    optimizers: Sequence[torch.optim.Optimizer],
    enabled: bool = True,
) -> Callable[[Tensor], Tensor]:
    """Return `function(step) -> loss` for a step on the CPU, as a CUDA graph where that works."""
    if enabled and device.type == "cuda" and not torch.distributed.is_initialized():
        return CudaGraphStep(function, optimizers)
    return lambda step: function(step.to(device))


class CudaGraphStep:
    """Call a training step a few times, then record its kernels once and replay them.

    A step is hundreds of small kernels, which take longer to launch than to run. A replay runs no
    Python, so the step number is a tensor that is changed in place.
    """

    def __init__(
        self, function: Callable[[Tensor], Tensor], optimizers: Sequence[torch.optim.Optimizer]
    ) -> None:
        self.function = function
        self.optimizers = optimizers
        self.call_count = 0
        self.step = torch.zeros((), device="cuda")
        self.stream = torch.cuda.Stream()  # the default stream cannot be recorded
        self.graph = torch.cuda.CUDAGraph()

    def __call__(self, step: Tensor) -> Tensor:
        self.call_count += 1
        self.step.fill_(step.item())
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            if self.call_count <= EAGER_STEP_COUNT:
                self.loss = self.function(self.step)
            else:
                if self.call_count == EAGER_STEP_COUNT + 1:
                    self.record()
                self.graph.replay()
        torch.cuda.current_stream().wait_stream(self.stream)
        return self.loss

    def record(self) -> None:
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["capturable"] = True  # set any earlier, it makes Adam warn
        with torch.cuda.graph(self.graph, stream=self.stream):
            self.loss = self.function(self.step)
