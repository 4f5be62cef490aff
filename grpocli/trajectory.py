"""One response, from its first sampled token to its gradient.

The invariant: the model's context is always the prompt's ids followed by `token_ids`. Tokens are only ever appended,
and no text is tokenised twice, so the learner trains on exactly what was sampled.

A token has one of three origins. A sampled one carries loss and the sampler's log-prob. An inserted one, such as a
tool's result, carries neither. One that the data gives carries loss, and no sampler has given it a log-prob.
"""

import math
import sys
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import compress, pairwise
from typing import NamedTuple, Self

import numpy as np

from grpocli.records import ModelInput, Prompt, Reason, Score, TokenIds

Key = tuple[int, int]  # a prompt's key, and a sample's number within its group

Turns = tuple[dict[str, str], ...]  # each with its role and text

_OPENING_TOKENS = 256
_PER_TOKEN = ("token_ids", "logprobs", "loss_mask", "policy_versions")


class Status(Enum):
    """Whether a trajectory is being sampled, waits for its environment, or has ended."""

    RUNNING = auto()  # the sampler's
    WAITING = auto()  # the environment's, since the model's turn has ended
    DONE = auto()


class Reply(NamedTuple):
    """What tools or an environment said to one of the model's turns."""

    turn_end: int  # the number of tokens in the response when the turn ended
    role: str  # "tool", or for an environment "user"
    texts: list[str]  # each call's result, or the observation
    statuses: list[str]  # each call's: ok, error or timeout
    reward: float = 0.0
    function_results: Sequence[Sequence[str]] = ()  # for each call, what users' functions gave its code, for a replay


class TurnCounts(NamedTuple):
    """How a response used its turns."""

    turns: int = 1
    calls: int = 0
    errors: int = 0
    timeouts: int = 0
    first_failure: str = ""  # the end of that call's result


@dataclass(eq=False)
class Trajectory:
    """A prompt and one response to it: turns that the model sampled, and between them what an environment inserted."""

    prompt: Prompt
    sample: int = 0
    # One entry for each token. An inserted token has a mask of 0, and its log-prob means nothing.
    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))  # log q, at the sampling temperature
    loss_mask: "array[int]" = field(default_factory=lambda: array("b"))
    policy_versions: "array[int]" = field(default_factory=lambda: array("i"))  # the step that the weights came from
    status: Status = Status.RUNNING
    stopped: bool = False  # whether the last turn ended at a stop token or string, and not at a limit
    # Counts of sampled tokens, which alone make up a response's length in rewards, loss weights and metrics.
    sampled: int = 0
    turn_limit: int = sys.maxsize  # where this turn ends
    quota: int = sys.maxsize  # how far this round of decoding must take it
    replies: tuple[Reply, ...] = ()
    is_given: bool = False  # the tokens that carry loss come from the data, and not from a sampler

    @classmethod
    def made_up(cls, prompt_ids: TokenIds, token_ids: TokenIds, policy_version: int = 0) -> Self:
        """A finished response that is given as these tokens."""
        count = len(token_ids)
        filled = array("f", [math.nan]) * count, array("b", [1]) * count, array("i", [policy_version]) * count
        prompt, tokens = Prompt(0, "", "", ModelInput(prompt_ids), ()), array("i", token_ids.astype(np.int32).tobytes())
        return cls(prompt, 0, tokens, *filled, status=Status.DONE, stopped=True, sampled=count, is_given=True)

    @property
    def key(self) -> Key:
        return self.prompt.key, self.sample

    @property
    def length(self) -> int:
        return len(self.token_ids)

    @property
    def truncated(self) -> bool:
        return not self.stopped

    @property
    def context(self) -> TokenIds:
        return np.concatenate([self.prompt.token_ids, self.token_ids])

    @property
    def input(self) -> ModelInput:
        """What the model reads to write the next token."""
        return ModelInput(self.context, self.prompt.input.pictures)

    @property
    def whole_response(self) -> list[int]:
        """As graders and people read it, which is with its hint."""
        return [*self.prompt.hint_ids, *self.token_ids]

    @property
    def nan_count(self) -> int:
        """The sampled tokens whose log-prob is NaN, which shows a broken sampler."""
        if self.is_given:
            return 0
        return int((np.isnan(self.logprobs) & np.array(self.loss_mask, bool)).sum())

    def turns(self) -> list[list[int]]:
        """The sampled tokens of each turn, after any hint. There is no empty one after the last reply."""
        bounds = pairwise([0, *(reply.turn_end for reply in self.replies), self.length])
        turns = [list(compress(self.token_ids[start:end], self.loss_mask[start:end])) for start, end in bounds]
        turns[0][:0] = self.prompt.hint_ids
        return turns if turns[-1] else turns[:-1]

    def turn_counts(self) -> TurnCounts:
        if not self.replies:
            return TurnCounts()
        calls = [pair for reply in self.replies for pair in zip(reply.statuses, reply.texts, strict=False)]
        statuses = [status for status, _ in calls]
        failure = next((text[-200:] for status, text in calls if status != "ok"), "")
        return TurnCounts(len(self.turns()), len(calls), statuses.count("error"), statuses.count("timeout"), failure)

    def end_of_turn(self, count: int) -> "array[int]":
        """The last tokens, as far as they were sampled since the last insertion."""
        mask = self.loss_mask[-count:].tobytes()
        return self.token_ids[self.length - len(mask) + mask.rfind(0) + 1 :]

    def append(self, token: int, logprob: float, policy_version: int) -> None:
        """Add a sampled token. The turn ends if that reaches its limit."""
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        self.loss_mask.append(1)
        self.policy_versions.append(policy_version)
        self.sampled += 1
        if self.sampled >= self.turn_limit:
            self.status = Status.WAITING

    def stop(self) -> None:
        """End the turn, since the last token was a stop token or completed a stop string."""
        self.status, self.stopped = Status.WAITING, True

    def insert(self, token_ids: Sequence[int]) -> None:
        """Add tokens that the model reads but did not write, and so is not trained on."""
        count = len(token_ids)
        self.token_ids.extend(token_ids)
        self.logprobs.extend([0.0] * count)
        self.loss_mask.extend([0] * count)
        self.policy_versions.extend(self.policy_versions[-1:] * count)

    def give(self, token_ids: Sequence[int]) -> None:
        """Add tokens from the data, which the model is trained on as if it had written them."""
        count = len(token_ids)
        self.token_ids.extend(token_ids)
        self.logprobs.extend([math.nan] * count)
        self.loss_mask.extend([1] * count)
        self.policy_versions.extend([0] * count)
        self.sampled += count

    def begin_turn(self, limit: int) -> None:
        self.status, self.stopped, self.turn_limit = Status.RUNNING, False, limit

    def rewind(self, sampled: int) -> None:
        """Drop every sampled token after that many, with all that follows the first of them."""
        if sampled < self.sampled:
            end = int(np.flatnonzero(self.loss_mask)[sampled])
            for name in _PER_TOKEN:
                del getattr(self, name)[end:]
            self.status, self.stopped, self.sampled = Status.RUNNING, False, sampled

    def copy(self, prompt: Prompt) -> Self:
        return replace(self, prompt=prompt, **{name: getattr(self, name)[:] for name in _PER_TOKEN})


