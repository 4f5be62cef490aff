"""Attention for one new token per row, over cached keys and values.

A store is [rows, key heads, blocks, BLOCK, dim]. Query heads that share a key head pose as several queries.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 32  # positions


class DecodeAttention(Protocol):
    """One is made for each decoding step and serves all its layers."""

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        """`query` and the result are [rows, key heads, queries, dim]; `mask` is [rows, 1, 1, positions]."""

    @staticmethod
    def key_store(store: Tensor) -> Tensor:
        """An empty store, laid out in memory as this kernel reads keys."""


class FusedAttention:
    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        keys, values = (store.flatten(2, 3)[: len(query), :, : mask.shape[-1]] for store in (keys, values))
        return F.scaled_dot_product_attention(query, keys, values, mask, scale=scale)

    @staticmethod
    def key_store(store: Tensor) -> Tensor:
        return store


class BagAttention:
    """Both products as weighted sums of rows, which `embedding_bag` computes at the speed of memory.

    On a CPU the fused kernel takes twice as long for so few queries.
    """

    def __init__(self) -> None:
        self._indices: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        *batch, dim = query.shape
        blocks = mask.shape[-1] // BLOCK
        weights = (query * (scale or dim**-0.5))[..., None, :].expand(*batch, blocks, dim)
        scores = self._weighted_rows(keys.mT, weights).view(*batch, -1)
        return self._weighted_rows(values, scores.add_(mask).softmax(dim=-1)).view(*batch, -1)

    def _weighted_rows(self, store: Tensor, weights: Tensor) -> Tensor:
        """Each head's first rows, times its queries' `weights`, summed along the last axis of those."""
        rows, heads, queries = weights.shape[:3]
        per_head = store[0, 0].shape[:-1].numel()
        used = weights.shape[3:].numel()
        if (key := (heads, queries, per_head, used)) not in self._indices:
            starts = torch.arange(rows * heads, dtype=torch.int32).repeat_interleave(queries) * per_head
            self._indices[key] = starts[:, None] + torch.arange(used, dtype=torch.int32)
        bag = weights.shape[-1]
        table = store.view(-1, store.shape[-1])
        indices = self._indices[key].view(-1, bag)
        return F.embedding_bag(indices, table, per_sample_weights=weights.reshape(-1, bag), mode="sum")

    @staticmethod
    def key_store(store: Tensor) -> Tensor:
        return store.view(store.mT.shape).mT


def kernel_for(states: Tensor) -> type[DecodeAttention]:
    return BagAttention if states.is_cpu and states.dtype == torch.float32 else FusedAttention
