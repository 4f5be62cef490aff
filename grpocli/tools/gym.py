"""Gym-style and GEM environments: `reset(seed)` gives the question, and `step(action)` answers each turn."""

import inspect
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from grpocli.alarms import NeedsMainThread, call_without_signals
from grpocli.errors import RunError, UserError
from grpocli.prompts.columns import ENV_QUESTION, ENV_SEED, Row
from grpocli.reward import event_loop
from grpocli.tools.main_thread import MainThread
from grpocli.tools.observations import Transition, read_reset, read_step
from grpocli.user_code import FAILURES, failure_of, load_function

T = TypeVar("T")

_OWN_COLUMNS = "env_columns"  # their names, since loading adds others to a row
_GLOBAL_GENERATORS = threading.Lock()
_TRIALS_OF_REUSE = 8


def _global_state() -> tuple[Any, Any]:
    name, keys, *rest = np.random.get_state()
    return random.getstate(), (name, list(keys), *rest)


class GymEnv:
    """The class that --env names."""

    def __init__(self, spec: str, main_thread: MainThread) -> None:
        self.described, self.main_thread = f"--env {spec}", main_thread
        self.factory, self.source = load_function(self.described, spec)
        if inspect.isclass(self.factory) and not all(hasattr(self.factory, name) for name in ("reset", "step")):
            raise UserError(f"{self.described} needs the methods reset(seed) and step(action). Add them.")
        # GEM's environments draw from the global generators. Such ones take turns, each with a state of its own.
        self.uses_global_generators = False
        self.uses_signals = False  # as math-verify does; it then runs on the main thread
        self._questioner = _Questioner(self)

    def with_question(self, row: Row, default_seed: int) -> Row:
        """The row, with its seed and with what the environment first says, if it says anything."""
        seed = row.get(ENV_SEED, row.get("seed"))  # a row of a run's problems.jsonl has the first
        row = {name: cell for name, cell in row.items() if name not in (ENV_QUESTION, ENV_SEED, _OWN_COLUMNS)}
        row |= {ENV_SEED: int(str(seed)) if str(seed).isdecimal() else default_seed, _OWN_COLUMNS: list(row)}
        before = None if self.uses_global_generators else _global_state()
        try:
            question = self._questioner.question(row)
        except RunError as failure:
            raise UserError(
                f"{failure}\nIt is given the columns that it names, of: {', '.join(row[_OWN_COLUMNS])}."
            ) from failure
        if before and before != _global_state():  # The question is asked again, now with those generators seeded.
            self.uses_global_generators = True
            self._questioner.close()
            self._questioner = _Questioner(self)
            return self.with_question(row, default_seed)
        return row | {ENV_QUESTION: question} if question else row

    def close(self) -> None:
        self._questioner.close()


class Episode:
    """One response's play of an environment. Whatever that raises ends the run, naming it."""

    def __init__(self, env: GymEnv, row: Mapping[str, Any]) -> None:
        self._env, self._row = env, row
        self._actions: list[str] = []
        self._instance: _Instance | None = None

    def step(self, action: str) -> Transition:
        transition = self._where_signals_work(lambda: self._current_instance().step(action))
        self._actions.append(action)
        return transition

    def recall(self, action: str) -> None:
        """Takes on an action of an earlier step of training, which is replayed before the first new one."""
        self._actions.append(action)

    def close(self) -> None:
        if self._instance:
            self._instance.close()

    def _where_signals_work(self, work: Callable[[], T]) -> T:
        if not self._env.uses_signals:
            with suppress(NeedsMainThread):
                return call_without_signals(work)
            self._env.uses_signals = True
            broken_off, self._instance = self._instance, None  # Its state is that of half a step.
            if broken_off:
                self._env.main_thread.call(broken_off.close)
        return self._env.main_thread.call(work)

    def _current_instance(self) -> "_Instance":
        if self._instance is None:
            self._instance = _Instance(self._env, self._row)
            question = self._instance.reset(self._row)
            if question != self._row.get(ENV_QUESTION, question):
                raise RunError(
                    f"{self._env.described} gave two questions for one seed. Draw all its randomness from the seed."
                )
            for action in self._actions:
                self._instance.step(action)
        return self._instance


class _Questioner:
    """Asks for every row's question at start-up.

    Building an environment may load a data set, so one instance is reset for all rows, once it has given the same
    questions as new ones for the first few.
    """

    def __init__(self, env: GymEnv) -> None:
        self._env = env
        self._kept: _Instance | None = None
        self._built_from: dict[str, Any] = {}
        self._agreements, self._is_reusable = 0, True

    def question(self, row: Row) -> str:
        columns = _named_by(self._env.factory, _columns(row))
        columns.pop("seed", None)  # The trials show whether the question follows from the seed that `reset` is given.
        kept = self._kept if self._is_reusable and columns == self._built_from else None
        if kept and self._agreements == _TRIALS_OF_REUSE:
            return kept.reset(row)
        if self._kept is None and self._is_reusable:
            self._kept, self._built_from = _Instance(self._env, row), columns
            return self._kept.reset(row)
        with closing(_Instance(self._env, row)) as new:
            question = new.reset(row)
        if kept:
            self._is_reusable = False
            with suppress(RunError):  # It cannot be reset twice.
                self._is_reusable = kept.reset(row) == question
            self._agreements += 1
        return question

    def close(self) -> None:
        kept, self._kept = self._kept, None
        if kept:
            kept.close()


class _Instance:
    """One object of the user's class, with its own state of the global generators."""

    def __init__(self, env: GymEnv, row: Mapping[str, Any]) -> None:
        self._env, self._has_been_reset = env, False
        self._generators: tuple[Any, Any] | None = None
        with self._own_generators(row[ENV_SEED]):
            self._object = self._call(env.factory, **_named_by(env.factory, _columns(row)))

    def reset(self, row: Mapping[str, Any]) -> str:
        method = self._object.reset
        arguments = _named_by(method, _columns(row))
        if any(each.kind is each.VAR_KEYWORD for each in inspect.signature(method).parameters.values()):
            arguments["seed"] = row[ENV_SEED]
        with self._own_generators(row[ENV_SEED] if self._has_been_reset else None):
            self._has_been_reset = True
            return read_reset(self._env.described, self._call(method, **arguments))

    def step(self, action: str) -> Transition:
        with self._own_generators():
            return read_step(self._env.described, self._call(self._object.step, action))

    def close(self) -> None:
        if close := getattr(self._object, "close", None):
            self._call(close)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            returned = function(*args, **kwargs)
            return event_loop.start(returned).result() if inspect.iscoroutine(returned) else returned
        except FAILURES as error:
            raise failure_of(self._env.described, error) from error

    @contextmanager
    def _own_generators(self, seed: int | None = None) -> Iterator[None]:
        """They begin afresh from a `seed`, and otherwise go on from where this object left them."""
        if not self._env.uses_global_generators:
            yield
            return
        with _GLOBAL_GENERATORS:
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed % 2**32)
            elif self._generators:
                random.setstate(self._generators[0])
                np.random.set_state(self._generators[1])
            yield
            self._generators = _global_state()


def _columns(row: Mapping[str, Any]) -> dict[str, Any]:
    return {name: row[name] for name in row[_OWN_COLUMNS]} | {"seed": row[ENV_SEED]}


def _named_by(function: Callable[..., Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    return {name: columns[name] for name in inspect.signature(function).parameters if name in columns}
