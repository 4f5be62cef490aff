"""m, the factor that makes up for sampling from q and not from π_old. With u = π_old / q; tensors are [tokens]."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class CorrectionInputs:
    """A pack's ratios of the learner to the sampler, and the bounds on them."""

    log_u: Tensor  # 0 for a token that has no q or carries no loss
    lengths: Tensor  # [responses]
    is_live: Tensor
    cap: float
    low: float
    high: float


class Correction(NamedTuple):
    """Each token's factor, and where a bound has changed it."""

    factors: Tensor
    action: str  # "capped" or "masked", for the metric's name
    has_acted: Tensor


CorrectionFunction = Callable[[CorrectionInputs], Correction]
CORRECTIONS: dict[str, CorrectionFunction] = {}


def correction(function: CorrectionFunction) -> CorrectionFunction:
    CORRECTIONS[function.__name__] = function
    return function


@correction
def token_truncate(inputs: CorrectionInputs) -> Correction:
    return _capped(inputs.log_u.exp(), inputs.cap)


@correction
def token_mask(inputs: CorrectionInputs) -> Correction:
    u = inputs.log_u.exp()
    return _masked(u, (u < inputs.low) | (u > inputs.high))


@correction
def sequence_truncate(inputs: CorrectionInputs) -> Correction:
    return _capped(response_sums(inputs.log_u, inputs.lengths).exp(), inputs.cap)


@correction
def sequence_mask(inputs: CorrectionInputs) -> Correction:
    product = response_sums(inputs.log_u, inputs.lengths).exp()
    return _masked(product, product > inputs.cap)


@correction
def geometric_mask(inputs: CorrectionInputs) -> Correction:
    mean = response_means(inputs.log_u, inputs.lengths, inputs.is_live).exp()
    return _masked(inputs.log_u.exp(), (mean < inputs.low) | (mean > inputs.high))


def _capped(factors: Tensor, cap: float) -> Correction:
    return Correction(factors.clamp(max=cap), "capped", factors > cap)


def _masked(factors: Tensor, is_outside: Tensor) -> Correction:
    return Correction(factors.masked_fill(is_outside, 0.0), "masked", is_outside)


def response_sums(values: Tensor, lengths: Tensor) -> Tensor:
    """Each token gets its response's."""
    sums = torch.segment_reduce(values, "sum", lengths=lengths, unsafe=True)
    return sums.repeat_interleave(lengths, output_size=len(values))


def response_means(values: Tensor, lengths: Tensor, is_live: Tensor) -> Tensor:
    counted = is_live.float()
    return response_sums(values * counted, lengths) / response_sums(counted, lengths).clamp(min=1)
