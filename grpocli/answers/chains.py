"""Read `x = 2 + 3 = 5` or `√2 ≈ 1.41` as names and the forms of one value. Every link of an answer must hold."""

import re
from collections.abc import Callable
from fractions import Fraction

from grpocli.answers.normalise import compact, unwrap_text
from grpocli.answers.numbers import exact_value
from grpocli.answers.syntax import SIGNS, VARIABLE, enclosed, is_expression, items_of, split, without_commas
from grpocli.answers.units import split_unit

Same = Callable[[str, str], bool]

DENYING_NAME = re.compile(r"(?i)\b(?:not|no|never|wrong|incorrect|false|maybe|guess)\b")
_NAME = re.compile(
    rf"{VARIABLE}'*(?:\([\w, \\]+\))?|\\angle[A-Z\d_{{}} ]+|[A-Z]{{2,3}}|[A-Za-z]{{3,}}(?: [A-Za-z]+){{0,2}}"
)
_NO_VARIABLE = re.compile(r"\\(?!alpha|beta|gamma|theta|lambda|mu|phi|omega|angle)[A-Za-z]+|[ei]")
_DECIMAL = re.compile(r"-?(?=\.?\d)(\d*)(?:\.(\d+))?((?:\\times|\\cdot)10\^.+|[eE][-+]?\d+)?")


def is_constant(text: str) -> bool:
    return not re.search("[A-Za-z]", _NO_VARIABLE.sub("", split_unit(text, lenient=True).amount))


def read_chain(text: str, same: Same, is_gold: bool) -> tuple[list[str], list[str]]:
    """The names and the forms; none of either for anything else, or where a link fails."""
    sides, signs = split(text, SIGNS)
    is_chain = signs and set(signs) <= {"=", "\\approx"} and all(sides[1:]) and not DENYING_NAME.search(sides[0])
    if not is_chain or len(items_of(without_commas(text))) > 1:
        return [], []
    count = next(at for at, side in enumerate(sides) if at == len(signs) or not _is_name(side))
    names = [side for side in sides[:count] if side]
    if not count and not is_gold and not is_constant(sides[0]) and is_constant(sides[1]):
        count = 1  # m + n = 12 states 12, though as a gold it would be a line
    forms = sides[count:]
    if is_gold and all(map(is_constant, forms)):
        return names, forms
    links = zip(forms, signs[count:], forms[1:], strict=False)
    holds = all(same(left, right) or (sign != "=" and _rounds_to(left, right, same)) for left, sign, right in links)
    return (names, forms) if holds else ([], [])


def _is_name(side: str) -> bool:
    parts = items_of(enclosed(unwrap_text(side))[1])
    return all(map(_NAME.fullmatch, parts)) and not re.match(r"\\(?:max|min|gcd|lcm|sin|cos|tan|log|ln|sqrt|exp)", side)


def _rounds_to(exact: str, rounded: str, same: Same) -> bool:
    """To its last place; after a decimal point it may also be cut off there."""
    ours, theirs = (split_unit(text, lenient=True) for text in (exact, rounded))
    written = _DECIMAL.fullmatch(compact(theirs.amount).replace(",", ""))
    if not written or theirs.number is None or (ours.number is None and not is_expression(ours.amount)):
        return False
    whole, places, power = written.groups("")
    unit = Fraction(-1 if theirs.number < 0 else 1, 10 ** len(places)) * (exact_value(f"1{power}") or 1)
    unit /= 100 if "percent" in theirs.units - ours.units else 1
    digits = int(whole + places)
    offsets = [Fraction(1, 2), *([Fraction(0)] if places else [])]
    if ours.number is not None:
        return any((ours.number / ours.scale / unit + offset) // 1 == digits for offset in offsets)
    scaled = f"\\frac{{{unit.denominator}}}{{{unit.numerator}}} \\cdot ({ours.amount})"
    return any(same(f"\\lfloor {scaled} + {float(offset)} \\rfloor", str(digits)) for offset in offsets)
