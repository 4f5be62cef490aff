"""The form of an expression, which stays the same when it is reordered or respelled."""

import re
from collections import Counter
from functools import lru_cache

from grpocli.answers.expressions import (
    DIVISION,
    FRACTION,
    NEGATION,
    NUMBER,
    POWER,
    PRODUCT,
    ROOT,
    SELECTIONS,
    SUM,
    Node,
    has_no_variable,
    joined,
    unsigned,
)

_ZERO, _ONE = Node(NUMBER, text="0"), Node(NUMBER, text="1")
_RECIPROCAL = "1/"
_DECIMAL = re.compile(r"\d*\.\d+")  # 0.25


@lru_cache(maxsize=4096)
def form(node: Node) -> Node:
    """The tree without what is mere spelling: the order of terms and factors, where a sign stands, `+ 0` and `× 1`."""
    operands = [form(operand) for operand in node.operands]
    if node.operation != NEGATION:  # 0.5 and 1/2 are two forms of a number, but one form of a coefficient
        operands = [_as_fraction(operand) for operand in operands]
    if node.operation == NUMBER:
        return node if "\\" in node.text else Node(NUMBER, text=_without_idle_zeros(node.text))
    if node.operation == SUM:
        return _sum(operands)
    if node.operation == NEGATION:
        return _negated(operands[0])
    if node.operation == PRODUCT:
        return _product(operands)
    if node.operation in (FRACTION, DIVISION):
        return _product([operands[0], *map(_inverted, _factors(operands[1]))])
    if node.operation == ROOT:
        return Node(POWER, (operands[0], _inverted(operands[1])))
    if node.operation == POWER and operands[1] == _ONE:
        return operands[0]
    return node._replace(operands=tuple(sorted(operands) if node.operation in SELECTIONS else operands))


def pieces(node: Node) -> Counter[str]:
    """The numbers, symbols and functions that it is written with."""
    return Counter(each.text or each.operation for each in form(node).walk() if each.text or "\\" in each.operation)


def _without_idle_zeros(number: str) -> str:
    if "." in number and "e" not in number.lower():
        number = number.rstrip("0").removesuffix(".")
    return number.lstrip("0") or "0"


def _as_fraction(node: Node) -> Node:
    if node.operation == NEGATION:
        return _negated(_as_fraction(node.operands[0]))
    if node.operation != NUMBER or not _DECIMAL.fullmatch(node.text):
        return node
    top, bottom = (Node(NUMBER, text=str(whole)) for whole in node.value.as_integer_ratio())
    return _product([top, _inverted(bottom)])


def _sum(terms: list[Node]) -> Node:
    total = joined(SUM, [term for term in terms if unsigned(term) != _ZERO] or [_ZERO])
    return total._replace(operands=tuple(sorted(total.operands))) if total.operation == SUM else total


def _negated(node: Node) -> Node:
    if node.operation == SUM:
        return _sum([_negated(term) for term in node.operands])
    return node.operands[0] if node.operation == NEGATION else Node(NEGATION, (node,))


def _factors(node: Node) -> tuple[Node, ...]:
    return node.operands if node.operation == PRODUCT else (node,)


def _inverted(node: Node) -> Node:
    if node.operation == NEGATION:
        return _negated(_product([_inverted(factor) for factor in _factors(node.operands[0])]))
    if node.operation == _RECIPROCAL:
        return node.operands[0]
    return node if node == _ONE else Node(_RECIPROCAL, (node,))


def _product(factors: list[Node]) -> Node:
    """The signs are gathered in front, and a repeated factor with a letter becomes its power."""
    counts = Counter(each for factor in factors for each in _factors(unsigned(factor)) if each != _ONE)
    merged = []
    for factor, count in counts.items():
        is_power = count > 1 and not has_no_variable(factor)
        merged += [Node(POWER, (factor, Node(NUMBER, text=str(count))))] if is_power else [factor] * count
    product = joined(PRODUCT, sorted(merged) or [_ONE])
    is_negative = sum(factor.operation == NEGATION for factor in factors) % 2 == 1
    return _negated(product) if is_negative else product
