"""Compare the sampler's log-probs with the learner's, to catch stale or spoiled weights before an update."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.errors import RunError
from grpocli.learner.updates import Pack
from grpocli.records import Metrics

# Mean gaps in nats at temperature 1. Spoiled weights give several nats.
_LIMITS = {"float32": 2e-3, "float16": 0.1, "bfloat16": 0.3}
_FLOAT32_LIMIT_ON_CUDA = 2e-2  # attention kernels may round to TF32


@dataclass(frozen=True)
class Guard:
    limit: float
    # How far renormalising over the top tokens can lift the sampler's log-prob above the learner's.
    slack: float = 0.0

    @classmethod
    def for_run(cls, config: Config, vocabulary_size: int) -> "Guard":
        rollout, limit, slack = config.rollout, _LIMITS[config.dtype_name], 0.0
        if config.cluster.device == "cuda":
            limit = max(limit, _FLOAT32_LIMIT_ON_CUDA)
        if config.sampler.sampler == "vllm":
            top_k = min(rollout.top_k, vocabulary_size) if rollout.top_k > 0 else vocabulary_size
            slack = math.log(vocabulary_size / top_k / rollout.top_p)
        return cls(config.objective.max_logprob_gap or limit / min(1.0, rollout.temperature), slack)

    def check(self, packs: Sequence[Pack], world: World, *, enforce: bool) -> Metrics:
        """A collective, over every token of the step whose old log-prob is known."""
        learner = torch.cat([pack.old_logprobs for pack in packs if pack.old_logprobs is not None])
        sampler = torch.cat([pack.sampler_logprobs for pack in packs])
        learner, sampler = learner[~sampler.isnan()], sampler[~sampler.isnan()]
        lift = sampler - learner
        gaps = (lift - self.slack).clamp(min=0) + (-lift).clamp(min=0)
        ours = [len(lift), lift.sum().item(), gaps.sum().item()]
        ours += [each.max().item() if len(lift) else 0.0 for each in (gaps, (sampler.exp() - learner.exp()).abs())]
        counts, lifts, gap_sums, largest_gaps, largest_differences = zip(*world.gather(ours), strict=True)
        tokens = max(1, sum(counts))
        gap = sum(gap_sums) / tokens
        if enforce and not gap <= self.limit:
            raise RunError(
                f"The sampler and the learner disagree: their log-probs differ by {gap:.3g} on average, over the limit"
                f" of {self.limit:.3g}. The sampler's weights are stale or spoiled, so this rollout was not trained on."
                " Try --sampler torch or --no-vllm_sleep; if such a gap is normal here, raise --max_logprob_gap."
            )
        return {
            "train/kl_sample_train_v1": sum(lifts) / tokens,
            "train/sampler_learner_prob_diff_max": max(largest_differences),
            "train/sampler_learner_logprob_gap": gap,
            "train/sampler_learner_logprob_gap_max": max(largest_gaps),
        }
