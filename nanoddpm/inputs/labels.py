"""Label each image with the tokens of its path and captions, and match a prompt to those tokens."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import numpy as np
from torch import Tensor

from nanoddpm.system.cli import InputError, format_items

MAX_VOCABULARY_SIZE = 512  # each token costs an embedding, and a byte for each image
MAX_LISTED = 12  # shows all the classes of a typical dataset
MIN_IMPLIED_FRACTION = 0.95  # "halo" implies "face" if this many of its images have "face"
MIN_SIMILARITY = 0.75  # of a suggested token: difflib's ratio for one wrong letter in four
NEGATION = "no|not|non|without"  # "no hat" must not be labeled "hat"
STOP_WORD = (  # describes nothing, but a model would learn the few images that have it
    "a|an|the|and|or|but|of|with|in|on|at|to|for|from|by|as|into|onto|is|are|was|were|be|has|have"
    "|it|its|this|that|these|those|there|which|who|while|his|her|their"
)
SHARED_STEMS = [  # each matches two forms of a word: "hat hats", "smile smiling", "cry cried"
    rf"(\S+(\S))(?:{suffix}) \1(?:{suffix})"  # \2 is a doubled letter, as in "grinning"
    for suffix in (r"|(?<!s)s|(?<=[sxzho])es|\2?ed|\2?ing", "e|es|ed|ing", "y|ies|ied|ying")
]
SHARED_ENDING = r"(\S{5,}) (?!no_)\S{3,}\1"  # "glasses sunglasses", but not "happy unhappy"
REPEAT_COUNT = re.compile(r"^[1-9]\d{0,2}_(?=.*[^\W\d_])")  # as in kohya's 10_dog/, but not 1_5/
EMOJI = "[©®°\u2300-\u2bff\U0001f000-\U0001f3fa\U0001f400-\U0001faff]"  # all but the skin tones
# \w lacks the combining marks, which many scripts use as vowels. Emoji selectors start at 0xFE00.
MARKS = "".join(mark for mark in map(chr, range(0xFE00)) if unicodedata.category(mark)[0] == "M")
WORD = re.compile(rf"[\w{MARKS}]+|{EMOJI}+|\n")  # a newline ends a clause, so no token spans it
# Punctuation, so that "no, hat" is not "no hat", and UUIDs, whose short groups recur by chance.
CLAUSE_SEPARATOR = re.compile(r"[,;]|[.!?]\s|[0-9a-f]{8}(?:[-_ ][0-9a-f]{4}){3}[-_ ][0-9a-f]{12}")


@dataclass(frozen=True)
class Labels:
    multi_hot: np.ndarray  # (N, len(vocabulary)) bool
    vocabulary: list[str]
    report: list[str]


def fold_text(text: str) -> str:
    """Return one spelling for every case and every encoding of an accent, with a clause a line."""
    return CLAUSE_SEPARATOR.sub("\n", unicodedata.normalize("NFKC", text).casefold())


def separate_words(text: str, known_tokens: set[str] | None = None) -> str:
    """Put one space between words, and drop punctuation. A known token, like c++, stays whole."""
    words = WORD.findall(fold_text(text).replace("_", " "))
    return text if known_tokens and text in known_tokens else " ".join(words)


def join_phrases(texts: list[str], known_tokens: set[str]) -> list[str]:
    """Join the separated words that form one token: a known phrase, or a negation."""
    tokens = {separate_words(token): token for token in sorted(known_tokens)}
    if phrases := sorted((words for words in tokens if " " in words), key=len, reverse=True):
        pattern = re.compile(rf"(?<!\S)(?:{'|'.join(phrases)})(?!\S)")
        texts = [pattern.sub(lambda match: tokens[match[0]], text) for text in texts]
    negations = "|".join(set(NEGATION.split("|")) - known_tokens)  # "no" can be a token
    pattern = re.compile(rf" ({negations})(?: (?:{STOP_WORD})(?!\S))*+ (?=\S)")
    return [pattern.sub(r" \1_", f" {text}") for text in texts]


def read_labels(
    directory: Path,
    paths: list[Path],
    digests: list[str],
    other_paths: list[Path],
    vocabulary: list[str] | None,
) -> Labels:
    """Build the vocabulary if it is None. If it is empty, no caption is read."""
    captions, report = read_captions(directory, paths, [] if vocabulary == [] else other_paths)
    parents = [path.parts[len(directory.parts) : -1] for path in paths]
    tree = {(parent[:depth], name) for parent in set(parents) for depth, name in enumerate(parent)}
    tokens = {name: "_".join(fold_text(REPEAT_COUNT.sub("", name)).split()) for _, name in tree}
    if repeated := sorted(filter(REPEAT_COUNT.match, tokens)):
        report.append(f"ignored the repeat count in {format_items(repeated)}")
    file_names = separate_file_names([path.stem for path in paths], set(tokens.values()))

    def combine_sources(known: set[str]) -> list[str]:  # one text for each image
        words = {name: separate_words(token, known) or token for name, token in tokens.items()}
        sources = zip(parents, file_names, captions, strict=True)
        return [" \n ".join([*map(words.__getitem__, parent), *rest]) for parent, *rest in sources]

    if vocabulary is None:
        compounds = find_compound_names({(parent, tokens[name]) for parent, name in tree})
        vocabulary = build_vocabulary(join_phrases(combine_sources(compounds), compounds), report)
    multi_hot = np.zeros((len(paths), len(vocabulary)), bool)
    columns = {token: column for column, token in enumerate(vocabulary)}
    for row, text in enumerate(join_phrases(combine_sources(set(columns)), set(columns))):
        multi_hot[row, [columns[token] for token in text.split() if token in columns]] = True
    # Identical files have identical pixels, so ordering their labels makes names irrelevant.
    order = sorted(range(len(paths)), key=lambda row: (digests[row], multi_hot[row].tobytes()))
    return Labels(multi_hot[order], vocabulary, report)


def separate_file_names(stems: list[str], directory_names: set[str]) -> list[str]:
    """Drop serial numbers: cat01 is "cat". type1 is also "type1" if different names share it."""
    texts = {stem: separate_words(stem).split(" ") for stem in set(stems)}
    labels = {}
    for word, count in Counter(word for words in texts.values() for word in set(words)).items():
        is_label = not word.isdecimal() and (count > 1 or not re.search(r"\D\d", word))
        prefixes = [] if word in directory_names else re.findall(r"^(\D+)\d+$", word)
        labels[word] = [*prefixes, word] if is_label else prefixes
    return [" ".join([label for word in texts[stem] for label in labels[word]]) for stem in stems]


def find_compound_names(tree: set[tuple[tuple[str, ...], str]]) -> set[str]:
    """Return the names that contain a sibling's, as hot_dog/ does dog/. Each stays one token."""
    words = ((parent, name, word) for parent, name in tree for word in separate_words(name).split())
    return {name for parent, name, word in words if (parent, word) in tree}


