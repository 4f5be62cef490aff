"""Reward functions from the user's own files, called with TRL's signature."""

import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, SupportsFloat

from grpocli.errors import RunError, UserError, first_line
from grpocli.records import Prompt


@cache
def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"grpocli_plugin_{abs(hash(path))}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # so that the file can import its neighbours
    spec.loader.exec_module(module)
    return module


@dataclass(frozen=True)
class Plugin:
    name: str  # the flag and its value, for messages
    function: Callable[..., Any]

    @classmethod
    def load(cls, flag: str, spec: str) -> "Plugin":
        name = f"--{flag} {spec}"
        file, _, function_name = spec.rpartition(":")
        if not file.endswith(".py"):
            raise UserError(f"{name}: write it as file.py:function_name.")
        path = Path(file).expanduser().resolve()
        if not path.is_file():
            raise UserError(f"{name}: there is no file {path}. Check the path.")
        try:
            module = _import_file(path)
        except Exception as error:
            raise UserError(f"{name}: importing the file raised {first_line(error)}. Fix the file.") from error
        if not callable(function := getattr(module, function_name, None)):
            offered = ", ".join(each for each, _ in inspect.getmembers(module, inspect.isfunction)) or "none"
            raise UserError(f"{name}: the file has no function {function_name!r}. Its functions: {offered}.")
        return cls(name, function)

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
        except Exception as error:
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
