"""Hold the memory plan against the card before the first step, and shrink the packs if they do not fit."""

import logging
import math
from dataclasses import replace

import torch

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.memory.footprint import Footprint
from grpocli.config.memory.planner import plan_packs
from grpocli.config.memory.sizes import largest_pack, longest_sequence
from grpocli.errors import RunError
from grpocli.learner.learner import Learner

log = logging.getLogger(__name__)

_STEP_AFTER_FAILURE = 1.5  # running out of memory does not say by how much
_MOST_EXCESS = 1000


def confirm_plan(asked: Config, planned: Config, footprint: Footprint, learner: Learner, world: World) -> Config:
    """A collective, which changes no weight. `asked` is the config before it was planned."""
    first = planned
    try:
        learner.rehearse(2, 2)  # creates Adam's state, which every later pack must fit beside
        while (excess := max(world.gather(_excess(planned, footprint, learner)))) > 1:
            smaller, footprint = _smaller_plan(asked, planned, footprint, excess)
            if smaller == planned:
                break  # the margins are all that is left, and the last rehearsal shows whether they suffice
            planned = smaller
            learner.follow(
                planned.engine.max_tokens_per_device, planned.model.gradient_checkpointing, planned.recompute
            )
        learner.rehearse(largest_pack(planned), longest_sequence(planned))
    except torch.OutOfMemoryError as error:
        raise RunError(
            f"The GPU ran out of memory in a trial of training on {largest_pack(planned):,} tokens. Check that nothing"
            " else is using it. Then leave --max_tokens_per_device and --gradient_checkpointing unset, lower"
            " --generate_max_length or --prompt_max_length, or add --adam_offload or --lora_rank 32."
        ) from error
    if planned != first:
        layers = footprint.shape.layers
        log.info(
            "Training takes more memory on this card than on paper, so it was planned again: packs of up to"
            f" {planned.engine.max_tokens_per_device:,} tokens, with {footprint.learner(planned).recomputed_layers} of"
            f" {layers} layers recomputed."
        )
    return planned


def _excess(planned: Config, footprint: Footprint, learner: Learner) -> float:
    """How many times its estimate the largest pack takes, or 1 if it has room.

    Two small packs come first, so that one that is far too large is never tried.
    """
    pack, parts = largest_pack(planned), footprint.by_phase(planned)["train"]
    on_paper = footprint.learner(planned).pass_bytes(pack)
    room = max(on_paper, footprint.usable - sum(parts.values()) + parts["activations"]) + parts["gathered"]
    small = max(2, pack // 8)
    try:
        lower, higher = (_peak(learner, planned, tokens) for tokens in (small, 2 * small))
        needed = higher + (higher - lower) * (pack - 2 * small) / small
        if needed <= room:
            needed = _peak(learner, planned, pack)
    except torch.OutOfMemoryError:
        if planned.engine.zero_stage == 3:
            raise  # the other ranks may be waiting for this one's part of a weight
        return _STEP_AFTER_FAILURE
    return needed / on_paper if needed > room else 1.0


def _peak(learner: Learner, planned: Config, tokens: int) -> int:
    """Of a forward and a backward pass. The optimiser's step has a peak of its own, which says nothing of the pack."""
    before, peaks = torch.cuda.memory_allocated(), []
    torch.cuda.reset_peak_memory_stats()
    learner.rehearse_pass(tokens, longest_sequence(planned), lambda: peaks.append(torch.cuda.max_memory_allocated()))
    return max(peaks) - before


def _smaller_plan(asked: Config, planned: Config, footprint: Footprint, excess: float) -> tuple[Config, Footprint]:
    """Raises the estimate until the packs change, if they can. The sampler keeps its share."""
    unplanned = planned.with_values(
        max_tokens_per_device=asked.engine.max_tokens_per_device,
        gradient_checkpointing=asked.model.gradient_checkpointing,
    )
    factor = footprint.activation_factor * excess
    while True:
        # In tenths, so that a few bytes more or less do not change the plan of a run that resumes.
        footprint = replace(footprint, activation_factor=math.ceil(10 * factor) / 10)
        smaller = plan_packs(unplanned, footprint)
        if smaller != planned or factor > _MOST_EXCESS:
            return smaller, footprint
        factor *= _STEP_AFTER_FAILURE
