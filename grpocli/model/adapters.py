"""LoRA adapters: add them, load them, and find what they change. Nothing else imports peft."""

import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from grpocli.config.sections import ModelConfig
from grpocli.config.values import comma_list
from grpocli.errors import UserError, first_line
from grpocli.model.parts import text_backbone, towers
from grpocli.model.source import commits

ADAPTER = "default"  # peft's name for a model's only adapter

# With any of these, a weight is no longer its start plus a low-rank product.
_VARIANTS = (
    "use_dora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base weights


def add_lora(model: Any, config: ModelConfig) -> Any:
    """Inject adapters into `model` itself; the peft wrapper that is returned only saves and switches them."""
    from peft import LoraConfig

    outside_text = "|".join(re.escape(name) for name in towers(model))
    lora = LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_alpha,
        lora_dropout=config.lora_dropout,
        target_modules="all-linear" if config.target_modules == "all-linear" else comma_list(config.target_modules),
        exclude_modules=rf"({outside_text})(\..*)?" if outside_text else None,
    )
    try:
        return _inject(model, lora)
    except ValueError as error:
        fix = "Set --lora_dropout 0" if "lora_dropout" in str(error) else "Try all-linear"
        raise UserError(f"--target_modules does not fit this model ({first_line(error)}). {fix}.") from error


def read_adapter_config(folder: Path) -> Any:
    from peft import PeftConfig

    try:
        config = PeftConfig.from_pretrained(str(folder))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"Cannot read the adapter in {folder} ({first_line(error)}). Restore its config.") from error
    is_lora = config.peft_type == "LORA" and config.bias == "none" and config.init_lora_weights in _PLAIN_STARTS
    if not is_lora or any(getattr(config, name, None) for name in _VARIANTS):
        raise UserError(f"{folder} holds no plain LoRA adapter. Merge it with peft, and start from the merged model.")
    return config


def add_saved_adapter(model: Any, folder: Path, dropout: float = 0.0) -> Any:
    """As `add_lora`, with the adapter in `folder`. A model without storage gets only its shapes."""
    lora = read_adapter_config(folder)
    lora.inference_mode, lora.lora_dropout, lora.task_type = False, dropout, None
    lora.base_model_name_or_path = model.name_or_path
    try:
        wrapper = _inject(model, lora)
        if model.device.type == "meta":
            return wrapper
        report = wrapper.load_adapter(
            str(folder), ADAPTER, is_trainable=True, torch_device="cpu", autocast_adapter_dtype=False
        )
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        raise UserError(f"Cannot load the adapter in {folder} ({first_line(error)}). Check its base model.") from error
    if strays := [*report.unexpected_keys, *report.missing_keys]:
        raise UserError(f"The adapter in {folder} does not fit its base model, at {strays[0]}. Check that base.")
    return wrapper.eval()


def _inject(model: Any, lora: Any) -> Any:
    from peft import get_peft_model

    lora.revision = commits().get(model.name_or_path)  # a saved adapter names the commit of its base
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "You have passed exclude_modules")  # no tower need hold a target
        wrapper = get_peft_model(model, lora, autocast_adapter_dtype=False).eval()
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    is_tied = embeddings[0].weight is embeddings[1].weight
    if is_tied and any(hasattr(each, "base_layer") for each in embeddings):
        raise UserError("An adapter on tied embeddings cannot be merged. Remove them from --target_modules.")
    return wrapper


@dataclass(frozen=True)
class Adapted:
    """One weight, and the peft layer that adds to it."""

    name: str  # the weight's, in a model without adapters
    weight: Tensor
    layer: Any

    @property
    def factors(self) -> dict[str, Tensor]:
        """By peft's names for them, without the adapter's own."""
        named = self.layer.named_parameters()
        return {name.replace(f".{ADAPTER}", ""): each for name, each in named if name.startswith("lora_")}

    def delta(self) -> Tensor:
        return self.layer.get_delta_weight(ADAPTER)


def plain_name(name: str) -> str:
    return name.replace(".base_layer", "")


def adapted_weights(model: nn.Module) -> Iterator[Adapted]:
    """Fused experts are bare parameters, and peft nests one wrapper in another for each of them."""
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            leaf = getattr(layer, "parameter_name", "weight")
            yield Adapted(f"{plain_name(name)}.{leaf}", getattr(layer.get_base_layer(), leaf), layer)


def coverage_note(model: Any, config: ModelConfig) -> str | None:
    """Name the targets that matched nothing and the layers left out, unless that was asked for."""
    adapted = list(adapted_weights(model))
    # peft turns these names into the fused experts' parameters.
    fused = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("down_proj", "w2")}
    matched = [each.name.removesuffix(".weight") for each in adapted]
    matched += [alias for each in adapted if each.weight.ndim == 3 for alias in fused.get(_leaf(each.name), ())]
    targets = [] if config.target_modules == "all-linear" else comma_list(config.target_modules)
    idle = [target for target in targets if not any(f".{name}".endswith(f".{target}") for name in matched)]
    weights = {each.weight for each in adapted}
    left_out = {
        _leaf(name.removesuffix(".weight")): None
        for name, weight in text_backbone(model).named_parameters()
        if weight not in weights and ".lora_" not in name and _is_projection(name, weight)
    }
    if not idle and (not left_out or config.target_modules != ModelConfig.target_modules):
        return None
    parts = [f"--target_modules {', '.join(idle)} matched nothing"] if idle else []
    parts += [f"LoRA leaves {', '.join(left_out)} as they are"] if left_out else []
    return f"In this model {', and '.join(parts)}. --target_modules all-linear adapts every linear layer."


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _is_projection(name: str, weight: Tensor) -> bool:
    """A matrix, or a stack of experts, inside a layer. Routers are left alone on purpose."""
    leaf = _leaf(name.removesuffix(".weight"))
    in_a_layer = re.search(r"\.\d+\.", name) is not None
    is_other = leaf in ("gate", "router") or leaf.endswith("bias") or "conv" in leaf
    return in_a_layer and weight.ndim > 1 and not is_other
