"""Decide at start-up which parts of the fast path are exact for a model.

Packing is silently wrong for recurrent or convolutional layers, and our attention and head know nothing of
soft-capping or logit scaling. So the config is read for such features, and the rest is compared with the
model's stock forward.
"""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from grpocli.errors import first_line
from grpocli.model.attention import IMPLEMENTATION, SegmentAttention
from grpocli.model.decoder import Decoder, Path
from grpocli.model.layout import lay_out
from grpocli.records import TokenIds

log = logging.getLogger(__name__)

_ATTENTION_FEATURES = ("attn_logit_softcapping", "attention_chunk_size", "alibi", "window_size", "index_topk")
_HEAD_FEATURES = ("final_logit_softcapping", "logits_soft_cap", "logit_scale", "logits_scaling")
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}  # relative


@torch.no_grad()
def choose_path(decoder: Decoder, role: str, *, flash: bool, longest: int) -> None:
    """Set `decoder.path`, with a note if it is not the fastest. `longest` bounds every sequence's length."""
    model = decoder.model
    sequences = _probe_sequences(model)
    head_problem = _head_problem(decoder, sequences[0])
    problem = head_problem or _config_problem(model)
    if problem is None:
        stock_name = model.config._attn_implementation
        stock = [model.base_model(input_ids=decoder.tensor(ids)[None]).last_hidden_state[0] for ids in sequences]
        model.set_attn_implementation(IMPLEMENTATION)
        flash = flash and model.device.type == "cuda" and model.dtype != torch.float32
        if flash and (flash_problem := _packing_problem(decoder, sequences, stock, True, longest)):
            log.info(f"The {role} does without flash attention: {flash_problem}.")
            flash = False
        problem = _packing_problem(decoder, sequences, stock, flash, longest)
        if problem:
            model.set_attn_implementation(stock_name)
    decoder.path = Path(packed=problem is None, flash=problem is None and flash, chunked_head=head_problem is None)
    if problem:
        log.info(f"The {role} falls back to stock attention, which is slower: {problem}.")


def _probe_sequences(model: Any) -> list[TokenIds]:
    """Two responses that share a prompt, and a sequence apart."""
    ids = np.random.default_rng(0).integers(model.get_input_embeddings().num_embeddings, size=32, dtype=np.int32)
    return [ids[:14], np.concatenate([ids[:6], ids[14:23]]), ids[23:]]


def _differs(ours: Tensor, stock: Tensor) -> bool:
    error = (ours.float() - stock.float()).norm() / stock.float().norm()
    return not error <= _TOLERANCE[ours.dtype]


def _named_feature(config: Any, features: Sequence[str]) -> str | None:
    return next((f"its config sets {name}" for name in features if getattr(config, name, None) not in (None, 0)), None)


def _head_problem(decoder: Decoder, ids: TokenIds) -> str | None:
    model = decoder.model
    if model.base_model is model:
        return None  # a bare backbone has no head
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear):
        return "its head is not a plain linear layer"
    inputs = decoder.tensor(ids)[None]
    if _differs(head(model.base_model(input_ids=inputs).last_hidden_state), model(input_ids=inputs).logits):
        return "it transforms its logits"
    return _named_feature(model.config.get_text_config(), _HEAD_FEATURES)


def _config_problem(model: Any) -> str | None:
    config = model.config.get_text_config()
    if not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    if unusual := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(unusual))} layers"
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return "it has convolutional layers"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its rotary embedding changes with the batch's length"
    return _named_feature(config, _ATTENTION_FEATURES)


def _packing_problem(
    decoder: Decoder, sequences: list[TokenIds], stock: list[Tensor], flash: bool, longest: int
) -> str | None:
    layout = lay_out(sequences)
    attention = SegmentAttention(layout, decoder.model.device, flash=flash)
    calls: list[tuple[int, int | None]] = []

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: Any, window: int | None) -> Tensor:
        calls.append((layer, window))
        return attention(layer, query, key, value, scale, window)

    try:
        hidden = decoder.run_packed(decoder.tensor(layout.token_ids), decoder.tensor(layout.positions), attend)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        return f"packing it raised {first_line(error)}"
    config = decoder.model.config.get_text_config()
    if [layer for layer, _ in calls] != list(range(config.num_hidden_layers)):
        return "not every layer is one attention layer"
    # The probe is too short to notice a window that only the stock mask applies.
    has_window = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if has_window and (getattr(config, "sliding_window", None) or longest) < longest and not any(w for _, w in calls):
        return "its sliding window does not reach the attention function"
    if any(_differs(hidden[decoder.tensor(path)], each) for path, each in zip(layout.paths, stock, strict=True)):
        return "its packed output differs from its stock output"
    return None
