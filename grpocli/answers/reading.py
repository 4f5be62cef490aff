"""Read normalised text as the values that it can mean. What is not understood has no reading, and equals nothing."""

import re
from collections.abc import Iterator
from itertools import product

from grpocli.answers import prose
from grpocli.answers.chains import DENYING_NAME, Same, is_constant, read_chain
from grpocli.answers.normalise import compact, unwrap_text
from grpocli.answers.numbers import exact_value
from grpocli.answers.reals import read_reals, read_relation
from grpocli.answers.syntax import OR, SEPARATORS, SIGNS, enclosed, is_expression, items_of, split, without_commas
from grpocli.answers.units import Quantity, split_unit
from grpocli.answers.values import Collection, Named, Ratio, Token, Tuple, Value

_MATRIX = re.compile(r"\\begin\{[pb]matrix\}(.*)\\end\{[pb]matrix\}")
_ASIDE = re.compile(r"(?:\(\\text\{ ?or ?\}|\\text\{ ?\(or ?\}|\(or )(.*)\)$")
_LABEL = re.compile(r"([A-Z][a-z]{2,}(?: [A-Za-z]+){0,2}) ?: ?(.+)")
_MOST_SIGN_CHOICES = 4


def readings(text: str, same: Same, *, is_gold: bool, known_words: str = "") -> list[Value]:
    """`same` checks the links of a chain. `known_words` are the gold's, which vouch for an answer's nouns."""
    text = prose.without_clause(text)
    found: list[Value] = [*prose.read_tokens(text, is_gold=is_gold)]
    is_time = is_gold and any(isinstance(each, Token) and each.kind == "time" for each in found)
    names, forms = read_chain(text, same, is_gold)
    for plainer in _plainer_forms(text, same, is_gold, names, forms):
        found += readings(plainer, same, is_gold=is_gold, known_words=known_words)
    quantity = _quantity(text, is_gold, known_words)
    found += filter(None, (quantity, read_reals(text), read_relation(text), _named(text, names, forms)))
    found += _lists(text, is_gold)
    terms = items_of(text, ":")
    if len(terms) > 1 and not is_time and all(is_expression(term) and exact_value(term) != 0 for term in terms):
        found.append(Ratio(tuple(terms)))
        found += [Quantity(f"\\frac{{{terms[0]}}}{{{terms[1]}}}")] * (len(terms) == 2)
    return found


def _quantity(text: str, is_gold: bool, known_words: str) -> Quantity | None:
    quantity = split_unit(text, lenient=not is_gold, known_words=None if is_gold else known_words)
    if quantity.number is not None:
        return quantity
    amount = without_commas(quantity.amount)
    if not is_expression(amount) or prose.is_prose(text):
        return None
    return Quantity(amount, quantity.units, quantity.scale)


def _plainer_forms(text: str, same: Same, is_gold: bool, names: list[str], forms: list[str]) -> Iterator[str]:
    """Other texts that say the same, with less around the value."""
    if stated := prose.in_other_words(text, is_gold=is_gold):
        yield stated
    brackets, inside = enclosed(text)
    if brackets == "{}" and len(items_of(inside)) == 1 and not split(inside, SIGNS)[1]:
        yield inside
    either = items_of(_ASIDE.sub(r" or \1", text), OR)
    if len(either) == 2 and all(map(is_constant, either)) and same(either[0], either[1]):
        yield from either
    if not names:
        yield from forms
    elif len(names) == len(forms) == 1:  # (x, y) = (1, 2)
        parts, cells = (items_of(enclosed(side)[1]) for side in (names[0], forms[0]))
        if len(parts) == len(cells) > 1:
            yield f"({', '.join(map(' = '.join, zip(parts, cells, strict=True)))})"


def _named(text: str, names: list[str], forms: list[str]) -> Named | None:
    if names and not enclosed(names[0])[0]:
        name, value = unwrap_text(names[0]), " \\approx ".join(forms)  # whose links are known to hold
    elif label := _LABEL.fullmatch(unwrap_text(text)):
        name, value = label.groups()
    else:
        return None
    return None if DENYING_NAME.search(name) else Named(compact(name), value)


def _lists(text: str, is_gold: bool) -> Iterator[Value]:
    if matrix := _MATRIX.fullmatch(text):
        rows = [items_of(row, "&") for row in items_of(matrix[1], r"\\\\")]
        is_vector = len(rows) == 1 or all(len(row) == 1 for row in rows)
        yield Tuple(tuple(cell for row in rows for cell in (row if is_vector else [f"({', '.join(row)})"])))
        return
    if is_gold and ", " not in text and split_unit(text, lenient=False).number is not None:
        return  # its commas separate thousands
    brackets, inside = enclosed(re.sub(r"^\\langle(.*)\\rangle$", r"(\1)", text))
    parts, separators = split(inside, SEPARATORS)
    items = [part for part in parts if part and text != "\\emptyset"]
    members = [each for item in (items if brackets in ("", "{}") else [text]) for each in _with_each_sign(item)]
    if len(members) > 1 or text in ("\\emptyset", "\\{\\}", "\\{ \\}"):
        yield Collection(tuple(members))
    is_ordered = brackets in ("", "()") or (brackets == "[]" and len(items) > 2)
    if is_ordered and len(items) > 1 and not any("or" in each for each in separators):
        yield Tuple(_by_name(items))


def _with_each_sign(text: str) -> list[str]:
    """Several ± are independent, unless a ∓ ties them together."""
    first, *rest = re.split(r"\\(pm|mp)(?![a-z])", text)
    kinds, tails = rest[::2], rest[1::2]
    if len(kinds) > _MOST_SIGN_CHOICES:
        return [text]
    choices = list(product("+-", repeat=len(kinds)))
    if "mp" in kinds:
        choices = [tuple(pair[kind == "mp"] for kind in kinds) for pair in ("+-", "-+")]
    return [first + "".join(sign + tail for sign, tail in zip(signs, tails, strict=True)) for signs in choices]


def _by_name(items: list[str]) -> tuple[str, ...]:
    """`y = 2, x = 1` is the point (1, 2). Letters that are not neighbours give no order."""
    names = "".join(sorted(item[0] for item in items if re.match("[a-z] ?=", item)))
    return tuple(sorted(items) if len(names) == len(items) and names in "abcdefghijklmnopqrstuv xyz" else items)
