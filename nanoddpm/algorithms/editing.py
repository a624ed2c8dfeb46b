"""Editing: start the reverse process from a noised image (SDEdit, arXiv 2108.01073).

Each pixel has a strength of its own (Levin & Fried, arXiv 2306.00950), and is held to the original
until t falls to the noise level of that strength. A variation gives all pixels one strength,
inpainting gives the kept ones 0, and a prompt raises it where the prompt's features lie.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from nanoddpm import ddpm
from nanoddpm.algorithms.clusters import THUMBNAIL_SIZE

FEATURE_STRENGTH_FACTOR = 3.0  # a new feature needs noise that hides what it replaces
CLUSTER_SPREAD = 0.1  # about the deviation of a thumbnail's pixel from its centroid's
FEATURE_CORE_POWER = 2  # narrows a feature's mask, whose faint parts are not the feature
CHANGE_PER_SIGMA = 1 / 4  # keeps an unseen image recognizable at a sigma of 1; no limit from 1.8
MAX_SHADE_ERROR = 0.15  # a larger error is a different object, which must not cross the edge
SEAM_BLUR_FRACTION = 1 / 12  # of the side: how far the held pixels' error is carried
MIN_HELD_FRACTION = 0.05  # of a pixel's surroundings; with less, the correction fades out


@dataclass(frozen=True)
class Edit:
    diffusion: ddpm.Diffusion
    x0: Tensor  # (1, C, H, W): the original
    strength: Tensor  # (H, W), from 0 to 1

    @cached_property
    def sigma(self) -> Tensor:
        """Return each pixel's noise level, which grows geometrically from 0 to that of T."""
        sigma = self.diffusion.sigma
        return sigma[1] * ((1 + sigma[-1] / sigma[1]) ** self.strength - 1)

    @cached_property
    def start_timesteps(self) -> Tensor:
        """Return each pixel's first t with that much noise."""
        return torch.searchsorted(self.diffusion.sigma[:-1], self.sigma)  # (H, W)

    @property
    def start(self) -> int:
        return max(1, int(self.start_timesteps.max()))

    def constrain_denoiser(self, denoise: ddpm.Denoiser) -> ddpm.Denoiser:
        """Estimate the original at each pixel whose start is still ahead."""
        # A network regenerates what it has never seen, however faint the noise, so a weak edit
        # limits the change. The limit must soon pass the pixels' range, or it leaves a ghost.
        max_change = CHANGE_PER_SIGMA * self.sigma * (1 + self.sigma**2)

        def constrained_denoise(x: Tensor, t: ddpm.Timestep) -> Tensor:
            is_held = self.start_timesteps < t
            x0 = match_surroundings(denoise(x, t), self.x0, is_held)
            limit = max_change * ~is_held
            return x0.clamp(self.x0 - limit, self.x0 + limit)

        return constrained_denoise

    def get_cluster_log_likelihood(self, centroids: Tensor) -> Tensor:
        """Return how well each cluster explains what the noise leaves of the original."""
        precision = (self.sigma**2 + CLUSTER_SPREAD**2).reciprocal().cpu()[None]  # (1, H, W)
        cell_precision = F.adaptive_avg_pool2d(precision, THUMBNAIL_SIZE)
        thumbnail = F.adaptive_avg_pool2d(precision * self.x0[0].cpu(), THUMBNAIL_SIZE)
        thumbnail = thumbnail / cell_precision
        # A thumbnail's pixel is the mean of many, so its noise is less by their number.
        pixel_count = self.sigma.numel() / THUMBNAIL_SIZE**2
        variance = CLUSTER_SPREAD**2 + 1 / (pixel_count * cell_precision)
        error = 2 * centroids.view(-1, *thumbnail.shape) - 1 - thumbnail  # (K, C, side, side)
        return -(error**2 / variance).sum(dim=(1, 2, 3)) / 2


def raise_strength(strength: Tensor, feature_masks: Tensor) -> Tensor:
    """Raise the strength where a prompt's features lie, and leave the rest recognizable."""
    core = feature_masks.sum(dim=0).to(strength) ** FEATURE_CORE_POWER
    return strength.lerp(FEATURE_STRENGTH_FACTOR * strength, core).clamp(max=1)


def match_surroundings(estimate: Tensor, original: Tensor, is_held: Tensor) -> Tensor:
    """Correct each pixel by the estimate's mean error at the held pixels near it.

    The network sees the held pixels only through noise, so it misses their exact shade. The error
    is known there, and varies slowly, so it carries over the edge of the mask.
    """
    weight = is_held.float()[None, None]
    error = (original - estimate).clamp(-MAX_SHADE_ERROR, MAX_SHADE_ERROR)
    error = blur_image(weight * error, SEAM_BLUR_FRACTION)
    held_fraction = blur_image(weight, SEAM_BLUR_FRACTION)
    return (estimate + error / held_fraction.clamp(min=MIN_HELD_FRACTION)).clamp(-1, 1)


def blur_image(x: Tensor, side_fraction: float) -> Tensor:
    """Apply a Gaussian blur to square images. Its deviation is `side_fraction` of the side."""
    position = torch.arange(x.shape[-1], device=x.device) / x.shape[-1]
    kernel = (-(((position[:, None] - position) / side_fraction) ** 2) / 2).softmax(dim=1)
    return (kernel @ x @ kernel.T).float()


def interpolate_noise(noise_pair: ddpm.NoiseSource, fractions: Tensor) -> Tensor:
    """Blend two noises. cos^2 + sin^2 = 1 keeps each blend a unit Gaussian."""
    first, last = noise_pair()
    angle = fractions.to(first).view(-1, *[1] * first.ndim) * math.pi / 2
    return angle.cos() * first + angle.sin() * last


def interpolate_denoisers(
    first: ddpm.Denoiser, last: ddpm.Denoiser, fractions: Tensor
) -> ddpm.Denoiser:
    """Blend two denoisers, such as those of two clusters. No network was trained on a blend."""
    return lambda x, t: first(x, t).lerp(last(x, t), fractions.to(x).view(-1, 1, 1, 1))
