"""The order in which training meets the problems."""

import numpy as np

from grpocli.prompts.problems import Problems
from grpocli.records import Prompt


class PromptStream:
    """An endless stream, reshuffled each epoch. A position alone identifies a prompt, so it resumes exactly."""

    def __init__(self, problems: Problems, seed: int) -> None:
        self._problems, self._seed = problems, seed
        self._epoch, self._order = -1, np.arange(0)

    def __len__(self) -> int:
        """The prompts in one epoch."""
        return len(self._problems)

    def at(self, position: int) -> Prompt:
        epoch, index = divmod(position, len(self))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(len(self))
        return self._problems.prompt(int(self._order[index]), key=position)
