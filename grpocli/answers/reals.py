"""Read a relation, or a set of real numbers written with intervals, inequalities or a set-builder."""

import re
from itertools import permutations
from typing import NamedTuple

from grpocli.answers.normalise import compact
from grpocli.answers.syntax import OR, SIGNS, VARIABLE, enclosed, items_of, split


class Relation(NamedTuple):
    """An equation or inequality, turned round if it was written with > or ≥."""

    sides: list[str]
    signs: list[str]


class Interval(NamedTuple):
    """Two ends with their brackets, such as "(]". A point has equal ends."""

    low: str = "-\\infty"
    high: str = "\\infty"
    brackets: str = "()"


class Reals(NamedTuple):
    """A union of intervals, less some points."""

    pieces: list[Interval]
    holes: tuple[str, ...] = ()
    variable: str | None = None


_LINE = Interval()
_TURNED = {">": "<", "\\ge": "\\le"}
_BUILDER = re.compile(rf"({VARIABLE})(?: ?\\in ?\\mathbb\{{R\}})? ?(?:\||\\mid|:)(.+)")


def read_relation(text: str) -> Relation | None:
    sides, signs = split(text, SIGNS)
    if signs and set(signs) <= _TURNED.keys():
        sides, signs = sides[::-1], [_TURNED[sign] for sign in reversed(signs)]
    is_plain = signs and all(sides) and set(signs) <= {"=", "<", "\\le", "\\ne"}
    return Relation(sides, signs) if is_plain and len(items_of(text)) == 1 else None


def read_reals(text: str) -> Reals | None:
    (whole, *removed), _ = split(text, r"\\setminus|\\backslash|-(?= ?\\\{)")
    holes = [enclosed(part) for part in removed]
    brackets, inside = enclosed(whole)
    builder = _BUILDER.fullmatch(inside) if brackets == "{}" else None
    parts = [_intersection(part) for part in items_of(builder[2] if builder else whole, rf"\\cup|{OR}")]
    found = [part for part in parts if part]
    variables = {part.variable for part in found} - {None}
    if not found or len(found) < len(parts) or len(variables) > 1 or any(kind != "{}" for kind, _ in holes):
        return None
    if len(found) > 1 and any(part.holes for part in found):
        return None  # another part may fill the hole
    pieces = [piece for part in found for piece in part.pieces]
    points = [*found[0].holes, *(point for _, listed in holes for point in items_of(listed))]
    # Pieces that touch become one, with a hole where neither holds the point between them.
    while touching := next(((a, b) for a, b in permutations(pieces, 2) if a.high == b.low), None):
        left, right = touching
        points += [left.high] if left.brackets[1] + right.brackets[0] == ")(" else []
        pieces = [each for each in pieces if each not in touching] + [_spanning(left, right)]
    return Reals(pieces, tuple(points), None if builder else next(iter(variables), None))


def _spanning(left: Interval, right: Interval) -> Interval:
    return Interval(left.low, right.high, left.brackets[0] + right.brackets[1])


def _intersection(text: str) -> Reals | None:
    """Of bounds from either side and excluded points, as in `x > 1 and x < 3` or `x > 0, x \\ne 1`."""
    parts = [_condition(part) for part in items_of(text, r",|\\text\{ ?and ?\}| and ")]
    if len(parts) == 1:
        return parts[0]
    found = [part for part in parts if part and len(part.pieces) == 1]
    lows = [part.pieces[0] for part in found if part.pieces[0].low != _LINE.low] or [_LINE]
    highs = [part.pieces[0] for part in found if part.pieces[0].high != _LINE.high] or [_LINE]
    if len(found) < len(parts) or len({part.variable for part in found}) != 1 or len(lows + highs) > 2:
        return None
    return Reals([_spanning(*lows, *highs)], tuple(hole for part in found for hole in part.holes), found[0].variable)


def _condition(text: str) -> Reals | None:
    if member := re.fullmatch(rf"({VARIABLE}) ?\\in(?![a-z])(.+)", text):
        inner = _condition(member[2].strip()) if "\\in " not in member[2] else None
        return inner and inner._replace(variable=member[1])
    if text == "\\mathbb{R}":
        return Reals([_LINE])
    brackets, inside = enclosed(text)
    ends = items_of(inside, ",")
    if brackets == "{}":
        return Reals([Interval(point, point, "[]") for point in ends])
    if brackets and len(ends) == 2 and "=" not in inside:
        return Reals([_interval(ends[0], ends[1], brackets)])
    relation = read_relation(text)
    return relation and _solved(*relation)


def _solved(sides: list[str], signs: list[str]) -> Reals | None:
    places = [1] if len(sides) == 3 else [0, 1] if len(sides) == 2 else []
    at = next((place for place in places if re.fullmatch(VARIABLE, sides[place])), None)
    if at is None or (len(signs) > 1 and not set(signs) <= {"<", "\\le"}):
        return None
    if signs == ["\\ne"]:
        return Reals([_LINE], (sides[1 - at],), sides[at])
    if signs == ["="]:
        return Reals([Interval(sides[1 - at], sides[1 - at], "[]")], (), sides[at])
    low, before = (sides[0], signs[0]) if at else (_LINE.low, "<")
    high, after = (sides[-1], signs[-1]) if at < len(signs) else (_LINE.high, "<")
    return Reals([_interval(low, high, "(["[before != "<"] + ")]"[after != "<"])], (), sides[at])


def _interval(low: str, high: str, brackets: str) -> Interval:
    return Interval(compact(low), compact(high).removeprefix("+"), brackets)
