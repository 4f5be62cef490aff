"""What an answer can be read as. A value's parts stay text, and are read in turn when they are compared."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Literal

from grpocli.answers.normalise import compact, unwrap_text
from grpocli.answers.numbers import exact_value, word_value
from grpocli.answers.reals import Reals, Relation


@dataclass(frozen=True)
class Quantity:
    """A number or an expression, with what it measures or counts."""

    amount: str
    units: frozenset[str] = frozenset()  # at most one measure and one noun, and their adjectives
    scale: int = 1  # from a word such as "million"

    @cached_property
    def number(self) -> Fraction | None:
        """Its exact value, if the amount is one number in digits or words."""
        if re.search(r"e [-+]", self.amount):
            return None  # 2e - 1 is Euler's number, not 0.2
        value = exact_value(compact(self.amount))
        value = word_value(unwrap_text(self.amount)) if value is None else value
        return None if value is None else value * self.scale

    @property
    def share(self) -> Fraction:
        return Fraction(1, 100 if "percent" in self.units else 1)

    def conflicts_with(self, other: "Quantity") -> bool:
        return not (self.units <= other.units or other.units <= self.units)


@dataclass(frozen=True)
class Items:
    """Several values. Those of a collection are in any order, and a ratio's are each term over the first."""

    kind: Literal["tuple", "collection", "ratio"]
    items: tuple[str, ...]


@dataclass(frozen=True)
class Token:
    """A verdict, a choice, a time of day, a numeral in some base, or words. Equal ones share a meaning."""

    kind: str
    meanings: set[str]


Value = Quantity | Relation | Reals | Items | Token


def describe(value: Value) -> str:
    match value:
        case Quantity():
            what = "an expression" if value.number is None else f"the number {value.amount}"
            return " in ".join([what, *sorted(value.units)])
        case Items():
            return "a ratio" if value.kind == "ratio" else f"a {value.kind} of {len(value.items)}"
        case Token():
            return value.kind if value.kind == "words" else f"a {value.kind}"
    return "a relation" if isinstance(value, Relation) else "a set of reals"
