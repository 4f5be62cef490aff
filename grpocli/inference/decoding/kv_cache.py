"""The torch sampler's forward passes, and the preallocated keys and values that they share."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from grpocli.inference.decoding.decode_attention import BLOCK, kernel_for
from grpocli.model.attention import Attend, SegmentAttention, causal_mask
from grpocli.model.decoder import Policy
from grpocli.model.layout import Layout, Segment
from grpocli.records import ModelInput, Prompt


@dataclass(frozen=True, eq=False)
class Prefill:
    """One prompt's share of a packed forward pass."""

    hidden: Tensor  # [dim], which predicts the first token
    states: list[Tensor]  # the whole pack's keys and values, alternating by layer: [tokens, heads, dim]
    slots: Tensor  # this prompt's tokens among those


def prefill(policy: Policy, contexts: Sequence[ModelInput]) -> list[Prefill]:
    recorder = _Recorder([])
    return recorder.prefills(policy, *policy.run_shared(contexts, recorder.around))


def extend(policy: Policy, contexts: Sequence[ModelInput], saved: Sequence[list[Tensor]]) -> list[Prefill]:
    """As `prefill`, for contexts whose first tokens have their keys and values in `saved`, from `KVCache.save`."""
    known = [len(states[0]) for states in saved]
    fresh = [context.token_ids[count:] for context, count in zip(contexts, known, strict=True)]
    # The keys are laid out as all the saved ones, followed by all the new ones.
    old_slots = np.split(np.arange(sum(known)), np.cumsum(known)[:-1])
    new_slots = np.split(sum(known) + np.arange(sum(map(len, fresh))), np.cumsum([len(each) for each in fresh])[:-1])
    paths = [np.concatenate(pair) for pair in zip(old_slots, new_slots, strict=True)]
    starts = (count + context.position_shift for count, context in zip(known, contexts, strict=True))
    positions = np.concatenate([start + np.arange(len(each)) for start, each in zip(starts, fresh, strict=True)])
    segments = [Segment(path, len(each)) for path, each in zip(paths, fresh, strict=True)]
    layout, recorder = Layout(np.concatenate(fresh), positions, segments, paths), _Recorder(saved)
    attend = recorder.around(SegmentAttention(layout, policy.model.device, flash=policy.path.flash))
    hidden = policy.run_packed(policy.tensor(layout.token_ids), policy.tensor(positions), attend)
    return recorder.prefills(policy, hidden, layout)


class _Recorder:
    """Keeps the keys and values of one packed pass, after those that are `saved`."""

    def __init__(self, saved: Sequence[list[Tensor]]) -> None:
        self._saved = saved
        self._states: list[Tensor] = []

    def around(self, attention: Attend) -> Attend:
        saved, states = self._saved, self._states

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            for new in (key, value):
                states.append(torch.cat([*(each[len(states)] for each in saved), new]) if saved else new)
            return attention(layer, query, states[-2], states[-1], scale, window)

        return attend

    def prefills(self, policy: Policy, hidden: Tensor, layout: Layout) -> list[Prefill]:
        first_new = len(self._states[0]) - len(hidden)
        return [Prefill(hidden[path[-1] - first_new], self._states, policy.tensor(path)) for path in layout.paths]


