"""Read a normalised answer as an exact rational number, never through a float."""

import re
from fractions import Fraction

_MAX_BITS = 20_000  # larger powers go to a worker that can be killed
_INTEGER = r"\d{1,3}(?:,\d{3})+|\d{1,3}(?: \d{3})+|\d+"
_DECIMAL = re.compile(rf"(?!0,)({_INTEGER})?(?:\.(\d*)(?:\\(?:overline|bar|dot)(?:\{{(\d+)\}}|(\d)))?)?")
_POWER = re.compile(r"([\d.]+)\^(?:\{([-+]?\d+)\}|\(([-+]?\d+)\)|([-+]?\d+))")
_SCIENTIFIC = re.compile(r"([\d.,]+)(?:[eE]([-+]?\d+)|(?:\\times|\\cdot|\*|x)10\^([-+\d{}()]+))")
_MIXED = re.compile(r"(\d+)(?:\\frac\{(\d+)\}\{(\d+)\}| (\d+)/(\d+))")
_ARGUMENT = r"((?:[^{}]|\{[^{}]*\})+)"
_QUOTIENT = re.compile(rf"\\frac\{{{_ARGUMENT}\}}\{{{_ARGUMENT}\}}|([^/]+)/(-?[\d.,]+)")


def exact_value(text: str) -> Fraction | None:
    """The value of compact text that is one number, in any notation; None for anything else."""
    value = _unsigned(text[1:] if text.startswith(("-", "+")) else text)
    return -value if value and text.startswith("-") else value


def _unsigned(text: str) -> Fraction | None:
    if mixed := _MIXED.fullmatch(text):
        whole, top, bottom = (int(group) for group in mixed.groups() if group)
        return whole + Fraction(top, bottom) if top < bottom else None
    if quotient := _QUOTIENT.fullmatch(text):
        numerator, denominator = (exact_value(group) for group in quotient.groups() if group)
        return numerator / denominator if numerator is not None and denominator else None
    if scientific := _SCIENTIFIC.fullmatch(text):
        mantissa, scale = _decimal(scientific[1]), _unsigned(f"10^{scientific[2] or scientific[3]}")
        return None if mantissa is None or scale is None else mantissa * scale
    if (power := _POWER.fullmatch(text)) and (base := _decimal(power[1])):
        exponent = int(power[2] or power[3] or power[4])
        bits = max(base.numerator, base.denominator).bit_length() * abs(exponent)
        return base**exponent if bits <= _MAX_BITS else None
    return _decimal(text)


def _decimal(text: str) -> Fraction | None:
    if not (match := _DECIMAL.fullmatch(text)) or not any(match.groups()):
        return None
    whole, places, repeating = re.sub("[, ]", "", match[1] or "0"), match[2] or "", match[3] or match[4] or "0"
    return (int(whole + places) + Fraction(int(repeating), 10 ** len(repeating) - 1)) / 10 ** len(places)
