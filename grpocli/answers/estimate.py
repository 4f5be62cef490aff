"""Tell plainly different expressions apart in floating point, without the cost of parsing all of LaTeX.

This only ever rejects. It reads sums of products of numbers, π, i, letters, fractions and square roots, and
declines whatever else it meets or could read in two ways.
"""

import math
import re
from collections import deque

from grpocli.answers.normalise import compact

_MAX_LENGTH = 120
_TOKEN = re.compile(r"\d+(?:\.\d+)?|\\?[A-Za-z]+|\S")
# Any values would do. d and e are left out, as they may be an operator and a constant.
_ATOMS = {"\\pi": math.pi, "i": 1j} | {letter: 1.1 + 0.037 * n for n, letter in enumerate("abckmnpqrstuvwxyz")}
_UNION_OR_MATRIX = re.compile(r"[(\[].*\\cup.*[)\]]|\\begin\{[pb]matrix\}(?!.*\\begin).*(?:\\\\|&).*matrix\}")
_WORST_CANCELLATION, _TOLERANCE = 1e-3, 1e-3


class _Declined(Exception):
    pass


def plainly_differ(first: str, second: str) -> bool:
    ours = estimate(first)
    theirs = estimate(second)
    if ours is not None and theirs is not None:
        return abs(ours - theirs) > _TOLERANCE * (abs(ours) + abs(theirs))
    if ours is None and theirs is None:
        return False
    return bool(_UNION_OR_MATRIX.fullmatch(compact(first if ours is None else second)))


def estimate(text: str) -> complex | None:
    """The value of normalised text at one fixed point, or None."""
    if len(text) > _MAX_LENGTH:
        return None
    tokens = deque([*_TOKEN.findall(text), ""])
    try:
        return _sum(tokens, end="")
    except (_Declined, ArithmeticError):
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _Declined


def _sum(tokens: deque[str], end: str) -> complex:
    terms: list[complex] = []
    while not terms or tokens[0] != end:
        sign = tokens.popleft() if tokens[0] in ("+", "-") else "+"
        terms.append(_product(tokens, end) * (-1 if sign == "-" else 1))
    tokens.popleft()
    _require(abs(total := sum(terms)) >= _WORST_CANCELLATION * sum(map(abs, terms)))
    return total


def _product(tokens: deque[str], end: str) -> complex:
    value = _power(tokens)
    while tokens[0] not in ("+", "-", end):
        # 2 3 is two numbers, and 2\frac{1}{2} is a sum.
        _require(not tokens[0][:1].isdigit() and tokens[0] != "\\frac")
        value = _in_range(value * _power(tokens))
    return value


def _power(tokens: deque[str]) -> complex:
    value = _in_range(_atom(tokens))
    if tokens[0] != "^":
        return value
    tokens.popleft()
    exponent = _argument(tokens)
    _require(exponent in range(1, 30))
    power = value ** int(exponent.real)
    _require(power or not value)  # an underflow
    return _in_range(power)


def _atom(tokens: deque[str]) -> complex:
    token = tokens.popleft()
    if token[:1].isdecimal():
        return float(token)
    if token == "\\frac":
        return _argument(tokens) / _argument(tokens)
    if token == "\\sqrt":
        radicand = _argument(tokens)
        _require(radicand.imag == 0 and radicand.real >= 0)
        return math.sqrt(radicand.real)
    _require(token in _ATOMS)
    return _ATOMS[token]


def _argument(tokens: deque[str]) -> complex:
    token = tokens.popleft()
    if token == "{":
        return _sum(tokens, end="}")
    _require(len(token) == 1 and token.isdecimal())
    return float(token)


def _in_range(value: complex) -> complex:
    _require(value == 0 or 1e-100 < abs(value) < 1e100)
    return value
