"""`--print_plan`: show what a run would do, with as much as is at hand of the GPUs, the model and the data."""

import logging
import math
from dataclasses import dataclass

import psutil
import torch

from grpocli.cluster.devices import has_native_bf16
from grpocli.cluster.host_memory import granted_memory
from grpocli.config.config import Config
from grpocli.config.hardware import settle
from grpocli.config.memory.footprint import Footprint
from grpocli.config.memory.planner import plan_memory
from grpocli.config.memory.sizes import GIB, ModelShape
from grpocli.config.notes import notes
from grpocli.errors import Unavailable, UserError
from grpocli.objective.plugins import enter_plugins
from grpocli.report.console import Console
from grpocli.report.memory_plan import choices_line, disk_line, memory_lines, why_it_will_be_slow, why_it_will_not_fit
from grpocli.report.plan import plan_lines
from grpocli.reward.rewards import reward_names
from grpocli.startup.data import room_for_prompts
from grpocli.startup.grading_plan import grading_lines
from grpocli.startup.inputs import Inputs, load_inputs
from grpocli.startup.memory import shape_of
from grpocli.startup.models import check_models, find_models

log = logging.getLogger(__name__)

_ASSUMED_GIB = 80
_ASSUMED_GPUS = 8


@dataclass(frozen=True)
class _Machine:
    """The devices that a plan is made for, which on a login node are not the ones at hand."""

    device: str
    local_ranks: int
    capacity: float
    is_assumed: bool = False


def print_plan(config: Config) -> int:
    with Console(enabled=True) as console:
        machine = _machine(config)
        ranks = machine.local_ranks * config.cluster.num_groups
        config = _settled(config, machine, ranks)
        enter_plugins(config.objective, reward_names(config.reward))
        config, shape, inputs = _what_is_at_hand(config)
        prompts = len(inputs.problems) if inputs and inputs.problems else None
        for note in notes(config):
            log.info(note)
        guess = [] if shape else [("Model size", "guessed from its name, or else taken to be 1.5B")]
        shape = shape or ModelShape.guessed_from(config.model.pretrain) or ModelShape.guessed_from("1.5B")
        assert shape is not None
        knows_the_host = machine.device == "cuda" and not machine.is_assumed
        footprint = Footprint(
            shape,
            ranks,
            machine.capacity,
            teacher_parameters=_teacher_parameters(config),
            context=inputs.context if inputs else 0,
            host_capacity=granted_memory() / machine.local_ranks if knows_the_host else math.inf,
            nodes=config.cluster.num_groups,
            pictures=inputs.picture_sizes if inputs else None,
        )
        planned = plan_memory(config, footprint)
        rows = [*plan_lines(planned, ranks, prompts), *grading_lines(planned, inputs), *guess]
        rows += [choices_line(planned, footprint), *memory_lines(planned, footprint)]
        if not config.mode.eval_only:
            steps = config.total_steps(prompts) if prompts else config.optimiser.max_steps
            rows.append(disk_line(planned, footprint, steps))
        if problem := why_it_will_not_fit(config, planned, footprint):
            rows.append(("Will not fit", problem))
        elif slowness := why_it_will_be_slow(config, planned, footprint):
            rows.append(("Will be slow", slowness))
        console.table(rows)
    return UserError.exit_status if problem and config.mode.strict else 0


def _machine(config: Config) -> _Machine:
    cluster, gib = config.cluster, config.mode.gpu_memory
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    is_meant_for_gpus = gib or (cluster.gpus or 1) > 1 or cluster.num_groups > 1 or "vllm_gpu_ratio" in config.given
    if cluster.device == "cpu" or (cluster.device == "auto" and not (visible or is_meant_for_gpus)):
        return _Machine("cpu", cluster.gpus or 1, psutil.virtual_memory().total / (cluster.gpus or 1))
    gpus = cluster.gpus or visible or _ASSUMED_GPUS
    if visible and not gib:
        return _Machine("cuda", gpus, torch.cuda.get_device_properties(0).total_memory)
    gib = gib or _ASSUMED_GIB
    log.info(f"The plan assumes vLLM, and {gpus} × {gib:g} GiB of GPU a node. --gpus and --gpu_memory change that.")
    return _Machine("cuda", gpus, gib * GIB, is_assumed=True)


def _settled(config: Config, machine: _Machine, ranks: int) -> Config:
    if config.mode.strict and config.sampler.sampler == "vllm":
        settle(config.with_values(print_plan=False), machine.device, ranks)  # which refuses if vLLM is missing
    if machine.is_assumed and config.sampler.sampler == "auto":
        config = config.with_values(sampler="vllm")
    return settle(config, machine.device, ranks, native_bf16=machine.is_assumed or has_native_bf16(machine.device))


def _what_is_at_hand(config: Config) -> tuple[Config, ModelShape | None, Inputs | None]:
    """The flags as an adapter completes them, the model's shape, and the data."""
    shape, trusted = None, config.model.trust_remote_code
    try:
        if not config.model.pretrain:
            raise Unavailable("No --pretrain is given.")
        config = find_models(config)
        shape = shape_of("pretrain", config.model.pretrain, trusted)
        if not (config.data.prompt_data or config.mode.eval_only):
            _check_without_data(config)
            return config, shape, None
        inputs = load_inputs(config, grader_workers=1)
    except Unavailable as problem:
        if config.mode.strict:
            raise
        log.warning(f"The plan is partial, and a real run would stop here: {problem}")
        return config, shape, None
    inputs.close()
    return inputs.config, shape, inputs


def _check_without_data(config: Config) -> None:
    """Refuses what a run would refuse whatever its data."""
    _, context = check_models(config)
    room_for_prompts(context, config.rollout.generate_max_length, "generate_max_length")
    room_for_prompts(context, config.evaluation.eval_generate_max_length or 0, "eval_generate_max_length")


def _teacher_parameters(config: Config) -> float:
    name, trusted = config.objective.teacher, config.model.trust_remote_code
    if name is None:
        return 0
    try:
        return shape_of("teacher", name, trusted).parameters
    except Unavailable:
        guess = ModelShape.guessed_from(name)
        log.info("The teacher is not at hand, so its size is " + ("guessed from its name." if guess else "left out."))
        return guess.parameters if guess else 0
