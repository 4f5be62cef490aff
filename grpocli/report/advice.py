"""Say, once each, where a run wastes most of its sampler or is turning unstable, and which flag helps."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from statistics import fmean, median

from grpocli.config.sections import ObjectiveConfig, RolloutConfig
from grpocli.records import Metrics
from grpocli.trajectory import Group, responses_of

log = logging.getLogger(__name__)

_STEPS_OF_WASTE = 3
_FEWEST_CALLS, _NEARLY_ALL = 4, 0.9
_WINDOW = 5  # steps; the latest are compared with the first

_Figure = Callable[[Metrics], float]
_Findings = Iterator[tuple[str, str]]  # each a topic and its message


class Advisor:
    """Reads a run's metrics after each step, and gives each piece of advice at most once."""

    def __init__(self, rollout: RolloutConfig, objective: ObjectiveConfig, *, has_solutions: bool = False) -> None:
        self.could_hint = has_solutions and not rollout.hints
        self._rollout, self._objective = rollout, objective
        self._said: set[str] = set()

    def observe(self, history: Sequence[Metrics], *, sampler_is_too_small: bool = False) -> None:
        waste, symptoms = self._waste(history, sampler_is_too_small), self._symptoms(history)
        for level, findings in ((logging.INFO, waste), (logging.WARNING, symptoms)):
            for topic, message in findings:
                if topic not in self._said:
                    self._said.add(topic)
                    log.log(level, message)

    def observe_calls(self, groups: Sequence[Group]) -> None:
        counts = [each.counts for each in responses_of(groups)]
        calls, failed = sum(each.calls for each in counts), sum(each.errors + each.timeouts for each in counts)
        if calls >= _FEWEST_CALLS and failed >= _NEARLY_ALL * calls and "calls" not in self._said:
            self._said.add("calls")
            ((result, _),) = Counter(each.first_failure for each in counts if each.errors + each.timeouts).most_common(
                1
            )
            log.warning(
                f"{failed} of {calls} tool calls failed, most often with {result!r}. Check the tool, --tool_format and"
                " --tool_timeout; rollouts/ holds every turn."
            )

    def _waste(self, history: Sequence[Metrics], sampler_is_too_small: bool) -> _Findings:
        rollout, objective = self._rollout, self._objective
        idle = _lately(history, lambda metrics: 1 - metrics["perf/sampler_occupancy"])
        if sampler_is_too_small:
            yield (
                "small",
                "The sampler cannot hold every response in flight, so --partial_rollouts gains little, and the run"
                " repeats only on the same devices. Raise --sampler_cache_gib, or for vLLM on a GPU --vllm_gpu_ratio.",
            )
        elif idle > 0.5:
            fix = "Raise --max_staleness" if rollout.partial_rollouts else "Add --fast"
            yield "idle", f"{idle:.0%} of the sampler's slots wait for the longest responses. {fix} to fill them."
        dead = _lately(history, lambda metrics: metrics["dyn/frac_silent"] + metrics["dyn/frac_all_max"])
        learns_from_all = objective.teacher or objective.has_critic or rollout.num_samples == 1
        unsolved = _lately(history, lambda metrics: metrics["train/all_zero_rewards_count"] / metrics["dyn/n_groups"])
        if unsolved > 0.5 and self.could_hint:
            yield (
                "unsolved",
                f"In {unsolved:.0%} of the groups every response is wrong, and the rows have worked solutions."
                " --hints begins responses with part of one.",
            )
        elif dead > 0.5 and rollout.dynamic_sampling == "off" and not learns_from_all:
            yield (
                "dead",
                f"{dead:.0%} of the sampled groups carry no signal. --dynamic_sampling refill replaces them, and"
                " problems.jsonl shows which they are.",
            )

    def _symptoms(self, history: Sequence[Metrics]) -> _Findings:
        if (masked := history[-1].get("train/frac_correction_masked", 0)) > 0.5:
            fix = (
                "Raise --tis_c" if self._objective.sampler_correction == "sequence_mask" else "Widen --correction_band"
            )
            fix += ", lower --max_staleness" if self._rollout.partial_rollouts else ""
            yield "masked", f"The sampler correction masks {masked:.0%} of the tokens. {fix}, or use token_truncate."
        first, last = _then_and_now(history, lambda metrics: metrics["train/entropy"])
        _, solved = _then_and_now(history, lambda metrics: metrics["reward/frac_correct"])
        if last < min(first / 5, 0.1) and solved < 0.8:  # a model that has learned its task is rightly sure of itself
            yield (
                "entropy",
                f"Entropy has collapsed from {first:.2f} to {last:.3f} nats, so the policy hardly explores."
                " Raise --entropy_coef or --epsilon_high, or lower --learning_rate.",
            )
        first, last = _then_and_now(history, lambda metrics: metrics["train/sampler_learner_logprob_gap_fresh"])
        if last > max(3 * first, 0.02):
            yield (
                "gap",
                f"The gap between the sampler's and the learner's log-probs has grown from {first:.2g} to {last:.2g}."
                " Try --fp32_head, or --sampler_correction token_mask.",
            )
        first, last = _then_and_now(history, lambda metrics: metrics["actor/no_eos_count"] / metrics["actor/num_data"])
        if last > first + 0.2:
            yield (
                "truncation",
                f"Truncated responses have risen from {first:.0%} to {last:.0%}."
                " Raise --generate_max_length, or set --overlong_buffer or --thinking_budget.",
            )


def _known(history: Sequence[Metrics], figure: _Figure) -> list[float]:
    values = []
    for metrics in history:
        with suppress(KeyError):  # an evaluation alone, a skipped update, or a step from an earlier release
            values.append(figure(metrics))
    return values


def _lately(history: Sequence[Metrics], figure: _Figure) -> float:
    """The mean over the last few steps; 0 until there are enough."""
    values = _known(history[-_WINDOW:], figure)[-_STEPS_OF_WASTE:]
    return fmean(values) if len(values) == _STEPS_OF_WASTE else 0.0


def _then_and_now(history: Sequence[Metrics], figure: _Figure) -> tuple[float, float]:
    """The medians over the first steps and the last; zeros until there are enough."""
    first, last = _known(history[:_WINDOW], figure), _known(history[_WINDOW:][-_WINDOW:], figure)
    return (median(first), median(last)) if first and len(last) > _WINDOW // 2 else (0.0, 0.0)
