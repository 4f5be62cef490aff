"""Both sides of running asserts against code in another process. The text of this file is what the sandbox runs.

Only plain data crosses as a value. Any other object stays with the code, and the tests hold a `Remote` for it, which is
equal to nothing else. So a class of the code's cannot decide a comparison.
"""

import ast
import builtins
import functools
import importlib
import inspect
import numbers
import operator
import re
import sys
import traceback
import types
from collections import deque
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

_CONTAINERS: dict[str, Any] = {each.__name__: each for each in (list, tuple, set, frozenset, deque, bytes)}
_NUMBERS: dict[str, Any] = {each.__name__: each for each in (complex, Fraction, Decimal)}
_TYPES: dict[str, Any] = {each.__name__: each for each in (bool, int, float, str, dict)} | _CONTAINERS | _NUMBERS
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
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, type) and value in _TYPES.values():
        return ["type", value.__name__]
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
    if name == "type":
        return _TYPES[content]
    if name in _NUMBERS:
        return _NUMBERS[name](content)
    return (dict if name == "dict" else _CONTAINERS[name])(unpack(each, resolve) for each in content)


def serve(next_request: Callable[[Any], Any], given: str) -> None:
    """Runs `given` and then the code on the standard input as one module, and does what the tests ask of it."""
    module = sys.modules["solution"] = types.ModuleType("solution")
    code = sys.stdin.read()
    if re.search(r"^class Solution\b", code, re.MULTILINE):
        _import_as_leetcode_does()
    exec(compile(given, "<question>", "exec"), vars(module))
    exec(compile(code, "<code>", "exec"), vars(module))
    objects: list[Any] = [module]
    places: dict[int, int] = {}

    def refer(value: Any) -> int:
        if id(value) not in places:
            places[id(value)] = len(objects)
            objects.append(value)
        return places[id(value)]

    reply: dict[str, Any] = {}
    while request := next_request(reply):
        operation, *operands = unpack(request, objects.__getitem__)
        try:
            reply = {"value": pack(_OPERATIONS[operation](*operands), refer)}
        except Exception as error:
            built_in = next(each for each in type(error).__mro__ if each.__module__ == "builtins")
            reply = {"error": built_in.__name__, "message": str(error)}


def _import_as_leetcode_does() -> None:
    """The names become built-in ones. In the code's module, the tests would take `math.gcd` for the code's `gcd`."""
    for name in ("collections", "functools", "itertools", "heapq", "bisect", "math", "string", "typing"):
        library = vars(builtins).setdefault(name, importlib.import_module(name))
        for member in getattr(library, "__all__", dir(library)):
            vars(builtins).setdefault(member, getattr(library, member))


class Remote:
    """The tests' stand-in for one of the code's objects."""

    ask: Callable[[Any], Any]
    has_given_a_result = False  # to a call, or as the value of a variable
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


_remote_for = functools.cache(Remote)  # One object has one stand-in, which is therefore equal to itself.


def _remotely(*request: Any) -> Any:
    match Remote.ask(pack(request, _number_of)):
        case {"value": value}:
            result = unpack(value, _remote_for)
            Remote.has_given_a_result |= not isinstance(result, Remote)
            return result
        case {"error": str(name), "message": str(message)}:
            Remote.has_given_a_result |= request[0] != "get"
            kind = getattr(builtins, name, None)
            if kind is StopIteration:  # It would quietly end a loop over `map(function, cases)`.
                raise RuntimeError("The code raised StopIteration.")
            raise kind(message) if isinstance(kind, type) and issubclass(kind, Exception) else Exception(message)
    raise SystemExit("the code has ended")


def _number_of(value: Any) -> int:
    if not isinstance(value, Remote):
        raise TypeError(f"The tests cannot pass a {type(value).__name__} to the code.")
    return value._number


