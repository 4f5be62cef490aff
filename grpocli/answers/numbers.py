"""Read a normalised answer as an exact rational number, never through a float."""

import re
from fractions import Fraction

from grpocli.answers.patterns import verbose

_MAX_BITS = 20_000  # larger powers go to a worker that can be killed
_DECIMAL = verbose(
    r"""
    (?!0,)
    (?P<whole> \d{1,3}(?:,\d{3})+ | \d{1,3}(?:[ ]\d{3})+ | \d+ )?       # 1,000 or 1 000 or 1000
    (?: \. (?P<places>\d*)
        (?: \\(?:overline|bar|dot) (?: \{(?P<cycle>\d+)\} | (?P<digit>\d) ) )?      # 0.1\overline{6}
    )?
    """
)
_POWER = verbose(r"([\d.]+) \^ (?: \{([-+]?\d+)\} | \(([-+]?\d+)\) | ([-+]?\d+) )")  # 2^{-3}, 2^(-3) or 2^3
_SCIENTIFIC = verbose(
    r"""
    ([\d.,]+)
    (?: [eE] ([-+]?\d+)                                     # 1.5e3
      | (?:\\times|\\cdot|\*|x) 10\^ ([-+\d{}()]+) )        # 1.5\times10^{3}
    """
)
_MIXED = verbose(r"(\d+) (?: \\frac\{(\d+)\}\{(\d+)\} | [ ](\d+)/(\d+) )")  # 2\frac{1}{2} or 2 1/2
_QUOTIENT = verbose(
    r"""
    \\frac \{ ((?:[^{}]|\{[^{}]*\})+) \} \{ ((?:[^{}]|\{[^{}]*\})+) \}      # \frac{1}{2^{70}}
    | ([^/]+) / (-?[\d.,]+)                                                 # 17/6
    """
)


def exact_value(text: str) -> Fraction | None:
    """The value of compact text that is one number, in any notation; None for anything else."""
    value = _unsigned(text[1:] if text.startswith(("-", "+")) else text)
    return -value if value and text.startswith("-") else value


def is_scientific(text: str) -> bool:
    """Whether compact text is a number in scientific notation."""
    return bool(_SCIENTIFIC.fullmatch(text.removeprefix("-")))


def _unsigned(text: str) -> Fraction | None:
    if mixed := _MIXED.fullmatch(text):
        whole, top, bottom = map(int, _matched_groups(mixed))
        return whole + Fraction(top, bottom) if top < bottom else None
    if quotient := _QUOTIENT.fullmatch(text):
        numerator, denominator = map(exact_value, _matched_groups(quotient))
        return numerator / denominator if numerator is not None and denominator else None
    if scientific := _SCIENTIFIC.fullmatch(text):
        digits, exponent = _matched_groups(scientific)
        mantissa, scale = _decimal(digits), _unsigned(f"10^{exponent}")
        return None if mantissa is None or scale is None else mantissa * scale
    if power := _POWER.fullmatch(text):
        digits, exponent = _matched_groups(power)
        return _power(_decimal(digits), int(exponent))
    return _decimal(text)


def _matched_groups(match: re.Match[str]) -> list[str]:
    """The groups of whichever alternative matched."""
    return [group for group in match.groups() if group]


def _power(base: Fraction | None, exponent: int) -> Fraction | None:
    if not base:
        return None
    bits = max(base.numerator, base.denominator).bit_length() * abs(exponent)
    return base**exponent if bits <= _MAX_BITS else None


def _decimal(text: str) -> Fraction | None:
    decimal = _DECIMAL.fullmatch(text)
    if not decimal or not any(decimal.groups()):
        return None
    whole = (decimal["whole"] or "0").replace(",", "").replace(" ", "")
    places = decimal["places"] or ""
    cycle = decimal["cycle"] or decimal["digit"] or "0"
    return (int(whole + places) + Fraction(int(cycle), 10 ** len(cycle) - 1)) / 10 ** len(places)
