"""Label each image with the tokens of its directories, its file name and its captions."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nanoddpm.utils.captions import read_captions
from nanoddpm.utils.reports import format_count, format_items
from nanoddpm.utils.scanning import ImageFile
from nanoddpm.utils.tokens import (
    STOP_WORDS,
    Tokenizer,
    fold_text,
    get_stop_words,
    split_clauses,
    split_words,
    strip_serial_number,
)

MAX_VOCABULARY_SIZE = 512  # each token costs an embedding, and a byte for each image
MIN_TOKEN_IMAGES = 2  # a token of one image could only recall that image
STOP_WORD_MIN_FINAL = 0.5  # the fraction of its images in which a stop word must end a clause
MAX_LISTED_TOKENS = 12  # shows all the classes of a typical dataset
NUMBERED_WORD = re.compile(r"\D\d")  # "type1" is a class if names share it; "cat01" is not

Clauses = list[list[str]]  # an image's text, as the words of each clause


@dataclass(frozen=True)
class Labels:
    multi_hot: np.ndarray  # (N, len(vocabulary)) bool
    vocabulary: list[str]
    digest: str
    report: list[str]


def read_labels(
    directory: Path, files: list[ImageFile], other_paths: list[Path], vocabulary: list[str] | None
) -> Labels:
    """Build the vocabulary if it is None. If it is empty, no caption is read."""
    captions: list[list[str]] = [[] for _ in files]
    report: list[str] = []
    if vocabulary != []:
        captions, report = read_captions(directory, [file.path for file in files], other_paths)
    depth = len(directory.parts)
    parents = [file.path.parts[depth:-1] for file in files]
    name_clauses = split_file_names([file.path.stem for file in files], parents)
    caption_clauses = [split_clauses("\n".join(texts)) for texts in captions]

    def tokenize_images(known_tokens: Collection[str]) -> list[Clauses]:
        tokenizer = Tokenizer(known_tokens)
        directory_clauses = {
            parent: [clause for name in parent for clause in split_directory(name, known_tokens)]
            for parent in set(parents)
        }
        return [
            [tokenizer.join_words(words) for words in directory_clauses[parent] + name + caption]
            for parent, name, caption in zip(parents, name_clauses, caption_clauses, strict=True)
        ]

    if vocabulary is None:
        vocabulary, lines = build_vocabulary(tokenize_images(find_compound_names(parents)))
        report += lines
    multi_hot = np.zeros((len(files), len(vocabulary)), bool)
    if vocabulary:
        columns = {token: column for column, token in enumerate(vocabulary)}
        for row, clauses in enumerate(tokenize_images(columns)):
            tokens = {token for clause in clauses for token in clause}
            multi_hot[row, [columns[token] for token in tokens & columns.keys()]] = True
    # Identical files have identical pixels, so ordering their labels makes names irrelevant.
    order = sorted(range(len(files)), key=lambda row: (files[row].digest, multi_hot[row].tobytes()))
    digest = get_label_digest(files, parents, name_clauses, caption_clauses)
    return Labels(multi_hot[order], list(vocabulary), digest, report)


def split_file_names(stems: list[str], parents: list[tuple[str, ...]]) -> list[Clauses]:
    """Return each name's words, less the numbers that only distinguish one file from the next."""
    clauses_by_stem = {stem: split_clauses(stem) for stem in set(stems)}
    stem_counts = Counter(word for text in clauses_by_stem.values() for word in get_words(text))
    directory_words = {parent: set(split_words(" ".join(parent))) for parent in set(parents)}

    def convert_word(word: str, parent: tuple[str, ...]) -> list[str]:
        if word.isdecimal():
            return []
        if not NUMBERED_WORD.search(word) or word in directory_words[parent]:
            return [word]
        prefix = strip_serial_number(word)
        return [prefix] * (prefix != word) + [word] * (stem_counts[word] > 1)

    return [
        [
            [converted for word in words for converted in convert_word(word, parent)]
            for words in clauses_by_stem[stem]
        ]
        for stem, parent in zip(stems, parents, strict=True)
    ]


