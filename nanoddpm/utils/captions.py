"""Read captions from the text files beside images, and from metadata.jsonl."""

import json
import os
import re
from collections import defaultdict
from pathlib import Path

from nanoddpm.utils.errors import InputError
from nanoddpm.utils.reports import format_count, format_items
from nanoddpm.utils.tokens import fold_text

CAPTION_SUFFIXES = (".txt", ".caption")  # after an image's name, with or without its own suffix
METADATA_NAME = "metadata.jsonl"  # Hugging Face's ImageFolder layout
# Undecodable bytes, and the control characters that UTF-16 leaves when it is read as UTF-8.
INVALID_CHARACTER = re.compile(r"[\udc80-\udcff\x00-\x08\x0e-\x1f]")
MAX_METADATA_REPORTS = 3  # one for each of train/, validation/ and test/
MAX_UNREAD_NAMES = 10  # room for a metadata file after a license, a README and some checkpoints


def is_caption_file(path: Path) -> bool:
    return path.suffix.lower() in CAPTION_SUFFIXES or path.name.lower() == METADATA_NAME


def read_captions(
    directory: Path, image_paths: list[Path], other_paths: list[Path]
) -> tuple[list[list[str]], list[str]]:
    """Return each image's captions, and report lines that name whatever was not read."""
    indices_by_name = defaultdict(list)
    for index, path in enumerate(image_paths):
        for name in {str(path), os.path.splitext(path)[0]}:
            indices_by_name[name].append(index)
    # A caption written on another system can differ from its image's name in case or accents.
    indices_by_folded_name = {fold_text(name): indices for name, indices in indices_by_name.items()}

    def find_images(name: str) -> list[int]:
        return indices_by_name.get(name) or indices_by_folded_name.get(fold_text(name), [])

    captions: list[list[str]] = [[] for _ in image_paths]
    unread_by_suffix = defaultdict(list)
    report = []
    for path in other_paths:
        name, suffix = os.path.splitext(path)
        if suffix.lower() in CAPTION_SUFFIXES and (indices := find_images(name)):
            for index in indices:
                captions[index].append(read_text(path))
        elif path.name.lower() == METADATA_NAME:
            unused_lines = []
            for line_number, (file_name, texts) in read_metadata(path).items():
                indices = find_images(str(path.parent / file_name.replace("\\", "/")))
                for index in indices:
                    captions[index] += texts
                if not (file_name and indices and texts):
                    unused_lines.append(line_number)
            if unused_lines:
                report.append(
                    f"ignored {format_count(len(unused_lines), 'line')} of"
                    f" {path.relative_to(directory)} without a text and a loaded image's file_name:"
                    f" {format_items(unused_lines)}"
                )
        else:
            unread_by_suffix[suffix.lower()].append(path.relative_to(directory))
    # Rare suffixes go first, so that one labels.csv is not lost among a thousand .xml files.
    unread = [path for paths in sorted(unread_by_suffix.values(), key=len) for path in paths]
    if len(report) > MAX_METADATA_REPORTS:
        omitted_count = len(report) - MAX_METADATA_REPORTS
        report[MAX_METADATA_REPORTS:] = [f"ignored lines of {omitted_count} more {METADATA_NAME}"]
    if unread:
        names = format_items(unread, MAX_UNREAD_NAMES)
        report.append(f"did not read {format_count(len(unread), 'other file')}: {names}")
    return captions, report


def read_metadata(path: Path) -> dict[int, tuple[str, list[str]]]:
    """Return the file_name and the texts of each line, by line number."""
    rows = {}
    for line_number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {line_number}: invalid JSON: {error.msg}") from None
        if not isinstance(row, dict):
            raise InputError(f"{path}, line {line_number}: expected a JSON object")
        values = row.get("text") if isinstance(row.get("text"), list) else [row.get("text")]
        texts = [str(value) for value in values or [] if isinstance(value, str | int)]
        rows[line_number] = (str(row.get("file_name", "")), texts)
    return rows


def read_text(path: Path) -> str:
    text = path.read_text("utf-8-sig", errors="surrogateescape")
    if match := INVALID_CHARACTER.search(text):
        byte = match[0].encode(errors="surrogateescape").hex()
        raise InputError(f"{path} is not UTF-8 text (it has the byte 0x{byte}); save it as UTF-8")
    return text
