"""A step reward that checks written equalities such as `7 * 8 = 56`. It reads the text and never executes it."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from itertools import pairwise

_OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_RESPELLED = {"\\times": "*", "\\cdot": "*", "×": "*", "·": "*", "\\div": "/", "÷": "/", "−": "-", "\\$": "", "$": ""}
_RUN = re.compile(r"(?:[0-9+\-*/() =]|\.(?=\d))+")
_MAX_SIDE = 200


def arithmetic_reward(step: str) -> float:
    """1 if the step's equalities all hold, -1 if one is false, and 0 if it has none to check."""
    for spelling, plain in _RESPELLED.items():
        step = step.replace(spelling, plain)
    step = re.sub(r"(?<=\d),(?=\d{3}\b)", "", step)
    checks = []
    for run in _RUN.finditer(step):
        sides = run[0].split("=")
        # A side that runs into algebra, as in `2x + 3 = 7` or `6 = 2x`, is only part of an expression.
        if run.start() and re.match(r"[\w}^%!][\d(]|[\w}^%!] *[-+*/]", step[run.start() - 1 : run.end()]):
            sides[0] = ""
        if re.match(r"\d[^\W\d]|\d[\\^%!]", step[run.end() - 1 : run.end() + 1]):
            sides[-1] = ""
        for left, right in pairwise(side.strip() for side in sides):
            if (holds := _holds(left, right)) is not None:
                checks.append(holds)
    return 0.0 if not checks else 1.0 if all(checks) else -1.0


def _holds(left: str, right: str) -> bool | None:
    """None unless the left side computes something and both sides are plain arithmetic."""
    if not re.search(r"[\d)] *[-+*/]", left) or max(len(left), len(right)) > _MAX_SIDE:
        return None
    try:
        first, second = (_value(ast.parse(side, mode="eval").body) for side in (left, right))
    except (SyntaxError, ValueError):
        return None
    except ZeroDivisionError:
        return False
    if rounded := re.fullmatch(r"-?\d*\.(\d+)", right):
        return abs(first - second) * 2 <= Fraction(1, 10 ** len(rounded[1]))
    return first == second


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left), _value(right))
    raise ValueError("not plain arithmetic")
