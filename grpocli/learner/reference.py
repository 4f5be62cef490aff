"""The reference policy of the KL terms: a frozen model, or the trained one with its adapter off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpocli.learner.engine import Engine
from grpocli.learner.sharding import Zero3Sharding
from grpocli.model.decoder import Policy
from grpocli.model.parts import tower_parameters
from grpocli.model.state_dict_adapter import NamedTensors
from grpocli.model.weights import Gather, Weights

Scoring = Callable[..., tuple[Tensor, Tensor]]  # as `Policy.forward`


@dataclass(frozen=True)
class AdapterOff:
    """The trained model with its adapter switched off, as the reference."""

    policy: Policy
    engine: Engine
    adapters: Any

    @contextmanager
    def on_device(self) -> Iterator[Scoring]:
        with self.adapters.disable_adapter():
            yield self.engine


class FrozenModel:
    """A reference model or a teacher. ZeRO-3 shards it, which makes every method a collective."""

    def __init__(self, policy: Policy, device: torch.device, sharding: Zero3Sharding | None, offloads: bool) -> None:
        self.policy, self._device, self._sharding = policy, device, sharding
        self._moves = offloads and sharding is None
        self._weights = Weights(policy, sharding.gathered if sharding else nullcontext)
        self._writable: Gather = sharding.writable if sharding else nullcontext
        towers = tower_parameters(policy.model)
        self._changing = {name: each for name, each in policy.named_parameters() if each not in towers}
        if self._moves:
            policy.to("cpu")

    @contextmanager
    def on_device(self) -> Iterator[Scoring]:
        if self._moves:
            self.policy.to(self._device)
        with self._sharding.by_layer(self.policy) if self._sharding else nullcontext():
            yield self.policy
        if self._moves:
            self.policy.to("cpu")

    def take(self, weights: Weights) -> None:
        weights.copy_into(self.policy, self._writable)

    def state_tensors(self) -> NamedTensors:
        for name, parameter in self._changing.items():
            yield name, self._weights.whole(parameter)

    def restore(self, read: Callable[[str], Tensor]) -> None:
        for name, parameter in self._changing.items():
            with torch.no_grad(), self._writable([parameter]):
                parameter.copy_(read(name))
