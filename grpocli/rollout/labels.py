"""Label each group by whether, and why, its rewards vary."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean

from grpocli.records import Score
from grpocli.trajectory import Group, TrajectoryMetadata, responses_of

_TOLERANCE = 1e-8


class Label(StrEnum):
    """Whether a group's rewards vary, and which of them do."""

    ALL_MAX = "all_max"
    SILENT = "silent"
    OUTCOME_VARIATION = "outcome_variation"
    PROCESS_ONLY_VARIATION = "process_only_variation"

    @property
    def informative(self) -> bool:
        return self not in (Label.ALL_MAX, Label.SILENT)


def varies(values: Sequence[float]) -> bool:
    return bool(values) and max(values) - min(values) > _TOLERANCE


def _scores_to_compare(responses: Sequence[TrajectoryMetadata]) -> list[Score]:
    """An unscored response takes another's score, so that it adds no variation."""
    stand_in = next((each.score for each in responses if each.score.is_scored), None)
    return [stand_in if stand_in and not each.score.is_scored else each.score for each in responses]


@dataclass(frozen=True)
class Labeller:
    """Labels groups for dynamic sampling, the prompts' history and the `dyn/` metrics."""

    process_weight: float | None  # None without process rewards
    counts_outcomes: bool = True  # not under --outcome_weight 0

    def finds_signal(self, groups: Sequence[Group], *, with_critic: bool) -> bool:
        """Whether some reward that counts differs from another in its group. A critic compares across groups too."""
        for pool in [responses_of(groups)] if with_critic else [group.responses for group in groups]:
            if self.counts_outcomes and varies([each.score.reward for each in pool if each.score.is_scored]):
                return True
            if self.process_weight != 0 and varies([step.reward for each in pool for step in each.score.steps]):
                return True
        return False

    def __call__(self, group: Group) -> Label:
        """A response's process reward is the mean of its steps', and is taken to be at most 1."""
        scores = _scores_to_compare(group.responses)
        outcomes = totals = [score.outcome for score in scores]
        process = [
            fmean(step.reward for step in each.score.steps) if each.score.steps else 0.0 for each in group.responses
        ]
        weight = self.process_weight or 0.0
        if self.process_weight is not None:
            totals = [score.reward + weight * steps for score, steps in zip(scores, process, strict=True)]
        if totals and not varies([*totals, scores[0].highest_outcome + weight]):
            return Label.ALL_MAX
        if not varies(totals if self.counts_outcomes else process):
            return Label.SILENT
        if not (self.counts_outcomes and varies(outcomes)) and weight and varies(process):
            return Label.PROCESS_ONLY_VARIATION
        return Label.OUTCOME_VARIATION
