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
from grpocli.model.compiler import Compiler, differs
from grpocli.model.decoder import Decoder, FastPath, Policy
from grpocli.model.fusion import fuse
from grpocli.model.layout import lay_out
from grpocli.records import TokenIds
from grpocli.trajectory import Trajectory

log = logging.getLogger(__name__)

_ATTENTION_FEATURES = ("attn_logit_softcapping", "attention_chunk_size", "alibi", "window_size", "index_topk")
_HEAD_FEATURES = ("final_logit_softcapping", "logits_soft_cap", "logit_scale", "logits_scaling")


@torch.no_grad()
def choose_path(decoder: Decoder, role: str, *, flash: bool, longest: int) -> None:
    """Set `decoder.path`, with a note if it is not the fastest. `longest` bounds every sequence's length."""
    model, backbone = decoder.model, decoder.backbone
    sequences = _probe_sequences(model)
    head_problem = _head_problem(decoder, sequences[0])
    problem = head_problem or packing_obstacle(backbone)
    if problem is None:
        stock_name = backbone.config._attn_implementation
        stock = [backbone(input_ids=decoder.tensor(ids)[None]).last_hidden_state[0] for ids in sequences]
        backbone.set_attn_implementation(IMPLEMENTATION)
        flash = flash and model.device.type != "cpu" and model.dtype != torch.float32
        if flash and (flash_problem := _packing_problem(decoder, sequences, stock, True, longest)):
            log.info(f"The {role} does without flash attention: {flash_problem}.")
            flash = False
        problem = _packing_problem(decoder, sequences, stock, flash, longest)
        if problem:
            backbone.set_attn_implementation(stock_name)
    decoder.path = FastPath(packed=problem is None, flash=problem is None and flash, chunked_head=head_problem is None)
    if problem:
        log.info(f"The {role} falls back to stock attention, which is slower: {problem}.")


@torch.no_grad()
def choose_kernels(decoder: Decoder, role: str) -> None:
    """Fuse what compiles and then matches the plain path, forward and backward. A note names the rest."""
    samples = [Trajectory.made_up(ids[:2], ids[2:]) for ids in _probe_sequences(decoder.model)]
    plain, _ = decoder.hidden_states(samples)
    compiler = Compiler()
    fused_modules = fuse(decoder.backbone, compiler)
    try:
        differing = differs(decoder.hidden_states(samples)[0], plain, plain.dtype)
        problem = "its fused output differs from its plain output" if differing else None
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        problem = f"fusing it raised {first_line(error)}"
    decoder.compiler = compiler
    if isinstance(decoder, Policy) and decoder.path.chunked_head:
        _try_head(decoder, plain)
    compiler.is_trying = False
    if problem:
        compiler.problems = {"layers": problem}
    if problem or not compiler.passed:
        for module in fused_modules:
            del module.forward
    if not compiler.passed:
        decoder.compiler = None
    for reason in dict.fromkeys(compiler.problems.values()):
        parts = [name.replace("_", " ") for name, each in compiler.problems.items() if each == reason]
        log.info(f"The {role} runs its {', '.join(parts)} uncompiled, which is slower: {reason}.")


@torch.enable_grad()
def _try_head(policy: Policy, hidden: Tensor) -> None:
    hidden = hidden.clone().requires_grad_()
    logprobs, _ = policy.score(hidden, policy.tensor(np.arange(len(hidden))), temperature=0.7)
    torch.autograd.grad(logprobs.sum(), hidden)


def _probe_sequences(model: Any) -> list[TokenIds]:
    """Two responses that share a prompt, and a sequence apart."""
    ids = np.random.default_rng(0).integers(model.get_input_embeddings().num_embeddings, size=32, dtype=np.int32)
    return [ids[:14], np.concatenate([ids[:6], ids[14:23]]), ids[23:]]


def _named_feature(config: Any, features: Sequence[str]) -> str | None:
    return next((f"its config sets {name}" for name in features if getattr(config, name, None) not in (None, 0)), None)


def _head_problem(decoder: Decoder, ids: TokenIds) -> str | None:
    model = decoder.model
    if decoder.backbone is model:
        return None  # a bare backbone has no head
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Linear):
        return "its head is not a plain linear layer"
    inputs = decoder.tensor(ids)[None]
    hidden = decoder.backbone(input_ids=inputs).last_hidden_state
    if differs(head(hidden), model(input_ids=inputs).logits, hidden.dtype):
        return "it transforms its logits"
    return head_feature(model)


def head_feature(model: Any) -> str | None:
    """What the config says that the model does to its logits, if anything."""
    return _named_feature(model.config.get_text_config(), _HEAD_FEATURES)


def packing_obstacle(model: Any) -> str | None:
    """Why this backbone cannot run on packed rows, as far as its config and its modules show."""
    config = model.config.get_text_config()
    if not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    if unusual := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(unusual))} layers"
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):
        return "it has convolutional layers"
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
    packed = [hidden[decoder.tensor(path)] for path in layout.paths]
    if any(differs(ours, theirs, hidden.dtype) for ours, theirs in zip(packed, stock, strict=True)):
        return "its packed output differs from its stock output"
    return None
