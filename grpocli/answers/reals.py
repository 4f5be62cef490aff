"""Read a set of real numbers, whether written with intervals, inequalities or a set-builder."""

import re
from dataclasses import replace

from grpocli.answers.normalise import compact
from grpocli.answers.syntax import OR, SIGNS, VARIABLE, enclosed, items_of, split
from grpocli.answers.values import Interval, Reals, Relation

_LOWEST, _HIGHEST = "-\\infty", "\\infty"
_LINE = Interval(_LOWEST, _HIGHEST, "()")
_TURNED = {">": "<", "\\ge": "\\le"}
_BUILDER = re.compile(rf"({VARIABLE})(?: ?\\in ?\\mathbb\{{R\}})? ?(?:\||\\mid|:)(.+)")


def read_relation(text: str) -> Relation | None:
    sides, signs = split(text, SIGNS)
    if signs and set(signs) <= _TURNED.keys():
        sides, signs = sides[::-1], [_TURNED[sign] for sign in reversed(signs)]
    is_plain = signs and all(sides) and set(signs) <= {"=", "<", "\\le", "\\ne"}
    return Relation(tuple(sides), tuple(signs)) if is_plain and len(items_of(text)) == 1 else None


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
    pieces, gaps = _joined([piece for part in found for piece in part.pieces])
    points = [point for _, listed in holes for point in items_of(listed)]
    return Reals(pieces, (*found[0].holes, *gaps, *points), None if builder else next(iter(variables), None))


def _intersection(text: str) -> Reals | None:
    """Of bounds from either side and excluded points, as in `x > 1 and x < 3` or `x > 0, x \\ne 1`."""
    parts = [_condition(part) for part in items_of(text, r",|\\text\{ ?and ?\}| and ")]
    found = [part for part in parts if part]
    if len(parts) == 1 or len(found) < len(parts) or not found:
        return parts[0] if len(parts) == 1 else None
    if len({part.variable for part in found}) > 1 or any(len(part.pieces) != 1 for part in found):
        return None
    lows = [part.pieces[0] for part in found if part.pieces[0].low != _LOWEST] or [_LINE]
    highs = [part.pieces[0] for part in found if part.pieces[0].high != _HIGHEST] or [_LINE]
    if len(lows) > 1 or len(highs) > 1:
        return None
    piece = Interval(lows[0].low, highs[0].high, lows[0].brackets[0] + highs[0].brackets[1])
    return Reals((piece,), tuple(hole for part in found for hole in part.holes), found[0].variable)


def _condition(text: str) -> Reals | None:
    if member := re.fullmatch(rf"({VARIABLE}) ?\\in(?![a-z])(.+)", text):
        inner = _condition(member[2].strip()) if "\\in " not in member[2] else None
        return replace(inner, variable=member[1]) if inner else None
    if text == "\\mathbb{R}":
        return Reals((_LINE,))
    brackets, inside = enclosed(text)
    ends = items_of(inside, ",")
    if brackets == "{}":
        return Reals(tuple(Interval(point, point, "[]") for point in ends))
    if brackets and len(ends) == 2 and "=" not in inside:
        return Reals((_interval(ends[0], ends[1], brackets),))
    relation = read_relation(text)
    return _solved(relation) if relation else None


def _solved(relation: Relation) -> Reals | None:
    sides, signs = relation.sides, relation.signs
    places = [1] if len(sides) == 3 else [0, 1] if len(sides) == 2 else []
    at = next((place for place in places if re.fullmatch(VARIABLE, sides[place])), None)
    if at is None:
        return None
    if signs == ("\\ne",):
        return Reals((_LINE,), (sides[1 - at],), sides[at])
    if signs == ("=",):
        return Reals((Interval(sides[1 - at], sides[1 - at], "[]"),), (), sides[at])
    if not set(signs) <= {"<", "\\le"}:
        return None
    low, before = (sides[0], signs[0]) if at else (_LOWEST, "<")
    high, after = (sides[-1], signs[-1]) if at < len(signs) else (_HIGHEST, "<")
    return Reals((_interval(low, high, "(["[before != "<"] + ")]"[after != "<"]),), (), sides[at])


def _interval(low: str, high: str, brackets: str) -> Interval:
    return Interval(compact(low), compact(high).removeprefix("+"), brackets)


def _joined(pieces: list[Interval]) -> tuple[tuple[Interval, ...], list[str]]:
    """Pieces that touch become one, with a hole where neither holds the point between them."""
    holes = []
    for left in list(pieces):
        right = next((each for each in pieces if each is not left and each.low == left.high), None)
        if right and left in pieces:
            holes += [left.high] if left.brackets[1] + right.brackets[0] == ")(" else []
            both = Interval(left.low, right.high, left.brackets[0] + right.brackets[1])
            rest, more = _joined([both, *(each for each in pieces if each is not left and each is not right)])
            return rest, holes + more
    return tuple(pieces), holes
