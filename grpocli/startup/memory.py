"""Measure what the memory planner needs to know, and make the run's plan."""

import logging
import math
from dataclasses import asdict, replace
from typing import Any

import psutil
import torch

from grpocli.cluster.host_memory import granted_memory
from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.memory.footprint import Footprint
from grpocli.config.memory.planner import PLANNED, plan_memory
from grpocli.config.memory.sizes import ModelShape, PictureSizes
from grpocli.model import metadata
from grpocli.model.shape import measure_shape
from grpocli.report.memory_plan import why_it_will_be_slow, why_it_will_not_fit

log = logging.getLogger(__name__)


def shape_of(flag: str, name: str, trusted: bool) -> ModelShape:
    return measure_shape(metadata.skeleton(flag, metadata.load_config(flag, name, trusted), trusted))


def plan_run(config: Config, context: int, pictures: PictureSizes | None, world: World) -> tuple[Config, Footprint]:
    """A collective. `context` is the longest sequence that the run can meet."""
    footprint = replace(measure_footprint(config, context, world), pictures=pictures)
    planned = plan_memory(config, footprint)
    if problem := why_it_will_not_fit(config, planned, footprint):
        log.warning(f"On paper this run will not fit: {problem}")
    elif problem := why_it_will_be_slow(config, planned, footprint):
        log.warning(f"On paper this run will be slow: {problem}")
    return planned, footprint


def recorded_plan(planned: Config) -> dict[str, Any]:
    """The planner's choices, as a run folder keeps them."""
    return {name: planned.values()[name] for name in (*PLANNED, "zero_stage")} | asdict(planned.recompute)


def measure_footprint(config: Config, context: int, world: World) -> Footprint:
    """A collective. Every rank plans for the smallest device and host, so that all make the same choices."""
    local_ranks = world.ranks_on_this_node()
    if world.device.type == "cuda":
        capacity = torch.cuda.get_device_properties(world.device).total_memory
        host = granted_memory() / local_ranks
    else:
        capacity, host = psutil.virtual_memory().total / local_ranks, math.inf
    trusted, teacher = config.model.trust_remote_code, not config.mode.eval_only and config.objective.teacher
    return Footprint(
        shape_of("pretrain", config.model.pretrain, trusted),
        world.size,
        min(world.gather(capacity)),
        teacher_parameters=shape_of("teacher", teacher, trusted).parameters if teacher else 0,
        context=context,
        host_capacity=min(world.gather(host)),
        nodes=max(1, world.size // max(world.gather(local_ranks))),
    )