def build_vocabulary(texts: list[str], report: list[str]) -> list[str]:
    """Return the tokens that distinguish some images from others, and append to `report`."""
    counts = Counter(token for text in texts for token in set(text.split()))
    # A stop word is a label where it mostly ends a clause, as in a/, letter_a and light_on.
    finals = Counter(word for text in texts for word in set(re.findall(r"(?m) (\S+) *$", text)))
    kept: list[str] = []
    dropped = defaultdict(list)
    for token, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        if count in (1, len(texts)):
            dropped["in every image" if count == len(texts) else "in only one image"].append(token)
        elif re.fullmatch(STOP_WORD, token) and 2 * finals[token] < count:
            dropped["stop word"].append(token)
        else:
            (kept if len(kept) < MAX_VOCABULARY_SIZE else dropped["vocabulary full"]).append(token)
    listed = format_items([f"{token} ({counts[token]})" for token in kept], MAX_LISTED)
    report.append(f"kept {len(kept)} tokens: {listed or 'training is unconditional'}")
    report += [f"dropped ({why}): {format_items(dropped[why], MAX_LISTED)}" for why in dropped]
    return sorted(kept)


def read_captions(root: Path, paths: list[Path], others: list[Path]) -> tuple[list[str], list[str]]:
    """Return the separated words of each image's captions, and a line on what was not read."""
    names = [unicodedata.normalize("NFC", str(path)) for path in paths]  # macOS splits accents
    texts = {key: "" for name in names for key in (name, name.rsplit(".", 1)[0])}
    unread = []
    for path in others:
        name = unicodedata.normalize("NFC", str(path)).rsplit(".", 1)[0]
        if path.suffix.lower() in (".txt", ".caption") and name in texts:  # 0.txt or 0.jpg.txt
            texts[name] += read_text(path) + "\n"
        elif path.name.lower() == "metadata.jsonl":
            for number, line in enumerate(read_text(path).split("\n"), start=1):
                try:
                    row = {**json.loads(line.strip().replace(r"\\", "/") or "{}")}  # Windows paths
                except (ValueError, TypeError) as error:
                    raise InputError(f"{path}, line {number}: not a JSON object: {error}") from None
                name = unicodedata.normalize("NFC", str(path.parent / str(row.get("file_name"))))
                text = row.get("text") or row.get("caption") or row.get("prompt")
                if name in texts and isinstance(text, str | int | list):
                    texts[name] += "".join(f"{item}\n" for item in np.array(text, object).flat)
                elif row:
                    unread.append(f"line {number} of {path.relative_to(root)}")
        else:
            unread.append(str(path.relative_to(root)))
    report = [f"did not read {format_items(unread, MAX_LISTED)}"] if unread else []
    return [separate_words(texts[name] + texts[name.rsplit(".", 1)[0]]) for name in names], report


