"""The models that a run trains or consults, and their state."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.learner.engine import Engine
from grpocli.learner.updates import FILLER
from grpocli.model.decoder import Decoder, Policy
from grpocli.model.loading import ModelLoader
from grpocli.model.recompute import recompute_cheap_operators, recompute_layers
from grpocli.model.weights import Weights


def _build_engine(decoder: Decoder, config: Config, world: World) -> Engine:
    if config.model.gradient_checkpointing:
        recompute_layers(decoder)
    elif config.engine.zero_stage != 3:  # its gathers differ between the two passes
        recompute_cheap_operators(decoder)
    return Engine(decoder, config.engine, config.optimiser, world)


class Models:
    def __init__(self, config: Config, loader: ModelLoader, world: World) -> None:
        torch.manual_seed(config.optimiser.seed)  # the adapters' first values
        self._device, self._offloads_reference = world.device, config.engine.ref_offload
        self._reference_changes = config.objective.ref_update_steps > 0
        self.policy, self.adapters = loader.policy()
        self.engine = _build_engine(self.policy, config, world)
        self.weights = Weights(self.policy, self.engine.gathered)
        self.engines = {"policy": self.engine}
        self.critic = loader.critic() if config.objective.has_critic else None
        if self.critic is not None:
            self.engines["critic"] = _build_engine(self.critic, config, world)
        self.reference: Policy | None = None
        if config.objective.has_reference:
            self.reference = loader.frozen(config.model.ref_pretrain or config.model.pretrain, "reference model")
            if self._offloads_reference:
                self.reference.to("cpu")

    @property
    def all_packed(self) -> bool:
        return all(model.path.packed for model in (self.policy, self.critic, self.reference) if model is not None)

    @contextmanager
    def reference_on_device(self) -> Iterator[Policy]:
        assert self.reference is not None
        yield self.reference.to(self._device)
        if self._offloads_reference:
            self.reference.to("cpu")

    def update_reference(self) -> None:
        assert self.reference is not None
        self.weights.copy_into(self.reference)

    def offload_optimisers(self) -> None:
        for engine in self.engines.values():
            engine.offload()

    def reload_optimisers(self) -> None:
        for engine in self.engines.values():
            engine.reload()

    def counters(self) -> dict[str, Any]:
        return {role: engine.counters() for role, engine in self.engines.items()}

    def state_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """A collective; see `Engine.state_tensors`."""
        for role, engine in self.engines.items():
            for name, tensor in engine.state_tensors():
                yield f"{role}/{name}", tensor
        yield from self._reference_tensors()

    def restore(self, tensors: Callable[[str], Tensor], counters: dict[str, Any]) -> None:
        def within(role: str) -> Callable[[str], Tensor]:
            return lambda name: tensors(f"{role}/{name}")

        self.engine.restore(within("policy"), counters["policy"], lambda: self.engine([FILLER], 1.0)[0])
        if critic := self.engines.get("critic"):
            critic.restore(within("critic"), counters["critic"], lambda: critic([FILLER]))
        for name, tensor in self._reference_tensors():
            tensor.copy_(tensors(name))

    def _reference_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """An unchanging reference is simply loaded again from its source."""
        if self.reference is not None and self._reference_changes:
            for name, parameter in self.reference.named_parameters():
                yield f"reference/{name}", parameter.detach()
