"""Phrases for reports, which stay short however many files there are."""

from collections.abc import Collection
from itertools import islice

MAX_LISTED_ITEMS = 5  # enough to recognize a pattern, and fits a line or two
MAX_ITEM_LENGTH = 120  # a caption with no spaces is one very long token


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def format_items(items: Collection[object], limit: int = MAX_LISTED_ITEMS) -> str:
    """Return "a, b, c and 7 more"."""
    listed = ", ".join(str(item)[:MAX_ITEM_LENGTH] for item in islice(items, limit))
    return listed if len(items) <= limit else f"{listed} and {len(items) - limit} more"
