"""What the rest of the program knows of a sampler."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from grpocli.model.weights import Weights
from grpocli.records import Completion, Prompt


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

    def seed_for(self, prompt: Prompt, index: int) -> int:
        """Independent of ranks and batches, so that a sample is too."""
        return int(np.random.SeedSequence([*self.seed, prompt.key, index]).generate_state(1, np.uint64)[0] >> 1)

    def limit_for(self, prompt: Prompt, context: int) -> int:
        return min(self.max_tokens, context - len(prompt.token_ids))


@dataclass(eq=False)
class Draft:
    """A response that is still being sampled. The three lists have one entry for each token so far."""

    prompt_index: int
    sample: int
    prompt: Prompt
    limit: int
    stream: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    weight_steps: list[int] = field(default_factory=list)
    stopped: bool = False

    @property
    def done(self) -> bool:
        return self.stopped or len(self.tokens) >= self.limit

    @property
    def position(self) -> int:
        """That of the newest token."""
        return len(self.prompt.token_ids) + len(self.tokens) - 1

    def append(self, token: int, logprob: float, weights_step: int) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.weight_steps.append(weights_step)

    def finished(self) -> "Finished":
        token_ids = np.array(self.tokens, np.int32)
        logprobs = np.array(self.logprobs, np.float32)
        completion = Completion(token_ids, logprobs, not self.stopped, np.array(self.weight_steps, np.int32))
        return Finished(self.prompt_index, self.sample, completion)


class Finished(NamedTuple):
    prompt: int  # its place among the prompts given
    sample: int
    completion: Completion


class Sampler(Protocol):
    def wake(self, weights: Weights | None) -> float:
        """Get ready to sample from `weights`, and return the seconds spent copying them.

        None keeps the last ones, which only --sync_params_every asks for.
        """

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, stop: Callable[[], bool]) -> Iterator[Finished]:
        """Completions as they finish. Ends early once `stop()` is true."""

    def sleep(self) -> None:
        """Give memory back to the learner."""
