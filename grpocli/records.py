"""What flows through a step: prompts, their responses, and the scores of those."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]
Arrays = dict[str, NDArray[Any]]
Metrics = dict[str, float]
Progress = Callable[[int, int], None]  # called with (done, total)

_OPENING_TOKENS = 256


def no_progress(done: int, total: int) -> None:
    """A `Progress` for callers with nothing to show."""


class Stateful(Protocol):
    """A part that a checkpoint must bring back. Its state is JSON, under names that no other part uses."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class HoldsArrays(Protocol):
    """A part whose state is too large for JSON. It changes that state only as a step becomes whole."""

    def state_arrays(self) -> Arrays:
        """A collective; only rank 0's result is stored."""

    def load_state_arrays(self, arrays: Arrays) -> None:
        """`arrays` is empty for a checkpoint of format 1."""


@dataclass(frozen=True, eq=False)
class Prompt:
    """A problem as the model is given it, with all that grading needs."""

    key: int  # distinct among the prompts of a step; seeds the samples
    question: str
    text: str
    token_ids: TokenIds
    answers: tuple[str, ...]  # alternatives, any of which is correct
    columns: Mapping[str, Any] = field(default_factory=dict)
    problem_id: str = ""  # follows from the question and the answers alone, so it holds across runs and files
    source: str = ""
    messages: tuple[Mapping[str, str], ...] = ()  # the question as a conversation, for plug-ins
    gold_cell: Any = None  # the cell that --output_key names, as it is in the data; `answers` are read from it


@dataclass(frozen=True, eq=False)
class Completion:
    token_ids: TokenIds  # as sampled, with the stop token
    logprobs: NDArray[np.float32]  # the sampler's own, at the sampling temperature
    truncated: bool
    weight_steps: NDArray[np.int32] | None = None  # the step whose weights drew each token; None is the newest
    loss_mask: NDArray[np.bool_] | None = None  # False for a token that is only context; None trains on all

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def live_tokens(self) -> int:
        """Those that were sampled, which alone count as its length in rewards, weights and metrics."""
        return self.length if self.loss_mask is None else int(self.loss_mask.sum())

    def outline(self) -> "Outline":
        nan_count = int(np.isnan(self.logprobs if self.loss_mask is None else self.logprobs[self.loss_mask]).sum())
        opening = self.token_ids[:_OPENING_TOKENS].copy()
        return Outline(
            self.length, self.truncated, self.live_tokens, nan_count, opening, tokens_by_step=self.tokens_by_step
        )

    @property
    def tokens_by_step(self) -> dict[int, int]:
        """How many tokens each step's weights drew; empty where that is not recorded."""
        if self.weight_steps is None:
            return {}
        steps, counts = np.unique(self.weight_steps, return_counts=True)
        return dict(zip(steps.tolist(), counts.tolist(), strict=True))


@dataclass(frozen=True, eq=False)
class Outline:
    """What every rank knows of a completion. Its tokens go only to the rank that trains on it."""

    length: int
    truncated: bool
    live_tokens: int
    nan_count: int
    opening: TokenIds  # from which packing sees what responses share
    whole: Completion | None = None  # on the rank that sampled it
    tokens_by_step: dict[int, int] = field(default_factory=dict)

    def outline(self) -> "Outline":
        return self


class Reason(StrEnum):
    CORRECT = "correct"
    WRONG = "wrong"
    NO_ANSWER = "no_answer"
    TRUNCATED = "truncated"
    TIMEOUT = "timeout"
    ERROR = "error"


@dataclass(frozen=True)
class Score:
    """What the graders and reward functions say of one response."""

    reason: Reason
    extracted: str | None
    outcome: float  # what the graders gave
    reward: float  # the outcome after length shaping; what is trained on
    detail: str = ""  # what went wrong, when the grader itself failed
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # each function's own, before its weight
    # False where every function returned None. Its reward is then a placeholder, for no baseline or mean to use.
    is_scored: bool = True
    extras: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by function, what it adds to the dumps
    logged: tuple[tuple[str, float], ...] = ()  # from log_metric, as ("function/name", value)


@dataclass(frozen=True)
class StepReward:
    last_token: int
    reward: float


@dataclass(frozen=True, eq=False)
class Response:
    completion: Completion | Outline  # an outline wherever there are several ranks
    text: str  # only rank 0 has it
    score: Score
    steps: tuple[StepReward, ...] = ()


@dataclass(frozen=True, eq=False)
class Group:
    prompt: Prompt
    responses: tuple[Response, ...]

    @property
    def correct_count(self) -> int:
        return [each.score.reason for each in self.responses].count(Reason.CORRECT)


@dataclass(frozen=True, eq=False)
class Sample:
    """The tokens of one response and its prompt: all that a model needs to score it."""

    prompt: TokenIds
    response: TokenIds
    omitted: int = 0  # further tokens of the response, in a sample that only serves to plan packs

    @property
    def inputs(self) -> TokenIds:
        """The tokens fed to the model. The last one predicts nothing, so it is left out."""
        return np.concatenate([self.prompt, self.response[:-1]])
