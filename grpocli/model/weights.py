"""The policy's current weights, as samplers, the reference model and saved models receive them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grpocli.model.decoder import Policy


@dataclass(frozen=True)
class Weights:
    policy: Policy
    # Makes sharded parameters whole for a while. It is a collective, so all ranks must read the tensors together.
    gathered: Callable[[list[Tensor]], AbstractContextManager[Any]]

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """The whole state dict, tied names included, with LoRA merged in under the plain names."""
        model = self.policy.model
        for name, tensor in model.state_dict(keep_vars=True).items():
            if ".lora_" in name:
                continue
            owner, _, leaf = name.partition(".base_layer.")
            adapted = model.get_submodule(owner) if leaf == "weight" else None
            with torch.no_grad(), self.gathered(list(adapted.parameters()) if adapted else [tensor]):
                whole = tensor + adapted.get_delta_weight("default") if adapted else tensor.detach()
                if hasattr(tensor, "ds_id"):
                    whole = whole.clone()  # ZeRO-3 takes the storage back
            yield name.replace(".base_layer.", "."), whole

    def copy_into(self, target: Policy) -> None:
        state = target.model.state_dict()
        for name, tensor in self.tensors():
            state[name].copy_(tensor)
