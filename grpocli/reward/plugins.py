"""Reward functions from the user's own files, called with TRL's signature."""

import dis
import importlib.util
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, SupportsFloat

from grpocli.cluster.pulse import Abandoned
from grpocli.errors import RunError, UserError, first_line
from grpocli.records import Prompt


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


@dataclass(frozen=True)
class Plugin:
    name: str  # the flag and its value, for messages
    function: Callable[..., Any]
    source: bytes = b""

    @classmethod
    def load(cls, flag: str, spec: str) -> "Plugin":
        name = f"--{flag} {spec}"
        file, _, function_name = spec.rpartition(":")
        if not file.endswith(".py"):
            raise UserError(f"{name}: write it as file.py:function_name.")
        path = Path(file).expanduser().resolve()
        if not os.path.isfile(path):
            raise UserError(f"{name}: there is no file {path}. Check the path.")
        try:
            source = path.read_bytes()
            module = _import_file(path, source)
        except (Exception, SystemExit) as error:
            raise UserError(f"{name}: importing the file raised {first_line(error)}. Fix the file.") from error
        if not callable(function := getattr(module, function_name, None)):
            offered = ", ".join(each for each, _ in inspect.getmembers(module, inspect.isfunction)) or "none"
            raise UserError(f"{name}: the file has no function {function_name!r}. Its functions: {offered}.")
        return cls(name, function, source)

    def reads_column(self, column: str) -> bool:
        """Any may be read through `**columns`, unless the function never touches that argument."""
        parameters = inspect.signature(self.function).parameters
        rest = next((name for name, each in parameters.items() if each.kind is each.VAR_KEYWORD), None)
        return column in parameters or (rest is not None and _uses(self.function, rest))

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[str], **extras: Any) -> list[Any]:
        """One value per completion. The function receives the columns and extras that its signature takes."""
        columns = dict.fromkeys(name for prompt in prompts for name in prompt.columns)
        arguments = {name: [prompt.columns.get(name) for prompt in prompts] for name in columns} | extras
        arguments |= {"prompts": [prompt.text for prompt in prompts], "completions": list(completions)}
        parameters = inspect.signature(self.function).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        try:
            returned = self.function(**arguments)
        except (Abandoned, KeyboardInterrupt):
            raise
        except BaseException as error:  # sys.exit() too, which would pass for the end of the run
            trace = "".join(traceback.format_tb(error.__traceback__)[1:])
            raise RunError(f"{self.name} raised {first_line(error)}\n{trace}".rstrip()) from error
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(completions):
            got = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:80]
            raise RunError(f"{self.name} returned {got} for {len(completions)} completions. Return a list of one each.")
        return list(values)

    def number(self, value: Any) -> float:
        if isinstance(value, SupportsFloat) and math.isfinite(value):
            return float(value)
        raise RunError(f"{self.name} returned {value!r:.80}, which is not a finite number.")


def _uses(function: Callable[..., Any], argument: str) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return True
    operands = [each.argval for each in dis.get_instructions(code)]
    return any(each == argument or (isinstance(each, tuple) and argument in each) for each in operands)
