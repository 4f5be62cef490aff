"""What a trained model computes again in backward instead of keeping."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from grpocli.model.attention import SegmentAttention
from grpocli.model.decoder import Decoder
from grpocli.model.kernels import TunedLinear
from grpocli.model.layout import lay_out


def recompute_layers(decoder: Decoder, **options: Any) -> None:
    model = decoder.model
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable  # old name
    enable({"use_reentrant": False, **options})


def recompute_cheap_operators(decoder: Decoder) -> None:
    """Where the CPU kernels are in use, keep only matrix products and attention, which halves the activations."""
    layers: list[nn.Module] = [each for each in decoder.backbone.modules() if isinstance(each, TunedLinear)]
    possible = layers and decoder.path.packed and decoder.model.supports_gradient_checkpointing
    # Choosing what to keep takes a dispatch mode, under which compiled kernels do not run.
    if possible and decoder.compiler is None and not _overwrites_outputs(decoder, layers):
        kept = [torch.ops.grpocli.layer_product, torch.ops.aten._scaled_dot_product_flash_attention_for_cpu]
        recompute_layers(decoder, context_fn=partial(create_selective_checkpoint_contexts, [op.default for op in kept]))


@torch.no_grad()
def _overwrites_outputs(decoder: Decoder, layers: list[nn.Module]) -> bool:
    """A product that the model goes on to change in place cannot be kept."""
    outputs: list[tuple[Tensor, int]] = []

    def record(_layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        outputs.append((output, output._version))

    hooks = [layer.register_forward_hook(record) for layer in layers]
    layout = lay_out([np.zeros(2, np.int32)])
    attend = SegmentAttention(layout, decoder.model.device, flash=False)
    decoder.run_packed(decoder.tensor(layout.token_ids), decoder.tensor(layout.positions), attend)
    for hook in hooks:
        hook.remove()
    return any(output._version != version for output, version in outputs)
