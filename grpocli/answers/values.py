"""What an answer can be read as. A value's parts stay text, and are read in turn when they are compared."""

from dataclasses import dataclass

from grpocli.answers.units import Quantity


@dataclass(frozen=True)
class Named:
    name: str  # as in x, f(n) or Maximum
    value: str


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


Value = Quantity | Named | Relation | Reals | Tuple | Collection | Ratio | Token

_KINDS = {Named: "a named value", Relation: "a relation", Reals: "a set of reals", Ratio: "a ratio"}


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
