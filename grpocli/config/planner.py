"""Choose the memory flags that the user left unset, so that the run is as fast as the device allows.

The choices follow from the model, the lengths and the device's size, and never from a timing or from what happens to be
free. So a resumed run makes the same ones. None of them changes the gradient.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

from grpocli.config.config import Config, Recompute
from grpocli.config.memory import GIB, Footprint, largest_pack, longest_sequence, uses_vllm_on_gpu
from grpocli.errors import UserError

# The flags that are chosen here, each with its value when unset.
PLANNED: dict[str, Any] = {
    "max_tokens_per_device": 0,
    **dict.fromkeys(("vllm_gpu_ratio", "vllm_sleep", "sampler_cache_gib", "gradient_checkpointing")),
    **dict.fromkeys(("swap_optimizer", "adam_offload", "ref_offload")),
}
_USABLE_SHARE = 0.93  # the rest is lost between the allocator's blocks
_SHARE_FOR_SMALL_GAINS = 0.85  # of that; a few percent of speed are not worth a narrow margin
_OUTSIDE_TORCH = 2 * GIB  # the CUDA context, NCCL's buffers and compiled kernels; on a CPU, the libraries
# Smaller packs leave a GPU waiting for its kernels' launches, and larger ones gain nothing more.
_GPU_PACK = range(8192, 32_768 + 1, 1024)
_CPU_PACK = range(1024, 8192 + 1, 256)
_CPU_ACTIVATIONS = 2 * GIB  # a CPU gains little from more, and its memory is shared with other programs
_TORCH_SAMPLER_WORKSPACE = 4 * GIB  # its logits and its prefills
_GAIN_WORTH_SWAPPING = 1.2  # in the size of a cache that is too small
_PACKS_WORTH_SUMMING = 3
_ROWS_TO_FILL_A_GPU = 256  # up to here, a decoding step takes hardly longer with more


def plan_memory(config: Config, footprint: Footprint) -> Config:
    """`config` with every memory flag set. Where nothing fits, the choices are those that need the least."""
    if (split := config.sampler.num_gpus_per_actor) not in (splits := _possible_splits(footprint)):
        raise UserError(
            f"--num_gpus_per_actor {split} cannot share out the model's {footprint.shape.heads} attention heads and"
            f" {footprint.shape.kv_heads} key heads evenly. Choose one of: {', '.join(map(str, splits))}."
        )
    wanted = _with_batches_in_flight(config, footprint)
    fitting = (each for each in _candidates(wanted, footprint) if not shortfalls(each, footprint))
    return next(fitting, None) or [*_candidates(wanted, footprint)][-1]


def shortfalls(config: Config, footprint: Footprint) -> list[str]:
    """Each way in which a planned run exceeds the device, in words."""
    found = [
        f"to {phase} it needs {total / GIB:.0f} GiB of the {usable_bytes(footprint) / GIB:.0f} that can be used"
        for phase, parts in footprint.by_phase(config).items()
        if (total := sum(parts.values())) > usable_bytes(footprint)
    ]
    if uses_vllm_on_gpu(config) and footprint.cached_tokens(config) < longest_sequence(config):
        found.append("vLLM's share cannot hold its weights and one sequence of full length")
    return found


def flags_that_would_fit(config: Config, footprint: Footprint) -> dict[str, Any] | None:
    """The mildest change to an unplanned `config` after which it fits, or None if there is none."""
    values, gpus = config.values(), footprint.ranks // config.cluster.num_groups
    unset = {name: value for name, value in PLANNED.items() if values[name] != value}
    on_gpu, stage = config.cluster.device == "cuda", config.engine.zero_stage
    given = config.sampler.num_gpus_per_actor
    splits = [given, *(each for each in (2, 4, 8) if each > given and gpus % each == 0)]
    ways = product(
        (1, 2, 4, 8, 16) if on_gpu else (1,),
        dict.fromkeys((config.model.lora_rank, config.model.lora_rank or 32)),
        filter(footprint.shape.splits_over, splits) if uses_vllm_on_gpu(config) else (1,),
        dict.fromkeys((stage, max(stage, 2), 3)) if on_gpu else (stage,),
    )
    for nodes, lora_rank, split, zero_stage in ways:
        changes = {"zero_stage": zero_stage, "num_gpus_per_actor": split, "lora_rank": lora_rank}
        changes["num_groups"] = nodes * config.cluster.num_groups
        larger = replace(footprint, ranks=nodes * footprint.ranks)
        planned = plan_memory(config.with_values(**unset, **changes), larger)
        if not shortfalls(planned, larger):
            chosen = planned.values()
            return {name: chosen[name] for name in (*unset, *changes) if chosen[name] != values[name]}
    return None


def usable_bytes(footprint: Footprint) -> float:
    return _USABLE_SHARE * footprint.capacity - _OUTSIDE_TORCH


def responses_per_replica(config: Config, footprint: Footprint) -> int:
    replicas = footprint.ranks // config.sampler.num_gpus_per_actor
    return math.ceil(config.responses_in_flight(replicas) / replicas)


def _possible_splits(footprint: Footprint) -> list[int]:
    """The values of --num_gpus_per_actor that both the ranks and the model allow."""
    ranks = footprint.ranks
    return [each for each in range(1, ranks + 1) if ranks % each == 0 and footprint.shape.splits_over(each)]


def _with_batches_in_flight(config: Config, footprint: Footprint) -> Config:
    """This one choice does shape the run, so it is pinned. It leaves room for responses of half the full length."""
    if not config.rollout.staleness_limit or config.rollout.rollouts_in_flight or config.pins.batches_in_flight:
        return config
    single, double = (config.with_pins(batches_in_flight=each) for each in (1, 2))
    rows = responses_per_replica(double, footprint)
    may_double = config.rollout.fast and config.cluster.device == "cuda" and config.rollout.staleness_limit >= 4
    if not may_double or rows > _ROWS_TO_FILL_A_GPU:
        return single
    cached = footprint.cached_tokens(plan_memory(double, footprint))
    return double if cached >= rows * config.rollout.generate_max_length / 2 else single


def _candidates(config: Config, footprint: Footprint) -> Iterator[Config]:
    """Plans in the order of their speed."""
    engine, on_gpu = config.engine, config.cluster.device == "cuda"
    trains = not config.mode.eval_only
    may_offload = on_gpu and trains and engine.zero_stage > 0 and not engine.swap_optimizer
    may_sleep = uses_vllm_on_gpu(config) and trains
    for offloads in _choices(engine.adam_offload, may_offload):
        base = config.with_values(adam_offload=offloads)
        plans = [
            _with_packs(_with_sampler(base.with_values(vllm_sleep=sleeps), footprint), footprint)
            for sleeps in _choices(config.sampler.vllm_sleep, may_sleep)
        ]
        # Sleeping costs about a second a step, so it is spared only where neither side misses the memory.
        if len(plans) == 2 and _speed(plans[0], footprint) != _speed(plans[1], footprint):
            del plans[0]
        if _could_sum_locally(plans[-1], footprint):
            local = _with_sampler(base.with_values(zero_stage=1, vllm_sleep=plans[-1].sampler.vllm_sleep), footprint)
            local = _with_packs(local, footprint)
            if _speed(local, footprint) == _speed(plans[-1], footprint):
                yield local
        yield from plans


def _choices(given: bool | None, is_possible: bool) -> tuple[bool, ...]:
    return (given,) if given is not None else (False, True) if is_possible else (False,)


def _speed(config: Config, footprint: Footprint) -> tuple[Any, ...]:
    """The choices that decide it, apart from sleeping and the ZeRO stage."""
    has_full_packs = config.engine.max_tokens_per_device >= _GPU_PACK.start
    return config.recompute, has_full_packs, footprint.cached_tokens(config), config.engine.swap_optimizer


def _could_sum_locally(config: Config, footprint: Footprint) -> bool:
    """ZeRO-2 reduces the whole gradient after every pack. Stage 1 sums them on each rank, and reduces once."""
    engine = config.engine
    tokens = config.optimiser.train_batch_size * config.rollout.generate_max_length / footprint.ranks
    is_open = "zero_stage" not in config.given and engine.zero_stage == 2 and not engine.swap_optimizer
    has_many_packs = tokens >= _PACKS_WORTH_SUMMING * engine.max_tokens_per_device
    return is_open and has_many_packs and footprint.ranks > 1 and config.cluster.device == "cuda"


def _with_sampler(config: Config, footprint: Footprint) -> Config:
    """The optimiser and the reference leave the device while it generates only where the cache needs their room."""
    engine, on_gpu = config.engine, config.cluster.device == "cuda"
    may_swap = on_gpu and engine.zero_stage == 2 and not (engine.adam_offload or config.mode.eval_only)
    best = None
    for swaps, offloads in product(_choices(engine.swap_optimizer, may_swap), _choices(engine.ref_offload, on_gpu)):
        plan = _with_cache(config.with_values(swap_optimizer=swaps, ref_offload=offloads), footprint)
        if best is None or _is_worth_moving_more(best, plan, footprint):
            best = plan
    assert best is not None
    return best


def _is_worth_moving_more(plan: Config, with_more: Config, footprint: Footprint) -> bool:
    before, after = (sum(footprint.by_phase(each)["generate"].values()) for each in (plan, with_more))
    cached, more_cached = map(footprint.cached_tokens, (plan, with_more))
    if before > usable_bytes(footprint) or cached < longest_sequence(plan):
        return after < before or more_cached > cached
    return more_cached >= _GAIN_WORTH_SWAPPING * cached


def _with_cache(config: Config, footprint: Footprint) -> Config:
    """It gets all that the learner leaves, up to what the responses in flight can fill."""
    sampler, is_vllm = config.sampler, uses_vllm_on_gpu(config)
    if sampler.vllm_gpu_ratio if is_vllm else sampler.sampler_cache_gib or sampler.sampler == "vllm":
        return config
    rows = max(responses_per_replica(config, footprint), _ROWS_TO_FILL_A_GPU * config.mode.eval_only)
    copies = 2 if config.has_turns and not is_vllm else 1  # the torch sampler keeps waiting responses apart
    wanted = max(GIB, copies * rows * longest_sequence(config) * footprint.cache_bytes_per_token(config))
    room = usable_bytes(footprint) - sum(footprint.by_phase(config)["generate"].values())
    if is_vllm and not (sampler.vllm_sleep or config.mode.eval_only):  # it must then fit beside training too
        recomputes = config.model.gradient_checkpointing is not False
        budget = config.engine.max_tokens_per_device or _GPU_PACK.start
        lean = replace(config, recompute=Recompute())
        lean = lean.with_values(gradient_checkpointing=recomputes, max_tokens_per_device=budget)
        room = usable_bytes(footprint) - sum(footprint.by_phase(lean)["train"].values())
    if is_vllm:
        share = min(room, footprint.vllm_without_cache(config) + wanted) / footprint.capacity
        return config.with_values(vllm_gpu_ratio=max(0.01, math.floor(100 * share) / 100))
    room = min(room, footprint.capacity / 4) if config.cluster.device == "cpu" else room - _TORCH_SAMPLER_WORKSPACE
    return config.with_values(sampler_cache_gib=max(0.1, math.floor(10 * min(room, wanted) / GIB) / 10))


def _with_packs(config: Config, footprint: Footprint) -> Config:
    """Recompute the fewest layers that leave room for a useful pack, then make packs as large as fit."""
    if config.mode.eval_only:
        return config
    layers, given = footprint.shape.layers, config.model.gradient_checkpointing
    counts = [layers * given] if given is not None else range(1 + layers * footprint.shape.can_recompute)
    sizes = _GPU_PACK if config.cluster.device == "cuda" else _CPU_PACK
    budgets = [config.engine.max_tokens_per_device] if config.engine.max_tokens_per_device else sizes

    def plan(count: int, budget: int, keeps_logits: bool = False) -> Config:
        chosen = config.with_values(gradient_checkpointing=count > 0, max_tokens_per_device=budget)
        return replace(chosen, recompute=Recompute(count / layers, keeps_logits))

    def fits(candidate: Config, share: float = 1.0) -> bool:
        return sum(footprint.by_phase(candidate)["train"].values()) <= share * usable_bytes(footprint)

    count = next((each for each in counts if fits(plan(each, budgets[0]))), None)
    if count is None:
        return plan(counts[-1], config.engine.max_tokens_per_device or min(sizes.start, longest_sequence(config)))
    keeps_logits = count == 0 and fits(plan(0, budgets[0], keeps_logits=True), _SHARE_FOR_SMALL_GAINS)
    best = plan(count, budgets[0], keeps_logits)
    for budget in budgets[1:]:
        larger = plan(count, budget, keeps_logits)
        is_excess = config.cluster.device == "cpu" and budget * footprint.activation_bytes(larger) > _CPU_ACTIVATIONS
        is_free = largest_pack(larger) == largest_pack(best)  # the longest sequence needs as much anyway
        if is_excess or not (is_free or fits(larger, _SHARE_FOR_SMALL_GAINS)):
            break
        best = larger
    return best
