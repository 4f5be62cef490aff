"""Cut a rollout into updates, and each update into this rank's packs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from grpocli.cluster.world import World
from grpocli.config.sections import ObjectiveConfig
from grpocli.learner.credit import FrozenScores
from grpocli.learner.packing import plan_packs
from grpocli.model.kept import KeptTokens
from grpocli.objective.losses import token_weights
from grpocli.records import Completion, Group, Outline, Sample

_ONE_TOKEN = np.zeros(1, dtype=np.int32)
# A rank with nothing to train on must still join every backward.
FILLER = Sample(_ONE_TOKEN, _ONE_TOKEN)
_FILLER_COMPLETION = Completion(_ONE_TOKEN, np.full(1, np.nan, dtype=np.float32), truncated=False)


@dataclass(eq=False)
class Pack:
    """The samples of one forward pass. Tensors are [tokens]; the optional ones are filled in as they are computed."""

    keys: list[int]  # the responses' places in the rollout; empty for a filler
    samples: list[Sample]
    lengths: Tensor  # [samples]
    weights: Tensor
    sampler_logprobs: Tensor
    old_logprobs: Tensor | None = None
    reference_logprobs: Tensor | None = None
    old_values: Tensor | None = None
    is_fresh: Tensor | None = None  # drawn from the weights that the learner has; None if all are
    is_sampled: Tensor | None = None  # and not inserted; None if all are
    teacher_logprobs: Tensor | None = None
    kept: KeptTokens | None = None

    def per_token(self, parts: Sequence[Tensor | None]) -> Tensor:
        """Join one tensor for each key, on the pack's device. A filler gets zeros."""
        tensors = [part for part in parts if part is not None]
        return torch.cat(tensors).to(self.weights.device) if tensors else torch.zeros_like(self.weights)

    def frozen_scores(self) -> dict[int, FrozenScores]:
        if not self.keys:
            return {}
        assert self.old_logprobs is not None
        zeros = torch.zeros_like(self.old_logprobs)
        log_ratio = zeros if self.reference_logprobs is None else self.old_logprobs - self.reference_logprobs
        values = zeros if self.old_values is None else self.old_values
        lead = zeros if self.teacher_logprobs is None else self.teacher_logprobs - self.old_logprobs
        is_sampled = torch.ones_like(zeros) if self.is_sampled is None else self.is_sampled.float()
        rows = torch.stack([log_ratio * is_sampled, values, lead * is_sampled, is_sampled]).cpu()
        parts = rows.split([len(each.response) for each in self.samples], dim=1)
        return {
            key: FrozenScores(part[0], part[1], part[2], part[3].bool())
            for key, part in zip(self.keys, parts, strict=True)
        }


@dataclass(frozen=True)
class Update:
    packs: list[Pack]
    live_tokens: int  # unmasked ones over all ranks, skipped responses included


def split_into_updates(groups: Sequence[Group], batch_size: int, rng: np.random.Generator) -> list[list[int]]:
    """The responses' places for each update. Whole groups are shuffled, so each prompt is computed once."""
    by_group = np.arange(sum(len(group.responses) for group in groups)).reshape(len(groups), -1)
    order = rng.permutation(by_group).flatten()
    return [part.tolist() for part in np.array_split(order, math.ceil(len(order) / batch_size))]


class Packer:
    """`weights_step` is the step that the learner's weights come from."""

    def __init__(
        self, groups: Sequence[Group], world: World, budget: int, *, shared: bool, weights_step: int | None = None
    ) -> None:
        self.groups, self._world, self._budget, self._shared = groups, world, budget, shared
        self._weights_step = weights_step
        self.completions = [each.completion for group in groups for each in group.responses]
        self.outlines = [each.outline() for each in self.completions]
        self._prompts = [group.prompt.token_ids for group in groups for _ in group.responses]

    def packs(self, weights: dict[int, float]) -> list[Pack]:
        """This rank's packs of the responses in `weights`, which gives each one's w. A collective."""
        samples = {key: self._sketch(key) for key in weights}
        plan = plan_packs(samples, self._budget, self._world.size, shared=self._shared)
        completions = self._fetch(plan)
        return [self._pack(keys, weights, completions) for keys in plan[self._world.rank]]

    def _sketch(self, key: int) -> Sample:
        outline = self.outlines[key]
        return Sample(self._prompts[key], outline.opening, omitted=outline.length - len(outline.opening))

    def _fetch(self, plan: list[list[list[int]]]) -> dict[int, Completion]:
        """The whole completions of this rank's packs, from the ranks that hold them."""
        found: dict[int, Completion] = {}
        parcels: list[dict[int, Completion]] = [{} for _ in plan]
        for rank, packs in enumerate(plan):
            for key in chain.from_iterable(packs):
                completion = self.completions[key]
                if not isinstance(completion, Outline):
                    found[key] = completion
                elif completion.whole is not None:
                    parcels[rank][key] = completion.whole
        for parcel in self._world.exchange(parcels):
            found |= parcel
        return found

    def _pack(self, keys: list[int], weights: dict[int, float], completions: dict[int, Completion]) -> Pack:
        members = [completions[key] for key in keys] or [_FILLER_COMPLETION]
        samples = [Sample(self._prompts[key], completions[key].token_ids) for key in keys] or [FILLER]
        lengths = [each.length for each in members]
        w = np.repeat([weights[key] for key in keys] or [0.0], lengths).astype(np.float32)
        is_sampled = np.concatenate([_loss_mask(each) for each in members])
        logprobs = np.concatenate([each.logprobs for each in members])
        is_fresh = np.concatenate([self._freshness(each) for each in members])
        on_device = partial(torch.as_tensor, device=self._world.device)
        pack = Pack(keys, samples, on_device(lengths), on_device(w * is_sampled), on_device(logprobs))
        pack.is_fresh, pack.is_sampled = on_device(is_fresh), on_device(is_sampled)
        return pack

    def _freshness(self, completion: Completion) -> np.ndarray:
        if completion.weight_steps is None or self._weights_step is None:
            return np.ones(completion.length, dtype=bool)
        return completion.weight_steps == self._weights_step


def _loss_mask(completion: Completion) -> np.ndarray:
    return np.ones(completion.length, dtype=bool) if completion.loss_mask is None else completion.loss_mask


def plan_updates(
    packer: Packer,
    objective: ObjectiveConfig,
    batch_size: int,
    length_limit: int,
    advantages: Tensor | None,
    rng: np.random.Generator,
) -> list[Update]:
    """A collective. Given each response's `advantages`, those with none are left out of the packs."""
    updates = []
    lengths = torch.tensor([each.live_tokens for each in packer.outlines], dtype=torch.float64)
    size = len(packer.groups[0].responses)
    group_means = lengths.view(-1, size).mean(dim=1).repeat_interleave(size)
    for keys in split_into_updates(packer.groups, batch_size, rng):
        outlines = [packer.outlines[key] for key in keys]
        live_tokens = [0 if objective.ignore_no_eos and each.truncated else each.live_tokens for each in outlines]
        w = token_weights(objective.loss_aggregation, lengths[keys], length_limit, group_means[keys])
        w = w * torch.tensor(live_tokens).bool()
        weights = dict(zip(keys, w.tolist(), strict=True))
        if advantages is not None:
            # They stay in w's denominator. One is kept, so that the guard always has tokens to compare.
            useful = [key for key in keys if weights[key] and advantages[key]]
            weights = {key: weights[key] for key in useful or [max(keys, key=weights.__getitem__)]}
        updates.append(Update(packer.packs(weights), sum(live_tokens)))
    return updates
