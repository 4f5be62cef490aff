"""Read `x = 2 + 3 = 5` or `√2 ≈ 1.41` as names, a value, and links that must each agree with that value."""

import re
from collections.abc import Callable
from fractions import Fraction
from string import ascii_lowercase

from grpocli.answers.normalise import compact, unwrap_text
from grpocli.answers.numbers import exact_value
from grpocli.answers.syntax import enclosed, is_expression, items_of, letters_of
from grpocli.answers.units import split_unit
from grpocli.answers.vocabulary import is_qualifier, only_introduces, words_of

Same = Callable[[str, str], bool]  # reads its first text as an answer, and its second as a gold

_GREEK = (
    "(?:var)?(?i:alpha|(?:b|z|th)?eta|gamma|delta|epsilon|kappa|lambda|mu|nu|xi|rho|sigma|tau|phi|chi|psi|omega|ell)"
)
_OPERATORS = r"frac|sqrt|cdot|times|(?:tri)?angle|over(?:line|rightarrow)|vec|hat|bar|mathbb|sum|lim|max|min|gcd|det"
_NAME_COMMAND = re.compile(rf"\\(?:{_OPERATORS}|sin|cos|tan|cot|log|ln|to|infty|limits)(?![a-z])")
_SYMBOL = re.compile(r"[A-Za-z]'*|\\angle[A-Z\d ]*|\|?[A-Z]{2,3}\|?|\\frac\{d ?\w\}\{d ?\w\}")
# A subscript, or a function's argument.
_INDEX = re.compile(r"_(?:\w|\{[^{}]*\})|(?:(?<=[A-Zfgh'])(?:\^\{-1\})?|(?<=^[a-z])(?=\(-?[\w, ]+\)$))\([^()]*\)")
_NO_VARIABLE = re.compile(rf"\\(?!{_GREEK}|angle)[A-Za-z]+|[ei]")
_DECIMAL = re.compile(r"-?(?=\.?\d)(\d*)(?:\.(\d+))?((?:\\times|\\cdot)10\^.+|[eE][-+]?\d+)?")


def is_constant(text: str) -> bool:
    return not re.search("[A-Za-z]", _NO_VARIABLE.sub("", split_unit(text).amount))


def is_name(side: str, value: str, vouched: frozenset[str] | None) -> bool:
    """Whether `side = value` gives the value a name: a symbol, harmless words, or an expression such as m + n.

    As a gold, x + y = 5 is a line and no name.
    """
    plain = unwrap_text(side)
    lettered = _INDEX.sub("", re.sub(rf"\\{_GREEK}(?![a-z]) ?", lambda name: name[0][1], plain)).strip()
    if all(map(_SYMBOL.fullmatch, items_of(enclosed(lettered)[1]))) and lettered not in ("NO", "NOT"):
        return True
    bare = _NAME_COMMAND.sub(" ", lettered)
    words = words_of(re.sub("[A-Z]{2,}", "", bare))
    if any(map(is_qualifier, set(words_of(bare)) - {"least"})):
        return False
    if "\\text" in side or any(len(word) > 2 and word not in ascii_lowercase for word in words):
        return bool(re.fullmatch("[A-Za-z ]+", plain)) if vouched is None else only_introduces(bare, vouched)
    if is_constant(side) or not is_constant(value) or not re.fullmatch(r"[-+*/:^'|.,\w (){}\[\]]*[\w|')}\]]", bare):
        return False
    if len(letters_of(bare)) < 2 and plain.count("_") < 2:
        # 3x = 21 is yet to be solved, whereas sin θ or |z| may be what was asked for.
        return bool(re.fullmatch(r"(?:\\(?!frac|sqrt|log|ln)|\|.*\||[A-Z])[^-+]*", lettered))
    return value != "0" and not (vouched is None and re.search("[xyz]", bare) and re.search(r"[-+^]|xy", bare))


def in_full(text: str) -> str:
    """Beside another form of the same value, a percentage is only ever a share."""
    quantity = split_unit(text)
    return f"\\frac{{{quantity.amount}}}{{100}}" if quantity.share != 1 and quantity.scale == 1 else text


def rounds_to(exact: str, rounded: str, same: Same, vouched: frozenset[str] | None) -> bool:
    """To its last place; after a decimal point it may also be cut off there."""
    ours, theirs = split_unit(exact, vouched), split_unit(rounded, vouched)
    written = _DECIMAL.fullmatch(compact(theirs.amount).replace(",", ""))
    if not written or theirs.number is None or ours.conflicts_with(theirs):
        return False
    whole, places, power = written.groups("")
    step = Fraction(-1 if theirs.number < 0 else 1, 10 ** len(places)) * (exact_value(f"1{power}") or 1)
    step *= theirs.scale * theirs.share / ours.share
    digits = int(whole + places)
    offsets = [Fraction(1, 2), *([Fraction(0)] if places else [])]
    if ours.number is not None:
        return any((ours.number / step + offset) // 1 == digits for offset in offsets)
    if not is_expression(ours.amount) or max(abs(step), 1 / abs(step)) > 10**100:
        return False
    scaled = f"\\frac{{{step.denominator * ours.scale}}}{{{step.numerator}}} \\cdot ({ours.amount})"
    return any(same(f"\\lfloor {scaled} + {float(offset)} \\rfloor", str(digits)) for offset in offsets)


def is_long_decimal(text: str) -> bool:
    """Whether it is a decimal of three figures or more. Closing zeros are no figures, since 142.0 is a whole number."""
    amount = re.sub(r"(?<=\d) [A-Za-z ]+$", "", split_unit(text, None).amount)
    written = _DECIMAL.fullmatch(compact(amount).replace(",", ""))
    whole, places, _ = written.groups("") if written else ("", "", "")
    return bool(places.rstrip("0")) and len((whole + places).strip("0")) >= 3
