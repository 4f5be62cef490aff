"""Decide whether a decimal is a rounding of an exact value, as in `√2 ≈ 1.41`."""

import re
import struct
from collections.abc import Callable
from fractions import Fraction
from math import frexp
from typing import NamedTuple

from grpocli.answers.normalise import compact
from grpocli.answers.numbers import exact_value
from grpocli.answers.patterns import verbose
from grpocli.answers.sides import GOLD, Side
from grpocli.answers.syntax import is_expression
from grpocli.answers.units import Quantity, split_unit

Same = Callable[[str, str], bool]  # reads its first text as an answer, and its second as a gold

_DECIMAL = verbose(
    r"""
    -? (?=\.?\d) (?P<whole>\d*) (?: \.(?P<places>\d+) )?            # -1.41
    (?P<power> (?:\\times|\\cdot)10\^.+ | [eE][-+]?\d+ )?           # \times10^{3} or e3
    """
)
_CLOSING_WORDS = re.compile(r"(?<=\d) [A-Za-z ]+$")  # the words of 1.41 light years
_LARGEST_STEP = 10**100  # algebra would be slow with a larger one
_FEWEST_FIGURES = 3
_FEWEST_PRINTED_FIGURES = 9  # as a spreadsheet exports a third
_FEWEST_PRINTED_PLACES = 6
_FLOAT_NOISE = Fraction(1, 10**15)  # of a value, as in 0.30000000000000004
_SINGLE_BITS = 24  # that a 32-bit float holds
_SINGLE_FIGURES = 8  # with which most are printed, as 0.33333334
_WIDENED_FIGURES = 15  # the fewest with which one is printed after it became a double, as 0.3333333432674408
_SINGLE_RANGE = (1e-30, 1e30)


class Printed(NamedTuple):
    """The float that a gold was printed from, and how far the true value may be from that."""

    value: Fraction
    error: Fraction


def rounds_to(exact: str, rounded: str, same: Same, side: Side) -> bool:
    """Whether `exact` rounds to the last place of `rounded`. After a decimal point it may also be cut off there."""
    value, rounding = split_unit(exact, side), split_unit(rounded, side)
    decimal = _read_decimal(rounding.amount)
    if not decimal or rounding.number is None or value.conflicts_with(rounding):
        return False
    whole, places, power = decimal.groups("")
    # The rounding is `steps` times `step`, which is one in its last place, with its sign and in the value's terms.
    steps = int(whole + places)
    step = Fraction(-1 if rounding.number < 0 else 1, 10 ** len(places)) * (exact_value(f"1{power}") or 1)
    step *= rounding.scale * rounding.share / value.share
    to_nearest, cut_off = Fraction(1, 2), Fraction(0)
    offsets = [to_nearest, cut_off] if places else [to_nearest]
    if value.number is not None:
        return any((value.number / step + offset) // 1 == steps for offset in offsets)
    if not is_expression(value.amount) or max(abs(step), 1 / abs(step)) > _LARGEST_STEP:
        return False
    in_steps = f"\\frac{{{step.denominator * value.scale}}}{{{step.numerator}}} \\cdot ({value.amount})"
    return any(same(f"\\lfloor {in_steps} + {float(offset)} \\rfloor", str(steps)) for offset in offsets)


def is_long_decimal(text: str) -> bool:
    """Whether it is a decimal of three figures or more. Closing zeros are no figures, since 142.0 is a whole number."""
    decimal = _read_decimal(_CLOSING_WORDS.sub("", split_unit(text, GOLD).amount))
    if not decimal:
        return False
    whole, places, _ = decimal.groups("")
    return bool(places.rstrip("0")) and len((whole + places).strip("0")) >= _FEWEST_FIGURES


def printing_error(gold: Quantity) -> Fraction | None:
    """How far from its true value a gold may be if a program printed it, as 3.14285714285714; None for any other."""
    decimal = _read_decimal(gold.amount)
    if not decimal or gold.number is None:
        return None
    whole, places, power = decimal.groups("")
    if len(places) < _FEWEST_PRINTED_PLACES or len((whole + places).strip("0")) < _FEWEST_PRINTED_FIGURES:
        return None
    last_place = (exact_value(f"1{power}") or 1) * Fraction(gold.scale, 10 ** len(places))
    return max(last_place / 2, abs(gold.number) * _FLOAT_NOISE)


def single_precision(gold: Quantity) -> Printed | None:
    """The 32-bit float that prints as the gold, as a third prints as 0.33333334; None if there is none."""
    decimal = _read_decimal(gold.amount)
    if not decimal or gold.number is None or not _SINGLE_RANGE[0] < abs(gold.number) < _SINGLE_RANGE[1]:
        return None
    figures, number = _figures(decimal), float(gold.number)
    single = _as_single(number)
    if len(decimal["places"] or "") < _FEWEST_PRINTED_PLACES or Fraction(single) == gold.number:
        return None
    is_widened = figures >= _WIDENED_FIGURES and single == number
    is_printed = figures >= _SINGLE_FIGURES and float(f"{single:.{figures}g}") == number
    is_shortest = is_printed and _as_single(float(f"{single:.{figures - 1}g}")) != single
    if not (is_widened or is_shortest):
        return None
    _, exponent = frexp(single)
    return Printed(Fraction(single), error=Fraction(2) ** (exponent - _SINGLE_BITS - 1))


def has_figures_of_its_own(answer: Quantity) -> bool:
    """Whether it is so long a decimal that a 32-bit float could not tell it from one with a wrong last figure."""
    decimal = _read_decimal(answer.amount)
    return decimal is not None and _figures(decimal) >= _SINGLE_FIGURES


def _as_single(number: float) -> float:
    return float(struct.unpack("f", struct.pack("f", number))[0])


def _figures(decimal: re.Match[str]) -> int:
    whole, places, _ = decimal.groups("")
    return len((whole + places).strip("0"))


def _read_decimal(amount: str) -> re.Match[str] | None:
    return _DECIMAL.fullmatch(compact(amount).replace(",", ""))
