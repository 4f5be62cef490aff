"""The sizes of published models. A folder with such a config is enough to plan a run, or to trace one."""

import copy

from transformers import AutoConfig


def _decoder(kind, layers, hidden, intermediate, heads, kv_heads, vocabulary, *, tied, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "vocab_size": vocabulary}
    return {"model_type": kind, "tie_word_embeddings": tied, "max_position_embeddings": 40_960} | sizes | more


def _qwen3_5(layers, hidden, intermediate, heads, kv_heads, value_heads):
    text = _decoder("qwen3_5_text", layers, hidden, intermediate, heads, kv_heads, 248_320, tied=True, head_dim=256)
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": value_heads, "mamba_ssm_dtype": "float32"}
    tower = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": hidden}
    return {"model_type": "qwen3_5", "text_config": text, "vision_config": tower, "tie_word_embeddings": True}


_SIGLIP = {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
_SIGLIP |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
_LATENT = {"kv_lora_rank": 512, "q_lora_rank": None, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "n_group": 1}
_LATENT |= {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408}
_LATENT |= {"topk_group": 1, "first_k_dense_replace": 1}
_UNEVEN = {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
_UNEVEN |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_UNEVEN |= {"sliding_window": 1024, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}

MODELS = {
    "Qwen2.5-0.5B": _decoder("qwen2", 24, 896, 4864, 14, 2, 151_936, tied=True),
    "Qwen2.5-1.5B": _decoder("qwen2", 28, 1536, 8960, 12, 2, 151_936, tied=True),
    "Qwen2.5-7B": _decoder("qwen2", 28, 3584, 18_944, 28, 4, 152_064, tied=False),
    "Qwen3-1.7B": _decoder("qwen3", 28, 2048, 6144, 16, 8, 151_936, tied=True, head_dim=128),
    "Qwen3-8B": _decoder("qwen3", 36, 4096, 12_288, 32, 8, 151_936, tied=False, head_dim=128),
    "Qwen3-30B-A3B": _decoder("qwen3_moe", 48, 2048, 6144, 32, 4, 151_936, tied=False, head_dim=128, **_EXPERTS),
    "Qwen3.5-2B": _qwen3_5(24, 2048, 6144, 8, 2, value_heads=16),
    "Qwen3.5-4B": _qwen3_5(32, 2560, 9216, 16, 4, value_heads=32),
    "Gemma-2-2B": _decoder("gemma2", 26, 2304, 9216, 8, 4, 256_000, tied=True, head_dim=256, sliding_window=4096),
    "Gemma-3-1B": _decoder("gemma3_text", 26, 1152, 6912, 4, 1, 262_144, tied=True, head_dim=256, sliding_window=512),
    "Gemma-3-4B": {
        "model_type": "gemma3",
        "text_config": _decoder("gemma3_text", 34, 2560, 10_240, 8, 4, 262_208, tied=True, sliding_window=1024),
        "vision_config": _SIGLIP,
    },
    "Gemma-4-26B-A4B": _decoder("gemma4_text", 30, 2816, 2112, 16, 8, 262_144, tied=True, **_UNEVEN),
    "Moonlight-16B-A3B": _decoder("deepseek_v3", 27, 2048, 11_264, 16, 16, 163_840, tied=False, **_LATENT),
    "Granite-3.3-2B": _decoder("granite", 40, 2048, 8192, 32, 8, 49_159, tied=True, logits_scaling=8.0),
    "OLMoE-1B-7B": _decoder("olmoe", 16, 2048, 1024, 16, 16, 50_304, tied=False, num_experts=64, num_experts_per_tok=8),
}


def write_config(folder, name, **sizes):
    """`sizes` replace those of the text model."""
    from grpocli.model.metadata import auto_class

    settings = copy.deepcopy(MODELS[name])  # configs change the dictionaries that they are given
    settings.get("text_config", settings).update(sizes)
    config = AutoConfig.for_model(settings.pop("model_type"), **settings, dtype="bfloat16")
    config.architectures = [auto_class(config)._model_mapping[type(config)].__name__]
    config.save_pretrained(folder)
    return str(folder)
