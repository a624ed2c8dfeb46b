"""Safe output: a file is written atomically, and never over one that the user made."""

import html
import io
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import count, islice, takewhile
from pathlib import Path
from string import Template

from PIL import Image, PngImagePlugin

SIGNATURE = "written by nanoddpm"  # near the start of each image and page that we write
SIGNATURE_SEARCH_BYTES = 1024  # a GIF's comment follows a palette of 768 bytes
CSV_HEADER = "step,loss,copies"  # identifies loss.csv, which has no room for the signature
FRAME_MILLISECONDS = 100
LAST_FRAME_MILLISECONDS = 1600  # an animation pauses on its result
PAGE_DIRECTORY = Path(__file__).parents[1] / "pages"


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
    options = {"duration": durations, "loop": 0, "comment": SIGNATURE}
    first.save(buffer, "GIF", save_all=True, append_images=rest, **options)
    return buffer.getvalue()


def encode_page(template_name: str, sections: Sequence[object], **text: str) -> bytes:
    """Return a signed page: the template, with `text` in its $fields and frames in its sections."""
    player = (PAGE_DIRECTORY / "page.html").read_text("utf-8")
    template = Template((PAGE_DIRECTORY / template_name).read_text("utf-8"))
    body = template.substitute({field: html.escape(value) for field, value in text.items()})
    # Without a literal "<", no string in the JSON can end the script element.
    payload = json.dumps(sections, separators=(",", ":")).replace("<", "\\u003c")
    script = f"<script>{payload}.forEach(addPlayer)</script>\n"
    return f"<!doctype html><!-- {SIGNATURE} -->\n{player}{body}{script}".encode(errors="replace")


def get_digest(path: Path | str) -> str:
    return sha256(Path(path).read_bytes()).hexdigest()


def has_output_signature(path: Path) -> bool:
    """Return whether nanoddpm wrote the file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(SIGNATURE_SEARCH_BYTES)
    return SIGNATURE.encode() in head or head.startswith(CSV_HEADER.encode())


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
    else:
        raise FileExistsError("no candidate path is free")
    try:
        write_atomically(path, content)
    except BaseException:
        path.unlink()
        raise
    return path


def keep_copy(path: Path) -> Path:
    """Copy the file to a free name, unless an earlier copy has the same content."""
    content = path.read_bytes()
    others = takewhile(Path.is_file, islice(generate_alternative_paths(path), 1, None))
    existing = next((other for other in others if other.read_bytes() == content), None)
    return existing or write_new_file(generate_alternative_paths(path), content)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file, so that a crash or a full disk leaves the old one intact."""
    temporary_path = path.with_name(f".{path.name}.part")  # one that a kill left is reused
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    finally:
        temporary_path.unlink(missing_ok=True)
