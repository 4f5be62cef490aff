"""The rewards that the flags name, and the task that they make of each source."""

from typing import NamedTuple

from grpocli.config.sections import RewardConfig
from grpocli.config.values import weighted
from grpocli.errors import UserError
from grpocli.reward.plugins import Plugin
from grpocli.task import BUILT_IN, Task


class RewardTerm(NamedTuple):
    """One --reward_fn."""

    name: str  # what it is logged under
    spec: str
    weight: float


def reward_terms(config: RewardConfig) -> list[RewardTerm]:
    """A function whose name is taken gets a number after it."""
    terms: list[RewardTerm] = []
    for spec, weight in map(weighted, config.reward_fn):
        name = stem = spec.rpartition(":")[2]
        number = 1
        while spec != BUILT_IN and name in (BUILT_IN, *(term.name for term in terms)):
            number += 1
            name = f"{stem}_{number}"
        terms.append(RewardTerm(name, spec, weight))
    return terms


def environment_name(config: RewardConfig) -> str | None:
    """What the rewards of --env are logged under."""
    return config.env.rpartition(":")[2] if config.env else None


class Rewards:
    """The run's reward functions, loaded and checked."""

    def __init__(self, config: RewardConfig, *, has_teacher: bool = False) -> None:
        self._config, self._has_teacher = config, has_teacher
        self.terms = reward_terms(config)
        self.plugins = {
            term.name: Plugin.load("reward_fn", term.spec, config.reward_inputs)
            for term in self.terms
            if term.name != BUILT_IN
        }
        self._environment = environment_name(config)
        if self._environment in (BUILT_IN, *self.plugins):
            raise UserError(f"--env and a reward would both be logged as {self._environment}. Rename one.")

    def task(self, name: str, answer_format: str) -> Task:
        """The built-in grader gives the reward unless a function or an environment does."""
        weights: dict[str, float] = {}
        for term in self.terms:
            weights[term.name] = weights.get(term.name, 0.0) + term.weight
        if self._environment:
            weights[self._environment] = 1.0
        weights = weights or {BUILT_IN: 1.0}
        accuracy_from = self._config.accuracy_from
        if accuracy_from not in (None, BUILT_IN, *weights):
            raise UserError(f"--accuracy_from {accuracy_from}: choose among {', '.join({BUILT_IN: 0} | weights)}.")
        reads_verdicts = any(self.plugins[each].needs_verdicts for each in weights.keys() & self.plugins)
        # A teacher needs no gold answers, though they are graded where there are some.
        only_distils = self._has_teacher and not self.terms
        return Task(
            name=name,
            weights=tuple(weights.items()),
            answer_format=answer_format,
            accuracy_from=accuracy_from,
            environment=self._environment,
            reads_verdicts=reads_verdicts,
            needs_gold=(BUILT_IN in weights or reads_verdicts or accuracy_from == BUILT_IN) and not only_distils,
        )

    def plugins_of(self, task: Task) -> dict[str, Plugin]:
        return {name: plugin for name, plugin in self.plugins.items() if name in task.rewards}
