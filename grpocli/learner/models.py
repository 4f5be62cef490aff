"""The models that a run trains or consults, and their state."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from grpocli.cluster.world import World
from grpocli.config.config import Recompute
from grpocli.config.views import LearnerConfig
from grpocli.learner.batches import FILLER
from grpocli.learner.engine import Engine
from grpocli.learner.frozen_base import FrozenBase
from grpocli.learner.reference import AdapterOff, FrozenModel, Scoring
from grpocli.learner.sharding import Zero3Sharding
from grpocli.model.decoder import Decoder, Policy
from grpocli.model.loading import ModelLoader
from grpocli.model.weights import Weights
from grpocli.trajectory import Trajectory


def recompute_layers(decoder: Decoder, share: float = 1.0) -> None:
    """The first layers are the ones recomputed, since backward reaches them when the others have freed their memory."""
    model = decoder.model  # transformers 5.17 has only the second name
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": False})
    layers = [each for each in decoder.backbone.modules() if isinstance(each, GradientCheckpointingLayer)]
    decoder.kept_layers = frozenset(layers[round(share * len(layers)) :])


def _load_frozen(name: str, role: str, config: LearnerConfig, loader: ModelLoader, world: World) -> FrozenModel:
    offloads = bool(config.engine.ref_offload)
    sharding = Zero3Sharding(world, on_host=offloads) if loader.sharding else None
    policy = replace(loader, sharding=sharding).frozen(name, role)
    return FrozenModel(policy, world.device, sharding, offloads)


class Models:
    """The policy, and any critic, reference model and teacher."""

    def __init__(self, config: LearnerConfig, loader: ModelLoader, world: World) -> None:
        torch.manual_seed(config.optimiser.seed)  # the adapters' first values
        if config.engine.zero_stage == 3:
            loader = replace(loader, sharding=Zero3Sharding(world))
        self.policy, self.adapters = loader.policy(trains_entropy=config.objective.entropy_coef > 0)
        self.engine = Engine(self.policy, config.engine, config.optimiser, world)
        self.weights = Weights(self.policy, self.engine.gathered)
        self._base = FrozenBase(self.policy, world.device)
        self.engines = {"policy": self.engine}
        self.critic = loader.critic() if config.objective.has_critic else None
        if self.critic is not None:
            self.engines["critic"] = Engine(self.critic, config.engine, config.optimiser, world)
        self.set_recompute(config.model.gradient_checkpointing, config.recompute)
        self._reference = self._load_reference(config, loader, world) if config.objective.has_reference else None
        self._changing_reference = cast(FrozenModel, self._reference) if config.objective.ref_update_steps else None
        teacher = config.objective.teacher
        self.teacher = _load_frozen(teacher, "teacher", config, loader, world) if teacher else None

    def set_recompute(self, checkpointing: bool | None, recompute: Recompute) -> None:
        self.policy.keeps_logits = recompute.keeps_logits
        for decoder in filter(None, (self.policy, self.critic)) if checkpointing else ():
            recompute_layers(decoder, recompute.layer_share)

    def rehearse(self, trajectories: list[Trajectory]) -> None:
        """An update of the untrained models, which takes the memory of a real one and changes nothing."""
        self.engine.backward(self.engine([FILLER], 1.0)[0].sum() * 0.0)  # a real pack meets the sum of earlier ones
        self.engine.idle_update(self.engine(trajectories, 1.0)[0], self.engine.counters())
        if critic := self.engines.get("critic"):
            critic.idle_update(critic(trajectories), critic.counters())

    def rehearse_pass(self, trajectories: list[Trajectory], after_backward: Callable[[], None]) -> None:
        """Runs the policy forward and backward. Below ZeRO-3, DeepSpeed and the other ranks know nothing of it."""
        if self.engine.stage == 3:
            self.engine.backward(self.engine(trajectories, 1.0)[0].sum() * 0.0)
            after_backward()
            self.engine.idle_update(self.engine([FILLER], 1.0)[0], self.engine.counters())
            return
        # The gradient of what enters the first layer takes backward through all of them, and reaches no weight.
        embedded: list[Tensor] = []
        embeddings = self.policy.model.get_input_embeddings()
        with embeddings.register_forward_hook(lambda _, inputs, output: embedded.append(output.requires_grad_())):
            logprobs = self.policy(trajectories, 1.0)[0]
        torch.autograd.grad(logprobs.sum(), embedded)
        after_backward()

    def _load_reference(self, config: LearnerConfig, loader: ModelLoader, world: World) -> AdapterOff | FrozenModel:
        if config.reference_is_the_base and self.policy.state_dict_adapter.source.adapter is None:
            return AdapterOff(self.policy, self.engine, self.adapters)
        name = config.model.ref_pretrain or config.model.pretrain
        return _load_frozen(name, "reference model", config, loader, world)

    @property
    def reference(self) -> Policy | None:
        return self._reference.policy if self._reference else None

    @property
    def all_packed(self) -> bool:
        models = (self.policy, self.critic, self.reference, self.teacher.policy if self.teacher else None)
        return all(model.path.packed for model in models if model is not None)

    def reference_on_device(self) -> AbstractContextManager[Scoring]:
        assert self._reference is not None
        return self._reference.on_device()

    def update_reference(self) -> None:
        if self._changing_reference:
            self._changing_reference.take(self.weights)

    def offload_optimisers(self) -> None:
        for engine in self.engines.values():
            engine.offload()

    def reload_optimisers(self) -> None:
        for engine in self.engines.values():
            engine.reload()

    def offload_base(self) -> None:
        self._base.offload()

    def reload_base(self) -> None:
        self._base.reload()

    def counters(self) -> dict[str, Any]:
        return {role: engine.counters() for role, engine in self.engines.items()}

    def state_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """A collective; see `Engine.state_tensors`."""
        for role, engine in self.engines.items():
            for name, tensor in engine.state_tensors():
                yield f"{role}/{name}", tensor
        if self._changing_reference:  # an unchanging one is simply loaded again from its source
            for name, tensor in self._changing_reference.state_tensors():
                yield f"reference/{name}", tensor

    def restore(self, tensors: Callable[[str], Tensor], counters: dict[str, Any]) -> None:
        def within(role: str) -> Callable[[str], Tensor]:
            return lambda name: tensors(f"{role}/{name}")

        self.engine.restore(within("policy"), counters["policy"], lambda: self.engine([FILLER], 1.0)[0])
        if critic := self.engines.get("critic"):
            critic.restore(within("critic"), counters["critic"], lambda: critic([FILLER]))
        if self._changing_reference:
            self._changing_reference.restore(within("reference"))
