"""Log-probs from hidden states a chunk at a time, so that memory never holds tokens × vocabulary."""

from typing import Any

import torch
from torch import Tensor

from grpocli.model.kernels import linear, weight_gradient

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}
# Probabilities up to this many are kept for backward; the rest are computed again.
KEPT_PROBABILITIES = 2**26


def _log_softmax(hidden: Tensor, weight: Tensor, bias: Tensor | None, temperature: float) -> Tensor:
    logits = linear(hidden, weight, bias).float()
    return (logits if temperature == 1 else logits.div_(temperature)).log_softmax(dim=-1)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float, keep: int
    ) -> tuple[Tensor, Tensor]:
        rows = max(1, LOGITS_PER_CHUNK[hidden.device.type] // len(weight))
        ctx.chunks = [slice(start, start + rows) for start in range(0, len(hidden), rows)]
        ctx.temperature, ctx.kept = temperature, {}
        chosen, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        for chunk in ctx.chunks:
            logprobs = _log_softmax(hidden[chunk], weight, bias, temperature)
            chosen[chunk] = logprobs.gather(1, targets[chunk, None]).squeeze(1)
            probabilities = logprobs.exp()
            entropy[chunk] = -logprobs.mul_(probabilities).sum(dim=-1)
            if (keep := keep - probabilities.numel()) >= 0:
                ctx.kept[chunk.start] = probabilities
        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.mark_non_differentiable(entropy)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, chosen_grad: Tensor, _entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        _, for_weight, for_bias, *_ = ctx.needs_input_grad
        hidden_grad, weight_grad, bias_grad = torch.empty_like(hidden), None, None
        for chunk in ctx.chunks:
            probabilities = ctx.kept.pop(chunk.start, None)
            if probabilities is None:
                probabilities = _log_softmax(hidden[chunk], weight, bias, ctx.temperature).exp_()
            # d log p(target) / d logits = (one-hot - p) / temperature
            scale = chosen_grad[chunk, None] / ctx.temperature
            logits_grad = probabilities.mul_(-scale).scatter_add_(1, targets[chunk, None], scale).to(weight.dtype)
            hidden_grad[chunk] = linear(logits_grad, weight.T)
            if for_weight:
                weight_grad = _accumulate(weight_grad, weight_gradient(logits_grad, hidden[chunk]))
            if for_bias:
                bias_grad = _accumulate(bias_grad, logits_grad.sum(dim=0))
        return hidden_grad, weight_grad, bias_grad, None, None, None


def _accumulate(total: Tensor | None, part: Tensor) -> Tensor:
    return part.float() if total is None else total.add_(part)


def target_logprobs(hidden: Tensor, head: Any, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Float32 log-probs of `targets`, and entropies, both [tokens]; `hidden` is [tokens, dim]."""
    keep = KEPT_PROBABILITIES if torch.is_grad_enabled() else 0
    return _ChunkedHead.apply(hidden, head.weight, head.bias, targets, temperature, keep)
