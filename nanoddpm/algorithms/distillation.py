"""Sampling from a distilled student (Song et al., arXiv 2303.01469)."""

import math
from collections.abc import Iterator

from torch import Tensor

from nanoddpm.ddpm import Denoiser, Diffusion, NoiseSource


def sample_student(
    diffusion: Diffusion,
    denoise: Denoiser,
    x: Tensor,
    times: list[int],
    noise: NoiseSource,
    renoise_fraction: float = 1,
) -> Iterator[Tensor]:
    """Predict x0, add new noise, and predict again (Algorithm 1).

    The later timesteps are scaled so that none exceeds `renoise_fraction` of the first. Those calls
    then repair the first image, where more noise would erase it and favor the plainest images.
    """
    t, *later_times = times
    scale = min(1, renoise_fraction * t / max(1, later_times[0]))
    for later_time in later_times:
        s = math.ceil(scale * later_time)
        x = diffusion.q_sample(denoise(x, t), s, noise())
        t = s
        yield x
