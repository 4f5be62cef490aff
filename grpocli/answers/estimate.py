"""Tell plainly different expressions apart in floating point, without the cost of parsing all of LaTeX.

This only ever rejects. It reads sums of products of numbers, π, i, letters, fractions and square roots, and
declines whatever else it meets or could read in two ways.
"""

import math
import re

from grpocli.answers.syntax import split

_MAX_LENGTH = 120
# Any values would do. d and e are left out, as they may be an operator and a constant.
_ATOMS = {"\\pi": math.pi, "i": 1j} | {letter: 1.1 + 0.037 * n for n, letter in enumerate("abckmnpqrstuvwxyz")}
_ARGUMENT = r"(\{(?:[^{}]|\{[^{}]*\})+\}|\d(?![\d.]))"
# A number or a fraction must come first, since 2 3 is two numbers and 2\frac{1}{2} is a sum.
_BASE = rf"^(\d+(?:\.\d+)?)|^\\frac{_ARGUMENT}{_ARGUMENT}|\\sqrt ?{_ARGUMENT}|(\\pi|[a-z])(?![A-Za-z])"
_FACTOR = re.compile(rf"(?:{_BASE})(?:\^(\d(?![\d.])|\{{[12]?\d\}}))? ?", re.ASCII)
_WORST_CANCELLATION, _TOLERANCE = 1e-3, 1e-3


def plainly_differ(first: str, second: str) -> bool:
    ours, theirs = estimate(first), estimate(second)
    return ours is not None and theirs is not None and abs(ours - theirs) > _TOLERANCE * (abs(ours) + abs(theirs))


def estimate(text: str) -> complex | None:
    """The value of normalised text at one fixed point, or None."""
    try:
        return _sum(f"{{{text}}}") if len(text) <= _MAX_LENGTH else None
    except (ArithmeticError, KeyError, ValueError):
        return None


def _sum(argument: str) -> complex:
    text = argument.removeprefix("{").removesuffix("}").strip()
    parts, signs = split(text if text.startswith("-") else f"+{text}", "[-+]")
    terms = [_product(part) * (-1 if sign == "-" else 1) for sign, part in zip(signs, parts[1:], strict=True)]
    if not terms or abs(sum(terms)) < _WORST_CANCELLATION * sum(map(abs, terms)):
        raise ValueError(text)
    return sum(terms)


def _product(text: str) -> complex:
    value: complex = 1
    for number, top, bottom, radicand, atom, exponent in _FACTOR.findall(text):
        if top:
            base = _sum(top) / _sum(bottom)
        elif radicand:
            base = math.sqrt(square.real if (square := _sum(radicand)).imag == 0 else math.nan)
        else:
            base = float(number) if number else _ATOMS[atom]
        value *= base ** int(exponent.strip("{}") or 1)
        if text != "0" and not 1e-100 < abs(value) < 1e100:
            raise OverflowError(text)
    if not text or _FACTOR.sub("", text):
        raise ValueError(text)
    return value
