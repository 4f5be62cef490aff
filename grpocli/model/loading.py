"""Load models, ready for the fast path."""

from dataclasses import dataclass
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from grpocli.config.sections import ModelConfig
from grpocli.config.values import comma_list
from grpocli.errors import UserError, first_line
from grpocli.model.decoder import Decoder, Policy, ValueModel
from grpocli.model.kernels import tune_linear_layers
from grpocli.model.probe import choose_path


def load_weights(loader: Any, name: str, dtype: torch.dtype, device: torch.device) -> Any:
    try:
        model, report = loader.from_pretrained(name, dtype=dtype, output_loading_info=True)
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
    return model.to(device).eval()


def add_lora(model: Any, config: ModelConfig) -> Any:
    """Inject adapters into `model` itself; the peft wrapper that is returned only saves them."""
    from peft import LoraConfig, get_peft_model

    targets = "all-linear" if config.target_modules == "all-linear" else comma_list(config.target_modules)
    lora = LoraConfig(
        r=config.lora_rank, lora_alpha=config.lora_alpha, lora_dropout=config.lora_dropout, target_modules=targets
    )
    try:
        wrapper = get_peft_model(model, lora, autocast_adapter_dtype=False).eval()
    except ValueError as error:
        raise UserError(f"--target_modules does not fit this model ({first_line(error)}). Try all-linear.") from error
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    if model.config.get_text_config().tie_word_embeddings and any(hasattr(each, "base_layer") for each in embeddings):
        raise UserError("An adapter on tied embeddings cannot be merged. Remove them from --target_modules.")
    return wrapper


def set_training(decoder: Decoder, training: bool) -> None:
    """Switch gradient checkpointing and LoRA's dropout, and leave the model's own dropout off."""
    decoder.eval()
    for name, module in decoder.named_modules():
        if isinstance(module, GradientCheckpointingLayer) or (isinstance(module, nn.Dropout) and "lora_" in name):
            module.training = training


@dataclass(frozen=True)
class ModelLoader:
    config: ModelConfig
    dtype: torch.dtype
    device: torch.device
    longest: int  # a bound on the length of any sequence

    def frozen(self, name: str, role: str) -> Policy:
        policy = Policy(self._load(name).requires_grad_(False))
        self._prepare(policy, role)
        return policy

    def policy(self) -> tuple[Policy, Any]:
        """The trainable model, and its peft wrapper if it has adapters."""
        policy = Policy(self._load(self.config.pretrain))
        adapters = add_lora(policy.model, self.config) if self.config.lora_rank else None
        self._prepare(policy, "model")
        return policy, adapters

    def critic(self) -> ValueModel:
        critic = ValueModel(self._load(self.config.critic_pretrain or self.config.pretrain).base_model)
        self._prepare(critic, "value model")
        return critic

    def _load(self, name: str) -> Any:
        return load_weights(AutoModelForCausalLM, name, self.dtype, self.device)

    def _prepare(self, decoder: Decoder, role: str) -> None:
        tune_linear_layers(decoder.model)
        choose_path(decoder, role, flash=self.config.flash_attn, longest=self.longest)
