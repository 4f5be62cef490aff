"""Read a statement's notation as a value. What is not understood has no reading, and equals only its own text."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

from grpocli.answers.numbers import exact_value
from grpocli.answers.prose import Token, is_prose, read_tokens
from grpocli.answers.reals import read_reals, read_relation
from grpocli.answers.syntax import SEPARATORS, enclosed, is_expression, items_of, split, without_commas
from grpocli.answers.units import Quantity, split_unit

_MATRIX = re.compile(r"\\begin\{[pb]matrix\}(.*)\\end\{[pb]matrix\}")
_MOST_SIGN_CHOICES = 4


class Items(NamedTuple):
    """Several texts, or the intervals of a set of reals. A ratio's are each term over the first."""

    kind: str  # in words, such as "a tuple of 3"
    items: Sequence[Any]
    is_ordered: bool = True
    signs: Sequence[str] = ()  # between the sides of a relation


Value = Quantity | Items | Token


@lru_cache(maxsize=4096)
def readings(text: str, vouched: frozenset[str] | None) -> list[Value]:
    """At most one of each kind, so there are several only where notation has two meanings. A gold has no `vouched`."""
    is_gold = vouched is None
    found: list[Value] = [*read_tokens(text, is_gold=is_gold)]
    is_time = is_gold and any(each.kind == "a time" for each in found)
    sides, signs = read_relation(text)
    several = Items("a set of reals", read_reals(text), is_ordered=False), Items("a relation", sides, signs=signs)
    found += [*(each for each in several if each.items), *_lists(text, is_gold)]
    quantity = split_unit(text, vouched)
    if quantity.number is not None:
        found.append(quantity)
    elif is_expression(amount := without_commas(quantity.amount)) and not is_prose(text):
        found.append(Quantity(amount, quantity.units, quantity.scale))
    terms = items_of(text, ":")
    if len(terms) > 1 and not is_time and all(is_expression(term) and exact_value(term) != 0 for term in terms):
        found.append(Items("a ratio", [f"\\frac{{{term}}}{{{terms[0]}}}" for term in terms[1:]]))
        found += [Quantity(f"\\frac{{{terms[0]}}}{{{terms[1]}}}")] * (len(terms) == 2)
    return found


def _lists(text: str, is_gold: bool) -> Iterator[Value]:
    if matrix := _MATRIX.fullmatch(text):
        rows = [items_of(row, "&") for row in items_of(matrix[1], r"\\\\")]
        is_vector = len(rows) == 1 or all(len(row) == 1 for row in rows)
        cells = [cell for row in rows for cell in (row if is_vector else [f"({', '.join(row)})"])]
        yield Items(f"a tuple of {len(cells)}", cells)
        return
    if is_gold and ", " not in text and split_unit(text, None).number is not None:
        return  # its commas separate thousands
    brackets, inside = enclosed(re.sub(r"^\\langle(.*)\\rangle$", r"(\1)", text))
    parts, separators = split(inside, SEPARATORS)
    items = [part for part in parts if part and text != "\\emptyset"]
    members = [each for item in (items if brackets in ("", "{}") else [text]) for each in _with_each_sign(item)]
    if len(members) > 1 or text in ("\\emptyset", "\\{\\}", "\\{ \\}"):
        yield Items(f"a collection of {len(members)}", members, is_ordered=False)
    is_ordered = brackets in ("", "()") or (brackets == "[]" and len(items) > 2)
    if is_ordered and len(items) > 1 and not any("or" in each for each in separators):
        # `y = 2, x = 1` is the point (1, 2). Letters that are not neighbours give no order.
        names = "".join(sorted(item[0] for item in items if re.match("[a-z] ?=", item)))
        is_named = len(names) == len(items) and names in "abcdefghijklmnopqrstuv xyz"
        yield Items(f"a tuple of {len(items)}", sorted(items) if is_named else items)


def _with_each_sign(text: str) -> list[str]:
    """Several ± are independent, unless a ∓ ties them together."""
    first, *rest = re.split(r"\\(pm|mp)(?![a-z])", text)
    kinds, tails = rest[::2], rest[1::2]
    if len(kinds) > _MOST_SIGN_CHOICES:
        return [text]
    tied = ([pair[kind == "mp"] for kind in kinds] for pair in ("+-", "-+"))
    choices = tied if "mp" in kinds else product("+-", repeat=len(kinds))
    return [first + "".join(sign + tail for sign, tail in zip(signs, tails, strict=True)) for signs in choices]