class _Names(dict[str, Any]):
    """The tests' variables. A name that they do not define is the code's, unless it is Python's own."""

    def __init__(self, tests: str, entry_point: str | None) -> None:
        super().__init__(__name__="__main__", function_or_method=self.function_or_method)
        self._entry_point = entry_point or _only_name(tests)
        self._modules = {name: name for name in re.findall(r"\b(\w+)\.", tests) if name in sys.stdlib_module_names}
        self._modules |= {"np": "numpy", "numpy": "numpy", "sympy": "sympy"}

    def __missing__(self, name: str) -> Any:
        if name in self._modules:
            return importlib.import_module(self._modules[name])
        if hasattr(builtins, name) and name != self._entry_point:
            raise KeyError(name)
        return self.of_the_code(name)

    def of_the_code(self, name: str) -> Any:
        if name.startswith("__"):  # The import system asks for these.
            raise AttributeError(name)
        return getattr(Remote(0), name)

    def function_or_method(self, name: str) -> Any:
        """LeetCode's answers are methods of a class Solution."""
        return getattr(self["Solution"](), name) if hasattr(Remote(0), "Solution") else self.of_the_code(name)


def _only_name(tests: str) -> str | None:
    """Tests that use a single name mean the code's, even if Python has one like it, as in `assert sum(1, 2) == 3`."""
    names = {node.id for node in ast.walk(ast.parse(tests)) if isinstance(node, ast.Name)}
    return names.pop() if len(names) == 1 else None


def run_tests(ask: Callable[[Any], Any], entry_point: str | None, given: str) -> None:
    """Runs the tests that are on the standard input, then the ones that they only define, and HumanEval's `check`."""
    Remote.ask, tests = ask, sys.stdin.read()
    names, statements = _Names(tests, entry_point), ast.parse(tests).body
    _refuse_what_would_not_run(statements, entry_point)
    module = sys.modules["solution"] = types.ModuleType("solution")
    vars(module).update(__getattr__=names.of_the_code)
    exec(compile(given, "<question>", "exec"), names)
    if "unittest" in tests:  # Its `main` would find no tests in this program's module, and report success.
        vars(importlib.import_module("unittest"))["main"] = lambda *_, **__: None
    try:
        exec(compile(tests, "<tests>", "exec"), names)
    except SystemExit as ending:
        *_, (_, line) = (
            each for each in traceback.walk_tb(ending.__traceback__) if each[0].f_code.co_name == "<module>"
        )
        if ending.code or line < statements[-1].lineno:
            raise SystemExit(ending.code or "the tests exit before their end") from None
    for name, value in list(names.items()):
        _run_if_a_test(name, value)
    if entry_point and "check" in names and not re.search(r"^check\(", tests, re.MULTILINE):
        names["check"](eval(entry_point, names))
    if not Remote.has_given_a_result:
        raise SystemExit("the tests never use the code")


def _refuse_what_would_not_run(statements: list[ast.stmt], entry_point: str | None) -> None:
    """A test that is passed over would let wrong code through."""
    used = {node.id for each in statements for node in ast.walk(each) if isinstance(node, ast.Name)}
    used |= {"check"} if entry_point else set()
    reached = []
    for each in statements:
        if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef) and each.name not in used:
            if not each.name.startswith("test"):
                continue
            if len(each.args.args) > len(each.args.defaults):
                raise SystemExit(f"{each.name} takes arguments, which nothing gives it")
        reached.append(each)
    if not any("assert" in ast.unparse(each) for each in reached):
        raise SystemExit("the tests never reach an assert")


def _run_to_its_end(test: Callable[[], Any]) -> None:
    if inspect.iscoroutinefunction(test) or inspect.isgeneratorfunction(test):
        raise SystemExit(f"{test.__name__} is async or a generator, which cannot be run here")
    test()


def _run_if_a_test(name: str, value: Any) -> None:
    """Tests are found as pytest finds them: functions named `test…`, classes named `Test…`, and unittest's classes."""
    unittest = sys.modules.get("unittest")
    if inspect.isfunction(value) and name.startswith("test"):
        if all(each.default is not each.empty for each in inspect.signature(value).parameters.values()):
            _run_to_its_end(value)
    elif isinstance(value, type) and unittest and issubclass(value, unittest.TestCase):
        result = unittest.defaultTestLoader.loadTestsFromTestCase(value).run(unittest.TestResult())
        if not result.wasSuccessful():
            failed = [case for case, _ in result.failures + result.errors] + result.unexpectedSuccesses
            raise AssertionError(f"{failed[0]} failed")
    elif isinstance(value, type) and name.startswith("Test"):
        for method in (each for each in dir(value) if each.startswith("test")):
            case = value()
            if set_up := getattr(case, "setup_method", None):
                set_up(*[getattr(case, method)][: len(inspect.signature(set_up).parameters)])
            _run_to_its_end(getattr(case, method))
