"""Load the functions that --tool names, and run the model's calls. A call that fails is a result like any other."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from grpocli.config.sections import ToolConfig
from grpocli.errors import UserError, first_line
from grpocli.reward import event_loop
from grpocli.sandbox.python import Outcome, PythonSandbox, Session
from grpocli.tools.dialects import PYTHON, Call
from grpocli.user_code import FAILURES, load_function

# A user's function runs in this process, where its CPU time cannot be told from the trainer's.
WALL_SECONDS_PER_CPU_SECOND = 12
_CHARACTERS_PER_TOKEN = 16  # an upper bound, for cutting output before it is tokenised
_SESSIONS_PER_CORE = 8  # running at once; each may take its whole limit of memory
_VERL = "verl.tools.function_tool"
_PYTHON_SCHEMA = {
    "name": PYTHON,
    "description": "Run Python code, with sympy and numpy, and return what it prints. Variables last between calls.",
    "parameters": {
        "type": "object",
        "properties": {"code": {"type": "string", "description": "The code to run."}},
        "required": ["code"],
    },
}


class Toolbox:
    """The tools of a run: users' functions, which run in this process, and the sandbox for the model's own code."""

    def __init__(self, config: ToolConfig) -> None:
        self.schemas: dict[str, Any] = {}
        self.sources: list[bytes] = []  # for resuming to compare
        self.sandbox: PythonSandbox | None = None
        self.most_characters = _CHARACTERS_PER_TOKEN * config.max_tool_output
        self._config = config
        self._functions: dict[str, Callable[..., Any]] = {}
        for spec in dict.fromkeys(config.tool):
            self._add(spec)

    def start_sandbox(self, cores: int) -> None:
        """Raises UserError unless the confinement is proven."""
        self.sandbox = PythonSandbox(self._config.tool_timeout, self.most_characters)
        self._running = threading.Semaphore(_SESSIONS_PER_CORE * cores)

    def session(self, seed: int) -> Session | None:
        """One response's variables. The users' functions can be called by name in its code."""
        functions = {name: partial(self._call_function, name) for name in self._functions}
        return self.sandbox.session(seed, functions) if self.sandbox else None

    def run(self, call: Call, session: Session | None) -> Outcome:
        """Blocks, so it is for a thread of its own."""
        if call.problem:
            return Outcome(call.problem, "error")
        if call.name == PYTHON and session:
            if not isinstance(code := call.arguments.get("code"), str):
                return Outcome("The python tool takes one argument, code, which is text.", "error")
            with self._running:
                outcome = session.run(code)
            return outcome if outcome.text else Outcome("The code printed nothing.", outcome.status)
        if call.name not in self._functions:
            return Outcome(f"There is no tool {call.name[:64]!r}. The tools are: {', '.join(self.schemas)}.", "error")
        try:
            return Outcome(str(self._call_function(call.name, **call.arguments)), "ok")
        except FAILURES as error:
            return Outcome(first_line(error), "timeout" if isinstance(error, TimeoutError) else "error")

    def close(self) -> None:
        if self.sandbox:
            self.sandbox.close()

    def _add(self, spec: str) -> None:
        schema: dict[str, Any] = _PYTHON_SCHEMA
        if spec != PYTHON:
            function, source = load_function(f"--tool {spec}", spec)
            try:
                schema = _verl_schema(function) or get_json_schema(function)["function"]
            except Exception as error:  # transformers raises its own kinds, and the hints' evaluation anything
                raise UserError(
                    f"--tool {spec} cannot be described to the model ({first_line(error)}). Give it type hints, and a"
                    " docstring with an Args: section that explains each argument."
                ) from error
            self._functions[schema["name"]] = function
            self.sources.append(source)
        if schema["name"] in self.schemas or (spec != PYTHON and schema["name"] == PYTHON):
            raise UserError(f"--tool {spec}: the name {schema['name']} is taken. Rename the function.")
        self.schemas[schema["name"]] = schema

    def _call_function(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        function, seconds = self._functions[name], WALL_SECONDS_PER_CPU_SECOND * self._config.tool_timeout

        async def call() -> Any:
            is_async = inspect.iscoroutinefunction(function)
            returned = function(*args, **kwargs) if is_async else await asyncio.to_thread(function, *args, **kwargs)
            return await returned if inspect.isawaitable(returned) else returned

        future = event_loop.start(call())
        try:
            return _for_the_model(function, future.result(seconds))
        finally:
            if future.cancel():
                raise TimeoutError(f"{name} gave no result within {seconds:g} seconds.")


def _verl_schema(function: Callable[..., Any]) -> dict[str, Any] | None:
    """verl's decorator leaves the function as it is, and files its name and schema in a registry."""
    entries = sys.modules[_VERL].FUNCTION_TOOL_REGISTRY.values() if _VERL in sys.modules else ()
    schemas = (entry.tool_schema for entry in entries if entry.fn is function)
    return next((schema.model_dump(exclude_unset=True, exclude_none=True)["function"] for schema in schemas), None)


def _for_the_model(function: Callable[..., Any], returned: Any) -> Any:
    """verl's tools may return an object with `text`, alone or before a reward and metrics."""
    if _verl_schema(function):
        returned = sys.modules[_VERL].normalize_function_tool_return(returned)
    first = returned[0] if isinstance(returned, tuple) and returned else returned
    return text if isinstance(text := getattr(first, "text", None), str) else returned
