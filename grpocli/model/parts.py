"""Find a model's text parts and their shapes, whether or not they are wrapped or sharded."""

from typing import Any

import torch
from torch import Tensor, nn


def is_wrapper(config: Any) -> bool:
    return config.get_text_config() is not config


def text_backbone(model: Any) -> Any:
    """The module that turns token ids into hidden states."""
    return model.get_decoder().base_model if is_wrapper(model.config) else model.base_model


def towers(model: Any) -> dict[str, nn.Module]:
    """The outermost modules that text never reaches, by name."""
    if not is_wrapper(model.config):
        return {}
    reached = {*text_backbone(model).modules(), *model.get_output_embeddings().modules()}
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        if reached.isdisjoint(module.modules()) and not any(name.startswith(f"{outer}.") for outer in found):
            found[name] = module
    return found


def tower_parameters(model: Any) -> set[nn.Parameter]:
    if not is_wrapper(model.config):
        return set()
    return set(model.parameters()) - {*text_backbone(model).parameters(), *model.get_output_embeddings().parameters()}


def freeze_towers(model: Any) -> None:
    """They get no gradient, so training them would only cost Adam's memory and let weight decay shrink them."""
    for parameter in tower_parameters(model):
        parameter.requires_grad_(False)


def whole_shape(weight: Tensor) -> torch.Size:
    """ZeRO-3 empties the tensor itself, and keeps the shape beside it."""
    return getattr(weight, "ds_shape", weight.shape)
