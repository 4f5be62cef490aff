"""Read a relation, or a set of real numbers written with intervals, inequalities or a set-builder."""

import re
from itertools import permutations
from typing import NamedTuple

from grpocli.answers.normalise import compact
from grpocli.answers.syntax import OR, SIGNS, VARIABLE, enclosed, items_of, split

_TURNED = {">": "<", "\\ge": "\\le"}
_BUILDER = re.compile(rf"({VARIABLE})(?: ?\\in ?\\mathbb\{{R\}})? ?(?:\||\\mid|:)(.+)")
_LOWEST, _HIGHEST, _HOLE = "-\\infty", "\\infty", ")("


class Interval(NamedTuple):
    """Two ends with their brackets, such as "(]". A point has equal ends, and ")(" makes it a hole in the set."""

    low: str
    high: str
    brackets: str
    variable: str = ""


def read_relation(text: str) -> tuple[list[str], list[str]]:
    """The sides and signs of an equation or inequality, turned round if it has > or ≥. Other text has none."""
    sides, signs = split(text, SIGNS)
    if signs and set(signs) <= _TURNED.keys():
        sides, signs = sides[::-1], [_TURNED[sign] for sign in reversed(signs)]
    is_plain = signs and all(sides) and set(signs) <= {"=", "<", "\\le", "\\ne"}
    return (sides, signs) if is_plain and len(items_of(text)) == 1 else ([], [])


def read_reals(text: str) -> list[Interval]:
    """The intervals of a union, and its holes. There are none if the text is no such set."""
    (whole, *removed), _ = split(text, r"\\setminus|\\backslash|-(?= ?\\\{)")
    brackets, inside = enclosed(whole)
    builder = _BUILDER.fullmatch(inside) if brackets == "{}" else None
    parts = [_intersection(part) for part in items_of(builder[2] if builder else whole, rf"\\cup|{OR}")]
    pieces = [piece for part in parts for piece in part]
    variables = {piece.variable for piece in pieces} - {""}
    if not pieces or not all(parts) or len(variables) > 1 or any(enclosed(part)[0] != "{}" for part in removed):
        return []
    if len(parts) > 1 and any(piece.brackets == _HOLE for piece in pieces):
        return []  # another part may fill the hole
    holes = [piece for piece in pieces if piece.brackets == _HOLE]
    holes += [Interval(point, point, _HOLE) for part in removed for point in items_of(enclosed(part)[1])]
    pieces = [piece for piece in pieces if piece not in holes]
    # Pieces that touch become one, with a hole where neither holds the point between them.
    while touching := next(((a, b) for a, b in permutations(pieces, 2) if a.high == b.low), None):
        left, right = touching
        holes += [Interval(left.high, left.high, _HOLE)] * (left.brackets[1] + right.brackets[0] == _HOLE)
        pieces = [each for each in pieces if each not in touching] + [_spanning(left, right)]
    return [piece._replace(variable="" if builder else "".join(variables)) for piece in pieces + holes]


def _spanning(left: Interval, right: Interval) -> Interval:
    return Interval(left.low, right.high, left.brackets[0] + right.brackets[1], left.variable)


def _intersection(text: str) -> list[Interval]:
    """Of bounds from either side and excluded points, as in `x > 1 and x < 3` or `x > 0, x \\ne 1`."""
    parts = [_condition(part) for part in items_of(text, r",|\\text\{ ?and ?\}| and ")]
    if len(parts) == 1:
        return parts[0]
    spans = [part[0] for part in parts if part and all(piece.brackets == _HOLE for piece in part[1:])]
    lows, highs = [each for each in spans if each.low != _LOWEST], [each for each in spans if each.high != _HIGHEST]
    if len(spans) < len(parts) or len({each.variable for each in spans}) != 1 or max(len(lows), len(highs)) > 1:
        return []
    return [_spanning((lows or spans)[0], (highs or spans)[0]), *(hole for part in parts for hole in part[1:])]


def _condition(text: str) -> list[Interval]:
    if (member := re.fullmatch(rf"({VARIABLE}) ?\\in(?![a-z])(.+)", text)) and "\\in " not in member[2]:
        return [piece._replace(variable=member[1]) for piece in _condition(member[2].strip())]
    brackets, inside = enclosed(f"({_LOWEST}, {_HIGHEST})" if text == "\\mathbb{R}" else text)
    ends = items_of(inside, ",")
    if brackets == "{}":
        return [Interval(point, point, "[]") for point in ends]
    if brackets and len(ends) == 2 and "=" not in inside:
        return [Interval(compact(ends[0]), compact(ends[1]).removeprefix("+"), brackets)]
    return [] if member else _solved(*read_relation(text))


def _solved(sides: list[str], signs: list[str]) -> list[Interval]:
    places = {2: [0, 1], 3: [1]}.get(len(sides), [])
    at = next((place for place in places if re.fullmatch(VARIABLE, sides[place])), None)
    if at is None or (len(signs) > 1 and not set(signs) <= {"<", "\\le"}):
        return []
    if signs == ["\\ne"]:
        return [Interval(_LOWEST, _HIGHEST, "()", sides[at]), Interval(sides[1 - at], sides[1 - at], _HOLE, sides[at])]
    if signs == ["="]:
        return [Interval(sides[1 - at], sides[1 - at], "[]", sides[at])]
    low, before = (sides[0], signs[0]) if at else (_LOWEST, "<")
    high, after = (sides[-1], signs[-1]) if at < len(signs) else (_HIGHEST, "<")
    brackets = "(["[before != "<"] + ")]"[after != "<"]
    return [Interval(compact(low), compact(high).removeprefix("+"), brackets, sides[at])]
