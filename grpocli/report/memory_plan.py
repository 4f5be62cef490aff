"""The plan's rows on memory and disk: what was chosen, what each phase takes, and what to do if that is too much."""

import math
from collections.abc import Iterator

from grpocli.config.config import Config
from grpocli.config.memory import GIB, Footprint, bytes_per_value, uses_vllm_on_gpu
from grpocli.config.planner import flags_that_would_fit, responses_per_replica, shortfalls
from grpocli.config.runs import command_line

_PROCESS_BYTES = 2 * GIB  # the libraries and graders of one rank
_TEXT_BYTES, _TOKEN_BYTES = 3.5, 40  # per token


def choices_line(config: Config, footprint: Footprint) -> tuple[str, str]:
    engine, sampler, layers = config.engine, config.sampler, footprint.shape.layers
    recomputed = round(layers * config.recompute.layer_share) if config.model.gradient_checkpointing else 0
    has_frozen_model = config.objective.teacher or (config.objective.has_reference and not config.reference_is_the_base)
    parts = {
        f"vLLM takes {sampler.vllm_gpu_ratio or 0:.0%} of a GPU": uses_vllm_on_gpu(config),
        "it sleeps while the learner trains": uses_vllm_on_gpu(config) and sampler.vllm_sleep,
        f"the sampler caches about {max(0, footprint.cached_tokens(config)) / 1e3:,.0f}k tokens": True,
        f"{recomputed or 'none'} of {layers} layers are recomputed": not config.mode.eval_only,
        "the optimiser stays on the CPU": engine.adam_offload,
        "the optimiser is swapped out while generating": engine.swap_optimizer,
        "frozen models wait on the CPU": engine.ref_offload and has_frozen_model and config.cluster.device == "cuda",
    }
    return "Memory", "; ".join(text for text, holds in parts.items() if holds)


def memory_lines(config: Config, footprint: Footprint) -> Iterator[tuple[str, str]]:
    for phase, parts in footprint.by_phase(config).items():
        total, capacity = sum(parts.values()) / GIB, footprint.capacity / GIB
        yield f"Memory: {phase}", f"about {total:.1f} GiB per device of {capacity:.0f} ({_in_gib(parts)})"
    if not config.mode.eval_only:
        responses = responses_per_replica(config, footprint)
        demand = responses * config.rollout.generate_max_length
        waits = ", so long ones will wait or be computed again" if demand > footprint.cached_tokens(config) else ""
        yield "Cache needed", f"{demand / 1e3:,.0f}k tokens, if all {responses:,} responses reach full length{waits}"


def why_it_will_not_fit(asked: Config, planned: Config, footprint: Footprint) -> str | None:
    """With one set of flags that would. `asked` is the config before it was planned."""
    if not (reasons := shortfalls(planned, footprint)):
        return None
    flags = flags_that_would_fit(asked, footprint)
    if flags is None:
        return f"{'; '.join(reasons)}. Choose a smaller model, or lower --generate_max_length."
    nodes = f" on {flags['num_groups']} nodes" if "num_groups" in flags else ""
    return f"{'; '.join(reasons)}. It would fit{nodes} with: {command_line(flags).partition(' ')[2]}"


def storage_lines(config: Config, footprint: Footprint, steps: int | None) -> Iterator[tuple[str, str]]:
    """The host's memory and the disk, if every response is of full length."""
    engine, output, shape, ranks = config.engine, config.output, footprint.shape, footprint.ranks
    local_ranks = ranks // config.cluster.num_groups
    model = bytes_per_value(config) * shape.parameters
    trained = footprint.trained_parameters(config)
    tokens = config.responses_per_step * config.rollout.generate_max_length
    host = {
        "processes": local_ranks * _PROCESS_BYTES,
        # Rank 0 holds the text three times as it writes a dump. Each rank holds the tokens it draws or trains on.
        "rollout": tokens * (3 * _TEXT_BYTES + _TOKEN_BYTES * local_ranks / ranks),
        # One file of the model, and each rank's shard of a checkpoint twice.
        "saving": min(model, 50e9) + local_ranks * min(GIB, 2 * 12 * trained / ranks),
    }
    if config.cluster.device == "cuda":
        moved = 16 if engine.adam_offload else 12 if engine.swap_optimizer else 0
        host["optimiser"] = moved * trained * local_ranks / ranks
        is_offloaded = engine.ref_offload and config.objective.has_reference and not config.reference_is_the_base
        host["reference"] = bool(is_offloaded) * model * local_ranks / (ranks if engine.zero_stage == 3 else 1)
    yield "Host memory", f"about {sum(host.values()) / GIB:.1f} GiB on rank 0's node ({_in_gib(host)})"
    saves = (
        math.ceil((steps or output.save_steps * output.max_save_num) / output.save_steps)
        if output.save_steps > 0
        else 1
    )
    kept = min(saves, output.max_save_num)
    checkpoints = (kept if output.save_ckpt else 0) + 1 + (output.checkpoint_minutes > 0)  # one is being written
    models = (kept if "max_save_num" in config.given else saves) * (
        4 * shape.parameters if config.model.lora_rank else model
    )
    dumps = [each for each in (steps, output.keep_rollouts) if each is not None]
    disk = {"models": models, "checkpoints": checkpoints * 12 * trained}
    disk["rollouts" if dumps else "each step's rollout"] = min(dumps, default=1) * tokens * _TEXT_BYTES
    yield "Disk", f"up to about {sum(disk.values()) / GIB:.1f} GiB ({_in_gib(disk)})"


def _in_gib(parts: dict[str, float]) -> str:
    return ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size)
