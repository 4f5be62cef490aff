"""Read a statement's notation as a value. What is not understood has no reading, and equals only its own text."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from grpocli.answers.numbers import exact_value
from grpocli.answers.patterns import verbose
from grpocli.answers.reals import read_reals, read_relation
from grpocli.answers.sides import GOLD, Side
from grpocli.answers.syntax import SEPARATORS, enclosed, is_expression, items_of, split, without_commas
from grpocli.answers.tokens import TIME, Token, is_prose, read_tokens
from grpocli.answers.units import Quantity, split_unit
from grpocli.answers.verdicts import answers_in_turn

_MATRIX = verbose(r"\\begin\{[pb]matrix\} (?P<rows>.*) \\end\{[pb]matrix\}")  # \begin{pmatrix} 1 \\ 2 \end{pmatrix}
_ANGLE_BRACKETS = verbose(r"^\\langle (.*) \\rangle$")  # \langle 1, 2 \rangle
_NAMED_COORDINATE = re.compile("(?P<name>[a-z]) ?=")  # the start of y = 2
_DOUBLE_SIGN = re.compile(r"\\(pm|mp)(?![a-z])")  # \pm
_EMPTY_SETS = ("\\emptyset", "\\{\\}", "\\{ \\}")
_NEIGHBOURING_LETTERS = "abcdefghijklmnopqrstuv xyz"  # w is left out, since it may come before x or after z
_MOST_DOUBLE_SIGNS = 4


class Items(NamedTuple):
    """Several texts, or the intervals of a set of reals. A ratio's are each term over the first."""

    kind: str  # in words, such as "a tuple of 3"
    items: Sequence[Any]
    is_ordered: bool = True
    signs: Sequence[str] = ()  # between the sides of a relation


Value = Quantity | Items | Token


@lru_cache(maxsize=4096)
def readings(text: str, side: Side) -> list[Value]:
    """The text's readings. There is at most one of each kind, so several mean that its notation has two meanings."""
    found: list[Value] = [*read_tokens(text, side)]
    is_time = side.is_gold and any(token.kind == TIME for token in found)
    if intervals := read_reals(text):
        found.append(Items("a set of reals", intervals, is_ordered=False))
    if (relation := read_relation(text)).parts:
        found.append(Items("a relation", relation.parts, signs=relation.separators))
    found += _as_lists(text, side)
    found += _as_quantity(text, side)
    if not is_time:
        found += _as_ratio(text)
    return found


def _as_quantity(text: str, side: Side) -> Iterator[Quantity]:
    quantity = split_unit(text, side)
    if quantity.number is not None:
        yield quantity
    elif is_expression(amount := without_commas(quantity.amount)) and not is_prose(text):
        yield Quantity(amount, quantity.units, quantity.scale)


def _as_ratio(text: str) -> Iterator[Value]:
    terms = items_of(text, ":")
    if len(terms) < 2 or not all(is_expression(term) and exact_value(term) != 0 for term in terms):
        return
    first, *others = terms
    yield Items("a ratio", [f"\\frac{{{term}}}{{{first}}}" for term in others])
    if len(others) == 1:
        yield Quantity(f"\\frac{{{first}}}{{{others[0]}}}")


def _as_lists(text: str, side: Side) -> Iterator[Items]:
    """A list is a collection in any order, a tuple, or both if it has no brackets to say which."""
    if matrix := _MATRIX.fullmatch(text):
        yield _matrix_as_tuple(matrix["rows"])
        return
    if side.is_gold and ", " not in text and split_unit(text, GOLD).number is not None:
        return  # its commas separate thousands
    brackets, inside = enclosed(_ANGLE_BRACKETS.sub(r"(\1)", text))
    parts, separators = split(inside, SEPARATORS)
    items = [] if text in _EMPTY_SETS else [part for part in parts if part]

    listed = items if brackets in ("", "{}") else [text]
    members = [member for item in listed for member in _with_each_sign(item)]
    if (len(members) > 1 and not answers_in_turn(members)) or text in _EMPTY_SETS:
        yield Items(f"a collection of {len(members)}", members, is_ordered=False)

    may_be_tuple = brackets in ("", "()") or (brackets == "[]" and len(items) > 2)
    if may_be_tuple and len(items) > 1 and not any("or" in separator for separator in separators):
        yield Items(f"a tuple of {len(items)}", _in_order_of_names(items))


def _matrix_as_tuple(text: str) -> Items:
    """A vector is the tuple of its cells, and any other matrix is the tuple of its rows."""
    rows = [items_of(row, "&") for row in items_of(text, r"\\\\")]
    is_vector = len(rows) == 1 or all(len(row) == 1 for row in rows)
    items = [cell for row in rows for cell in row] if is_vector else [f"({', '.join(row)})" for row in rows]
    return Items(f"a tuple of {len(items)}", items)


def _in_order_of_names(items: list[str]) -> list[str]:
    """`y = 2, x = 1` is the point (1, 2). Letters that are not neighbours give no order."""
    names = [named["name"] for item in items if (named := _NAMED_COORDINATE.match(item))]
    is_named = len(names) == len(items) and "".join(sorted(names)) in _NEIGHBOURING_LETTERS
    return sorted(items) if is_named else items


def _with_each_sign(text: str) -> list[str]:
    """The values that a text with ± stands for. Several ± are independent, unless a ∓ ties them together."""
    first, *rest = _DOUBLE_SIGN.split(text)
    commands, tails = rest[::2], rest[1::2]
    if len(commands) > _MOST_DOUBLE_SIGNS:
        return [text]
    choices: list[Sequence[str]]
    if "mp" in commands:
        upper, lower = {"pm": "+", "mp": "-"}, {"pm": "-", "mp": "+"}
        choices = [[signs[command] for command in commands] for signs in (upper, lower)]
    else:
        choices = list(product("+-", repeat=len(commands)))
    return [first + "".join(sign + tail for sign, tail in zip(signs, tails, strict=True)) for signs in choices]
