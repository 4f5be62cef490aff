"""Matrix products through oneDNN, which on some CPUs far outruns the BLAS behind `F.linear`.

The choice depends on what the machine supports and never on a timing, so a resumed run rounds as the first did.
"""

import logging
import platform
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpocli.errors import first_line
from grpocli.model.parts import whole_shape

log = logging.getLogger(__name__)

# Below this a product costs less than oneDNN's set-up for a new shape.
_MIN_WEIGHTS = 2**16


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _prepack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 16)


@cache
def onednn_works() -> bool:
    if platform.machine() not in ("x86_64", "AMD64") or not torch.backends.mkldnn.is_available():
        return False
    inputs = torch.arange(12.0).view(3, 4)
    weight = torch.arange(20.0).view(5, 4)
    try:
        layouts = (weight, weight.T.contiguous().T, _prepack(weight))
        return all(torch.equal(_onednn_linear(inputs, layout), inputs @ weight.T) for layout in layouts)
    except (AttributeError, RuntimeError) as error:
        log.info(f"Using torch's stock matrix products: oneDNN's failed ({first_line(error)}).")
        return False


def _is_tuned(weight: Tensor) -> bool:
    size = whole_shape(weight).numel()
    return weight.is_cpu and weight.dtype == torch.float32 and size >= _MIN_WEIGHTS and onednn_works()


@cache
def _outruns_the_blas() -> bool:
    """With many rows oneDNN leads only by AVX-512, which MKL uses on Intel's processors alone."""
    is_intel = torch.cpu.get_capabilities()["cpu_name"].startswith("Intel")
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and not is_intel


def _trains_with_onednn(weight: Tensor) -> bool:
    return _is_tuned(weight) and _outruns_the_blas()


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` for use outside autograd; `weight` may be a transposed view."""
    return _onednn_linear(inputs, weight, bias) if _trains_with_onednn(weight) else F.linear(inputs, weight, bias)


def weight_gradient(output_grad: Tensor, inputs: Tensor) -> Tensor:
    """[tokens, out] and [tokens, in] to [out, in]."""
    # oneDNN copies a transposed first operand, so the narrower one goes there.
    if _trains_with_onednn(output_grad) and output_grad.shape[1] > 2 * inputs.shape[1]:
        return linear(inputs.T, output_grad.T).T
    return linear(output_grad.T, inputs.T)


def write_weight_gradient(place: Tensor, output_grad: Tensor, inputs: Tensor) -> None:
    """The same, straight into `place` where the kernel allows that."""
    if _trains_with_onednn(output_grad):
        place.copy_(weight_gradient(output_grad, inputs))
    else:
        torch.mm(output_grad.T, inputs, out=place)


def add_input_gradient(total: Tensor, output_grad: Tensor, weight: Tensor) -> None:
    """Adds [tokens, out] times [out, in] to `total`, which may be more precise than they are."""
    if _trains_with_onednn(weight) or total.dtype != weight.dtype:
        total += linear(output_grad, weight.T)
    else:
        total.addmm_(output_grad, weight)


class _Linear(torch.autograd.Function):
    """A linear layer's product and its gradients through oneDNN, as one operator for autograd."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        return (
            linear(output_grad, weight.T) if for_inputs else None,
            weight_gradient(output_grad, inputs) if for_weight else None,
            output_grad.sum(0) if for_bias else None,
        )


class TunedLinear(nn.Linear):
    """A linear layer that uses oneDNN where that is faster."""

    def forward(self, inputs: Tensor) -> Tensor:
        # Reshaped out here: a view made inside a Function could not be changed in place, as some models do.
        output = _Linear.apply(inputs.reshape(-1, self.in_features), self.weight, self.bias)
        return output.view(*inputs.shape[:-1], self.out_features)


def tune_linear_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and _is_tuned(module.weight):
            module.__class__ = TunedLinear


def add_tied_gradients_sparsely(model: Any) -> None:
    """Adds only the rows of a pack's tokens to the head's gradient, in place of a second matrix that is mostly zeros.

    A GPU would add them in no fixed order.
    """
    embeddings = model.get_input_embeddings()
    if embeddings.weight is model.get_output_embeddings().weight and embeddings.weight.is_cpu:
        embeddings.sparse = True


def prepacked_linear(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """A linear layer for a few rows and no gradient. It copies the weight into the layout that it reads fastest."""
    return partial(_onednn_linear, weight=_prepack(weight), bias=bias)
