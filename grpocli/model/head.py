"""Log-probs from hidden states a slice of the vocabulary at a time, so that memory never holds all the logits.

Slicing the vocabulary, and not the tokens, reads the weight once and writes each row of its gradient once.
"""

from typing import Any

import torch
from torch import Tensor

from grpocli.model.kernels import linear, weight_gradient

LOGITS_PER_CHUNK = {"cpu": 2**21, "cuda": 2**27}
# Exponentials up to this many are kept for backward; the rest are computed again.
KEPT_EXPONENTIALS = 2**26


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk: slice, temperature: float) -> Tensor:
    logits = linear(hidden, weight[chunk], None if bias is None else bias[chunk]).float()
    return logits if temperature == 1 else logits.div_(temperature)


def _locate(targets: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
    """Each target's column in the chunk, and whether it lies in the chunk at all."""
    nearest = targets.clamp(chunk.start, chunk.stop - 1)
    return nearest - chunk.start, nearest == targets


class _ChunkedHead(torch.autograd.Function):
    """Every per-token tensor in here is a column, [tokens, 1]."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float, keep: int
    ) -> tuple[Tensor, Tensor]:
        size, width = len(weight), max(1, LOGITS_PER_CHUNK[hidden.device.type] // len(hidden))
        ctx.chunks = [slice(start, min(start + width, size)) for start in range(0, size, width)]
        ctx.temperature, ctx.kept = temperature, {}
        # Of the logits z so far: the largest, Σ exp(z - peak), and Σ exp(z - peak) (z - peak).
        peak = torch.full_like(targets, torch.finfo(torch.float32).min / 2, dtype=torch.float32)
        mass, moment, target_logit = (torch.zeros_like(peak) for _ in range(3))
        for chunk in ctx.chunks:
            logits = _logits(hidden, weight, bias, chunk, temperature)
            columns, inside = _locate(targets, chunk)
            target_logit = torch.where(inside, logits.gather(1, columns), target_logit)
            previous, peak = peak, torch.maximum(peak, logits.amax(dim=1, keepdim=True))
            exponentials, decay = logits.sub_(peak).exp(), (previous - peak).exp()
            moment = decay * (moment + mass * (previous - peak)) + logits.mul_(exponentials).sum(dim=1, keepdim=True)
            mass = decay * mass + exponentials.sum(dim=1, keepdim=True)
            if (keep := keep - exponentials.numel()) >= 0:
                ctx.kept[chunk.start] = exponentials, peak
        ctx.save_for_backward(hidden, weight, bias, targets, peak, mass)
        entropy = mass.log() - moment / mass
        ctx.mark_non_differentiable(entropy)
        return target_logit - peak - mass.log(), entropy

    @staticmethod
    def backward(ctx: Any, logprob_grad: Tensor, _entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, peak, mass = ctx.saved_tensors
        _, for_weight, for_bias, *_ = ctx.needs_input_grad
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if for_weight else None
        bias_grad = torch.empty_like(bias) if for_bias else None
        # d log p(target) / d logits = (one-hot - p) / temperature
        scale = logprob_grad / ctx.temperature
        for chunk in ctx.chunks:
            exponentials, shift = ctx.kept.pop(chunk.start, (None, peak))
            if exponentials is None:
                exponentials = _logits(hidden, weight, bias, chunk, ctx.temperature).sub_(peak).exp_()
            columns, inside = _locate(targets, chunk)
            logits_grad = exponentials.mul_(-scale * (shift - peak).exp() / mass)
            logits_grad = logits_grad.scatter_add_(1, columns, scale * inside).to(weight.dtype)
            hidden_grad += linear(logits_grad, weight[chunk].T)
            if weight_grad is not None:
                weight_grad[chunk] = weight_gradient(logits_grad, hidden)
            if bias_grad is not None:
                bias_grad[chunk] = logits_grad.sum(dim=0)
        return hidden_grad, weight_grad, bias_grad, None, None, None


def target_logprobs(hidden: Tensor, head: Any, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Float32 log-probs of `targets`, and entropies, both [tokens]; `hidden` is [tokens, dim]."""
    keep = KEPT_EXPONENTIALS if torch.is_grad_enabled() else 0
    logprobs, entropy = _ChunkedHead.apply(hidden, head.weight, head.bias, targets[:, None], temperature, keep)
    return logprobs.squeeze(1), entropy.squeeze(1)
