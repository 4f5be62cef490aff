"""Read the sizes that decide a model's memory off its modules, which need no weights."""

from collections import Counter
from dataclasses import replace
from typing import Any

from torch import nn

from grpocli.config.memory.sizes import EXPERTS, ModelShape
from grpocli.model.parts import text_backbone, tower_parameters
from grpocli.model.probe import head_feature, packing_obstacle

# The names under which the families state how much a recurrent layer remembers for each of its values.
_STATE_SIZES = ("linear_key_head_dim", "mamba_d_state", "ssm_state_size", "state_size")


def measure_shape(model: Any) -> ModelShape:
    config, backbone = _widest_layer(model.config.get_text_config()), text_backbone(model)
    layers, hidden, heads = config.num_hidden_layers, config.hidden_size, _size(config, "num_attention_heads")
    kv_heads = _size(config, "num_key_value_heads") or heads
    head_size = _size(config, "qk_head_dim") or _size(config, "head_dim") or hidden // (heads or 1)
    embeddings = model.get_input_embeddings().weight
    weights = [each for each in backbone.parameters() if each is not embeddings]
    window, latent = _size(config, "sliding_window"), _size(config, "kv_lora_rank")
    layer_types = getattr(config, "layer_types", None) or ()
    transforms_logits = head_feature(model) is not None
    shape = ModelShape(
        parameters=model.num_parameters(),
        tower_parameters=sum(each.numel() for each in tower_parameters(model)),
        tower_width=_tower_width(model.config),
        feature_width=hidden * (1 + len(getattr(_vision(model.config), "deepstack_visual_indexes", None) or ())),
        layers=layers,
        hidden=hidden,
        intermediate=_intermediate(config),
        vocabulary=config.vocab_size,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_width=_norm_width(backbone, hidden, (heads + kv_heads) * head_size) // layers,
        largest_in_a_layer=max(each.numel() for each in weights),
        ties_head=model.get_output_embeddings().weight is embeddings,
        adapter_widths=_adapter_widths(backbone),
        routed_experts=_routed_experts(config),
        expert_parameters=sum(each.numel() for each in _stacked_experts(backbone).values()) // layers,
        attention_layers=layers if heads else 0,
        sliding_layers=list(layer_types).count("sliding_attention") if window else 0,
        window=window,
        latent_width=latent and latent + _size(config, "qk_rope_head_dim"),
        can_recompute=model.supports_gradient_checkpointing,
        can_pack=not transforms_logits and packing_obstacle(backbone) is None,
        holds_all_logits=transforms_logits,
        holds_all_scores=bool(heads) and backbone.config._attn_implementation == "eager",
    )
    return _with_recurrent_layers(shape, backbone, config)


def _vision(config: Any) -> Any:
    return getattr(config, "vision_config", None)


def _tower_width(config: Any) -> int:
    """The pixels in float32, the residual stream and the widest step of a layer, for each patch that a token merges."""
    tower = _vision(config)
    if not (patch := _size(tower, "patch_size")):
        return 0
    side = _size(config, "scale_factor") or _size(config, "spatial_merge_size") or _size(tower, "spatial_merge_size")
    pooled = _size(config, "mm_tokens_per_image")
    patches = (_size(tower, "image_size") // patch) ** 2 // pooled if pooled else max(1, side) ** 2
    pixels = 2 * 3 * patch**2 * (_size(tower, "temporal_patch_size") or 1)
    return patches * (pixels + 5 * _size(tower, "hidden_size") + 3 * _size(tower, "intermediate_size"))


def _widest_layer(config: Any) -> Any:
    """Where layers differ in their sizes, the config of the one with the most keys stands for all."""
    if not getattr(config, "is_heterogeneous", False):
        return config
    return max(config.per_layer_config, key=lambda each: _size(each, "num_key_value_heads") * _size(each, "head_dim"))


def _routed_experts(config: Any) -> int:
    return _size(config, "num_experts_per_tok") or _size(config, "top_k_experts")


def _size(config: Any, name: str) -> int:
    """0 where the config has no such entry, and the largest where it has one for each layer."""
    value = getattr(config, name, None) or 0
    return max(value) if isinstance(value, list | tuple) else value


def _intermediate(config: Any) -> int:
    dense = _size(config, "intermediate_size") or 4 * config.hidden_size
    if not (routed := _routed_experts(config)):
        return dense
    expert = _size(config, "moe_intermediate_size") or dense
    beside = dense if _size(config, "enable_moe_block") else _size(config, "shared_expert_intermediate_size")
    has_dense_layers = getattr(config, "first_k_dense_replace", 0) or getattr(config, "mlp_only_layers", None)
    return max((routed + _size(config, "n_shared_experts")) * expert + beside, dense if has_dense_layers else 0)


def _norm_width(backbone: nn.Module, hidden: int, queries_and_keys: int) -> int:
    """Summed over the layers. A recurrent layer's own norm is counted with that layer."""
    names = [name.rpartition(".")[2] for name, each in backbone.named_modules() if type(each).__name__.endswith("Norm")]
    of_heads = names.count("q_norm")
    return (len(names) - 2 * of_heads) * hidden + of_heads * queries_and_keys


def _stacked_experts(backbone: nn.Module) -> dict[str, nn.Parameter]:
    return {name: each for name, each in backbone.named_parameters() if each.ndim == 3 and "conv" not in name}


def _adapter_widths(backbone: nn.Module) -> dict[str, int]:
    """An adapter of rank 1 has one value for each input and each output."""
    widths: Counter[str] = Counter()
    for name, module in backbone.named_modules():
        if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":  # GPT-2's name for a linear layer
            widths[name.rpartition(".")[2]] += sum(module.weight.shape)
    for name, weight in _stacked_experts(backbone).items():
        experts, outputs, inputs = weight.shape
        fused = 2 if name.endswith("gate_up_proj") else 1  # peft gives each of the two the whole rank
        widths[EXPERTS] += fused * experts * (outputs + inputs)
    return dict(widths)


def _with_recurrent_layers(shape: ModelShape, backbone: nn.Module, config: Any) -> ModelShape:
    """Every kind of them begins with a short convolution, and ends with a projection."""
    mixers = [each for each in backbone.modules() if any(isinstance(part, nn.Conv1d) for part in each.children())]
    if not mixers:
        return shape
    convolutions = [each for each in mixers[0].children() if isinstance(each, nn.Conv1d)]
    projection = getattr(mixers[0], "out_proj", None)
    width = projection.in_features if projection else shape.hidden
    return replace(
        shape,
        attention_layers=(shape.layers - len(mixers)) or shape.attention_layers,  # some have both in every layer
        recurrent_layers=len(mixers),
        recurrent_width=width,
        state_values=width * max(_size(config, name) for name in _STATE_SIZES),
        convolved_values=sum(each.out_channels * (each.kernel_size[0] - 1) for each in convolutions),
    )
