"""What flows through a step: prompts, their responses, and the scores of those."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]
Metrics = dict[str, float]
Progress = Callable[[int, int], None]  # called with (done, total)


def no_progress(done: int, total: int) -> None:
    """A `Progress` for callers with nothing to show."""


@dataclass(frozen=True, eq=False)
class Prompt:
    key: int  # distinct among the prompts of a step; seeds the samples
    question: str
    text: str
    token_ids: TokenIds
    answers: tuple[str, ...]  # alternatives, any of which is correct
    columns: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Completion:
    token_ids: TokenIds  # as sampled, with the stop token
    logprobs: NDArray[np.float32]  # the sampler's own, at the sampling temperature
    truncated: bool


class Reason(StrEnum):
    CORRECT = "correct"
    WRONG = "wrong"
    NO_ANSWER = "no_answer"
    TRUNCATED = "truncated"
    TIMEOUT = "timeout"
    ERROR = "error"


@dataclass(frozen=True)
class Score:
    reason: Reason
    extracted: str | None
    outcome: float  # what the graders gave
    reward: float  # the outcome after length shaping; what is trained on
    detail: str = ""  # what went wrong, when the reason is ERROR


@dataclass(frozen=True)
class StepReward:
    last_token: int
    reward: float


@dataclass(frozen=True, eq=False)
class Response:
    completion: Completion
    text: str
    score: Score
    steps: tuple[StepReward, ...] = ()


@dataclass(frozen=True, eq=False)
class Group:
    prompt: Prompt
    responses: tuple[Response, ...]


@dataclass(frozen=True, eq=False)
class Sample:
    """The tokens of one response and its prompt: all that a model needs to score it."""

    prompt: TokenIds
    response: TokenIds

    @property
    def inputs(self) -> TokenIds:
        """The tokens fed to the model. The last one predicts nothing, so it is left out."""
        return np.concatenate([self.prompt, self.response[:-1]])
