"""The order in which training meets the problems."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from grpocli.prompts.problems import Problems
from grpocli.records import Prompt


class PromptStream:
    """An endless stream, reshuffled each epoch. A position alone identifies a prompt, so it resumes exactly."""

    def __init__(self, problems: Problems, seed: int) -> None:
        self._problems, self._seed = problems, seed
        self._epoch = -1
        self._order = np.arange(0)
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
        epoch, index = divmod(position, len(self))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(len(self))
        return self._problems.prompt(int(self._order[index]), key=position)
