"""The two sides of a comparison, which are not read alike."""

from typing import NamedTuple


class Side(NamedTuple):
    """Who wrote a text. A gold's author is trusted, whereas a model in training will exploit any lenient reading."""

    is_gold: bool
    trusted_words: frozenset[str] = frozenset()  # words that an answer may use because the problem does
    counted: tuple[str, ...] = ()  # each phrase for what the question counts, which as a whole is a unit
    may_paraphrase: bool = False  # whether a noun may be described in other words than the gold's
    options: tuple[tuple[str, str], ...] = ()  # the question's, each with its letter


GOLD = Side(is_gold=True)
ANSWER = Side(is_gold=False)