@dataclass(frozen=True, eq=False)
class TrajectoryMetadata:
    """What every rank knows of a graded trajectory. Its tokens go only to the rank that trains on it."""

    score: Score
    length: int
    sampled: int
    truncated: bool
    nan_count: int  # of sampled tokens whose log-prob is NaN
    opening: TokenIds  # the first tokens, from which packing sees what responses share
    tokens_by_version: dict[int, int]
    text: str  # empty except on rank 0 and the rank that graded it
    trajectory: Trajectory | None  # None except on the rank that graded it
    counts: TurnCounts
    turns: Turns  # held where `text` is, and only with tools or an environment

    @classmethod
    def of(cls, trajectory: Trajectory, score: Score, text: str = "", turns: Turns = ()) -> Self:
        versions, counts = np.unique(trajectory.policy_versions, return_counts=True)
        return cls(
            score=score,
            length=trajectory.length,
            sampled=trajectory.sampled,
            truncated=trajectory.truncated,
            nan_count=trajectory.nan_count,
            opening=np.array(trajectory.token_ids[:_OPENING_TOKENS]),
            tokens_by_version=dict(zip(versions.tolist(), counts.tolist(), strict=True)),
            text=text,
            trajectory=trajectory,
            counts=trajectory.turn_counts(),
            turns=turns,
        )


@dataclass(frozen=True, eq=False)
class Group:
    """A prompt's graded responses, whose rewards are compared with one another."""

    prompt: Prompt
    responses: tuple[TrajectoryMetadata, ...]

    @property
    def correct_count(self) -> int:
        return [each.score.reason for each in self.responses].count(Reason.CORRECT)


class Member(NamedTuple):
    """One response, with the group that it belongs to."""

    group: Group
    sample: int  # its place in that group

    @property
    def response(self) -> TrajectoryMetadata:
        return self.group.responses[self.sample]


def members_of(groups: Iterable[Group]) -> list[Member]:
    """In the order of `responses_of`, so a response's place in a rollout also finds its group."""
    return [Member(group, sample) for group in groups for sample in range(len(group.responses))]


def responses_of(groups: Iterable[Group]) -> list[TrajectoryMetadata]:
    return [response for group in groups for response in group.responses]
