"""Memory per device in each phase, the host's memory and the disk, on paper."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from grpocli.config.config import Config

GIB = 2**30
_HEAD_WORKSPACE = {"cpu": 0.5 * GIB, "cuda": 1.8 * GIB}  # three chunks of logits, and the kept exponentials
_GATHERED_PARAMETERS = 1e9  # DeepSpeed's stage3_max_live_parameters
_VLLM_WORKSPACE = 2 * GIB
_PROCESS_BYTES = 2 * GIB  # the libraries and graders of one rank
_TEXT_BYTES, _TOKEN_BYTES = 3.5, 40  # per token
# Elements per gradient reduction. Large buckets only cost copies on a CPU.
REDUCTION_BUCKET = {"cpu": 2_000_000, "cuda": 100_000_000}

ADVICE = {
    "load": "use --zero_stage 3, --lora_rank, --ref_offload or more --gpus, or lower --vllm_gpu_ratio",
    "generate": "lower --vllm_gpu_ratio or --sampler_cache_gib, or add --swap_optimizer and --ref_offload",
    "train": "add --gradient_checkpointing or --vllm_sleep, lower --max_tokens_per_device,"
    " or use --adam_offload, --zero_stage 3, --lora_rank or more --gpus",
    "save": "add --vllm_sleep, or lower --vllm_gpu_ratio",
}


@dataclass(frozen=True)
class ModelShape:
    """The sizes of a model that decide its memory."""

    parameters: float
    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    kv_width: int = 0  # the keys of one token in one layer; 0 where unknown

    @classmethod
    def of(cls, text_config: Any, parameters: int) -> "ModelShape":
        """From a transformers config."""
        hidden = text_config.hidden_size
        heads = getattr(text_config, "num_attention_heads", 0)
        intermediate = getattr(text_config, "intermediate_size", None) or 4 * hidden
        head_size = getattr(text_config, "head_dim", None) or hidden // max(1, heads)
        kv_width = (getattr(text_config, "num_key_value_heads", None) or heads) * head_size
        return cls(parameters, text_config.num_hidden_layers, hidden, intermediate, text_config.vocab_size, kv_width)

    @classmethod
    def guessed_from(cls, name: str) -> "ModelShape | None":
        """A typical decoder of the size that a name such as Qwen-1.5B states."""
        if not (size := re.search(r"(?<![A-Za-z\d.])(\d+(?:\.\d+)?)([BM])(?![A-Za-z])", name, re.IGNORECASE)):
            return None
        parameters = float(size[1]) * (1e9 if size[2] in "Bb" else 1e6)
        layers = 28
        hidden = round((parameters / (20 * layers)) ** 0.5)
        return cls(parameters, layers, hidden, 5 * hidden, 152_000)


def cache_bytes(config: Config, capacity: float) -> float:
    """The KV cache of the torch sampler, or of vLLM on a CPU."""
    if config.sampler.sampler_cache_gib is not None:
        return config.sampler.sampler_cache_gib * GIB
    return GIB if config.cluster.device == "cpu" else capacity / 4


def estimate(
    config: Config, shape: ModelShape, ranks: int, capacity: float, teacher_parameters: float = 0
) -> dict[str, dict[str, float]]:
    """Bytes by phase and by part, for a device with `capacity` bytes. A teacher counts under the reference."""
    engine = config.engine
    objective = config.objective
    on_gpu = config.cluster.device == "cuda"
    width = 4 if config.dtype_name == "float32" else 2
    whole = shape.parameters * width
    trained = _trained_parameters(config, shape)
    weights = whole * (1 + objective.has_critic) / (ranks if engine.zero_stage == 3 else 1)
    optimiser = 0.0 if engine.adam_offload and on_gpu else 12 * trained / (ranks if engine.zero_stage else 1)
    gradients = 4 * trained / ranks if engine.zero_stage >= 2 else 4 * trained
    if on_gpu and engine.zero_stage >= 2:
        gradients += min(trained, REDUCTION_BUCKET["cuda"]) * (2 * width + 4)  # two buckets, and one in float32
    is_sharded = engine.zero_stage == 3
    has_own_reference = objective.has_reference and not config.reference_is_the_base
    frozen = whole * has_own_reference + width * teacher_parameters
    reference = frozen / (ranks if is_sharded else 1)
    per_layer = (10 * shape.hidden + 4 * shape.intermediate) * width
    per_token = shape.layers * per_layer
    if config.model.gradient_checkpointing:
        per_token = shape.layers * shape.hidden * width + per_layer
    tokens = max(engine.max_tokens_per_device, config.rollout.generate_max_length)
    head = _HEAD_WORKSPACE[config.cluster.device] + 2 * width * shape.vocabulary * shape.hidden
    if config.sampler.sampler == "vllm" and on_gpu:
        sampler = config.sampler.vllm_gpu_ratio * capacity
        resting = 0.0 if config.sampler.vllm_sleep else sampler
    else:
        resting = whole * (engine.zero_stage == 3 or config.sampler.sampler == "vllm")
        sampler = resting + cache_bytes(config, capacity) + whole * (not on_gpu)
    return {
        "generate": {
            "weights": weights,
            "optimiser": 0.0 if engine.swap_optimizer and on_gpu else optimiser,
            "gradients": 4 * trained / ranks if is_sharded else 0.0,  # stage 3 never frees their buffer
            "reference": 0.0 if engine.ref_offload and on_gpu else reference,
            "sampler": sampler,
        },
        "train": {
            "weights": weights,
            "optimiser": optimiser,
            "gradients": gradients,
            "gathered": width * min(shape.parameters, _GATHERED_PARAMETERS) if is_sharded else 0.0,
            "reference": reference,
            "activations": tokens * per_token + head,
            "sampler": resting,
        },
    }


def memory_lines(
    config: Config, shape: ModelShape, ranks: int, capacity: float, teacher_parameters: float = 0
) -> Iterator[tuple[str, str]]:
    for phase, parts in estimate(config, shape, ranks, capacity, teacher_parameters).items():
        total = sum(parts.values())
        yield f"Memory: {phase}", f"about {total / GIB:.1f} GiB per device of {capacity / GIB:.0f} ({_in_gib(parts)})"
        if total > 0.95 * capacity:
            yield "Will not fit", f"to {phase}, {', or '.join(_untried(config, phase))}"
    if config.sampler.sampler == "vllm" and config.cluster.device == "cuda":
        yield from _vllm_lines(config, shape, ranks, capacity)


def _untried(config: Config, phase: str) -> list[str]:
    """The ways to save memory that this run does not use yet."""
    engine, on_gpu = config.engine, config.cluster.device == "cuda"
    with_vllm = on_gpu and config.sampler.sampler == "vllm"
    has_own_reference = config.objective.has_reference and not config.reference_is_the_base
    ways = {
        "generate": {
            "lower --vllm_gpu_ratio": with_vllm,
            "lower --sampler_cache_gib": not with_vllm,
            "add --swap_optimizer": on_gpu
            and engine.zero_stage == 2
            and not (engine.swap_optimizer or engine.adam_offload),
        },
        "train": {
            "add --gradient_checkpointing": not config.model.gradient_checkpointing,
            "add --vllm_sleep": with_vllm and not config.sampler.vllm_sleep,
            "lower --max_tokens_per_device": True,
        },
    }[phase] | {
        "add --ref_offload": on_gpu and (has_own_reference or config.objective.teacher) and not engine.ref_offload,
        "add --adam_offload": on_gpu and not engine.adam_offload,
        "use --zero_stage 3": on_gpu and engine.zero_stage != 3,
        "set --lora_rank": not config.model.lora_rank,
        "use more --gpus": on_gpu,
    }
    return [way for way, is_open in ways.items() if is_open]


def _vllm_lines(config: Config, shape: ModelShape, ranks: int, capacity: float) -> Iterator[tuple[str, str]]:
    """What its share of a GPU leaves for the KV cache, against what a rollout can ask of it."""
    sampler = config.sampler
    width = 4 if config.dtype_name == "float32" else 2
    needed = width * shape.parameters / sampler.num_gpus_per_actor + _VLLM_WORKSPACE
    room = sampler.vllm_gpu_ratio * capacity - needed
    if room < 0:
        yield "Will not fit", f"vLLM needs over {needed / GIB:.0f} GiB: raise --vllm_gpu_ratio or --num_gpus_per_actor"
    elif shape.kv_width:
        tokens = room * sampler.num_gpus_per_actor / (2 * shape.layers * shape.kv_width * width)
        responses = math.ceil(config.responses_per_step * sampler.num_gpus_per_actor / ranks)
        demand = responses * config.rollout.generate_max_length
        text = f"about {tokens / 1e3:,.0f}k tokens; {responses:,} responses of full length need {demand / 1e3:,.0f}k"
        advice = ", so long ones will wait or be computed again: raise --vllm_gpu_ratio" if demand > tokens else ""
        yield "vLLM's cache", text + advice


def storage_lines(
    config: Config, shape: ModelShape, ranks: int, local_ranks: int, steps: int | None
) -> Iterator[tuple[str, str]]:
    """The host's memory and the disk, if every response is of full length."""
    engine = config.engine
    output = config.output
    width = 4 if config.dtype_name == "float32" else 2
    model = width * shape.parameters
    trained = _trained_parameters(config, shape)
    tokens = config.responses_per_step * config.rollout.generate_max_length
    host = {
        "processes": local_ranks * _PROCESS_BYTES,
        # Rank 0 holds the text three times as it writes a dump. Each rank holds the tokens it draws or trains on.
        "rollout": tokens * (3 * _TEXT_BYTES + _TOKEN_BYTES * local_ranks / ranks),
        # One file of the model, and each rank's shard of a checkpoint twice.
        "saving": min(model, 50e9) + local_ranks * min(GIB, 2 * 12 * trained / ranks),
    }
    if config.cluster.device == "cuda":
        moved = 16 if engine.adam_offload else 12 if engine.swap_optimizer else 0
        host["optimiser"] = moved * trained * local_ranks / ranks
        is_offloaded = engine.ref_offload and config.objective.has_reference and not config.reference_is_the_base
        host["reference"] = is_offloaded * model * local_ranks / (ranks if engine.zero_stage == 3 else 1)
    yield "Host memory", f"about {sum(host.values()) / GIB:.1f} GiB on rank 0's node ({_in_gib(host)})"
    saves = (
        math.ceil((steps or output.save_steps * output.max_save_num) / output.save_steps)
        if output.save_steps > 0
        else 1
    )
    kept = min(saves, output.max_save_num)
    checkpoints = (kept if output.save_ckpt else 0) + 1 + (output.checkpoint_minutes > 0)  # one is being written
    models = (kept if "max_save_num" in config.given else saves) * (
        4 * shape.parameters if config.model.lora_rank else model
    )
    dumps = [each for each in (steps, output.keep_rollouts) if each is not None]
    disk = {"models": models, "checkpoints": checkpoints * 12 * trained}
    disk["rollouts" if dumps else "each step's rollout"] = min(dumps, default=1) * tokens * _TEXT_BYTES
    yield "Disk", f"up to about {sum(disk.values()) / GIB:.1f} GiB ({_in_gib(disk)})"


def _trained_parameters(config: Config, shape: ModelShape) -> float:
    adapters = config.model.lora_rank * shape.layers * (11 * shape.hidden + 3 * shape.intermediate)
    return (adapters or shape.parameters) + config.objective.has_critic * shape.parameters


def _in_gib(parts: dict[str, float]) -> str:
    return ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size)
