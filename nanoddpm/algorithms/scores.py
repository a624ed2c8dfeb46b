"""Scores of a set of samples against the training set. docs/results.md explains each."""

import torch
from torch import Tensor

from nanoddpm.algorithms import copies

NAMES = ("kid", "kid_raw", "fresh", "coverage", "copies", "seam")
NEIGHBOR_COUNT = 3  # a training image's ball reaches this neighbor (Kynkaanniemi et al., 2019)
NEAR_COPY_RATIO = 1 / 2  # looser than the copy test, so that an imperfect copy is not fresh either
MIN_EDGE = 0.005  # added to each line's mean edge, so that flat lines give no large ratio


def get_scores(
    samples: Tensor, features: Tensor, real: Tensor, real_features: Tensor
) -> dict[str, float]:
    """Score uint8 images. Features are (2, N, dim): with a dither, and without."""
    radius = torch.cdist(real_features[0], real_features[0]).kthvalue(NEIGHBOR_COUNT + 1).values
    is_inside = torch.cdist(features[0], real_features[0]) <= radius  # (samples, real)
    nearest, second_nearest = copies.find_two_nearest(samples, real)
    is_fresh = is_inside.any(dim=1) & (nearest > NEAR_COPY_RATIO * second_nearest)
    values = (
        get_kid(features[0], real_features[0]),
        get_kid(features[1], real_features[1]),
        is_fresh.float().mean(),
        is_inside.any(dim=0).float().mean(),
        copies.is_copy(nearest, second_nearest).float().mean(),
        get_seam(samples, real),
    )
    return {name: value.item() for name, value in zip(NAMES, values, strict=True)}


def get_kid(a: Tensor, b: Tensor) -> Tensor:
    """Return the unbiased squared MMD with a cubic kernel (Binkowski et al., arXiv 1801.01401)."""
    both = torch.cat([a, b])
    kernel = (both @ both.T / both.shape[1] + 1).pow(3).fill_diagonal_(torch.nan)
    n = len(a)
    return kernel[:n, :n].nanmean() + kernel[n:, n:].nanmean() - 2 * kernel[:n, n:].mean()


def get_seam(samples: Tensor, real: Tensor) -> Tensor:
    """Return how far the worst row or column stands out as an edge, relative to its neighbors."""

    def get_edges(pixels: Tensor) -> Tensor:  # (2, size - 1): across each column and each row
        x = pixels / 255
        return torch.stack([y.diff().abs().mean((0, 1, 2)) for y in (x, x.mT)]) + MIN_EDGE

    ratio = get_edges(samples) / get_edges(real)
    return (2 * ratio[:, 1:-1] / (ratio[:, :-2] + ratio[:, 2:])).max()
