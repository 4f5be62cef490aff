"""From rewards to advantages. A new kind is one function under `@advantage`, and its name in the flag's choices."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import comb, inf, sqrt

import torch
from torch import Tensor

from grpocli.errors import RunError
from grpocli.records import StepReward

STD_EPSILON = 1e-6
_GAE_BLOCK = 128


@dataclass(frozen=True)
class AdvantageInputs:
    """A step's responses over all ranks. Tensors are [groups, samples]."""

    rewards: Tensor  # float64
    lengths: Tensor
    truncated: Tensor
    passed: Tensor  # whether the response counts as correct, as it does for accuracy
    pass_k: int | None
    scored: Tensor  # False where every reward function returned None; `rewards` holds the others' mean there
    rewards_by_function: Mapping[str, Tensor] = field(default_factory=dict)  # before its weight; NaN for None


@dataclass(frozen=True)
class AdvantageResult:
    """What an advantage function returns."""

    advantages: Tensor  # [groups, samples]
    metrics: Mapping[str, Tensor | float] = field(default_factory=dict)  # each one's mean is logged as train/<name>


AdvantageFunction = Callable[[AdvantageInputs], AdvantageResult]
GroupAdvantage = Callable[[Tensor, Tensor], Tensor]  # of the rewards, and of which are scored
ADVANTAGES: dict[str, AdvantageFunction] = {}
GROUP_ADVANTAGES: dict[str, GroupAdvantage] = {}
DESCRIPTIONS = {"gae": "GAE from a value model"}  # for the plan; one may name {k}


def advantage(description: str) -> Callable[[AdvantageFunction], AdvantageFunction]:
    def enter(function: AdvantageFunction) -> AdvantageFunction:
        ADVANTAGES[function.__name__] = function
        DESCRIPTIONS[function.__name__] = description
        return function

    return enter


def group_advantage(description: str) -> Callable[[GroupAdvantage], GroupAdvantage]:
    """For one that needs the rewards alone."""

    def enter(function: GroupAdvantage) -> GroupAdvantage:
        GROUP_ADVANTAGES[function.__name__] = function
        ADVANTAGES[function.__name__] = lambda inputs: AdvantageResult(function(inputs.rewards, inputs.scored))
        DESCRIPTIONS[function.__name__] = description
        return function

    return enter


def group_mean(rewards: Tensor, scored: Tensor) -> Tensor:
    """[..., 1]: the mean of each group's scored rewards, or 0 if it has none. The last axis is the group."""
    mean = rewards.masked_fill(~scored, 0.0).sum(dim=-1, keepdim=True) / _count(scored).clamp(min=1)
    lowest = rewards.masked_fill(~scored, inf).amin(dim=-1, keepdim=True)
    highest = rewards.masked_fill(~scored, -inf).amax(dim=-1, keepdim=True)
    # The mean of equal floats can round, and dividing by a zero std would blow that up.
    return torch.where(lowest == highest, lowest, mean)


def _count(scored: Tensor) -> Tensor:
    return scored.sum(dim=-1, keepdim=True)


@group_advantage("reward minus the group's mean")
def centred(rewards: Tensor, scored: Tensor) -> Tensor:
    """Each reward minus its group's mean. Here and below, unscored responses are in no statistic, and get 0."""
    return (rewards - group_mean(rewards, scored)).masked_fill(~scored, 0.0)


@group_advantage("reward minus the group's mean, over its standard deviation")
def standardised(rewards: Tensor, scored: Tensor) -> Tensor:
    """Centred, then divided by the group's standard deviation (with n - 1)."""
    deviations = centred(rewards, scored)
    variance = deviations.square().sum(dim=-1, keepdim=True) / (_count(scored) - 1).clamp(min=1)
    return deviations / (variance.sqrt() + STD_EPSILON)


