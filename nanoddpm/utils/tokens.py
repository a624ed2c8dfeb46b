"""The one tokenizer, for file names, directory names, captions and prompts."""

import re
import unicodedata
from collections.abc import Collection
from functools import cache
from itertools import groupby

# English function words. They describe nothing, but a model would learn the few images with them.
STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an the and or but of with in on at to for from by as into onto is are was were be has"
        " have it its this that these those there which who while his her their",
    )
)
NEGATIONS = ("no", "not", "non", "without")  # "no hat" must not be labeled "hat"
CLAUSE_SEPARATOR = re.compile(r"[,;\n]|[.!?]\s")
# UUIDs, whose short groups recur by chance, and the invisible selectors that follow some emoji.
IGNORED_TEXT = re.compile(r"[0-9a-f]{8}(?:[-_ ][0-9a-f]{4}){3}[-_ ][0-9a-f]{12}|[\ufe0e\ufe0f]")
ASCII_WORD = re.compile(r"[a-z0-9]+")


def get_stop_words(tokens: Collection[str]) -> frozenset[str]:
    """Return the stop words of a dataset with these tokens. Beside "b" and "c", "a" is a letter."""
    return STOP_WORDS - {"a"} if "b" in tokens and "c" in tokens else STOP_WORDS


def fold_text(text: str) -> str:
    """Return one spelling for every case and every encoding of an accent."""
    return unicodedata.normalize("NFKC", text).casefold()


@cache
def get_character_class(character: str) -> str | None:
    category = unicodedata.category(character)
    return "word" if category[0] in "LMN" else "emoji" if category == "So" else None


def split_words(text: str) -> list[str]:
    """Return the runs of letters and digits in any script, and the runs of emoji."""
    text = IGNORED_TEXT.sub(" ", fold_text(text))
    if text.isascii():  # the same result, ten times as fast
        return ASCII_WORD.findall(text)
    return ["".join(run) for kind, run in groupby(text, get_character_class) if kind]


def split_clauses(text: str) -> list[list[str]]:
    """Return the words of each clause. No token spans two clauses."""
    return [words for clause in CLAUSE_SEPARATOR.split(text) if (words := split_words(clause))]


def strip_serial_number(word: str) -> str:
    """Return "cat" for "cat01". Any other form, such as "3d" or "1f600", is unchanged."""
    match = re.fullmatch(r"(\D+)\d+", word)
    return match[1] if match else word


class Tokenizer:
    """Join words into tokens. A token is one word, a negated word, or a phrase in `vocabulary`."""

    def __init__(self, vocabulary: Collection[str]) -> None:
        self.negations = set(NEGATIONS) - set(vocabulary)  # "no" can be a label, as in yes/ and no/
        phrases = {tuple(split_words(token)): token for token in sorted(vocabulary)}
        self.phrases = {words: token for words, token in phrases.items() if len(words) > 1}
        self.phrase_lengths = sorted({len(words) for words in self.phrases}, reverse=True)
        self.first_words = self.negations | {words[0] for words in self.phrases}

    def join_words(self, words: list[str]) -> list[str]:
        if self.first_words.isdisjoint(words):
            return words
        tokens = []
        start = 0
        while start < len(words):
            token, start = self.read_token(words, start)
            tokens.append(token)
        return tokens

    def read_token(self, words: list[str], start: int) -> tuple[str, int]:
        """Return the token at `start`, and the index of the word after it."""
        for length in self.phrase_lengths:
            phrase = tuple(words[start : start + length])
            if phrase in self.phrases:
                return self.phrases[phrase], start + len(phrase)
        if words[start] in self.negations:
            for index in range(start + 1, len(words)):
                if words[index] not in STOP_WORDS:
                    return f"{words[start]}_{words[index]}", index + 1
        return words[start], start + 1
