"""Decode images as a viewer shows them, and load a directory of them into one array."""

import hashlib
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from nanoddpm.system.cli import InputError, format_items
from nanoddpm.system.files import has_output_signature

DEFAULT_SIZE = 64  # enough for a face, and trains in minutes on a CPU
MIN_DEFAULT_SIZE = 16  # smaller images are enlarged, since the U-Net halves them several times
MIN_SHORTER_SIDE = 8  # so that the U-Net can halve a thin banner too
ASPECT_RATIO_TOLERANCE = 0.05  # equal ratios differ by this much after trimming or rounding
MAX_OUTLIER_FRACTION = 0.1  # of images, or one image, may differ from a shared aspect ratio
OPAQUE_MEAN_ALPHA = 0.99 * 255  # a few stray pixels do not make a photo transparent
SINGLE_COLOR_MAX_RANGE = 24  # of 255; 12-bit values in a 16-bit file span 16, plus ringing
PIXEL_ART_MAX_COLORS = 64  # with no more, an image is enlarged without blur; a gray photo has more
OVERSAMPLING = 2  # a JPEG is decoded at no less than this multiple of the size, to avoid aliasing
REDUCING_GAP = 3  # Pillow's shortcut for large reductions; from 3 up it matches plain Lanczos
TIFF_WHITE_IS_ZERO = 0  # the PhotometricInterpretation of inverted grays
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF values that swap width and height
PROFILE_MODES = {"CMYK": "CMYK", "L": "L", "LA": "L"}  # any other mode has an RGB color profile
STILL_FORMATS = ("MPO", "PSD")  # their other frames are previews or layers
MAX_DATASET_BYTES = 8 * 2**30  # at 4 bytes a pixel; half of a 16 GB laptop's memory
THREAD_COUNT = 8  # each holds one decoded image, so memory does not grow with the CPU count
MIN_THREADED_BYTES = 2**13  # per file; smaller ones are slower in threads, which share the GIL
CAPTION_SUFFIXES = (".txt", ".caption")  # to Pillow, the caption "BMW" is a damaged BMP
# A file that Pillow cannot identify is reported as an image only if it has one of these suffixes.
IMAGE_SUFFIX = r"(?i)\.(png|jpe?g|webp|gif|bmp|tiff?|avif|hei[cf]|svg|eps|jxl|dng|cr[23]|nef|arw)"
UNKNOWN_FORMAT = "damaged, or an unsupported format such as HEIC or SVG"  # Pillow gives no cause
# Not training data: thumbnails, deleted files and snapshots of a system, and OneTrainer's masks.
IGNORED_NAME = re.compile(
    r"(?i)\..*|__MACOSX|@eaDir|@__thumb|[@#]recycle|#snapshot|@Recently-Snapshot|\$RECYCLE\.BIN"
    r"|System Volume Information|Thumbs\.db|desktop\.ini|.*-(mask|cond)label\.\w+"
)

Source = Path | str | Image.Image
Size = tuple[int, ...] | int  # one side, or (height, width)
Notices = defaultdict[tuple[str, str], list[Path]]  # (action, reason), and the files concerned


@dataclass(frozen=True)
class ImageDirectory:
    pixels: np.ndarray  # (N, H, W, 3 or 4) uint8, in the order of the digests
    paths: list[Path]
    digests: list[str]  # SHA-256 of each file's bytes
    other_paths: list[Path]  # files that are not images, such as captions
    report: list[str]


@dataclass(frozen=True)
class Header:
    digest: str
    ratio: float  # height / width, when upright
    longer_side: int
    has_frames: bool  # more than one
    is_sample: bool  # if nanoddpm wrote the file: it is one sample, and not a grid or a preview


def open_image(source: Source, size: int) -> Image.Image:
    """Return the first frame, upright, in sRGB with alpha. A large JPEG is reduced toward size."""
    return decode_image(source, size).convert("RGBA")


