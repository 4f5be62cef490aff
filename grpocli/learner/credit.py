"""Give tokens their advantages, from outcomes, step rewards, the KL penalty, the critic and the teacher.

A rank makes them only for the responses that it trains on. What a group or the rollout shares travels as a few numbers.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpocli.config.sections import ObjectiveConfig
from grpocli.objective.advantages import (
    ADVANTAGES,
    STD_EPSILON,
    AdvantageInputs,
    AdvantageResult,
    generalised_advantages,
    group_mean,
    process_advantages,
)
from grpocli.records import Group, Reason, Response

Gather = Callable[[Any], list[Any]]  # every rank's value


@dataclass(frozen=True)
class FrozenScores:
    """What the frozen models say of one response, token by token."""

    log_ratio_to_reference: Tensor
    values: Tensor
    teachers_lead: Tensor | None = None  # log π_teacher - log π_old
    is_sampled: Tensor | None = None  # None if all are; the log-ratios are 0 for the others

    def of_sampled(self, values: Tensor) -> Tensor:
        return values if self.is_sampled is None else values[self.is_sampled]

    def spread(self, values: Tensor) -> Tensor:
        """The inverse, with zeros for the inserted tokens."""
        if self.is_sampled is None:
            return values
        return values.new_zeros(len(self.is_sampled)).masked_scatter(self.is_sampled, values)


@dataclass(frozen=True)
class Credit:
    advantages: Tensor  # [tokens]
    returns: Tensor | None = None  # the critic's targets


def needs_evidence(config: ObjectiveConfig) -> bool:
    """Whether advantages depend on the frozen models' scores."""
    return config.has_critic or config.kl_penalty_coef > 0 or config.teacher is not None


def outcome_advantages(
    groups: Sequence[Group], config: ObjectiveConfig, penalties: Tensor | float = 0.0
) -> AdvantageResult:
    """Not for a critic's method. `penalties` is [responses], in the order of the groups."""
    responses, shape = _responses(groups), (len(groups), -1)
    rewards = (torch.tensor([each.score.reward for each in responses], dtype=torch.float64) - penalties).view(shape)
    scored = torch.tensor([each.score.is_scored for each in responses]).view(shape)
    inputs = AdvantageInputs(
        # With these stand-ins, a plug-in that knows nothing of `scored` still finds the right baseline.
        rewards=torch.where(scored, rewards, group_mean(rewards, scored)),
        lengths=torch.tensor([each.completion.live_tokens for each in responses]).view(shape),
        truncated=torch.tensor([each.completion.truncated for each in responses]).view(shape),
        passed=torch.tensor([each.score.reason is Reason.CORRECT for each in responses]).view(shape),
        pass_k=config.pass_k,
        scored=scored,
    )
    result = ADVANTAGES[config.advantage](inputs)
    return AdvantageResult(result.advantages.masked_fill(~scored, 0.0), result.metrics)


def kl_penalties(scores: Mapping[int, FrozenScores], count: int, config: ObjectiveConfig, gather: Gather) -> Tensor:
    """[responses]. A collective."""
    sums = torch.zeros(count, dtype=torch.float64)
    if config.kl_penalty_coef:
        for share in gather({key: each.log_ratio_to_reference.sum().item() for key, each in scores.items()}):
            sums[list(share)] = sums.new_tensor(list(share.values()))
    return config.kl_penalty_coef * sums


def assign_credit(
    groups: Sequence[Group], config: ObjectiveConfig, evidence: Sequence[FrozenScores] = ()
) -> list[Credit]:
    """For every response, on one rank: in the order of the groups, as `evidence` is."""
    keys = range(len(_responses(groups)))
    credit = credit_for(keys, groups, config, dict(enumerate(evidence)), lambda value: [value])
    return [credit[key] for key in keys]


def credit_for(
    keys: Collection[int],
    groups: Sequence[Group],
    config: ObjectiveConfig,
    scores: Mapping[int, FrozenScores],
    gather: Gather,
    outcomes: AdvantageResult | None = None,
) -> dict[int, Credit]:
    """For the responses at those places in the rollout. A collective where `needs_evidence`, which needs `scores`."""
    responses, size = _responses(groups), len(groups[0].responses)
    if config.has_critic:
        outcome = _critic_credit(responses, scores, config, gather)
    else:
        outcomes = outcomes or outcome_advantages(groups, config, kl_penalties(scores, len(responses), config, gather))
        advantages = outcomes.advantages.flatten()
        outcome = {key: Credit(advantages[key].expand(responses[key].completion.length)) for key in keys}
    credit = {}
    for key in keys:
        total = config.outcome_weight * outcome[key].advantages
        members = groups[key // size].responses
        if any(each.steps for each in members):
            by_member = process_advantages(
                [each.steps for each in members], [each.completion.length for each in members]
            )
            total = total + config.process_reward_weight * by_member[key % size]
        if config.teacher and (lead := scores[key].teachers_lead) is not None:
            total = total + config.distill_coef * lead
        credit[key] = Credit(total.float(), outcome[key].returns)
    return credit


def _responses(groups: Sequence[Group]) -> list[Response]:
    return [response for group in groups for response in group.responses]


def _critic_credit(
    responses: list[Response], scores: Mapping[int, FrozenScores], config: ObjectiveConfig, gather: Gather
) -> dict[int, Credit]:
    """Over the sampled tokens alone: inserted ones are part of the state, and no actions.

    An unscored response has no return to learn from, so its advantages are 0 and its targets are the critic's values.
    """
    unscored = {key: each for key, each in scores.items() if not responses[key].score.is_scored}
    credit = {key: Credit(torch.zeros_like(each.values), each.values.float()) for key, each in unscored.items()}
    scores = {key: each for key, each in scores.items() if key not in unscored}
    advantages = {}
    for key, each in scores.items():
        rewards = -config.kl_penalty_coef * each.of_sampled(each.log_ratio_to_reference).double()
        rewards[-1] += responses[key].score.reward
        values = each.of_sampled(each.values).double()
        advantages[key] = generalised_advantages(rewards, values, config.gamma, config.lam)
    returns = {key: (each.spread(advantages[key]) + each.values).float() for key, each in scores.items()}
    if config.whiten_adv:
        advantages = _whitened(advantages, gather)
    return credit | {key: Credit(each.spread(advantages[key]), returns[key]) for key, each in scores.items()}


def _whitened(advantages: dict[int, Tensor], gather: Gather) -> dict[int, Tensor]:
    """Standardised over all the tokens of all ranks, with n - 1."""
    ours = torch.cat([torch.zeros(0, dtype=torch.float64), *advantages.values()])
    count = sum(gather(len(ours)))
    mean = sum(gather(ours.sum().item())) / max(1, count)
    variance = sum(gather((ours - mean).square().sum().item())) / max(1, count - 1)
    return {key: (each - mean) / (variance**0.5 + STD_EPSILON) for key, each in advantages.items()}
