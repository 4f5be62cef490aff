"""From rewards to advantages. A new group advantage is one function under `@group_advantage`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from grpocli.records import StepReward

STD_EPSILON = 1e-6
_GAE_BLOCK = 128

GroupAdvantage = Callable[[Tensor], Tensor]
GROUP_ADVANTAGES: dict[str, GroupAdvantage] = {}
DESCRIPTIONS = {"gae": "GAE from a value model"}  # for the plan


def group_advantage(description: str) -> Callable[[GroupAdvantage], GroupAdvantage]:
    def enter(function: GroupAdvantage) -> GroupAdvantage:
        GROUP_ADVANTAGES[function.__name__] = function
        DESCRIPTIONS[function.__name__] = description
        return function

    return enter


@group_advantage("reward minus the group's mean")
def centred(rewards: Tensor) -> Tensor:
    """Each reward minus its group's mean; the last axis is the group."""
    # The mean of equal floats can round, and dividing by a zero std would blow that up.
    constant = rewards.amax(dim=-1, keepdim=True) == rewards.amin(dim=-1, keepdim=True)
    return (rewards - rewards.mean(dim=-1, keepdim=True)).masked_fill(constant, 0.0)


@group_advantage("reward minus the group's mean, over its standard deviation")
def standardised(rewards: Tensor) -> Tensor:
    """Centred, then divided by the group's standard deviation (with n - 1)."""
    if rewards.shape[-1] == 1:
        return torch.zeros_like(rewards)
    return centred(rewards) / (rewards.std(dim=-1, keepdim=True) + STD_EPSILON)


@group_advantage("reward minus the mean of the group's other responses")
def leave_one_out(rewards: Tensor) -> Tensor:
    """Each reward minus the mean of the others in its group."""
    size = rewards.shape[-1]
    return centred(rewards) * size / (size - 1)


def process_advantages(steps: Sequence[Sequence[StepReward]], lengths: Sequence[int]) -> list[Tensor]:
    """For each response of one group, [tokens]: the standardised rewards of the steps ending at or after each token."""
    rewards = torch.tensor([step.reward for each in steps for step in each], dtype=torch.float64)
    scores = (standardised(rewards) if len(rewards) else rewards).split([len(each) for each in steps])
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
