"""Read --init and --mask.

The mask rule: white paint, on black or on a transparent layer, is regenerated, and so is what was
erased from a black layer or from a copy of the image. Any other mask is rejected.
"""

import math

import numpy as np
from PIL import Image, ImageOps

from nanoddpm.utils import images
from nanoddpm.utils.errors import InputError
from nanoddpm.utils.images import Source

THRESHOLD = 128  # half of the range: from here up a gray is white, and an alpha is opaque
MIN_PAINT_LEVEL = 230  # of every channel of white paint; even a pale photo has darker pixels
MAX_GRAY_CHROMA = 48  # between a gray's channels; leaves room for the artifacts of JPEG
MAX_COPY_DIFFERENCE = 24  # mean per channel between an image and a resized or recompressed copy
ASPECT_RATIO_TOLERANCE = 0.05  # a resized image's sides are rounded
FULL_RESOLUTION = 2**16  # above any JPEG's side; a reduced decoding would lose thin lines
RGB_CHANNELS = 3  # a model with these has no alpha
ADVICE = "paint the area to regenerate white, and the rest black"


def load_edit_input(
    init: Source, mask: Source | None, size: int, channels: int
) -> tuple[Image.Image, np.ndarray]:
    """Return `init` as size x size RGBA, and a bool array that is true where it may change."""
    original = images.open_image(init, size)
    pad = images.is_transparent(original)
    if mask is None:
        return fit_image(original, size, pad), np.ones((size, size), bool)

    marked = binarize_mask(images.open_image(mask, FULL_RESOLUTION), original)
    if channels == RGB_CHANNELS:  # a photo with an erased hole is still a photo, and is cropped
        filled = original.resize(marked.size)
        filled.paste("white", mask=marked)
        pad = images.is_transparent(filled)
    editable = fit_mask(marked, size, pad)
    if not editable.any():
        raise InputError("--mask marks nothing inside the central square that --init is cropped to")
    print(f"--mask regenerates {editable.mean():.1%} of the image")
    return fit_image(original, size, pad), editable


def binarize_mask(mask: Image.Image, original: Image.Image) -> Image.Image:
    """Apply the mask rule to two RGBA images. The result has the size of `mask`, and mode 1."""
    check_aspect_ratio(mask, original)
    pixels = np.asarray(mask)
    is_opaque = pixels[..., 3] >= THRESHOLD
    opaque_colors = pixels[is_opaque][:, :3]
    is_white = is_opaque & (np.asarray(mask.convert("L")) >= THRESHOLD)
    is_black = is_opaque & ~is_white

    if not is_opaque.all() and (opaque_colors < MIN_PAINT_LEVEL).any():
        original_pixels = np.asarray(original.resize(mask.size))
        difference = np.abs(pixels[is_opaque].astype(np.int16) - original_pixels[is_opaque])
        if difference.mean() <= MAX_COPY_DIFFERENCE:
            # The background of --init was not erased, unless --init is the erased file itself.
            is_erased = ~is_opaque & (original_pixels[..., 3] >= THRESHOLD)
            return Image.fromarray(is_erased if is_erased.any() else ~is_opaque)

    if (np.ptp(opaque_colors, axis=1) > MAX_GRAY_CHROMA).any():
        raise InputError(f"--mask has colors, and is not --init with a part erased; {ADVICE}")
    marked = is_white if is_white.any() else ~is_opaque
    if not marked.any():
        raise InputError(f"--mask has no white and no erased pixels; {ADVICE}")
    # A layer that is marked all around its border may as well mean what lies inside.
    is_border_marked = marked[[0, -1]].all() and marked[:, [0, -1]].all()
    if not is_opaque.all() and (is_border_marked or (is_white.any() and is_black.any())):
        raise InputError(
            f"--mask is ambiguous: it may mark its transparent or its opaque pixels; {ADVICE}"
        )
    return Image.fromarray(marked)


def check_aspect_ratio(mask: Image.Image, original: Image.Image) -> None:
    mask_ratio = mask.width / mask.height
    original_ratio = original.width / original.height
    if not math.isclose(mask_ratio, original_ratio, rel_tol=ASPECT_RATIO_TOLERANCE):
        raise InputError(
            f"--mask aspect ratio {mask_ratio:.2f} ({mask.width}x{mask.height}) differs from "
            f"--init aspect ratio {original_ratio:.2f} ({original.width}x{original.height})"
        )


def fit_image(image: Image.Image, size: int, pad: bool) -> Image.Image:
    """Resize only if needed, since premultiplying alpha would round the pixels at every edit."""
    return image if image.size == (size, size) else images.resize_to_square(image, size, pad)


def fit_mask(marked: Image.Image, size: int, pad: bool) -> np.ndarray:
    """Pad or crop as the image is. A pixel is marked if any part of it is, so thin lines stay."""
    resize = ImageOps.pad if pad else ImageOps.fit
    return np.asarray(resize(marked.convert("F"), (size, size), Image.Resampling.BOX)) > 0


def restore_kept_pixels(
    sample: Image.Image, original: Image.Image, editable: np.ndarray
) -> Image.Image:
    """Take kept pixels from the original, free of the rounding to a tensor and to a palette."""
    return Image.composite(sample.convert("RGBA"), original, Image.fromarray(editable))
