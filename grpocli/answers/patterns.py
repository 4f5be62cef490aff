"""Helpers for writing patterns that can be read."""

import re
from collections.abc import Callable, Iterable

Rewrite = tuple[re.Pattern[str], str | Callable[[re.Match[str]], str]]  # a pattern, and what replaces each match


def verbose(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """Compile a pattern whose own spaces are only layout. It writes a space that must match as `\\s` or `[ ]`."""
    return re.compile(pattern, flags | re.VERBOSE)


def any_of(words: str) -> str:
    """A pattern for any one of the words in a text. An underscore stands for a space within a phrase."""
    return "(?:" + "|".join(words.split()).replace("_", "[ ]") + ")"


def rewritten(text: str, rewrites: Iterable[Rewrite]) -> str:
    """The text after each rewrite in turn."""
    for pattern, replacement in rewrites:
        text = pattern.sub(replacement, text)
    return text
