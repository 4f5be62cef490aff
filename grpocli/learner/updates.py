"""Cut a rollout into updates, and each update into this rank's packs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from grpocli.cluster.world import World
from grpocli.learner.packing import plan_packs
from grpocli.records import Completion, Group, Sample

_ONE_TOKEN = np.zeros(1, dtype=np.int32)
# A rank with nothing to train on must still join every backward.
FILLER = Sample(_ONE_TOKEN, _ONE_TOKEN)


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
    def __init__(self, groups: Sequence[Group], world: World, budget: int, *, shared: bool) -> None:
        self._world, self._budget, self._shared = world, budget, shared
        self.completions: list[Completion] = [each.completion for group in groups for each in group.responses]
        self._samples = [
            Sample(group.prompt.token_ids, each.completion.token_ids) for group in groups for each in group.responses
        ]

    def packs(self, weights: dict[int, float]) -> list[Pack]:
        """This rank's packs of the responses in `weights`, which gives each one's w."""
        samples = {key: self._samples[key] for key in weights}
        plan = plan_packs(samples, self._budget, self._world.size, shared=self._shared)
        return [self._pack(keys, weights) for keys in plan[self._world.rank]]

    def _pack(self, keys: list[int], weights: dict[int, float]) -> Pack:
        samples = [self._samples[key] for key in keys] or [FILLER]
        lengths = [len(sample.response) for sample in samples]
        token_weights = np.repeat([weights[key] for key in keys] or [0.0], lengths).astype(np.float32)
        unknown = np.full(1, np.nan, dtype=np.float32)
        logprobs = np.concatenate([self.completions[key].logprobs for key in keys] or [unknown])
        tensors = (torch.as_tensor(each, device=self._world.device) for each in (lengths, token_weights, logprobs))
        return Pack(keys, samples, *tensors)
