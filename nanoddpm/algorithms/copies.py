"""The copy test: is a sample one of the training images? (After Yoon et al., 2023.)

A copy is three times closer to its nearest training image, mirrored or not, than to the nearest one
that is not a duplicate of that. Distances are RMS differences between pixels in [0, 1].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

COPY_RATIO = 1 / 3
# Two training images are duplicates if their luma, averaged over blocks of pixels, is this close.
# That hides the artifacts of JPEG and of resizing, but not a different mouth.
DUPLICATE_DISTANCE = 0.02
AVERAGED_PIXELS = 4  # on each side of a block
LUMA_WEIGHTS = (0.299, 0.587, 0.114)  # ITU-R BT.601, as in JPEG
BLOCK_SIZE = 256  # images converted to floats at once, which bounds the memory


def get_distances(a: Tensor, b: Tensor, mirror: bool = True) -> Tensor:
    """Return the (len(a), len(b)) distances between images whose values are from 0 to 255."""

    def get_vectors(pixels: Tensor) -> Tensor:  # centered, which keeps the sums small and exact
        return (pixels.movedim(1, 3).flatten(1) - 127.5).float()

    # |a - b|^2, expanded. torch.cdist does the same, but copies its inputs and is slower.
    queries = torch.stack([get_vectors(a), get_vectors(a.flip(-1))] if mirror else [get_vectors(a)])
    query_norms = queries.square().sum(dim=2, keepdim=True)
    squared = queries.new_empty(len(a), len(b))
    for block, columns in zip(b.split(BLOCK_SIZE), squared.split(BLOCK_SIZE, dim=1), strict=True):
        keys = get_vectors(block)
        key_norms = torch.linalg.vector_norm(keys, dim=1) ** 2
        columns.copy_((query_norms + key_norms - 2 * (queries @ keys.T)).amin(dim=0))
    return (squared.clamp(min=0) / queries.shape[2]).sqrt() / 255


def get_luma_thumbnails(pixels: Tensor) -> Tensor:
    """Return the block averages of luma, and of any alpha."""
    averages = F.adaptive_avg_pool2d(pixels.float(), max(1, pixels.shape[-1] // AVERAGED_PIXELS))
    luma = torch.einsum("nchw,c->nhw", averages[:, :3], torch.tensor(LUMA_WEIGHTS))
    return torch.cat([luma[:, None], averages[:, 3:]], dim=1)


def find_two_nearest(samples: Tensor, dataset: Tensor) -> tuple[Tensor, Tensor]:
    """Return each sample's distance to the nearest image, and to the nearest non-duplicate of it.

    Both arguments are uint8 (N, 3 or 4, H, W): the colors as seen on white, then any alpha.
    """
    nearest = torch.empty(len(samples))
    second_nearest = torch.empty(len(samples))
    # An opaque sample is compared without alpha: it may be a transparent image saved on white.
    has_alpha = (samples[:, 3 : dataset.shape[1]] < 255).flatten(1).any(dim=1)
    for channels, group in [(4, has_alpha), (3, ~has_alpha)]:
        if not group.any():
            continue
        images = dataset[:, :channels]
        thumbnails = torch.cat([get_luma_thumbnails(block) for block in images.split(BLOCK_SIZE)])
        for indices in group.nonzero().flatten().split(BLOCK_SIZE):
            queries = samples[indices, :channels]
            distances = get_distances(queries, images)
            nearest[indices], source = distances.min(dim=1)
            is_duplicate = get_distances(thumbnails[source], thumbnails) < DUPLICATE_DISTANCE
            second = distances.masked_fill(is_duplicate, torch.inf).amin(dim=1)
            # If the dataset has no other image, a white one stands in for the second.
            to_white = get_distances(queries, torch.full_like(images[:1], 255))[:, 0]
            second_nearest[indices] = torch.where(second.isfinite(), second, to_white)
    return nearest, second_nearest


def is_copy(nearest: Tensor, second_nearest: Tensor) -> Tensor:
    return nearest <= COPY_RATIO * second_nearest
