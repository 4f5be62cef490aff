"""How each problem has fared, and the choice of prompts that follows from it."""

import logging
from typing import NamedTuple

import numpy as np

from grpocli.config.sections import RolloutConfig
from grpocli.prompts.stream import PromptStream
from grpocli.records import Arrays
from grpocli.trajectory import Group

log = logging.getLogger(__name__)

# GRESO's rule: after z visits in a row without signal, a prompt is taken with this chance to the power z.
_CHANCE_AFTER_A_DEAD_VISIT = 0.5
_LOWEST_CHANCE = 0.01  # hard problems become solvable, so none is lost for good


class Visits(NamedTuple):
    """One problem's record over the run."""

    visits: int = 0
    responses: int = 0
    correct: int = 0
    last_responses: int = 0
    last_correct: int = 0
    dead_in_a_row: int = 0

    @property
    def pass_rate(self) -> float | None:
        return self.correct / self.responses if self.visits else None

    @property
    def last_pass_rate(self) -> float | None:
        return self.last_correct / self.last_responses if self.visits else None


class History:
    """Every problem's record, by its id, so the repeats of a problem share theirs."""

    def __init__(self, config: RolloutConfig, distinct_problems: int) -> None:
        self._config, self._distinct_problems = config, distinct_problems
        self._visits: dict[int, Visits] = {}
        self._retired: set[int] = set()
        self._has_warned = False

    def __getitem__(self, problem: int) -> Visits:
        return self._visits.get(problem, Visits())

    def record(self, group: Group, *, is_useful: bool) -> None:
        problem = int(group.prompt.problem_id, 16)
        before = self[problem]
        dead_in_a_row = 0 if is_useful else before.dead_in_a_row + 1
        if group.prompt.hint:  # it shows whether the problem is worth sampling, but not whether the model can solve it
            self._enter(problem, before._replace(dead_in_a_row=dead_in_a_row))
            return
        responses, correct = len(group.responses), group.correct_count
        visits = Visits(
            visits=before.visits + 1,
            responses=before.responses + responses,
            correct=before.correct + correct,
            last_responses=responses,
            last_correct=correct,
            dead_in_a_row=dead_in_a_row,
        )
        self._enter(problem, visits)
        if self._retired and not (self._leaves_a_batch or self._has_warned):
            log.warning(
                "--retire_above leaves less than a batch, so retired problems return. Add harder --prompt_data."
            )
            self._has_warned = True

    def chance(self, problem: int) -> float:
        """That it is sampled when its turn comes."""
        if problem in self._retired and self._leaves_a_batch:
            return 0.0
        if self._config.prompt_selection == "uniform":
            return 1.0
        return max(_LOWEST_CHANCE, _CHANCE_AFTER_A_DEAD_VISIT ** self[problem].dead_in_a_row)

    def state_arrays(self) -> Arrays:
        return {
            "history/problems": np.array(list(self._visits), np.uint64),
            "history/visits": np.array(list(self._visits.values()), np.int64),
        }

    def load_state_arrays(self, arrays: Arrays) -> None:
        if "history/problems" in arrays:
            for problem, row in zip(
                arrays["history/problems"].tolist(), arrays["history/visits"].tolist(), strict=True
            ):
                self._enter(problem, Visits(*row))

    def _enter(self, problem: int, visits: Visits) -> None:
        self._visits[problem] = visits
        bar = self._config.retire_above
        if bar is not None and (visits.last_pass_rate or 0.0) >= bar:
            self._retired.add(problem)
        else:
            self._retired.discard(problem)

    @property
    def _leaves_a_batch(self) -> bool:
        return self._distinct_problems - len(self._retired) >= self._config.rollout_batch_size


class Selection:
    """Chooses one step's prompts from the stream. Each draw depends on the seed and the position alone."""

    def __init__(self, stream: PromptStream, history: History) -> None:
        self._stream, self._history = stream, history
        self.position = stream.drawn
        self.skipped = 0

    def next_key(self) -> int:
        while not self._is_taken(self.position):
            self.position += 1
            self.skipped += 1
        self.position += 1
        return self.position - 1

    def _is_taken(self, position: int) -> bool:
        chance = self._history.chance(self._stream.id_at(position))
        if chance in (0, 1):
            return bool(chance)
        return np.random.default_rng([self._stream.seed, position, 2]).random() < chance