def get_words(clauses: Clauses) -> set[str]:
    return {word for words in clauses for word in words}


def get_compound_token(name: str) -> str:
    return "_".join(fold_text(name).replace(",", " ").split())


def split_directory(name: str, known_tokens: Collection[str]) -> Clauses:
    """Return the name's words, or the whole name if it is a known token or has none, like "+"."""
    token = get_compound_token(name)
    if token in known_tokens or not (any(map(str.isalnum, name)) or split_words(name)):
        return [[token]] if token else []
    return split_clauses(name)


def find_compound_names(parents: list[tuple[str, ...]]) -> set[str]:
    """Return the names that contain a sibling's, as hot_dog/ does dog/. Each stays one token."""
    siblings = defaultdict(set)
    for parent in set(parents):
        for depth, name in enumerate(parent):
            siblings[parent[:depth]].add(get_compound_token(name))
    compound_names = set()
    for names in siblings.values():
        words = {name: get_content_words(split_words(name)) for name in names}
        names_by_word = defaultdict(set)
        for name in names:
            for word in words[name]:
                names_by_word[word].add(name)
        for name in names:
            if matches := sorted((names_by_word[word] for word in words[name]), key=len):
                compound_names |= set.intersection(*matches) - {name}
    return compound_names


def get_content_words(words: list[str]) -> set[str]:
    return (set(words) - STOP_WORDS) | set(words[-1:])


def build_vocabulary(images: list[Clauses]) -> tuple[list[str], list[str]]:
    """Return the tokens that distinguish some images from others, and lines that report them."""
    counts = Counter(token for clauses in images for token in get_words(clauses))
    # A stop word is a label where it ends a clause, as in a/, letter_a and light_on.
    final_counts = Counter(
        token for clauses in images for token in {tokens[-1] for tokens in clauses if tokens}
    )
    stop_words = get_stop_words(dict(counts.most_common(MAX_VOCABULARY_SIZE)))
    kept: list[str] = []
    dropped = defaultdict(list)
    for token in sorted(counts, key=lambda token: (-counts[token], token)):
        if counts[token] == len(images):
            dropped["in every image"].append(token)
        elif counts[token] < MIN_TOKEN_IMAGES:
            dropped["in only one image"].append(token)
        elif token in stop_words and final_counts[token] < counts[token] * STOP_WORD_MIN_FINAL:
            dropped["stop word"].append(token)
        elif len(kept) == MAX_VOCABULARY_SIZE:
            dropped[f"not among the {MAX_VOCABULARY_SIZE} most frequent"].append(token)
        else:
            kept.append(token)
    listed = format_items([f"{token} ({counts[token]})" for token in kept], MAX_LISTED_TOKENS)
    report = [f"kept {format_count(len(kept), 'token')}: {listed or 'training is unconditional'}"]
    for reason, tokens in dropped.items():
        listed = format_items(tokens, MAX_LISTED_TOKENS)
        report.append(f"dropped {format_count(len(tokens), 'token')} ({reason}): {listed}")
    return sorted(kept), report


def get_label_digest(
    files: list[ImageFile],
    parents: list[tuple[str, ...]],
    name_clauses: list[Clauses],
    caption_clauses: list[Clauses],
) -> str:
    """Hash each content with its words, except a word of one path alone, which labels nothing."""
    directory_words = {
        parent: {word for name in parent for word in get_words(split_directory(name, ()))}
        for parent in set(parents)
    }
    captions = [get_words(clauses) for clauses in caption_clauses]
    images = [
        directory_words[parent] | get_words(name) | caption
        for parent, name, caption in zip(parents, name_clauses, captions, strict=True)
    ]
    counts = Counter(word for words in images for word in words)
    rows = [
        (file.digest, sorted(caption | {word for word in words if counts[word] > 1}))
        for file, words, caption in zip(files, images, captions, strict=True)
    ]
    return hashlib.sha256(json.dumps(sorted(rows)).encode()).hexdigest()