def load_image(source: Source, size: Size) -> Image.Image:
    """Return RGBA of exactly `size`: padded if the image has transparency, otherwise cropped."""
    sides = (size,) if isinstance(size, int) else size
    image = decode_image(source, max(sides))
    return resize_image(image, sides[0], sides[-1], is_transparent(image))


def is_transparent(image: Image.Image) -> bool:
    return image.mode == "RGBA" and np.asarray(image.getchannel("A")).mean() < OPAQUE_MEAN_ALPHA


def flatten_alpha(image: Image.Image, color: str) -> Image.Image:
    """Return the RGB image as seen on a background of `color`."""
    flattened = Image.new("RGB", image.size, color)
    flattened.paste(image, mask=image if image.mode == "RGBA" else None)
    return flattened


def convert_to_pixels(image: Image.Image) -> np.ndarray:
    """Return (H, W, 4) uint8: the colors as seen on white, which hides none, and then alpha."""
    rgba = image.convert("RGBA")
    on_white = flatten_alpha(rgba, "white")
    on_white.putalpha(rgba.getchannel("A"))
    return np.asarray(on_white)


def resize_image(image: Image.Image, height: int, width: int, pad: bool) -> Image.Image:
    """Return height x width RGBA, by transparent padding or by a center crop."""
    reduction = (max if pad else min)(image.width / width, image.height / height)
    if pad:  # premultiplied, so that the colors of transparent pixels become zero
        image = image.convert("RGBA").convert("RGBa")
    is_exact = reduction == 1 or is_pixel_art(image, reduction)
    method = Image.Resampling.NEAREST if is_exact else Image.Resampling.LANCZOS
    if pad:
        image = image.resize([max(1, round(side / reduction)) for side in image.size], method)
        return ImageOps.pad(image, (width, height)).convert("RGBA")
    left = max(0, image.width - reduction * width) / 2
    top = max(0, image.height - reduction * height) / 2
    box = (left, top, image.width - left, image.height - top)
    return image.resize((width, height), method, box, REDUCING_GAP).convert("RGBA")


