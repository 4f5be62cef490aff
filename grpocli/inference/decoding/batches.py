"""The torch sampler's two ways to decode: continuous batching, and a model's own cache."""

import inspect
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpocli.inference.decoding.flash_cache import FlashCache
from grpocli.inference.decoding.kv_cache import KVCache, Prefill, extend, prefill
from grpocli.inference.decoding.picking import Picker
from grpocli.inference.sampler import Usage
from grpocli.model.decoder import Policy
from grpocli.records import ModelInput
from grpocli.trajectory import Status, Trajectory

_MAX_ROWS = {"cpu": 128, "cuda": 512}
_PREFILL_TOKENS = 4096
_SHARE_FOR_WAITING = 0.5  # of the cache, where responses have several turns

_Context = tuple[int, int, int]


def _context(row: Trajectory) -> _Context:
    """The same for the rows of a prompt that have no tokens yet, which share one prefill."""
    return row.prompt.key, row.sample if row.token_ids else -1, len(row.token_ids)


def _position(row: Trajectory) -> int:
    """That of the newest token."""
    return len(row.prompt.token_ids) + len(row.token_ids) - 1


class PackedBatch:
    """Continuous batching over one preallocated cache: a waiting row takes the place of each that ends."""

    def __init__(
        self, policy: Policy, picker: Picker, cache_bytes: float, slots: int | None, *, graphs: bool = False
    ) -> None:
        self.usage = Usage()
        self._policy, self._picker = policy, picker
        self._saving_bytes = _SHARE_FOR_WAITING * cache_bytes * picker.sampling.has_turns
        self._cache_bytes, self._slots = cache_bytes - self._saving_bytes, slots
        self._saved: dict[Trajectory, list[Tensor]] = {}  # the keys and values of those that wait for a reply
        self._graphs = graphs
        self._waiting: deque[Trajectory] = deque()
        self._active: list[Trajectory] = []  # in the order of the cache's rows
        self._newest = np.zeros((2, 0), np.int64)  # each of those rows' last token, and its position
        self._ready: dict[_Context, Prefill] = {}  # contexts that are prefilled and may still have waiting rows
        self._cache: KVCache | None = None
        self._capacity = self._width = self._token_bytes = 0

    @torch.no_grad()
    def add(self, trajectories: Sequence[Trajectory]) -> None:
        self._waiting.extend(trajectories)
        if any(self._longest(row) > self._width for row in trajectories):
            self._allocate()

    @torch.no_grad()
    def advance(self, stop: Callable[[], bool]) -> Iterator[Trajectory]:
        active, cache = self._active, self._cache
        head = self._policy.model.get_output_embeddings()
        while cache and (self._waiting or any(row.sampled < row.quota for row in active)) and not stop():
            hidden = []
            if active:
                hidden.append(cache.decode(self._newest[:, : len(active)]))
            while self._waiting and len(active) < self._capacity:
                hidden.append(self._admit(cache))
            tokens, ended = self._picker.extend(active, head(torch.cat(hidden)))
            self._newest[0, : len(active)] = tokens
            self._newest[1, : len(active)] += 1
            self.usage.count(len(active))
            done = [active[place] for place in ended]
            if ended:
                self._save(ended, cache)
                self._close_gaps(ended, cache)
            yield from done

    def close(self) -> None:
        self._cache = None
        self._ready.clear()
        self._saved.clear()

    def _save(self, places: list[int], cache: KVCache) -> None:
        """As far as there is room. The newest token has not been fed to the model yet."""
        self._saved = {row: states for row, states in self._saved.items() if row.status is not Status.DONE}
        room = self._saving_bytes - self._token_bytes * sum(len(states[0]) for states in self._saved.values())
        for place in places:
            row = self._active[place]
            if (room := room - self._token_bytes * _position(row)) >= 0:
                self._saved[row] = cache.save(place, _position(row))

    def _close_gaps(self, ended: list[int], cache: KVCache) -> None:
        """Drop the rows in those places, and fill the places from the end of the batch."""
        active = self._active
        remaining = len(active) - len(ended)
        gaps = [place for place in ended if place < remaining]
        movers = [place for place in range(remaining, len(active)) if place not in ended]
        if gaps:
            cache.move(movers, gaps, int(self._newest[1, movers].max()))
            self._newest[:, gaps] = self._newest[:, movers]
        for gap, mover in zip(gaps, movers, strict=True):
            active[gap] = active[mover]
        del active[remaining:]

    def _longest(self, row: Trajectory) -> int:
        return (
            len(row.prompt.token_ids) + self._picker.sampling.limit_for(row.prompt) + self._picker.sampling.max_inserted
        )

    def _allocate(self) -> None:
        """Rows in a cache that has proved too narrow are prefilled again."""
        self._waiting.extendleft(reversed(self._active))
        self._active.clear()
        self.close()
        rows = self._waiting
        (shapes,) = prefill(self._policy, [ModelInput(rows[0].prompt.token_ids[:1])])
        self._token_bytes = sum(states[0].nbytes for states in shapes.states)
        self._width = max(map(self._longest, rows))
        if self._slots:  # longer prompts are likely to come
            self._width += max(len(row.prompt.token_ids) for row in rows) // 2
        wanted = self._slots or min(len(rows), _MAX_ROWS["cpu" if shapes.hidden.is_cpu else "cuda"])
        fitting = int(self._cache_bytes // KVCache.row_bytes(shapes, self._width))
        self._capacity = max(1, min(wanted, fitting))
        if self._policy.path.flash:
            self._capacity = min(self._capacity, FlashCache.most_rows(shapes))
            self._cache = FlashCache(self._policy, shapes, self._capacity, self._width, graphs=self._graphs)
        else:
            self._cache = KVCache(self._policy, shapes, self._capacity, self._width)
        self._newest = np.zeros((2, self._capacity), np.int64)

    def _admit(self, cache: KVCache) -> Tensor:
        """Move the next context's rows into the batch, as many as fit, and return their hidden states."""
        active, waiting = self._active, self._waiting
        context = _context(waiting[0])
        if context not in self._ready:
            self._prefill_upcoming()
        first = len(active)
        while waiting and _context(waiting[0]) == context and len(active) < self._capacity:
            active.append(waiting.popleft())
        cache.load(slice(first, len(active)), self._ready[context], active[first].prompt)
        self._newest[1, first : len(active)] = _position(active[first])
        return self._ready[context].hidden.expand(len(active) - first, -1)

    def _prefill_upcoming(self) -> None:
        batch: dict[_Context, Trajectory] = {}
        tokens = 0
        upcoming = islice(self._waiting, self._capacity - len(self._active))
        for context, (row, *_) in groupby(upcoming, key=_context):
            tokens += _position(row) + 1
            if batch and tokens > _PREFILL_TOKENS:
                break
            batch[context] = row
        self._ready.clear()
        new = [row for row in batch.values() if row not in self._saved]
        if returning := [row for row in batch.values() if row in self._saved]:
            saved = [self._saved.pop(row) for row in returning]
            extended = extend(self._policy, [row.input for row in returning], saved)
            self._ready.update(zip(map(_context, returning), extended, strict=True))
        if new:
            self._ready.update(zip(map(_context, new), prefill(self._policy, [row.input for row in new]), strict=True))


class StockBatch:
    """Decodes one prompt's rows at a time to their end, through the model's own cache, for models off the fast path."""

    def __init__(self, policy: Policy, picker: Picker) -> None:
        self.usage = Usage()
        self._policy, self._picker = policy, picker
        self._waiting: deque[list[Trajectory]] = deque()
        takes_new_name = "cache" in inspect.signature(policy.model.forward).parameters  # the old one then warns
        self._cache_name = "cache" if takes_new_name else "past_key_values"

    def add(self, trajectories: Sequence[Trajectory]) -> None:
        for _, rows in groupby(trajectories, key=lambda row: (row.prompt.key, len(row.token_ids))):
            self._waiting.append(list(rows))

    @torch.no_grad()
    def advance(self, stop: Callable[[], bool]) -> Iterator[Trajectory]:
        while self._waiting:
            rows = self._waiting.popleft()
            inputs = torch.stack([self._policy.tensor(row.context) for row in rows])
            cache, position = None, _position(rows[0])
            while live := [index for index, row in enumerate(rows) if row.status is Status.RUNNING]:
                if stop():
                    return
                output, logits = self._forward(rows, inputs, cache, position)
                self._picker.extend([rows[index] for index in live], logits[live])
                position += 1
                self.usage.count(len(live))
                newest = torch.tensor([[row.token_ids[-1]] for row in rows], device=inputs.device)
                cache = getattr(output, self._cache_name, None)
                inputs = newest if cache is not None else torch.cat([inputs, newest], dim=1)
            yield from rows

    def close(self) -> None:
        self._waiting.clear()

    def _forward(self, rows: list[Trajectory], inputs: Tensor, cache: Any, position: int) -> tuple[Any, Tensor]:
        """The model's output, and the logits that follow the token at `position`."""
        policy, prompt = self._policy, rows[0].prompt.input
        if prompt.pictures and cache is None:
            output, _ = policy.run_padded([row.input for row in rows], use_cache=True)
            return output, policy.model.get_output_embeddings()(output.last_hidden_state[:, -1])
        arguments = {self._cache_name: cache}
        if prompt.pictures:
            arguments["position_ids"] = torch.full_like(inputs, position + prompt.position_shift)
        output = policy.model(input_ids=inputs, use_cache=True, logits_to_keep=1, **arguments)
        return output, output.logits[:, -1]
