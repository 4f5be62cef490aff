"""Read a relation, or a set of real numbers written with intervals, inequalities or a set-builder."""

import re
from itertools import permutations
from typing import NamedTuple

from grpocli.answers.normalise import compact
from grpocli.answers.patterns import verbose
from grpocli.answers.syntax import OR, SIGNS, VARIABLE, Split, enclosed, items_of, split

_TURNED = {">": "<", "\\ge": "\\le"}
_LOWEST, _HIGHEST, _HOLE = "-\\infty", "\\infty", ")("

_SET_BUILDER = verbose(
    rf"""
    {VARIABLE} (?: \s? \\in \s? \\mathbb\{{R\}} )?      # x \in \mathbb{{R}} \mid x > 0
    \s? (?: \| | \\mid | : ) (?P<condition>.+)
    """
)
_MEMBERSHIP = verbose(rf"(?P<variable>{VARIABLE}) \s? \\in(?![a-z]) (?P<set>.+)")  # x \in [1, 2)
_SET_MINUS = r"\\setminus|\\backslash|-(?= ?\\\{)"  # as in \mathbb{R} - \{2\}
_UNION = rf"\\cup|{OR}"  # as in x < 1 or x > 3
_AND = r",|\\text\{ ?and ?\}| and "  # as in x > 1 and x < 3


class Interval(NamedTuple):
    """Two ends with their brackets, such as "(]". A point has equal ends, and ")(" makes it a hole in the set."""

    low: str
    high: str
    brackets: str
    variable: str = ""

    @property
    def is_hole(self) -> bool:
        return self.brackets == _HOLE


def read_relation(text: str) -> Split:
    """The sides and signs of an equation or inequality, turned round if it has > or ≥. Other text has none."""
    sides, signs = split(text, SIGNS)
    if signs and set(signs) <= _TURNED.keys():
        sides, signs = sides[::-1], [_TURNED[sign] for sign in reversed(signs)]
    is_plain = signs and all(sides) and set(signs) <= {"=", "<", "\\le", "\\ne"}
    return Split(sides, signs) if is_plain and len(items_of(text)) == 1 else Split([], [])


def read_reals(text: str) -> list[Interval]:
    """The intervals of a union, and its holes. There are none if the text is no such set."""
    whole, *removed_sets = split(text, _SET_MINUS).parts
    if any(enclosed(removed).brackets != "{}" for removed in removed_sets):
        return []
    brackets, inside = enclosed(whole)
    builder = _SET_BUILDER.fullmatch(inside) if brackets == "{}" else None
    parts = [_intersection(part) for part in items_of(builder["condition"] if builder else whole, _UNION)]
    pieces = [piece for part in parts for piece in part]
    variables = {piece.variable for piece in pieces} - {""}
    if not pieces or not all(parts) or len(variables) > 1:
        return []
    holes = [piece for piece in pieces if piece.is_hole]
    if holes and len(parts) > 1:
        return []  # another part may fill the hole
    holes += [_hole(point) for removed in removed_sets for point in items_of(enclosed(removed).inside)]
    variable = "" if builder else "".join(variables)  # a set-builder's letter is its own affair
    pieces = _merged([piece for piece in pieces if not piece.is_hole]) + holes
    return [piece._replace(variable=variable) for piece in pieces]


def _hole(point: str, variable: str = "") -> Interval:
    return Interval(point, point, _HOLE, variable)


def _merged(pieces: list[Interval]) -> list[Interval]:
    """Pieces that touch become one, with a hole where neither holds the point between them."""
    holes = []
    while touching := next(((left, right) for left, right in permutations(pieces, 2) if left.high == right.low), None):
        left, right = touching
        if left.brackets.endswith(")") and right.brackets.startswith("("):
            holes.append(_hole(left.high))
        pieces = [piece for piece in pieces if piece not in touching] + [_spanning(left, right)]
    return pieces + holes


def _spanning(left: Interval, right: Interval) -> Interval:
    return Interval(left.low, right.high, left.brackets[0] + right.brackets[1], left.variable)


def _intersection(text: str) -> list[Interval]:
    """The set left by bounds from either side and by excluded points, as in `x > 1 and x < 3` or `x > 0, x ≠ 1`."""
    conditions = [_condition(part) for part in items_of(text, _AND)]
    if len(conditions) == 1:
        return conditions[0]
    if not all(conditions):
        return []
    spans = [condition[0] for condition in conditions]
    holes = [piece for condition in conditions for piece in condition[1:]]
    if not all(piece.is_hole for piece in holes) or len({span.variable for span in spans}) != 1:
        return []
    bounded_below = [span for span in spans if span.low != _LOWEST]
    bounded_above = [span for span in spans if span.high != _HIGHEST]
    if len(bounded_below) > 1 or len(bounded_above) > 1:
        return []
    return [_spanning((bounded_below or spans)[0], (bounded_above or spans)[0]), *holes]


def _condition(text: str) -> list[Interval]:
    """The set that one interval, list of points or inequality gives."""
    member = _MEMBERSHIP.fullmatch(text)
    if member and "\\in " not in member["set"]:
        return [piece._replace(variable=member["variable"]) for piece in _condition(member["set"].strip())]
    if text == "\\mathbb{R}":
        return [Interval(_LOWEST, _HIGHEST, "()")]
    brackets, inside = enclosed(text)
    items = items_of(inside, ",")
    if brackets == "{}":
        return [Interval(point, point, "[]") for point in items]
    if brackets and len(items) == 2 and "=" not in inside:
        low, high = items
        return [_between(low, high, brackets)]
    return [] if member else _solved(*read_relation(text))


def _between(low: str, high: str, brackets: str, variable: str = "") -> Interval:
    return Interval(compact(low), compact(high).removeprefix("+"), brackets, variable)


def _solved(sides: list[str], signs: list[str]) -> list[Interval]:
    """The set that a relation gives, if its variable stands alone: `x < 3`, `1 ≤ x < 3`, `x = 2` or `x ≠ 2`."""
    match sides, signs:
        case [left, right], ["=" | "\\ne" as sign] if _is_variable(left) or _is_variable(right):
            variable, point = (left, right) if _is_variable(left) else (right, left)
            if sign == "=":
                return [Interval(point, point, "[]", variable)]
            return [Interval(_LOWEST, _HIGHEST, "()", variable), _hole(point, variable)]
        case [variable, high], [sign] if _is_variable(variable):
            return _solved([_LOWEST, variable, high], ["<", sign])
        case [low, variable], [sign] if _is_variable(variable):
            return _solved([low, variable, _HIGHEST], [sign, "<"])
        case [low, variable, high], ["<" | "\\le" as before, "<" | "\\le" as after] if _is_variable(variable):
            brackets = ("(" if before == "<" else "[") + (")" if after == "<" else "]")
            return [_between(low, high, brackets, variable)]
    return []


def _is_variable(text: str) -> bool:
    return bool(re.fullmatch(VARIABLE, text))
