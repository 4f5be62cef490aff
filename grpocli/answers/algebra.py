"""Symbolic comparison through math-verify. It can run for ever, so only worker processes import this."""

import logging
import re
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, _Latex2Sympy, latex2sympy
from math_verify import verify

from grpocli.answers.patterns import Rewrite, rewritten, verbose

# Unit stripping is off, since it reads 5m as 5 and 2ab as 2.
_SPELLING = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
_READING = ConversionConfig(lowercase_symbols=False)

_IMPLIED_PRODUCT = verbose(
    r"""
    ( (?<![\w^.])\d+ | \) ) [ ]?                # the 2 of 2(3) or of 2\binom{4}{2}
    (?= [(\[][\d\\] | \\(?:binom|sqrt|lfloor|lceil|log|ln|sin|cos|tan|gcd) )
    """
)
_SCIENTIFIC = verbose(r"(?<![\w.]) ( \d*\.\d+ | 1 | \d+(?=[eE]\d) ) [eE] ([-+]?\d+)")  # 1.5e-3 or 2e3, but not 2e-1
_DEGREES = verbose(r"( [\d.]+ | [a-z] ) \^\\circ")  # 30^\circ
_GCD_OF_LETTERS = verbose(r"\\(?:operatorname\{)? gcd \}? (?= [ ]? \( [^()]* [a-z] )")  # \gcd(m, n)
_LCM_OF_LETTERS = verbose(r"\\(?:operatorname\{)? lcm \}? (?= [ ]? \( [^()]* [a-z] )")  # \operatorname{lcm}(m, n)
_SMALL_GAMMA = re.compile(r"\\gamma")  # \gamma^2 - 1
_CAPITAL_GAMMA = re.compile(r"\\Gamma(?! ?\()")  # \Gamma^2, but not the function \Gamma(5)
_PRIME = verbose(r"(?<=[A-Za-z]) (?: ' | \^\{?\\prime\}? )")  # x' or x^{\prime}
_INDEXED_CONSTANT = verbose(
    r"""
    \\[A-Za-z]+                                                             # \Theta_2 is passed over
    | (?P<letter>[EIe]) [ ]?_ (?: \{ (?P<group> (?:[^{}]|\{[^{}]*\})* ) \} | (?P<token>\\[A-Za-z]+|\w) )     # E_2
    """
)
_POWER_OF_T = verbose(r"\^ (?: T | \{T\} )")  # 2^T


def _as_variable(indexed: re.Match[str]) -> str:
    """E_2 as a plain letter whose subscript spells out the original in numbers."""
    if not indexed["letter"]:
        return indexed[0]
    name = indexed["letter"] + (indexed["group"] or indexed["token"] or "").replace(" ", "")
    return f" z_{{904{int.from_bytes(name.encode())}}} "


# Each of these keeps the parser from a misreading. The numbered names mean nothing, and clash with no real one.
_PARSER_REPAIRS: list[Rewrite] = [
    (_IMPLIED_PRODUCT, r"\1 \\cdot "),  # it takes an integer beside a rational for a mixed number, so 2(3) is 5
    (_SCIENTIFIC, r"(\1 \\cdot 10^{\2})"),  # it takes the e for Euler's number
    (_DEGREES, r"(\\frac{\1 \\pi}{180})"),  # it drops a degree sign
    (_GCD_OF_LETTERS, "f_{901}"),  # it finds any two letters coprime
    (_LCM_OF_LETTERS, "f_{902}"),
    (_SMALL_GAMMA, r"\\omicron"),  # it takes a gamma for a function that swallows what follows
    (_CAPITAL_GAMMA, r"\\Omicron"),
    (_INDEXED_CONSTANT, _as_variable),  # it takes the letter for a constant, and fails on the subscript or drops it
    (_PRIME, "_{903}"),  # it drops a prime
    (_POWER_OF_T, "^{(T)}"),  # it takes the T for a transpose
]

