"""The per-token objectives. A new one is one function under `@surrogate`, and its name in the flag's choices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

_SAPO_TAU_RAISING, _SAPO_TAU_LOWERING = 1.0, 1.05


@dataclass(frozen=True)
class SurrogateInputs:
    """What a surrogate is given of one pack. Tensors are [tokens]."""

    ratio: Tensor  # π / π_old
    logprobs: Tensor
    advantages: Tensor
    epsilon_low: float
    epsilon_high: float
    old_logprobs: Tensor
    sampler_logprobs: Tensor  # the old ones where it gave none
    lengths: Tensor  # [responses], each whole in the pack
    is_live: Tensor  # False for the tokens that carry no loss
    entropy: Tensor  # of the policy's distribution at each token, without a gradient


@dataclass(frozen=True)
class SurrogateResult:
    """What a surrogate returns."""

    objective: Tensor  # to be raised
    is_clipped: Tensor | None = None
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # per token; each mean is logged as train/<name>


SurrogateFunction = Callable[[SurrogateInputs], SurrogateResult]


@dataclass(frozen=True)
class Surrogate:
    """A per-token objective, and what the learner must know of it."""

    function: SurrogateFunction
    description: str  # for the plan; it may name {level}, {lowest} and {highest}
    takes_correction: bool = True
    skips_zero_advantages: bool = True  # it has no gradient where the advantage is 0


SURROGATES: dict[str, Surrogate] = {}


def surrogate(description: str, *, takes_correction: bool = True) -> Callable[[SurrogateFunction], SurrogateFunction]:
    def enter(function: SurrogateFunction) -> SurrogateFunction:
        SURROGATES[function.__name__] = Surrogate(function, description, takes_correction)
        return function

    return enter


@surrogate("{level} ratio clipped to [{lowest:g}, {highest:g}]")
def clipped(inputs: SurrogateInputs) -> SurrogateResult:
    plain = inputs.ratio * inputs.advantages
    bounded = inputs.ratio.clamp(1 - inputs.epsilon_low, 1 + inputs.epsilon_high) * inputs.advantages
    is_clipped = bounded < plain
    return SurrogateResult(torch.where(is_clipped, bounded, plain), is_clipped)


@surrogate("log-prob weighted by the {level} ratio, capped at {highest:g}")
def cispo(inputs: SurrogateInputs) -> SurrogateResult:
    cap = 1 + inputs.epsilon_high
    weight = inputs.ratio.detach().clamp(max=cap)
    return SurrogateResult(weight * inputs.advantages * inputs.logprobs, inputs.ratio > cap)


@surrogate("REINFORCE")
def reinforce(inputs: SurrogateInputs) -> SurrogateResult:
    never = torch.zeros_like(inputs.ratio, dtype=torch.bool)
    return SurrogateResult(inputs.advantages * inputs.logprobs, never)


@surrogate("{level} ratio through SAPO's smooth gate")
def sapo(inputs: SurrogateInputs) -> SurrogateResult:
    tau = torch.where(inputs.advantages > 0, _SAPO_TAU_RAISING, _SAPO_TAU_LOWERING)
    gate = (tau * (inputs.ratio - 1)).sigmoid()
    return SurrogateResult(inputs.advantages * 4 / tau * gate, metrics={"sapo_gate": 4 * gate * (1 - gate)})


@surrogate("ratio to the sampler, dropped once a probability has moved by epsilon", takes_correction=False)
def dppo(inputs: SurrogateInputs) -> SurrogateResult:
    moved = inputs.logprobs.detach().exp() - inputs.sampler_logprobs.exp()
    is_raised = (inputs.advantages > 0) & (moved > inputs.epsilon_high)
    is_lowered = (inputs.advantages < 0) & (moved < -inputs.epsilon_low)
    is_dropped = is_raised | is_lowered
    log_ratio = (inputs.logprobs - inputs.sampler_logprobs).masked_fill(is_dropped, -torch.inf)
    return SurrogateResult(inputs.advantages * log_ratio.exp(), is_dropped)


def dual_clipped(result: SurrogateResult, advantages: Tensor, bound: float) -> SurrogateResult:
    """Where the advantage is negative, the objective is at least `bound` times it."""
    floor = bound * advantages
    is_floored = (advantages < 0) & (result.objective < floor)
    objective = torch.where(is_floored, floor, result.objective)
    return SurrogateResult(objective, result.is_clipped, {**result.metrics, "dual_clipfrac": is_floored})
