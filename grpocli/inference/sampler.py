"""What the rest of the program knows of a sampler."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from grpocli.model.weights import Weights
from grpocli.prompts.chat_format import ChatFormat
from grpocli.records import Prompt
from grpocli.trajectory import Trajectory


@dataclass(frozen=True)
class SamplingParams:
    """How the responses of one step, or of one evaluation, are sampled."""

    n: int  # responses for each prompt
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = -1
    seed: tuple[int, ...] = (0,)  # the run's seed, the step, and whether this is an evaluation
    policy_version: int = 0  # the step that the sampler's weights come from
    renormalised: bool = False  # the log-probs are those after top-k and top-p, as vLLM's always are
    context: int = sys.maxsize  # the most tokens in a prompt and its response together
    max_inserted: int = 0  # the most tokens that the environment adds to a response
    has_turns: bool = False  # a response that stops may go on, so its cache is worth keeping
    ignore_stops: bool = False  # so that every response reaches the limit

    def seed_for(self, trajectory: Trajectory) -> int:
        """For the tokens from here on. It depends on no rank or batch, and so neither does a sample."""
        entropy = [*self.seed, *trajectory.key, *([trajectory.sampled] if trajectory.sampled else [])]
        return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0] >> 1)

    def limit_for(self, prompt: Prompt) -> int:
        """A hint counts towards the length limit."""
        return min(self.max_tokens - len(prompt.hint_ids), self.context - len(prompt.token_ids) - self.max_inserted)

    def stops_of(self, chat_format: ChatFormat) -> ChatFormat:
        """The format whose stop tokens and strings end a turn."""
        return ChatFormat(chat_format.tokenizer, frozenset()) if self.ignore_stops else chat_format


@dataclass
class Usage:
    """How much a batch has decoded."""

    steps: int = 0
    slots: int = 0  # the most responses in one step

    def count(self, responses: int) -> None:
        self.steps += 1
        self.slots = max(self.slots, responses)


class Batch(Protocol):
    """Responses being decoded under one set of weights. Their keys and values stay cached between calls."""

    usage: Usage

    def add(self, trajectories: Sequence[Trajectory]) -> None: ...

    def advance(self, stop: Callable[[], bool]) -> Iterator[Trajectory]:
        """Decodes until each trajectory has its quota or `stop()` is true, and yields those whose turn has ended.

        The caller may add more meanwhile. While some wait for room in the cache, the others run past their quotas.
        """

    def close(self) -> None: ...


class Sampler(Protocol):
    """An engine that shares its device with the learner, and takes turns with it."""

    def wake(self, weights: Weights | None) -> float:
        """Gets ready to sample from `weights`, and returns the seconds spent copying them.

        None keeps the last ones, which only --sync_params_every asks for.
        """

    def open_batch(self, sampling: SamplingParams, slots: int | None = None) -> Batch:
        """`slots` is the most trajectories that it should hold at once, if more are to come after the first."""

    def sleep(self) -> None:
        """Gives memory back to the learner."""
