"""Replay a decoding step as a CUDA graph: launching its kernels from Python takes several times as long as they run."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_PLAIN_CALLS = 3  # a capture costs about as much, and many sizes are met only in passing

Step = Callable[[int], Tensor]


class Graphs:
    """A CUDA graph for each batch size. A step must read tensors that stay in place, and be safe to repeat."""

    def __init__(self) -> None:
        self._captured: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        self._calls: Counter[int] = Counter()
        self._pool = torch.cuda.graph_pool_handle()
        self._can_capture = True

    def __call__(self, step: Step, size: int) -> Tensor:
        """`step(size)`, which the next call may overwrite."""
        self._calls[size] += 1
        if self._can_capture and self._calls[size] == _PLAIN_CALLS:
            self._capture(step, size)
        if size not in self._captured:
            return step(size)
        graph, result = self._captured[size]
        graph.replay()
        return result

    def _capture(self, step: Step, size: int) -> None:
        with _on_side_stream():
            if _waits_for_the_device(step, size):
                self._can_capture = False
                _say_once("The torch sampler does without CUDA graphs, which is slower: the model waits for the GPU.")
                return
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog and reward plug-ins may use the GPU from other threads meanwhile.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                self._captured[size] = graph, step(size)
            except RuntimeError as error:
                error.add_note("This came while capturing a CUDA graph, which --no-compile avoids.")
                raise
            finally:
                graph.capture_end()


def _waits_for_the_device(step: Step, size: int) -> bool:
    """As a model does that routes tokens to experts in Python. That cannot be captured, and trying would spoil CUDA."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        previous = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step(size)
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    return any("called a synchronizing CUDA operation" in str(each.message) for each in caught)


@contextmanager
def _on_side_stream() -> Iterator[None]:
    main, side = torch.cuda.current_stream(), _side_stream()
    side.wait_stream(main)
    with torch.cuda.stream(side):
        yield
    main.wait_stream(side)


@cache
def _side_stream() -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace for each stream that it meets."""
    return torch.cuda.Stream()


@cache
def _say_once(note: str) -> None:
    log.info(note)
