"""The policy's current weights, as samplers, the reference model and saved models receive them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from grpocli.model.adapters import Adapted, adapted_weights, plain_name
from grpocli.model.decoder import Policy
from grpocli.model.state_dict_adapter import NamedTensors

# Makes sharded parameters whole for a while. It is a collective, so all ranks must read the tensors together.
Gather = Callable[[list[Tensor]], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Weights:
    """A view of the policy's tensors that makes each one whole as it is read."""

    policy: Policy
    gathered: Gather

    @cached_property
    def adapted(self) -> dict[str, Adapted]:
        return {each.name: each for each in adapted_weights(self.policy.model)}

    def tensors(self, *, merged: bool = True, exact: bool = False) -> NamedTensors:
        """The state of the model without adapters, tied names included. LoRA is merged in, or else left out.

        Half precision rounds a small adapter's change away, so `exact` merges in float32.
        """
        for name, tensor in self.policy.model.state_dict(keep_vars=True).items():
            if ".lora_" in name:
                continue
            name = plain_name(name)
            if merged and name in self.adapted:
                start, delta = self._start_and_delta(self.adapted[name])
                yield name, start.float() + delta if exact else start + delta
            else:
                yield name, self.whole(tensor)

    def checkpoint_tensors(self, *, merged: bool = True, exact: bool = False) -> NamedTensors:
        """The same under the starting checkpoint's names, and checked against it."""
        return self.policy.state_dict_adapter.translate(self.tensors(merged=merged, exact=exact))

    def whole(self, tensor: Tensor) -> Tensor:
        with self.gathered([tensor]):
            # ZeRO-3 takes the storage back.
            return tensor.detach().clone() if hasattr(tensor, "ds_id") else tensor.detach()

    def copy_into(self, target: Policy, writable: Gather = nullcontext) -> None:
        """A target with adapters gets ours as they are. `writable` gathers the tensors of a sharded one."""
        state = target.model.state_dict(keep_vars=True)
        ours = self.policy.model.state_dict(keep_vars=True)
        as_they_are = ((name, self.whole(each)) for name, each in ours.items())
        for name, tensor in as_they_are if state.keys() == ours.keys() else self.tensors():
            with torch.no_grad(), writable([state[name]]):
                state[name].copy_(tensor)

    @torch.no_grad()
    def _start_and_delta(self, adapted: Adapted) -> tuple[Tensor, Tensor]:
        with self.gathered(list(adapted.factors.values())):
            delta = adapted.delta()
            return self.whole(adapted.weight).to(delta.device), delta  # the start may be waiting on the host
