"""The per-token objectives. A new one is one function under `@surrogate`, and its name in the flag's choices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class SurrogateInputs:
    """Tensors are [tokens]."""

    ratio: Tensor  # π / π_old
    logprobs: Tensor
    advantages: Tensor
    epsilon_low: float
    epsilon_high: float


@dataclass(frozen=True)
class SurrogateResult:
    objective: Tensor  # to be raised
    is_clipped: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # per token; each mean is logged as train/<name>


SurrogateFunction = Callable[[SurrogateInputs], SurrogateResult]


@dataclass(frozen=True)
class Surrogate:
    function: SurrogateFunction
    description: str  # for the plan; it may name {level}, {lowest} and {highest}


SURROGATES: dict[str, Surrogate] = {}


def surrogate(description: str) -> Callable[[SurrogateFunction], SurrogateFunction]:
    def enter(function: SurrogateFunction) -> SurrogateFunction:
        SURROGATES[function.__name__] = Surrogate(function, description)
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
