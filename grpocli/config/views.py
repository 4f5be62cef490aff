"""The sections of the configuration that each large part receives, from `config.view(kind)`."""

from dataclasses import dataclass

from grpocli.config import sections
from grpocli.config.config import Recompute


@dataclass(frozen=True)
class LearnerConfig:
    """The flags that the learner and its models read."""

    model: sections.ModelConfig
    rollout: sections.RolloutConfig
    reward: sections.RewardConfig
    objective: sections.ObjectiveConfig
    optimiser: sections.OptimiserConfig
    engine: sections.EngineConfig
    sampler: sections.SamplerConfig
    cluster: sections.ClusterConfig
    recompute: Recompute
    dtype_name: str
    updates_per_step: int
    reference_is_the_base: bool


@dataclass(frozen=True)
class VllmConfig:
    """The flags that vLLM's engine is built from."""

    model: sections.ModelConfig
    sampler: sections.SamplerConfig
    cluster: sections.ClusterConfig
    optimiser: sections.OptimiserConfig  # for the seed
    dtype_name: str
