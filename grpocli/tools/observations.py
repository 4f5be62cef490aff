"""Turn what an environment's `reset` and `step` return into the text that the model reads."""

from collections.abc import Mapping
from numbers import Number
from typing import Any, NamedTuple

from grpocli.errors import RunError
from grpocli.redaction import redact_data, redact_error
from grpocli.reward.results import checked_reward

_TEXT_FIELDS = ("prompt", "text")  # of a record, such as OpenEnv's, whose other fields may hold the answer


class Transition(NamedTuple):
    """What an environment says to an action."""

    observation: str
    reward: float
    terminated: bool
    truncated: bool


def read_reset(described: str, returned: Any) -> str:
    is_pair = type(returned) is tuple and len(returned) == 2
    observation, info = returned if is_pair else (returned, None)
    if (text := _text_of(observation)) is None:
        raise _no_text(described, "reset", observation)
    return _with_suffix(text, info)


def read_step(described: str, returned: Any) -> Transition:
    match returned:
        case (observation, reward, terminated, truncated, info):
            pass
        case (observation, reward, terminated, info):  # as before Gym 0.26
            truncated = False
        case _:
            raise RunError(
                f"{described} returned {redact_error(repr(returned)):.80} from step. Return (observation, reward,"
                " terminated, truncated, info)."
            )
    text = str(observation) if isinstance(observation, Number) else _text_of(observation)
    if text is None and not (terminated or truncated):  # The model never reads the last one.
        raise _no_text(described, "step", observation)
    reward = checked_reward(described, reward)
    return Transition(_with_suffix(text or "", info), reward, bool(terminated), bool(truncated))


def _text_of(observation: Any) -> str | None:
    """None for one that is no text and holds none."""
    if observation is None or isinstance(observation, str):
        return observation or ""
    fields = (
        observation.get(name) if isinstance(observation, Mapping) else getattr(observation, name, None)
        for name in _TEXT_FIELDS
    )
    texts = [field for field in fields if isinstance(field, str)]
    return next(filter(None, texts), "") if texts else None


def _with_suffix(text: str, info: Any) -> str:
    """GEM keeps the closing instruction of each turn in `info`."""
    suffix = info.get("suffix") if isinstance(info, Mapping) else None
    return redact_data("\n".join(str(part) for part in (text, suffix) if part))


def _no_text(described: str, method: str, observation: Any) -> RunError:
    return RunError(
        f"{described} returned an observation of the type {type(observation).__name__} from {method}, which the model"
        " cannot read. Return text, or a record with the text as its prompt or text."
    )
