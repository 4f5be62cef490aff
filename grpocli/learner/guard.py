"""Compare the sampler's log-probs with the learner's, to catch stale or spoiled weights before an update."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from grpocli.cluster.world import World
from grpocli.config.views import LearnerConfig
from grpocli.errors import RunError
from grpocli.learner.batches import MicroBatch
from grpocli.records import Metrics
from grpocli.trajectory import Group, responses_of

# Mean gaps in nats at temperature 1. Spoiled weights give several nats.
_LIMITS = {"float32": 2e-3, "float16": 0.1, "bfloat16": 0.3}
_FLOAT32_LIMIT_ON_CUDA = 2e-2  # attention kernels may round to TF32
_LONG_RESPONSE, _RESPONSE_ALLOWANCE = 16, 5
_MOST_NAN = 0.01  # a healthy vLLM gives a rare one (trl 6166)


def check_for_nan(groups: Sequence[Group]) -> Metrics:
    """The comparison below passes over tokens without a log-prob, so it cannot see a sampler that gives only NaN."""
    responses = responses_of(groups)
    count = sum(each.nan_count for each in responses)
    share = count / sum(each.length for each in responses)
    if share > _MOST_NAN:
        raise RunError(
            f"The sampler's log-probs are NaN for {share:.1%} of the tokens (limit {_MOST_NAN:.0%}), so this rollout"
            " was not trained on. Its weights are spoiled or overflow: try --bf16, --no-vllm_sleep or --sampler torch."
        )
    return {"actor/nan_logprob_count": count, "actor/frac_nan_logprobs": share}


class _Agreement(NamedTuple):
    """One rank's sums and extremes of the gap between the two log-probs."""

    tokens: float
    log_ratio_sum: float
    gap_sum: float
    largest_gap: float
    largest_difference: float
    # Over the fresh tokens only:
    fresh_tokens: float
    fresh_gap_sum: float
    worst_response: float


@dataclass(frozen=True)
class Guard:
    """Stops a run whose sampler and learner disagree by more than `limit`."""

    limit: float
    # How far renormalising over the top tokens can raise the sampler's log-prob above the learner's.
    slack: float = 0.0

    @classmethod
    def for_run(cls, config: LearnerConfig, vocabulary_size: int) -> "Guard":
        rollout, limit, slack = config.rollout, _LIMITS[config.dtype_name], 0.0
        if config.cluster.device == "cuda":
            limit = max(limit, _FLOAT32_LIMIT_ON_CUDA)
        if config.sampler.sampler == "vllm" and not rollout.renormalise:
            top_k = min(rollout.top_k, vocabulary_size) if rollout.top_k > 0 else vocabulary_size
            slack = math.log(vocabulary_size / top_k / rollout.top_p)
        return cls(config.objective.max_logprob_gap or limit / min(1.0, rollout.temperature), slack)

    def check(self, micro_batches: Sequence[MicroBatch], world: World) -> Metrics:
        """A collective, over every token of the step whose old log-prob is known. Only fresh ones can fail it."""
        ranks = world.gather(self._measure(micro_batches))
        tokens = max(1, sum(each.tokens for each in ranks))
        gap = sum(each.fresh_gap_sum for each in ranks) / max(1, sum(each.fresh_tokens for each in ranks))
        worst = max(each.worst_response for each in ranks)
        # One spoiled sampler among many would vanish in the mean, so single responses are held to a limit too.
        if not (gap <= self.limit and worst <= _RESPONSE_ALLOWANCE * self.limit):
            raise RunError(
                f"The sampler and the learner disagree: their log-probs differ by {gap:.3g} on average (limit"
                f" {self.limit:.3g}), and by {worst:.3g} in the worst long response. The sampler's weights are stale or"
                " spoiled, so this rollout was not trained on. Try --sampler torch or --no-vllm_sleep; if such a gap is"
                " normal here, raise --max_logprob_gap."
            )
        return {
            "train/kl_sample_train_v1": sum(each.log_ratio_sum for each in ranks) / tokens,
            "train/sampler_learner_prob_diff_max": max(each.largest_difference for each in ranks),
            "train/sampler_learner_logprob_gap": sum(each.gap_sum for each in ranks) / tokens,
            "train/sampler_learner_logprob_gap_fresh": gap,
            "train/sampler_learner_logprob_gap_max": max(each.largest_gap for each in ranks),
        }

    def _measure(self, micro_batches: Sequence[MicroBatch]) -> _Agreement:
        learner = torch.cat([each.old_logprobs for each in micro_batches if each.old_logprobs is not None])
        sampler = torch.cat([each.sampler_logprobs for each in micro_batches])
        lengths = torch.cat([each.lengths for each in micro_batches])
        known = torch.cat([each.loss_mask for each in micro_batches]) & ~sampler.isnan()
        sampler = torch.where(known, sampler, learner)
        log_ratio = sampler - learner
        gaps = (log_ratio - self.slack).clamp(min=0) + (-log_ratio).clamp(min=0)
        differences = (sampler.exp() - learner.exp()).abs()
        overall = (known.sum(), log_ratio.sum(), gaps.sum(), gaps.max(), differences.max())
        fresh = known & torch.cat([each.is_fresh for each in micro_batches])
        fresh_gaps = torch.where(fresh, gaps, 0)
        counts = torch.segment_reduce(fresh.float(), "sum", lengths=lengths)
        by_response = torch.segment_reduce(fresh_gaps, "sum", lengths=lengths) / counts.clamp(min=1)
        worst = torch.where(counts >= _LONG_RESPONSE, by_response, 0).max()
        figures = (*overall, fresh.sum(), fresh_gaps.sum(), worst)
        return _Agreement(*(figure.item() for figure in figures))
