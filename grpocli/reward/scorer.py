"""Combine the built-in grader, plug-ins and length shaping into scores."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest

from grpocli.answers.extraction import THINK_END, after_thinking, extract_answer
from grpocli.answers.grader import Grader, Verdict
from grpocli.config.sections import AnswerFormat, RewardConfig
from grpocli.config.values import weighted
from grpocli.errors import RunError, UserError
from grpocli.records import Reason, Score
from grpocli.reward import event_loop
from grpocli.reward.calls import Caller
from grpocli.reward.pending import PendingScore, TrainerState
from grpocli.reward.plugins import Plugin
from grpocli.reward.process import Decode, ProcessScorer
from grpocli.reward.results import Result
from grpocli.trajectory import Trajectory, Turns
from grpocli.user_code import LARGEST_VALUE

BUILT_IN = "math"


def reward_weights(config: RewardConfig) -> dict[str, tuple[str, float]]:
    """Each plug-in's spec and weight, by the name that it is logged under."""
    named: dict[str, tuple[str, float]] = {}
    for spec, weight in map(weighted, config.reward_fn):
        if spec != BUILT_IN:
            name = stem = spec.rpartition(":")[2]
            number = 1
            while name in named or name == BUILT_IN:
                number += 1
                name = f"{stem}_{number}"
            named[name] = spec, weight
    return named


def uses_built_in(config: RewardConfig) -> bool:
    return any(weighted(spec)[0] == BUILT_IN for spec in reward_specs(config))


def reward_specs(config: RewardConfig) -> tuple[str, ...]:
    """The built-in grader gives the reward unless a function or an environment does."""
    return config.reward_fn or (() if config.env else (BUILT_IN,))


def reward_names(config: RewardConfig) -> list[str]:
    """Those that a score's `rewards` are under."""
    environments = [config.env.rpartition(":")[2]] if config.env else []
    return [BUILT_IN] * uses_built_in(config) + [*reward_weights(config), *environments]


def overlong_penalty(length: int, limit: int, buffer: int) -> float:
    """DAPO's soft penalty: 0 until `buffer` tokens before the limit, then rising to 1."""
    return min(1.0, max(0.0, (length - (limit - buffer)) / buffer)) if buffer else 0.0


