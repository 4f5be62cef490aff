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
from grpocli.config.memory.footprint import ROWS_TO_FILL_A_GPU, Footprint, uses_vllm_on_gpu
from grpocli.config.memory.sizes import GIB, largest_pack, longest_sequence
from grpocli.errors import UserError

# The flags that are chosen here, each with its value when unset.
PLANNED: dict[str, Any] = {
    "max_tokens_per_device": 0,
    **dict.fromkeys(("vllm_gpu_ratio", "vllm_sleep", "sampler_cache_gib", "gradient_checkpointing")),
    **dict.fromkeys(("swap_optimizer", "adam_offload", "ref_offload")),
}
_SHARE_FOR_SMALL_GAINS = 0.85  # of what can be used; a few percent of speed are not worth a narrow margin
# Smaller packs leave a GPU waiting for its kernels' launches, and larger ones gain nothing more.
_GPU_PACK = range(8192, 32_768 + 1, 1024)
_CPU_PACK = range(1024, 8192 + 1, 256)
_CPU_ACTIVATIONS = 2 * GIB  # a CPU gains little from more, and its memory is shared with other programs
_TORCH_SAMPLER_WORKSPACE = 4 * GIB  # its logits and its prefills
_VLLM_ROOM = 8 * GIB  # beside its weights, where there is so much: its workspace is only an estimate
_GAIN_WORTH_SWAPPING = 1.2  # in the size of a cache that is too small
_PACKS_WORTH_SUMMING = 3


def plan_memory(config: Config, footprint: Footprint) -> Config:
    """`config` with every memory flag set. Where nothing fits, the choices are those that need the least."""
    if (split := config.sampler.num_gpus_per_actor) not in (splits := _possible_splits(footprint)):
        raise UserError(
            f"--num_gpus_per_actor {split} cannot share out the model's {footprint.shape.heads} attention heads and"
            f" {footprint.shape.kv_heads} key heads evenly. Choose one of: {', '.join(map(str, splits))}."
        )
    for plan in _candidates(_with_batches_in_flight(config, footprint), footprint):
        if not shortfalls(plan, footprint):
            break
    return plan


def shortfalls(config: Config, footprint: Footprint) -> list[str]:
    """Each way in which a planned run exceeds the device or its host, in words."""
    found = [
        f"to {phase} it needs {total / GIB:.1f} GiB of the {footprint.usable / GIB:.1f} that can be used"
        for phase, parts in footprint.by_phase(config).items()
        if (total := sum(parts.values())) > footprint.usable
    ]
    if uses_vllm_on_gpu(config) and (refusal := footprint.vllm(config).refusal()):
        found.append(refusal)
    if footprint.exceeds_the_host(config):
        needed, held = sum(footprint.on_the_host(config).values()), footprint.host_capacity * footprint.local_ranks
        found.append(f"it needs {needed / GIB:.0f} GiB of the host's memory, and the job has {held / GIB:.0f}")
    return found


def plan_packs(config: Config, footprint: Footprint) -> Config:
    """Recompute the fewest layers that leave room for a useful pack, then make packs as large as fit."""
    if config.mode.eval_only:
        return config
    layers, given = footprint.shape.layers, config.model.gradient_checkpointing
    counts = [layers * given] if given is not None else range(1 + layers * footprint.shape.can_recompute)
    sizes = _GPU_PACK if config.cluster.device == "cuda" else _CPU_PACK
    given_budget = config.engine.max_tokens_per_device

    def plan(count: int, budget: int, keeps_logits: bool = False) -> Config:
        chosen = config.with_values(gradient_checkpointing=count > 0, max_tokens_per_device=budget)
        return replace(chosen, recompute=Recompute(count / layers, keeps_logits))

    def fits(candidate: Config, share: float = 1.0) -> bool:
        return footprint.total(candidate, "train") <= share * footprint.usable

    starts = [given_budget] if given_budget else _halvings(sizes.start, longest_sequence(config))
    start = next((each for each in starts if fits(plan(counts[-1], each))), None)
    if start is None:
        return plan(counts[-1], starts[-1])
    count = next(each for each in counts if fits(plan(each, start)))
    may_keep_logits = count == 0 and not footprint.shape.holds_all_logits
    keeps_logits = may_keep_logits and fits(plan(0, start, keeps_logits=True), _SHARE_FOR_SMALL_GAINS)
    best = plan(count, start, keeps_logits)
    for budget in sizes[1:] if start == sizes.start and not given_budget else ():
        larger = plan(count, budget, keeps_logits)
        is_excess = config.cluster.device == "cpu" and footprint.learner(larger).kept_bytes(budget) > _CPU_ACTIVATIONS
        is_free = largest_pack(larger) == largest_pack(best)  # the longest sequence needs as much anyway
        if is_excess or not (is_free or fits(larger, _SHARE_FOR_SMALL_GAINS)):
            break
        best = larger
    return best


