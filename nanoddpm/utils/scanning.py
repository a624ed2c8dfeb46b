"""Find a directory's image files, and identify each by its header and its content digest."""

import hashlib
import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from nanoddpm.utils.captions import is_caption_file
from nanoddpm.utils.errors import InputError
from nanoddpm.utils.files import has_output_signature
from nanoddpm.utils.images import ImageError, UnknownFormatError, open_header, request_reduced_size

# What operating systems and NAS devices add to a directory: thumbnails, deleted files, snapshots.
SYSTEM_NAME = re.compile(
    r"\..*|__MACOSX|@eaDir|@__thumb|[@#]recycle|#snapshot|@Recently-Snapshot|\$RECYCLE\.BIN"
    r"|System Volume Information|Thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
MASK_NAME = re.compile(r".*-(mask|cond)label\.\w+", re.IGNORECASE)  # OneTrainer's side files
UNSUPPORTED_SUFFIX = re.compile(r"\.(hei[cf]|svg|eps|jxl|dng|cr[23]|nef|arw)")  # still images
SINGLE_IMAGE_FORMATS = ("MPO", "PSD")  # their other frames are previews or layers
MIN_THREADED_BYTES = 2**18  # hashing a smaller file takes less time than parsing its header

Skipped = defaultdict[str, list[Path]]  # the reason, and the paths that it applies to


@dataclass(frozen=True, slots=True)
class ImageFile:
    path: Path
    digest: str  # SHA-256 of the file's bytes
    longer_side: int
    pixel_count: int  # that decoding holds in memory
    has_more_frames: bool
    is_output: bool  # nanoddpm wrote it
    is_sample: bool  # if so, it is one sample, and not a grid or a preview


def scan_directory(directory: Path, size: int) -> tuple[list[ImageFile], list[Path], Skipped]:
    """Return the images in digest order, the files that are not images, and what was skipped."""
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    files = []
    other_paths = []
    skipped: Skipped = defaultdict(list)

    def scan_file(path: Path) -> None:
        if is_caption_file(path):  # to Pillow, the caption "BMW" is a damaged BMP
            other_paths.append(path)
            return
        try:
            files.append(inspect_image(path, size))
        except ImageError as error:
            if has_output_signature(path):
                return  # a run's log or page
            if isinstance(error, UnknownFormatError) and not has_image_suffix(path):
                other_paths.append(path)
            else:
                skipped[error.reason].append(path)

    large_paths = []
    for path in walk_directory(directory, skipped):
        if path.stat().st_size < MIN_THREADED_BYTES:
            scan_file(path)
        else:
            large_paths.append(path)
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        list(pool.map(scan_file, large_paths))
    return sorted(files, key=lambda file: file.digest), sorted(other_paths), skipped


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def walk_directory(directory: Path, skipped: Skipped) -> Iterator[Path]:
    """Yield each file. Links are followed last, so that a directory keeps its own name."""
    pending = deque([directory])
    visited = set()
    while pending:
        parent = pending.popleft()
        if (target := parent.resolve()) in visited:
            skipped["link to a directory that is already read"].append(parent)
            continue
        visited.add(target)
        try:
            entries = sorted(os.scandir(parent), key=lambda entry: entry.name)
        except OSError as error:
            skipped[str(error.strerror)].append(parent)
            continue
        for entry in entries:
            path = parent / entry.name
            if SYSTEM_NAME.fullmatch(entry.name):
                skipped["hidden or system file"].append(path)
            elif MASK_NAME.fullmatch(entry.name):
                skipped["mask of another image"].append(path)
            elif entry.is_dir(follow_symlinks=False):
                pending.appendleft(path)
            elif os.path.isfile(path):
                yield path
            elif os.path.isdir(path):
                pending.append(path)
            else:
                skipped["broken link or special file"].append(path)


def inspect_image(path: Path, size: int) -> ImageFile:
    with open_header(path) as (image, file):
        if not image.info.get("progressive"):  # that decoder buffers the full size in any case
            request_reduced_size(image, size)
        has_more_frames = False
        with suppress(Exception):  # a damaged second frame does not affect the first
            has_more_frames = getattr(image, "is_animated", False)
        file.seek(0)
        return ImageFile(
            path=path,
            digest=hashlib.file_digest(file, "sha256").hexdigest(),
            longer_side=max(image.size),
            pixel_count=image.width * image.height,
            has_more_frames=has_more_frames and image.format not in SINGLE_IMAGE_FORMATS,
            is_output=has_output_signature(path),
            is_sample=path.stem.isdecimal() or "index" in image.info,
        )


def has_image_suffix(path: Path) -> bool:
    suffix = path.suffix.lower()
    is_supported = Image.registered_extensions().get(suffix) in Image.OPEN
    return is_supported or bool(UNSUPPORTED_SUFFIX.fullmatch(suffix))
