"""The groups that are started and not yet trained on, and the rules for starting and taking them.

Every rank holds the same buffer and changes it alike, from token counts alone.
"""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class PendingGroup(NamedTuple):
    """A group that is started and not yet graded."""

    key: int  # the prompt's position in the stream
    first_step: int
    replica: int  # the one that started it, and grades it
    hint_share: float = 0.0  # the run's when it began, from which its hint follows


class RolloutBuffer:
    """The pending groups. A step takes `batch` of them, and each is due `max_staleness` steps after its first."""

    def __init__(self, groups: Iterable[PendingGroup], step: int, batch: int, size: int, max_staleness: int) -> None:
        self.groups = {group.key: group for group in groups}  # oldest first
        self.whole: set[int] = set()  # those in which all `size` responses have finished
        self._finished: Counter[int] = Counter()
        self._step, self._batch, self._size, self._max_staleness = step, batch, size, max_staleness

    def headroom(self, wanted: int) -> int:
        """How many more groups can be trained on in time, while this step still takes `wanted`."""
        return wanted + self._batch * self._max_staleness - len(self.groups)

    def start(self, key: int, replica: int, hint_share: float = 0.0) -> PendingGroup:
        self.groups[key] = PendingGroup(key, self._step, replica, hint_share)
        return self.groups[key]

    def count_finished(self, keys: list[int]) -> None:
        """`keys` has a group's key once for each of its responses that has finished."""
        self._finished.update(keys)
        self.whole.update(key for key in keys if self._finished[key] == self._size)

    def takeable(self, wanted: int) -> list[int]:
        """The oldest whole groups, up to `wanted`, less the places that unfinished older ones need to be in time."""
        chosen: list[int] = []
        unfinished = reserved = 0
        for key, group in self.groups.items():
            if len(chosen) + reserved >= wanted:
                break
            if key in self.whole:
                chosen.append(key)
                continue
            unfinished += 1
            later_steps = group.first_step + self._max_staleness - self._step
            reserved = max(reserved, unfinished - later_steps * self._batch)
        return chosen

    def take(self, keys: list[int]) -> dict[int, int]:
        """Removes these groups, and returns the replica that grades each."""
        self.whole.difference_update(keys)
        return {key: self.groups.pop(key).replica for key in keys}
