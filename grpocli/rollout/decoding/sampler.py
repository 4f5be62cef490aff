"""The embedded sampler: continuous batching on the learner's own weights."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice

import numpy as np
import torch
from torch import Tensor

from grpocli.model.decoder import Policy
from grpocli.model.kernels import set_prepacked
from grpocli.model.metadata import Vocabulary
from grpocli.model.weights import Weights
from grpocli.records import Prompt, TokenIds
from grpocli.rollout.decoding.kv_cache import KVCache, Prefill, prefill
from grpocli.rollout.decoding.picking import pick
from grpocli.rollout.sampler import Draft, Finished, Sampling

_MAX_ROWS = {"cpu": 128, "cuda": 512}
_PREFILL_TOKENS = 4096


class TorchSampler:
    """`replica` is a copy of the model to sample from, for when ZeRO-3 has sharded the learner's."""

    def __init__(self, vocabulary: Vocabulary, context: int, cache_bytes: float, replica: Policy | None = None) -> None:
        self._vocabulary, self._context, self._cache_bytes, self._replica = vocabulary, context, cache_bytes, replica
        self._policy: Policy | None = None

    def wake(self, weights: Weights | None) -> float:
        assert weights is not None, "this sampler cannot lag behind the learner"
        started = time.perf_counter()
        if self._replica is not None:
            weights.copy_into(self._replica)
        self._policy = self._replica or weights.policy
        set_prepacked(self._policy, True)
        return time.perf_counter() - started

    def sleep(self) -> None:
        if self._policy is not None:
            set_prepacked(self._policy, False)
        self._policy = None

    @torch.no_grad()
    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, stop: Callable[[], bool]) -> Iterator[Finished]:
        assert self._policy is not None, "wake the sampler first"
        rows = deque(
            Draft(
                index,
                sample,
                prompt,
                sampling.limit_for(prompt, self._context),
                np.random.default_rng(sampling.seed_for(prompt, sample)),
            )
            for index, prompt in enumerate(prompts)
            for sample in range(sampling.n)
        )
        if rows:
            decode = self._batched if self._policy.path.packed else self._stock
            yield from decode(self._policy, rows, sampling, stop)

    def _batched(
        self, policy: Policy, waiting: deque[Draft], sampling: Sampling, stop: Callable[[], bool]
    ) -> Iterator[Finished]:
        head = policy.model.get_output_embeddings()
        cache, capacity = self._allocate(policy, waiting)
        active: list[Draft] = []
        ready: dict[int, Prefill] = {}  # prompts that are prefilled and still have waiting rows
        while (active or waiting) and not stop():
            hidden = []
            if active:
                hidden.append(cache.decode([row.tokens[-1] for row in active], [row.position for row in active]))
            while waiting and len(active) < capacity:
                hidden.append(self._admit(policy, cache, waiting, active, ready, capacity))
            self._extend(active, head(torch.cat(hidden)), sampling)
            yield from (row.finished() for row in active if row.done)
            _close_gaps(active, cache)

    def _allocate(self, policy: Policy, rows: Sequence[Draft]) -> tuple[KVCache, int]:
        (shapes,) = prefill(policy, [rows[0].prompt.token_ids[:1]])
        width = max(len(row.prompt.token_ids) + row.limit for row in rows)
        fitting = int(self._cache_bytes // KVCache.row_bytes(shapes, width))
        capacity = max(1, min(len(rows), fitting, _MAX_ROWS["cpu" if shapes.hidden.is_cpu else "cuda"]))
        return KVCache(policy, shapes, capacity, width), capacity

    @staticmethod
    def _admit(
        policy: Policy,
        cache: KVCache,
        waiting: deque[Draft],
        active: list[Draft],
        ready: dict[int, Prefill],
        capacity: int,
    ) -> Tensor:
        """Move the next prompt's rows into the batch, as many as fit, and return their hidden states."""
        index = waiting[0].prompt_index
        free = capacity - len(active)
        if index not in ready:
            batch: dict[int, TokenIds] = {}
            tokens = 0
            for upcoming, (row, *_) in groupby(islice(waiting, free), key=lambda row: row.prompt_index):
                tokens += len(row.prompt.token_ids)
                if batch and tokens > _PREFILL_TOKENS:
                    break
                batch[upcoming] = row.prompt.token_ids
            ready.clear()
            ready.update(zip(batch, prefill(policy, list(batch.values())), strict=True))
        first = len(active)
        while waiting and waiting[0].prompt_index == index and len(active) < capacity:
            active.append(waiting.popleft())
        cache.load(slice(first, len(active)), ready[index])
        return ready[index].hidden.expand(len(active) - first, -1)

    def _stock(
        self, policy: Policy, waiting: deque[Draft], sampling: Sampling, stop: Callable[[], bool]
    ) -> Iterator[Finished]:
        """For models off the fast path: one prompt at a time, through the model's own cache."""
        for _, group in groupby(waiting, key=lambda row: row.prompt_index):
            rows = list(group)
            inputs = policy.tensor(rows[0].prompt.token_ids).expand(len(rows), -1)
            cache = None
            while live := [index for index, row in enumerate(rows) if not row.done]:
                if stop():
                    return
                output = policy.model(input_ids=inputs, past_key_values=cache, use_cache=True, logits_to_keep=1)
                self._extend([rows[index] for index in live], output.logits[live, -1], sampling)
                newest = torch.tensor([row.tokens[-1:] for row in rows], device=inputs.device)
                cache = getattr(output, "past_key_values", None)
                inputs = newest if cache is not None else torch.cat([inputs, newest], dim=1)
            yield from (row.finished() for row in rows)

    def _extend(self, rows: Sequence[Draft], logits: Tensor, sampling: Sampling) -> None:
        tokens, logprobs = pick(logits, sampling, [row.stream for row in rows])
        # A token holds at least one byte, so a stop string lies within this many.
        reach = max((len(string.encode()) + 1 for string in sampling.stop_strings), default=0)
        stop_ids = () if sampling.to_the_limit else self._vocabulary.stop_ids
        for row, token, logprob in zip(rows, tokens, logprobs, strict=True):
            row.append(token, logprob, sampling.weights_step)
            tail = self._vocabulary.decode(row.tokens[-reach:]) if reach else ""
            row.stopped = token in stop_ids or any(string in tail for string in sampling.stop_strings)


def _close_gaps(active: list[Draft], cache: KVCache) -> None:
    """Drop the finished rows, filling their places from the end of the batch."""
    remaining = sum(not row.done for row in active)
    gaps = [index for index in range(remaining) if active[index].done]
    movers = [index for index in range(remaining, len(active)) if not active[index].done]
    if gaps:
        cache.move(movers, gaps, max(active[index].position for index in movers))
    for gap, mover in zip(gaps, movers, strict=True):
        active[gap] = active[mover]
    del active[remaining:]
