"""Log-probs from hidden states a slice of the vocabulary at a time, so that memory never holds all the logits.

Slicing the vocabulary, and not the tokens, reads the weight once and writes each row of its gradient once.
Every per-token tensor in here is a column, [tokens, 1].
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from grpocli.model.compiler import Compiler, Tensors
from grpocli.model.kept import without_the_rest
from grpocli.model.kernels import add_input_gradient, linear, write_weight_gradient

LOGITS_PER_CHUNK = {"cpu": 2**21, "cuda": 2**27}
# Unless the plan has room for all, exponentials up to this many are kept for backward and the rest computed again.
KEPT_EXPONENTIALS = 2**26
# Compiled kernels are made for one width, whatever the pack's size.
_COMPILED_WIDTH = {"cpu": 2048, "cuda": 8192}


def float32_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, without rounding the result to half precision."""
    if hidden.is_cpu or torch.is_grad_enabled():
        logits = F.linear(hidden.float(), weight.float())
    else:  # tensor cores sum in float32 anyway, so this costs no more than the plain product
        logits = torch.mm(hidden.reshape(-1, hidden.shape[-1]), weight.T, out_dtype=torch.float32)
        logits = logits.unflatten(0, hidden.shape[:-1])
    return logits if bias is None else logits + bias


def use_float32_logits(head: Any) -> None:
    """For the callers of the head itself: the torch sampler, and models that transform their logits."""
    head.forward = lambda hidden: float32_logits(hidden, head.weight, head.bias)


def chunk_width(tokens: int, device_type: str, *, compiled: bool) -> int:
    """A multiple of 8 at least, or cuBLAS would take its slow kernels for unaligned matrices."""
    if compiled:
        return _COMPILED_WIDTH[device_type]
    width = LOGITS_PER_CHUNK[device_type] // tokens
    return max(8, width - width % (64 if width >= 64 else 8))


def _shifted(logits: Tensor, inverse_temperature: Tensor, peak: Tensor) -> Tensor:
    """z - peak in float32, where z = logits / temperature and `inverse_temperature` is 1 / temperature."""
    return torch.addcmul(-peak, logits, inverse_temperature)


def _inside(columns: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The nearest column within the chunk, and whether that is the target's own."""
    nearest = columns.clamp(0, width - 1)
    return nearest, nearest == columns


def _fold(logits: Tensor, columns: Tensor, inverse_temperature: Tensor, *running: Tensor) -> Tensors:
    """Add a chunk to the running figures, and return those followed by the chunk's exponentials.

    They are the largest z, Σ exp(z - peak), Σ exp(z - peak) (z - peak), and the target's z.
    """
    previous_peak, mass, moment, target = running
    nearest, is_target = _inside(columns, logits.shape[1])
    target = torch.where(is_target, logits.gather(1, nearest).float() * inverse_temperature, target)
    peak = torch.maximum(previous_peak, logits.amax(dim=1, keepdim=True).float() * inverse_temperature)
    drop = previous_peak - peak
    shifted = _shifted(logits, inverse_temperature, peak)
    exponentials = shifted.exp()
    moment = drop.exp() * (moment + mass * drop) + shifted.mul_(exponentials).sum(dim=1, keepdim=True)
    mass = drop.exp() * mass + exponentials.sum(dim=1, keepdim=True)
    return peak, mass, moment, target, exponentials


def head_sums(*inputs: Tensor) -> Tensors:
    """Compiled, this never writes the exponentials to memory."""
    return _fold(*inputs)[:-1]


def head_gradient(
    logits: Tensor, columns: Tensor, inverse_temperature: Tensor, log_mass: Tensor, scale: Tensor, like: Tensor
) -> Tensors:
    """scale · (one-hot - p), in the precision of `like`."""
    probabilities = _shifted(logits, inverse_temperature, log_mass).exp_()
    is_target = torch.arange(logits.shape[1], device=logits.device) == columns
    return ((probabilities.neg_().add_(is_target) * scale).to(like.dtype),)


def head_gradient_with_entropy(
    logits: Tensor,
    columns: Tensor,
    inverse_temperature: Tensor,
    log_mass: Tensor,
    scale: Tensor,
    entropy: Tensor,
    entropy_scale: Tensor,
    like: Tensor,
) -> Tensors:
    """scale · (one-hot - p) - entropy_scale · p · (log p + H)."""
    logprobs = _shifted(logits, inverse_temperature, log_mass)
    is_target = torch.arange(logits.shape[1], device=logits.device) == columns
    pull = logprobs.exp().mul_(torch.addcmul(scale, entropy_scale, logprobs.add_(entropy)))
    return ((scale * is_target).sub_(pull).to(like.dtype),)


def _plain_gradient(probabilities: Tensor, columns: Tensor, scale: Tensor) -> Tensor:
    """The same in place, with a scatter that saves two passes where nothing is fused."""
    nearest, is_target = _inside(columns, probabilities.shape[1])
    return probabilities.mul_(-scale).scatter_add_(1, nearest, scale * is_target)


@dataclass(frozen=True)
class _Options:
    """How the head computes its logits, and what it keeps for backward."""

    temperature: float
    keep: float  # how many exponentials, or with a compiler logits
    float32: bool
    compiler: Compiler | None
    trains_entropy: bool = False
    kept_ids: Tensor | None = None  # [tokens, k]: the only ones that have any probability

    def chunks(self, hidden: Tensor, size: int) -> list[slice]:
        width = chunk_width(len(hidden), "cpu" if hidden.is_cpu else "cuda", compiled=self.compiler is not None)
        return [slice(start, min(start + width, size)) for start in range(0, size, width)]

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk: slice) -> Tensor:
        product = float32_logits if self.float32 else linear
        logits = product(hidden, weight[chunk], None if bias is None else bias[chunk])
        return logits if self.kept_ids is None else without_the_rest(logits, self.kept_ids - chunk.start)


