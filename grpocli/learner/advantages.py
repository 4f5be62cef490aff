"""Give tokens their advantages, from outcomes, step rewards, the KL penalty, the critic and the teacher.

A rank makes them only for the responses that it trains on. What a group or the rollout shares travels as a few numbers.
"""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from grpocli.config.sections import ObjectiveConfig
from grpocli.learner.batches import MicroBatch, split_by_response
from grpocli.objective.advantages import (
    ADVANTAGES,
    STD_EPSILON,
    AdvantageInputs,
    AdvantageResult,
    generalised_advantages,
    group_mean,
    process_advantages,
)
from grpocli.records import Metrics, Reason
from grpocli.trajectory import Group, TrajectoryMetadata, members_of, responses_of

Gather = Callable[[Any], list[Any]]  # every rank's value


def needs_old_logprobs(config: ObjectiveConfig) -> bool:
    """Whether the advantages depend on the old policy's or the critic's view of each token."""
    return config.has_critic or config.kl_penalty_coef > 0 or config.teacher is not None


def outcome_advantages(
    groups: Sequence[Group], config: ObjectiveConfig, penalties: Tensor | float = 0.0
) -> AdvantageResult:
    """Not for a critic's method. `penalties` is [responses], in the order of the groups."""
    responses, shape = responses_of(groups), (len(groups), -1)
    if config.imitates:  # a given response has nothing to be compared with, and is raised as it is
        return AdvantageResult(torch.ones(len(responses), dtype=torch.float64).view(shape))
    rewards = (torch.tensor([each.score.reward for each in responses], dtype=torch.float64) - penalties).view(shape)
    scored = torch.tensor([each.score.is_scored for each in responses]).view(shape)
    names = dict.fromkeys(name for each in responses for name in each.score.rewards)  # sources may differ in them
    inputs = AdvantageInputs(
        # With these stand-ins, a plug-in that knows nothing of `scored` still finds the right baseline.
        rewards=torch.where(scored, rewards, group_mean(rewards, scored)),
        lengths=torch.tensor([each.sampled for each in responses]).view(shape),
        truncated=torch.tensor([each.truncated for each in responses]).view(shape),
        passed=torch.tensor([each.score.reason is Reason.CORRECT for each in responses]).view(shape),
        pass_k=config.pass_k,
        scored=scored,
        rewards_by_function={name: _by_function(responses, name).view(shape) for name in names},
    )
    result = ADVANTAGES[config.advantage](inputs)
    return AdvantageResult(result.advantages.masked_fill(~scored, 0.0), result.metrics)


def _by_function(responses: Sequence[TrajectoryMetadata], name: str) -> Tensor:
    values = (each.score.rewards.get(name) for each in responses)
    return torch.tensor([torch.nan if value is None else value for value in values], dtype=torch.float64)


def assign_advantages(
    micro_batches: Sequence[MicroBatch],
    groups: Sequence[Group],
    config: ObjectiveConfig,
    gather: Gather,
    outcomes: AdvantageResult | None = None,
) -> Metrics:
    """Collective: sets each micro-batch's advantages and returns. Gives the metrics of a plug-in's `outcomes`."""
    responses, members = responses_of(groups), members_of(groups)
    keys = [key for batch in micro_batches for key in batch.keys]
    if config.has_critic:
        advantages = _assign_returns(micro_batches, groups, config, gather)
    else:
        outcomes = outcomes or outcome_advantages(groups, config, _kl_penalties(micro_batches, groups, config, gather))
        advantages = {key: outcomes.advantages.flatten()[key].expand(responses[key].length) for key in keys}
    teachers_lead = split_by_response(micro_batches if config.teacher else (), _log_ratio_of_teacher)
    for key in keys:
        total = config.outcome_weight * advantages[key]
        peers = members[key].group.responses
        if any(each.score.steps for each in peers):
            by_member = process_advantages([each.score.steps for each in peers], [each.length for each in peers])
            total = total + config.process_reward_weight * by_member[members[key].sample]
        advantages[key] = (total + config.distill_coef * teachers_lead[key] if config.teacher else total).float()
    for batch in micro_batches:
        batch.advantages = batch.join(advantages)
    own = outcomes.metrics if outcomes else {}
    return {f"train/{name}": torch.as_tensor(value).double().mean().item() for name, value in own.items()}


def _log_ratio(batch: MicroBatch, first: Tensor | None, second: Tensor | None) -> Tensor:
    """It is 0 for inserted tokens, and where the run has no such model."""
    return torch.zeros_like(batch.weights) if first is None or second is None else (first - second) * batch.loss_mask


def _log_ratio_to_reference(batch: MicroBatch) -> Tensor:
    return _log_ratio(batch, batch.old_logprobs, batch.reference_logprobs)


def _log_ratio_of_teacher(batch: MicroBatch) -> Tensor:
    return _log_ratio(batch, batch.teacher_logprobs, batch.old_logprobs)


def _kl_penalties(
    micro_batches: Sequence[MicroBatch], groups: Sequence[Group], config: ObjectiveConfig, gather: Gather
) -> Tensor:
    """Collective: returns the penalty of every response in the rollout."""
    sums = torch.zeros(len(responses_of(groups)), dtype=torch.float64)
    if config.kl_penalty_coef:
        ours = split_by_response(micro_batches, _log_ratio_to_reference)
        for part in gather({key: each.sum().item() for key, each in ours.items()}):
            sums[list(part)] = sums.new_tensor(list(part.values()))
    return config.kl_penalty_coef * sums


def _assign_returns(
    micro_batches: Sequence[MicroBatch], groups: Sequence[Group], config: ObjectiveConfig, gather: Gather
) -> dict[int, Tensor]:
    """Sets the critic's targets, and gives GAE's advantages. Inserted tokens are part of the state, and no actions.

    An unscored response has no return to learn from, so its advantages are 0 and its targets are the critic's values.
    """
    scores = [each.score for each in responses_of(groups)]
    masks = split_by_response(micro_batches, attrgetter("loss_mask"))
    values = split_by_response(micro_batches, attrgetter("old_values"))
    of_actions = {}
    for key, log_ratio in split_by_response(micro_batches, _log_ratio_to_reference).items():
        if scores[key].is_scored:
            rewards = -config.kl_penalty_coef * log_ratio[masks[key]].double()
            rewards[-1] += scores[key].reward
            of_actions[key] = generalised_advantages(
                rewards, values[key][masks[key]].double(), config.gamma, config.lam
            )

    def per_token(advantages: dict[int, Tensor]) -> dict[int, Tensor]:
        zeros = {key: torch.zeros_like(each, dtype=torch.float64) for key, each in values.items()}
        return zeros | {key: zeros[key].masked_scatter(masks[key], each) for key, each in advantages.items()}

    returns = {key: each + values[key] for key, each in per_token(of_actions).items()}
    for batch in micro_batches:
        batch.returns = batch.join(returns)
    return per_token(_whitened(of_actions, gather) if config.whiten_adv else of_actions)


def _whitened(advantages: dict[int, Tensor], gather: Gather) -> dict[int, Tensor]:
    """Standardised over all the tokens of all ranks, with n - 1."""
    ours = torch.cat([torch.zeros(0, dtype=torch.float64), *advantages.values()])
    count = sum(gather(len(ours)))
    mean = sum(gather(ours.sum().item())) / max(1, count)
    variance = sum(gather((ours - mean).square().sum().item())) / max(1, count - 1)
    return {key: (each - mean) / (variance**0.5 + STD_EPSILON) for key, each in advantages.items()}