def read_text(path: Path) -> str:
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8: {error}") from None
    if re.search(r"[\0-\x08\x0e-\x1f]", text):
        raise InputError(f"{path} is not UTF-8: it has control characters, as UTF-16 does")
    return text


def parse_prompt(
    prompt: str,
    vocabulary: list[str],
    cooccurrence: Tensor | None = None,
    image_count: int | None = None,
) -> tuple[list[int], list[str]]:
    """Return the sorted indices of the prompt's tokens, and lines on those changed or ignored."""
    if not vocabulary:
        raise InputError("this model has no vocabulary, so it takes no --prompt or --negative")
    indices, ignored, report = set(), [], []
    for emoji in sorted(set(re.findall(EMOJI, prompt)) - set("".join(vocabulary))):
        prompt = prompt.replace(emoji, f" {unicodedata.name(emoji, '')} ")
        report.append(f"using '{unicodedata.name(emoji, '').lower()}' for '{emoji}'")
    pieces = re.findall(r"\S+|\n", fold_text(prompt))
    known = {*vocabulary, *(piece for piece in pieces if re.match(r"[-!]+\w", piece))}
    text = " ".join(filter(None, (separate_words(piece, known) for piece in pieces)))
    for token in dict.fromkeys(join_phrases([text], set(vocabulary))[0].split()):
        if re.fullmatch(STOP_WORD, token) and token not in vocabulary:
            ignored.append(token)
        elif match := match_token(token, vocabulary):
            indices.add(vocabulary.index(match))
            report += [f"using '{match}' for '{token}'"] if match != token else []
        elif match := match_token(re.sub(f"^(({NEGATION})_|[-!]+)", "", token), vocabulary):
            ignored.append(f"{token} (use --negative {match})")
        else:
            nearest = get_close_matches(token, vocabulary, cutoff=MIN_SIMILARITY)
            ignored.append(f"{token} (nearest: {format_items(nearest)})" if nearest else token)
    if not indices:
        raise InputError(f"no known token (see --words) in the prompt: {format_items(ignored)}")
    if cooccurrence is not None and image_count is not None:  # drop "face" from "face with halo"
        counts = cooccurrence.diagonal()
        for index in sorted(indices, key=lambda index: (-counts[index], index)):
            implies = cooccurrence[index] >= MIN_IMPLIED_FRACTION * counts
            if 2 * counts[index] > image_count and implies[list(indices - {index})].any():
                indices.remove(index)
                ignored.append(f"{vocabulary[index]} (implied by the other tokens)")
    report += [f"ignored in the prompt: {format_items(ignored, MAX_LISTED)}"] if ignored else []
    return sorted(indices), report


def match_token(token: str, vocabulary: list[str]) -> str | None:
    """Return the most similar token with the same stem, or the only one that ends with `token`."""
    pairs = {re.sub(rf"\b({NEGATION})[_-]", "no_", f"{token} {name}"): name for name in vocabulary}
    matches = [pairs[pair] for pair in pairs if any(re.fullmatch(s, pair) for s in SHARED_STEMS)]
    endings = [pairs[pair] for pair in pairs if re.fullmatch(SHARED_ENDING, pair)]
    matches = get_close_matches(token, matches, n=1, cutoff=0) or endings
    return token if token in vocabulary else matches[0] if len(matches) == 1 else None
