"""Parse a normalised formula as it is written, with nothing worked out.

Algebra's parser evaluates as it reads, refuses what it does not know and runs only in a worker. This one accepts any
text in linear time, and is only ever asked how a formula is written, never what it equals.
"""

import re
from collections.abc import Iterator
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from grpocli.answers.names import GREEK
from grpocli.answers.normalise import compact
from grpocli.answers.numbers import exact_value
from grpocli.answers.patterns import verbose

NUMBER, SYMBOL = "number", "symbol"
SUM, NEGATION, PRODUCT, FRACTION, POWER = "+", "-", "*", "/", "^"
DIVISION = "\\div"  # unlike a fraction, it is never the way to write a number
FACTORIAL, BINOMIAL, ROOT, ABSOLUTE, FLOOR, CEILING = "!", "\\binom", "\\sqrt", "|", "\\lfloor", "\\lceil"
SELECTIONS = {ABSOLUTE, FLOOR, CEILING, "\\gcd", "\\lcm", "\\max", "\\min"}  # of rational numbers they give another
TOO_DEEP = "too deep"

_DEEPEST = 40
_CONSTANTS = {"\\pi", "\\circ", "e", "i"}
_TOKEN = verbose(
    r"""
    \d+ \s? \\frac\{\d+\}\{\d+\}                                            # a mixed number: 2\frac{1}{2}
    | \d*\.\d* \\overline\{\d+\}                                            # a repeating decimal: 0.\overline{3}
    | (?: \d*\.\d+ (?:[eE][-+]?\d+)? | \d+ (?:[eE]\d+)? )                   # 1.5e-3 or 12
    | \\operatorname\{\w+\} | \\[A-Za-z]+ | \\. | \S                        # \sin, \{ or x
    """
)
_OPERATOR_NAME = re.compile(r"\\operatorname\{(\w+)\}")  # \operatorname{lcm}
_SYMBOL = re.compile(rf"[^\W\d_]|\\(?!Gamma)(?:{GREEK}|pi|infty|circ|hbar)")  # x or \theta, but no function
_SAME_TOKENS = {r"\cdot": "*", r"\times": "*", r"\vert": "|", r"\lvert": "|", r"\rvert": "|"}
_CLOSERS = {"(": ")", "[": "]", "{": "}", r"\{": r"\}", ABSOLUTE: "|", FLOOR: r"\rfloor", CEILING: r"\rceil"}
_ENDS_OF_TERM = {"", "+", "-", ",", ")", "]", "}", r"\}", r"\rfloor", r"\rceil"}


class Node(NamedTuple):
    """An operation with its operands, or a number or a symbol with its text."""

    operation: str  # one of the names above, or a command such as \sin
    operands: tuple["Node", ...] = ()
    text: str = ""

    @property
    def value(self) -> Fraction:
        """The value of a number."""
        return exact_value(self.text) or Fraction(0)

    def walk(self) -> Iterator["Node"]:
        yield self
        for operand in self.operands:
            yield from operand.walk()


@lru_cache(maxsize=4096)
def parse(formula: str) -> Node:
    """The formula's tree, in which brackets leave no trace and a sum or product holds no other directly."""
    try:
        return _Parser(formula).whole()
    except _TooDeep:
        return Node(TOO_DEEP, text=formula)


def joined(operation: str, operands: list[Node]) -> Node:
    """The sum or product of the operands, where a single operand stands for itself."""
    flat = [part for each in operands for part in (each.operands if each.operation == operation else [each])]
    return flat[0] if len(flat) == 1 else Node(operation, tuple(flat))


def unsigned(node: Node) -> Node:
    return node.operands[0] if node.operation == NEGATION else node


def has_no_variable(node: Node) -> bool:
    return all(each.text in _CONSTANTS for each in node.walk() if each.operation in (SYMBOL, TOO_DEEP))


class _TooDeep(Exception):
    """The formula nests too far to be walked by recursion."""


