"""Combine the built-in grader, plug-ins and length shaping into scores."""

from collections.abc import Sequence
from dataclasses import dataclass

from grpocli.answers.extraction import extract_answer
from grpocli.answers.grader import Grader, PendingVerdict, Verdict
from grpocli.config.sections import RewardConfig
from grpocli.config.values import weighted
from grpocli.records import Completion, Prompt, Reason, Score
from grpocli.reward.plugins import Plugin

BUILT_IN = "math"


@dataclass(frozen=True)
class Submission:
    """A response whose grading is under way."""

    prompt: Prompt
    completion: Completion
    text: str
    verdict: PendingVerdict | None


def uses_built_in(config: RewardConfig) -> bool:
    return not config.reward_fn or any(weighted(spec)[0] == BUILT_IN for spec in config.reward_fn)


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO's soft penalty: 0 until `buffer` tokens before the limit, then rising to 1."""
    return min(1.0, max(0.0, (length - (limit - buffer)) / buffer)) if buffer else 0.0


class Scorer:
    def __init__(self, config: RewardConfig, length_limit: int, workers: int) -> None:
        specs = [weighted(spec) for spec in config.reward_fn or (BUILT_IN,)]
        self._config, self._length_limit = config, length_limit
        self._plugins = [(Plugin.load("reward_fn", name), weight) for name, weight in specs if name != BUILT_IN]
        self.built_in_weight = sum(weight for name, weight in specs if name == BUILT_IN)
        self.uses_built_in = uses_built_in(config)
        self.grader = Grader(config.answer_format, workers, config.grader_timeout)

    @property
    def highest_outcome(self) -> float:
        """A plug-in is taken to give at most 1."""
        plugins = sum(max(0.0, weight) for _, weight in self._plugins)
        return self._config.reward_scale * (self.built_in_weight * self._config.correct_reward + plugins)

    @property
    def plugins(self) -> list[tuple[Plugin, float]]:
        """Each with its weight."""
        return self._plugins

    def submit(self, prompt: Prompt, completion: Completion, text: str, *, training: bool) -> Submission:
        verdict = None
        if self.uses_built_in and not (training and completion.truncated):
            verdict = self.grader.submit(text, prompt.answers)
        return Submission(prompt, completion, text, verdict)

    def scores(self, submissions: Sequence[Submission], *, training: bool) -> list[Score]:
        """Wait for the grader and run the plug-ins. Only training shapes rewards by length."""
        scores = []
        for submission, extra in zip(submissions, self._plugin_rewards(submissions), strict=True):
            verdict = self._verdict(submission, extra)
            base = self._config.correct_reward if verdict.correct else self._config.incorrect_reward
            outcome = self._config.reward_scale * (self.built_in_weight * base + (extra or 0.0))
            reward = self._shaped(outcome, submission.completion) if training else outcome
            scores.append(Score(verdict.reason, verdict.extracted, outcome, reward, verdict.detail))
        return scores

    def _plugin_rewards(self, submissions: Sequence[Submission]) -> list[float | None]:
        """The weighted sum for each response; None where no plug-in applied."""
        totals: list[float | None] = [None] * len(submissions)
        if not submissions:
            return totals
        for plugin, weight in self._plugins:
            values = plugin(
                [each.prompt for each in submissions],
                [each.text for each in submissions],
                completion_ids=[each.completion.token_ids.tolist() for each in submissions],
            )
            for index, value in enumerate(values):
                if value is not None:
                    totals[index] = (totals[index] or 0.0) + weight * plugin.number(value)
        return totals

    def _verdict(self, submission: Submission, plugin_reward: float | None) -> Verdict:
        if submission.verdict is not None:
            return submission.verdict.result()
        extracted = extract_answer(submission.text, self._config.answer_format)
        if not self.uses_built_in:
            if plugin_reward is None:
                return Verdict(Reason.ERROR, extracted, "every --reward_fn returned None")
            if plugin_reward >= self._config.correct_reward:
                return Verdict(Reason.CORRECT, extracted)
        return Verdict(Reason.TRUNCATED if submission.completion.truncated else Reason.WRONG, extracted)

    def _shaped(self, outcome: float, completion: Completion) -> float:
        config, reward = self._config, outcome
        if completion.truncated:
            if config.non_stop_fixed_reward is not None:
                reward = config.non_stop_fixed_reward
            reward -= abs(config.non_stop_penalty)
        return reward - overlong_penalty(len(completion.token_ids), self._length_limit, config.overlong_buffer)
