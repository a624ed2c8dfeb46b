"""Decode an image file as a viewer shows it, and resize it to a square."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin, UnidentifiedImageError

from nanoddpm.utils.errors import InputError

OPAQUE_MEAN_ALPHA = 0.99 * 255  # a few stray pixels do not make a photo transparent
PIXEL_ART_MAX_COLORS = 64  # with no more, an image is enlarged without blur; a gray photo has more
PIXEL_ART_MAX_PIXELS = 2048**2  # above this, the search for enlarged pixels costs too much memory
OVERSAMPLING = 2  # a JPEG is decoded at no less than this multiple of the size, to avoid aliasing
REDUCING_GAP = 3  # Pillow's shortcut for large reductions; from 3 up it matches plain Lanczos
GRAY_RANGE_TOLERANCE = 0.1  # filters overshoot black and white by up to this fraction
SIGNED_SAMPLE_FORMAT = (2,)  # TIFF's value for signed integers
WHITE_IS_ZERO = 0  # TIFF's value for inverted grays
HEADER_BYTES = 1024  # an SVG's tag can follow a comment
# Formats that Pillow cannot read, and that users expect to work.
UNSUPPORTED_SIGNATURES = {"HEIC": rb"....ftyp(hei|hev|mif1|msf1)", "SVG": rb"\W*<.*svg\b"}

Source = Path | str | Image.Image


class ImageError(InputError):
    """A file cannot be decoded. `reason` is the message without the path."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.reason = reason


class UnknownFormatError(ImageError):
    """The file's content is in no image format that we recognize."""


def open_image(source: Source, size: int) -> Image.Image:
    """Return the first frame, upright, in sRGB with alpha. A large JPEG is reduced toward size."""
    return decode_image(source, size).convert("RGBA")


def load_square(source: Source, size: int) -> Image.Image:
    """Return size x size RGB or RGBA: padded if the image has transparency, otherwise cropped."""
    image = decode_image(source, size)
    return resize_to_square(image, size, pad=is_transparent(image))


def is_transparent(image: Image.Image) -> bool:
    if image.mode != "RGBA":
        return False
    return bool(np.asarray(image.getchannel("A")).mean() < OPAQUE_MEAN_ALPHA)


def convert_to_pixels(image: Image.Image) -> np.ndarray:
    """Return (H, W, 4) uint8: the colors as seen on white, which hides none, and then alpha."""
    if not image.has_transparency_data:
        return np.asarray(image.convert("RGBA"))
    rgba = image.convert("RGBA")
    on_white = Image.new("RGB", image.size, "white")
    on_white.paste(rgba, mask=rgba)
    on_white.putalpha(rgba.getchannel("A"))
    return np.asarray(on_white)


