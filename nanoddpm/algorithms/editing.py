"""Editing: start the reverse process from a noised image (SDEdit, arXiv 2108.01073).

Each pixel has a strength of its own (Levin & Fried, arXiv 2306.00950), and is fixed to the original
until t falls to the noise level of that strength. A variation gives all pixels one strength,
inpainting gives the kept ones 0, and a prompt raises it where the prompt's features lie.
"""

import math
from collections.abc import Callable, Sequence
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
CHANGE_PER_SIGMA = 1 / 4  # of a pixel in a weak edit; this keeps an unseen image recognizable
MAX_SHADE_ERROR = 0.15  # a larger error is a different object, which must not cross the edge
SEAM_BLUR_FRACTION = 1 / 12  # of the side: how far the fixed pixels' error is carried
MIN_FIXED_FRACTION = 0.05  # of a pixel's surroundings; with less, the correction fades out

Batch = tuple[Tensor, ddpm.Denoiser, ddpm.NoiseSource]  # its clusters, its denoiser and its noise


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
    def start_timestep(self) -> int:
        return max(1, int(self.start_timesteps.max()))

    def constrain_denoiser(self, denoise: ddpm.Denoiser) -> ddpm.Denoiser:
        """Estimate the original at each pixel whose start is still ahead."""
        # A network regenerates what it has never seen, however faint the noise, so a weak edit
        # limits the change. The limit must soon pass the pixels' range, or it leaves a ghost.
        max_change = CHANGE_PER_SIGMA * self.sigma * (1 + self.sigma**2)

        def constrained_denoise(x: Tensor, t: ddpm.Timestep) -> Tensor:
            is_fixed = self.start_timesteps < t
            x0 = correct_boundary_error(denoise(x, t), self.x0, is_fixed)
            limit = max_change * ~is_fixed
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


def correct_boundary_error(estimate: Tensor, original: Tensor, is_fixed: Tensor) -> Tensor:
    """Correct each pixel by the estimate's mean error at the fixed pixels near it.

    The network sees the fixed pixels only through noise, so it misses their exact shade. The error
    is known there, and varies slowly, so it carries over the edge of the mask.
    """
    weight = is_fixed.float()[None, None]
    error = (original - estimate).clamp(-MAX_SHADE_ERROR, MAX_SHADE_ERROR)
    error = blur_image(weight * error, SEAM_BLUR_FRACTION)
    fixed_fraction = blur_image(weight, SEAM_BLUR_FRACTION)
    return (estimate + error / fixed_fraction.clamp(min=MIN_FIXED_FRACTION)).clamp(-1, 1)


def blur_image(x: Tensor, side_fraction: float) -> Tensor:
    """Apply a Gaussian blur. Its deviation is `side_fraction` of a square's side of equal area."""
    deviation = side_fraction * math.sqrt(x.shape[-2] * x.shape[-1])

    def get_kernel(length: int) -> Tensor:
        position = torch.arange(length, device=x.device) / deviation
        return (-((position[:, None] - position) ** 2) / 2).softmax(dim=1)

    return (get_kernel(x.shape[-2]) @ x @ get_kernel(x.shape[-1]).T).float()


def interpolate(
    prepare_batch: Callable[[Sequence[int]], Batch], indices: Sequence[int], count: int
) -> Batch:
    """Return a batch on a path of `count` images from sample 0 to sample 1."""
    fractions = (torch.tensor(indices) / (count - 1)).view(-1, 1, 1, 1)
    _, denoise_first, _ = prepare_batch([0] * len(indices))
    _, denoise_last, _ = prepare_batch([1] * len(indices))
    end_clusters, _, sample_end_noises = prepare_batch([0, 1])

    def denoise(x: Tensor, t: ddpm.Timestep) -> Tensor:  # no network knows a blend of two clusters
        return denoise_first(x, t).lerp(denoise_last(x, t), fractions.to(x))

    def sample_noise() -> Tensor:  # cos^2 + sin^2 = 1 keeps each blend a unit Gaussian
        first, last = sample_end_noises()
        angle = fractions.to(first) * math.pi / 2
        return angle.cos() * first + angle.sin() * last

    return end_clusters[fractions.flatten().round().long()], denoise, sample_noise
