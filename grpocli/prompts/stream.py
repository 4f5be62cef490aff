"""The order in which training meets the problems."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from grpocli.records import Prompt

_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples spread evenly, so that every batch has nearly the right shares


class Pool(Protocol):
    """The problems that a stream draws from."""

    @property
    def ids(self) -> Sequence[int]: ...

    @property
    def source_numbers(self) -> Sequence[int]: ...

    def __len__(self) -> int: ...

    def prompt(self, index: int, key: int) -> Prompt: ...


def _shuffled(count: int, *seed: int) -> NDArray[np.int64]:
    return np.random.default_rng(seed).permutation(count)


class _Mixture:
    """The order of an epoch under --data_weights. Each source is reshuffled whenever it runs out."""

    def __init__(self, problems: Pool, seed: int, shares: Sequence[float]) -> None:
        numbers = np.array(problems.source_numbers)
        self._members = [np.flatnonzero(numbers == source) for source in range(len(shares))]
        self._bounds = np.cumsum(shares)[:-1]
        self._length, self._seed = len(problems), seed
        self._drawn_before = [np.zeros(len(shares), np.int64)]  # by epoch, from each source

    def order(self, epoch: int) -> NDArray[np.int64]:
        while len(self._drawn_before) <= epoch:
            counts = np.bincount(self._sources(len(self._drawn_before) - 1), minlength=len(self._members))
            self._drawn_before.append(self._drawn_before[-1] + counts)
        sources = self._sources(epoch)
        order = np.zeros(self._length, np.int64)
        for source, members in enumerate(self._members):
            places = np.flatnonzero(sources == source)
            passes, offsets = np.divmod(self._drawn_before[epoch][source] + np.arange(len(places)), len(members))
            for number, first, count in zip(*np.unique(passes, return_index=True, return_counts=True), strict=True):
                part = slice(first, first + count)
                order[places[part]] = members[_shuffled(len(members), self._seed, number, source, 1)[offsets[part]]]
        return order

    def _sources(self, epoch: int) -> NDArray[np.intp]:
        positions = epoch * self._length + np.arange(self._length)
        return np.searchsorted(self._bounds, positions * _GOLDEN_RATIO % 1, side="right")


class PromptStream:
    """An endless stream, reshuffled each epoch. A position alone identifies a prompt, so it resumes exactly."""

    def __init__(self, problems: Pool, seed: int, shares: Sequence[float] | None = None) -> None:
        """`shares` are the sources'. An epoch keeps its length, so a source may repeat within it or not finish."""
        self._problems, self.seed = problems, seed
        order = _Mixture(problems, seed, shares).order if shares else partial(_shuffled, len(problems), seed)
        self._order = lru_cache(4)(order)  # groups in flight may come from earlier epochs
        self.drawn = 0  # by the steps that are whole

    def state_dict(self) -> dict[str, Any]:
        return {"prompts_drawn": self.drawn}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.drawn = state["prompts_drawn"]

    @property
    def epoch(self) -> int:
        """That of the last prompt drawn, from 0."""
        return max(0, self.drawn - 1) // len(self)

    def __len__(self) -> int:
        """The prompts in one epoch."""
        return len(self._problems)

    def at(self, position: int) -> Prompt:
        return self._problems.prompt(self.index_at(position), key=position)

    def index_at(self, position: int) -> int:
        """The problem's place in the pool."""
        epoch, index = divmod(position, len(self))
        return int(self._order(epoch)[index])

    def id_at(self, position: int) -> int:
        return self._problems.ids[self.index_at(position)]
