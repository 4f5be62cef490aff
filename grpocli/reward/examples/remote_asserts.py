"""Both sides of running asserts against code in another process. The text of this file is what the sandbox runs.

Only plain data crosses as a value. Any other object stays with the code, and the tests hold a `Remote` for it, which is
equal to nothing else. So a class of the code's cannot decide a comparison.
"""

import builtins
import importlib
import inspect
import operator
import re
import sys
import types
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_CONTAINERS: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset, deque, bytes)}
_NUMBERS: dict[str, Any] = {each.__name__: each for each in (complex, Fraction, Decimal)}
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "get": getattr,
    "set": setattr,
    "item": operator.getitem,
    "call": lambda function, args, kwargs: (function(*args, **kwargs), args),
    **{each.__name__: each for each in (list, len, bool, str)},
}


def pack(value: Any, refer: Callable[[Any], int]) -> Any:
    """As JSON can hold it. `refer` gives the number of an object that is no plain data."""
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return ["dict", [pack(pair, refer) for pair in value.items()]]
    for name, kind in _CONTAINERS.items():
        if isinstance(value, kind):
            return [name, [pack(each, refer) for each in value]]
    for name, kind in _NUMBERS.items():
        if isinstance(value, kind):
            return [name, str(value)]
    if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return pack(value.tolist(), refer)
    return ["object", refer(value)]


def unpack(packed: Any, resolve: Callable[[int], Any]) -> Any:
    if not isinstance(packed, list):
        return packed
    name, content = packed
    if name == "object":
        return resolve(content)
    if name in _NUMBERS:
        return _NUMBERS[name](content)
    return (dict if name == "dict" else _CONTAINERS[name])(unpack(each, resolve) for each in content)


def serve(next_request: Callable[[Any], Any]) -> None:
    """Runs the code that is on the standard input as a module, and then does what the tests ask of it."""
    module = sys.modules["solution"] = types.ModuleType("solution")
    exec(compile(sys.stdin.read(), "<code>", "exec"), vars(module))
    objects: list[Any] = [module]

    def refer(value: Any) -> int:
        objects.append(value)
        return len(objects) - 1

    reply: dict[str, Any] = {}
    while request := next_request(reply):
        operation, *operands = unpack(request, objects.__getitem__)
        try:
            reply = {"value": pack(_OPERATIONS[operation](*operands), refer)}
        except Exception as error:
            built_in = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
            reply = {"error": built_in.__name__, "message": str(error)}


class Remote:
    """The tests' stand-in for one of the code's objects."""

    ask: Callable[[Any], Any]
    _number: int

    def __init__(self, number: int) -> None:
        vars(self)["_number"] = number

    def __getattr__(self, name: str) -> Any:
        return _remotely("get", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _remotely("set", self, name, value)

    def __getitem__(self, key: Any) -> Any:
        return _remotely("item", self, key)

    def __iter__(self) -> Any:
        return iter(_remotely("list", self))

    def __len__(self) -> int:
        return _remotely("len", self)

    def __bool__(self) -> bool:
        return _remotely("bool", self)

    def __str__(self) -> str:
        return _remotely("str", self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        value, args_after = _remotely("call", self, args, kwargs)
        for before, after in zip(args, args_after, strict=True):  # The function may have worked in place.
            if isinstance(before, list):
                before[:] = after
            elif isinstance(before, dict | set):
                before.clear()
                before.update(after)
        return value


def _remotely(*request: Any) -> Any:
    match Remote.ask(pack(request, _number_of)):
        case {"value": value}:
            return unpack(value, Remote)
        case {"error": str(name), "message": str(message)}:
            kind = getattr(builtins, name, None)
            raise kind(message) if isinstance(kind, type) and issubclass(kind, Exception) else Exception(message)
    raise SystemExit("the code has ended")


def _number_of(value: Any) -> int:
    if not isinstance(value, Remote):
        raise TypeError(f"The tests cannot pass a {type(value).__name__} to the code.")
    return value._number


class _Names(dict[str, Any]):
    """The tests' variables. A name that they do not define is the code's, unless it is Python's own."""

    def __init__(self, tests: str, entry_point: str | None) -> None:
        super().__init__(__name__="tests", function_or_method=self.function_or_method)
        self._entry_point, self.have_used_the_code = entry_point, False
        self._modules = {name: name for name in re.findall(r"\b(\w+)\.", tests) if name in sys.stdlib_module_names}
        self._modules |= {"np": "numpy", "numpy": "numpy", "sympy": "sympy"}

    def __missing__(self, name: str) -> Any:
        if name in self._modules:
            return importlib.import_module(self._modules[name])
        if hasattr(builtins, name) and name != self._entry_point:
            raise KeyError(name)
        return self.of_the_code(name)

    def of_the_code(self, name: str) -> Any:
        self.have_used_the_code |= not name.startswith("__")
        return getattr(Remote(0), name)

    def function_or_method(self, name: str) -> Any:
        """LeetCode's answers are methods of a class Solution."""
        return getattr(self["Solution"](), name) if hasattr(Remote(0), "Solution") else self.of_the_code(name)


def run_tests(ask: Callable[[Any], Any], entry_point: str | None) -> None:
    """Runs the tests that are on the standard input, then HumanEval's `check` and any functions named `test…`."""
    Remote.ask, tests = ask, sys.stdin.read()
    names = _Names(tests, entry_point)
    module = sys.modules["solution"] = types.ModuleType("solution")
    vars(module).update(__getattr__=names.of_the_code)
    exec(compile(tests, "<tests>", "exec"), names)
    for name, function in list(names.items()):
        if inspect.isfunction(function) and name.startswith("test") and not inspect.signature(function).parameters:
            function()
    if entry_point and "check" in names and not re.search(r"^check\(", tests, re.MULTILINE):
        names["check"](eval(entry_point, names))
    if not names.have_used_the_code:
        raise SystemExit("the tests never use the code")
