"""What vLLM is given: its engine's arguments, and an adapter in the form that it reads."""

from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from grpocli.config.values import vllm_arguments
from grpocli.config.views import VllmConfig
from grpocli.model.adapters import ADAPTER
from grpocli.model.weights import Weights

_SHARE_ON_A_CPU = 0.25  # vLLM only checks that so much is free, since the cache's size is given
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that its kernels are built for


def engine_arguments(config: VllmConfig, context: int, cache_bytes: float, rank: int) -> dict[str, Any]:
    sampler = config.sampler
    arguments: dict[str, Any] = {
        "model": config.model.pretrain,
        "tokenizer": config.model.tokenizer or config.model.pretrain,
        # Mistral's folders hold a second set of files, whose ids and tensor names are not the learner's.
        **dict.fromkeys(("tokenizer_mode", "config_format", "load_format"), "hf"),
        "trust_remote_code": config.model.trust_remote_code,
        "language_model_only": True,  # a wrapper's towers would take memory and never run
        "dtype": config.dtype_name,
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": sampler.num_gpus_per_actor,
        "seed": (config.optimiser.seed + rank // sampler.num_gpus_per_actor) % 2**32,
        "max_model_len": context,
        "enable_prefix_caching": sampler.enable_prefix_caching,
        "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
        "generation_config": "vllm",  # or the model's own sampling defaults would apply
        "gpu_memory_utilization": sampler.vllm_gpu_ratio or _SHARE_ON_A_CPU,
    }
    if config.cluster.device == "cpu":
        # Splitting a seeded request's prefill makes vLLM rewind its generator, which only CUDA's can do.
        arguments |= {"enable_chunked_prefill": False, "enforce_eager": True, "kv_cache_memory_bytes": int(cache_bytes)}
    else:
        arguments["enable_sleep_mode"] = bool(sampler.vllm_sleep)
    arguments |= vllm_arguments(sampler.vllm_args)
    if config.model.fp32_head:
        arguments["hf_overrides"] = arguments.get("hf_overrides", {}) | {"head_dtype": "float32"}
    return arguments


def sleep_level(config: VllmConfig) -> int:
    """Level 2 discards the weights. Level 1 parks them on the CPU, for those that a wake does not bring back."""
    has_draft_model = any(name.startswith("spec") for name in vllm_arguments(config.sampler.vllm_args))
    return 1 if config.sampler.sync_params_every > 1 or has_draft_model else 2


def write_adapter(folder: Path, weights: Weights) -> None:
    """A collective. vLLM looks for the layers under the checkpoint's names, which may not be transformers'."""
    tensors = {}
    for adapted in weights.adapted.values():
        name = weights.policy.state_dict_adapter.name_of(adapted.name)
        if name is None:
            raise ValueError(f"the checkpoint stores {adapted.name} in another form")
        for factor, tensor in adapted.factors.items():
            tensors[f"base_model.model.{name.removesuffix('.weight')}.{factor}"] = weights.whole(tensor).cpu()
    save_file(tensors, folder / "adapter_model.safetensors")
    weights.policy.model.peft_config[ADAPTER].save_pretrained(str(folder))
