"""Resolve the task of each source, from the flags and from its first questions."""

from collections.abc import Sequence

from grpocli.config.config import Config
from grpocli.prompts.encoder import PromptEncoder
from grpocli.prompts.turns import Question
from grpocli.reward.rewards import Rewards
from grpocli.task import Task


class TaskResolver:
    """Makes each source's task. The first source also decides the answer format of those that ask for none."""

    def __init__(self, config: Config, rewards: Rewards, encoder: PromptEncoder) -> None:
        self._config, self._rewards, self._encoder = config, rewards, encoder
        self.answer_format: str = config.reward.answer_format
        self._is_first = True

    def needs_gold(self, name: str) -> bool:
        return self._rewards.task(name, self.answer_format).needs_gold

    def resolve(self, name: str, questions: Sequence[Question]) -> Task:
        is_graded = self._rewards.task(name, self.answer_format).is_rewarded_by_grader
        if self._is_first and is_graded and questions and "answer_format" not in self._config.given:
            self._is_first = False
            self.answer_format = self._encoder.format_asked_by(questions) or self.answer_format
        return self._rewards.task(name, self.answer_format)
