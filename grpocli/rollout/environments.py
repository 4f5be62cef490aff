"""Environments decide what follows each of the model's turns."""

import sys
from collections.abc import Sequence
from typing import Protocol

from grpocli.prompts.chat_format import ChatFormat
from grpocli.trajectory import Trajectory

_TIME_IS_UP = "\n\nMy time is up, so I will answer now."


class Environment(Protocol):
    """The other side of a response. What it does follows from the trajectory alone, so a resumed run repeats it."""

    max_inserted: int  # the most tokens that it adds to one response

    def turn_limit(self, trajectory: Trajectory) -> int:
        """The number of sampled tokens at which the coming turn ends, unless the model stops sooner."""

    def step(self, trajectory: Trajectory) -> Sequence[int] | None:
        """After a turn: the tokens to insert before the next one, or None to end the response."""


class SingleTurn:
    """The model answers once."""

    max_inserted = 0

    def turn_limit(self, trajectory: Trajectory) -> int:
        return sys.maxsize

    def step(self, trajectory: Trajectory) -> None:
        return None


class ThinkingBudget:
    """Interrupts the model after `budget` tokens, and closes its thinking for it if that is still open."""

    def __init__(self, budget: int, chat_format: ChatFormat) -> None:
        self._budget, self._chat_format = budget, chat_format
        self._closing = chat_format.encode(_TIME_IS_UP + chat_format.thinking.closing)
        self.max_inserted = len(self._closing)

    def turn_limit(self, trajectory: Trajectory) -> int:
        return self._budget if trajectory.sampled < self._budget else sys.maxsize

    def step(self, trajectory: Trajectory) -> Sequence[int] | None:
        if trajectory.stopped:
            return None
        text = self._chat_format.decode(trajectory.token_ids)
        return [] if any(end in text for end in self._chat_format.thinking.ends) else self._closing