class Scorer:
    """Grades responses: `submit` starts the work on each as it ends, and `scores` collects it."""

    def __init__(
        self,
        config: RewardConfig,
        length_limit: int,
        workers: int,
        decode: Decode,
        thinking_ends: Sequence[str] = (THINK_END,),
    ) -> None:
        self._config, self._length_limit, self._thinking_ends = config, length_limit, thinking_ends
        self._decode, self.trainer_state = decode, TrainerState()
        self.has_turns = False  # set where tools or an environment answer the model
        self.process_scorer: ProcessScorer | None = None  # set once any reward model has loaded
        self._callers: dict[str, Caller] = {}
        self._weights: dict[str, float] = {}
        for name, (spec, weight) in reward_weights(config).items():
            plugin = Plugin.load("reward_fn", spec, config.reward_inputs)
            self._callers[name] = Caller(name, plugin)
            self._weights[name] = weight
        self._env_name = config.env and config.env.rpartition(":")[2]
        if self._env_name in (BUILT_IN, *self._callers):
            raise UserError(f"--env and a reward would both be logged as {self._env_name}. Rename one.")
        self._weights |= {self._env_name: 1.0} if self._env_name else {}
        specs = [weighted(spec) for spec in reward_specs(config)]
        self.built_in_weight = sum(weight for name, weight in specs if name == BUILT_IN)
        self.uses_built_in = uses_built_in(config)
        self.plugin_names = list(self._callers)
        self._needs_verdicts = self.uses_built_in or any(plugin.needs_verdicts for plugin, _ in self.plugins)
        self.needs_golds = self._needs_verdicts or config.accuracy_from == BUILT_IN
        self.accuracy_from = None if config.accuracy_from == BUILT_IN else config.accuracy_from  # a plug-in's name
        if self.accuracy_from and self.accuracy_from not in self._weights:
            choices = ", ".join([BUILT_IN, *self._weights])
            raise UserError(f"--accuracy_from {self.accuracy_from}: choose among {choices}.")
        self.grader = Grader(config.answer_format, workers, config.grader_timeout)

    @property
    def highest_outcome(self) -> float:
        """A plug-in is taken to give at most 1."""
        plugins = sum(max(0.0, weight) for weight in self._weights.values())
        return self._config.reward_scale * (self.built_in_weight * self._config.correct_reward + plugins)

    @property
    def plugins(self) -> list[tuple[Plugin, float]]:
        """Each with its weight."""
        return [(caller.plugin, self._weights[name]) for name, caller in self._callers.items()]

    def use_answer_format(self, answer_format: AnswerFormat) -> None:
        """Without --answer_format, start-up learns it from the prompts."""
        self._config = replace(self._config, answer_format=answer_format)
        self.grader.answer_format = answer_format

    def submit(self, trajectory: Trajectory, *, training: bool) -> PendingScore:
        """Start what can be graded of one response while generation goes on."""
        prompt, turns = trajectory.prompt, self._turns(trajectory) if self.has_turns else ()
        # Only what the model wrote is graded, so a box that a tool prints earns nothing.
        written = [each["text"] for each in turns if each["role"] == "assistant"]
        text = "\n".join(written) if turns else self._decode(trajectory.token_ids)
        verdict, final_text = None, after_thinking(text, self._thinking_ends)
        is_graded = prompt.answers and (self._needs_verdicts or not self.accuracy_from)
        if is_graded and not (training and trajectory.truncated):
            verdict = self.grader.submit(final_text, prompt.answers)
        response = PendingScore(trajectory, text, final_text, verdict, copy.copy(self.trainer_state), turns)
        for caller in self._callers.values():
            caller.start_response(response)
        return response

    def start_group(self, responses: Sequence[PendingScore]) -> None:
        """The same for the functions that are given whole groups."""
        for caller in self._callers.values():
            caller.start_group(responses)

    def scores(self, responses: Sequence[PendingScore], *, training: bool) -> list[Score]:
        """Run what has not started, and wait for it all. Only training shapes rewards by length."""
        for caller in self._callers.values():
            caller.start_the_rest(responses)
        columns = {name: caller.results(responses) for name, caller in self._callers.items()}
        scores = [
            self._score(response, {name: column[index] for name, column in columns.items()}, training)
            for index, response in enumerate(responses)
        ]
        if not (training and self.process_scorer):
            return scores
        steps = self.process_scorer.step_rewards(responses)
        return [replace(score, steps=each) for score, each in zip(scores, steps, strict=True)]

    def close(self) -> None:
        event_loop.cancel_all()
        self.grader.close()

    def _turns(self, trajectory: Trajectory) -> Turns:
        turns = []
        for tokens, reply in zip_longest(trajectory.turns(), trajectory.replies):
            turns.append({"role": "assistant", "text": self._decode(tokens)})
            turns += [{"role": reply.role, "text": text} for text in reply.texts] if reply else []
        return tuple(turns)

    def _score(self, response: PendingScore, results: Mapping[str, Result], training: bool) -> Score:
        config = self._config
        rewards = {name: result.value for name, result in results.items()}
        if self._env_name:
            rewards[self._env_name] = sum(reply.reward for reply in response.trajectory.replies)
        applied = [self._weighted(name, value) for name, value in rewards.items() if value is not None]
        graded = response.verdict.result() if response.verdict else None
        base = config.correct_reward if graded and graded.correct else config.incorrect_reward
        outcome = config.reward_scale * (self.built_in_weight * base + sum(applied))
        verdict = self._verdict(response, graded, rewards, sum(applied) if applied else None)
        has_fixed_reward = training and response.trajectory.truncated and config.non_stop_fixed_reward is not None
        is_scored = self.uses_built_in or bool(applied) or has_fixed_reward
        return Score(
            verdict.reason,
            verdict.extracted,
            outcome,
            reward=self._shaped(outcome, response.trajectory) if training and is_scored else outcome,
            detail=verdict.detail,
            rewards={BUILT_IN: base, **rewards} if self.uses_built_in else rewards,
            is_scored=is_scored,
            extras={name: result.extras for name, result in results.items() if result.extras},
            logged=tuple(
                (f"{name}/{metric}", value) for name, result in results.items() for metric, value in result.metrics
            ),
        )

    def _weighted(self, name: str, value: float) -> float:
        product = self._weights[name] * value
        if abs(self._config.reward_scale * product) > LARGEST_VALUE:
            raise RunError(
                f"The reward {name} returned {value:g}, which its weight and --reward_scale take"
                f" beyond ±{LARGEST_VALUE:g}. Lower them."
            )
        return product

    def _verdict(
        self, response: PendingScore, graded: Verdict | None, rewards: Mapping[str, float | None], total: float | None
    ) -> Verdict:
        """What accuracy counts, which need not be what is rewarded."""
        config = self._config
        extracted = graded.extracted if graded else extract_answer(response.final_text, config.answer_format)
        if total is None and not self.uses_built_in:
            return Verdict(Reason.ERROR, extracted, "every --reward_fn returned None")
        if self.accuracy_from:
            value = rewards[self.accuracy_from]
            if value is None:
                return Verdict(Reason.ERROR, extracted, f"--accuracy_from {self.accuracy_from} returned None")
            is_correct = value > config.pass_mark
        elif graded:
            return graded
        else:
            is_correct = not response.prompt.answers and total is not None and total >= config.correct_reward
        if is_correct:
            return Verdict(Reason.CORRECT, extracted)
        return Verdict(Reason.TRUNCATED if response.trajectory.truncated else Reason.WRONG, extracted)

    def _shaped(self, outcome: float, trajectory: Trajectory) -> float:
        config, reward = self._config, outcome
        if trajectory.truncated:
            if config.non_stop_fixed_reward is not None:
                reward = config.non_stop_fixed_reward
            reward -= abs(config.non_stop_penalty)
        return reward - overlong_penalty(trajectory.sampled, self._length_limit, config.overlong_buffer)
