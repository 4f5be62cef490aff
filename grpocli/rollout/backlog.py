"""The groups that are started and not yet trained on, and the rules for starting and taking them.

Every rank holds the same backlog and changes it alike, from token counts alone.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Part = tuple[int, int]  # a group's key, and how many of its responses one replica holds


class Ticket(NamedTuple):
    key: int  # the prompt's position in the stream
    first_step: int
    replica: int  # which grades it, and holds it between steps


class Backlog:
    """A step takes `batch` groups of `size` responses, and each group is due `max_staleness` steps after its first."""

    def __init__(self, tickets: Iterable[Ticket], step: int, batch: int, size: int, max_staleness: int) -> None:
        self.tickets = {ticket.key: ticket for ticket in tickets}  # oldest first
        self.whole: set[int] = set()
        self._finished: Counter[int] = Counter()
        self._step, self._batch, self._size, self._max_staleness = step, batch, size, max_staleness

    def headroom(self, wanted: int) -> int:
        """How many more groups can be trained on in time, while this step still takes `wanted`."""
        return wanted + self._batch * self._max_staleness - len(self.tickets)

    def start(self, keys: Sequence[int], replicas: Sequence[int]) -> list[Ticket]:
        tickets = [Ticket(key, self._step, replica) for key, replica in zip(keys, replicas, strict=True)]
        self.tickets.update(zip(keys, tickets, strict=True))
        return tickets

    def count_finished(self, parts: Iterable[Part]) -> None:
        for key, responses in parts:
            self._finished[key] += responses
            if self._finished[key] == self._size:
                self.whole.add(key)

    def takeable(self, wanted: int) -> list[Ticket]:
        """The oldest whole groups, up to `wanted`, less the places that unfinished older ones need to be in time."""
        chosen: list[Ticket] = []
        unfinished = reserved = 0
        for key, ticket in self.tickets.items():
            if len(chosen) + reserved >= wanted:
                break
            if key in self.whole:
                chosen.append(ticket)
                continue
            unfinished += 1
            later_steps = ticket.first_step + self._max_staleness - self._step
            reserved = max(reserved, unfinished - later_steps * self._batch)
        return chosen

    def remove(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            del self.tickets[ticket.key]
            self.whole.remove(ticket.key)
