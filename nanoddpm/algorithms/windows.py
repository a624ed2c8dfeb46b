"""Windows: the network sees only a band of rows at a time, and its predictions are blended.

A network that sees all of a small dataset's images memorizes them. One that sees only a part cannot
tell which image the rest is from, so it recombines the parts (Kamb & Ganguli, arXiv 2412.20292).
"""

import inspect
import math

import torch
from torch import Tensor, nn

from nanoddpm import ddpm

MIN_HEIGHT = 4  # the U-Net halves a window twice
MIN_WINDOW_FRACTION = 3 / 8  # of the rows; taller windows copy more, and shorter ones agree less
FULL_WINDOW_IMAGE_COUNT = 640  # a default run sees each of these 100 times, too few to memorize
BLEND_POWER = 4  # of the Hann window; the higher, the more a row relies on one window alone


def get_default_height(size: int, image_count: int, network_class: type[nn.Module]) -> int:
    """Return an even number of rows, or all `size`. The more images, the taller the window."""
    if "row_offset" not in inspect.signature(network_class.forward).parameters:
        return size  # this network cannot tell where a window lies
    fraction = max(MIN_WINDOW_FRACTION, image_count / FULL_WINDOW_IMAGE_COUNT)
    return size if fraction >= 1 else min(size, 2 * round(fraction * size / 2))


def get_window_offsets(size: int, window_height: int) -> list[int]:
    """Return the first row of each window. Adjacent windows overlap by half or more."""
    stride = 2 ** int(math.log2(window_height / 2))  # a power of two aligns with the U-Net's levels
    return [*range(0, size - window_height, stride), size - window_height]


def apply_windows(
    network: ddpm.Network, window_height: int, inner_weight: float = 1
) -> ddpm.Network:
    """Turn a network for windows into one for full images.

    The inner windows tie the top of an image to its bottom. An `inner_weight` below 1 loosens that
    tie, which gives fewer copies and more seams.
    """

    def predict(x: Tensor, t: Tensor, **conditioning: Tensor) -> Tensor:
        size = x.shape[2]
        offsets = get_window_offsets(size, window_height)
        windows = torch.cat([x[:, :, offset : offset + window_height] for offset in offsets])
        conditioning = {name: torch.cat([c] * len(offsets)) for name, c in conditioning.items()}
        row_offset = torch.tensor(offsets).repeat_interleave(len(x)).to(x.device)
        outputs = network(windows, t.repeat(len(offsets)), row_offset=row_offset, **conditioning)

        # A row is best predicted by the window that has it in the middle.
        profile = torch.hann_window(window_height + 1, device=x.device)[1:, None] ** BLEND_POWER
        blend = x.new_zeros(len(x), outputs.shape[1], *x.shape[2:])
        total_weight = x.new_zeros(size, 1)
        for offset, output in zip(offsets, outputs.split(len(x)), strict=True):
            weight = profile if offset in (offsets[0], offsets[-1]) else inner_weight * profile
            blend[:, :, offset : offset + window_height] += weight * output
            total_weight[offset : offset + window_height] += weight
        return blend / total_weight

    return predict
