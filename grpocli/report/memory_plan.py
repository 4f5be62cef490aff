"""The plan's rows on memory and disk: what was chosen, what each phase takes, and what to do if that is too much."""

import math
from collections.abc import Iterator

from grpocli.config.config import Config
from grpocli.config.memory.advice import Advice, has_a_small_cache, how_to_cache_more, how_to_fit
from grpocli.config.memory.footprint import TEXT_BYTES, Footprint, uses_vllm_on_gpu
from grpocli.config.memory.planner import shortfalls
from grpocli.config.memory.sizes import GIB
from grpocli.config.runs import command_line

_USUAL_HOST_BYTES = 32 * GIB  # for each GPU


def choices_line(config: Config, footprint: Footprint) -> tuple[str, str]:
    engine, sampler, on_gpu = config.engine, config.sampler, config.cluster.device == "cuda"
    trains, parts = not config.mode.eval_only, []
    if uses_vllm_on_gpu(config):
        sequences = footprint.vllm(config).limits.max_num_seqs
        parts.append(f"vLLM takes {sampler.vllm_gpu_ratio or 0:.0%} of a GPU, with a max_num_seqs of {sequences}")
        if sampler.vllm_sleep and trains:
            parts.append("it sleeps while the learner trains")
    parts.append(f"the sampler caches about {max(0, footprint.cached_tokens(config)) / 1e3:,.0f}k tokens")
    if trains:
        recomputed = footprint.learner(config).recomputed_layers
        parts.append(f"{recomputed or 'none'} of {footprint.shape.layers} layers are recomputed")
        if engine.adam_offload:
            parts.append("the optimiser stays on the CPU")
        if engine.swap_optimizer:
            parts.append("the optimiser is swapped out while generating")
        if config.swaps_base:
            parts.append("the learner's frozen weights are swapped out while generating")
        if engine.ref_offload and config.has_frozen_models and on_gpu:
            parts.append("frozen models wait on the CPU")
    return "Memory", "; ".join(parts)


def memory_lines(config: Config, footprint: Footprint) -> Iterator[tuple[str, str]]:
    for phase, parts in footprint.by_phase(config).items():
        total, capacity = sum(parts.values()) / GIB, footprint.capacity / GIB
        yield f"Memory: {phase}", f"about {total:.1f} GiB per device of {capacity:.3g} ({_in_gib(parts)})"
    if not config.mode.eval_only:
        responses = footprint.responses_per_replica(config)
        demand = responses * config.rollout.generate_max_length
        waits = ", so long ones will wait or be computed again" if demand > footprint.cached_tokens(config) else ""
        yield "Cache needed", f"{demand / 1e3:,.0f}k tokens, if all {responses:,} responses reach full length{waits}"
    host = footprint.on_the_host(config)
    yield "Host memory", f"about {sum(host.values()) / GIB:.1f} GiB on rank 0's node ({_in_gib(host)})"


def why_it_will_not_fit(asked: Config, planned: Config, footprint: Footprint) -> str | None:
    """With one set of flags that would. `asked` is the config before it was planned."""
    if not (reasons := "; ".join(shortfalls(planned, footprint))):
        return None
    if footprint.exceeds_the_host(planned):
        reasons += " (under Slurm, --mem asks for more)"
    if (advice := how_to_fit(asked, footprint)) is None:
        return f"{reasons}. Choose a smaller model, or larger devices."
    slowly = " but be slow" if has_a_small_cache(advice.planned, advice.footprint) else ""
    return f"{reasons}. It would fit{slowly}{_with(advice)}"


def why_it_will_be_slow(asked: Config, planned: Config, footprint: Footprint) -> str | None:
    if not has_a_small_cache(planned, footprint):
        return None
    vllm = footprint.vllm(planned)
    reason = f"of sequences of {vllm.context:,} tokens, the cache holds only {math.floor(vllm.sequences_cached)}."
    advice = how_to_cache_more(asked, footprint)
    return f"{reason} It would hold more{_with(advice)}" if advice else reason


def disk_line(config: Config, footprint: Footprint, steps: int | None) -> tuple[str, str]:
    """If every response is of full length."""
    output = config.output
    saves = 1
    if output.save_steps > 0:
        saves = math.ceil(steps / output.save_steps) if steps else output.max_save_num
    kept = min(saves, output.max_save_num)
    checkpoints = (kept if output.save_ckpt else 0) + 1 + (output.checkpoint_minutes > 0)  # one is being written
    dumps = [each for each in (steps, output.keep_rollouts) if each is not None]
    dump = config.responses_per_step * config.rollout.generate_max_length * TEXT_BYTES
    disk = {
        "models": (kept if "max_save_num" in config.given else saves) * footprint.saved_model(config),
        "checkpoints": checkpoints * 12 * footprint.learner(config).trained_parameters,
        "rollouts" if dumps else "each step's rollout": min(dumps, default=1) * dump,
    }
    return "Disk", f"up to about {sum(disk.values()) / GIB:.1f} GiB ({_in_gib(disk)})"


def _with(advice: Advice) -> str:
    footprint = advice.footprint
    nodes = f" on {footprint.nodes} nodes" if "num_groups" in advice.flags else ""
    host = sum(footprint.on_the_host(advice.planned).values())
    is_in_doubt = math.isinf(footprint.host_capacity) and host > _USUAL_HOST_BYTES * footprint.local_ranks
    given = f", given {host / GIB:,.0f} GiB of host memory," if is_in_doubt else ""
    return f"{nodes}{given} with: {command_line(advice.flags).partition(' ')[2]}"


def _in_gib(parts: dict[str, float]) -> str:
    return ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size)
