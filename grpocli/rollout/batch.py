"""A step's rollout, and which groups dynamic sampling takes into it."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from grpocli.config.sections import RolloutConfig
from grpocli.records import Metrics, Reason
from grpocli.rollout.in_flight import InFlight
from grpocli.rollout.labels import Label
from grpocli.trajectory import Group, TrajectoryMetadata, TurnCounts, responses_of

log = logging.getLogger(__name__)


def mean_reward(responses: Iterable[TrajectoryMetadata]) -> float:
    """Over those that have a reward; 0 if none has."""
    return fmean([each.score.reward for each in responses if each.score.is_scored] or [0.0])


def logged_metrics(responses: Iterable[TrajectoryMetadata]) -> Metrics:
    """The mean of each metric that reward functions gave to `log_metric`, by "function/name"."""
    values = defaultdict(list)
    for response in responses:
        for name, value in response.score.logged:
            values[name].append(value)
    return {name: sum(each) / len(each) for name, each in values.items()}  # fmean raises where this gives NaN


def source_metrics(groups: Iterable[Group], infix: str = "") -> Metrics:
    """Each source's figures, as source/<name>/<infix><figure>."""
    by_source = defaultdict(list)
    for group in groups:
        if group.prompt.task.name:  # made-up prompts have no source
            by_source[group.prompt.task.name].append(group)
    metrics: Metrics = {}
    for name, own in by_source.items():
        responses = responses_of(own)
        figures = {
            "problems": len(own),
            "accuracy": fmean(group.correct_count / len(group.responses) for group in own),
            "frac_solved": fmean(group.correct_count > 0 for group in own),
            "frac_truncated": fmean(each.truncated for each in responses),
        }
        if any(each.score.is_scored for each in responses):
            figures["rewards"] = mean_reward(responses)
        metrics |= {f"source/{name}/{infix}{figure}": value for figure, value in figures.items()}
    return metrics


def _outcome_metrics(groups: Sequence[Group]) -> Metrics:
    responses = responses_of(groups)
    reasons = Counter(each.score.reason for each in responses)
    return {
        "actor/rewards": mean_reward(responses),
        "actor/formatted": fmean(each.score.extracted is not None for each in responses),
        "train/all_zero_rewards_count": sum(group.correct_count == 0 for group in groups),
        "train/all_one_rewards_count": sum(group.correct_count == len(group.responses) for group in groups),
        **{f"reward/frac_{reason}": reasons[reason] / len(responses) for reason in Reason},
    }


