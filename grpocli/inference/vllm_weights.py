"""Load the learner's weights into a running vLLM engine, and make sure that it took them all."""

import logging
from typing import Any

import torch
from torch import Tensor

from grpocli.errors import RunError
from grpocli.model.state_dict_adapter import NamedTensors


def reload_weights(llm: Any, tensors: NamedTensors) -> None:
    """vLLM at most logs a weight that it has missed, which after a sleep or a start without weights holds garbage."""
    (model,) = llm.apply_model(lambda model: model)
    for weight in _weights(model).values():
        weight.fill_(torch.nan)
    loaded: set[str] = set()

    def load_and_record(weights: NamedTensors) -> set[str] | None:
        names = type(model).load_weights(model, weights)
        loaded.update(_weights(model) if names is None else map(_plain, names))
        return names

    # It also complains of layers that hold only tables, such as rotary ones, which rightly stay as they are.
    logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").setLevel(logging.ERROR)
    model.load_weights = load_and_record
    try:
        # All in one call: each call treats what it is not given as absent, and corrupts the model.
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": tensors})
    finally:
        del model.load_weights
    if next(tensors, None) is not None:
        raise RunError("vLLM did not take all of the model's weights. Use --sampler torch for this model.")
    missed = [name for name, each in _weights(model).items() if name not in loaded or _holds_nan(each)]
    if missed:
        raise RunError(f"vLLM missed some weights, such as {missed[0]}. Use --sampler torch for this model.")
    _pack_experts(model)


def _plain(name: str) -> str:
    return name.replace(".base_layer.", ".")


def _weights(model: Any) -> dict[str, Tensor]:
    """Those that a checkpoint fills. A tensor-parallel rank's part of a small vocabulary may be all padding."""
    padding = {
        each
        for layer in model.modules()
        if not getattr(layer, "num_org_embeddings_per_partition", 1)
        for each in layer.parameters()
    }
    return {
        _plain(name): each.data
        for name, each in model.named_parameters()
        if name.endswith(("weight", "bias")) and each.is_floating_point() and each not in padding
    }


def _holds_nan(weight: Tensor) -> bool:
    """A quantised weight is not judged, since torch cannot sum its type."""
    return weight.itemsize > 1 and bool(weight.sum(dtype=torch.float32).isnan())


def _pack_experts(model: Any) -> None:
    """On a CPU vLLM puts experts into its kernel's layout when it starts, but not when it reloads them."""
    for layer in model.modules():
        kernel = getattr(getattr(layer, "quant_method", None), "moe_kernel", None)
        if kernel is not None and hasattr(layer, "w13_weight") and layer.w13_weight.is_cpu:
            kernel.fused_experts.process_weights_after_loading(layer)
