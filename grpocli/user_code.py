"""Load the function that a flag names as file.py:name or package.module:name."""

import asyncio
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, SupportsFloat

from grpocli.alarms import watch_signals
from grpocli.errors import RunError, UserError, first_line
from grpocli.redaction import redact_error, redact_exception

# Of a reward or an advantage. A gradient's norm sums squares in float32, which ends near 3e38.
LARGEST_VALUE = 1e18
FAILURES = (Exception, SystemExit, asyncio.CancelledError, BaseExceptionGroup)  # all but the run's own interruptions


def load_function(described: str, spec: str) -> tuple[Callable[..., Any], bytes]:
    """The function, and the text of its file. `described` is the flag and its value, for messages."""
    watch_signals()
    place, _, name = (f"{spec}:" if spec.endswith(".py") else spec).rpartition(":")
    if place.endswith(".py"):
        module, source = _from_file(described, Path(place).expanduser().resolve())
    elif all(part.isidentifier() for part in place.split(".")):
        module, source = _from_module(described, place)
    else:
        raise UserError(f"{described}: write it as file.py:function_name or package.module:function_name.")
    if not callable(function := getattr(module, name, None)):
        offered = ", ".join(each for each, value in vars(module).items() if inspect.isfunction(value)) or "none"
        fault = f"the file has no function {name!r}" if name else "write it as file.py:function_name"
        raise UserError(f"{described}: {fault}. Its functions: {offered}.")
    return function, source


def failure_of(described: str, error: BaseException, hint: str = "") -> RunError:
    """With the stack below the frame that caught `error`."""
    trace = redact_error("".join(traceback.format_tb(error.__traceback__)[1:]))
    return RunError(f"{described} raised {redact_exception(first_line(error))}{hint}\n{trace}".rstrip())


def as_number(value: Any) -> float | None:
    """None for what is not one real number, such as text, a longer tensor or an integer that no float can hold."""
    if isinstance(value, str) or not isinstance(value, SupportsFloat):
        return None
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def _from_file(described: str, path: Path) -> tuple[ModuleType, bytes]:
    if not os.path.isfile(path):
        raise UserError(f"{described}: there is no file {path}. Check the path.")
    try:
        source = path.read_bytes()
        return _import_file(path, source), source
    except FAILURES as error:
        fix = "Install what it imports" if isinstance(error, ModuleNotFoundError) else "Fix the file"
        raise UserError(f"{described}: importing the file raised {first_line(error)}. {fix}.") from error


def _from_module(described: str, name: str) -> tuple[ModuleType, bytes]:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # as under python -m
    try:
        module = importlib.import_module(name)
    except FAILURES as error:
        fix = " Install it, or check the name." if isinstance(error, ModuleNotFoundError) else ""
        raise UserError(f"{described}: importing {name} raised {first_line(error)}.{fix}") from error
    file = getattr(module, "__file__", None)
    return module, Path(file).read_bytes() if file and os.path.isfile(file) else b""


@cache
def _import_file(path: Path, source: bytes) -> ModuleType:
    """Once for each text that the file has had."""
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that the file can import its neighbours
    spec = importlib.util.spec_from_file_location(_module_name(path), path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    exec(compile(source, path, "exec"), vars(module))  # the very text that resuming compares
    return module


def _module_name(path: Path) -> str:
    """Its own where that leads to it, so that a worker process which the plug-in spawns can import it too."""
    importlib.invalidate_caches()
    is_free = path.stem.isidentifier() and path.stem not in sys.modules
    found = importlib.util.find_spec(path.stem) if is_free else None
    return path.stem if found and found.origin == str(path) else f"grpocli_plugin_{abs(hash(path))}"
