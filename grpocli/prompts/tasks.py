"""Resolve the task of each source, from the flags and from its first questions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from grpocli.config.config import Config
from grpocli.prompts.encoder import PromptEncoder
from grpocli.prompts.frames import frame_of, shared_ends
from grpocli.prompts.turns import Question
from grpocli.reward.rewards import Rewards, is_named, named_sources
from grpocli.task import Frame, SourceName, Task

Resolve = Callable[[SourceName, Sequence[Question]], Task]  # from a source's name and its first questions


class Prompting(NamedTuple):
    """How one training source is prompted. A run stores this, so that later evaluations are prompted alike."""

    name: str
    rewards: list[str]
    answer_format: str
    frame: Frame
    called: list[str]  # the names by which --reward_fn and --accuracy_from refer to it

    def to_json(self) -> dict[str, Any]:
        return self._asdict() | {"frame": self.frame._asdict()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Prompting":
        frame = stored["frame"] | {"turns": tuple(map(tuple, stored["frame"]["turns"]))}
        return cls(stored["name"], stored["rewards"], stored["answer_format"], Frame(**frame), stored.get("called", []))


class TaskResolver:
    """Makes each source's task. The training sources come first, since benchmarks are prompted as they are."""

    def __init__(self, config: Config, rewards: Rewards, encoder: PromptEncoder) -> None:
        self._rewards, self._encoder = rewards, encoder
        self._named = named_sources(config.reward)
        self._format_is_fixed = "answer_format" in config.given or "answer_format" in config.pins.settled
        self.trained = list(map(Prompting.from_json, config.pins.prompting)) if config.mode.eval_only else []
        self.sources: list[SourceName] = []  # all that have been asked about
        # That of the first source, and so of any other whose prompts ask for none.
        self.answer_format: str = config.reward.answer_format
        if self.trained and not self._format_is_fixed:
            self.answer_format = self.trained[0].answer_format
        self._is_first = not self.trained

    def needs_gold(self, source: SourceName) -> bool:
        return self._rewards.task(source).needs_gold

    def benchmark_needs_gold(self, source: SourceName) -> bool:
        return self.needs_gold(self._as_in_training(source))

    def for_training(self, source: SourceName, questions: Sequence[Question]) -> Task:
        task = self._task(source, questions, self.answer_format)
        called = list(filter(source.answers_to, self._named))
        self.trained.append(Prompting(task.name, sorted(task.rewards), task.answer_format, task.frame, called))
        return task

    def for_benchmark(self, source: SourceName, questions: Sequence[Question]) -> Task:
        source = self._as_in_training(source)
        if (like := self._trained_like(source)) is None:
            return self._task(source, questions, self.answer_format)
        return replace(self._task(source, questions, like.answer_format), training_frame=like.frame)

    def _task(self, source: SourceName, questions: Sequence[Question], usual_format: str) -> Task:
        self.sources.append(source)
        if self._format_is_fixed:
            answer_format = self.answer_format
        else:
            answer_format = self._encoder.format_asked_by(questions) or usual_format
        if self._is_first:
            self.answer_format, self._is_first = answer_format, False
        task, frame = self._rewards.task(source), frame_of(questions)
        return replace(task, answer_format=answer_format, frame=frame, shared_ends=shared_ends(questions, frame))

    def _as_in_training(self, source: SourceName) -> SourceName:
        """One `data_source` has the same rewards in a benchmark, also where the flags call it by its training file."""
        namesakes = [frozenset(each.called) for each in self.trained if each.name == source.name]
        called = frozenset.intersection(*namesakes) if namesakes else frozenset()
        has_own_rewards = is_named(source, (term for term in self._rewards.terms if term.source not in called))
        return source if has_own_rewards else source._replace(aliases=source.aliases | called)

    def _trained_like(self, source: SourceName) -> Prompting | None:
        """The training source of that name, or else the first with the same rewards, or else the only one."""
        rewards = sorted(self._rewards.task(source).rewards)
        namesakes = [each for each in self.trained if source.answers_to(each.name)]
        rewarded_alike = [each for each in self.trained if each.rewards == rewards]
        only = self.trained if len(self.trained) == 1 else []
        return next(iter(namesakes + rewarded_alike + only), None)
