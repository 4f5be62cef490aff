"""Measure what the memory planner needs to know, and hold its plan against the card."""

import logging
import math
from dataclasses import asdict, replace
from typing import Any

import psutil
import torch

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.memory import Footprint, ModelShape, largest_pack, longest_sequence
from grpocli.config.planner import PLANNED, plan_memory, usable_bytes
from grpocli.learner.learner import Learner
from grpocli.model import metadata
from grpocli.report.memory_plan import why_it_will_not_fit

log = logging.getLogger(__name__)

_TOLERATED = 1.05  # the planner's margin covers this much


def shape_of(flag: str, name: str, trusted: bool) -> ModelShape:
    return ModelShape.of(metadata.skeleton(flag, metadata.load_config(flag, name, trusted), trusted))


def plan_run(config: Config, context: int, world: World) -> tuple[Config, Footprint]:
    """A collective. `context` is the longest sequence that the run can meet."""
    footprint = measure_footprint(config, context, world)
    planned = plan_memory(config, footprint)
    if problem := why_it_will_not_fit(config, planned, footprint):
        log.warning(f"On paper this run will not fit: {problem}")
    return planned, footprint


def recorded_plan(planned: Config) -> dict[str, Any]:
    """The planner's choices, as a run folder keeps them."""
    return {name: planned.values()[name] for name in (*PLANNED, "zero_stage")} | asdict(planned.recompute)


def measure_footprint(config: Config, context: int, world: World) -> Footprint:
    """A collective. Every rank plans for the smallest device, so that all make the same choices."""
    if world.device.type == "cuda":
        capacity = torch.cuda.get_device_properties(world.device).total_memory
    else:
        capacity = psutil.virtual_memory().total / world.ranks_on_this_node()
    trusted, teacher = config.model.trust_remote_code, not config.mode.eval_only and config.objective.teacher
    parameters = shape_of("teacher", teacher, trusted).parameters if teacher else 0
    shape = shape_of("pretrain", config.model.pretrain, trusted)
    return Footprint(shape, world.size, min(world.gather(capacity)), parameters, context=context)


def confirm_plan(asked: Config, planned: Config, footprint: Footprint, learner: Learner, world: World) -> Config:
    """Collective: trains on the largest pack to no effect, so that a plan that cannot fit fails before the first step.

    Two smaller packs come first. If their peaks point past the plan's, the packs are planned again.
    """

    def peak(tokens: int) -> int:
        torch.cuda.reset_peak_memory_stats()
        learner.rehearse(tokens, longest_sequence(planned))
        return torch.cuda.max_memory_allocated()

    small = max(2, largest_pack(planned) // 8)
    _, lower, higher = peak(small), peak(small), peak(2 * small)  # the first creates Adam's state
    rest, per_token = largest_pack(planned) - 2 * small, (higher - lower) / small
    expected = higher + rest * per_token + footprint.by_phase(planned)["train"]["sampler"]
    overshoot = (expected - usable_bytes(footprint)) / largest_pack(planned)  # for each token
    on_paper = footprint.activation_bytes(planned)
    excess = max(world.gather(max(per_token, on_paper + overshoot) / on_paper))
    if excess > _TOLERATED:
        packs = {name: asked.values()[name] for name in ("max_tokens_per_device", "gradient_checkpointing")}
        fixed = replace(planned.with_values(**packs), given=planned.given | {"zero_stage"})
        planned = plan_memory(fixed, replace(footprint, activation_factor=math.ceil(4 * excess) / 4))
        learner.follow(planned.engine.max_tokens_per_device, planned.model.gradient_checkpointing, planned.recompute)
        log.info(
            "Training takes more memory on this card than on paper, so its packs were planned again, for up to"
            f" {planned.engine.max_tokens_per_device:,} tokens."
        )
    peak(largest_pack(planned))
    return planned
