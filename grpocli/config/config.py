"""The whole configuration: its sections, and the flat list of flags that they hold."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from grpocli.config import sections
from grpocli.config.flag import Flag, OnResume

View = TypeVar("View")


@dataclass(frozen=True)
class Pins:
    """What start-up fixes once for a run, besides its flags. A resumed run takes them from its folder."""

    date: str | None = None  # ISO; the one that chat templates print
    revisions: Mapping[str, str] = field(default_factory=dict)  # the commit of each hub model and data set
    data_start: int = 0  # the step after which the training data came in, which is above 0 in a fork onto new data
    batches_in_flight: int | None = None  # under --partial_rollouts, unless --rollouts_in_flight is given
    settled: Sequence[str] = ()  # the flags whose stored value stands, though this release would work out another
    prompting: Sequence[Mapping[str, Any]] = ()  # how each training source is prompted, for later evaluations


@dataclass(frozen=True)
class Recompute:
    """What the memory planner has chosen for backward to compute again instead of keeping."""

    layer_share: float = 1.0  # under --gradient_checkpointing
    keeps_logits: bool = False


def _section(topic: str, on_resume: OnResume) -> Any:
    return field(metadata={"topic": topic, "on_resume": on_resume})


@dataclass(frozen=True)
class Config:
    """Every flag's value for one run, by section."""

    mode: sections.ModeConfig = _section("What to do", OnResume.FREE)
    model: sections.ModelConfig = _section("Model", OnResume.FIXED)
    data: sections.DataConfig = _section("Data", OnResume.FIXED)
    rollout: sections.RolloutConfig = _section("Rollouts", OnResume.FORK)
    reward: sections.RewardConfig = _section("Reward", OnResume.FORK)
    tools: sections.ToolConfig = _section("Tools", OnResume.FIXED)
    objective: sections.ObjectiveConfig = _section("Objective", OnResume.FORK)
    optimiser: sections.OptimiserConfig = _section("Updates", OnResume.FORK)
    evaluation: sections.EvalConfig = _section("Evaluation", OnResume.FREE)
    cluster: sections.ClusterConfig = _section("Devices", OnResume.FREE)
    sampler: sections.SamplerConfig = _section("Sampler", OnResume.FREE)
    engine: sections.EngineConfig = _section("Learner memory", OnResume.FREE)
    output: sections.OutputConfig = _section("Output", OnResume.FREE)
    given: frozenset[str] = frozenset()  # the flags that the user set
    kept: frozenset[str] = frozenset()  # those whose value is a stored run's
    continued: Path | None = None  # the run that this one resumes, or forks from
    pins: Pins = Pins()
    recompute: Recompute = Recompute()

    @classmethod
    def from_values(cls, values: Mapping[str, Any], given: frozenset[str], pins: Pins) -> Self:
        parts = {
            name: section(**{entry.name: values[entry.name] for entry in fields(section)})
            for name, section in SECTIONS.items()
        }
        return cls(**parts, given=given, pins=pins)

    def values(self) -> dict[str, Any]:
        return {name: getattr(getattr(self, flag.section), name) for name, flag in FLAGS.items()}

    def with_values(self, **changes: Any) -> Self:
        changed: dict[str, Any] = {}
        for name, value in changes.items():
            section = FLAGS[name].section
            changed[section] = replace(changed.get(section, getattr(self, section)), **{name: value})
        return replace(self, **changed)

    def with_pins(self, **changes: Any) -> Self:
        return replace(self, pins=replace(self.pins, **changes))

    def view(self, kind: type[View]) -> View:
        """One of `views.py`, filled with the sections that it names."""
        return kind(**{entry.name: getattr(self, entry.name) for entry in fields(kind)})  # type: ignore[arg-type]

    @property
    def responses_per_step(self) -> int:
        return self.rollout.rollout_batch_size * self.rollout.num_samples

    def responses_in_flight(self, replicas: int) -> int:
        """Over all replicas."""
        if not self.rollout.staleness_limit:
            return self.responses_per_step
        batches = self.pins.batches_in_flight or 1
        return replicas * (self.rollout.rollouts_in_flight or 0) or batches * self.responses_per_step

    @property
    def updates_per_pass(self) -> int:
        return self.responses_per_step // self.optimiser.train_batch_size

    @property
    def updates_per_step(self) -> int:
        return self.updates_per_pass * self.optimiser.num_ppo_epochs

    @property
    def has_turns(self) -> bool:
        """Whether a tool or an environment answers the model within a response."""
        return bool(self.tools.tool or self.reward.env)

    @property
    def dtype_name(self) -> str:
        return "float16" if self.model.fp16 else "bfloat16" if self.model.bf16 else "float32"

    @property
    def reference_is_the_base(self) -> bool:
        """Whether switching LoRA's adapter off gives the reference, which then needs no memory of its own."""
        model = self.model
        is_fixed_start = not (model.ref_pretrain or self.objective.ref_update_steps)
        return self.objective.has_reference and model.lora_rank > 0 and is_fixed_start

    @property
    def has_frozen_models(self) -> bool:
        """Whether a reference or a teacher has weights of its own."""
        return bool(self.objective.teacher) or (self.objective.has_reference and not self.reference_is_the_base)

    @property
    def base_can_leave(self) -> bool:
        """Whether the learner can do without the frozen weights under its adapters while responses are sampled."""
        is_whole = self.engine.zero_stage < 3
        return self.model.lora_rank > 0 and self.sampler.sampler == "vllm" and is_whole and not self.mode.eval_only

    @property
    def swaps_base(self) -> bool:
        """Whether those weights wait on the host while vLLM generates, so that the device holds them only once."""
        return self.base_can_leave and bool(self.engine.ref_offload)

    @property
    def evaluates(self) -> bool:
        if self.mode.eval_only:
            return True
        has_benchmarks = self.evaluation.eval_data is not None or self.data.val_size is not None
        return has_benchmarks and self.evaluation.eval_steps > 0 and not self.mode.dry_run

    def total_steps(self, prompts: int) -> int:
        in_epochs = self.pins.data_start + prompts * self.data.num_prompt_epoch // self.rollout.rollout_batch_size
        return min(in_epochs, self.optimiser.max_steps or in_epochs)


SECTIONS: dict[str, Any] = {entry.name: entry.type for entry in fields(Config) if entry.metadata}

FLAGS: dict[str, Flag] = {
    entry.name: Flag(entry.name, section.name, entry.type, entry.default, **{**section.metadata, **entry.metadata})
    for section in fields(Config)
    if section.metadata
    for entry in fields(SECTIONS[section.name])
}
