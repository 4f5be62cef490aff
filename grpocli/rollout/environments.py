"""Environments decide what follows each of the model's turns."""

import sys
from collections.abc import Sequence
from concurrent.futures import Future, wait
from typing import NamedTuple

from grpocli.prompts.chat_format import ChatFormat
from grpocli.trajectory import Reply, Trajectory

_TIME_IS_UP = "\n\nMy time is up, so I will answer now."


class NextTurn(NamedTuple):
    """What follows one of the model's turns."""

    token_ids: Sequence[int] | None = None  # to insert before the next turn; None ends the response
    reply: Reply | None = None
    is_cut_off: bool = False  # it ends unfinished, and so counts as truncated


class Environment:
    """The other side of a response. In this plainest one, the model answers once."""

    max_inserted = 0  # the most tokens that it adds to a response beyond --generate_max_length
    delay = 0  # the tokens that other responses decode before a future's result is waited for

    def turn_limit(self, trajectory: Trajectory) -> int:
        """The number of sampled tokens at which the coming turn ends, unless the model stops sooner."""
        return sys.maxsize

    def step(self, trajectory: Trajectory, room: int) -> NextTurn | Future[NextTurn]:
        """`room` is the tokens left to the response. The result must follow from these alone, for a run to resume."""
        return NextTurn()

    def wait(self, reply: Future[NextTurn], seconds: float) -> bool:
        """Waits on the main thread for a future that `step` gave, and says whether it is done."""
        return not wait([reply], seconds).not_done

    def forget(self, trajectory: Trajectory) -> None:
        """The response has ended, or is paused until a later step."""

    def close(self) -> None:
        """The run has ended."""


class ThinkingBudget(Environment):
    """Interrupts the model after `budget` tokens, and closes its thinking for it if that is still open."""

    def __init__(self, budget: int, chat_format: ChatFormat) -> None:
        self._budget, self._chat_format = budget, chat_format
        self._closing = chat_format.encode(_TIME_IS_UP + chat_format.thinking.closing)
        self.max_inserted = len(self._closing)

    def turn_limit(self, trajectory: Trajectory) -> int:
        budget = self._budget - len(trajectory.prompt.hint_ids)
        return budget if trajectory.sampled < budget else sys.maxsize

    def step(self, trajectory: Trajectory, room: int) -> NextTurn:
        if trajectory.stopped:
            return NextTurn()
        text = self._chat_format.decode(trajectory.token_ids)
        return NextTurn([] if any(end in text for end in self._chat_format.thinking.ends) else self._closing)
