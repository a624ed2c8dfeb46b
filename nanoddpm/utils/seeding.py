"""Randomness that depends on a few integers alone, and not on what ran before."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

UNIFORM_STREAM = 1  # separates a sample's uniform number from its Gaussian noise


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
