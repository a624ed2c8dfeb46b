"""Samplers that need few steps. Each `sample_` function has the signature of `ddpm.ancestral`.

Papers, by arXiv number: Song 2010.02502 (DDIM), Lu 2211.01095 (DPM-Solver++),
Zhao 2302.04867 (UniPC), Song 2303.01469 (consistency models).
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from nanoddpm import ddpm

STUDENT_TIMESTEP_POWER = 1.5  # spaces the timesteps at which a student is trained and called


def extrapolate_estimates(denoise: ddpm.Denoiser, times: list[int], factor: float) -> ddpm.Denoiser:
    """Add `factor` times its last change to each x0 estimate of a trajectory, except the final one.

    A step holds x0 at its value at t, which is blurrier than its value at s. Over long steps that
    loses variance. For an exact denoiser, a factor of 1/2 restores it (Lu's stochastic solver). A
    small network's estimates are blurrier still, so it gains from more.
    """
    estimates: list[Tensor] = []  # the last two

    def extrapolate(x: Tensor, t: ddpm.Timestep) -> Tensor:
        estimates[:] = [*estimates[-1:], denoise(x, t)]
        change = 0 if t == times[-2] else estimates[-1] - estimates[0]
        return estimates[-1] + factor * change

    return extrapolate


def sample_ddim(
    diffusion: ddpm.Diffusion,
    denoise: ddpm.Denoiser,
    x: Tensor,
    times: list[int],
    noise: ddpm.NoiseSource,
    eta: float = 0,
) -> Iterator[Tensor]:
    """Run DDIM. eta scales the noise: 0 is deterministic, and 1 is the DDPM posterior variance."""
    for t, s in pairwise(times):
        variance = eta**2 * diffusion.get_posterior_variance(x, t, s)  # Song, eq. 16
        x = take_ddim_step(diffusion, x, t, s, denoise(x, t), variance) + variance.sqrt() * noise()
        yield x


def take_ddim_step(
    diffusion: ddpm.Diffusion,
    x: Tensor,
    t: ddpm.Timestep,
    s: ddpm.Timestep,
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
    log_snr: float  # log(signal / noise) at t, in amplitudes: lambda in the papers
    x: Tensor
    x0: Tensor


def sample_dpm_solver(
    diffusion: ddpm.Diffusion,
    denoise: ddpm.Denoiser,
    x: Tensor,
    times: list[int],
    noise: ddpm.NoiseSource,
    use_corrector: bool = False,
) -> Iterator[Tensor]:
    """Run DPM-Solver++, which extrapolates the x0 that DDIM holds constant (Lu, Algorithm 2).

    With the corrector it is UniPC: third order, for no extra call (Zhao, section 3.1).
    """
    log_snrs = (diffusion.alpha_bar.logit() / 2).tolist()
    history: list[Evaluation] = []  # the last two calls, newest first
    for t, s in pairwise(times):
        x0 = denoise(x, t)
        midpoint_x0 = x0
        if history:
            previous = history[0]
            if use_corrector:  # repeat the previous step, now that x0 is known at its end
                mean_x0 = integrate_x0(log_snrs[t], x0, history)
                x = take_ddim_step(diffusion, previous.x, previous.t, t, mean_x0)
            if s > 0:  # lambda at t = 0 is infinite, so the last step has no midpoint
                slope = (x0 - previous.x0) / (log_snrs[t] - previous.log_snr)
                midpoint_x0 = x0 + slope * (log_snrs[s] - log_snrs[t]) / 2
        history = [Evaluation(t, log_snrs[t], x, x0), *history[:1]]
        x = take_ddim_step(diffusion, x, t, s, midpoint_x0)
        yield x


def integrate_x0(log_snr: float, x0: Tensor, history: list[Evaluation]) -> Tensor:
    """Average x0 over the previous step, along a parabola through the last three estimates."""
    if len(history) == 1:
        return (history[0].x0 + x0) / 2
    start, earlier = history
    h = log_snr - start.log_snr
    slope = (x0 - start.x0) / h
    earlier_slope = (start.x0 - earlier.x0) / (start.log_snr - earlier.log_snr)
    curvature = (slope - earlier_slope) / (log_snr - earlier.log_snr)
    # At u into the step, x0 is start.x0 + slope u + curvature u (u - h). The exact step weights it
    # by exp(u) (Lu, eq. 8). So weighted, u averages mean_u, and u (u - h) averages h - 2 mean_u.
    mean_u = h / -math.expm1(-h) - 1
    return start.x0 + slope * mean_u + curvature * (h - 2 * mean_u)


def sample_student(
    diffusion: ddpm.Diffusion,
    denoise: ddpm.Denoiser,
    x: Tensor,
    times: list[int],
    noise: ddpm.NoiseSource,
    renoise_fraction: float = 1,
) -> Iterator[Tensor]:
    """Predict x0, add new noise, and predict again (consistency models, Algorithm 1).

    Only the start and the number of `times` are used. The later calls are at no more than
    `renoise_fraction` of the start, so that they repair the first image and do not replace it.
    """
    t, *later_times = ddpm.timesteps(times[0], len(times) - 1, STUDENT_TIMESTEP_POWER)
    scale = min(1, renoise_fraction * t / max(1, later_times[0]))
    for later_time in later_times:
        s = math.ceil(scale * later_time)
        x = diffusion.q_sample(denoise(x, t), s, noise())
        t = s
        yield x
