"""Decide whether an answer equals a gold one: settle what each claims, then compare the readings of one type."""

import re
from collections.abc import Callable, Sequence
from functools import cache

from grpocli.answers.chains import is_long_decimal
from grpocli.answers.claims import Claim, canonical, in_golds_letters, settle, vouched_words
from grpocli.answers.clauses import domains_agree
from grpocli.answers.normalise import compact
from grpocli.answers.prose import Token
from grpocli.answers.reading import Items, Value, readings
from grpocli.answers.reals import Interval
from grpocli.answers.syntax import VARIABLE, letters_of
from grpocli.answers.units import Quantity, split_unit

Algebra = Callable[[str, str], bool]  # (answer, gold), both normalised

MAX_ANSWER_LENGTH = 2000
_DEEPEST = 12  # values within values
_POWER = re.compile(r"(?:[-+*/]|\\times|\\cdot)? ?\d+\^(?!\{?1\b)(?:\d|\{\d+\})")  # 2^{10} - 1 is a closed form
_OPERATION = re.compile(r"[\d)}] ?(?:[-+*/(]|\\(?:times|cdot|div))|\\(?:int|sum|prod|lim)(?![a-z])")


def matches_any(answer: str, golds: Sequence[str], algebra: Algebra) -> bool:
    if len(answer) > MAX_ANSWER_LENGTH or not (answer := canonical(answer)):
        return False
    alternatives = [canonical(gold) for gold in golds if len(gold) <= MAX_ANSWER_LENGTH]
    return answer in alternatives or any(Comparison(algebra, answer, gold).holds() for gold in alternatives)


def exact_match(answer: str, golds: Sequence[str]) -> bool | None:
    """The verdict of the exact rules alone; None where it takes algebra."""

    def no_algebra(answer: str, gold: str) -> bool:
        raise NotImplementedError

    try:
        return matches_any(answer, golds, no_algebra)
    except NotImplementedError:
        return None


class Comparison:
    """Compares one answer with one gold, and in turn the values within them."""

    def __init__(self, algebra: Algebra, answer: str, gold: str) -> None:
        self._algebra, self._answer, self._gold, self._depth = algebra, answer, gold, 0
        self._vouched = vouched = vouched_words(answer, gold)
        self.settle = cache(lambda text, is_gold: settle(text, self.equal, None if is_gold else vouched))
        self.read = lambda text, is_gold: readings(text, None if is_gold else vouched)

    def holds(self) -> bool:
        return not self.is_unworked() and self.equal(self._answer, self._gold)

    def is_unworked(self) -> bool:
        """Whether the answer stops short of the gold's number. Paid for that, a model learns to copy the question."""
        ours, theirs = self.settle(self._answer, False), self.settle(self._gold, True)
        if not _OPERATION.search(_POWER.sub("n", ours.value or ours.statement)) or ours.rounded:
            return False
        forms = [ours.value, *ours.statement.split("=")]
        is_worked = any(split_unit(form.strip(), self._vouched).number is not None for form in forms)
        return not is_worked and split_unit(theirs.value or theirs.statement, None).number is not None

    def equal(self, answer: str, gold: str) -> bool:
        if compact(answer) == compact(gold):
            return True
        if answer.isdecimal() and gold.isdecimal():
            return int(answer) == int(gold)
        if self._depth == _DEEPEST:
            return False
        self._depth += 1
        theirs = self.settle(gold, True)
        is_equal = self._same_claim(in_golds_letters(self.settle(answer, False), theirs), theirs)
        self._depth -= 1
        return is_equal

    def _same_claim(self, ours: Claim, theirs: Claim) -> bool:
        if not domains_agree(ours.statement, ours.clause, theirs.statement, theirs.clause):
            return False
        if not ours.name or ours.name != theirs.name:
            pairs = [(a, b) for a in self.read(ours.statement, False) for b in self.read(theirs.statement, True)]
            if compact(ours.statement) == compact(theirs.statement) or any(self._same(a, b) for a, b in pairs):
                return True
            if (ours.name and theirs.name) or not (ours.value or theirs.value):
                return False
        forms = (theirs.value or theirs.statement, *theirs.other_forms)
        if any(self.equal(ours.value or ours.statement, form) for form in forms):
            return True
        return bool(ours.rounded) and is_long_decimal(forms[0]) and self.equal(ours.rounded, forms[0])

    def _same(self, ours: Value | Interval | str, theirs: Value | Interval | str) -> bool:
        match ours, theirs:
            case Token(), Token():
                return ours.kind == theirs.kind and bool(ours.meanings & theirs.meanings)
            case Quantity(), Quantity():
                return self._same_quantity(ours, theirs)
            case Interval(), Interval():
                is_alike = ours.brackets == theirs.brackets and len({ours.variable, theirs.variable} - {""}) < 2
                return is_alike and self.equal(ours.low, theirs.low) and self.equal(ours.high, theirs.high)
            case Items(), Items() if (ours.kind, ours.signs) == (theirs.kind, theirs.signs):
                is_paired = len(ours.items) == len(theirs.items) and self._same_items(ours, theirs)
                return is_paired or (len(ours.signs) == 1 and self._same_relation(ours, theirs))
            case str(), str():
                return self.equal(ours, theirs)
        return False

    def _same_quantity(self, ours: Quantity, theirs: Quantity) -> bool:
        both = (ours, theirs)
        in_radians = [each.units <= {"radian"} and "\\pi" in each.amount for each in both]
        converts = any(in_radians) and any(each.units == {"degree"} for each in both)
        if ours.conflicts_with(theirs) and not converts:
            return False
        if ours.number is not None and theirs.number is not None:
            # 37% answers both "what percentage?" (37) and "what share?" (0.37).
            return ours.number == theirs.number or ours.number * ours.share == theirs.number * theirs.share
        texts = [each.amount if each.scale == 1 else f"{each.scale} \\cdot ({each.amount})" for each in both]
        if converts:
            texts[in_radians[0]] = f"\\frac{{({texts[in_radians[0]]}) \\pi}}{{180}}"
        return compact(texts[0]) == compact(texts[1]) or self._algebra(*texts)

    def _same_items(self, ours: Items, theirs: Items) -> bool:
        """Whether each item has a partner of its own, which in an ordered value is the next in line."""
        unmatched = list(ours.items)
        for item in theirs.items:
            candidates = unmatched[:1] if ours.is_ordered else sorted(unmatched, key=lambda each: each != item)
            if (partner := next((each for each in candidates if self._same(each, item)), None)) is None:
                return False
            unmatched.remove(partner)
        return True

    def _same_relation(self, ours: Items, theirs: Items) -> bool:
        # 3x = 21 is still the question, where the gold is x = 7.
        is_solved = len(letters_of(" ".join(theirs.items))) < 2 and any(re.fullmatch(VARIABLE, s) for s in theirs.items)
        is_formula = all(any(isinstance(each, Quantity) for each in self.read(side, False)) for side in ours.items)
        relations = (f" {each.signs[0]} ".join(each.items) for each in (ours, theirs))
        return is_formula and not is_solved and self._algebra(*relations)
