"""Load models, ready for the fast path."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from grpocli.config.sections import ModelConfig
from grpocli.errors import UserError, first_line
from grpocli.model import quantised
from grpocli.model.adapters import add_lora, add_saved_adapter
from grpocli.model.decoder import Decoder, Policy, ValueModel
from grpocli.model.head import use_float32_logits
from grpocli.model.kernels import add_tied_gradients_sparsely, tune_linear_layers
from grpocli.model.metadata import auto_class, load_config
from grpocli.model.parts import freeze_towers, text_backbone, towers
from grpocli.model.probe import choose_kernels, choose_path
from grpocli.model.rotary import pin_rotary_table
from grpocli.model.source import Source, locate
from grpocli.model.state_dict_adapter import StateDictAdapter
from grpocli.model.vision.tower import Tower


def load_weights(
    loader: Any, name: str, dtype: torch.dtype, device: torch.device, trust_remote_code: bool = False
) -> Any:
    """For an adapter, its base. On the meta device no weight is read."""
    source = locate("pretrain", name, weights=True)
    dense = quantised.loading_arguments(load_config("pretrain", name, trust_remote_code))
    try:
        model, report = loader.from_pretrained(
            source.folder,
            dtype=dtype,
            device_map="meta" if device.type == "meta" else None,
            trust_remote_code=trust_remote_code,
            use_kernels=False,  # or every rank downloads kernels from the hub, chosen for inference
            output_loading_info=True,
            **dense,
        )
    except (OSError, SafetensorError, ValueError) as error:
        raise UserError(
            f"Cannot load the weights of {name} ({first_line(error)}). Check that they are whole."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{name} lacks weights for {', '.join(missing[:3])}. Choose a model of the right kind.")
    for module in model.modules():
        # Dropout would make the ratio differ from 1 before any update. The saved config keeps its values.
        if isinstance(getattr(module, "dropout", None), float):
            module.dropout = 0.0
        # Where vLLM runs a family on transformers' own classes, it patches them and then asks every instance for this.
        if isinstance(module, PreTrainedModel):
            module.do_not_compile = True
    if dense:
        model._weight_conversions = None  # undoing those of this load would quantise the weights again
    model.name_or_path = source.name  # an adapter records it as its base
    return model.to(device).eval()


def set_training(decoder: Decoder, training: bool) -> None:
    """Switch gradient checkpointing and LoRA's dropout, and leave the model's own dropout off."""
    decoder.eval()
    for name, module in decoder.named_modules():
        if isinstance(module, GradientCheckpointingLayer) or (isinstance(module, nn.Dropout) and "lora_" in name):
            module.training = training and module not in decoder.kept_layers


class Sharding(Protocol):
    """Spreads a model over the ranks as it loads, so that no device ever holds all of it."""

    @property
    def staging_device(self) -> torch.device:
        """Where this rank puts the model before that."""

    def shard(self, decoder: Decoder, dtype: torch.dtype) -> None: ...

    def by_layer(self, decoder: Decoder) -> AbstractContextManager[Any]:
        """Lets it run forward without an engine."""


@dataclass(frozen=True)
class ModelLoader:
    """Loads each of a run's models onto its device, in its precision."""

    config: ModelConfig
    dtype: torch.dtype
    device: torch.device
    longest: int  # a bound on the length of any sequence
    sharding: Sharding | None = None  # makes every method a collective
    make_tower: Callable[[Any], Tower] | None = None  # from a whole model, where the data has pictures
    _towers: dict[Source, Tower] = field(default_factory=dict)  # models that start from one checkpoint share one

    def frozen(self, name: str, role: str, *, with_lora: bool = False) -> Policy:
        """`with_lora` gives it adapters like the trained model's, to copy those into."""
        policy, _ = self._load_policy(name, with_lora)
        policy.tower = self._tower(name, policy.model)
        self._prepare(policy.requires_grad_(False), role)
        return policy

    def policy(self, *, trains_entropy: bool = False) -> tuple[Policy, Any]:
        """The trainable model, and its peft wrapper if it has adapters."""
        policy, adapters = self._load_policy(self.config.pretrain, with_lora=True)
        policy.trains_entropy = trains_entropy
        freeze_towers(policy.model)
        add_tied_gradients_sparsely(policy.model)
        policy.tower = self._tower(self.config.pretrain, policy.model)
        self._prepare(policy, "model")
        return policy, adapters

    def critic(self) -> ValueModel:
        name = self.config.critic_pretrain or self.config.pretrain
        policy, adapters = self._load_policy(name, with_lora=False)
        model = adapters.merge_and_unload().requires_grad_() if adapters else policy.model
        critic = ValueModel(text_backbone(model))
        critic.tower = self._tower(name, model)
        self._prepare(critic, "value model")
        return critic

    def _tower(self, name: str, model: Any) -> Tower | None:
        """It uses the model's own modules. Where those are about to be sharded, it loads a whole copy of them."""
        if self.make_tower is None:
            return None
        source = locate("pretrain", name, weights=True)
        if source not in self._towers:
            if self.sharding:
                on_the_host = replace(self, device=torch.device("cpu"), sharding=None)
                model = on_the_host._load_policy(name, with_lora=False)[0].model
                for part in (text_backbone(model), model.get_output_embeddings()):
                    part.to("meta")
                for part in towers(model).values():
                    part.to(self.device)
            self._towers[source] = self.make_tower(model)
        return self._towers[source]

    def _load_policy(self, name: str, with_lora: bool) -> tuple[Policy, Any]:
        source = locate("pretrain", name, weights=True)
        trusted = self.config.trust_remote_code
        config = load_config("pretrain", name, trusted)
        device = self.sharding.staging_device if self.sharding else self.device
        policy = Policy(load_weights(auto_class(config), name, self.dtype, device, trusted))
        policy.state_dict_adapter = StateDictAdapter(
            source, policy.model, was_quantised=bool(quantised.quantisation(config))
        )
        if self.config.fp32_head and self.dtype != torch.float32:
            policy.float32_head = True
            use_float32_logits(policy.model.get_output_embeddings())
        if source.adapter:
            return policy, add_saved_adapter(policy.model, source.adapter, self.config.lora_dropout)
        return policy, add_lora(policy.model, self.config) if with_lora and self.config.lora_rank else None

    def _prepare(self, decoder: Decoder, role: str) -> None:
        if self.sharding:
            self.sharding.shard(decoder, self.dtype)
        tune_linear_layers(decoder.model)
        pin_rotary_table(decoder.model, role, self.longest)
        with self.sharding.by_layer(decoder) if self.sharding else nullcontext():
            choose_path(decoder, role, flash=self.config.flash_attn, longest=self.longest)
            if self.config.compile:
                choose_kernels(decoder, role)
        path, tower = decoder.path, decoder.tower
        if tower and not (path.chunked_head and (path.packed or not tower.attends_both_ways)):
            raise UserError(f"The {role} cannot be shown pictures under stock attention. Choose another model.")