def _blocks(length: int) -> int:
    return -(-length // BLOCK)


def _zeros(like: Tensor, size: int) -> Tensor:
    """numpy's are pages that the system supplies when they are first written, and most responses are short."""
    if like.is_cpu:
        return torch.from_numpy(np.zeros(size * like.itemsize, np.uint8)).view(like.dtype)
    return like.new_zeros(size)


def _places(store: Tensor, at: Tensor) -> Tensor:
    """Where these positions of a store's first rows lie in its memory: [rows, heads, dim]."""
    _, heads, _, _, dim = store.shape
    for_row, for_head, for_block, for_offset, for_dim = store.stride()
    rows, head, value = (torch.arange(size, device=at.device) for size in (len(at), heads, dim))
    starts = rows * for_row + at // BLOCK * for_block + at % BLOCK * for_offset
    return starts[:, None, None] + head[:, None] * for_head + value * for_dim


class KVCache:
    """The keys and values of the rows being decoded. Those are always its first rows, so a step copies nothing."""

    def __init__(self, policy: Policy, like: Prefill, rows: int, width: int) -> None:
        self._policy = policy
        self._kernel = kernel_for(like.states[0])
        shapes = [torch.Size((rows, each.shape[1], _blocks(width), BLOCK, each.shape[2])) for each in like.states]
        sizes = [shape.numel() for shape in shapes]
        # One allocation, which leaves no holes when freed. Zeros, since a masked NaN would still spread.
        self._flat_stores = _zeros(like.states[0], sum(sizes)).split(sizes)
        self._stores = [part.view(shape) for part, shape in zip(self._flat_stores, shapes, strict=True)]
        self._stores[::2] = map(self._kernel.key_store, self._stores[::2])
        self._prompt_numbers: dict[Prompt | None, int] = {}
        self._prompts = np.zeros((rows, 2), np.int64)  # each row's prompt by its number, and the blocks that it fills
        self._position_shifts = np.zeros(rows, np.int64)

    @staticmethod
    def row_bytes(like: Prefill, width: int) -> int:
        return _blocks(width) * BLOCK * sum(states[0].nbytes for states in like.states)

    def load(self, rows: slice, prompt: Prefill, opens_with: Prompt | None = None) -> None:
        """Rows that open with the same `Prompt` read its blocks from one of them."""
        number = self._prompt_numbers.setdefault(opens_with, len(self._prompt_numbers))
        self._prompts[rows] = number, len(opens_with.token_ids) // BLOCK if opens_with else 0
        self._position_shifts[rows] = opens_with.input.position_shift if opens_with else 0
        blocks = _blocks(len(prompt.slots))
        slots = F.pad(prompt.slots, (0, -len(prompt.slots) % BLOCK))  # what pads the last block stays masked
        for store, states in zip(self._stores, prompt.states, strict=True):
            store[rows, :, :blocks] = states.index_select(0, slots).transpose(0, 1).unflatten(1, (blocks, BLOCK))

    def save(self, row: int, length: int) -> list[Tensor]:
        """A copy of the row's first keys and values, alternating by layer: [length, heads, dim]."""
        blocks = (store[row, :, : _blocks(length)].flatten(1, 2) for store in self._stores)
        return [each[:, :length].transpose(0, 1).clone() for each in blocks]

    def move(self, sources: list[int], destinations: list[int], length: int) -> None:
        self._prompts[destinations] = self._prompts[sources]
        self._position_shifts[destinations] = self._position_shifts[sources]
        from_rows, to_rows = torch.tensor([sources, destinations], device=self._stores[0].device)
        for store in self._stores:
            store[to_rows, :, : _blocks(length)] = store[from_rows, :, : _blocks(length)]

    def decode(self, newest: np.ndarray) -> Tensor:
        """Feed one token to each of the first rows, and return their hidden states: [rows, dim].

        `newest` is [2, rows]: the tokens and their positions.
        """
        count = newest.shape[1]
        length = _blocks(int(newest[1].max()) + 1) * BLOCK
        token_ids, at, positions = self._policy.tensor(self._with_rotary_positions(newest))
        write = self._writer(at)
        attention = self._kernel(self._sources(count, length // BLOCK))
        masks: dict[int | None, Tensor] = {}

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            keys, values = write(layer, key, value)
            if window not in masks:
                masks[window] = causal_mask(at, length, window, query.dtype)[:, None, None]
            grouped = query.reshape(count, key.shape[1], -1, query.shape[2])
            return attention(grouped, keys, values, masks[window], scale).flatten(1, 2)

        compiler = self._policy.compiler
        with compiler.paused() if compiler and at.is_cpu else nullcontext():
            return self._policy.run_packed(token_ids, positions, attend)

    def _with_rotary_positions(self, newest: np.ndarray) -> np.ndarray:
        return np.vstack([newest, newest[1] + self._position_shifts[: newest.shape[1]]])

    def _writer(self, at: Tensor) -> Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]:
        """It stores a layer's new key and value at these positions of the first rows, and gives that layer's stores."""
        places: dict[tuple[int, ...], Tensor] = {}  # layers whose stores are laid out alike share them

        def write(layer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            for index, new in enumerate((key, value), 2 * layer):
                store = self._stores[index]
                if (strides := store.stride()) not in places:
                    places[strides] = _places(store, at)
                self._flat_stores[index].put_(places[strides], new)
            return self._stores[2 * layer], self._stores[2 * layer + 1]

        return write

    def _sources(self, count: int, blocks: int) -> Tensor:
        """[rows, blocks]: the first row with the same prompt for the blocks that it fills, else the row itself."""
        numbers, filled = self._prompts[:count].T
        _, firsts, prompt_of = np.unique(numbers, return_index=True, return_inverse=True)
        is_shared = np.arange(blocks) < filled[:, None]
        return torch.from_numpy(np.where(is_shared, firsts[prompt_of, None], np.arange(count)[:, None]))
