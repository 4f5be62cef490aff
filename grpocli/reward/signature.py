"""What a reward function asks for: its calling convention, its parameters and its ** argument."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import Any


class Style(Enum):
    """Whose calling convention a function follows."""

    TRL = auto()  # lists, with one for each column
    VERL = auto()  # one response
    VERL_BATCH = auto()  # lists


_STYLE_BY_PARAMETER = {"completions": Style.TRL, "solution_str": Style.VERL, "solution_strs": Style.VERL_BATCH}


class Signature:
    """A function's parameters and calling convention. Raises ValueError for a built-in that has no signature."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.parameters = inspect.signature(function).parameters
        self.style = next((style for name, style in _STYLE_BY_PARAMETER.items() if name in self.parameters), Style.TRL)
        body = _body_of(function)
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(body)
        every = self.parameters.values()
        named = [each for each in every if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self.required = [each.name for each in named if each.default is each.empty]
        self._rest = next((each.name for each in every if each.kind is each.VAR_KEYWORD), None)
        self._nodes = _syntax_nodes(body)
        self._loops_over_rest = any(_loops_over(self._rest, node) for node in self._nodes)

    def accepts(self, name: str) -> bool:
        return name in self.parameters or self._rest is not None

    def may_read(self, name: str) -> bool:
        """Any name may be read through the ** argument, unless the function never mentions that."""
        return name in self.parameters or (self._rest is not None and self.mentions(self._rest))

    def accepts_other_than_list(self, name: str) -> bool:
        """A function that loops over its ** argument takes all of it for columns, unless it mentions this name."""
        return self.accepts(name) and (name in self.parameters or not self._loops_over_rest or self.mentions(name))

    def mentions(self, name: str) -> bool:
        """As a variable, an attribute or a key. True where the source cannot be had."""
        return not self._nodes or any(name in map(vars(node).get, ("id", "attr", "value")) for node in self._nodes)

    def spells_key(self, name: str) -> bool:
        """Whether its source holds that text, or passes a keyword of that name, as in making a dict."""
        return any(name in map(vars(node).get, ("value", "arg")) for node in self._nodes)


def _body_of(function: Callable[..., Any]) -> Any:
    """What runs, beneath any decorator, `partial` or callable object."""
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    return function if inspect.isroutine(function) else inspect.unwrap(type(function).__call__)


def _syntax_nodes(function: Any) -> list[ast.AST]:
    """Empty where the source cannot be had."""
    try:
        # Under an `if`, a method parses with its indentation.
        return list(ast.walk(ast.parse("if True:\n" + textwrap.indent(inspect.getsource(function), " "))))
    except (OSError, TypeError, SyntaxError):
        return []


def _loops_over(variable: str | None, node: ast.AST) -> bool:
    match node:
        case ast.For(iter=ast.Name(name)) | ast.comprehension(iter=ast.Name(name)):
            return name == variable
        case ast.Attribute(ast.Name(name), "items" | "values" | "keys"):
            return name == variable
    return False
