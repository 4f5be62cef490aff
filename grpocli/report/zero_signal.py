"""Notice steps that teach nothing, and say why."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from grpocli.answers.equivalence import exact_match
from grpocli.answers.extraction import FORMATS, extract_answer
from grpocli.config.sections import RewardConfig
from grpocli.errors import RunError
from grpocli.records import Prompt, Reason
from grpocli.trajectory import Group, TrajectoryMetadata, responses_of

log = logging.getLogger(__name__)

_Test = Callable[[Prompt, TrajectoryMetadata], bool]
_EXAMPLE_LENGTH = 200
_FEWEST_FAILURES_TO_STOP = 4
# Right answers in another format are a subset of the missing ones, and the more useful thing to hear.
_RIGHT_ANSWER_WEIGHT = 4


class ZeroSignalMonitor:
    """Counts the steps in a row without a learning signal, explains them, and stops the run at a limit."""

    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self.silent_steps = 0  # in a row
        self._has_named_disagreement = False

    def state_dict(self) -> dict[str, Any]:
        return {"silent_steps": self.silent_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.silent_steps = state["silent_steps"]

    def count(self, *, has_signal: bool) -> None:
        self.silent_steps = 0 if has_signal else self.silent_steps + 1

    def check_grading(self, groups: Sequence[Group]) -> None:
        """Report grading failures, and stop before training on a step that they dominate."""
        self._check_agreement(groups)
        scores = [each.score for each in responses_of(groups)]
        errors = [score for score in scores if score.reason is Reason.ERROR]
        if not errors:
            return
        message = f"Grading failed for {len(errors)} of {len(scores)} responses, for example: {errors[0].detail}."
        if 2 * len(errors) > len(scores) and len(errors) >= min(len(scores), _FEWEST_FAILURES_TO_STOP):
            fix = "Fix --reward_fn" if self._config.reward_fn else "Check the gold answers with --grade_file"
            raise RunError(f"{message} {fix}.")
        log.warning(message)

    def _check_agreement(self, groups: Sequence[Group]) -> None:
        """Where the built-in grader decides only because it can read the golds, it may be the wrong judge."""
        for task in dict.fromkeys(group.prompt.task for group in groups):
            responses = responses_of(group for group in groups if group.prompt.task == task)
            agreements = [each.score.reward_agrees for each in responses if each.score.reward_agrees is not None]
            if 2 * agreements.count(False) > len(agreements) and not self._has_named_disagreement:
                self._has_named_disagreement = True
                log.warning(
                    f"In {task.name}, the built-in grader and the reward disagree on {agreements.count(False)} of"
                    f" {len(agreements)} responses, and accuracy follows the grader. If the reward is the judge of"
                    f" what is correct, pass --accuracy_from {task.weights[0][0]}."
                )

    def check_signal(self, groups: Sequence[Group], *, could_hint: bool = False) -> None:
        """Warn at the first silent step in a row, and stop at the limit."""
        limit, silent_steps = self._config.max_silent_steps, self.silent_steps
        is_unsolved = 2 * sum(group.correct_count == 0 for group in groups) > len(groups)
        fix = "The rows have worked solutions, so --hints may help. " if could_hint and is_unsolved else ""
        if limit and silent_steps >= limit:
            raise RunError(
                f"No learning signal for {silent_steps} steps in a row (--max_silent_steps)."
                f" {fix}{self.diagnose(groups)}"
            )
        if silent_steps == 1:
            log.warning(f"No learning signal in this step. {fix}{self.diagnose(groups)}")

    def diagnose(self, groups: Sequence[Group]) -> str:
        """The dominant cause, the flag to change and an example."""
        pairs = [(group.prompt, response) for group in groups for response in group.responses]
        found = [
            ([pair for pair in pairs if test(*pair)], advice, weight)
            for test, advice, weight in self._causes(pairs[0][0].task.answer_format)
        ]
        affected, advice, _ = max(found, key=lambda cause: len(cause[0]) * cause[2])
        is_mostly_cut_off = 2 * len(affected) > len(pairs) and affected[0][1].score.reason is Reason.TRUNCATED
        if not (affected[0][0].task.is_rewarded_by_grader or is_mostly_cut_off):
            flag = "--reward_fn" if self._config.reward_fn else "--env, and that its question says how to answer"
            advice = f"got the same reward as the rest of their group: check {flag}"
            affected = pairs
        elif len(affected) == len(pairs) and affected[0][1].score.reason is Reason.CORRECT:
            advice = "were correct (all correct: the data is too easy): choose harder --prompt_data"
        prompt, response = affected[0]
        advice += " or --max_turns" * (response.score.reason is Reason.TRUNCATED and response.counts.turns > 1)
        gold = f" (gold {prompt.answers[0]!r})" if prompt.answers else ""
        return f"{len(affected) / len(pairs):.0%} {advice}. Example: {response.text[-_EXAMPLE_LENGTH:]!r}{gold}"

    def _causes(self, current: str) -> Iterator[tuple[_Test, str, int]]:
        """Each cause's test, advice and weight, under the `current` answer format."""
        place = "a box" if current == "boxed" else f"the {current} format"
        for other in (name for name in FORMATS if name != current):
            yield (
                _right_in_format(other),
                f"hold the right number outside {place}: try --answer_format {other}, or show the format in the prompt",
                _RIGHT_ANSWER_WEIGHT,
            )
        advice = {
            Reason.TRUNCATED: "were cut off: raise --generate_max_length",
            Reason.NO_ANSWER: f"state no answer in {place}: check --prompt_template and --answer_format",
            Reason.CORRECT: "were correct, in groups that never varied: raise --temperature or --num_samples",
            Reason.WRONG: "were wrong: check --output_key, raise --num_samples, or choose easier --prompt_data",
            Reason.TIMEOUT: "timed out in the grader: raise --grader_timeout",
            Reason.ERROR: "could not be graded: check the gold answers with --grade_file",
        }
        for reason, text in advice.items():
            yield _has_reason(reason), text, 1


def _has_reason(reason: Reason) -> _Test:
    return lambda _, response: response.score.reason is reason


def _right_in_format(answer_format: str) -> _Test:
    def test(prompt: Prompt, response: TrajectoryMetadata) -> bool:
        if response.score.reason is not Reason.NO_ANSWER:
            return False
        answer = extract_answer(response.text, answer_format)
        return answer is not None and bool(exact_match(answer, prompt.answers))

    return test