def _halvings(useful: int, longest: int) -> list[int]:
    """The budgets to try, down to the longest sequence, which gets a pack in any case."""
    smaller = [useful // each for each in (2, 4, 8) if useful // each > longest]
    return [useful, *smaller, min(useful, longest)]


def _possible_splits(footprint: Footprint) -> list[int]:
    """The values of --num_gpus_per_actor that both the ranks and the model allow."""
    ranks = footprint.ranks
    return [each for each in range(1, ranks + 1) if ranks % each == 0 and footprint.shape.splits_over(each)]


def _with_batches_in_flight(config: Config, footprint: Footprint) -> Config:
    """This one choice does shape the run, so it is pinned. It leaves room for responses of half the full length."""
    if not config.rollout.staleness_limit or config.rollout.rollouts_in_flight or config.pins.batches_in_flight:
        return config
    single, double = (config.with_pins(batches_in_flight=each) for each in (1, 2))
    rows = footprint.responses_per_replica(double)
    may_double = config.rollout.fast and config.cluster.device == "cuda" and config.rollout.staleness_limit >= 4
    if not may_double or rows > ROWS_TO_FILL_A_GPU:
        return single
    cached = footprint.cached_tokens(plan_memory(double, footprint))
    return double if cached >= rows * config.rollout.generate_max_length / 2 else single


def _candidates(config: Config, footprint: Footprint) -> Iterator[Config]:
    """Plans in the order of their speed."""
    engine, on_gpu = config.engine, config.cluster.device == "cuda"
    trains = not config.mode.eval_only
    may_offload = on_gpu and trains and engine.zero_stage > 0 and not engine.swap_optimizer
    # Frozen models that wait on the host leave room for training too, which the choice for the cache does not see.
    frozen_choices = (None, True) if on_gpu and trains and config.has_frozen_models else (None,)
    for offloads, frozen_leave in product(_choices(engine.adam_offload, may_offload), frozen_choices):
        base = config.with_values(adam_offload=offloads)
        if engine.ref_offload is None:
            base = base.with_values(ref_offload=frozen_leave)
        plans = [
            _complete(base.with_values(vllm_sleep=sleeps), footprint)
            for sleeps in _choices(config.sampler.vllm_sleep, uses_vllm_on_gpu(config) and trains)
        ]
        # Sleeping costs about a second a step, so it is spared only where neither side misses the memory.
        if len(plans) == 2 and not _is_as_fast(plans[0], plans[1], footprint):
            del plans[0]
        if _could_sum_locally(plans[-1], footprint):
            local = _complete(base.with_values(zero_stage=1, vllm_sleep=plans[-1].sampler.vllm_sleep), footprint)
            if _is_as_fast(local, plans[-1], footprint):
                yield local
        yield from plans


def _complete(config: Config, footprint: Footprint) -> Config:
    return plan_packs(_with_sampler(config, footprint), footprint)


def _choices(given: bool | None, is_possible: bool) -> tuple[bool, ...]:
    return (given,) if given is not None else (False, True) if is_possible else (False,)


def _is_as_fast(plan: Config, other: Config, footprint: Footprint) -> bool:
    """By the choices that decide speed, apart from sleeping and the ZeRO stage."""

    def choices(config: Config) -> tuple[Any, ...]:
        useful_pack = min(config.engine.max_tokens_per_device, _GPU_PACK.start)
        return config.recompute, useful_pack, footprint.cached_tokens(config), config.engine.swap_optimizer

    return choices(plan) == choices(other)


def _could_sum_locally(config: Config, footprint: Footprint) -> bool:
    """ZeRO-2 reduces the whole gradient after every pack. Stage 1 sums them on each rank, and reduces once."""
    engine = config.engine
    tokens = config.optimiser.train_batch_size * config.rollout.generate_max_length / footprint.ranks
    is_open = "zero_stage" not in config.given and engine.zero_stage == 2 and not engine.swap_optimizer
    has_many_packs = tokens >= _PACKS_WORTH_SUMMING * engine.max_tokens_per_device
    return is_open and has_many_packs and footprint.ranks > 1 and config.cluster.device == "cuda"


def _with_sampler(config: Config, footprint: Footprint) -> Config:
    """The optimiser and frozen weights leave the device while it generates only where the cache needs their room."""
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
    before, after = (footprint.total(each, "generate") for each in (plan, with_more))
    cached, more_cached = map(footprint.cached_tokens, (plan, with_more))
    if before > footprint.usable or cached < footprint.longest_sample(plan):
        return after < before or more_cached > cached
    is_too_small = cached < _rows(plan, footprint) * footprint.longest_sample(plan)
    return is_too_small and more_cached >= _GAIN_WORTH_SWAPPING * cached and not footprint.exceeds_the_host(with_more)


def _rows(config: Config, footprint: Footprint) -> int:
    """The sequences that a replica's cache should hold."""
    return max(footprint.responses_per_replica(config), ROWS_TO_FILL_A_GPU * config.mode.eval_only)


def _with_cache(config: Config, footprint: Footprint) -> Config:
    """It gets all that the learner leaves, up to what the responses in flight can fill."""
    sampler = config.sampler
    if uses_vllm_on_gpu(config):
        return config if sampler.vllm_gpu_ratio else _with_vllm_share(config, footprint)
    if sampler.sampler_cache_gib or sampler.sampler == "vllm":
        return config
    copies = 2 if config.has_turns else 1  # the torch sampler keeps waiting responses apart
    tokens = copies * _rows(config, footprint) * footprint.longest_sample(config)
    wanted = max(GIB, tokens * footprint.cache_bytes_per_token(config))
    room = footprint.usable - footprint.total(config, "generate")
    room = min(room, footprint.capacity / 4) if config.cluster.device == "cpu" else room - _TORCH_SAMPLER_WORKSPACE
    return config.with_values(sampler_cache_gib=max(0.1, math.floor(10 * min(room, wanted) / GIB) / 10))


def _with_vllm_share(config: Config, footprint: Footprint) -> Config:
    """The largest whole percentage that fits, of those that vLLM has a use for."""
    vllm, lean = footprint.vllm(config), config
    wanted = max(vllm.share_for(_rows(config, footprint)), vllm.weights + _VLLM_ROOM)
    phases = ["generate"]
    if not (config.sampler.vllm_sleep or config.mode.eval_only):  # it must then fit beside training too
        phases.append("train")
        lean = replace(config, recompute=Recompute()).with_values(
            gradient_checkpointing=config.model.gradient_checkpointing is not False,
            max_tokens_per_device=config.engine.max_tokens_per_device or _GPU_PACK.start,
        )
    learner = max(footprint.total(lean, phase) - footprint.by_phase(lean)[phase]["sampler"] for phase in phases)
    percent = min(
        math.ceil(100 * wanted / footprint.capacity),
        math.floor(100 * (footprint.usable - learner) / footprint.capacity),
    )
    while (
        percent > 1 and footprint.total(config.with_values(vllm_gpu_ratio=percent / 100), "generate") > footprint.usable
    ):
        percent -= 1
    return config.with_values(vllm_gpu_ratio=max(1, percent) / 100)
