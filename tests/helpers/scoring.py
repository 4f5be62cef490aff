"""Score made-up responses as a run would, with no model."""

from contextlib import closing
from dataclasses import replace

from tiny import characters

from grpocli.config.config import FLAGS
from grpocli.config.sections import RewardConfig
from grpocli.reward.rewards import Rewards
from grpocli.reward.scorer import Scorer
from grpocli.task import SourceName


def rewards_and_task(config):
    rewards = Rewards(config)
    return rewards, replace(rewards.task(SourceName("rows")), answer_format=config.answer_format)


def score_all(trajectories, *, training=True, decode=characters, thinking_ends=("</think>",), parts=None, **flags):
    """Each trajectory's prompt gets the task that the `flags` make. The length limit is 10."""
    config = RewardConfig(**{name: FLAGS[name].parse(value) for name, value in flags.items()})
    rewards, task = rewards_and_task(config)
    scorer = Scorer(
        config, rewards, length_limit=10, workers=1, decode=decode, thinking_ends=thinking_ends, **parts or {}
    )
    with closing(scorer):
        tasked = [replace(each, prompt=replace(each.prompt, task=task)) for each in trajectories]
        return scorer.scores([scorer.submit(each, training=training) for each in tasked], training=training)
