"""Cut a rollout into mini-batches, one for each update, and each of those into this rank's micro-batches."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from grpocli.cluster.world import World
from grpocli.config.sections import ObjectiveConfig
from grpocli.learner.packing import plan_packs
from grpocli.model.kept import KeptTokens
from grpocli.objective.losses import token_weights
from grpocli.trajectory import Group, Trajectory, members_of, responses_of

# A rank with nothing to train on must still join every backward.
FILLER = Trajectory.made_up(np.zeros(1, np.int32), np.zeros(1, np.int32))


@dataclass(eq=False)
class MicroBatch:
    """The trajectories of one forward pass. Tensors are [tokens]; the optional ones are set as they are computed."""

    keys: list[int]  # the responses' places in the rollout; empty for a filler
    trajectories: list[Trajectory]
    lengths: Tensor  # [trajectories]
    loss_mask: Tensor
    weights: Tensor  # each token's share of the loss, which is 0 outside the mask
    sampler_logprobs: Tensor
    is_fresh: Tensor  # drawn from the weights that the learner has
    kept: KeptTokens | None = None
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    teacher_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    advantages: Tensor | None = None
    returns: Tensor | None = None  # the critic's targets

    def join(self, by_response: Mapping[int, Tensor]) -> Tensor:
        """One float32 tensor for the micro-batch, on its device. A filler gets zeros."""
        parts = [by_response[key] for key in self.keys]
        return torch.cat(parts).to(self.weights) if parts else torch.zeros_like(self.weights)


def split_by_response(micro_batches: Iterable[MicroBatch], read: Callable[[MicroBatch], Tensor]) -> dict[int, Tensor]:
    """The inverse of `join`: each response's part of a per-token tensor, on the CPU."""
    parts: dict[int, Tensor] = {}
    for batch in (each for each in micro_batches if each.keys):
        parts.update(
            zip(batch.keys, read(batch).cpu().split([each.length for each in batch.trajectories]), strict=True)
        )
    return parts


@dataclass(frozen=True)
class MiniBatch:
    """This rank's part of the responses of one optimiser update."""

    micro_batches: list[MicroBatch]
    live_tokens: int  # unmasked ones over all ranks, skipped responses included


def split_into_updates(groups: Sequence[Group], batch_size: int, rng: np.random.Generator) -> list[list[int]]:
    """The responses' places for each update. Whole groups are shuffled, so each prompt is computed once."""
    by_group = np.arange(sum(len(group.responses) for group in groups)).reshape(len(groups), -1)
    order = rng.permutation(by_group).flatten()
    return [part.tolist() for part in np.array_split(order, math.ceil(len(order) / batch_size))]


@dataclass(frozen=True)
class Packer:
    """Packs a rollout's responses into micro-batches, and fetches their tokens from the ranks that hold them."""

    groups: Sequence[Group]
    world: World
    budget: int  # in tokens
    shares_prefixes: bool
    policy_version: int  # the learner's

    def micro_batches(self, weights: dict[int, float]) -> list[MicroBatch]:
        """Collective: returns this rank's micro-batches of the responses in `weights`, which gives each one's w."""
        members = members_of(self.groups)
        responses = {key: (members[key].group.prompt, members[key].response) for key in weights}
        plan = plan_packs(responses, self.budget, self.world.size, shared=self.shares_prefixes)
        parcels = [{key: held for key in chain(*packs) if (held := responses[key][1].trajectory)} for packs in plan]
        fetched = {key: each for parcel in self.world.exchange(parcels) for key, each in parcel.items()}
        return [self._micro_batch(keys, weights, fetched) for keys in plan[self.world.rank]]

    def _micro_batch(self, keys: list[int], weights: dict[int, float], fetched: dict[int, Trajectory]) -> MicroBatch:
        members = [fetched[key] for key in keys] or [FILLER]
        lengths = [each.length for each in members]
        loss_mask = np.concatenate([each.loss_mask for each in members]).astype(bool)
        w = np.repeat([weights[key] for key in keys] or [0.0], lengths).astype(np.float32) * loss_mask
        logprobs = np.concatenate([each.logprobs for each in members])
        is_fresh = np.concatenate([each.policy_versions for each in members]) == self.policy_version
        put = partial(torch.as_tensor, device=self.world.device)
        return MicroBatch(keys, members, put(lengths), put(loss_mask), put(w), put(logprobs), put(is_fresh))


def plan_mini_batches(
    packer: Packer,
    objective: ObjectiveConfig,
    batch_size: int,
    length_limit: int,
    advantages: Tensor | None,
    rng: np.random.Generator,
) -> list[MiniBatch]:
    """Collective. Given each response's `advantages`, those with none are left out of the micro-batches."""
    mini_batches, responses = [], responses_of(packer.groups)
    lengths = torch.tensor([each.sampled for each in responses], dtype=torch.float64)
    by_group = lengths.split([len(group.responses) for group in packer.groups])
    group_means = torch.cat([each.mean().expand(len(each)) for each in by_group])
    for keys in split_into_updates(packer.groups, batch_size, rng):
        members = [responses[key] for key in keys]
        live_tokens = [0 if objective.ignore_no_eos and each.truncated else each.sampled for each in members]
        w = token_weights(objective.loss_aggregation, lengths[keys], length_limit, group_means[keys])
        w = w * torch.tensor(live_tokens).bool()
        weights = dict(zip(keys, w.tolist(), strict=True))
        if advantages is not None:
            # They stay in w's denominator. One is kept, so that the guard always has tokens to compare.
            useful = [key for key in keys if weights[key] and advantages[key]]
            weights = {key: weights[key] for key in useful or [max(keys, key=weights.__getitem__)]}
        mini_batches.append(MiniBatch(packer.micro_batches(weights), sum(live_tokens)))
    return mini_batches
