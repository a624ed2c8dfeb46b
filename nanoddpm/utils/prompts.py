"""Match a prompt, as a person types it, to a model's vocabulary."""

import difflib
import re
import unicodedata

import numpy as np

from nanoddpm.utils.errors import InputError
from nanoddpm.utils.reports import format_items
from nanoddpm.utils.tokens import (
    CLAUSE_SEPARATOR,
    NEGATIONS,
    STOP_WORDS,
    Tokenizer,
    fold_text,
    get_character_class,
    get_stop_words,
    split_words,
    strip_serial_number,
)

# English inflections: a suffix, and what can replace it in the base form.
INFLECTIONS = (
    (r"(?<!s)s$", ""),  # hats
    (r"(?<=[sxzho])es$", ""),  # kisses
    (r"ie[sd]$", "y"),  # cries
    (r"(ing|ed)$", ""),  # winking
    (r"(ing|ed)$", "e"),  # smiling
    (r"(.)\1(ing|ed)$", r"\1"),  # grinning
)
MIN_BASE_LENGTH = 3  # "red" is not the past tense of "r"
MIN_COMPOUND_HEAD_LENGTH = 5  # "glasses" selects "sunglasses", but "king" not "smirking"
MIN_COMPOUND_PREFIX_LENGTH = 3  # "happy" does not select "unhappy"
MIN_SUGGESTION_SIMILARITY = 0.75  # difflib's ratio for one wrong letter in four
COMMON_TOKEN_FRACTION = 0.5  # a token that more of the images have can be redundant
MIN_IMPLIED_FRACTION = 0.95  # it is, if this many of the images of another token have it
MAX_LISTED_TOKENS = 20  # the unknown tokens of a long caption


def parse_prompt(
    prompt: str,
    vocabulary: list[str],
    cooccurrence: np.ndarray | None = None,
    image_count: int | None = None,
) -> tuple[list[int], list[str]]:
    """Return the sorted indices of the prompt's tokens, and lines on those changed or ignored.

    `cooccurrence[i, j]` counts those of the `image_count` training images with tokens i and j.
    """
    if not vocabulary:
        raise InputError("this model has no vocabulary, so it takes no --prompt or --negative")
    clauses, notes = tokenize_prompt(prompt, vocabulary)
    tokens = [token for clause in clauses for token in clause]
    if not tokens:
        raise InputError(f"the prompt {prompt!r} has no words; --words lists the known ones")
    final_tokens = {clause[-1] for clause in clauses if clause}
    stop_words = get_stop_words(vocabulary)
    indices = set()
    ignored = {}
    for token in dict.fromkeys(tokens):
        if token in stop_words and (token not in final_tokens or token not in vocabulary):
            ignored[token] = token
        elif (match := find_evident_token(token, vocabulary)) is None:
            ignored[token] = describe_unknown_token(token, vocabulary)
        else:
            indices.add(vocabulary.index(match))
            if match != token:
                notes.append(f"using '{match}' for '{token}'")
    if not indices:
        listed = format_items(ignored.values(), MAX_LISTED_TOKENS)
        raise InputError(f"no known token in the prompt: {listed}; --words lists the known ones")
    if cooccurrence is not None and image_count is not None:
        for index in find_redundant_tokens(indices, cooccurrence, image_count):
            indices.remove(index)
            ignored[vocabulary[index]] = f"{vocabulary[index]} (implied by the other tokens)"
    if ignored:
        notes.append(f"ignored in the prompt: {format_items(ignored.values(), MAX_LISTED_TOKENS)}")
    return sorted(indices), notes


def tokenize_prompt(prompt: str, vocabulary: list[str]) -> tuple[list[list[str]], list[str]]:
    """Return the tokens of each clause, and a line for each emoji that was spelled out."""
    tokenizer = Tokenizer(vocabulary)
    clauses = []
    notes = []
    for clause in CLAUSE_SEPARATOR.split(fold_text(prompt)):
        words = []
        for piece in clause.split():
            if piece in vocabulary:  # a directory's name can hold punctuation, as c++ does
                words.append(piece)
                continue
            if re.match(r"[-!]+\w", piece):
                raise InputError(f"to exclude a token, use --negative {piece.lstrip('-!')}")
            for word in split_words(piece):
                if word not in vocabulary and get_character_class(word[0]) == "emoji":
                    name = " ".join(unicodedata.name(character, "") for character in word).lower()
                    notes.append(f"using '{name}' for '{word}'")
                    words += split_words(name)
                else:
                    words.append(word)
        clauses.append(tokenizer.join_words(words))
    return clauses, notes


def find_evident_token(token: str, vocabulary: list[str]) -> str | None:
    """Return the token itself, another form of it, or the only compound that ends with it."""
    if token in vocabulary:
        return token
    candidates = [known for known in vocabulary if known not in STOP_WORDS]
    bases = get_base_forms(token) | {strip_serial_number(token)}
    if matches := [known for known in candidates if bases & get_base_forms(known)]:
        return difflib.get_close_matches(token, matches, n=1, cutoff=0)[0]
    compounds = [known for known in candidates if is_compound_of(known, token)]
    return compounds[0] if len(compounds) == 1 else None


def get_base_forms(token: str) -> set[str]:
    """Return the token, and each word that it could be an inflection of. Negations are all "no"."""
    if (negated_word := get_negated_word(token)) is not None:
        return {f"no_{base}" for base in get_base_forms(negated_word)}
    bases = (re.sub(suffix, replacement, token) for suffix, replacement in INFLECTIONS)
    return {token} | {base for base in bases if len(base) >= MIN_BASE_LENGTH}


def get_negated_word(token: str) -> str | None:
    first_word, *rest = split_words(token) or [token]
    return "_".join(rest) if first_word in NEGATIONS and rest else None


def is_compound_of(compound: str, head: str) -> bool:
    prefix = compound.removesuffix(head)
    return (
        prefix != compound
        and len(head) >= MIN_COMPOUND_HEAD_LENGTH
        and len(prefix) >= MIN_COMPOUND_PREFIX_LENGTH
        and prefix.strip("_-") not in NEGATIONS
    )


def describe_unknown_token(token: str, vocabulary: list[str]) -> str:
    negated_word = get_negated_word(token)
    if negated_word and (match := find_evident_token(negated_word, vocabulary)):
        return f"{token} (use --negative {match})"
    candidates = [known for known in vocabulary if known not in STOP_WORDS]
    nearest = difflib.get_close_matches(token, candidates, cutoff=MIN_SUGGESTION_SIMILARITY)
    nearest = nearest or [known for known in candidates if is_compound_of(known, token)]
    return f"{token} (nearest: {format_items(nearest)})" if nearest else token


def find_redundant_tokens(
    indices: set[int], cooccurrence: np.ndarray, image_count: int
) -> list[int]:
    """Return the tokens that most images have and that another token implies, such as "face"."""
    counts = cooccurrence.diagonal()
    remaining = set(indices)
    for index in sorted(indices, key=lambda index: (-counts[index], index)):
        is_implied = any(
            cooccurrence[index, other] >= MIN_IMPLIED_FRACTION * counts[other]
            for other in remaining - {index}
        )
        if is_implied and counts[index] > COMMON_TOKEN_FRACTION * image_count:
            remaining.remove(index)
    return sorted(indices - remaining)
