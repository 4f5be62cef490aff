"""Other people's reward functions: what their signatures ask for, and what they return."""

import asyncio
import dis
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from types import CodeType
from typing import Any, SupportsFloat

from grpocli.cluster.pulse import Abandoned
from grpocli.errors import RunError, UserError
from grpocli.records import Prompt
from grpocli.user_code import failure_of, load_function

Arguments = dict[str, Any]

_TRL_ARGUMENTS = ("prompts", "completions", "completion_ids", "trainer_state")
_VERL_ARGUMENTS = ("data_source", "solution_str", "extra_info")
_MESSAGES_HINT = ". If it reads completion[0]['content'], pass --reward_inputs messages."


@dataclass
class TrainerState:
    """The fields of transformers' that rewards read."""

    global_step: int = 0  # steps finished
    max_steps: int = 1
    epoch: float = 0.0
    num_train_epochs: int = 1


@dataclass(frozen=True)
class Plugin:
    name: str  # the flag and its value, for messages
    function: Callable[..., Any]
    source: bytes = b""
    inputs: str = "text"

    @classmethod
    def load(cls, flag: str, spec: str, inputs: str = "text") -> "Plugin":
        name = f"--{flag} {spec}"
        plugin = cls(name, *load_function(name, spec), inputs)
        plugin._check_signature()
        return plugin

    @property
    def is_per_response(self) -> bool:
        """As verl's `compute_score` is. TRL's take lists."""
        return "solution_str" in self._parameters and "completions" not in self._parameters

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function) or inspect.iscoroutinefunction(self._body)

    def check_columns(self, columns: Collection[str], data: str) -> None:
        """Refuse data that cannot fill the function's arguments."""
        if self.is_per_response:
            available = {*_VERL_ARGUMENTS, *(["ground_truth"] if "answer" in columns else [])}
        else:
            available = {*_TRL_ARGUMENTS, *columns}
        if missing := [name for name in self._required if name not in available]:
            raise UserError(
                f"{self.name} needs {missing[0]!r}, and {data} has no such column. Its columns:"
                f" {', '.join(map(repr, list(columns)[:20]))}. Add the column, or give the argument a default."
            )

    def reads_column(self, column: str) -> bool:
        """Any may be read through `**columns`, unless the function never touches that argument."""
        if self.is_per_response:
            return column in ("answer", "data_source", "extra_info")
        return column in self._parameters or (self._rest is not None and self._uses(self._rest))

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[str], **extras: Any) -> list[Any]:
        """One value per completion. The function receives the columns and extras that its signature takes."""
        returned = self.call(self.batch_arguments(prompts, completions, extras))
        if inspect.iscoroutine(returned):
            returned = asyncio.run(self.awaited(returned))
        return self.as_list(returned, len(completions))

    def batch_arguments(self, prompts: Sequence[Prompt], completions: Sequence[str], extras: Arguments) -> Arguments:
        columns = dict.fromkeys([*self._required, *(name for prompt in prompts for name in prompt.columns)])
        arguments = {name: [prompt.columns.get(name) for prompt in prompts] for name in columns} | extras
        # A function that takes all of its ** argument for columns would stumble over it.
        if "trainer_state" not in self._parameters and not self._uses("trainer_state"):
            arguments.pop("trainer_state", None)
        if self.inputs == "messages":
            arguments["prompts"] = [[dict(message) for message in prompt.messages] for prompt in prompts]
            arguments["completions"] = [[{"role": "assistant", "content": text}] for text in completions]
        else:
            arguments |= {"prompts": [prompt.text for prompt in prompts], "completions": list(completions)}
        return self._accepted(arguments)

    def response_arguments(self, prompt: Prompt, text: str) -> Arguments:
        columns = prompt.columns
        arguments = {
            "data_source": columns.get("data_source", prompt.source),
            "solution_str": text,
            "ground_truth": columns.get("answer"),
            "extra_info": dict(extra) if isinstance(extra := columns.get("extra_info") or {}, Mapping) else extra,
        }
        return self._accepted(arguments)

    def call(self, arguments: Arguments) -> Any:
        try:
            return self.function(**arguments)
        except (Abandoned, KeyboardInterrupt):
            raise
        except BaseException as error:  # sys.exit() too, which would pass for the end of the run
            raise failure_of(self.name, error, self._hint(error)) from error

    async def awaited(self, coroutine: Any) -> Any:
        try:
            return await coroutine
        except (Exception, SystemExit) as error:
            raise failure_of(self.name, error, self._hint(error)) from error

    def as_list(self, returned: Any, count: int) -> list[Any]:
        if self.is_per_response:
            return [returned["score"] if isinstance(returned, Mapping) and "score" in returned else returned]
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != count:
            got = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:80]
            raise RunError(f"{self.name} returned {got} for {count} completions. Return a list of one each.")
        return list(values)

    def number(self, value: Any) -> float:
        if isinstance(value, SupportsFloat) and math.isfinite(value):
            return float(value)
        raise RunError(f"{self.name} returned {value!r:.80}, which is not a finite number.")

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        try:
            return inspect.signature(self.function).parameters
        except ValueError:
            raise UserError(f"{self.name} has no signature. Wrap it in a Python function.") from None

    @cached_property
    def _required(self) -> list[str]:
        named = (each for each in self._parameters.values() if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL))
        return [each.name for each in named if each.default is each.empty]

    @cached_property
    def _rest(self) -> str | None:
        return next((name for name, each in self._parameters.items() if each.kind is each.VAR_KEYWORD), None)

    @cached_property
    def _body(self) -> Any:
        """What runs, beneath any decorator, `partial` or callable object."""
        function = inspect.unwrap(self.function.func if isinstance(self.function, partial) else self.function)
        return function if inspect.isroutine(function) else inspect.unwrap(type(function).__call__)

    @cached_property
    def _operands(self) -> set[str] | None:
        code = getattr(self._body, "__code__", None)
        return set(_names_in(code)) if code else None

    def _uses(self, name: str) -> bool:
        """As a variable, or as a constant such as a key."""
        return self._operands is None or name in self._operands

    def _accepted(self, arguments: Arguments) -> Arguments:
        return {name: value for name, value in arguments.items() if self._rest or name in self._parameters}

    def _check_signature(self) -> None:
        for each in self._parameters.values():
            if each.kind is each.POSITIONAL_ONLY and each.default is each.empty:
                raise UserError(f"{self.name} takes {each.name} by position only. Remove the / from its signature.")
        completions = self._parameters.get("completions")
        if completions and self.inputs == "text" and "list[list[dict" in str(completions.annotation).lower():
            is_either = any(word in str(completions.annotation) for word in ("|", "Union"))
            if not is_either:
                raise UserError(f"{self.name} takes conversations. Pass --reward_inputs messages.")

    def _hint(self, error: BaseException) -> str:
        return _MESSAGES_HINT if self.inputs == "text" and "string indices" in str(error) else ""


def _names_in(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        operand = instruction.argval
        if isinstance(operand, CodeType):
            yield from _names_in(operand)
        else:
            yield from (
                each for each in (operand if isinstance(operand, tuple) else [operand]) if isinstance(each, str)
            )
