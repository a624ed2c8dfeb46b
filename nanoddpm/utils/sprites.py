"""The constraints of pixel art, a small palette and binary alpha, which samples should keep."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

MAX_PALETTE_COLORS = 256  # an indexed image's limit; a dataset with more is not pixel art
PALETTE_ALPHA_WEIGHT = 2  # above sqrt(3), so that alpha outweighs any difference in color
SCAN_BATCH_SIZE = 64  # images per step of a pass over the dataset, which bounds its memory


def find_palette(pixels: Tensor) -> Tensor | None:
    """Return the colors of (N, C, H, W) uint8 as (colors, C), or None if there are too many."""
    colors = set()
    for batch in pixels.split(SCAN_BATCH_SIZE):
        strip = Image.fromarray(batch.permute(0, 2, 3, 1).flatten(0, 1).cpu().numpy())
        counted_colors = strip.getcolors(MAX_PALETTE_COLORS)
        colors |= {color for _, color in counted_colors or []}
        if counted_colors is None or len(colors) > MAX_PALETTE_COLORS:
            return None
    return torch.from_numpy(np.unique(np.array(list(colors), np.uint8), axis=0))


def has_binary_alpha(pixels: Tensor) -> bool:
    """Return whether there is an alpha channel, and it holds only 0 and 255."""
    batches = pixels[:, 3:].split(SCAN_BATCH_SIZE)
    return pixels.shape[1] == 4 and all(((alpha == 0) | (alpha == 255)).all() for alpha in batches)


def snap_to_palette(x: Tensor, palette: Tensor) -> Tensor:
    """Replace each pixel of x, (H, W, C) in [0, 1], with the nearest color of the uint8 palette."""
    colors = palette.cpu() / 255
    weight = torch.tensor([1, 1, 1, PALETTE_ALPHA_WEIGHT])[: x.shape[-1]]
    # In float32, cdist's rounding error would come close to the distance between adjacent colors.
    distance = torch.cdist(x.double() * weight, colors.double() * weight)  # (H, W, colors)
    return colors[distance.argmin(-1)]