@dataclass
class RolloutBatch:
    """The groups that one step has graded, and the state of sampling when it ended."""

    groups: list[Group] = field(default_factory=list)  # everything graded
    labels: list[Label] = field(default_factory=list)
    kept: list[Group] = field(default_factory=list)  # what is trained on
    rounds: int = 0
    cap_exhausted: bool = False
    generate_seconds: float = 0.0
    verify_seconds: float = 0.0
    tool_wait_seconds: float = 0.0  # in which decoding stood idle
    occupancy: float | None = None  # None if spare groups made sampling needless
    sampler_is_too_small: bool = False  # to hold every response in flight
    prompts_skipped: int = 0
    prompts_drawn: int = 0  # since the run began
    in_flight: InFlight = field(default_factory=InFlight)

    @property
    def sampled_tokens(self) -> int:
        return sum(each.sampled for each in responses_of(self.groups))

    @property
    def useful_groups(self) -> int:
        """Among those trained on."""
        return min(len(self.kept), sum(label.informative for label in self.labels))

    @property
    def bare(self) -> list[Group]:
        """The groups without a hint, which alone show what the model can do."""
        return [group for group in self.groups if not group.prompt.hint]

    def metrics(self) -> Metrics:
        responses = responses_of(self.groups)
        labels = Counter(self.labels)
        return {
            **(_outcome_metrics(self.bare) if self.bare else {}),
            "actor/response_tok_len": self.sampled_tokens / len(responses),
            "actor/no_eos_count": sum(each.truncated for each in responses),
            "actor/frac_thinking_closed": fmean(
                each.sampled < each.length and each.counts == TurnCounts() for each in responses
            ),
            "actor/num_data": len(responses),
            "actor/generate_time": self.generate_seconds,
            "actor/verify_time": self.verify_seconds,
            "dyn/n_groups": len(self.groups),
            "dyn/n_kept": len(self.kept),
            "dyn/frac_silent": labels[Label.SILENT] / len(self.groups),
            "dyn/frac_outcome_variation": labels[Label.OUTCOME_VARIATION] / len(self.groups),
            "dyn/frac_process_only": labels[Label.PROCESS_ONLY_VARIATION] / len(self.groups),
            "dyn/frac_all_max": labels[Label.ALL_MAX] / len(self.groups),
            "dyn/resample": self.rounds - 1,
            "dyn/cap_exhausted": int(self.cap_exhausted),
        }

    def hint_metrics(self) -> Metrics:
        hinted = [group for group in self.groups if group.prompt.hint]
        metrics = {"hints/share": fmean([group.prompt.hint.share for group in hinted if group.prompt.hint] or [0.0])}
        for name, groups in (("hints/rewards", hinted), ("hints/bare_rewards", self.bare)):
            if groups:
                metrics[name] = mean_reward(responses_of(groups))
        return metrics

    def turn_metrics(self) -> Metrics:
        counts = [each.counts for each in responses_of(self.groups)]
        calls = sum(each.calls for each in counts)
        return {
            "actor/turns": fmean(each.turns for each in counts),
            "tool/calls": calls / len(counts),
            "tool/frac_errors": sum(each.errors for each in counts) / max(1, calls),
            "tool/frac_timeouts": sum(each.timeouts for each in counts) / max(1, calls),
            "tool/wait_time": self.tool_wait_seconds,
        }

    def reward_metrics(self) -> Metrics:
        """A function's mean is over the responses that it applied to."""
        values = defaultdict(list)
        for response in responses_of(self.bare):
            for name, value in response.score.rewards.items():
                if value is not None:
                    values[f"reward/{name}/mean"].append(value)
        logged = logged_metrics(responses_of(self.bare))
        means = {key: fmean(each) for key, each in values.items()}
        return means | {f"reward/{name}": value for name, value in logged.items()} | source_metrics(self.bare)

    def schedule_metrics(self, policy_version: int, step_seconds: float) -> Metrics:
        """`policy_version` is the learner's, as it begins to train on this rollout."""
        tokens: Counter[int] = Counter()
        for response in responses_of(self.kept):
            tokens.update(response.tokens_by_version)
        return {
            "rollout/frac_stale_tokens": (tokens.total() - tokens[policy_version]) / max(1, tokens.total()),
            "rollout/max_staleness": policy_version - min(tokens, default=policy_version),
            "rollout/groups_in_flight": len(self.in_flight.groups),
            "dyn/prompts_skipped": self.prompts_skipped,
            "perf/useful_groups_per_hour": 3600 * self.useful_groups / step_seconds,
            **({} if self.occupancy is None else {"perf/sampler_occupancy": self.occupancy}),
        }


class DynamicSamplingFilter:
    """Fills a step's batch with graded groups, leaving out those without signal if asked. All ranks decide alike."""

    def __init__(self, config: RolloutConfig, label: Callable[[Group], Label]) -> None:
        self._config, self._label = config, label
        self._rollout = RolloutBatch()
        refills = config.dynamic_sampling == "refill"
        self._enough = config.rollout_batch_size if refills else 1
        self.replaces_each = refills and config.partial_rollouts  # otherwise groups come in whole batches

    @property
    def wanted(self) -> int:
        """The groups to grade before deciding again; 0 once the rollout is complete."""
        size = self._config.rollout_batch_size
        graded, kept = len(self._rollout.groups), len(self._rollout.kept)
        allowed = size * (1 + self._config.resample_cap) - graded
        if self.replaces_each:
            return min(allowed, size - kept)
        return min(allowed, size) if kept < self._enough else 0

    def add(self, groups: Iterable[Group]) -> None:
        rollout, config = self._rollout, self._config
        for group in groups:
            label = self._label(group)
            rollout.groups.append(group)
            rollout.labels.append(label)
            has_room = len(rollout.kept) < config.rollout_batch_size
            if has_room and (config.dynamic_sampling == "off" or label.informative):
                rollout.kept.append(group)

    def finish(self) -> RolloutBatch:
        rollout = self._rollout
        rollout.rounds = math.ceil(len(rollout.groups) / self._config.rollout_batch_size)
        rollout.cap_exhausted = len(rollout.kept) < self._enough
        if not rollout.kept:
            log.warning(
                f"No group varied in {rollout.rounds} sampling round(s) (--resample_cap), so the update is skipped."
            )
        return rollout
