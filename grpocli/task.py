"""A task: how one source's problems are prompted, rewarded and counted as correct.

Start-up resolves it once for each source. Every prompt carries its task, and the plan prints that same record.
"""

from dataclasses import dataclass
from enum import Enum, auto

BUILT_IN = "math"  # the built-in grader's name among the rewards


class Rule(Enum):
    """What decides whether a response is correct."""

    NAMED = auto()  # the reward that --accuracy_from names
    GRADER = auto()  # the built-in grader, which is among the rewards or is named
    GOLD = auto()  # the built-in grader, which gives no reward but can read the gold
    SUM = auto()  # the summed reward


@dataclass(frozen=True)
class Task:
    """The defaults describe plain maths."""

    name: str = ""  # the source's, as in the metrics source/<name>/...
    weights: tuple[tuple[str, float], ...] = ((BUILT_IN, 1.0),)  # each reward's name and weight
    answer_format: str = "boxed"
    accuracy_from: str | None = None
    environment: str | None = None  # the name of its reward
    reads_verdicts: bool = False  # whether a reward function builds on the built-in grader's verdict
    needs_gold: bool = True  # whether a row without one is dropped

    @property
    def rewards(self) -> dict[str, float]:
        return dict(self.weights)

    @property
    def is_rewarded_by_grader(self) -> bool:
        return BUILT_IN in self.rewards

    def rule(self, *, gold_is_value: bool) -> Rule:
        """The first rule that applies to a row. `gold_is_value` says whether the built-in grader can read its gold."""
        if self.accuracy_from:
            return Rule.GRADER if self.accuracy_from == BUILT_IN else Rule.NAMED
        if self.is_rewarded_by_grader:
            return Rule.GRADER
        return Rule.GOLD if gold_is_value else Rule.SUM
