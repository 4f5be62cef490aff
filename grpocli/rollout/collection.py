"""Collect one step's rollout, sampling again when dynamic sampling asks for it."""

import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean

from grpocli.config.sections import RolloutConfig
from grpocli.records import Group, Metrics, Reason
from grpocli.rollout.generation import Generated
from grpocli.rollout.labels import Label, has_signal

log = logging.getLogger(__name__)


@dataclass
class Rollout:
    groups: list[Group] = field(default_factory=list)  # everything sampled
    labels: list[Label] = field(default_factory=list)
    kept: list[Group] = field(default_factory=list)  # what is trained on
    rounds: int = 0
    cap_exhausted: bool = False
    generate_seconds: float = 0.0
    verify_seconds: float = 0.0

    @property
    def sampled_tokens(self) -> int:
        return sum(each.completion.length for group in self.groups for each in group.responses)

    def has_signal(self, *, with_critic: bool) -> bool:
        return has_signal(self.kept, with_critic=with_critic)

    def metrics(self) -> Metrics:
        responses = [response for group in self.groups for response in group.responses]
        reasons = Counter(each.score.reason for each in responses)
        labels = Counter(self.labels)
        correct = [[each.score.reason is Reason.CORRECT for each in group.responses] for group in self.groups]
        return {
            "actor/rewards": fmean(each.score.reward for each in responses),
            "actor/formatted": fmean(each.score.extracted is not None for each in responses),
            "actor/response_tok_len": self.sampled_tokens / len(responses),
            "actor/no_eos_count": sum(each.completion.truncated for each in responses),
            "actor/num_data": len(responses),
            "actor/generate_time": self.generate_seconds,
            "actor/verify_time": self.verify_seconds,
            "train/all_zero_rewards_count": sum(not any(group) for group in correct),
            "train/all_one_rewards_count": sum(all(group) for group in correct),
            **{f"reward/frac_{reason}": reasons[reason] / len(responses) for reason in Reason},
            "dyn/n_groups": len(self.groups),
            "dyn/n_kept": len(self.kept),
            "dyn/frac_silent": labels[Label.SILENT] / len(self.groups),
            "dyn/frac_outcome_variation": labels[Label.OUTCOME_VARIATION] / len(self.groups),
            "dyn/frac_process_only": labels[Label.PROCESS_ONLY_VARIATION] / len(self.groups),
            "dyn/frac_all_max": labels[Label.ALL_MAX] / len(self.groups),
            "dyn/resample": self.rounds - 1,
            "dyn/cap_exhausted": int(self.cap_exhausted),
        }


def collect(
    draw: Callable[[range], Generated], label: Callable[[Group], Label], config: RolloutConfig, start: int
) -> Rollout:
    """`draw` samples the prompts at those positions of the stream. All ranks see all groups, so they decide alike."""
    rollout = Rollout()
    size = config.rollout_batch_size
    enough = size if config.dynamic_sampling == "refill" else 1
    while len(rollout.kept) < enough and rollout.rounds <= config.resample_cap:
        position = start + len(rollout.groups)
        drawn = draw(range(position, position + size))
        for group in drawn.groups:
            rollout.groups.append(group)
            rollout.labels.append(label(group))
            if len(rollout.kept) < size and (config.dynamic_sampling == "off" or rollout.labels[-1].informative):
                rollout.kept.append(group)
        rollout.rounds += 1
        rollout.generate_seconds += drawn.generate_seconds
        rollout.verify_seconds += drawn.verify_seconds
    rollout.cap_exhausted = len(rollout.kept) < enough
    if not rollout.kept:
        log.warning(
            f"No group varied in {rollout.rounds} sampling round(s) (--resample_cap), so the update is skipped."
        )
    return rollout
