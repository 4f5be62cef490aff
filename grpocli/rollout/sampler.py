"""What the rest of the program knows of a sampler."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from grpocli.model.weights import Weights
from grpocli.prompts.chat_format import ChatFormat
from grpocli.records import Completion, Prompt, TokenIds

_NEVER = 2**62


@dataclass(frozen=True)
class Sampling:
    n: int
    max_tokens: int
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = -1
    stop_strings: tuple[str, ...] = ()
    seed: tuple[int, ...] = (0,)  # the run's seed, the step, and whether this is an evaluation
    to_the_limit: bool = False  # no token ends a response, as a dry run needs
    weights_step: int = 0  # the step that the sampler's weights come from
    renormalised: bool = False  # the log-probs are those after top-k and top-p, as vLLM's always are
    thinking_budget: int | None = None
    closing_ids: tuple[int, ...] = ()  # inserted into a response that is still thinking then

    def seed_for(self, prompt: Prompt, index: int, start: int = 0) -> int:
        """Independent of ranks and batches, so that a sample is too. One that goes on from `start` gets another."""
        entropy = [*self.seed, prompt.key, index, *([start] if start else [])]
        return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0] >> 1)

    def limit_for(self, prompt: Prompt, context: int) -> int:
        return min(self.max_tokens, context - len(prompt.token_ids) - len(self.closing_ids))

    @property
    def stop_reach(self) -> int:
        """The tokens that a stop string lies within: each holds a byte, but for a few that only pad the head."""
        return max((len(string.encode()) + 8 for string in self.stop_strings), default=0)

    def ends_in_stop_string(self, tokens: list[int], chat_format: ChatFormat) -> bool:
        if not self.stop_strings:
            return False
        tail = chat_format.decode(tokens[-self.stop_reach :])
        return any(string in tail for string in self.stop_strings)


@dataclass(eq=False)
class Draft:
    """A response that is still being sampled. The three lists have one entry for each token so far."""

    prompt_index: int
    sample: int
    prompt: Prompt
    limit: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    weight_steps: list[int] = field(default_factory=list)
    stopped: bool = False
    quota: int = _NEVER  # the length that this round must bring it to
    pause_at: int = _NEVER  # the length at which its batch hands it back
    inserted: range = range(0)  # the places of the tokens that were not sampled

    @property
    def length(self) -> int:
        """In sampled tokens."""
        return len(self.tokens) - len(self.inserted)

    @property
    def room(self) -> int:
        return min(self.limit, self.pause_at) - self.length

    @property
    def done(self) -> bool:
        return self.stopped or self.room <= 0

    @property
    def is_behind(self) -> bool:
        return self.length < self.quota and not self.done

    @property
    def position(self) -> int:
        """That of the newest token."""
        return len(self.prompt.token_ids) + len(self.tokens) - 1

    @property
    def context(self) -> TokenIds:
        return np.concatenate([self.prompt.token_ids, np.array(self.tokens, np.int32)])

    def append(self, token: int, logprob: float, weights_step: int) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.weight_steps.append(weights_step)

    def take_up(self, earlier: Completion) -> None:
        assert earlier.weight_steps is not None
        self.tokens = earlier.token_ids.tolist()
        self.logprobs = earlier.logprobs.tolist()
        self.weight_steps = earlier.weight_steps.tolist()
        if earlier.loss_mask is not None and len(places := np.flatnonzero(~earlier.loss_mask)):
            self.inserted = range(int(places[0]), int(places[-1]) + 1)

    def insert(self, tokens: Sequence[int]) -> None:
        self.inserted = range(len(self.tokens), len(self.tokens) + len(tokens))
        for token in tokens:
            self.append(token, math.nan, self.weight_steps[-1])

    def cut(self, length: int) -> None:
        if length < self.length:
            if length < self.inserted.start:
                self.inserted = range(0)
            end = length + len(self.inserted)
            del self.tokens[end:], self.logprobs[end:], self.weight_steps[end:]
            self.stopped = False

    def completion(self) -> Completion:
        token_ids = np.array(self.tokens, np.int32)
        logprobs = np.array(self.logprobs, np.float32)
        loss_mask = np.isin(np.arange(len(token_ids)), self.inserted, invert=True) if self.inserted else None
        return Completion(token_ids, logprobs, not self.stopped, np.array(self.weight_steps, np.int32), loss_mask)


class Finished(NamedTuple):
    prompt: int  # its place among the prompts given
    sample: int
    completion: Completion


@dataclass
class Usage:
    steps: int = 0  # of decoding
    slots: int = 0  # the most responses in one of them

    def count(self, responses: int) -> None:
        self.steps += 1
        self.slots = max(self.slots, responses)


class Batch(Protocol):
    """Responses being decoded under one set of weights. Their keys and values stay cached between calls."""

    usage: Usage

    def add(self, drafts: Sequence[Draft]) -> None: ...

    def advance(self, stop: Callable[[], bool]) -> Iterator[Draft]:
        """Decode until no draft is behind, or `stop()` is true, and yield those that are done. The caller may add more.

        While some wait for room, the others run past their quotas: pausing them would cost their cache.
        """

    def close(self) -> None: ...


class Sampler(Protocol):
    def wake(self, weights: Weights | None) -> float:
        """Get ready to sample from `weights`, and return the seconds spent copying them.

        None keeps the last ones, which only --sync_params_every asks for.
        """

    def open_batch(self, sampling: Sampling, slots: int | None = None) -> Batch:
        """`slots` is the most drafts that it should hold at once, if more are to come after the first."""

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, stop: Callable[[], bool]) -> Iterator[Finished]:
        """Completions as they finish. Ends early once `stop()` is true."""

    def sleep(self) -> None:
        """Give memory back to the learner."""


def generate_whole(
    batch: Batch, prompts: Sequence[Prompt], sampling: Sampling, context: int, stop: Callable[[], bool]
) -> Iterator[Finished]:
    drafts = [
        Draft(index, sample, prompt, sampling.limit_for(prompt, context))
        for index, prompt in enumerate(prompts)
        for sample in range(sampling.n)
    ]
    with closing(batch):
        batch.add(drafts)
        for draft in batch.advance(stop):
            yield Finished(draft.prompt_index, draft.sample, draft.completion())
