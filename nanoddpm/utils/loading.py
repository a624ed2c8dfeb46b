"""Decode all of a directory's images into one array, in bounded memory."""

import hashlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nanoddpm.utils.errors import InputError
from nanoddpm.utils.images import OPAQUE_MEAN_ALPHA, ImageError, convert_to_pixels, load_square
from nanoddpm.utils.reports import format_count, format_items
from nanoddpm.utils.scanning import ImageFile, Skipped, get_cpu_count, scan_directory

MAX_DATASET_BYTES = 8 * 2**30  # at 4 bytes a pixel; half of a 16 GB laptop's memory
MAX_DECODING_PIXELS = 50_000_000  # in all threads together: two 24-megapixel photos
MIN_THREADED_PIXELS = 128**2  # smaller images take longer in threads, which contend for the GIL
SINGLE_COLOR_MAX_STD = 8.5  # of 255; 12-bit values in a 16-bit file reach at most 8
STATISTICS_BATCH_PIXELS = 2**18  # per step of a pass over the dataset, which bounds its memory
MAX_REPORTED_REASONS = 12  # a reason can quote a file's own numbers, so there can be many


@dataclass(frozen=True)
class LoadedDirectory:
    pixels: np.ndarray  # (N, size, size, 3 or 4) uint8
    files: list[ImageFile]  # the source of each image
    other_paths: list[Path]  # files that are not images, such as captions
    digest: str
    report: list[str]


def load_directory(
    directory: Path, min_size: int, max_size: int, channels: int | None
) -> LoadedDirectory:
    """Load at the largest image's size within the bounds. Alpha is kept if most images use it."""
    candidates, other_paths, skipped = scan_directory(directory, max_size)
    originals = [file for file in candidates if not file.is_output]
    pixels, files = decode_files(originals, min_size, max_size, skipped)
    if not files:  # samples with no other images are meant as data
        samples = [file for file in candidates if file.is_output and file.is_sample]
        pixels, files = decode_files(samples, min_size, max_size, skipped)
    for file in sorted(set(candidates) - set(files), key=lambda file: file.path):
        if file.is_output:
            skipped["written by nanoddpm"].append(file.path)
    if not files:
        if other_paths:
            skipped["not an image"] = other_paths
        causes = describe_skipped(directory, skipped) or ["it has no files"]
        raise InputError(f"no readable images in {directory}: {'; '.join(causes)}")

    mean, std = get_channel_statistics(pixels)
    channels = channels or (4 if (mean[:, 3] < OPAQUE_MEAN_ALPHA).mean() > 0.5 else 3)
    is_single_color = std[:, :channels].max(1) < SINGLE_COLOR_MAX_STD
    notices = {
        "almost a single color": [files[index] for index in np.flatnonzero(is_single_color)],
        "only the first page or frame was read": [file for file in files if file.has_more_frames],
    }
    report = describe_skipped(directory, skipped)
    for notice, matches in notices.items():
        if names := sorted(file.path.relative_to(directory) for file in matches):
            report.append(f"{notice} in {format_count(len(names), 'image')}: {format_items(names)}")
    digest = hashlib.sha256("".join(file.digest for file in files).encode()).hexdigest()
    return LoadedDirectory(pixels[..., :channels], files, other_paths, digest, report)


def decode_files(
    files: list[ImageFile], min_size: int, max_size: int, skipped: Skipped
) -> tuple[np.ndarray, list[ImageFile]]:
    """Return (N, size, size, 4) pixels and their N files, and add the other files to `skipped`."""
    size = choose_size(files, min_size, max_size)
    limit = MAX_DATASET_BYTES // (4 * size**2)
    if len(files) > limit:
        raise InputError(f"{len(files)} images exceed the limit of {limit} at size {size}")
    pixels = np.empty((len(files), size, size, 4), np.uint8)
    errors = {}

    def decode_file(index: int) -> None:
        try:
            pixels[index] = convert_to_pixels(load_square(files[index].path, size))
        except ImageError as error:
            errors[index] = error.reason

    indices_by_thread_count = defaultdict(list)
    cpu_count = get_cpu_count()
    for index, file in enumerate(files):
        thread_count = min(cpu_count, MAX_DECODING_PIXELS // max(1, file.pixel_count))
        is_small = max(file.pixel_count, size**2) < MIN_THREADED_PIXELS
        indices_by_thread_count[1 if is_small else max(1, thread_count)].append(index)
    for thread_count, indices in indices_by_thread_count.items():
        with ThreadPoolExecutor(thread_count) as pool:
            list((pool.map if thread_count > 1 else map)(decode_file, indices))

    for index in sorted(errors):
        skipped[errors[index]].append(files[index].path)
    valid_indices = [index for index in range(len(files)) if index not in errors]
    valid_files = [files[index] for index in valid_indices]
    if choose_size(valid_files, min_size, max_size) != size:  # a damaged file was the largest
        return decode_files(valid_files, min_size, max_size, skipped)
    if errors:
        for destination, source in enumerate(valid_indices):  # in place, to avoid a second array
            pixels[destination] = pixels[source]
    return pixels[: len(valid_files)], valid_files


def choose_size(files: list[ImageFile], min_size: int, max_size: int) -> int:
    return min(max([min_size, *(file.longer_side for file in files)]), max_size)


def get_channel_statistics(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation of each image's channels, each (N, 4)."""
    flat = pixels.reshape(len(pixels), -1, 4)
    batch_size = max(1, STATISTICS_BATCH_PIXELS // flat.shape[1])
    means = []
    stds = []
    for start in range(0, len(flat), batch_size):
        batch = flat[start : start + batch_size].transpose(0, 2, 1).astype(np.float32, order="C")
        means.append(batch.mean(2))
        stds.append(batch.std(2))
    return np.concatenate(means), np.concatenate(stds)


def describe_skipped(directory: Path, skipped: Skipped) -> list[str]:
    lines = []
    reasons = sorted(skipped, key=lambda reason: -len(skipped[reason]))
    for reason in reasons[:MAX_REPORTED_REASONS]:
        names = sorted(path.relative_to(directory) for path in skipped[reason])
        lines.append(f"skipped {len(names)} ({reason}): {format_items(names)}")
    if rest := [path for reason in reasons[MAX_REPORTED_REASONS:] for path in skipped[reason]]:
        names = sorted(path.relative_to(directory) for path in rest)
        lines.append(f"skipped {len(names)} (other errors): {format_items(names)}")
    return lines
