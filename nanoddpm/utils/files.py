"""Safe output: a file is written atomically, and never over one that the user made."""

import io
import os
import sqlite3
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path

from PIL import Image, PngImagePlugin

from nanoddpm.utils.errors import InputError

SIGNATURE = "written by nanoddpm"  # near the start of each image and page that we write
SIGNATURE_SEARCH_BYTES = 1024  # a GIF's comment follows a palette of 768 bytes
CSV_HEADER = "step,loss,copies\n"  # identifies loss.csv, which has no room for the signature
FRAME_MILLISECONDS = 100
LAST_FRAME_MILLISECONDS = 1600  # an animation pauses on its result
# Windows cannot replace a file while a viewer or a virus scanner is reading it.
REPLACE_RETRY_COUNT = 20
REPLACE_RETRY_SECONDS = 0.1


def encode_png(image: Image.Image, **text: str) -> bytes:
    """Return a signed PNG file, with a text chunk for each keyword."""
    metadata = PngImagePlugin.PngInfo()
    for key, value in {"Comment": SIGNATURE, **text}.items():
        metadata.add_text(key, value.encode(errors="replace").decode())
    buffer = io.BytesIO()
    image.save(buffer, "PNG", pnginfo=metadata)
    return buffer.getvalue()


def encode_gif(frames: Sequence[Image.Image]) -> bytes:
    """Return a signed, looping GIF file."""
    # Pillow's default quantizer takes ten times as long.
    first, *rest = (frame.quantize(method=Image.Quantize.FASTOCTREE) for frame in frames)
    durations = [FRAME_MILLISECONDS] * len(rest) + [LAST_FRAME_MILLISECONDS]
    buffer = io.BytesIO()
    first.save(
        buffer,
        "GIF",
        save_all=True,
        append_images=rest,
        duration=durations,
        loop=0,
        comment=SIGNATURE,
    )
    return buffer.getvalue()


def has_output_signature(path: Path) -> bool:
    """Return whether nanoddpm wrote the file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(SIGNATURE_SEARCH_BYTES)
            return SIGNATURE.encode() in head or head.startswith(CSV_HEADER.encode())
    return False


def generate_alternative_paths(path: Path) -> Iterator[Path]:
    """Yield grid.png, grid-2.png, grid-3.png and so on."""
    yield path
    for number in count(2):
        yield path.with_stem(f"{path.stem}-{number}")


def list_numbered_samples(directory: Path) -> list[Path]:
    """Return the files named like 0000.png, in numeric order."""
    paths = (path for path in directory.glob("*.png") if path.stem.isdecimal())
    return sorted(paths, key=lambda path: int(path.stem))


def write_output(path: Path, content: bytes) -> Path:
    """Replace our earlier file at `path`. If the file there is the user's, take the next name."""
    candidates = generate_alternative_paths(path)
    path = next(p for p in candidates if not os.path.lexists(p) or has_output_signature(p))
    write_atomically(path, content)
    return path


def write_new_file(candidates: Iterable[Path], content: bytes) -> Path:
    """Write to the first path that is free, even if another process tries the same paths."""
    for path in candidates:
        with suppress(FileExistsError):
            path.touch(exist_ok=False)
            break
    try:
        write_atomically(path, content)
    except BaseException:
        path.unlink()
        raise
    return path


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file, so that a crash or a full disk leaves the old one intact."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        for _ in range(REPLACE_RETRY_COUNT):
            with suppress(PermissionError):
                return os.replace(temporary_path, path)
            time.sleep(REPLACE_RETRY_SECONDS)
        os.replace(temporary_path, path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def check_writable(directory: Path, byte_count: int) -> None:
    """Write `byte_count` bytes and delete them, which finds quotas as well as a full disk."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=directory) as file:
            file.write(os.urandom(byte_count))  # zeros would take no space if compressed
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        size = f"{byte_count / 1e6:.1f} MB"
        raise InputError(f"cannot write {size} to {directory}: {error.strerror}") from None


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Exclude a second training run. SQLite's lock is portable, and ends with its process."""
    directory.mkdir(parents=True, exist_ok=True)
    is_locked = False
    try:
        with closing(sqlite3.connect(directory / ".train.lock", timeout=0)) as connection:
            connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            is_locked = True
            yield
    except sqlite3.Error as error:
        if is_locked:
            raise
        is_busy = error.sqlite_errorcode == sqlite3.SQLITE_BUSY
        reason = "in use by another training run" if is_busy else "not writable"
        raise InputError(f"--out {directory} is {reason}") from None
