"""Load other people's reward functions, check them against the data, and call them."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Collection
from concurrent.futures import CancelledError, Future
from dataclasses import dataclass
from typing import Any, TypeVar

from grpocli.cluster.heartbeat import Abandoned
from grpocli.errors import RunError, UserError
from grpocli.reward import arguments, event_loop
from grpocli.reward.arguments import Arguments
from grpocli.reward.results import CALLBACKS
from grpocli.reward.signature import Signature, Style
from grpocli.user_code import failure_of, load_function

T = TypeVar("T")

_MESSAGES_HINT = ". If it reads completion[0]['content'], pass --reward_inputs messages."


@dataclass(frozen=True)
class Plugin:
    """A function that --reward_fn or --process_reward names. Whatever it raises becomes an error that names it."""

    flag: str
    spec: str
    function: Callable[..., Any]
    signature: Signature
    source: bytes  # what resuming compares
    inputs: str  # --reward_inputs

    @classmethod
    def load(cls, flag: str, spec: str, inputs: str = "text") -> "Plugin":
        name = f"--{flag} {spec}"
        function, source = load_function(name, spec)
        try:
            signature = Signature(function)
        except ValueError:
            raise UserError(f"{name} has no signature. Wrap it in a Python function.") from None
        plugin = cls(flag, spec, function, signature, source, inputs)
        plugin._check_signature()
        return plugin

    @property
    def name(self) -> str:
        """For messages."""
        return f"--{self.flag} {self.spec}"

    @property
    def needs_verdicts(self) -> bool:
        """Whether it builds on what the built-in grader says."""
        return "rule_verdict" in self.signature.parameters

    @property
    def runs_python(self) -> bool:
        return arguments.RUN_PYTHON in self.signature.parameters

    def check_columns(self, columns: Collection[str], data: str) -> None:
        """Refuse data that cannot fill the function's arguments."""
        available = arguments.available(self.signature.style, columns)
        if self.flag == "reward_fn" and self.signature.style is Style.TRL:
            available.update(CALLBACKS)
        if missing := [name for name in self.signature.required if name not in available]:
            may_be_a_factory = available.isdisjoint(self.signature.parameters)
            raise UserError(
                f"{self.name} needs {missing[0]!r}, and {data} has no such column. Its columns:"
                f" {', '.join(map(repr, list(columns)[:20]))}. Add the column, or give the argument a default."
                + " If it makes a reward function, call it in a file and name the result."
                * may_be_a_factory
            )

    def reads_column(self, column: str) -> bool:
        if self.signature.style is Style.TRL:
            return self.signature.may_read(column)
        return column in ("answer", "data_source", "extra_info")

    def call(self, arguments: Arguments) -> Any:
        """On this thread. What an async function returns has still to be awaited."""
        try:
            return self.function(**arguments)
        except (Abandoned, KeyboardInterrupt):
            raise
        except BaseException as error:  # sys.exit() too, which would pass for the end of the run
            raise self._failure(error) from error

    def call_and_wait(self, arguments: Arguments) -> Any:
        returned = self.call(arguments)
        return self.wait(event_loop.start(self.awaited(returned))) if inspect.isawaitable(returned) else returned

    async def awaited(self, awaitable: Awaitable[Any]) -> Any:
        try:
            return await awaitable
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:
            raise self._failure(error) from error

    def wait(self, call: Future[T]) -> T:
        try:
            return call.result()
        except CancelledError:  # the run never waits for a call that it has cancelled itself
            raise RunError(
                f"{self.name} raised CancelledError. Catch it where the function awaits a task that it cancels."
            ) from None

    def _check_signature(self) -> None:
        for each in self.signature.parameters.values():
            if each.kind is each.POSITIONAL_ONLY and each.default is each.empty:
                raise UserError(f"{self.name} takes {each.name} by position only. Remove the / from its signature.")
        completions = self.signature.parameters.get("completions")
        if completions and self.inputs == "text" and "list[list[dict" in str(completions.annotation).lower():
            is_either = any(word in str(completions.annotation) for word in ("|", "Union"))
            if not is_either:
                raise UserError(f"{self.name} takes conversations. Pass --reward_inputs messages.")

    def _failure(self, error: BaseException) -> RunError:
        reads_messages = self.inputs == "text" and "string indices" in str(error)
        return failure_of(self.name, error, _MESSAGES_HINT if reads_messages else "")
