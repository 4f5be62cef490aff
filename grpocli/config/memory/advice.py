"""Find the mildest change of flags after which a run fits its devices, or has a useful cache."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from grpocli.config.config import Config
from grpocli.config.memory.footprint import Footprint, uses_vllm_on_gpu
from grpocli.config.memory.planner import PLANNED, plan_memory, shortfalls

_GPUS_ON_A_NODE = 8
_MOST_NODES = 16
_LORA_RANK = 32
_FEW_SEQUENCES = 8  # with fewer, a GPU spends most of each decoding step reading the weights
_SHORTEST_ADVISED = 1024  # tokens in a response


def flags_that_would_fit(config: Config, footprint: Footprint) -> dict[str, Any] | None:
    """For an unplanned `config`. Every change on the same devices is tried before any that needs more of them."""
    return _mildest(config, footprint, lambda planned, larger: True)


def has_a_small_cache(planned: Config, footprint: Footprint) -> bool:
    """Whether the cache holds only a few sequences of full length, and not all that are in flight."""
    few = min(_FEW_SEQUENCES, footprint.responses_per_replica(planned))
    return uses_vllm_on_gpu(planned) and footprint.vllm(planned).sequences_cached < few


def flags_for_a_larger_cache(config: Config, footprint: Footprint) -> dict[str, Any] | None:
    return _mildest(config, footprint, lambda planned, larger: not has_a_small_cache(planned, larger))


def _mildest(
    config: Config, footprint: Footprint, is_enough: Callable[[Config, Footprint], bool]
) -> dict[str, Any] | None:
    before = config.with_values(gpus=footprint.local_ranks, num_groups=footprint.nodes).values()
    unset = {name: value for name, value in PLANNED.items() if before[name] != value}
    for gpus, nodes in _devices(config, footprint):
        for changes in _changes(config, footprint, gpus):
            changes |= {"gpus": gpus, "num_groups": nodes}
            changed = config.with_values(**unset | changes)
            larger = replace(
                footprint, ranks=gpus * nodes, nodes=nodes, context=_context_after(config, changed, footprint)
            )
            planned = plan_memory(changed, larger)
            if not shortfalls(planned, larger) and is_enough(planned, larger):
                after = planned.values() | changes
                if "generate_max_length" in changes and "eval_generate_max_length" not in config.given:
                    changes.pop("eval_generate_max_length", None)  # it follows by itself
                return {name: after[name] for name in (*unset, *changes) if after[name] != before[name]}
    return None


def _devices(config: Config, footprint: Footprint) -> Iterator[tuple[int, int]]:
    """GPUs on a node, and nodes: those that the run has, then a fuller node, then more nodes."""
    gpus, nodes = footprint.local_ranks, footprint.nodes
    yield gpus, nodes
    while config.cluster.device == "cuda" and nodes < _MOST_NODES:
        if 2 * gpus <= _GPUS_ON_A_NODE:
            gpus *= 2
        else:
            nodes *= 2
        yield gpus, nodes


def _changes(config: Config, footprint: Footprint, gpus: int) -> Iterator[dict[str, Any]]:
    """Those that leave the experiment as it is come first, then LoRA, then shorter responses."""
    stage, given_split = config.engine.zero_stage, config.sampler.num_gpus_per_actor
    trains = not config.mode.eval_only
    may_shard = trains and config.cluster.device == "cuda" and gpus * footprint.nodes > 1
    splits = [given_split, *(each for each in (2, 4, 8) if each > given_split and gpus % each == 0)]
    for lengths, lora_rank, split, zero_stage in product(
        _shorter_lengths(config),
        dict.fromkeys((config.model.lora_rank, config.model.lora_rank or _LORA_RANK * trains)),
        filter(footprint.shape.splits_over, splits) if uses_vllm_on_gpu(config) else (given_split,),
        dict.fromkeys((stage, max(stage, 2), 3)) if may_shard else (stage,),
    ):
        yield {"zero_stage": zero_stage, "num_gpus_per_actor": split, "lora_rank": lora_rank, **lengths}


def _shorter_lengths(config: Config) -> list[dict[str, int]]:
    """None first, then evaluation's where it exceeds training's, then both halved twice."""
    training, evaluation = config.rollout.generate_max_length, config.evaluation.eval_generate_max_length or 0
    longest = evaluation if config.mode.eval_only else max(training, evaluation)
    found: list[dict[str, int]] = [{}]
    limit = longest // 2
    while limit >= max(_SHORTEST_ADVISED, (longest if config.mode.eval_only else training) // 4):
        shorter = {"generate_max_length": limit} if limit < training and not config.mode.eval_only else {}
        found.append(shorter | ({"eval_generate_max_length": limit} if limit < evaluation else {}))
        limit //= 2
    return found


def _context_after(config: Config, changed: Config, footprint: Footprint) -> int:
    """The data's own bound holds only for the lengths that it was found with."""
    return footprint.context if (changed.rollout, changed.evaluation) == (config.rollout, config.evaluation) else 0