class _Parser:
    """Recursive descent over one formula's tokens."""

    def __init__(self, formula: str) -> None:
        tokens = [_OPERATOR_NAME.sub(r"\\\1", token) for token in _TOKEN.findall(formula)]
        self._tokens = [_SAME_TOKENS.get(token, token) for token in reversed(tokens)]  # the next one is last
        self._open: list[str] = []  # the brackets around the next token
        self._depth = 0

    def whole(self) -> Node:
        parts = self._items()
        while self._tokens:  # a bracket that closes nothing
            self._take()
            parts += self._items()
        return joined(",", parts)

    def _next(self) -> str:
        return self._tokens[-1] if self._tokens else ""

    def _take(self) -> str:
        return self._tokens.pop() if self._tokens else ""

    def _skip(self, token: str) -> bool:
        return self._next() == token and bool(self._take())

    def _descend(self) -> None:
        self._depth += 1
        if self._depth > _DEEPEST:
            raise _TooDeep

    def _term_has_ended(self) -> bool:
        return self._next() in _ENDS_OF_TERM or (self._next() == "|" and self._open[-1:] == [ABSOLUTE])

    def _items(self) -> list[Node]:
        items = [self._sum()]
        while self._skip(","):
            items.append(self._sum())
        return items

    def _sum(self) -> Node:
        terms = [self._product()]
        while self._next() in ("+", "-"):
            terms.append(Node(NEGATION, (self._product(),)) if self._take() == "-" else self._product())
        return joined(SUM, terms)

    def _product(self) -> Node:
        depth, factors = self._depth, [self._factor()]
        while not self._term_has_ended():
            if self._next() in (FRACTION, DIVISION):
                self._descend()
                factors = [Node(self._take(), (joined(PRODUCT, factors), self._factor()))]
            else:
                self._skip("*")
                factors.append(self._factor())
        self._depth = depth
        return joined(PRODUCT, factors)

    def _factor(self) -> Node:
        """An atom with its sign, and with the powers, subscripts and factorials that follow it."""
        depth = self._depth
        self._descend()
        if self._next() in ("+", "-"):
            node = Node(NEGATION, (self._factor(),)) if self._take() == "-" else self._factor()
        else:
            node = self._atom()
        while self._next() in (POWER, "_", FACTORIAL):
            self._descend()
            mark = self._take()
            node = Node(mark, (node,) if mark == FACTORIAL else (node, self._argument()))
        self._depth = depth
        return node

    def _argument(self) -> Node:
        """What a command or a script takes: one atom or group, which after a caret may have a sign."""
        self._descend()
        node = Node(NEGATION, (self._atom(),)) if self._skip("-") else self._atom()
        self._depth -= 1
        return node

    def _atom(self) -> Node:
        if self._next() in _ENDS_OF_TERM:
            return Node(SYMBOL)  # an operand is missing
        token = self._take()
        if token in _CLOSERS:
            inside = self._group(token)
            return inside if token in ("(", "[", "{") else Node(token, (inside,))
        if token[-1].isdecimal() or (token[0] in "0123456789." and len(token) > 1):
            return self._number(compact(token))
        if token in ("\\frac", BINOMIAL):
            return Node(FRACTION if token == "\\frac" else token, (self._argument(), self._argument()))
        if token == ROOT:
            index = self._argument() if self._next() == "[" else Node(NUMBER, text="2")
            return Node(ROOT, (self._argument(), index))
        if token[0] == "\\" and token[1:].isalpha() and token != DIVISION and not _SYMBOL.fullmatch(token):
            return self._call(token)
        return Node(SYMBOL, text=token)

    def _number(self, text: str) -> Node:
        if exact_value(text) is None and "\\frac" in text:  # 2\frac{7}{3} is no mixed number
            whole, top, bottom = (Node(NUMBER, text=digits) for digits in re.findall(r"\d+", text))
            return Node(PRODUCT, (whole, Node(FRACTION, (top, bottom))))
        return Node(SYMBOL if exact_value(text) is None else NUMBER, text=text)

    def _group(self, opener: str) -> Node:
        self._open.append(opener)
        items = self._items()
        self._open.pop()
        self._skip(_CLOSERS[opener])
        return joined(",", items)

    def _call(self, name: str) -> Node:
        """A function with its scripts and then its argument, as in `\\log_2 8` or `\\gcd(4, 6)`."""
        operands = []
        while self._next() in (POWER, "_"):
            self._take()
            operands.append(self._argument())
        if self._next() == "(":
            argument = self._argument()
            return Node(name, (*operands, *(argument.operands if argument.operation == "," else [argument])))
        factors = [self._factor()]
        while _SYMBOL.fullmatch(self._next()):  # the x of \sin 2x
            factors.append(self._factor())
        return Node(name, (*operands, joined(PRODUCT, factors)))
