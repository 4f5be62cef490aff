"""Decoding with flash attention: each row reads only its own keys, and no shape depends on a position."""

import numpy as np
import torch
from torch import Tensor

from grpocli.inference.decoding.graphs import Graphs
from grpocli.inference.decoding.kv_cache import KVCache, Prefill
from grpocli.model.decoder import Policy

_FEWEST_ROWS = 16  # fewer would take as long, since reading the weights is most of it
_MOST_SEQUENCES = 65_535  # CUDA's limit for that axis of the kernel's grid


class FlashCache(KVCache):
    """A KV cache that decodes with flash attention, in steps that a CUDA graph can replay."""

    def __init__(self, policy: Policy, like: Prefill, rows: int, width: int, *, graphs: bool) -> None:
        super().__init__(policy, like, rows, width)
        self._inputs = like.slots.new_zeros(3, rows)  # tokens, their places in the cache, and rotary positions
        self._graphs = Graphs() if graphs else None

    @staticmethod
    def most_rows(like: Prefill) -> int:
        return _MOST_SEQUENCES // max(states.shape[1] for states in like.states)

    def decode(self, newest: np.ndarray) -> Tensor:
        """The next call may overwrite the result."""
        count, inputs = newest.shape[1], self._with_rotary_positions(newest)
        size = min(_rounded_up(count), self._inputs.shape[1])
        # The rows that pad it are free, so what they write is never read.
        self._inputs[:, :size] = torch.from_numpy(np.pad(inputs, [(0, 0), (0, size - count)]))
        hidden = self._graphs(self._step, size) if self._graphs else self._step(size)
        return hidden[:count]

    def _step(self, size: int) -> Tensor:
        token_ids, at, positions = self._inputs[:, :size]
        write = self._writer(at)
        attention = FlashAttention(at)

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            keys, values = write(layer, key, value)
            return attention(query, keys[:size].flatten(2, 3), values[:size].flatten(2, 3), scale, window)

        return self._policy.run_packed(token_ids, positions, attend)


def _rounded_up(rows: int) -> int:
    """A power of two, so that few graphs serve."""
    return max(_FEWEST_ROWS, 1 << (rows - 1).bit_length())


class FlashAttention:
    """Attention for one decoding step. Each key head of each row poses as a sequence, so the stores stay in place."""

    def __init__(self, positions: Tensor) -> None:
        self._positions = positions
        self._bounds: dict[tuple[int, int], tuple[Tensor, Tensor, Tensor]] = {}

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float | None, window: int | None) -> Tensor:
        """`query` and the result are [rows, heads, dim]; `keys` and `values` are [rows, key heads, width, dim]."""
        rows, key_heads, width, dim = keys.shape
        if (key_heads, width) not in self._bounds:
            starts = torch.arange(rows * key_heads + 1, dtype=torch.int32, device=query.device)
            lengths = (self._positions + 1).int().repeat_interleave(key_heads)
            self._bounds[key_heads, width] = starts, starts * width, lengths
        query_starts, key_starts, lengths = self._bounds[key_heads, width]
        # torch 2.11's varlen_attn passes on neither the lengths nor grouped heads.
        output, *_ = torch.ops.aten._flash_attention_forward(
            query.reshape(rows * key_heads, -1, dim).contiguous(),
            keys.view(-1, 1, dim),
            values.view(-1, 1, dim),
            query_starts,
            key_starts,
            max_q=1,
            max_k=width,
            dropout_p=0.0,
            is_causal=False,
            return_debug_mask=False,
            scale=scale,
            window_size_left=window - 1 if window else -1,
            window_size_right=0 if window else -1,
            seqused_k=lengths,
        )
        return output.reshape(query.shape)
