"""What all of a dataset's pixels have in common, and so its samples must: as in pixel art."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

MAX_PALETTE_COLORS = 256  # an indexed image's limit; a dataset with more is not pixel art
PALETTE_ALPHA_WEIGHT = 2  # above sqrt(3), so that alpha outweighs any difference in color
SCAN_BATCH_SIZE = 64  # images per step of a pass over the dataset, which bounds its memory


class Constraints(NamedTuple):
    palette: Tensor | None = None  # (colors, C) uint8
    binary_alpha: bool = False  # every pixel is transparent or opaque
    grayscale: bool = False

    def apply(self, x: Tensor) -> Tensor:
        """Return the nearest pixels that comply. x is (B, H, W, C) in [0, 1], as seen on white."""
        if self.grayscale:
            gray = x[..., :3].mean(dim=-1, keepdim=True)
            x = torch.cat([gray, gray, gray, x[..., 3:]], dim=-1)
        if self.binary_alpha:
            color, alpha = remove_white_background(x).split(3, dim=-1)
            x = torch.cat([torch.where(alpha > 0.5, color, 1), alpha.round()], dim=-1)
        if self.palette is not None:
            colors = self.palette.cpu() / 255
            # In float32, cdist's rounding error would come close to the distance between colors.
            weight = torch.tensor([1, 1, 1, PALETTE_ALPHA_WEIGHT]).double()[: x.shape[-1]]
            nearest = [torch.cdist(image * weight, colors * weight).argmin(-1) for image in x]
            x = colors[torch.stack(nearest)]
        return x


def find_constraints(pixels: Tensor) -> Constraints:
    """Return the constraints that all of the (N, C, H, W) uint8 images meet."""
    batches = pixels.split(SCAN_BATCH_SIZE)
    is_binary = all(((batch[:, 3:] == 0) | (batch[:, 3:] == 255)).all() for batch in batches)
    is_gray = all((batch[:, 1:3] == batch[:, :1]).all() for batch in batches)
    colors = set()
    for batch in batches:
        strip = Image.fromarray(batch.permute(0, 2, 3, 1).flatten(0, 1).cpu().numpy())
        counted_colors = strip.getcolors(MAX_PALETTE_COLORS)
        colors |= {color for _, color in counted_colors or []}
        if counted_colors is None or len(colors) > MAX_PALETTE_COLORS:
            palette = None
            break
    else:
        palette = torch.from_numpy(np.unique(np.array(list(colors), np.uint8), axis=0))
    return Constraints(palette, is_binary and pixels.shape[1] == 4, is_gray)


def remove_white_background(x: Tensor) -> Tensor:
    """Solve on_white = alpha color + (1 - alpha) for the color. x is (..., 3 or 4), in [0, 1]."""
    if x.shape[-1] == 3:
        return x
    on_white, alpha = x.split(3, dim=-1)
    color = torch.where(alpha > 0, 1 - (1 - on_white) / alpha, 0).clamp(0, 1)
    return torch.cat([color, alpha], dim=-1)
