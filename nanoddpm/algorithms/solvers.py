"""Samplers that need few steps. Each has the signature of `ddpm.ancestral`.

Papers, by arXiv number: Song 2010.02502 (DDIM), Lu 2211.01095 (DPM-Solver++),
Zhao 2302.04867 (UniPC).
"""

import math
from collections import ChainMap
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from nanoddpm import ddpm
from nanoddpm.ddpm import Denoiser, Diffusion, NoiseSource, Timestep


def sample_ddim(
    diffusion: Diffusion,
    denoise: Denoiser,
    x: Tensor,
    times: list[int],
    noise: NoiseSource,
    eta: float = 0,
) -> Iterator[Tensor]:
    """Run DDIM. eta scales the noise: 0 is deterministic, and 1 is the DDPM posterior variance."""
    for t, s in pairwise(times):
        variance = eta**2 * diffusion.get_posterior_variance(x, t, s)  # Song, eq. 16
        x = take_ddim_step(diffusion, x, t, s, denoise(x, t), variance) + variance.sqrt() * noise()
        yield x


def take_ddim_step(
    diffusion: Diffusion,
    x: Tensor,
    t: Timestep,
    s: Timestep,
    x0: Tensor,
    variance: Tensor | float = 0.0,
) -> Tensor:
    """Apply q_sample at s with the eps that x implies, less `variance` of it (Song, eq. 12)."""
    alpha_bar = diffusion.get_alpha_bar(s, like=x)
    eps = diffusion.convert(x, t, x0, "x0", "eps")
    return alpha_bar.sqrt() * x0 + (1 - alpha_bar - variance).clamp(min=0).sqrt() * eps


class Evaluation(NamedTuple):
    """One call of the denoiser."""

    t: int
    level: float  # log(signal / noise) at t, which is lambda in the papers
    x: Tensor
    x0: Tensor


def sample_dpm_solver(
    diffusion: Diffusion,
    denoise: Denoiser,
    x: Tensor,
    times: list[int],
    noise: NoiseSource,
    use_corrector: bool = False,
) -> Iterator[Tensor]:
    """Run DPM-Solver++, which extrapolates the x0 that DDIM holds constant (Lu, Algorithm 2).

    With the corrector it is UniPC: third order, for no extra call (Zhao, section 3.1).
    """
    levels = (diffusion.alpha_bar.logit() / 2).tolist()
    history: list[Evaluation] = []  # the last two calls, newest first
    for t, s in pairwise(times):
        x0 = denoise(x, t)
        midpoint_x0 = x0
        if history:
            previous = history[0]
            if use_corrector:  # repeat the previous step, now that x0 is known at its end
                mean_x0 = integrate_x0(levels[t], x0, history)
                x = take_ddim_step(diffusion, previous.x, previous.t, t, mean_x0)
            if s > 0:  # the level of t = 0 is infinite, so the last step has no midpoint
                slope = (x0 - previous.x0) / (levels[t] - previous.level)
                midpoint_x0 = x0 + slope * (levels[s] - levels[t]) / 2
        history = [Evaluation(t, levels[t], x, x0), *history[:1]]
        x = take_ddim_step(diffusion, x, t, s, midpoint_x0)
        yield x


def integrate_x0(level: float, x0: Tensor, history: list[Evaluation]) -> Tensor:
    """Average x0 over the previous step, along a parabola through the last three estimates."""
    if len(history) == 1:
        return (history[0].x0 + x0) / 2
    start, earlier = history
    h = level - start.level
    slope = (x0 - start.x0) / h
    earlier_slope = (start.x0 - earlier.x0) / (start.level - earlier.level)
    curvature = (slope - earlier_slope) / (level - earlier.level)
    # At u into the step, x0 is start.x0 + slope u + curvature u (u - h). The exact step weights it
    # by exp(u) (Lu, eq. 8). So weighted, u averages mean_u, and u (u - h) averages h - 2 mean_u.
    mean_u = h / -math.expm1(-h) - 1
    return start.x0 + slope * mean_u + curvature * (h - 2 * mean_u)


# The choices of --sampler: a live view of ddpm.SAMPLERS, extended by this file's samplers.
SAMPLERS: ChainMap[str, Callable[..., Iterator[Tensor]]] = ChainMap(
    {
        "ddim": sample_ddim,
        "dpm++": sample_dpm_solver,
        "unipc": partial(sample_dpm_solver, use_corrector=True),
    },
    ddpm.SAMPLERS,
)
