"""Symbolic comparison through math-verify. It can run for ever, so only worker processes import this."""

import logging
import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import NormalizationConfig, _Latex2Sympy
from math_verify import LatexExtractionConfig, parse, verify

# Only LaTeX is parsed: math-verify's plain-expression reader evaluates text with parse_expr.
# Its unit stripping is off too, since it reads 5m as 5 and 2ab as 2.
_LATEX_ONLY = [
    LatexExtractionConfig(
        boxed_match_priority=0,
        normalization_config=NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="last"),
    )
]
# The parser takes any integer beside a rational for a mixed number, so 2(3) would be 5.
_JUXTAPOSED = re.compile(r"((?<![\w^.])\d+|\)) ?(?=[(\[][\d\\]|\\(?:binom|sqrt|lfloor|lceil|log|ln|sin|cos|tan|gcd))")
# It also reads the e of 1.5e-3 as Euler's. Only a form such as 2e-1 may really mean that.
_E_NOTATION = re.compile(r"(?<![\w.])(\d*\.\d+|1|\d+(?=[eE]\d))[eE]([-+]?\d+)")


def _exact_number(_parser: Any, text: str) -> Any:
    value = Fraction(text.replace(",", ""))
    return sympy.Rational(value.numerator, value.denominator)


# The stock reader makes floats, which math-verify rounds to six places, and makes them with sympify.
_Latex2Sympy.parse_number = _exact_number
# It warns that its own alarm is off; the worker's CPU limit replaces that.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def symbolically_equal(answer: str, gold: str) -> bool:
    ours = _parse(answer)
    theirs = _parse(gold)
    if ours is None or theirs is None or _differ_numerically(ours, theirs):
        return False
    return verify(theirs, ours, allow_set_relation_comp=True, timeout_seconds=None, raise_on_error=True)


@lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    latex = _E_NOTATION.sub(r"(\1 \\cdot 10^{\2})", latex)
    boxed = "\\boxed{" + _JUXTAPOSED.sub(r"\1 \\cdot ", latex) + "}"
    found = parse(boxed, _LATEX_ONLY, "no_fallback", "first_match", parsing_timeout=0)
    if not found or not _is_scalar(found[0]):
        return found[0] if found else None
    # Whether symbols are real is guessed from each side's spelling, and i is left a mere letter.
    unified = {s: sympy.I if str(s) == "i" else sympy.Symbol(str(s), real=True) for s in found[0].free_symbols}
    return found[0].xreplace({old: new for old, new in unified.items() if old != new})


def _is_scalar(parsed: Any) -> bool:
    return isinstance(parsed, sympy.Expr) and not parsed.is_Matrix


def _differ_numerically(first: Any, second: Any) -> bool:
    """Whether two expressions provably differ at one point.

    Far quicker than failing to simplify their difference, and it tells apart the tiny values that math-verify
    rounds to zero.
    """
    if not (_is_scalar(first) and _is_scalar(second)):
        return False
    symbols = first.free_symbols | second.free_symbols
    names = sorted({str(symbol) for symbol in symbols})
    if any(each.has(sympy.Sum, sympy.Product, sympy.Integral, sympy.Limit) for each in (first, second)):
        return False
    point = {symbol: sympy.Rational(37 + 11 * names.index(str(symbol)), 29) for symbol in symbols}
    try:
        gap = (first - second).evalf(20, subs=point, strict=True)
    except (ArithmeticError, TypeError, ValueError):
        return False  # indistinguishable from zero, or not a number there: algebra decides
    return any(part.is_Float and part != 0 and part._prec > 50 for part in gap.as_real_imag())
