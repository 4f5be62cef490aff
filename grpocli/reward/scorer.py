"""Combine the built-in grader, plug-ins and length shaping into scores, as each response's task says."""

import copy
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from grpocli.answers.extraction import THINK_END, after_thinking, extract_answer
from grpocli.answers.grader import Grader, Verdict
from grpocli.config.sections import RewardConfig
from grpocli.errors import RunError
from grpocli.records import Prompt, Reason, Score
from grpocli.reward import event_loop
from grpocli.reward.calls import Caller
from grpocli.reward.pending import PendingScore, TrainerState, Transcript
from grpocli.reward.process import Decode, ProcessScorer
from grpocli.reward.results import Result
from grpocli.reward.rewards import Rewards
from grpocli.sandbox.outcome import ProgramResult
from grpocli.task import ACC, BUILT_IN, Rule, Task
from grpocli.trajectory import Trajectory
from grpocli.user_code import LARGEST_VALUE, as_number

_ROUNDING = 1e-9  # ten rewards of 0.1 sum to just under 1


def _checked_acc(name: str, acc: Any) -> float:
    if (number := as_number(acc)) is None:
        raise RunError(f"The reward {name} returned {acc!r:.80} as its acc. Return True, False or a number there.")
    return number


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO's soft penalty: 0 until `buffer` tokens before the limit, then rising to 1."""
    return min(1.0, max(0.0, (length - (limit - buffer)) / buffer)) if buffer else 0.0


