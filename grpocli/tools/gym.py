"""Gym-style and GEM environments: `reset(seed)` gives the question, and `step(action)` answers each turn."""

import inspect
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from grpocli.errors import RunError, UserError
from grpocli.prompts.columns import ENV_QUESTION, ENV_SEED, Row
from grpocli.reward import event_loop
from grpocli.reward.results import checked_reward
from grpocli.user_code import FAILURES, failure_of, load_function

_OWN_COLUMNS = "env_columns"  # their names, since loading adds others to a row
_GLOBAL_GENERATORS = threading.Lock()


class Transition(NamedTuple):
    """What an environment says to an action."""

    observation: str
    reward: float
    terminated: bool
    truncated: bool


def _global_state() -> tuple[Any, Any]:
    name, keys, *rest = np.random.get_state()
    return random.getstate(), (name, list(keys), *rest)


class GymEnv:
    """The class that --env names."""

    def __init__(self, spec: str) -> None:
        self.described = f"--env {spec}"
        self.factory, self.source = load_function(self.described, spec)
        if inspect.isclass(self.factory) and not all(hasattr(self.factory, name) for name in ("reset", "step")):
            raise UserError(f"{self.described} needs the methods reset(seed) and step(action). Add them.")
        # GEM's environments draw from the global generators. Such ones take turns, each with a state of its own.
        self.uses_global_generators = False

    def with_question(self, row: Row, default_seed: int) -> Row:
        """The row, with its seed and with what the environment first says, if it says anything."""
        seed = row.get(ENV_SEED, row.get("seed"))  # a row of a run's problems.jsonl has the first
        row = {name: cell for name, cell in row.items() if name not in (ENV_QUESTION, ENV_SEED, _OWN_COLUMNS)}
        row |= {ENV_SEED: int(str(seed)) if str(seed).isdecimal() else default_seed, _OWN_COLUMNS: list(row)}
        before = None if self.uses_global_generators else _global_state()
        try:
            episode = Episode(self, row)
            episode.close()
        except RunError as failure:
            raise UserError(
                f"{failure}\nIt is given the columns that it names, of: {', '.join(row[_OWN_COLUMNS])}."
            ) from failure
        self.uses_global_generators = before is None or before != _global_state()
        return row | {ENV_QUESTION: episode.question} if episode.question else row


class Episode:
    """One instance of an environment, from its reset on. Whatever it raises ends the run, naming it."""

    def __init__(self, env: GymEnv, row: Mapping[str, Any]) -> None:
        self._env, self._state = env, None
        columns = {name: row[name] for name in row[_OWN_COLUMNS]} | {"seed": row[ENV_SEED]}
        with self._own_generators(row[ENV_SEED]):
            self._instance = self._call(env.factory, **_named_by(env.factory, columns))
            returned = self._call(self._instance.reset, **_named_by(self._instance.reset, columns))
        self.question = _observation(*returned) if isinstance(returned, tuple) else _observation(returned)
        if self.question != row.get(ENV_QUESTION, self.question):
            raise RunError(f"{env.described} gave two questions for one seed. Draw all its randomness from the seed.")

    def step(self, action: str) -> Transition:
        with self._own_generators():
            returned = self._call(self._instance.step, action)
        match returned:
            case (observation, reward, terminated, truncated, info):
                pass
            case (observation, reward, terminated, info):  # as before Gym 0.26
                truncated = False
            case _:
                raise RunError(
                    f"{self._env.described} returned {returned!r:.80} from step. Return (observation, reward,"
                    " terminated, truncated, info)."
                )
        reward = checked_reward(self._env.described, reward)
        return Transition(_observation(observation, info), reward, bool(terminated), bool(truncated))

    def close(self) -> None:
        if close := getattr(self._instance, "close", None):
            self._call(close)

    def _call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            returned = function(*args, **kwargs)
            return event_loop.start(returned).result() if inspect.iscoroutine(returned) else returned
        except FAILURES as error:
            raise failure_of(self._env.described, error) from error

    @contextmanager
    def _own_generators(self, seed: int = 0) -> Iterator[None]:
        if not self._env.uses_global_generators:
            yield
            return
        with _GLOBAL_GENERATORS:
            if self._state is None:
                random.seed(seed)
                np.random.seed(seed % 2**32)
            else:
                random.setstate(self._state[0])
                np.random.set_state(self._state[1])
            yield
            self._state = _global_state()  # type: ignore[assignment]


def _named_by(function: Callable[..., Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    return {name: columns[name] for name in inspect.signature(function).parameters if name in columns}


def _observation(observation: Any, info: Any = None) -> str:
    """GEM keeps the closing instruction of each turn in `info`."""
    suffix = info.get("suffix") if isinstance(info, Mapping) else None
    return "\n".join(str(part) for part in (observation, suffix) if part not in (None, ""))
