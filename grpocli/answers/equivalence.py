"""Decide whether an answer equals a gold one: read both, then compare the readings of one type."""

import re
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache, singledispatchmethod
from typing import Any

from grpocli.answers.estimate import plainly_differ
from grpocli.answers.normalise import compact, normalise
from grpocli.answers.reading import readings
from grpocli.answers.units import Quantity
from grpocli.answers.values import Collection, Interval, Named, Ratio, Reals, Relation, Token, Tuple, Value

Algebra = Callable[[str, str], bool]  # (answer, gold), both normalised

MAX_ANSWER_LENGTH = 2000
_DEEPEST = 12  # values within values


def matches_any(answer: str, golds: Sequence[str], algebra: Algebra) -> bool:
    if len(answer) > MAX_ANSWER_LENGTH:
        return False
    answer = normalise(answer)
    alternatives = [normalise(gold) for gold in golds if len(gold) <= MAX_ANSWER_LENGTH]
    if not answer or answer in alternatives:
        return bool(answer)
    return any(Comparison(algebra, gold).equal(answer, gold) for gold in alternatives)


class Comparison:
    def __init__(self, algebra: Algebra, gold: str) -> None:
        self._algebra, self._gold = algebra, gold
        self._depth = 0
        self.read = cache(self._read)

    def equal(self, answer: str, gold: str) -> bool:
        if compact(answer) == compact(gold):
            return True
        if self._depth == _DEEPEST:
            return False
        self._depth += 1
        ours, theirs = self.read(answer, False), self.read(gold, True)
        is_equal = any(self._same(a, b) for a in ours for b in theirs if type(a) is type(b))
        # A name that only one side has changes nothing.
        is_equal = is_equal or any(self.equal(value, gold) for value in _unnamed(ours, theirs))
        is_equal = is_equal or any(self.equal(answer, value) for value in _unnamed(theirs, ours))
        self._depth -= 1
        return is_equal

    def _read(self, text: str, is_gold: bool) -> list[Value]:
        return readings(text, self.equal, is_gold=is_gold, known_words=self._gold)

    @singledispatchmethod
    def _same(self, ours: Any, theirs: Any) -> bool:
        raise NotImplementedError

    @_same.register
    def _(self, ours: Token, theirs: Token) -> bool:
        return ours.kind == theirs.kind and bool(ours.meanings & theirs.meanings)

    @_same.register
    def _(self, ours: Quantity, theirs: Quantity) -> bool:
        in_degrees = ["degree" in each.units for each in (ours, theirs)]
        converts = in_degrees[0] != in_degrees[1] and "\\pi" in (ours if in_degrees[1] else theirs).amount
        if ours.conflicts_with(theirs) and not converts:
            return False
        # 37% answers both "what percentage?" (37) and "what share?" (0.37).
        shares = [Fraction(1, 100) if "percent" in each.units else 1 for each in (ours, theirs)]
        first, second = ours.number, theirs.number
        if first is not None and second is not None:
            return first == second or first * shares[0] == second * shares[1]
        texts = [each.amount if each.scale == 1 else f"{each.scale} \\cdot ({each.amount})" for each in (ours, theirs)]
        if converts:
            texts = [
                f"\\frac{{({text}) \\pi}}{{180}}" if each else text
                for text, each in zip(texts, in_degrees, strict=True)
            ]
        if all("\\pi" in text for text in texts):  # the whole number in kπ has no fixed name
            texts = [text if "k" in text else _renamed(text, "n", "k") for text in texts]
        return compact(texts[0]) == compact(texts[1]) or (not plainly_differ(*texts) and self._algebra(*texts))

    @_same.register
    def _(self, ours: Named, theirs: Named) -> bool:
        mine, yours = (re.fullmatch(r"(.+)\(([a-z])\)", each.name) for each in (ours, theirs))
        if mine and yours and mine[1] == yours[1] and mine[2] != yours[2]:
            is_free = _renamed(ours.value, yours[2], "") == ours.value
            return is_free and self.equal(_renamed(ours.value, mine[2], yours[2]), theirs.value)
        return ours.name == theirs.name and self.equal(ours.value, theirs.value)

    @_same.register
    def _(self, ours: Relation, theirs: Relation) -> bool:
        if ours.signs != theirs.signs:
            return False
        if self._in_order(ours.sides, theirs.sides):
            return True
        is_one_formula = len(ours.signs) == 1 and all(
            any(isinstance(each, Quantity) for each in self.read(side, False)) for side in ours.sides
        )
        return is_one_formula and self._algebra(
            *(f"{each.sides[0]} {each.signs[0]} {each.sides[1]}" for each in (ours, theirs))
        )

    @_same.register
    def _(self, ours: Reals, theirs: Reals) -> bool:
        def same_piece(mine: Interval, yours: Interval) -> bool:
            return mine.brackets == yours.brackets and self._in_order((mine.low, mine.high), (yours.low, yours.high))

        is_one_variable = len({ours.variable, theirs.variable} - {None}) < 2
        has_same_pieces = is_one_variable and _paired(ours.pieces, theirs.pieces, same_piece)
        return has_same_pieces and _paired(ours.holes, theirs.holes, self.equal)

    @_same.register
    def _(self, ours: Tuple, theirs: Tuple) -> bool:
        return self._in_order(ours.items, theirs.items)

    @_same.register
    def _(self, ours: Collection, theirs: Collection) -> bool:
        return _paired(ours.items, theirs.items, self.equal)

    @_same.register
    def _(self, ours: Ratio, theirs: Ratio) -> bool:
        mine, yours = ([f"\\frac{{{term}}}{{{each.terms[0]}}}" for term in each.terms[1:]] for each in (ours, theirs))
        return self._in_order(mine, yours)

    def _in_order(self, ours: Sequence[str], theirs: Sequence[str]) -> bool:
        return len(ours) == len(theirs) and all(map(self.equal, ours, theirs))


def _unnamed(values: list[Value], others: list[Value]) -> list[str]:
    if any(isinstance(each, Named) for each in others):
        return []
    return [each.value for each in values if isinstance(each, Named)]


def _renamed(text: str, old: str, new: str) -> str:
    return re.sub(rf"\\[A-Za-z]+|{old}", lambda match: new if match[0] == old else match[0], text)


def _paired(ours: Sequence[Any], theirs: Sequence[Any], same: Callable[[Any, Any], bool]) -> bool:
    """Whether each has a partner of its own, in any order."""
    unmatched = list(ours)
    if len(ours) != len(theirs):
        return False
    for item in theirs:
        partner = item if item in unmatched else next((each for each in unmatched if same(each, item)), None)
        if partner is None:
            return False
        unmatched.remove(partner)
    return True