class Scorer:
    """Grades responses: `submit` starts the work on each as it ends, and `scores` collects it."""

    def __init__(
        self,
        config: RewardConfig,
        rewards: Rewards,
        *,
        length_limit: int,
        workers: int,
        decode: Decode,
        thinking_ends: Sequence[str] = (THINK_END,),
        transcribe: Callable[[Trajectory], Transcript] | None = None,
        run_python: Callable[..., ProgramResult] | None = None,
        process_scorer: ProcessScorer | None = None,
        trainer_state: TrainerState | None = None,
    ) -> None:
        """`transcribe` is given where tools or an environment answer the model."""
        self._config, self._length_limit, self._workers = config, length_limit, workers
        self._decode, self._thinking_ends = decode, thinking_ends
        self._transcribe, self._run_python, self._process_scorer = transcribe, run_python, process_scorer
        self.trainer_state = trainer_state or TrainerState()
        self._callers = {name: Caller(name, plugin) for name, plugin in rewards.plugins.items()}
        self._graders: dict[str, Grader] = {}  # by answer format

    def submit(self, trajectory: Trajectory, *, training: bool) -> PendingScore:
        """Start what can be graded of one response while generation goes on."""
        text, final_text, messages = self._read(trajectory)
        verdict = None if training and trajectory.truncated else self._start_grader(trajectory.prompt, final_text)
        state = copy.copy(self.trainer_state)
        response = PendingScore(trajectory, text, final_text, verdict, state, messages, self._run_python)
        for caller in self._callers_of(trajectory.prompt.task):
            caller.start_response(response)
        return response

    def start_group(self, responses: Sequence[PendingScore]) -> None:
        """The same for the functions that are given whole groups."""
        for caller in self._callers_of(responses[0].prompt.task):
            caller.start_group(responses)

    def scores(self, responses: Sequence[PendingScore], *, training: bool) -> list[Score]:
        """Run what has not started, and wait for it all. Only training shapes rewards by length."""
        covered = {name: [each for each in responses if name in each.prompt.task.rewards] for name in self._callers}
        for name, caller in self._callers.items():
            caller.start_the_rest(covered[name])
        results: dict[PendingScore, dict[str, Result]] = {response: {} for response in responses}
        for name, caller in self._callers.items():
            for response, result in zip(covered[name], caller.results(covered[name]), strict=True):
                results[response][name] = result
        scores = [self._score(response, results[response], training) for response in responses]
        if not (training and self._process_scorer):
            return scores
        steps = self._process_scorer.step_rewards(responses)
        return [replace(score, steps=each) for score, each in zip(scores, steps, strict=True)]

    def same_answer(self, answer: str, other: str) -> bool:
        return self._grader(self._config.answer_format).same(answer, other)

    def close(self) -> None:
        event_loop.cancel_all()
        for grader in self._graders.values():
            grader.close()

    def _callers_of(self, task: Task) -> list[Caller]:
        return [caller for name, caller in self._callers.items() if name in task.rewards]

    def _grader(self, answer_format: str) -> Grader:
        if answer_format not in self._graders:
            self._graders[answer_format] = Grader(answer_format, self._workers, self._config.grader_timeout)
        return self._graders[answer_format]

    def _start_grader(self, prompt: Prompt, final_text: str) -> Future[Verdict] | None:
        """None where there is no gold, or where neither a reward nor the accuracy would use the verdict."""
        task = prompt.task
        may_decide = task.rule(gold_is_value=prompt.gold_is_value, has_acc=False) is Rule.GOLD
        if not (prompt.answers and (task.relies_on_grader or may_decide)):
            return None
        return self._grader(task.answer_format).submit(final_text, prompt.answers, prompt.plain_question)

    def _read(self, trajectory: Trajectory) -> tuple[str, str, tuple[dict[str, Any], ...]]:
        """All that the model wrote, the part in which its answer is looked for, and any turns as messages."""
        if self._transcribe is None:
            text = self._decode(trajectory.whole_response)
            return text, after_thinking(text, self._thinking_ends), ()
        transcript = self._transcribe(trajectory)
        # Only what the model wrote is graded, so a box that a tool prints earns nothing.
        written = "\n".join(each["content"] for each in transcript.messages if each["role"] == "assistant")
        return written, transcript.final_text(trajectory.prompt.task.answer_format), transcript.messages

    def _score(self, response: PendingScore, results: Mapping[str, Result], training: bool) -> Score:
        config, task = self._config, response.prompt.task
        rewards = {name: result.value for name, result in results.items()}
        if task.environment:
            rewards[task.environment] = sum(reply.reward for reply in response.trajectory.replies)
        applied = [self._weighted(task, name, value) for name, value in rewards.items() if value is not None]
        graded = response.verdict.result() if response.verdict else None
        from_grader = config.correct_reward if graded and graded.correct else config.incorrect_reward
        outcome = config.reward_scale * (task.rewards.get(BUILT_IN, 0.0) * from_grader + sum(applied))
        accs = {name: result.extras[ACC] for name, result in results.items() if result.extras.get(ACC) is not None}
        rule = task.rule(gold_is_value=response.prompt.gold_is_value, has_acc=bool(accs))
        extracted = graded.extracted if graded else extract_answer(response.final_text, task.answer_format)
        if not (task.is_rewarded_by_grader or applied):
            verdict = Verdict(Reason.ERROR, extracted, "every --reward_fn returned None")
        elif rule is Rule.NAMED and rewards[task.accuracy_from or ""] is None:
            verdict = Verdict(Reason.ERROR, extracted, f"--accuracy_from {task.accuracy_from} returned None")
        elif graded and rule in (Rule.GRADER, Rule.GOLD):
            verdict = graded
        elif self._passes(rule, task, rewards, accs, sum(applied)):
            verdict = Verdict(Reason.CORRECT, extracted)
        else:
            verdict = Verdict(Reason.TRUNCATED if response.trajectory.truncated else Reason.WRONG, extracted)
        is_rewarded = self._passes(Rule.SUM, task, rewards, accs, sum(applied))
        has_fixed_reward = training and response.trajectory.truncated and config.non_stop_fixed_reward is not None
        is_scored = task.is_rewarded_by_grader or bool(applied) or has_fixed_reward
        return Score(
            verdict.reason,
            verdict.extracted,
            outcome,
            reward=self._shaped(outcome, response.trajectory) if training and is_scored else outcome,
            detail=verdict.detail,
            rewards={BUILT_IN: from_grader, **rewards} if task.is_rewarded_by_grader else rewards,
            is_scored=is_scored,
            extras={name: result.extras for name, result in results.items() if result.extras},
            logged=tuple(
                (f"{name}/{metric}", value) for name, result in results.items() for metric, value in result.metrics
            ),
            highest_outcome=self._highest_outcome(task),
            reward_agrees=is_rewarded == verdict.correct if rule is Rule.GOLD and verdict is graded else None,
        )

    def _highest_outcome(self, task: Task) -> float:
        """A plug-in is taken to give at most 1."""
        from_grader = task.rewards.get(BUILT_IN, 0.0) * self._config.correct_reward
        from_others = sum(max(0.0, weight) for name, weight in task.weights if name != BUILT_IN)
        return self._config.reward_scale * (from_grader + from_others)

    def _weighted(self, task: Task, name: str, value: float) -> float:
        product = task.rewards[name] * value
        if abs(self._config.reward_scale * product) > LARGEST_VALUE:
            raise RunError(
                f"The reward {name} returned {value:g}, which its weight and --reward_scale take"
                f" beyond ±{LARGEST_VALUE:g}. Lower them."
            )
        return product

    def _passes(
        self, rule: Rule, task: Task, rewards: Mapping[str, float | None], accs: Mapping[str, Any], total: float
    ) -> bool:
        """Whether the rewards call a response correct. `accs` are those returned, and `total` is the weighted sum."""
        enough = self._config.correct_reward - _ROUNDING
        match rule:
            case Rule.NAMED:
                return (rewards[task.accuracy_from or ""] or 0.0) > self._config.pass_mark
            case Rule.ACC:
                return all(_checked_acc(name, acc) >= 1 for name, acc in accs.items())
            case Rule.ENVIRONMENT:
                return (rewards[task.environment or ""] or 0.0) >= enough
            case Rule.SUM:
                return total >= enough
            case Rule.GRADER | Rule.GOLD:
                return False  # the grader has not seen it: it was cut off in training, or has no gold

    def _shaped(self, outcome: float, trajectory: Trajectory) -> float:
        config, reward = self._config, outcome
        if trajectory.truncated:
            if config.non_stop_fixed_reward is not None:
                reward = config.non_stop_fixed_reward
            reward -= abs(config.non_stop_penalty)
        length = len(trajectory.prompt.hint_ids) + trajectory.sampled
        return reward - overlong_penalty(length, self._length_limit, config.overlong_buffer)