class _ChunkedHead(torch.autograd.Function):
    """Log-probs and entropies from hidden states, as one operator for autograd."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: _Options
    ) -> tuple[Tensor, Tensor]:
        ctx.options, ctx.kept, room = options, {}, options.keep
        inverse_temperature = hidden.new_full((), 1 / options.temperature, dtype=torch.float32)
        peak = torch.full_like(targets, torch.finfo(torch.float32).min / 2, dtype=torch.float32)
        mass, moment, target = (torch.zeros_like(peak) for _ in range(3))
        for chunk in options.chunks(hidden, len(weight)):
            inputs = (options.logits(hidden, weight, bias, chunk), targets - chunk.start, inverse_temperature)
            if options.compiler:
                peak, mass, moment, target = options.compiler(head_sums, *inputs, peak, mass, moment, target)
                if room:
                    ctx.kept[chunk.start] = inputs[0]
                continue
            peak, mass, moment, target, exponentials = _fold(*inputs, peak, mass, moment, target)
            room -= exponentials.numel()
            if room >= 0:
                ctx.kept[chunk.start] = exponentials, peak
        log_mass = peak + mass.log()
        entropy = mass.log() - moment / mass
        ctx.save_for_backward(hidden, weight, bias, targets, inverse_temperature, log_mass, entropy)
        if not options.trains_entropy:
            ctx.mark_non_differentiable(entropy)
        return target - peak - mass.log(), entropy

    @staticmethod
    def backward(ctx: Any, logprob_grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, inverse_temperature, log_mass, entropy = ctx.saved_tensors
        options, (_, for_weight, for_bias, *_) = ctx.options, ctx.needs_input_grad
        hidden_grad = torch.zeros_like(hidden, dtype=torch.float32)
        weight_grad = torch.empty_like(weight) if for_weight else None
        bias_grad = torch.empty_like(bias) if for_bias else None
        # d log p(target) / d logits = (one-hot - p) / temperature
        scale = (logprob_grad * inverse_temperature).clone(memory_format=torch.contiguous_format)
        for chunk in options.chunks(hidden, len(weight)):
            columns = targets - chunk.start
            if options.trains_entropy:
                entropy_scale = (entropy_grad * inverse_temperature).clone(memory_format=torch.contiguous_format)
                inputs = (options.logits(hidden, weight, bias, chunk), columns, inverse_temperature, log_mass, scale)
                run: Any = options.compiler or operator.call
                (logits_grad,) = run(head_gradient_with_entropy, *inputs, entropy, entropy_scale, weight.new_empty(()))
            elif options.compiler:
                logits = ctx.kept.pop(chunk.start) if ctx.kept else options.logits(hidden, weight, bias, chunk)
                like = weight.new_empty(())
                (logits_grad,) = options.compiler(
                    head_gradient, logits, columns, inverse_temperature, log_mass, scale, like
                )
            elif chunk.start in ctx.kept:
                exponentials, peak = ctx.kept.pop(chunk.start)
                logits_grad = _plain_gradient(exponentials.mul_((peak - log_mass).exp()), columns, scale)
            else:
                probabilities = _shifted(
                    options.logits(hidden, weight, bias, chunk), inverse_temperature, log_mass
                ).exp_()
                logits_grad = _plain_gradient(probabilities, columns, scale)
            logits_grad = logits_grad.to(weight.dtype)
            add_input_gradient(hidden_grad, logits_grad, weight[chunk])
            if weight_grad is not None:
                write_weight_gradient(weight_grad[chunk], logits_grad, hidden)
            if bias_grad is not None:
                bias_grad[chunk] = logits_grad.sum(dim=0)
        return hidden_grad, weight_grad, bias_grad, None, None


def target_logprobs(
    hidden: Tensor,
    head: Any,
    targets: Tensor,
    temperature: float,
    *,
    float32: bool = False,
    compiler: Compiler | None = None,
    trains_entropy: bool = False,
    kept_ids: Tensor | None = None,
    keeps_logits: bool = False,
) -> tuple[Tensor, Tensor]:
    """Float32 log-probs of `targets`, and entropies, both [tokens]; `hidden` is [tokens, dim].

    Without `float32` the logits are first rounded to the model's precision, as transformers' are.
    """
    keeps = torch.is_grad_enabled() and not trains_entropy  # whose gradient needs the log-probs themselves
    room = math.inf if keeps_logits else 0 if compiler else KEPT_EXPONENTIALS
    options = _Options(temperature, room if keeps else 0, float32, compiler, trains_entropy, kept_ids)
    logprobs, entropy = _ChunkedHead.apply(hidden, head.weight, head.bias, targets[:, None], options)
    return logprobs.squeeze(1), entropy.squeeze(1)


def logit_chunks(hidden: Tensor, head: Any, *, float32: bool) -> Iterator[Tensor]:
    options = _Options(1.0, 0, float32, None)
    for chunk in options.chunks(hidden, len(head.weight)):
        yield options.logits(hidden, head.weight, head.bias, chunk)
