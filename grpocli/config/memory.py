"""A model of the memory that each phase takes on one device."""

import re
from dataclasses import dataclass
from typing import Any

from grpocli.config.config import Config

GIB = 2**30
VLLM_WORKSPACE = 2 * GIB
# Elements per gradient reduction. Large buckets only cost copies on a CPU.
REDUCTION_BUCKET = {"cpu": 2_000_000, "cuda": 100_000_000}
_HEAD_WORKSPACE = {"cpu": 0.5 * GIB, "cuda": 1.8 * GIB}  # three chunks of logits, and the kept exponentials
_GATHERED_PARAMETERS = 1e9  # DeepSpeed's stage3_max_live_parameters


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a model that decide its memory."""

    parameters: float
    layers: int
    hidden: int
    intermediate: int  # of a mixture of experts, the sum over those that one token passes
    vocabulary: int
    kv_width: int  # the keys of one token in one layer
    routed_experts: int = 0  # how many get a copy of each token
    can_recompute: bool = True
    heads: int = 0  # of attention; 0 where that is not known
    kv_heads: int = 0

    @classmethod
    def of(cls, model: Any) -> "ModelShape":
        """From a transformers model, which needs no weights."""
        config = model.config.get_text_config()

        def size(name: str, otherwise: int = 0) -> int:
            value = getattr(config, name, None) or otherwise
            return max(value) if isinstance(value, list | tuple) else value

        hidden, heads, routed = config.hidden_size, size("num_attention_heads"), size("num_experts_per_tok")
        kv_heads = size("num_key_value_heads", heads)
        intermediate = size("intermediate_size", 4 * hidden)
        if routed:
            expert = size("moe_intermediate_size", intermediate)
            intermediate = (routed + size("n_shared_experts")) * expert + size("shared_expert_intermediate_size")
        kv_width = (kv_heads or 1) * size("head_dim", hidden // (heads or 1))
        sizes = config.num_hidden_layers, hidden, intermediate, config.vocab_size, kv_width, routed
        return cls(model.num_parameters(), *sizes, model.supports_gradient_checkpointing, heads, kv_heads)

    @classmethod
    def guessed_from(cls, name: str) -> "ModelShape | None":
        """A typical decoder of the size that a name such as Qwen-1.5B states."""
        if not (size := re.search(r"(?<![A-Za-z\d.])(\d+(?:\.\d+)?)([BM])(?![A-Za-z])", name, re.IGNORECASE)):
            return None
        parameters = float(size[1]) * (1e9 if size[2] in "Bb" else 1e6)
        layers = 28
        hidden = round((parameters / (20 * layers)) ** 0.5)
        return cls(parameters, layers, hidden, 5 * hidden, 152_000, kv_width=hidden // 6)

    def splits_over(self, gpus: int) -> bool:
        """vLLM shares out the heads evenly. Where there are fewer key heads than GPUs, it copies them evenly."""
        return self.heads % gpus == 0 and (self.kv_heads % gpus == 0 or gpus % self.kv_heads == 0)


@dataclass(frozen=True)
class Footprint:
    """What a run's models need of each of `ranks` devices, which have `capacity` bytes."""

    shape: ModelShape
    ranks: int
    capacity: float
    teacher_parameters: float = 0
    activation_factor: float = 1.0  # how far activations on the card have exceeded this model's
    context: int = 0  # the longest sequence that the run's data can make; 0 where no data has been read

    def by_phase(self, config: Config) -> dict[str, dict[str, float]]:
        """Bytes by phase and by part. A teacher counts under the reference."""
        engine, objective, shape, ranks = config.engine, config.objective, self.shape, self.ranks
        on_gpu, width, is_sharded = config.cluster.device == "cuda", bytes_per_value(config), engine.zero_stage == 3
        whole, trained = shape.parameters * width, self.trained_parameters(config)
        sampler, asleep = self._sampler(config)
        if config.mode.eval_only:
            return {"generate": {"weights": whole, "sampler": sampler}}
        weights = whole * (1 + objective.has_critic) / (ranks if is_sharded else 1)
        optimiser = 0.0 if engine.adam_offload and on_gpu else 12 * trained / (ranks if engine.zero_stage else 1)
        gradients = 4 * trained / ranks if engine.zero_stage >= 2 else 4 * trained
        if on_gpu and engine.zero_stage >= 2:
            gradients += min(trained, REDUCTION_BUCKET["cuda"]) * (2 * width + 4)  # two buckets, and one in float32
        has_own_reference = objective.has_reference and not config.reference_is_the_base
        reference = (whole * has_own_reference + width * self.teacher_parameters) / (ranks if is_sharded else 1)
        head = _HEAD_WORKSPACE[config.cluster.device] + 2 * width * shape.vocabulary * shape.hidden
        is_offloaded = engine.ref_offload and on_gpu
        return {
            "generate": {
                "weights": weights,
                "optimiser": 0.0 if engine.swap_optimizer and on_gpu else optimiser,
                "gradients": 0.0 if engine.zero_stage == 2 else gradients,  # the other stages may keep their buffer
                "reference": 0.0 if is_offloaded else reference,
                "sampler": sampler,
            },
            "train": {
                "weights": weights,
                "optimiser": optimiser,
                "gradients": gradients,
                "gathered": width * min(shape.parameters, _GATHERED_PARAMETERS) if is_sharded else 0.0,
                "reference": reference,
                "activations": largest_pack(config) * self.activation_bytes(config) + head,
                "sampler": asleep,
            },
        }

    def activation_bytes(self, config: Config) -> float:
        """What backward keeps of each token."""
        shape, width = self.shape, bytes_per_value(config)
        per_layer = ((10 + 3 * shape.routed_experts) * shape.hidden + 4 * shape.intermediate) * width
        recomputed = round(shape.layers * config.recompute.layer_share) if config.model.gradient_checkpointing else 0
        whole_layers = shape.layers - recomputed + bool(recomputed)  # one is rebuilt at a time
        logits = config.recompute.keeps_logits * shape.vocabulary * (width if config.model.compile else 4)
        return self.activation_factor * (whole_layers * per_layer + recomputed * shape.hidden * width + logits)

    def trained_parameters(self, config: Config) -> float:
        shape = self.shape
        adapters = config.model.lora_rank * shape.layers * (11 * shape.hidden + 3 * shape.intermediate)
        return (adapters or shape.parameters) + config.objective.has_critic * shape.parameters

    def cache_bytes_per_token(self, config: Config) -> float:
        """On each GPU, which holds at least one whole key head."""
        shape, gpus = self.shape, config.sampler.num_gpus_per_actor
        return 2 * shape.layers * shape.kv_width * bytes_per_value(config) / min(gpus, shape.kv_heads or gpus)

    def vllm_without_cache(self, config: Config) -> float:
        return bytes_per_value(config) * self.shape.parameters / config.sampler.num_gpus_per_actor + VLLM_WORKSPACE

    def cached_tokens(self, config: Config) -> float:
        """Of one replica. Negative where vLLM's share cannot even hold its weights."""
        room = cache_bytes(config)
        if uses_vllm_on_gpu(config):
            room = (config.sampler.vllm_gpu_ratio or 0) * self.capacity - self.vllm_without_cache(config)
        return room / self.cache_bytes_per_token(config)

    def _sampler(self, config: Config) -> tuple[float, float]:
        """While it generates, and while the learner trains."""
        if uses_vllm_on_gpu(config):
            share = (config.sampler.vllm_gpu_ratio or 0) * self.capacity
            return share, 0.0 if config.sampler.vllm_sleep else share
        whole = self.shape.parameters * bytes_per_value(config)
        own_copy = whole * (config.engine.zero_stage == 3 or config.sampler.sampler == "vllm")
        return own_copy + cache_bytes(config) + whole * (config.cluster.device == "cpu"), own_copy


def bytes_per_value(config: Config) -> int:
    return 4 if config.dtype_name == "float32" else 2


def uses_vllm_on_gpu(config: Config) -> bool:
    return config.sampler.sampler == "vllm" and config.cluster.device == "cuda"


def cache_bytes(config: Config) -> float:
    """The KV cache of the torch sampler, or of vLLM on a CPU."""
    return (config.sampler.sampler_cache_gib or 1) * GIB


def longest_sequence(config: Config) -> int:
    """A bound on the tokens in a prompt and its response, in training or else in evaluation."""
    mode, response = config.mode, config.rollout.generate_max_length
    if mode.dry_run:
        return mode.dry_run_prompt_len + mode.dry_run_response_len
    if mode.eval_only:
        response = config.evaluation.eval_generate_max_length or response
    return min(config.data.prompt_max_length + response, config.sampler.max_model_len or 2**62)


def largest_pack(config: Config) -> int:
    """A sequence that exceeds the token budget gets a pack of its own."""
    return max(config.engine.max_tokens_per_device, longest_sequence(config))
