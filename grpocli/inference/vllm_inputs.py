"""What vLLM is given: its engine's arguments, and an adapter in the form that it reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from grpocli.config.memory.sizes import PictureSizes
from grpocli.config.memory.vllm import EngineLimits
from grpocli.config.values import vllm_arguments
from grpocli.config.views import VllmConfig
from grpocli.model.adapters import ADAPTER
from grpocli.model.weights import Weights

_SHARE_ON_A_CPU = 0.25  # vLLM only checks that so much is free, since the cache's size is given


@dataclass(frozen=True)
class EngineSize:
    """How large the memory plan makes the engine. On a GPU its cache follows from `--vllm_gpu_ratio`."""

    context: int  # the most tokens in a sequence
    cache_bytes: float  # on a CPU
    limits: EngineLimits  # on a GPU
    pictures: PictureSizes | None = None


def engine_arguments(config: VllmConfig, size: EngineSize, rank: int) -> dict[str, Any]:
    sampler = config.sampler
    arguments: dict[str, Any] = {
        "model": config.model.pretrain,
        "tokenizer": config.model.tokenizer or config.model.pretrain,
        # Mistral's folders hold a second set of files, whose ids and tensor names are not the learner's.
        **dict.fromkeys(("tokenizer_mode", "config_format", "load_format"), "hf"),
        "trust_remote_code": config.model.trust_remote_code,
        "language_model_only": size.pictures is None,  # or a wrapper's towers would take memory and never run
        "dtype": config.dtype_name,
        "distributed_executor_backend": "external_launcher",
        "tensor_parallel_size": sampler.num_gpus_per_actor,
        "seed": (config.optimiser.seed + rank // sampler.num_gpus_per_actor) % 2**32,
        "max_model_len": size.context,
        "enable_prefix_caching": sampler.enable_prefix_caching,
        "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
        "generation_config": "vllm",  # or the model's own sampling defaults would apply
        "gpu_memory_utilization": sampler.vllm_gpu_ratio or _SHARE_ON_A_CPU,
    }
    if size.pictures:
        arguments["limit_mm_per_prompt"] = {"image": size.pictures.in_a_prompt, "video": 0}
        arguments["mm_processor_cache_gb"] = 0  # each prompt is processed once anyway
        # Its own way keeps the constants among the model's tensors, where no checkpoint of ours brings them back.
        arguments["mm_device_do_normalize"] = False
    if config.cluster.device == "cpu":
        # Splitting a seeded request's prefill makes vLLM rewind its generator, which only CUDA's can do.
        arguments |= {
            "enable_chunked_prefill": False,
            "enforce_eager": True,
            "kv_cache_memory_bytes": int(size.cache_bytes),
        }
    else:
        arguments |= {"enable_sleep_mode": bool(sampler.vllm_sleep), **size.limits._asdict()}
    arguments |= vllm_arguments(sampler.vllm_args)
    if config.model.fp32_head:
        arguments["hf_overrides"] = arguments.get("hf_overrides", {}) | {"head_dtype": "float32"}
    return arguments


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