def is_pixel_art(image: Image.Image, reduction: float) -> bool:
    """Return whether the image has few colors to enlarge, or blocks that survive `reduction`."""
    if reduction < 1 and image.getcolors(PIXEL_ART_MAX_COLORS):
        return True
    middle_row = image.crop((0, image.height // 2, image.width, image.height // 2 + 1))
    for region, axis in (middle_row, 1), (image, 1), (image, 0):  # one row rules out a photo
        lines = np.asarray(region).swapaxes(0, axis)
        edges = np.flatnonzero((lines[1:] != lines[:-1]).any(1).any(1)) + 1
        if np.diff(edges, prepend=0, append=len(lines)).min() < max(2, int(reduction)):
            return False
    return True


@contextmanager
def open_file(path: Path | str) -> Iterator[Image.Image]:
    """Yield the image, not yet decoded. Any failure becomes an InputError that names the path."""
    try:
        with Image.open(path) as image:
            if image.format == "EPS":  # a program, which Pillow would run in Ghostscript
                raise UnidentifiedImageError
            yield image
    except Exception as error:  # each decoder raises its own types
        cause = UNKNOWN_FORMAT if isinstance(error, UnidentifiedImageError) else error
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or cause}") from None


def decode_image(source: Source, size: int) -> Image.Image:
    """Return `open_image`'s result, but as RGB if it has no alpha, which resizes faster."""
    opened = nullcontext(source.copy()) if isinstance(source, Image.Image) else open_file(source)
    with opened as image:
        image.draft(None, (OVERSAMPLING * size, OVERSAMPLING * size))
        image.load()
        with suppress(Exception):  # damaged EXIF fails in many ways, and leaves the pixels intact
            ImageOps.exif_transpose(image, in_place=True)
        profile = image.info.pop("icc_profile", None)  # removed, so that it is applied only once
        image = convert_deep_gray(image) if image.mode[0] in "IF" else image
        result = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if profile:
            with suppress(ImageCms.PyCMSError):  # viewers ignore a profile that they cannot use
                colors = image.convert(PROFILE_MODES.get(image.mode, "RGB"))
                srgb = ImageCms.createProfile("sRGB")
                transform = ImageCms.buildTransform(io.BytesIO(profile), srgb, colors.mode, "RGB")
                bands = transform.apply(colors).split() + result.split()[3:]  # keeps any alpha
                return Image.merge(result.mode, bands)
        return result


def convert_deep_gray(image: Image.Image) -> Image.Image:
    """Scale 16-bit gray, which `convert` would clip, to 8 bits."""
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    is_inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == TIFF_WHITE_IS_ZERO
    is_16_bit = image.mode.startswith("I;16") or image.format == "PPM"
    if not is_16_bit or is_inverted or tags.get(ExifTags.Base.BitsPerSample, (16,)) != (16,):
        raise InputError("gray values with no standard range; save it as an 8-bit or 16-bit PNG")
    result = Image.fromarray((values / 257).round().astype(np.uint8))  # 257 * 255 is 2^16 - 1
    if "transparency" in image.info:
        result.putalpha(Image.fromarray(values != image.info["transparency"]))
    return result


def load_directory(directory: Path, size: Size | None, channels: int | None) -> ImageDirectory:
    """Load every image under `directory`. An argument left at None is inferred from the files."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    notices: Notices = defaultdict(list)
    headers, other_paths = scan_directory(directory, notices)
    height, width = shape = choose_shape(list(headers.values()), size)
    if len(headers) > (limit := MAX_DATASET_BYTES // (4 * height * width)):
        raise InputError(f"{len(headers)} images exceed the limit of {limit} at {width}x{height}")
    pixels = np.empty((len(headers), height, width, 4), np.uint8)
    paths: list[Path] = []
    for path, image in map_files(lambda path: load_image(path, shape), list(headers), notices):
        pixels[len(paths)] = convert_to_pixels(image)
        paths.append(path)
        if headers[path].has_frames:
            notices["read", "only the first page or frame"].append(path)
        if abs(headers[path].ratio * width - height) >= max(1, headers[path].ratio):  # by a pixel
            notices["cropped or padded", f"to {width}x{height}"].append(path)
    if not paths:
        notices["skipped", "not an image"] = other_paths
        causes = "; ".join(format_notices(directory, notices)) or "it has no files"
        raise InputError(f"no readable images in {directory}: {causes}")

    pixels = pixels[: len(paths)]
    transparent_fraction = (pixels[..., 3].mean((1, 2)) < OPAQUE_MEAN_ALPHA).mean()
    channels = channels or (4 if transparent_fraction > 0.5 else 3)
    ranges = (pixels.max(1).max(1) - pixels.min(1).min(1))[:, :channels]  # (N, channels)
    for index in np.flatnonzero(ranges.max(1) <= SINGLE_COLOR_MAX_RANGE):
        notices["read", "almost a single color"].append(paths[index])
    digests = [headers[path].digest for path in paths]
    report = format_notices(directory, notices)
    return ImageDirectory(pixels[..., :channels], paths, digests, other_paths, report)


def choose_shape(headers: list[Header], size: Size | None) -> tuple[int, int]:
    """Return (height, width). Unless `size` sets both, a shared aspect ratio is kept."""
    if isinstance(size, tuple) and len(size) == 2:
        return size
    longest_side = max([MIN_DEFAULT_SIZE, *(header.longer_side for header in headers)])
    side = int(np.max(size or min(longest_side, DEFAULT_SIZE)))
    ratios = np.array([header.ratio for header in headers] or [1])
    ratio = float(np.median(ratios))
    outlier_count = (abs(ratios / ratio - 1) > ASPECT_RATIO_TOLERANCE).sum()
    if outlier_count > max(1, MAX_OUTLIER_FRACTION * len(ratios)):
        return side, side
    shorter_side = max(MIN_SHORTER_SIDE, round(side * min(ratio, 1 / ratio)))
    return (side, shorter_side) if ratio > 1 else (shorter_side, side)


def scan_directory(directory: Path, notices: Notices) -> tuple[dict[Path, Header], list[Path]]:
    """Return the headers of the images to load, in digest order, and the paths of non-images."""
    paths = set(walk_directory(directory, notices))
    candidates = [path for path in paths if path.suffix.lower() not in CAPTION_SUFFIXES]
    headers = dict(map_files(read_header, candidates, notices))
    paths.difference_update(*notices.values())
    outputs = set(filter(has_output_signature, paths))
    # Our own samples are data only if there is no other image.
    selected = headers.keys() - outputs or {path for path in headers if headers[path].is_sample}
    notices["skipped", "written by nanoddpm"] = list(headers.keys() - selected)
    ordered = sorted(selected, key=lambda path: (headers[path].digest, str(path)))
    return {path: headers[path] for path in ordered}, sorted(paths.difference(headers, outputs))


def walk_directory(directory: Path, notices: Notices) -> Iterator[Path]:
    """Yield each file. Links are followed last, so that a directory keeps its own name."""
    roots = [directory]  # grows during the loop, since `walk` lists a link among the files
    visited = set()
    errors: list[OSError] = []
    for root in roots:
        for parent, subdirectories, names in root.walk(on_error=errors.append):
            if parent.resolve() in visited:
                notices["skipped", "link to a directory that is already read"].append(parent)
                subdirectories.clear()
                continue
            visited.add(parent.resolve())
            ignored = set(filter(IGNORED_NAME.fullmatch, subdirectories + names))
            notices["skipped", "hidden, system or mask file"] += map(parent.joinpath, ignored)
            subdirectories[:] = sorted(set(subdirectories) - ignored)
            for path in map(parent.joinpath, sorted(set(names) - ignored)):
                if path.is_file():
                    yield path
                else:
                    roots.append(path)  # if it is a broken link or a device, `walk` reports it
    for error in errors:
        notices["skipped", str(error.strerror)].append(Path(error.filename))


def read_header(path: Path) -> Header:
    with open_file(path) as image, path.open("rb") as file:
        ratio, has_frames = image.height / image.width, False
        with suppress(Exception):  # damaged EXIF or later frames do not affect the first frame
            orientation = "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation)
            ratio = 1 / ratio if orientation in TRANSPOSING_ORIENTATIONS else ratio
            has_frames = getattr(image, "is_animated", False) and image.format not in STILL_FORMATS
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        is_sample = path.stem.isdecimal() or "index" in image.info
        return Header(digest, ratio, max(image.size), has_frames, is_sample)


def map_files(function: Callable, paths: list[Path], notices: Notices) -> Iterator[tuple]:
    """Yield (path, function(path)) in order. A file that raises InputError is skipped."""

    def process_file(path: Path) -> tuple | None:
        try:
            return path, function(path)
        except InputError as error:  # without the numbers in parentheses, equal causes share a line
            cause = re.sub(r" \(.*?\)", "", str(error).removeprefix(f"{path}: "))
            if cause != UNKNOWN_FORMAT or re.fullmatch(IMAGE_SUFFIX, path.suffix):
                notices["skipped", cause].append(path)
            return None

    is_threaded = sum(path.stat().st_size for path in paths) > MIN_THREADED_BYTES * len(paths)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        yield from filter(None, (pool.map if is_threaded else map)(process_file, paths))


def format_notices(directory: Path, notices: Notices) -> list[str]:
    lines = []
    for (action, reason), paths in sorted(notices.items()):
        if names := sorted(path.relative_to(directory) for path in paths):
            lines.append(f"{action} {len(names)} ({reason}): {format_items(names)}")
    return lines
