"""Symbolic comparison through math-verify. It can run for ever, so only worker processes import this."""

import logging
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, _Latex2Sympy, latex2sympy
from math_verify import verify

from grpocli.answers.syntax import rewritten

# Unit stripping is off, since it reads 5m as 5 and 2ab as 2.
_SPELLING = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
_READING = ConversionConfig(lowercase_symbols=False)
_REWRITES = {
    # The parser takes any integer beside a rational for a mixed number, so 2(3) would be 5.
    r"((?<![\w^.])\d+|\)) ?(?=[(\[][\d\\]|\\(?:binom|sqrt|lfloor|lceil|log|ln|sin|cos|tan|gcd))": r"\1 \\cdot ",
    # It reads the e of 1.5e-3 as Euler's. Only a form such as 2e-1 may really mean that.
    r"(?<![\w.])(\d*\.\d+|1|\d+(?=[eE]\d))[eE]([-+]?\d+)": r"(\1 \\cdot 10^{\2})",
    # It drops a degree sign, and finds any two letters coprime, so their gcd gets a name of no meaning.
    r"([\d.]+|[a-z])\^\\circ": r"(\\frac{\1 \\pi}{180})",
    r"\\(?:operatorname\{)?gcd\}?(?= ?\([^()]*[a-z])": "f_{901}",
    r"\\(?:operatorname\{)?lcm\}?(?= ?\([^()]*[a-z])": "f_{902}",
    # It takes these letters for a function that swallows what follows, and drops primes and a power of T.
    r"\\gamma": r"\\omicron",
    r"\\Gamma(?! ?\()": r"\\Omicron",
    r"(?<=[A-Za-z])(?:'|\^\{?\\prime\}?)": "_{903}",
    r"\^(?:T|\{T\})": "^{(T)}",
}
_DIGITS = 1500  # to which two values must agree before algebra is asked

# The stock reader makes floats, which math-verify rounds to six places, and makes them with sympify.
_Latex2Sympy.parse_number = lambda _, text: sympy.Rational(Fraction(text.replace(",", "")))
# It warns that its own alarm is off; the worker's CPU limit replaces that.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def symbolically_equal(answer: str, gold: str) -> bool:
    """Of two expressions, or of two relations with one sign."""
    try:
        ours, theirs = _parse(answer), _parse(gold)
        if all(isinstance(each, sympy.Expr) and not each.is_Matrix for each in (ours, theirs)):
            return _same_expression(ours, theirs)
        if isinstance(ours, sympy.Rel) and type(ours) is type(theirs):
            factor = sympy.simplify((ours.lhs - ours.rhs) / (theirs.lhs - theirs.rhs))
            is_symmetric = isinstance(ours, sympy.Eq | sympy.Ne)
            return bool(factor.is_number and factor.is_finite and (factor != 0 if is_symmetric else factor.is_positive))
        return False
    except (MemoryError, OverflowError, RecursionError):
        raise
    except Exception:  # the parser raises bare ones for what it does not understand, and that is never rewarded
        return False


@lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    parsed = latex2sympy(rewritten(latex, _REWRITES), normalization_config=_SPELLING, conversion_config=_READING)
    # The parser leaves i a mere letter.
    unified = {s: sympy.I if str(s) == "i" else sympy.Symbol(str(s), real=True) for s in parsed.free_symbols}
    with sympy.evaluate(False):
        return parsed.xreplace({old: new for old, new in unified.items() if old != new})


def _same_expression(ours: Any, theirs: Any) -> bool:
    if ours.has(sympy.zoo, sympy.nan):
        return False
    if ours == theirs:
        return True
    if len(ours.free_symbols - theirs.free_symbols) > 1 or _differ_numerically(ours, theirs):
        return False  # several new letters may spell a word, and n·o·t·0 is 0
    ours, theirs = ours.doit(), theirs.doit()
    if (difference := ours - theirs).is_Rational:  # math-verify would round a tiny one to zero
        return difference == 0
    if ours.free_symbols != theirs.free_symbols and sympy.simplify(difference) != 0:
        return False  # math-verify takes M for m
    return verify(theirs, ours, timeout_seconds=None, raise_on_error=True)


def _differ_numerically(first: Any, second: Any) -> bool:
    """Whether two expressions provably differ at one point, which is far quicker than failing to simplify."""
    if any(each.has(sympy.Sum, sympy.Product, sympy.Integral, sympy.Limit) for each in (first, second)):
        return False
    symbols = sorted(first.free_symbols | second.free_symbols, key=str)
    point = {symbol: sympy.Rational(37 + 11 * index, 29) for index, symbol in enumerate(symbols)}
    try:
        gap = sympy.Add(first, -second, evaluate=False).evalf(20, point, 100 if point else _DIGITS, strict=True)
    except (ArithmeticError, TypeError, ValueError):
        return False  # indistinguishable from zero, or not a number there: algebra decides
    return any(part.is_Float and part != 0 and part._prec > 50 for part in gap.as_real_imag())
