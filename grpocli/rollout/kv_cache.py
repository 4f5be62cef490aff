"""The torch sampler's forward passes, and the preallocated keys and values that they share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from grpocli.model.attention import SegmentAttention, causal_mask
from grpocli.model.decoder import Policy
from grpocli.model.layout import lay_out
from grpocli.records import TokenIds


@dataclass(frozen=True, eq=False)
class Prefill:
    """One prompt's share of a packed forward pass."""

    hidden: Tensor  # [dim], which predicts the first token
    states: list[Tensor]  # the whole pack's keys and values, alternating by layer: [tokens, heads, dim]
    slots: Tensor  # this prompt's tokens among those


def prefill(policy: Policy, prompts: Sequence[TokenIds]) -> list[Prefill]:
    layout = lay_out(prompts)
    attention = SegmentAttention(layout, policy.model.device, flash=policy.path.flash)
    states: list[Tensor] = []

    def attend(
        layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        states.extend((key, value))
        return attention(layer, query, key, value, scale, window)

    hidden = policy.run_packed(policy.tensor(layout.token_ids), policy.tensor(layout.positions), attend)
    return [Prefill(hidden[path[-1]], states, policy.tensor(path)) for path in layout.paths]


class KVCache:
    """The rows in use are always the first ones, so a decoding step reads a slice and copies nothing."""

    def __init__(self, policy: Policy, like: Prefill, rows: int, width: int) -> None:
        self._policy = policy
        # Zeros, since a masked NaN would still spread.
        self._stores = [each.new_zeros(rows, each.shape[1], width, each.shape[2]) for each in like.states]

    def load(self, rows: slice, prompt: Prefill) -> None:
        for store, states in zip(self._stores, prompt.states, strict=True):
            store[rows, :, : len(prompt.slots)] = states.index_select(0, prompt.slots).transpose(0, 1)

    def move(self, sources: list[int], destinations: list[int], length: int) -> None:
        from_rows, to_rows = torch.tensor([sources, destinations], device=self._stores[0].device)
        for store in self._stores:
            store[to_rows, :, :length] = store[from_rows, :, :length]

    def decode(self, tokens: list[int], positions: list[int]) -> Tensor:
        """Feed one token to each of the first rows, and return their hidden states: [rows, dim]."""
        count, length = len(tokens), max(positions) + 1
        token_ids, at, rows = torch.tensor([tokens, positions, range(count)], device=self._stores[0].device)
        masks: dict[int | None, Tensor] = {}

        def attend(
            layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
        ) -> Tensor:
            keys, values = self._stores[2 * layer], self._stores[2 * layer + 1]
            keys[rows, :, at], values[rows, :, at] = key, value
            if window not in masks:
                masks[window] = causal_mask(at, length, window, query.dtype)[:, None, None]
            # Query heads that share a key head pose as several queries, so its keys are read once.
            grouped = query.reshape(count, key.shape[1], -1, query.shape[2])
            output = F.scaled_dot_product_attention(
                grouped, keys[:count, :, :length], values[:count, :, :length], masks[window], scale=scale
            )
            return output.flatten(1, 2)

        return self._policy.run_packed(token_ids, at, attend)
