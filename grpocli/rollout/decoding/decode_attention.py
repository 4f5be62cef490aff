"""Attention for one new token per row, over cached keys and values.

A store is [rows, key heads, blocks, BLOCK, dim]. Query heads that share a key head pose as several queries.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 32  # positions


class DecodeAttention(Protocol):
    """One is made for each decoding step and serves all its layers."""

    def __init__(self, sources: Tensor | None = None) -> None:
        """`sources` [rows, blocks] names a row that holds each block's contents too, as one with the same prompt."""

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        """`query` and the result are [rows, key heads, queries, dim]; `mask` is [rows, 1, 1, positions]."""

    @staticmethod
    def key_store(store: Tensor) -> Tensor:
        """An empty store, laid out in memory as this kernel reads keys."""


class FusedAttention:
    def __init__(self, sources: Tensor | None = None) -> None:
        """Each row reads its own copy."""

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        keys, values = (store.flatten(2, 3)[: len(query), :, : mask.shape[-1]] for store in (keys, values))
        return F.scaled_dot_product_attention(query, keys, values, mask, scale=scale)

    @staticmethod
    def key_store(store: Tensor) -> Tensor:
        return store


@dataclass(frozen=True)
class _Reads:
    """The blocks that the rows can see, one entry for each row that sees one."""

    rows: Tensor  # [reads]
    mask: Tensor  # [reads, 1, 1, BLOCK]
    key_bags: Tensor  # [reads × key heads × queries, dim], into a table of the keys' columns
    value_bags: Tensor  # [reads × key heads × queries, BLOCK]


class BagAttention:
    """Both products as weighted sums of rows, which `embedding_bag` computes at the speed of memory.

    On a CPU the fused kernel takes twice as long for so few queries, and pads every row to the longest.
    """

    def __init__(self, sources: Tensor | None = None) -> None:
        self._sources = sources
        self._reads: dict[tuple[Tensor, torch.Size, torch.Size], _Reads] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        layer_kind = (mask, query.shape, values.shape)
        if layer_kind not in self._reads:
            self._reads[layer_kind] = self._plan(mask, query.shape, stored_blocks=values.shape[2])
        reads = self._reads[layer_kind]
        queries = (query * (scale or query.shape[-1] ** -0.5)).index_select(0, reads.rows)
        scores = _weighted_rows(keys.mT, reads.key_bags, queries).add_(reads.mask)
        # A softmax over all of a row's blocks.
        block_peaks = scores.amax(dim=-1)
        owners = reads.rows[:, None, None].expand_as(block_peaks)
        peaks = query.new_full(query.shape[:-1], -torch.inf).scatter_reduce_(0, owners, block_peaks, "amax")
        weights = scores.sub_(peaks.index_select(0, reads.rows)[..., None]).exp_()
        mass = torch.zeros_like(peaks).index_add_(0, reads.rows, weights.sum(dim=-1))
        parts = _weighted_rows(values, reads.value_bags, weights)
        return parts.new_zeros(len(query), *parts.shape[1:]).index_add_(0, reads.rows, parts).div_(mass[..., None])

    def _plan(self, mask: Tensor, query_shape: torch.Size, stored_blocks: int) -> _Reads:
        count, heads, queries, dim = query_shape
        by_block = mask.view(count, -1, BLOCK)
        rows, blocks = (by_block.amax(dim=-1) == 0).nonzero(as_tuple=True)
        sources = rows if self._sources is None else self._sources[rows, blocks]
        # The reads of a shared block follow one another, so that only the first comes from memory.
        first_heads, order = (sources * heads * stored_blocks + blocks).sort(stable=True)
        rows, blocks = rows[order], blocks[order]
        places = (first_heads[:, None] + torch.arange(heads) * stored_blocks).int().repeat_interleave(queries)
        key_bags, value_bags = (places[:, None] * size + torch.arange(size, dtype=torch.int32) for size in (dim, BLOCK))
        return _Reads(rows, by_block[rows, blocks][:, None, None], key_bags, value_bags)

    @staticmethod
    def key_store(store: Tensor) -> Tensor:
        return store.view(store.mT.shape).mT


def _weighted_rows(store: Tensor, bags: Tensor, weights: Tensor) -> Tensor:
    """The rows that each bag names, times its `weights` and summed. The result replaces the weights' last axis."""
    table = store.view(-1, store.shape[-1])
    sums = F.embedding_bag(bags, table, per_sample_weights=weights.reshape(bags.shape), mode="sum")
    return sums.view(*weights.shape[:-1], -1)


def kernel_for(states: Tensor) -> type[DecodeAttention]:
    return BagAttention if states.is_cpu and states.dtype == torch.float32 else FusedAttention
