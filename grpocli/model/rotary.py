"""Give a longrope model one rotary table for the whole run.

It has a table for short sequences and one for long ones, and transformers chooses by the longest position in each
call. A response that crosses the limit would be sampled under both and trained under one. vLLM chooses once, by the
longest sequence that it may meet, and so do we.
"""

import logging
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

log = logging.getLogger(__name__)


def pin_rotary_table(model: Any, role: str, longest: int) -> None:
    tables = [each for each in model.modules() if "longrope" in str(getattr(each, "rope_type", ""))]
    for table in tables:
        _pin(table, longest)
    limit = tables and tables[0].config.rope_parameters.get("original_max_position_embeddings")
    if limit and longest > limit:
        log.info(
            f"Sequences may pass {limit:,} tokens, so the {role} uses its long rotary table throughout, as vLLM does."
            f" --max_model_len {limit} keeps the short one, which transformers uses up to that length."
        )


def _pin(table: nn.Module, longest: int) -> None:
    stock = table.forward

    def forward(states: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        with_the_longest = F.pad(position_ids, (0, 1), value=longest - 1)
        return tuple(each[..., :-1, :] for each in stock(states, with_the_longest, *args, **kwargs))

    table.forward = forward