_DIGITS = 1500  # to which two constants must agree before they are simplified
_DIGITS_WITH_LETTERS = 100  # the same for two formulas at a sample point
_TRUSTED_BITS = 50  # a difference that is known to fewer may be rounding error

# The stock reader makes floats, which math-verify rounds to six places, and makes them with sympify.
_Latex2Sympy.parse_number = lambda _, text: sympy.Rational(Fraction(text.replace(",", "")))
# It warns that its own alarm is off; the worker's CPU limit replaces that.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def symbolically_equal(answer: str, gold: str) -> bool:
    """Whether two expressions are equal, or two relations with one sign say the same."""
    try:
        parsed_answer, parsed_gold = _parse(answer), _parse(gold)
        if _is_scalar(parsed_answer) and _is_scalar(parsed_gold):
            return _same_expression(parsed_answer, parsed_gold)
        if isinstance(parsed_answer, sympy.Rel) and type(parsed_answer) is type(parsed_gold):
            return _same_relation(parsed_answer, parsed_gold)
        return False
    except (MemoryError, OverflowError, RecursionError):
        raise
    except Exception:  # the parser raises bare ones for what it does not understand, and that is never rewarded
        return False


@lru_cache(maxsize=4096)
def _parse(latex: str) -> Any:
    parsed = latex2sympy(rewritten(latex, _PARSER_REPAIRS), normalization_config=_SPELLING, conversion_config=_READING)
    meanings = {symbol: _meaning(str(symbol)) for symbol in parsed.free_symbols}
    with sympy.evaluate(False):
        return parsed.xreplace({symbol: meaning for symbol, meaning in meanings.items() if symbol != meaning})


def _meaning(letter: str) -> Any:
    """The parser leaves i a mere letter. Every other letter stands for a real number."""
    return sympy.I if letter == "i" else sympy.Symbol(letter, real=True)


def _is_scalar(parsed: Any) -> bool:
    return isinstance(parsed, sympy.Expr) and not parsed.is_Matrix


def _same_relation(answer: Any, gold: Any) -> bool:
    """Whether one is the other times a constant, which for an inequality must be positive."""
    factor = sympy.simplify((answer.lhs - answer.rhs) / (gold.lhs - gold.rhs))
    if not (factor.is_number and factor.is_finite):
        return False
    return bool(factor != 0 if isinstance(answer, sympy.Eq | sympy.Ne) else factor.is_positive)


def _same_expression(answer: Any, gold: Any) -> bool:
    if answer.has(sympy.zoo, sympy.nan):
        return False
    if answer == gold:
        return True
    if len(answer.free_symbols - gold.free_symbols) > 1:
        return False  # several new letters may spell a word, and n·o·t·0 is 0
    if _differ_numerically(answer, gold):
        return False
    answer, gold = answer.doit(), gold.doit()
    if (difference := answer - gold).is_Rational:  # math-verify would round a tiny one to zero
        return difference == 0
    if answer.free_symbols != gold.free_symbols and sympy.simplify(difference) != 0:
        return False  # math-verify takes M for m
    return verify(gold, answer, timeout_seconds=None, raise_on_error=True)


def _differ_numerically(first: Any, second: Any) -> bool:
    """Whether two expressions provably differ at one point, which is far quicker than failing to simplify."""
    if any(each.has(sympy.Sum, sympy.Product, sympy.Integral, sympy.Limit) for each in (first, second)):
        return False
    symbols = sorted(first.free_symbols | second.free_symbols, key=str)
    point = {symbol: sympy.Rational(37 + 11 * index, 29) for index, symbol in enumerate(symbols)}
    digits = _DIGITS_WITH_LETTERS if point else _DIGITS
    try:
        gap = sympy.Add(first, -second, evaluate=False).evalf(20, subs=point, maxn=digits, strict=True)
    except (ArithmeticError, TypeError, ValueError):
        return False  # indistinguishable from zero, or not a number there: algebra decides
    return any(part.is_Float and part != 0 and part._prec > _TRUSTED_BITS for part in gap.as_real_imag())
