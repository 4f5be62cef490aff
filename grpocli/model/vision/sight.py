"""Put pictures into one forward pass: their features, their rotary positions, and their attention.

Slots are known from the prompt and never looked for by id, so a placeholder that the model samples is a plain token.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpocli.model.attention import Attend
from grpocli.model.layout import Slots
from grpocli.model.vision.tower import Tower
from grpocli.records import ModelInput, TokenIds


class Sight:
    """The pictures of these inputs, each of which stands once in a table of features.

    In `sequences`, a slot that takes row n of the table has the id -1 - n. So two sequences begin alike only as far
    as the model reads the same in both.
    """

    def __init__(self, tower: Tower, inputs: Sequence[ModelInput]) -> None:
        self._tower, self._inputs = tower, inputs
        distinct = {shown.key: shown for each in inputs for shown in each.pictures}
        self._table = torch.cat([tower.features(shown) for shown in distinct.values()], dim=1)
        sizes = [len(shown.slots) for shown in distinct.values()]
        self._first_rows = dict(zip(distinct, np.cumsum([0, *sizes]).tolist(), strict=False))
        self.sequences = [self._with_rows(each) for each in inputs]

    @contextmanager
    def arguments(self, embeddings: nn.Module, token_ids: Tensor, paths: Sequence[Slots]) -> Iterator[dict[str, Any]]:
        """For the text backbone. `token_ids` are [rows, width], and `paths` say where `sequences` lie among them.

        A hook puts the features in, so that modules run in one order with or without pictures, as ZeRO-3 needs.
        """
        is_slot = token_ids < 0
        first, *deeper = self._table.to(token_ids.device)[:, -1 - token_ids[is_slot]]
        arguments: dict[str, Any] = {"input_ids": token_ids.clamp(min=0)}
        if deeper:
            arguments |= {"visual_pos_masks": is_slot, "deepstack_visual_embeds": deeper}
        if any(shown.grid for each in self._inputs for shown in each.pictures):
            positions = np.zeros((3, token_ids.numel()), np.int64)
            for each, path in zip(self._inputs, paths, strict=True):
                positions[:, path] = rotary_positions(each)
            arguments["position_ids"] = torch.from_numpy(positions).view(3, *token_ids.shape).to(token_ids.device)
        with embeddings.register_forward_hook(lambda _, __, words: words.index_put((is_slot,), first.to(words.dtype))):
            yield arguments

    def attention(self, causal: Attend, paths: Sequence[Slots]) -> Attend:
        """For a packed row."""
        if not self._tower.attends_both_ways:
            return causal
        # By its first slot, each picture's own slots and all that precede them.
        spans = {
            path[shown.slots[0]]: (len(shown.slots), path[: shown.slots[-1] + 1])
            for each, path in zip(self._inputs, paths, strict=True)
            for shown in each.pictures
        }
        return _BothWaysInPictures(causal, [(count, torch.from_numpy(seen)) for count, seen in spans.values()])

    def _with_rows(self, sequence: ModelInput) -> TokenIds:
        token_ids = sequence.token_ids.copy()
        for shown in sequence.pictures:
            token_ids[shown.slots] = -1 - self._first_rows[shown.key] - np.arange(len(shown.slots))
        return token_ids


def rotary_positions(sequence: ModelInput) -> Slots:
    """Qwen's M-RoPE: [time, row, column] for each token. Text goes on from the largest position before it."""
    positions = np.tile(np.arange(len(sequence.token_ids)), (3, 1))
    for shown in sequence.pictures:
        assert shown.grid is not None
        start = positions[0, shown.slots[0]]
        positions[:, shown.slots] = start + np.indices((1, *shown.grid)).reshape(3, -1)
        positions[:, shown.slots[-1] + 1 :] += shown.position_shift
    return positions


class _BothWaysInPictures:
    """Gemma 3's attention, in which a picture's tokens also see its later ones. Their causal output is replaced."""

    def __init__(self, causal: Attend, spans: list[tuple[int, Tensor]]) -> None:
        self._causal, self._spans = causal, spans

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        if self._spans[0][1].device != query.device:
            self._spans = [(count, seen.to(query.device)) for count, seen in self._spans]
        outputs = []
        for count, seen in self._spans:
            parts = (query, seen[-count:]), (key, seen), (value, seen)
            queries, keys, values = (states.index_select(0, slots).transpose(0, 1)[None] for states, slots in parts)
            positions = torch.arange(len(seen), device=query.device)
            in_window = positions > positions[-count:, None] - window if window and window < len(seen) else None
            output = F.scaled_dot_product_attention(queries, keys, values, in_window, scale=scale, enable_gqa=True)
            outputs.append(output.squeeze(0).transpose(0, 1))
        slots = torch.cat([seen[-count:] for count, seen in self._spans])
        return self._causal(layer, query, key, value, scale, window).index_copy(0, slots, torch.cat(outputs))
