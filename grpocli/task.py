"""A task: how one source's problems are prompted, rewarded and counted as correct.

Start-up resolves it once for each source. Every prompt carries its task, and the plan prints that same record.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

BUILT_IN = "math"  # the built-in grader's name among the rewards
ACC = "acc"  # the entry in which a verl reward says whether a response is correct


class SourceName(NamedTuple):
    """What a source is called."""

    name: str  # as in the metrics source/<name>/...
    aliases: frozenset[str] = frozenset()  # what flags may call it too: its file, or its data_source as written

    def answers_to(self, name: str) -> bool:
        return name == self.name or name in self.aliases


class Frame(NamedTuple):
    """What all of a source's rows put around their questions."""

    is_chat: bool = False  # whether they are messages, and not text
    turns: tuple[tuple[str, str], ...] = ()  # the role and text of a system message, and of any worked examples
    before: str = ""  # with `after`, an instruction within the user's own turn
    after: str = ""


class Rule(Enum):
    """What decides whether a response is correct, in order of precedence."""

    NAMED = auto()  # the reward that --accuracy_from names
    GRADER = auto()  # the built-in grader, which is among the rewards or is named
    ACC = auto()  # the `acc` that a reward returns
    ENVIRONMENT = auto()  # the environment's reward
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
    expects_acc: bool = False  # whether a reward's code spells `acc`; only its calls show whether it returns one
    needs_gold: bool = True  # whether a row without one is dropped
    frame: Frame = Frame()  # the one that its rows have
    shared_ends: tuple[str, str] = ("", "")  # what else its questions all begin and end with, within that frame
    training_frame: Frame | None = None  # for a benchmark: the one that its bare questions are given

    @property
    def rewards(self) -> dict[str, float]:
        return dict(self.weights)

    @property
    def is_rewarded_by_grader(self) -> bool:
        return BUILT_IN in self.rewards

    @property
    def relies_on_grader(self) -> bool:
        """Whether the flags give the built-in grader a part, whatever a row's gold is."""
        return self.is_rewarded_by_grader or self.reads_verdicts or self.accuracy_from == BUILT_IN

    def rule(self, *, gold_is_value: bool, has_acc: bool) -> Rule:
        """The first rule that applies to a response. `gold_is_value` says whether the grader can read its gold."""
        if self.accuracy_from:
            return Rule.GRADER if self.accuracy_from == BUILT_IN else Rule.NAMED
        if self.is_rewarded_by_grader:
            return Rule.GRADER
        if has_acc:
            return Rule.ACC
        if self.environment:
            return Rule.ENVIRONMENT
        return Rule.GOLD if gold_is_value else Rule.SUM
