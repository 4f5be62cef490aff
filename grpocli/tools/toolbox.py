"""Load the functions that --tool names, and run the model's calls. A call that fails is a result like any other."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from typing import Any

from transformers.utils import get_json_schema

from grpocli.config.sections import ToolConfig
from grpocli.errors import Stop, UserError, first_line
from grpocli.redaction import redact_data, redact_exception
from grpocli.sandbox.python import Outcome, Session
from grpocli.tools.arguments import Parameters
from grpocli.tools.dialects import PYTHON, Call
from grpocli.tools.main_thread import MainThread
from grpocli.tools.timed_calls import TimedCalls
from grpocli.user_code import FAILURES, load_function

# A user's function runs in this process, where its CPU time cannot be told from the trainer's.
WALL_SECONDS_PER_CPU_SECOND = 12
CHARACTERS_PER_TOKEN = 16  # an upper bound, for cutting output before it is tokenised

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
    """The tools of a run: users' functions, which run in this process, and Python, which runs in a given session."""

    def __init__(self, config: ToolConfig, most_hung_calls: int, main_thread: MainThread) -> None:
        self.schemas: dict[str, Any] = {}
        self.sources: list[bytes] = []  # for resuming to compare
        self.functions: dict[str, Callable[..., Any]] = {}  # each checks its arguments and has the time limit
        self._timed = TimedCalls(WALL_SECONDS_PER_CPU_SECOND * config.tool_timeout, most_hung_calls, main_thread)
        for spec in dict.fromkeys(config.tool):
            self._add(spec)

    def run(self, call: Call, session: Session | None) -> Outcome:
        """Blocks, so it is for a thread of its own."""
        if call.problem:
            return Outcome(call.problem, "error")
        if call.name == PYTHON and session:
            if not isinstance(code := call.arguments.get("code"), str):
                return Outcome("The python tool takes one argument, code, which is text.", "error")
            outcome = session.run(code)
            return Outcome(outcome.text or "The code printed nothing.", outcome.status, outcome.function_results)
        if call.name not in self.functions:
            return Outcome(f"There is no tool {call.name[:64]!r}. The tools are: {', '.join(self.schemas)}.", "error")
        try:
            value = self.functions[call.name](**call.arguments)
            # Decimal writes an integer of any length, which `str` refuses to.
            return Outcome(redact_data(str(Decimal(value) if type(value) is int else value)), "ok")
        except Stop:
            raise
        except FAILURES as error:
            message = redact_exception(first_line(error))
            return Outcome(message, "timeout" if isinstance(error, TimeoutError) else "error")

    def recall(self, call: Call, status: str, function_results: Sequence[str], session: Session | None) -> None:
        """Gives the session the variables that `run` left in another, without calling a user's function again."""
        if call.name == PYTHON and session and isinstance(code := call.arguments.get("code"), str):
            session.recall(code, status, function_results)

    def _add(self, spec: str) -> None:
        schema: dict[str, Any] = _PYTHON_SCHEMA
        if spec != PYTHON:
            function, source = load_function(f"--tool {spec}", spec)
            try:
                schema = _verl_schema(function) or get_json_schema(function)["function"]
                parameters = Parameters(function)
            except Exception as error:  # transformers raises its own kinds, and the hints' evaluation anything
                raise UserError(
                    f"--tool {spec} cannot be described to the model ({first_line(error)}). Give it type hints, and a"
                    " docstring with an Args: section that explains each argument."
                ) from error
            self.functions[schema["name"]] = partial(self._call_function, schema["name"], function, parameters)
            self.sources.append(source)
        if schema["name"] in self.schemas or (spec != PYTHON and schema["name"] == PYTHON):
            raise UserError(f"--tool {spec}: the name {schema['name']} is taken. Rename the function.")
        self.schemas[schema["name"]] = schema

    def _call_function(
        self, name: str, function: Callable[..., Any], parameters: Parameters, /, *args: Any, **kwargs: Any
    ) -> Any:
        bound = parameters.bind(args, kwargs)
        try:
            return _for_the_model(function, self._timed.call(name, partial(function, *bound.args, **bound.kwargs)))
        except (SystemExit, asyncio.CancelledError) as error:  # These would pass for the end of the run.
            raise RuntimeError(f"{name} raised {error!r}") from None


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
