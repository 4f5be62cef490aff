"""The one loss behind every method:  Σ over tokens of  w · (-m · surrogate(ρ, A) + β · kl).

Tensors are [tokens] unless a docstring says otherwise.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from grpocli import old_names
from grpocli.config.sections import ObjectiveConfig
from grpocli.objective import surrogates


def token_weights(aggregation: str, lengths: Tensor, length_limit: int) -> Tensor:
    """w for each response of one update; `lengths` is [responses], over all ranks.

    Fixing it before packing keeps the gradient independent of pack size and rank count.
    """
    lengths = lengths.double()
    divisors = {
        "sequence": lengths,
        "constant": torch.full_like(lengths, length_limit),
        "token": lengths.mean().expand_as(lengths),
    }
    return 1 / (len(lengths) * divisors[aggregation])


def importance_ratio(
    logprobs: Tensor, old_logprobs: Tensor, lengths: Tensor, level: str, live: Tensor | None = None
) -> Tensor:
    """ρ = π / π_old, for each token or, as GSPO has it, the geometric mean over its response's `live` tokens."""
    log_ratio = logprobs - old_logprobs
    if level == "token":
        return log_ratio.exp()
    counted = torch.ones_like(logprobs) if live is None else live.float()
    sums = torch.segment_reduce(log_ratio.detach() * counted, "sum", lengths=lengths, unsafe=True)
    counts = torch.segment_reduce(counted, "sum", lengths=lengths, unsafe=True)
    means = (sums / counts.clamp(min=1)).repeat_interleave(lengths, output_size=len(logprobs))
    # The response's value with each token's own gradient, so that advantages may differ by token.
    return (means + (logprobs - logprobs.detach())).exp()


def sampler_correction(old_logprobs: Tensor, sampler_logprobs: Tensor, cap: float | None) -> Tensor:
    """m = min(π_old / q, cap); 1 where the sampler gave no log-prob."""
    if cap is None:
        return torch.ones_like(old_logprobs)
    return (old_logprobs - sampler_logprobs).exp().clamp(max=cap).nan_to_num(nan=1.0)


def k3(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    gap = reference_logprobs - logprobs
    return gap.expm1() - gap


@dataclass(frozen=True)
class Targets:
    """What stays fixed for a pack's tokens through all the passes over a rollout."""

    lengths: Tensor  # [responses]
    weights: Tensor
    advantages: Tensor
    old_logprobs: Tensor
    sampler_logprobs: Tensor
    reference_logprobs: Tensor | None


@dataclass(frozen=True)
class PolicyLoss:
    total: Tensor  # a scalar, as is `surrogate`
    surrogate: Tensor
    ratio: Tensor
    is_clipped: Tensor
    kl: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # the surrogate's own


def policy_loss(logprobs: Tensor, targets: Targets, config: ObjectiveConfig) -> PolicyLoss:
    # A masked token could overflow exp, and 0 × inf would spoil the whole sum.
    live = targets.weights != 0
    logprobs = torch.where(live, logprobs, targets.old_logprobs)
    ratio = importance_ratio(logprobs, targets.old_logprobs, targets.lengths, config.importance_sampling_level, live)
    inputs = surrogates.SurrogateInputs(ratio, logprobs, targets.advantages, config.epsilon, config.upper_epsilon)
    result = surrogates.SURROGATES[config.surrogate].function(inputs)
    correction = sampler_correction(targets.old_logprobs, targets.sampler_logprobs, config.tis_c)
    surrogate = (targets.weights * correction * result.objective).sum()
    total = -surrogate
    kl = torch.zeros_like(logprobs)
    if targets.reference_logprobs is not None:
        kl = k3(logprobs, torch.where(live, targets.reference_logprobs, logprobs))
    if config.beta:
        penalty = ratio * kl if config.kl_estimator == "k3_ratio" else kl
        total = total + config.beta * (targets.weights * penalty).sum()
    return PolicyLoss(total, surrogate.detach(), ratio.detach(), result.is_clipped, kl.detach(), result.metrics)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    bounded = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns).square(), (bounded - returns).square())


__getattr__ = old_names(__name__)
