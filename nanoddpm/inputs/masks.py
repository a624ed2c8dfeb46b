"""Read --init and --mask.

The mask rule: white paint, on black or on a transparent layer, is regenerated, and so is what was
erased from a black layer or from a copy of the image. Any other mask is rejected.
"""

import math

import numpy as np
from PIL import Image, ImageOps

from nanoddpm.inputs.images import Source, flatten_alpha, is_transparent, open_image, resize_image
from nanoddpm.system.cli import InputError

THRESHOLD = 128  # half of the range: from here up a gray is white, and an alpha is opaque
MIN_PAINT_LEVEL = 230  # of every channel of white paint; even a pale photo has darker pixels
MAX_GRAY_CHROMA = 48  # between a gray's channels; leaves room for the artifacts of JPEG
MAX_COPY_DIFFERENCE = 24  # mean per channel between an image and a resized or recompressed copy
ASPECT_RATIO_TOLERANCE = 0.05  # a resized image's sides are rounded
FULL_RESOLUTION = 2**16  # above any JPEG's side; a reduced decoding would lose thin lines
ADVICE = "paint the area to regenerate white, and the rest black"  # that mask is always valid


def load_edit_input(
    init: Source, mask: Source | None, size: tuple[int, int], channels: int
) -> tuple[Image.Image, np.ndarray]:
    """Return `init` at size (H, W) as RGB or RGBA, and a bool array: true where it may change."""
    height, width = size
    original = open_image(init, max(size))
    pad = is_transparent(original)
    editable = np.ones(size, bool)
    if mask is not None:
        marked = binarize_mask(open_image(mask, FULL_RESOLUTION), original)
        if channels == 3:  # a photo with an erased hole is still a photo, and is cropped
            filled = original.resize(marked.size)
            filled.paste("white", mask=marked)
            pad = is_transparent(filled)
        # A pixel is marked if any part of it is, so thin lines stay.
        fit = ImageOps.pad if pad else ImageOps.fit
        editable = np.asarray(fit(marked.convert("F"), (width, height), Image.Resampling.BOX)) > 0
        if not editable.any():
            raise InputError("--mask marks nothing inside the area that --init is cropped to")
        print(f"--mask regenerates {editable.mean():.1%} of the image")
    if original.size != (width, height):  # premultiplying alpha would round pixels at every edit
        original = resize_image(original, height, width, pad)
    return original if channels == 4 else flatten_alpha(original, "white"), editable


def binarize_mask(mask: Image.Image, original: Image.Image) -> Image.Image:
    """Apply the mask rule to two RGBA images. The result has the size of `mask`, and mode 1."""
    mask_ratio = mask.width / mask.height
    original_ratio = original.width / original.height
    if not math.isclose(mask_ratio, original_ratio, rel_tol=ASPECT_RATIO_TOLERANCE):
        raise InputError(
            f"--mask aspect ratio {mask_ratio:.2f} ({mask.width}x{mask.height}) differs from "
            f"--init aspect ratio {original_ratio:.2f} ({original.width}x{original.height})"
        )
    pixels = np.asarray(mask)
    is_opaque = pixels[..., 3] >= THRESHOLD
    opaque_colors = pixels[is_opaque][:, :3]
    if not is_opaque.all() and (opaque_colors < MIN_PAINT_LEVEL).any():
        original_pixels = np.asarray(original.resize(mask.size))
        difference = np.abs(pixels[is_opaque].astype(np.int16) - original_pixels[is_opaque])
        if difference.mean() <= MAX_COPY_DIFFERENCE:
            # The background of --init was not erased, unless --init is the erased file itself.
            is_erased = ~is_opaque & (original_pixels[..., 3] >= THRESHOLD)
            return Image.fromarray(is_erased if is_erased.any() else ~is_opaque)

    if (np.ptp(opaque_colors, axis=1) > MAX_GRAY_CHROMA).any():
        raise InputError(f"--mask has colors, and is not --init with a part erased; {ADVICE}")
    is_white = is_opaque & (np.asarray(mask.convert("L")) >= THRESHOLD)
    marked = is_white if is_white.any() else ~is_opaque
    if not marked.any():
        raise InputError(f"--mask has no white and no erased pixels; {ADVICE}")
    # A layer that is marked all around its border may as well mean what lies inside.
    is_border_marked = marked[[0, -1]].all() and marked[:, [0, -1]].all()
    has_white_and_black = is_white.any() and (is_opaque & ~is_white).any()
    if not is_opaque.all() and (is_border_marked or has_white_and_black):
        raise InputError(f"--mask is ambiguous: its transparent pixels may be marked; {ADVICE}")
    return Image.fromarray(marked)
