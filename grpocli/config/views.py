"""The share of the configuration that each large part receives, from `config.view(kind)`."""

from dataclasses import dataclass

from grpocli.config import sections


@dataclass(frozen=True)
class GuardConfig:
    rollout: sections.RolloutConfig
    objective: sections.ObjectiveConfig
    sampler: sections.SamplerConfig
    cluster: sections.ClusterConfig
    dtype_name: str


@dataclass(frozen=True)
class LearnerConfig(GuardConfig):
    model: sections.ModelConfig
    reward: sections.RewardConfig
    optimiser: sections.OptimiserConfig
    engine: sections.EngineConfig
    updates_per_step: int


@dataclass(frozen=True)
class ModelsConfig:
    model: sections.ModelConfig
    objective: sections.ObjectiveConfig
    optimiser: sections.OptimiserConfig
    engine: sections.EngineConfig
    reference_is_the_base: bool


@dataclass(frozen=True)
class VllmConfig:
    model: sections.ModelConfig
    sampler: sections.SamplerConfig
    cluster: sections.ClusterConfig
    optimiser: sections.OptimiserConfig  # for the seed
    dtype_name: str


@dataclass(frozen=True)
class ReporterConfig:
    model: sections.ModelConfig
    output: sections.OutputConfig
