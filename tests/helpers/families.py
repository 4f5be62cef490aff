"""Tiny models of the families that people train: dense, fused, mixture-of-experts, hybrid and multimodal."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import BOS, EOS, VOCABULARY, make_tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

SIZE = VOCABULARY + 8  # the last ids mark images
TEXT = {
    "vocab_size": SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "initializer_range": 0.08,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
HEADS = TEXT | {"head_dim": 32}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 8,
    "short_factor": [1.0] * 16,
    "long_factor": [1.0 + 3 * index for index in range(16)],
}
QWEN3_5 = HEADS | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,  # as vLLM's kernel needs
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}}
QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
QWEN_MARKS = {
    "image_token_id": SIZE - 1,
    "video_token_id": SIZE - 2,
    "vision_start_token_id": SIZE - 3,
    "vision_end_token_id": SIZE - 4,
}
VIT = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
VIT |= {"image_size": 28, "patch_size": 14}


def _qwen_wrapper(text, **tower):
    return {"text_config": text, "vision_config": QWEN_TOWER | tower} | QWEN_MARKS


def _wrapper(text, tower, **more):
    return {"text_config": text, "vision_config": VIT | tower, "image_token_index": SIZE - 1} | more


# The key is the model type, up to any colon.
FAMILIES = {
    "llama": TEXT | {"tie_word_embeddings": True},
    "qwen3": HEADS,
    "gemma3_text": HEADS | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6},
    "olmo2": TEXT,
    "gpt2": {key: value for key, value in TEXT.items() if key not in ("intermediate_size", "num_key_value_heads")},
    "gpt_neox": {key: value for key, value in TEXT.items() if key != "num_key_value_heads"},
    "phi3": TEXT,
    "phi3:longrope": TEXT | {"original_max_position_embeddings": 8, "rope_parameters": LONGROPE},
    "qwen3_moe": HEADS | EXPERTS | {"num_experts": 4},
    "qwen2_moe": TEXT | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "mixtral": HEADS | {"num_local_experts": 4},
    "olmoe": TEXT | {"num_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": TEXT | {"num_local_experts": 4},
    "glm4_moe": HEADS | EXPERTS | {"n_routed_experts": 4},
    "gpt_oss": HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64, "sliding_window": 6},
    "qwen3_5": _qwen_wrapper(QWEN3_5, num_position_embeddings=4),
    "qwen3_5_moe": _qwen_wrapper(
        QWEN3_5 | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32}, num_position_embeddings=4
    ),
    "qwen2_5_vl": _qwen_wrapper(TEXT | MROPE, fullatt_block_indexes=[0]),
    "qwen3_vl": _qwen_wrapper(HEADS | MROPE, num_position_embeddings=4, deepstack_visual_indexes=[0]),
    "gemma3": _wrapper(HEADS | {"sliding_window": 6}, {}, mm_tokens_per_image=4),
    "mistral3": _wrapper(HEADS | {"model_type": "mistral"}, {"model_type": "pixtral", "head_dim": 32}),
    "llava": _wrapper(TEXT | {"model_type": "llama"}, {"model_type": "clip_vision_model"}, vision_feature_layer=-1),
}
WRAPPERS = [name for name, settings in FAMILIES.items() if "text_config" in settings]


def write_family(path, family):
    loader = AutoModelForImageTextToText if family in WRAPPERS else AutoModelForCausalLM
    settings = json.loads(json.dumps(FAMILIES[family]))  # configs change the dictionaries that they are given
    torch.manual_seed(0)
    loader.from_config(AutoConfig.for_model(family.partition(":")[0], **settings)).save_pretrained(path)
    make_tokenizer().save_pretrained(path)
    return str(path)


def load_original_class(folder, **options):
    """Fails if transformers has to make up, or passes over, any weight."""
    (name,) = json.loads((Path(folder) / "config.json").read_text())["architectures"]
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model.eval()


def rewrite_weights(folder, change):
    path = Path(folder) / "model.safetensors"
    save_file({name: each.clone() for name, each in change(load_file(path)).items()}, path, {"format": "pt"})
