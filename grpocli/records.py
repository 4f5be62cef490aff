"""Prompts, scores, and the types that all parts share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from grpocli.task import Task

TokenIds = NDArray[np.int32]
Arrays = dict[str, NDArray[Any]]
Metrics = dict[str, float]
PicturePaths = Callable[[Sequence["Picture"]], list[str]]  # it writes those that have no file
Progress = Callable[[int, int], None]  # called with (done, total)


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


class Picture(NamedTuple):
    """A picture of the data. Its bytes are in each process's `PictureStore`."""

    digest: str
    width: int  # once it is upright
    height: int


@dataclass(frozen=True, eq=False)
class ShownPicture:
    """A picture within a prompt."""

    picture: Picture
    resolution: int  # in the unit of the model's family
    slots: NDArray[np.int64]  # the prompt's tokens whose embeddings are its features
    grid: tuple[int, int] | None = None  # their rows and columns, where they have positions in two dimensions

    @property
    def key(self) -> tuple[str, int]:
        return self.picture.digest, self.resolution

    @property
    def position_shift(self) -> int:
        """What it adds to the rotary position of each later token. A grid takes up only its longer side."""
        return max(self.grid) - len(self.slots) if self.grid else 0


@dataclass(frozen=True, eq=False)
class ModelInput:
    """All that the model reads before it responds."""

    token_ids: TokenIds
    pictures: tuple[ShownPicture, ...] = ()
    unexpanded_ids: TokenIds | None = None  # of a prompt with pictures: the same, with one placeholder for each

    def followed_by(self, token_ids: Sequence[int]) -> "ModelInput":
        return replace(self, token_ids=np.concatenate([self.token_ids, np.array(token_ids, np.int32)]))

    @property
    def position_shift(self) -> int:
        return sum(each.position_shift for each in self.pictures)

    @property
    def key(self) -> bytes:
        """Equal for two inputs only if the model reads the same in both. Whatever compares prompts compares this."""
        return self.token_ids.tobytes() + b"".join(repr(each.key).encode() for each in self.pictures)


class Hint(NamedTuple):
    """The first part of a worked solution, with which every response of a group begins."""

    token_ids: tuple[int, ...]
    share: float  # of the solution's tokens


@dataclass(frozen=True, eq=False)
class Prompt:
    """A problem as the model is given it, with all that grading needs."""

    key: int  # distinct among the prompts of a step; seeds the samples
    question: str
    text: str
    input: ModelInput
    answers: tuple[str, ...]  # alternatives, any of which is correct
    columns: Mapping[str, Any] = field(default_factory=dict)
    problem_id: str = ""  # follows from the question and the answers alone, so it holds across runs and files
    source: str = ""
    messages: tuple[Mapping[str, str], ...] = ()  # the question as a conversation, for plug-ins
    gold_cell: Any = None  # the cell that --output_key names, as it is in the data; `answers` are read from it
    task: Task = field(default_factory=Task)
    plain_question: str = ""  # what the user asks, without a system message, a template or the response's opening
    gold_is_value: bool = True  # False without a gold, and for one that the built-in grader cannot read
    hint: Hint | None = None  # `input` ends with its tokens, and `text` does not hold it

    @property
    def token_ids(self) -> TokenIds:
        return self.input.token_ids

    @property
    def pictures(self) -> tuple[Picture, ...]:
        return tuple(each.picture for each in self.input.pictures)

    @property
    def hint_ids(self) -> tuple[int, ...]:
        return self.hint.token_ids if self.hint else ()


class Reason(StrEnum):
    """Why a response counts as correct or does not."""

    CORRECT = "correct"
    WRONG = "wrong"
    NO_ANSWER = "no_answer"
    TRUNCATED = "truncated"
    TIMEOUT = "timeout"
    ERROR = "error"


@dataclass(frozen=True)
class StepReward:
    """The reward of one reasoning step, and the place in the response where that step ends."""

    last_token: int
    reward: float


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
    steps: tuple[StepReward, ...] = ()  # from --process_reward
    highest_outcome: float = 1.0  # that its task can give
    # Where the built-in grader decides only because it can read the gold: whether the rewards say the same.
    reward_agrees: bool | None = None
