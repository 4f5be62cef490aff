"""The one loss behind every method:  Σ over tokens of  w · (-m · surrogate(ρ, A) + β · kl - c · H).

Tensors are [tokens] unless a docstring says otherwise.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from grpocli.config.sections import ObjectiveConfig
from grpocli.config.values import correction_band
from grpocli.objective import surrogates
from grpocli.objective.corrections import CORRECTIONS, CorrectionInputs, response_means


def token_weights(aggregation: str, lengths: Tensor, length_limit: int, group_means: Tensor | None = None) -> Tensor:
    """w for each response of one update; `lengths` and their `group_means` are [responses], over all ranks.

    Fixing it before packing keeps the gradient independent of pack size and rank count.
    """
    lengths = lengths.double()
    divisors: dict[str, Any] = {
        "sequence": lengths,
        "constant": torch.full_like(lengths, length_limit),
        "token": lengths.mean().expand_as(lengths),
        "prompt": group_means,
    }
    return 1 / (len(lengths) * divisors[aggregation])


def importance_ratio(
    logprobs: Tensor, old_logprobs: Tensor, lengths: Tensor, level: str, live: Tensor | None = None
) -> Tensor:
    """ρ = π / π_old, for each token or, as GSPO has it, the geometric mean over its response's `live` tokens."""
    log_ratio = logprobs - old_logprobs
    if level == "token":
        return log_ratio.exp()
    means = response_means(log_ratio.detach(), lengths, torch.ones_like(logprobs) if live is None else live)
    # The response's value with each token's own gradient, so that advantages may differ by token.
    return (means + (logprobs - logprobs.detach())).exp()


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
    """A pack's loss, with the per-token figures that are logged."""

    total: Tensor  # a scalar, as is `surrogate`
    surrogate: Tensor
    ratio: Tensor
    is_clipped: Tensor
    kl: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # the surrogate's and the correction's own


def policy_loss(
    logprobs: Tensor, targets: Targets, config: ObjectiveConfig, entropy: Tensor | None = None
) -> PolicyLoss:
    # A masked token could overflow exp, and 0 × inf would spoil the whole sum.
    live = targets.weights != 0
    old, lengths = targets.old_logprobs, targets.lengths
    logprobs = torch.where(live, logprobs, old)
    sampled = torch.where(live & ~targets.sampler_logprobs.isnan(), targets.sampler_logprobs, old)
    ratio = importance_ratio(logprobs, old, lengths, config.importance_sampling_level, live)
    entry = surrogates.SURROGATES[config.surrogate]
    entropies = torch.zeros_like(old) if entropy is None else entropy.detach()
    bounds, fixed = (config.epsilon, config.upper_epsilon), (old, sampled, lengths, live, entropies)
    result = entry.function(surrogates.SurrogateInputs(ratio, logprobs, targets.advantages, *bounds, *fixed))
    if config.dual_clip:
        result = surrogates.dual_clipped(result, targets.advantages, config.dual_clip)
    weights, metrics = targets.weights, dict(result.metrics)
    if entry.takes_correction and config.tis_c is not None:
        inputs = CorrectionInputs(old - sampled, lengths, live, config.tis_c, *correction_band(config))
        correction = CORRECTIONS[config.sampler_correction](inputs)
        weights = weights * correction.factors
        metrics |= {"correction_mean": correction.factors, f"frac_correction_{correction.action}": correction.has_acted}
    surrogate = (weights * result.objective).sum()
    total = -surrogate
    kl = torch.zeros_like(logprobs)
    if targets.reference_logprobs is not None:
        kl = k3(logprobs, torch.where(live, targets.reference_logprobs, logprobs))
    if config.beta:
        penalty = ratio * kl if config.kl_estimator == "k3_ratio" else kl
        total = total + config.beta * (targets.weights * penalty).sum()
    if config.entropy_coef:
        assert entropy is not None
        total = total - config.entropy_coef * (targets.weights * entropy).sum()
    is_clipped = torch.zeros_like(live) if result.is_clipped is None else result.is_clipped
    return PolicyLoss(total, surrogate.detach(), ratio.detach(), is_clipped, kl.detach(), metrics)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    bounded = values.clamp(old_values - clip, old_values + clip)
    return 0.5 * torch.maximum((values - returns).square(), (bounded - returns).square())
