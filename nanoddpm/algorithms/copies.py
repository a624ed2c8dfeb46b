"""The copy test: is a sample one of the training images? (After Carlini et al., arXiv 2301.13188.)

A copy is three times closer to its nearest training image, mirrored or not, than to the tenth
nearest. The second nearest would not do, since it is often a recolor or a frame of the first.
"""

import torch
from torch import Tensor

from nanoddpm.algorithms.clusters import map_blocks

COPY_RATIO = 1 / 3
NEIGHBOR_RANK = 10  # under 20 images, half of their number
REFERENCE_IMAGE_COUNT = 256  # training images that are tested against the others
SAMPLE_COUNT_RANGE = (10, 100)  # of the test at the end of a run
TRAINING_IMAGES_PER_SAMPLE = 250  # a sample costs about 20, so the test is under a tenth of a run


def get_distances(a: Tensor, b: Tensor, mirror: bool = True) -> Tensor:
    """Return the (len(a), len(b)) RMS distances between uint8 images, on a scale of 0 to 1."""

    def get_vectors(pixels: Tensor) -> Tensor:  # centered, which keeps the sums small and exact
        return pixels.movedim(-3, -1).flatten(-3).to(torch.float32, copy=True).sub_(127.5)

    queries = get_vectors(torch.stack([a, a.flip(-1)]) if mirror else a[None])
    query_norms = torch.linalg.vector_norm(queries, dim=2, keepdim=True) ** 2

    def get_squared_distances(block: Tensor) -> Tensor:  # torch.cdist would copy its inputs
        keys = get_vectors(block)
        key_norms = torch.linalg.vector_norm(keys, dim=1) ** 2
        return (query_norms + key_norms - 2 * (queries @ keys.T)).amin(dim=0).T

    return (map_blocks(get_squared_distances, b).T.clamp(min=0) / queries.shape[2]).sqrt() / 255


def find_neighbors(samples: Tensor, dataset: Tensor, skip: int = 0) -> tuple[Tensor, Tensor]:
    """Return the distances to the nearest and the tenth nearest image, after the first `skip`."""
    # Opaque samples are compared without alpha: they may be transparent images saved on white.
    channels = dataset.shape[1] if (samples[:, 3:] < 255).any() else 3
    images = dataset[:, :channels]
    rank = max(2, min(NEIGHBOR_RANK, len(dataset) // 2))
    missing_count = skip + rank - len(dataset)
    if missing_count > 0:  # for so few images, white ones stand in for the others
        images = torch.cat([images, images.new_full((missing_count, *images.shape[1:]), 255)])

    def find_nearest(block: Tensor) -> Tensor:
        return get_distances(block[:, :channels], images).topk(skip + rank, largest=False).values

    distances = map_blocks(find_nearest, samples)
    return distances[:, skip], distances[:, -1]


def is_copy(nearest: Tensor, tenth_nearest: Tensor) -> Tensor:
    return nearest <= COPY_RATIO * tenth_nearest


def get_copy_rate(samples: Tensor, dataset: Tensor) -> float:
    return is_copy(*find_neighbors(samples, dataset)).sum().item() / len(samples)


def find_reference_neighbors(dataset: Tensor) -> tuple[Tensor, Tensor]:
    """Apply `find_neighbors` to training images, each against the others."""
    return find_neighbors(dataset[:: len(dataset) // REFERENCE_IMAGE_COUNT + 1], dataset, skip=1)


def get_sample_count(requested: int | None, training_image_count: int) -> int:
    """Return how many samples to test after a run that has seen `training_image_count` images."""
    low, high = SAMPLE_COUNT_RANGE
    affordable = training_image_count // TRAINING_IMAGES_PER_SAMPLE
    return min(high, max(low, affordable)) if requested is None else requested