@group_advantage("reward minus the mean of the group's other responses")
def leave_one_out(rewards: Tensor, scored: Tensor) -> Tensor:
    """Each reward minus the mean of the others in its group."""
    size = _count(scored)
    return centred(rewards, scored) * size / (size - 1).clamp(min=1)


@advantage("reward minus the group's mean, over the standard deviation of those across the step")
def batch_standardised(inputs: AdvantageInputs) -> AdvantageResult:
    advantages = centred(inputs.rewards, inputs.scored)
    spread = advantages[inputs.scored].std().item() if inputs.scored.sum() > 1 else 0.0
    return AdvantageResult(advantages / (spread + STD_EPSILON), {"adv_batch_std": spread})


@advantage("reward minus the group's mean, over that mean")
def maxrl(inputs: AdvantageInputs) -> AdvantageResult:
    if (lowest := inputs.rewards.min().item()) < 0:
        raise RunError(f"--advantage maxrl divides by the mean reward, and one is {lowest:g}. Shift --reward_fn up.")
    mean = group_mean(inputs.rewards, inputs.scored)
    return AdvantageResult(centred(inputs.rewards, inputs.scored) / (mean + STD_EPSILON))


@advantage("each response's part in the group's pass@{k}")
def pass_at_k(inputs: AdvantageInputs) -> AdvantageResult:
    sizes, failures = inputs.scored.sum(dim=-1).tolist(), (inputs.scored & ~inputs.passed).sum(dim=-1).tolist()
    rows = [_pass_at_k_terms(size, failed, inputs.pass_k or 1) for size, failed in zip(sizes, failures, strict=True)]
    if_right, if_wrong, chance = inputs.rewards.new_tensor(rows).split(1, dim=-1)
    advantages = torch.where(inputs.passed, if_right, if_wrong).masked_fill(~inputs.scored, 0.0)
    return AdvantageResult(advantages, {"pass_at_k": chance})


def _pass_at_k_terms(size: int, failures: int, k: int) -> tuple[float, float, float]:
    """For one group: the advantage of a right response, that of a wrong one, and the group's pass@k."""
    if size <= k:  # too few were scored to draw k of them in more than one way
        return 0.0, 0.0, float(failures < size)
    all_fail = comb(failures, k) / comb(size, k)
    others_fail = comb(max(0, failures - 1), k - 1) / comb(size - 1, k - 1)
    spread = sqrt(all_fail * (1 - all_fail)) + STD_EPSILON
    return all_fail / spread, (all_fail - others_fail) / spread, 1 - all_fail


def process_advantages(steps: Sequence[Sequence[StepReward]], lengths: Sequence[int]) -> list[Tensor]:
    """For each response of one group, [tokens]: the standardised rewards of the steps ending at or after each token."""
    rewards = torch.tensor([step.reward for each in steps for step in each], dtype=torch.float64)
    if len(rewards):
        rewards = standardised(rewards, torch.ones_like(rewards, dtype=torch.bool))
    scores = rewards.split([len(each) for each in steps])
    advantages = []
    for each, score, length in zip(steps, scores, lengths, strict=True):
        ends = torch.tensor([step.last_token for step in each], dtype=torch.long)
        advantages.append(score.new_zeros(length).index_add_(0, ends, score).flip(0).cumsum(0).flip(0))
    return advantages


def generalised_advantages(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> Tensor:
    """GAE over one response; `rewards` and `values` are [tokens], and the value after the last token is 0."""
    errors = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    # A_t = error_t + (gamma lam) A_{t+1}, solved a block at a time instead of a token at a time.
    offsets = torch.arange(_GAE_BLOCK + 1, dtype=errors.dtype)
    discounts = ((gamma * lam) ** (offsets - offsets[:, None]).clamp(min=0)).triu()
    blocks = []
    following = errors.new_zeros(1)
    for block in reversed(errors.split(_GAE_BLOCK)):
        blocks.append(discounts[: len(block), : len(block) + 1] @ torch.cat([block, following]))
        following = blocks[-1][:1]
    return torch.cat(blocks[::-1])
