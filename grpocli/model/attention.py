"""Attention over a packed row, registered with transformers so that no model code is copied.

The layout reaches each layer as the keyword argument `attend`; there is no global state.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from grpocli.config.memory.learner import KEPT_KEYS_PER_TOKEN
from grpocli.model.layout import Layout

IMPLEMENTATION = "grpocli_packed"
# A CPU's kernel scores the masked pairs too, which are nearly half of a long segment's unless it is cut up.
_CPU_PIECE = 128  # queries

# (layer, query, key, value, scale, window); every tensor, the result too, is [tokens, heads, dim].
Attend = Callable[[int, Tensor, Tensor, Tensor, float | None, int | None], Tensor]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any, *, attend: Attend, **kwargs: Any
) -> tuple[Tensor, None]:
    for feature in ("softcap", "s_aux"):
        if kwargs.get(feature) is not None:
            raise NotImplementedError(f"its attention uses {feature}")
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    output = attend(module.layer_idx, query, key, value, kwargs.get("scaling"), kwargs.get("sliding_window"))
    return output.unsqueeze(0), None


AttentionInterface.register(IMPLEMENTATION, _attention)


class _Piece(NamedTuple):
    """A run of a segment's queries, which sees that segment's keys up to its own end."""

    segment: int
    queries: int
    keys: int


def _pieces(layout: Layout, most_queries: int) -> Iterator[_Piece]:
    for index, segment in enumerate(layout.segments):
        length = len(segment.path)
        for start in range(length - segment.length, length, most_queries):
            end = min(start + most_queries, length)
            yield _Piece(index, queries=end - start, keys=end)


class SegmentAttention:
    """Attention over a packed row. Each segment attends to its own sequence, so no mask spans the pack."""

    def __init__(self, layout: Layout, device: torch.device, *, flash: bool) -> None:
        self._query_lengths = [segment.length for segment in layout.segments]
        self._key_lengths = [len(segment.path) for segment in layout.segments]
        self._longest_path = max(self._key_lengths)
        self._key_slots = torch.from_numpy(np.concatenate([segment.path for segment in layout.segments])).to(device)
        self._flash = flash
        self._query_starts, self._key_starts = (
            torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32, device=device)
            for lengths in (self._query_lengths, self._key_lengths)
        )
        self._pieces = list(_pieces(layout, _CPU_PIECE if device.type == "cpu" else max(self._query_lengths)))
        # Each segment gets a copy of its prefix's keys. With long prompts and short responses those outweigh all else.
        self._copies_many_keys = len(self._key_slots) > KEPT_KEYS_PER_TOKEN * len(layout.token_ids)
        self._masks: dict[tuple[int, int, int | None], Tensor] = {}

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if self._copies_many_keys and (self._flash or not query.is_cpu) and torch.is_grad_enabled():
            return checkpoint(self._attend, query, key, value, scale, window, use_reentrant=False)
        return self._attend(query, key, value, scale, window)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        # index_select, unlike indexing, sums its gradient in a fixed order on the CPU.
        key = key.index_select(0, self._key_slots)
        value = value.index_select(0, self._key_slots)
        if self._flash:
            return self._varlen(query, key, value, scale, window)
        if not query.is_cpu:  # with a mask and grouped heads, CUDA has only the kernel that holds every score
            key = _one_per_query_head(query, key)
            value = _one_per_query_head(query, value)
        is_grouped = query.shape[1] != key.shape[1]
        piece_queries = query.split([piece.queries for piece in self._pieces])
        segment_keys = key.split(self._key_lengths)
        segment_values = value.split(self._key_lengths)
        outputs = []
        for piece, own in zip(self._pieces, piece_queries, strict=True):
            seen = [states[piece.segment][: piece.keys] for states in (segment_keys, segment_values)]
            queries, keys, values = (states.transpose(0, 1).unsqueeze(0) for states in (own, *seen))
            mask = self._mask(piece, window, query)
            output = F.scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=is_grouped)
            outputs.append(output.squeeze(0).transpose(0, 1))
        return torch.cat(outputs)

    def _varlen(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        options: dict[str, Any] = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
        if _takes_grouped_heads(varlen_attn):
            options["enable_gqa"] = True
        else:
            key = _one_per_query_head(query, key)
            value = _one_per_query_head(query, value)
        # Flash attention aligns the causal mask with the last key, which is where a segment's queries lie.
        output = varlen_attn(
            query.contiguous(),
            key,
            value,
            self._query_starts,
            self._key_starts,
            max(self._query_lengths),
            self._longest_path,
            **options,
        )
        assert isinstance(output, Tensor)
        return output

    def _mask(self, piece: _Piece, window: int | None, like: Tensor) -> Tensor:
        if not like.is_cpu:  # CUDA's kernel needs one that is aligned in memory
            return self._whole_mask(piece.queries, piece.keys, window, like)
        longest = self._longest_path
        return self._whole_mask(min(_CPU_PIECE, longest), longest, window, like)[-piece.queries :, -piece.keys :]

    def _whole_mask(self, queries: int, keys: int, window: int | None, like: Tensor) -> Tensor:
        """Additive and cached, so that all layers keep one copy for their backward."""
        if (queries, keys, window) not in self._masks:
            positions = torch.arange(keys, device=like.device)
            self._masks[queries, keys, window] = causal_mask(positions[-queries:], keys, window, like.dtype)
        return self._masks[queries, keys, window]


@cache
def _takes_grouped_heads(varlen_attn: Callable[..., Any]) -> bool:
    """torch 2.11's does not."""
    return "enable_gqa" in inspect.signature(varlen_attn).parameters


def _one_per_query_head(query: Tensor, states: Tensor) -> Tensor:
    group_size = query.shape[1] // states.shape[1]
    repeated = states.unsqueeze(2).expand(-1, -1, group_size, -1)
    return repeated.flatten(1, 2).contiguous()


def causal_mask(positions: Tensor, keys: int, window: int | None, dtype: torch.dtype) -> Tensor:
    """[queries, keys]: 0 where the query at that position may look, -inf elsewhere."""
    key_positions = torch.arange(keys, device=positions.device)
    hidden = key_positions > positions[:, None]
    if window:
        hidden |= key_positions <= positions[:, None] - window
    return torch.zeros(hidden.shape, dtype=dtype, device=positions.device).masked_fill_(hidden, -torch.inf)
