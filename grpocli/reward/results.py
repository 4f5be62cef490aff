"""Check what one call of a reward function returns and logs, and hand it to the responses that it covers."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from grpocli.errors import RunError
from grpocli.redaction import redact_error
from grpocli.user_code import LARGEST_VALUE, as_number

CALLBACKS = ("log_metric", "log_extra")


@dataclass(frozen=True)
class Result:
    """What one reward function says of one response."""

    value: float | None
    extras: Mapping[str, Any]  # for the dumps
    metrics: tuple[tuple[str, float], ...]  # all that the call logged if this is its first response, else none


def checked_reward(described: str, value: Any) -> float:
    number = as_number(value)
    if number is None or not abs(number) <= LARGEST_VALUE:
        raise RunError(f"{described} returned {_quoted(value)}. Return a finite number within ±{LARGEST_VALUE:g}.")
    return number


def as_list(described: str, returned: Any, count: int) -> list[Any]:
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, list | tuple) or len(values) != count:
        got = f"{len(values)} values" if isinstance(values, list | tuple) else _quoted(values)
        raise RunError(f"{described} returned {got} for {count} completions. Return a list of one each.")
    return list(values)


class CallLog:
    """What a function logs during one call. It travels with the rewards, so a call that is dropped logs nothing."""

    def __init__(self, described: str) -> None:
        self._described = described
        self._metrics: list[tuple[Any, Any]] = []
        self._columns: dict[str, list[Any]] = {}

    @property
    def callbacks(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in CALLBACKS}

    def log_metric(self, name: str, value: float) -> None:
        self._metrics.append((name, value))

    def log_extra(self, column: str, values: list[Any]) -> None:
        self._columns.setdefault(str(column), []).extend(values)

    def results(self, returned: list[Any]) -> list[Result]:
        """`returned` holds for each response a number, None, or verl's dict with `score`."""
        for column, values in self._columns.items():
            if len(values) != len(returned):
                raise RunError(
                    f"{self._described} gave log_extra {len(values)} values of {column!r} for {len(returned)}"
                    " completions. Give one each."
                )
        metrics = tuple(self._checked_metric(name, value) for name, value in self._metrics)
        results = []
        for place, value in enumerate(returned):
            extras = {column: values[place] for column, values in self._columns.items()}
            if isinstance(value, Mapping) and "score" in value:
                extras |= {str(name): each for name, each in value.items() if name != "score"}
                value = value["score"]
            reward = None if value is None else checked_reward(self._described, value)
            plain_extras = {name: _as_json(each) for name, each in extras.items()}
            results.append(Result(reward, plain_extras, () if place else metrics))
        return results

    def _checked_metric(self, name: Any, value: Any) -> tuple[str, float]:
        if not isinstance(name, str) or name in ("", "mean"):
            raise RunError(
                f"{self._described} logged a metric named {name!r:.80}. Name it with any text but 'mean', which holds"
                " the function's mean reward."
            )
        if (number := as_number(value)) is None:
            raise RunError(
                f"{self._described} logged {_quoted(value)} as the metric {name!r}. Give log_metric a number, and"
                " log_extra anything else."
            )
        return name, number


def _quoted(value: Any) -> str:
    """Secrets are hidden before it is cut, since a part of one would no longer be recognised."""
    return redact_error(repr(value))[:80]


def _as_json(value: Any) -> Any:
    """A copy that can be sent to other ranks and dumped. What JSON cannot hold becomes its text, and NaN None."""
    try:
        text = json.dumps(value, default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each))
    except (TypeError, ValueError):
        return redact_error(str(value))
    return _without_secrets(json.loads(text, parse_constant=lambda _: None))


def _without_secrets(value: Any) -> Any:
    """A function that catches an exception often logs its text."""
    if isinstance(value, dict):
        return {name: _without_secrets(each) for name, each in value.items()}
    if isinstance(value, list):
        return [_without_secrets(each) for each in value]
    return redact_error(value) if isinstance(value, str) else value
