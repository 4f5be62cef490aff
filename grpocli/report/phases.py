"""Time each phase of a step, note its peak memory, and explain running out of it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch

from grpocli.cluster.resources import peak_resident_bytes
from grpocli.cluster.world import World
from grpocli.config.memory.sizes import GIB
from grpocli.errors import RunError, first_line
from grpocli.records import Metrics, Progress
from grpocli.report.console import Console

_ADVICE = {
    "load": "lower --max_tokens_per_device or --vllm_gpu_ratio, or use --zero_stage 3, --lora_rank or more --gpus",
    "generate": "lower --vllm_gpu_ratio or --sampler_cache_gib, or add --swap_optimizer and --ref_offload",
    "train": "add --gradient_checkpointing or --vllm_sleep, lower --max_tokens_per_device,"
    " or use --adam_offload, --zero_stage 3, --lora_rank or more --gpus",
    "save": "add --vllm_sleep, or lower --vllm_gpu_ratio",
}
_STEP_PHASES = ("wake", "generate", "sleep", "train")


def _is_out_of_memory(error: BaseException) -> bool:
    text = str(error)
    return isinstance(error, MemoryError) or "out of memory" in text or "can't allocate memory" in text


def _counted_and_free() -> int:
    """An ordinary release leaves this sum as it is; memory that is unmapped behind torch's back raises it."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() + torch.cuda.mem_get_info()[0]


class Phases:
    """Times the phases of a step: `with phases("train") as progress`."""

    def __init__(self, console: Console, world: World) -> None:
        self._console, self._world = console, world
        self._figures: dict[str, Metrics] = {}
        self.unmapped_bytes = 0

    @contextmanager
    def __call__(self, name: str) -> Iterator[Progress]:
        on_gpu = self._world.device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
        if name == "wake":
            self.unmapped_bytes = 0
        unmapped = self.unmapped_bytes
        started = time.perf_counter()
        try:
            with self._world.heartbeat.during(name), self._console.progress(name) as show:
                yield partial(self._advance, show)
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            advice = _ADVICE.get(name, _ADVICE["generate"])
            raise RunError(f"Out of memory in the {name} phase ({first_line(error)}). To fit, {advice}.") from error
        if on_gpu:
            torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated() - unmapped if on_gpu else peak_resident_bytes()
        seconds = time.perf_counter() - started
        self._figures[name] = {f"perf/{name}_time": seconds, f"perf/{name}_peak_memory_gib": peak / GIB}

    def _advance(self, show: Progress, done: int, total: int) -> None:
        self._world.heartbeat.beat()
        show(done, total)

    @contextmanager
    def unmapping(self) -> Iterator[None]:
        """torch still counts what a sleeping vLLM gives back in this block, so peaks leave it out until a wake."""
        if self._world.device.type != "cuda":
            yield
            return
        before = _counted_and_free()
        yield
        self.unmapped_bytes += max(0, _counted_and_free() - before)

    def take(self, *names: str) -> Metrics:
        """The figures of those phases that ran since they were last taken, each the largest over ranks."""
        ranks = self._world.gather({key: value for name in names for key, value in self._figures.pop(name, {}).items()})
        return {key: max(each[key] for each in ranks) for key in ranks[0]}

    def take_step(self, tokens: int, sync_seconds: float) -> Metrics:
        """The figures of one training step, under our names and oat's."""
        figures = self.take(*_STEP_PHASES)
        seconds = sum(figures[f"perf/{name}_time"] for name in _STEP_PHASES)
        return figures | {
            "perf/step_time": seconds,
            "perf/tokens_per_s": tokens / seconds,
            "perf/peak_memory_gib": max(figures[f"perf/{name}_peak_memory_gib"] for name in _STEP_PHASES),
            "train/total_time": figures["perf/train_time"],
            "misc/vllm_go_sleep_time": figures["perf/sleep_time"],
            "misc/vllm_wake_up_time": figures["perf/wake_time"] - sync_seconds,
            "misc/weight_sync_elapse": sync_seconds,
        }
