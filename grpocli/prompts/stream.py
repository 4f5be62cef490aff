"""The order in which training meets the problems."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from grpocli.prompts.problems import Problems
from grpocli.records import Prompt


class PromptStream:
    """An endless stream, reshuffled each epoch. A position alone identifies a prompt, so it resumes exactly."""

    def __init__(self, problems: Problems, seed: int) -> None:
        self._problems, self.seed = problems, seed
        # Groups in flight may come from earlier epochs.
        self._order = lru_cache(4)(lambda epoch: np.random.default_rng([seed, epoch]).permutation(len(problems)))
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
        return self._problems.prompt(self._index(position), key=position)

    def id_at(self, position: int) -> int:
        return self._problems.ids[self._index(position)]

    def _index(self, position: int) -> int:
        epoch, index = divmod(position, len(self))
        return int(self._order(epoch)[index])
