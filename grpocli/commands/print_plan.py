"""`--print_plan`: show what a run would do, with as much as is at hand of the GPUs, the model and the data."""

import logging

import psutil
import torch

from grpocli.cluster.devices import has_native_bf16
from grpocli.config.config import Config
from grpocli.config.hardware import settle
from grpocli.config.memory import GIB, Footprint, ModelShape
from grpocli.config.notes import notes
from grpocli.config.planner import plan_memory
from grpocli.errors import Unavailable, UserError
from grpocli.objective.plugins import enter_plugins
from grpocli.report.console import Console
from grpocli.report.memory_plan import choices_line, memory_lines, storage_lines, why_it_will_not_fit
from grpocli.report.plan import plan_lines
from grpocli.reward.scorer import reward_names
from grpocli.startup.grading_plan import grading_lines
from grpocli.startup.inputs import Inputs, load_inputs
from grpocli.startup.memory import shape_of
from grpocli.startup.models import find_models

log = logging.getLogger(__name__)

_ASSUMED_GPU_BYTES = 80 * GIB
_ASSUMED_GPUS = 8


def print_plan(config: Config) -> int:
    cluster = config.cluster
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    is_meant_for_gpus = (cluster.gpus or 1) > 1 or cluster.num_groups > 1 or "vllm_gpu_ratio" in config.given
    is_meant_for_gpus |= config.mode.gpu_memory is not None
    on_gpu = cluster.device == "cuda" or (cluster.device == "auto" and (visible > 0 or is_meant_for_gpus))
    local_ranks = cluster.gpus or ((visible or _ASSUMED_GPUS) if on_gpu else 1)
    ranks = local_ranks * cluster.num_groups
    if config.mode.strict and config.sampler.sampler == "vllm":
        settle(config.with_values(print_plan=False), "cuda" if on_gpu else "cpu", ranks)
    with Console(enabled=True) as console:
        capacity = psutil.virtual_memory().total / local_ranks
        if on_gpu and config.mode.gpu_memory:
            capacity = config.mode.gpu_memory * GIB
            config = config.with_values(sampler="vllm") if config.sampler.sampler == "auto" else config
        elif on_gpu and visible:
            capacity = torch.cuda.get_device_properties(0).total_memory
        elif on_gpu:
            log.info(f"No GPU is visible, so the plan assumes {local_ranks} of 80 GiB a node, with vLLM installed.")
            capacity = _ASSUMED_GPU_BYTES
            config = config.with_values(sampler="vllm") if config.sampler.sampler == "auto" else config
        native_bf16 = has_native_bf16("cuda" if on_gpu and visible else "cpu")
        config = settle(config, "cuda" if on_gpu else "cpu", ranks, native_bf16=native_bf16)
        enter_plugins(config.objective, reward_names(config.reward))
        config, shape, inputs = _what_is_at_hand(config)
        prompts = len(inputs.problems) if inputs and inputs.problems else None
        for note in notes(config):
            log.info(note)
        guess = [] if shape else [("Model size", "guessed from its name, or else taken to be 1.5B")]
        shape = shape or ModelShape.guessed_from(config.model.pretrain) or ModelShape.guessed_from("1.5B")
        assert shape is not None
        footprint = Footprint(shape, ranks, capacity, _teacher_parameters(config))
        planned = plan_memory(config, footprint)
        rows = [*plan_lines(planned, ranks, prompts), *grading_lines(planned, inputs), *guess]
        rows += [choices_line(planned, footprint), *memory_lines(planned, footprint)]
        if not config.mode.eval_only:
            rows += storage_lines(
                planned, footprint, config.total_steps(prompts) if prompts else config.optimiser.max_steps
            )
        problem = why_it_will_not_fit(config, planned, footprint)
        console.table([*rows, ("Will not fit", problem)] if problem else rows)
    return UserError.exit_status if problem and config.mode.strict else 0


def _what_is_at_hand(config: Config) -> tuple[Config, ModelShape | None, Inputs | None]:
    """The flags as an adapter completes them, the model's shape, and the data."""
    shape, trusted = None, config.model.trust_remote_code
    try:
        if not config.model.pretrain:
            raise Unavailable("No --pretrain is given.")
        config = find_models(config)
        shape = shape_of("pretrain", config.model.pretrain, trusted)
        if not (config.data.prompt_data or config.mode.eval_only):
            return config, shape, None
        inputs = load_inputs(config, grader_workers=1)
    except Unavailable as problem:
        if config.mode.strict:
            raise
        log.warning(f"The plan is partial, and a real run would stop here: {problem}")
        return config, shape, None
    inputs.close()
    return inputs.config, shape, inputs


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
