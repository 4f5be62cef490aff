"""Check that each source's rewards fit its rows."""

import logging
from collections.abc import Sequence
from itertools import chain

from grpocli.config.config import Config
from grpocli.errors import UserError
from grpocli.prompts.problems import Problems
from grpocli.reward.notes import reward_warnings
from grpocli.reward.process import PluginSource, StepSource
from grpocli.reward.rewards import Rewards, named_sources
from grpocli.startup.data import Data
from grpocli.task import SourceName

log = logging.getLogger(__name__)


def check_named_sources(config: Config, sources: Sequence[SourceName]) -> None:
    """A misspelt source would leave its rows to another reward."""
    has_read_all = not (config.mode.eval_only or config.continued) and (
        config.evaluation.eval_data is None or (config.evaluates and config.evaluation.test_split == "all")
    )
    for name, flag in named_sources(config.reward).items():
        if sources and not any(source.answers_to(name) for source in sources):
            present = ", ".join(dict.fromkeys(source.name for source in sources))
            if has_read_all:
                raise UserError(f"--{flag} {name}=...: there is no source {name!r}. Choose among {present}.")
            log.warning(f"--{flag} {name}=... has no effect, since the sources that are read are {present}.")


def check_rewards(config: Config, rewards: Rewards, step_source: StepSource | None, data: Data) -> None:
    if data.problems and isinstance(step_source, PluginSource):
        columns = [*chain(*data.problems.column_names.values()), "steps"]
        step_source.plugin.check_columns(columns, "the training data")
    for name, rows in data.sets.items():
        described = name if rows is data.problems else f"{name}, which evaluation grades with it too,"
        _check_columns(rewards, rows, described)
    if data.problems and not config.objective.imitates:
        _warn_of_unlikely_rewards(config, rewards, data.problems)


def _check_columns(rewards: Rewards, problems: Problems, described: str) -> None:
    """Each column that a function needs must be in some source that it rewards."""
    tasks = problems.by_task()
    for name, plugin in rewards.plugins.items():
        if columns := [problems.column_names[task] for task in tasks if name in task.rewards]:
            plugin.check_columns(dict.fromkeys(chain(*columns)), described)


def _warn_of_unlikely_rewards(config: Config, rewards: Rewards, problems: Problems) -> None:
    for task, indices in problems.by_task().items():
        prompts = (problems.prompt(index, index) for index in indices)
        for warning in reward_warnings(rewards, task, prompts, config.objective.advantage):
            log.warning(warning)
    kinds = problems.by_kind().items()
    ungraded = sum(len(each) for kind, each in kinds if kind.task.is_rewarded_by_grader and not kind.gold_is_value)
    if ungraded and config.objective.outcome_weight:
        log.warning(f"{ungraded:,} training rows have no gold answer, so only the teacher teaches there.")
