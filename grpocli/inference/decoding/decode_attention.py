"""Attention for one new token per row, over cached keys and values.

A store is [rows, key heads, blocks, BLOCK, dim]. Query heads that share a key head pose as several queries.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 32  # positions


class FusedAttention:
    """torch's own attention for one decoding step, in which each row reads its own copy of its prompt."""

    def __init__(self, sources: Tensor | None = None) -> None:
        self._sources = sources  # [rows, blocks]: a row that holds each block's contents too, having the same prompt

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        """`query` and the result are [rows, key heads, queries, dim]; `mask` is [rows, 1, 1, positions]."""
        keys, values = (store.flatten(2, 3)[: len(query), :, : mask.shape[-1]] for store in (keys, values))
        return F.scaled_dot_product_attention(query, keys, values, mask, scale=scale)

    @staticmethod
    def key_store(store: Tensor) -> Tensor:
        """An empty store, laid out in memory as this kernel reads keys."""
        return store


@dataclass(frozen=True)
class _Bags:
    """Lists of a store's rows, each of which is summed into one vector."""

    members: Tensor
    bounds: Tensor  # [bags + 1], into the members

    def weighted_sums(self, store: Tensor, weights: Tensor) -> Tensor:
        table = store.view(-1, store.shape[-1])
        return F.embedding_bag(
            self.members, table, self.bounds, mode="sum", per_sample_weights=weights.view(-1), include_last_offset=True
        )


@dataclass(frozen=True)
class _Reads:
    """The blocks that each query can see, in the order of the queries. A read is one query and one block."""

    queries: Tensor  # [reads]
    bounds: Tensor  # [queries + 1], into the reads
    mask: Tensor  # [reads, BLOCK]
    keys: _Bags  # one for each read, of its block's columns
    values: _Bags  # one for each query, of all its blocks' positions

    def per_query(self, reduction: str, figures: Tensor) -> Tensor:
        return torch.segment_reduce(figures, reduction, offsets=self.bounds, unsafe=True)


class BagAttention(FusedAttention):
    """Both products as weighted sums of rows, which `embedding_bag` computes at the speed of memory.

    On a CPU the fused kernel takes twice as long for so few queries, and pads every row to the longest.
    """

    def __init__(self, sources: Tensor | None = None) -> None:
        super().__init__(sources)
        self._reads: dict[tuple[Tensor, torch.Size, torch.Size], _Reads] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        layer_kind = (mask, query.shape, values.shape)
        if layer_kind not in self._reads:
            self._reads[layer_kind] = self._plan(mask, query.shape, stored_blocks=values.shape[2])
        reads = self._reads[layer_kind]
        dim = query.shape[-1]
        products = reads.keys.weighted_sums(keys.mT, query.reshape(-1, dim).index_select(0, reads.queries))
        scores = torch.add(reads.mask, products, alpha=scale or dim**-0.5, out=products)
        # A softmax over all of a query's blocks.
        peaks = reads.per_query("max", scores.amax(dim=1, keepdim=True))
        weights = scores.sub_(peaks.index_select(0, reads.queries)).exp_()
        mass = reads.per_query("sum", weights.sum(dim=1, keepdim=True))
        return reads.values.weighted_sums(values, weights).div_(mass).view(query.shape)

    def _plan(self, mask: Tensor, query_shape: torch.Size, stored_blocks: int) -> _Reads:
        count, heads, queries, dim = query_shape
        by_block = mask.view(count, -1, BLOCK)
        is_seen = (by_block.amax(dim=-1) == 0)[:, None, None].expand(-1, heads, queries, -1)
        row, head, query, block = is_seen.nonzero(as_tuple=True)
        source = row if self._sources is None else self._sources[row, block]
        places = ((source * heads + head) * stored_blocks + block).int()
        bounds = F.pad(is_seen.sum(dim=-1).flatten().cumsum(0, dtype=torch.int32), (1, 0))
        return _Reads(
            queries=(row * heads + head) * queries + query,
            bounds=bounds,
            mask=by_block[row, block],
            keys=_Bags(_table_rows(places, dim), torch.arange(len(places) + 1, dtype=torch.int32) * dim),
            values=_Bags(_table_rows(places, BLOCK), bounds * BLOCK),
        )

    @staticmethod
    def key_store(store: Tensor) -> Tensor:
        return store.view(store.mT.shape).mT


def _table_rows(blocks: Tensor, rows_per_block: int) -> Tensor:
    return (blocks[:, None] * rows_per_block + torch.arange(rows_per_block, dtype=torch.int32)).flatten()


def kernel_for(states: Tensor) -> type[FusedAttention]:
    return BagAttention if states.is_cpu and states.dtype == torch.float32 else FusedAttention