def resize_to_square(image: Image.Image, size: int, pad: bool) -> Image.Image:
    """Fit the image to size x size, by transparent padding or by a center crop."""
    width, height = image.size
    side = max(width, height) if pad else min(width, height)
    if pad:  # premultiplied, so that the colors of transparent pixels become zero
        image = (image if image.mode == "RGBA" else image.convert("RGBA")).convert("RGBa")
    is_exact = side == size or is_pixel_art(image, side / size)
    method = Image.Resampling.NEAREST if is_exact else Image.Resampling.LANCZOS
    if not pad:
        box = ((width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2)
        return image.resize((size, size), method, box, REDUCING_GAP)
    shape = [max(1, round(length * size / side)) for length in image.size]
    resized = image.resize(shape, method, reducing_gap=REDUCING_GAP)
    return ImageOps.pad(resized, (size, size)).convert("RGBA")


def is_pixel_art(image: Image.Image, reduction: float) -> bool:
    """Return whether the image has few colors to enlarge, or blocks that survive `reduction`."""
    if reduction < 1 and image.getcolors(PIXEL_ART_MAX_COLORS):
        return True
    if image.width * image.height > PIXEL_ART_MAX_PIXELS:
        return False
    block_size = max(2, int(reduction))
    middle_row = image.crop((0, image.height // 2, image.width, image.height // 2 + 1))
    return (
        get_min_block_width(middle_row) >= block_size  # rules out a photo at little cost
        and get_min_block_width(image) >= block_size
        and get_min_block_width(image.transpose(Image.Transpose.TRANSPOSE)) >= block_size
    )


def get_min_block_width(image: Image.Image) -> int:
    """Return the length of the shortest run of identical columns."""
    pixels = np.atleast_3d(np.asarray(image))
    edges = np.flatnonzero((pixels[:, 1:] != pixels[:, :-1]).any(0).any(1)) + 1
    return int(np.diff(edges, prepend=0, append=image.width).min())


def decode_image(source: Source, size: int) -> Image.Image:
    """Return `open_image`'s result, but as RGB if it has no alpha, which saves a copy."""
    if isinstance(source, Image.Image):
        return convert_to_srgb(source.copy(), get_tiff_tags(source))
    with open_header(Path(source)) as (image, _):
        request_reduced_size(image, size)
        return convert_to_srgb(image, get_tiff_tags(image))


@contextmanager
def open_header(path: Path) -> Iterator[tuple[Image.Image, io.BufferedReader]]:
    """Yield the image, not yet decoded, and its file. Any failure becomes an ImageError."""
    if not path.is_file():
        raise ImageError(path, "not a file")
    Image.init()
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # editors leave megabytes of XMP
    formats = [name for name in Image.ID if name != "EPS"]  # Pillow would run an EPS in Ghostscript
    try:
        with path.open("rb") as file:  # given a name, Pillow 12 scrambles some rotated TIFFs
            try:
                image = Image.open(file, formats=formats)
            except UnidentifiedImageError:
                raise create_format_error(path, file) from None
            yield image, file
    except (ImageError, MemoryError):
        raise
    except Exception as error:  # each decoder raises its own types
        raise ImageError(path, getattr(error, "strerror", None) or str(error)) from None


def request_reduced_size(image: Image.Image, size: int) -> None:
    """Let a large JPEG decode at a fraction of its size, which is several times as fast."""
    image.draft(None, (OVERSAMPLING * size, OVERSAMPLING * size))


def create_format_error(path: Path, file: BinaryIO) -> ImageError:
    file.seek(0)
    header = file.read(HEADER_BYTES)
    for name, signature in UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, header, re.DOTALL):
            return ImageError(path, f"{name} is not supported; convert it to PNG")
    return UnknownFormatError(path, "damaged, or not an image that Pillow can read")


def get_tiff_tags(image: Image.Image) -> dict:
    return dict(getattr(image, "tag_v2", {})) if image.mode[0] in "IF" else {}


def convert_to_srgb(image: Image.Image, tiff_tags: dict) -> Image.Image:
    """Apply the orientation and the color profile, and return RGB or RGBA. Modifies `image`."""
    image.load()
    with suppress(Exception):  # damaged EXIF fails in many ways, and leaves the pixels unchanged
        ImageOps.exif_transpose(image, in_place=True)
    profile = image.info.get("icc_profile")
    if image.mode[0] in "IF":
        image = convert_deep_gray(image, tiff_tags)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    converted = image if image.mode == mode else image.convert(mode)
    if profile:
        with suppress(ImageCms.PyCMSError):  # viewers ignore a profile that they cannot use
            color_mode = {"CMYK": "CMYK", "L": "L", "LA": "L"}.get(image.mode)
            colors = image.convert(color_mode) if color_mode else converted
            srgb = ImageCms.createProfile("sRGB")
            result = ImageCms.profileToProfile(colors, io.BytesIO(profile), srgb, outputMode="RGB")
            assert result is not None
            if mode == "RGBA":
                result.putalpha(converted.getchannel("A"))
            converted = result
    converted.info.pop("icc_profile", None)  # it is applied, and must not be applied again
    return converted


def convert_deep_gray(image: Image.Image, tiff_tags: dict) -> Image.Image:
    """Scale more than 8 bits, which `convert` would clip, to 8 bits with alpha."""
    values = np.asarray(image)
    bit_count = tiff_tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    is_signed = tiff_tags.get(ExifTags.Base.SampleFormat) == SIGNED_SAMPLE_FORMAT
    white = 1 if image.mode == "F" else 2 ** (bit_count - is_signed) - 1
    gray = values.astype(np.float32) / white
    if not (gray.min() > -GRAY_RANGE_TOLERANCE and gray.max() < 1 + GRAY_RANGE_TOLERANCE):
        value_range = f"{values.min():g} to {values.max():g}"
        raise InputError(f"values range from {value_range}, outside 0 to {white}; save with 8 bits")
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO:
        gray = 1 - gray
    result = Image.fromarray((255 * gray.clip(0, 1)).round().astype(np.uint8))
    if "transparency" in image.info:
        result.putalpha(Image.fromarray(values != image.info["transparency"]))
    return result
