"""Label each group by whether, and why, its rewards vary."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from statistics import fmean

from grpocli.records import Group

_TOLERANCE = 1e-8


class Label(StrEnum):
    ALL_MAX = "all_max"
    SILENT = "silent"
    OUTCOME_VARIATION = "outcome_variation"
    PROCESS_ONLY_VARIATION = "process_only_variation"

    @property
    def informative(self) -> bool:
        return self not in (Label.ALL_MAX, Label.SILENT)


def varies(values: Sequence[float]) -> bool:
    return bool(values) and max(values) - min(values) > _TOLERANCE


@dataclass(frozen=True)
class Labeller:
    highest_outcome: float
    process_weight: float | None  # None without process rewards

    def __call__(self, group: Group) -> Label:
        """A response's process reward is the mean of its steps', and is taken to be at most 1."""
        outcomes = totals = [response.score.outcome for response in group.responses]
        process = [fmean([step.reward for step in response.steps] or [0.0]) for response in group.responses]
        weight = self.process_weight or 0.0
        if self.process_weight is not None:
            totals = [each.score.reward + weight * steps for each, steps in zip(group.responses, process, strict=True)]
        if totals and not varies([*totals, self.highest_outcome + weight]):
            return Label.ALL_MAX
        if not varies(totals):
            return Label.SILENT
        if not varies(outcomes) and weight and varies(process):
            return Label.PROCESS_ONLY_VARIATION
        return Label.OUTCOME_VARIATION
