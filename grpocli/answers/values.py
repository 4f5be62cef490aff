"""What an answer can be read as. A value's parts stay text, and are read in turn when they are compared."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

from grpocli.answers.normalise import compact, unwrap_text
from grpocli.answers.numbers import exact_value, word_value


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
class Relation:
    sides: tuple[str, ...]
    signs: tuple[str, ...]  # =, <, \le or \ne: one written with > is turned round


@dataclass(frozen=True)
class Interval:
    low: str
    high: str
    brackets: str  # such as "(]"; a point has two equal ends


@dataclass(frozen=True)
class Reals:
    pieces: tuple[Interval, ...]
    holes: tuple[str, ...] = ()
    variable: str | None = None


@dataclass(frozen=True)
class Tuple:
    items: tuple[str, ...]


@dataclass(frozen=True)
class Collection:
    items: tuple[str, ...]  # in any order


@dataclass(frozen=True)
class Ratio:
    terms: tuple[str, ...]


@dataclass(frozen=True)
class Token:
    """A verdict, a choice, a time of day, a numeral in some base, or words. Equal ones share a meaning."""

    kind: str
    meanings: frozenset[str]


Value = Quantity | Relation | Reals | Tuple | Collection | Ratio | Token

_KINDS = {Relation: "a relation", Reals: "a set of reals", Ratio: "a ratio"}


def describe(value: Value) -> str:
    match value:
        case Quantity():
            what = "an expression" if value.number is None else f"the number {value.amount}"
            return " in ".join([what, *sorted(value.units)])
        case Tuple() | Collection():
            return f"a {type(value).__name__.lower()} of {len(value.items)}"
        case Token():
            return value.kind if value.kind == "words" else f"a {value.kind}"
    return _KINDS[type(value)]
