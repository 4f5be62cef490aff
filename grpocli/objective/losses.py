"""The one loss behind every method:  Σ over tokens of  w · (-m · surrogate(ρ, A) + β · kl).

Tensors are [tokens] unless a docstring says otherwise. A new surrogate is one function and one entry in SURROGATES.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from grpocli.config.sections import ObjectiveConfig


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


def importance_ratio(logprobs: Tensor, old_logprobs: Tensor, lengths: Tensor, level: str) -> Tensor:
    """ρ = π / π_old, for each token or, as GSPO has it, the geometric mean over its response."""
    log_ratio = logprobs - old_logprobs
    if level == "token":
        return log_ratio.exp()
    means = torch.segment_reduce(log_ratio.detach(), "mean", lengths=lengths, unsafe=True)
    # The response's value with each token's own gradient, so that advantages may differ by token.
    return (means.repeat_interleave(lengths, output_size=len(logprobs)) + (logprobs - logprobs.detach())).exp()


def clipped(ratio: Tensor, logprobs: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    plain, bounded = ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages
    is_clipped = bounded < plain
    return torch.where(is_clipped, bounded, plain), is_clipped


def cispo(ratio: Tensor, logprobs: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    return ratio.detach().clamp(max=1 + high) * advantages * logprobs, ratio > 1 + high


def reinforce(ratio: Tensor, logprobs: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    return advantages * logprobs, torch.zeros_like(ratio, dtype=torch.bool)


# Each returns the objective to raise, and where clipping acted.
SURROGATES: dict[str, Callable[[Tensor, Tensor, Tensor, float, float], tuple[Tensor, Tensor]]] = {
    "clipped": clipped,
    "cispo": cispo,
    "reinforce": reinforce,
}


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


def policy_loss(logprobs: Tensor, targets: Targets, config: ObjectiveConfig) -> PolicyLoss:
    # A masked token could overflow exp, and 0 × inf would spoil the whole sum.
    live = targets.weights != 0
    logprobs = torch.where(live, logprobs, targets.old_logprobs)
    ratio = importance_ratio(logprobs, targets.old_logprobs, targets.lengths, config.importance_sampling_level)
    objective, is_clipped = SURROGATES[config.surrogate](
        ratio, logprobs, targets.advantages, config.epsilon, config.upper_epsilon
    )
    correction = sampler_correction(targets.old_logprobs, targets.sampler_logprobs, config.tis_c)
    total = -(surrogate := (targets.weights * correction * objective).sum())
    kl = torch.zeros_like(logprobs)
    if targets.reference_logprobs is not None:
        kl = k3(logprobs, torch.where(live, targets.reference_logprobs, logprobs))
    if config.beta:
        total = (
            total + config.beta * (targets.weights * (ratio * kl if config.kl_estimator == "k3_ratio" else kl)).sum()
        )
    return PolicyLoss(total, surrogate.detach(), ratio.detach(), is_clipped, kl.detach())


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    bounded = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns).square(), (bounded - returns).square())
