"""Cluster conditioning: k-means on thumbnails gives every image a label, with no annotation.

Windows cannot see each other, so one may generate a day sky while another generates a night field.
A sample therefore first gets a cluster, and all of its windows are conditioned on that. Bao et al.
(arXiv 2212.00362) show why a conditional model is also easier to train.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

THUMBNAIL_SIZE = 4  # coarse enough that a cluster fixes only broad color and layout
MIN_CLUSTER_COUNT = 4  # fewer leave unlike images in one cluster
MAX_CLUSTER_COUNT = 48  # of the default, which bounds the time of k-means
IMAGES_PER_CLUSTER = 25  # a cluster of under about 15 images is mostly copied
RESTART_COUNT = 10  # k-means finds a local optimum, so the best of several is kept
ITERATION_COUNT = 30  # Lloyd's iteration has nearly converged by then
BLOCK_SIZE = 96  # images converted to floats at once, which bounds the memory


def get_default_count(image_count: int) -> int:
    return min(max(MIN_CLUSTER_COUNT, image_count // IMAGES_PER_CLUSTER), MAX_CLUSTER_COUNT)


def map_blocks(function: Callable[[Tensor], Tensor], items: Tensor) -> Tensor:
    """Return `function(items)`, one row for each item, but compute it in blocks."""
    first, *others = items.split(BLOCK_SIZE)
    result = function(first)
    # One allocation, since small results between the large blocks would fragment the heap.
    result = torch.cat([result, result.new_empty(len(items) - len(first), *result.shape[1:])])
    for block, rows in zip(others, result.split(BLOCK_SIZE)[1:], strict=True):
        rows.copy_(function(block))
    return result


def get_thumbnails(pixels: Tensor) -> Tensor:
    """Reduce uint8 images (N, C, H, W) to vectors (N, C * THUMBNAIL_SIZE^2) in [0, 1]."""
    thumbnails = map_blocks(lambda x: F.adaptive_avg_pool2d(x.float(), THUMBNAIL_SIZE), pixels)
    return thumbnails.flatten(1) / 255


def find_centroids(pixels: Tensor, cluster_count: int) -> Tensor:
    """Return at most `cluster_count` centroids. One cluster says nothing, so it gives none."""
    points = get_thumbnails(pixels)
    if cluster_count == 1:
        return points[:0]
    generator = torch.Generator().manual_seed(0)
    candidates = [run_kmeans(points, cluster_count, generator) for _ in range(RESTART_COUNT)]
    centroids = min(candidates, key=lambda c: float(torch.cdist(points, c).amin(1).square().sum()))
    return centroids if len(centroids) > 1 else centroids[:0]


def run_kmeans(points: Tensor, cluster_count: int, generator: torch.Generator) -> Tensor:
    """Run Lloyd's iteration from distinct random points. Empty clusters are dropped."""
    distinct = points.unique(dim=0)
    centroids = distinct[torch.randperm(len(distinct), generator=generator)[:cluster_count]]
    for _ in range(ITERATION_COUNT):
        membership = F.one_hot(torch.cdist(points, centroids).argmin(1)).T.float()  # (K, N)
        membership = membership[membership.any(dim=1)]
        centroids = membership @ points / membership.sum(dim=1, keepdim=True)
    return centroids


def assign_clusters(pixels: Tensor, centroids: Tensor) -> Tensor:
    """Return each image's nearest centroid, as a one-hot (N, K) bool tensor."""
    if len(centroids) == 0:
        return torch.zeros(len(pixels), 0, dtype=torch.bool)
    nearest = torch.cdist(get_thumbnails(pixels), centroids).argmin(1)
    return F.one_hot(nearest, len(centroids)).bool()


def sample_clusters(weights: Tensor, uniform: Tensor) -> Tensor:
    """Sample a cluster for each number in `uniform`, in proportion to `weights`: one-hot (B, K)."""
    upper = weights.cumsum(0) / weights.sum()
    lower = F.pad(upper, (1, 0))[:-1]
    return ((lower <= uniform[:, None]) & (uniform[:, None] < upper)).float()
