"""The rewards that the flags name, and the task that they make of each source."""

from collections.abc import Iterable
from typing import NamedTuple

from grpocli.config.sections import RewardConfig
from grpocli.config.values import comma_list, for_source, weighted
from grpocli.errors import UserError
from grpocli.reward.plugins import Plugin
from grpocli.task import ACC, BUILT_IN, SourceName, Task


class RewardTerm(NamedTuple):
    """One --reward_fn."""

    name: str  # what it is logged under
    spec: str
    weight: float
    source: str | None  # None for every source


def reward_terms(config: RewardConfig) -> list[RewardTerm]:
    terms: list[RewardTerm] = []
    for source, text in map(for_source, config.reward_fn):
        spec, weight = weighted(text)
        terms.append(RewardTerm(_name_for(spec, source, terms), spec, weight, source))
    return terms


def _name_for(spec: str, source: str | None, earlier: list[RewardTerm]) -> str:
    """A function that serves several sources has one name. Any other whose name is taken gets a number after it."""
    if spec == BUILT_IN:
        return BUILT_IN
    for term in earlier:
        if term.spec == spec and source and term.source not in (None, source):
            return term.name
    name = stem = spec.rpartition(":")[2]
    number = 1
    while name in (BUILT_IN, *(term.name for term in earlier)):
        number += 1
        name = f"{stem}_{number}"
    return name


def is_named(source: SourceName, terms: Iterable[RewardTerm]) -> bool:
    return any(term.source and source.answers_to(term.source) for term in terms)


def environment_name(config: RewardConfig) -> str | None:
    """What the rewards of --env are logged under."""
    return config.env.rpartition(":")[2] if config.env else None


def reward_names(config: RewardConfig) -> list[str]:
    """Every name that a score's `rewards` can be under."""
    terms = reward_terms(config)
    names = [term.name for term in terms]
    if environment := environment_name(config):
        names.append(environment)
    elif all(term.source for term in terms):  # a source that none of them names gets the built-in grader
        names.append(BUILT_IN)
    return list(dict.fromkeys(names))


def named_sources(config: RewardConfig) -> dict[str, str]:
    """Each source that a flag names, with that flag."""
    flags = {"reward_fn": config.reward_fn, "accuracy_from": comma_list(config.accuracy_from or "")}
    return {source: flag for flag, values in flags.items() for source, _ in map(for_source, values) if source}


class Rewards:
    """The run's reward functions, loaded and checked."""

    def __init__(self, config: RewardConfig, *, has_teacher: bool = False) -> None:
        self._has_teacher = has_teacher
        self.terms = reward_terms(config)
        self.plugins = {
            term.name: Plugin.load("reward_fn", term.spec, config.reward_inputs)
            for term in self.terms
            if term.name != BUILT_IN
        }
        self._environment = environment_name(config)
        if self._environment in (BUILT_IN, *self.plugins):
            raise UserError(f"--env and a reward would both be logged as {self._environment}. Rename one.")
        # By source, or None for all. The last one that is given for it holds.
        self._deciders = dict(map(for_source, comma_list(config.accuracy_from or "")))
        known = dict.fromkeys([BUILT_IN, *reward_names(config)])
        for name in self._deciders.values():
            if name not in known:
                raise UserError(f"--accuracy_from {name}: choose among {', '.join(known)}.")

    def task(self, source: SourceName) -> Task:
        """The rewards that name this source and those that name none, or else the built-in grader's."""
        terms = [term for term in self.terms if term.source is None or source.answers_to(term.source)]
        weights: dict[str, float] = {}
        for term in terms:
            weights[term.name] = weights.get(term.name, 0.0) + term.weight
        if self._environment:
            weights[self._environment] = 1.0
        weights = weights or {BUILT_IN: 1.0}
        accuracy_from = self._decider(source, weights)
        plugins = [self.plugins[name] for name in weights.keys() & self.plugins]
        reads_verdicts = any(each.needs_verdicts for each in plugins)
        # A teacher needs no gold answers, though they are graded where there are some.
        only_distils = self._has_teacher and not terms
        return Task(
            name=source.name,
            weights=tuple(weights.items()),
            accuracy_from=accuracy_from,
            environment=self._environment,
            reads_verdicts=reads_verdicts,
            expects_acc=any(each.signature.spells_key(ACC) for each in plugins),
            needs_gold=(BUILT_IN in weights or reads_verdicts or accuracy_from == BUILT_IN) and not only_distils,
        )

    def plugins_of(self, task: Task) -> dict[str, Plugin]:
        return {name: plugin for name, plugin in self.plugins.items() if name in task.rewards}

    def _decider(self, source: SourceName, weights: dict[str, float]) -> str | None:
        """An --accuracy_from that names no source holds for those that have its reward."""
        choices = dict.fromkeys([BUILT_IN, *weights])
        for named, name in reversed(self._deciders.items()):
            if named and source.answers_to(named):
                if name not in choices:
                    raise UserError(
                        f"--accuracy_from {named}={name}: {source.name} does not have that reward."
                        f" Choose among {', '.join(choices)}."
                    )
                return name
        general = self._deciders.get(None)
        return general if general in choices else None
