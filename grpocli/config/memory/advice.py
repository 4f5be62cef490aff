"""Find the mildest change of flags after which a run fits its devices, or has a useful cache."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from grpocli.config.config import Config
from grpocli.config.memory.footprint import Footprint, uses_vllm_on_gpu
from grpocli.config.memory.planner import PLANNED, plan_memory, shortfalls

_GPUS_ON_A_NODE = 8
_MOST_NODES = 16
_LORA_RANK = 32
_FEW_SEQUENCES = 8  # with fewer, a GPU spends most of each decoding step reading the weights
_SHORTEST_ADVISED = 1024  # tokens in a response


class Advice(NamedTuple):
    """Flags to change, and the run that they give."""

    flags: dict[str, Any]
    planned: Config
    footprint: Footprint


def how_to_fit(config: Config, footprint: Footprint) -> Advice | None:
    """For an unplanned `config`. Every change on the same devices is tried before any that needs more of them."""
    return _mildest(config, footprint, lambda planned, larger: True)


def has_a_small_cache(planned: Config, footprint: Footprint) -> bool:
    """Whether the cache holds only a few sequences of full length, and not all that are in flight."""
    few = min(_FEW_SEQUENCES, footprint.responses_per_replica(planned))
    return uses_vllm_on_gpu(planned) and footprint.vllm(planned).sequences_cached < few


def how_to_cache_more(config: Config, footprint: Footprint) -> Advice | None:
    return _mildest(config, footprint, lambda planned, larger: not has_a_small_cache(planned, larger))


def _mildest(config: Config, footprint: Footprint, is_enough: Callable[[Config, Footprint], bool]) -> Advice | None:
    """Changes that leave the experiment as it is come first, then LoRA, then shorter responses."""

    def first_to_work(changes: Iterable[dict[str, Any]]) -> Advice | None:
        tried = (_after(config, footprint, each) for each in changes)
        works = (each for each in tried if not shortfalls(each.planned, each.footprint))
        return next((each for each in works if is_enough(each.planned, each.footprint)), None)

    lengths = _shorter_lengths(config)
    for gpus, nodes in _devices(config, footprint):
        layouts = [each | {"gpus": gpus, "num_groups": nodes} for each in _layouts(config, footprint, gpus, nodes)]
        if first_to_work(each | lengths[-1] for each in layouts):  # or else no longer length will
            return first_to_work(layout | length for length, layout in product(lengths, layouts))
    return None


def _after(config: Config, footprint: Footprint, changes: dict[str, Any]) -> Advice:
    """The run with these changes, and with every memory flag left to the planner."""
    before = config.with_values(gpus=footprint.local_ranks, num_groups=footprint.nodes).values()
    unset = {name: value for name, value in PLANNED.items() if before[name] != value}
    changed, nodes = config.with_values(**unset | changes), changes["num_groups"]
    context = _context_after(config, changed, footprint)
    larger = replace(footprint, ranks=changes["gpus"] * nodes, nodes=nodes, context=context)
    planned = plan_memory(changed, larger)
    after = planned.values() | changes
    flags = {name: after[name] for name in (*unset, *changes) if after[name] != before[name]}
    if "generate_max_length" in flags and "eval_generate_max_length" not in config.given:
        flags.pop("eval_generate_max_length", None)  # it follows by itself
    return Advice(flags, planned, larger)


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


def _layouts(config: Config, footprint: Footprint, gpus: int, nodes: int) -> Iterator[dict[str, Any]]:
    stage, given_split = config.engine.zero_stage, config.sampler.num_gpus_per_actor
    trains = not config.mode.eval_only
    may_shard = trains and config.cluster.device == "cuda" and gpus * nodes > 1
    splits = [given_split, *(each for each in (2, 4, 8) if each > given_split and gpus % each == 0)]
    for lora_rank, split, zero_stage in product(
        dict.fromkeys((config.model.lora_rank, config.model.lora_rank or _LORA_RANK * trains)),
        filter(footprint.shape.splits_over, splits) if uses_vllm_on_gpu(config) else (given_split,),
        dict.fromkeys((stage, max(stage, 2), 3)) if may_shard else (stage,),
    ):
        yield {"zero_stage": zero_stage, "num_gpus_per_actor": split, "lora_rank": lora_rank}


def _shorter_lengths(config: Config) -> list[dict[str, int]]:
    """From the present limits to the shortest. For each of training's, evaluation's is halved down to it."""
    evaluation = config.evaluation.eval_generate_max_length or 0
    if config.mode.eval_only:
        return [{"eval_generate_max_length": each} for each in _cuts(evaluation)] if evaluation else [{}]
    found = []
    for training in _cuts(config.rollout.generate_max_length):
        limit = evaluation if "eval_generate_max_length" in config.given else 0
        while limit > training:
            found.append({"generate_max_length": training, "eval_generate_max_length": limit})
            limit //= 2
        shortest = {"eval_generate_max_length": min(training, evaluation)} if evaluation else {}
        found.append({"generate_max_length": training} | shortest)
    return found


def _cuts(length: int) -> list[int]:
    shorter = (length * eighths // 8 for eighths in (7, 6, 4, 2))
    return [length, *(each for each in shorter if each >= _SHORTEST_ADVISED)]


def _context_after(config: Config, changed: Config, footprint: Footprint) -> int:
    """The data's own bound holds only for the lengths that it was found with."""
    return footprint.context if (changed.rollout, changed.evaluation) == (config.rollout, config.evaluation) else 0
