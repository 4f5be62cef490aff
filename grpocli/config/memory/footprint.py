"""What a run needs of each device in each phase, and of the host beside it."""

import math
from dataclasses import dataclass

from grpocli.config.config import Config
from grpocli.config.memory.learner import LearnerMemory
from grpocli.config.memory.sizes import (
    GIB,
    MODEL_FILE_BYTES,
    ModelShape,
    PictureSizes,
    bytes_per_value,
    cached_picture_tokens,
    longest_sample,
)
from grpocli.config.memory.vllm import VllmMemory, sleep_level

ROWS_TO_FILL_A_GPU = 256  # up to here, a decoding step takes hardly longer with more
TEXT_BYTES = 3.5  # for each token
_TOKEN_BYTES = 40  # an id with its log-prob and the rest, wherever a rank holds them
_PROCESS_BYTES = 2 * GIB  # the libraries and graders of one rank
_USABLE_SHARE = 0.93  # the rest is lost between the allocator's blocks
_OUTSIDE_TORCH = 2 * GIB  # the CUDA context, NCCL's buffers and compiled kernels; on a CPU, the libraries


@dataclass(frozen=True)
class Footprint:
    """What a run's models need of each of `ranks` devices, which have `capacity` bytes."""

    shape: ModelShape
    ranks: int
    capacity: float
    teacher_parameters: float = 0
    activation_factor: float = 1.0  # how far a rehearsal's activations have exceeded the model's
    context: int = 0  # the longest sequence that the run's data can make; 0 where no data has been read
    host_capacity: float = math.inf  # of a node with GPUs, for each of its ranks
    nodes: int = 1
    pictures: PictureSizes | None = None

    @property
    def usable(self) -> float:
        return _USABLE_SHARE * self.capacity - _OUTSIDE_TORCH

    @property
    def local_ranks(self) -> int:
        return self.ranks // self.nodes

    def learner(self, config: Config) -> LearnerMemory:
        return LearnerMemory(
            self.shape, config, self.ranks, self.teacher_parameters, self.activation_factor, self.pictures
        )

    def vllm(self, config: Config) -> VllmMemory:
        share = (config.sampler.vllm_gpu_ratio or 0) * self.capacity
        rows = max(self.responses_per_replica(config), ROWS_TO_FILL_A_GPU * config.evaluates)
        return VllmMemory(self.shape, config, share, rows, self.longest_sample(config), self.pictures)

    def by_phase(self, config: Config) -> dict[str, dict[str, float]]:
        """Bytes by phase and by part. A teacher counts under the reference."""
        phases = ("generate",) if config.mode.eval_only else ("generate", "train")
        return {phase: self._parts(config, phase) for phase in phases}

    def total(self, config: Config, phase: str) -> float:
        return sum(self._parts(config, phase).values())

    def on_the_host(self, config: Config) -> dict[str, float]:
        """Bytes on rank 0's node, if every response is of full length."""
        engine, learner, local_ranks = config.engine, self.learner(config), self.local_ranks
        parts: dict[str, float] = {"processes": local_ranks * _PROCESS_BYTES}
        if self.pictures:
            features = cached_picture_tokens(config, self.ranks) * self.shape.feature_width
            parts["pictures' features"] = local_ranks * features * bytes_per_value(config)
        if config.mode.eval_only:
            return parts | {"weights": local_ranks * self._model(config) * uses_vllm_on_gpu(config)}
        tokens = config.responses_per_step * config.rollout.generate_max_length
        own_parameters = learner.trained_parameters / self.ranks
        # Rank 0 holds the text three times as it writes a dump. Each rank holds the tokens it draws or trains on.
        parts["rollout"] = tokens * (3 * TEXT_BYTES + _TOKEN_BYTES * local_ranks / self.ranks)
        # One file of the model, and each rank's shard of a checkpoint twice.
        parts["saving"] = min(self.saved_model(config), MODEL_FILE_BYTES) + local_ranks * min(GIB, 24 * own_parameters)
        if config.cluster.device == "cuda":
            # Offloading also keeps the gradient there, and two buffers in half precision.
            bytes_each = 20 if engine.adam_offload else 12 if engine.swap_optimizer else 0
            parts["optimiser"] = local_ranks * own_parameters * bytes_each
            parts["frozen weights"] = local_ranks * (
                learner.frozen_models * bool(engine.ref_offload) + self._model(config) * config.swaps_base
            )
        if uses_vllm_on_gpu(config) and config.sampler.vllm_sleep and sleep_level(config.sampler) == 1:
            parts["vLLM's weights"] = local_ranks * self.vllm(config).weights
        return parts

    def exceeds_the_host(self, config: Config) -> bool:
        return sum(self.on_the_host(config).values()) > self.host_capacity * self.local_ranks

    def saved_model(self, config: Config) -> float:
        """An adapter is merged in float32."""
        return 4 * self.shape.parameters if config.model.lora_rank else self._model(config)

    def responses_per_replica(self, config: Config) -> int:
        replicas = self.ranks // config.sampler.num_gpus_per_actor
        return math.ceil(config.responses_in_flight(replicas) / replicas)

    def longest_sample(self, config: Config) -> int:
        return self.context or longest_sample(config)

    def cache_bytes_per_token(self, config: Config) -> float:
        """In the torch sampler, or in vLLM on a CPU."""
        return 2 * self.shape.layers * (self.shape.key_width or self.shape.hidden) * bytes_per_value(config)

    def cached_tokens(self, config: Config) -> float:
        """Of one replica, in sequences of full length. Negative where vLLM's share cannot even hold its weights."""
        if uses_vllm_on_gpu(config):
            return self.vllm(config).sequences_cached * self.longest_sample(config)
        return cache_bytes(config) * config.sampler.num_gpus_per_actor / self.cache_bytes_per_token(config)

    def _parts(self, config: Config, phase: str) -> dict[str, float]:
        sampler = {"sampler": self._sampler(config, generates=phase == "generate")}
        if config.mode.eval_only:
            return {"weights": 0 if uses_vllm_on_gpu(config) else self._model(config)} | sampler
        learner = self.learner(config)
        return (learner.while_generating() if phase == "generate" else learner.while_training()) | sampler

    def _sampler(self, config: Config, generates: bool) -> float:
        """While it generates, or while the learner trains."""
        if uses_vllm_on_gpu(config):
            vllm = self.vllm(config)
            if generates:
                return vllm.share + vllm.beyond_its_share
            return vllm.asleep if config.sampler.vllm_sleep else vllm.share
        whole = self._model(config)
        own_copy = whole * (config.engine.zero_stage == 3 or config.sampler.sampler == "vllm")
        return own_copy + cache_bytes(config) + whole * (config.cluster.device == "cpu") if generates else own_copy

    def _model(self, config: Config) -> float:
        return self.shape.parameters * bytes_per_value(config)


def uses_vllm_on_gpu(config: Config) -> bool:
    return config.sampler.sampler == "vllm" and config.cluster.device == "cuda"


def cache_bytes(config: Config) -> float:
    """The KV cache of the torch sampler, or of vLLM on a CPU."""
    return (config.sampler.sampler_cache_gib or 1) * GIB
