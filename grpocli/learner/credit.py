"""Give every token of a rollout its advantage, from outcomes, step rewards, the KL penalty and the critic."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from grpocli.config.sections import ObjectiveConfig
from grpocli.objective.advantages import GROUP_ADVANTAGES, generalised_advantages, process_advantages, standardised
from grpocli.records import Group, Response


@dataclass(frozen=True)
class Evidence:
    """What the frozen models say of one response, token by token."""

    log_ratio_to_reference: Tensor
    values: Tensor


@dataclass(frozen=True)
class Credit:
    advantages: Tensor  # [tokens]
    returns: Tensor | None = None  # the critic's targets


def needs_evidence(config: ObjectiveConfig) -> bool:
    return config.has_critic or config.kl_penalty_coef > 0


def assign_credit(groups: Sequence[Group], config: ObjectiveConfig, evidence: Sequence[Evidence] = ()) -> list[Credit]:
    """One entry per response, in the order of the groups, as `evidence` is."""
    responses = [response for group in groups for response in group.responses]
    if config.has_critic:
        outcome = _critic_credit(responses, evidence, config)
    else:
        rewards = torch.tensor([response.score.reward for response in responses], dtype=torch.float64)
        if evidence:
            rewards -= config.kl_penalty_coef * torch.stack([each.log_ratio_to_reference.sum() for each in evidence])
        advantages = GROUP_ADVANTAGES[config.advantage](rewards.view(len(groups), -1)).flatten()
        outcome = [Credit(value.expand(_length(each))) for value, each in zip(advantages, responses, strict=True)]
    process = chain.from_iterable(
        process_advantages([each.steps for each in group.responses], [_length(each) for each in group.responses])
        for group in groups
    )
    return [
        Credit((config.outcome_weight * each.advantages + config.process_reward_weight * steps).float(), each.returns)
        for each, steps in zip(outcome, process, strict=True)
    ]


def _length(response: Response) -> int:
    return len(response.completion.token_ids)


def _critic_credit(responses: list[Response], evidence: Sequence[Evidence], config: ObjectiveConfig) -> list[Credit]:
    advantages = []
    for response, each in zip(responses, evidence, strict=True):
        rewards = -config.kl_penalty_coef * each.log_ratio_to_reference.double()
        rewards[-1] += response.score.reward
        advantages.append(generalised_advantages(rewards, each.values.double(), config.gamma, config.lam))
    returns = [(advantage + each.values).float() for advantage, each in zip(advantages, evidence, strict=True)]
    if config.whiten_adv:
        advantages = list(standardised(torch.cat(advantages)).split([len(each) for each in advantages]))
    return list(map(Credit, advantages, returns))
