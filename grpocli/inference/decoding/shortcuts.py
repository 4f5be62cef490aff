"""Forms of a model's layers that make fewer calls, which it runs on a CPU while the torch sampler is awake.

With a few rows, a call costs about as much as its arithmetic. A form replaces the model's own code only where the two
agree on a trial. On a GPU the sampler's CUDA graphs make calls free, and copies of the weights would be dear.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from grpocli.model.compiler import Tensors, differs
from grpocli.model.decoder import Policy
from grpocli.model.fusion import forward_with_rotary, is_rms_norm, rotary_function
from grpocli.model.kernels import TunedLinear, prepacked_linear

Forwards = dict[nn.Module, Callable[..., Any]]

_SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


@contextmanager
def taking_shortcuts(policy: Policy) -> Iterator[None]:
    """They copy weights, so leave this before the weights change."""
    forwards = _shortcuts(policy) if policy.model.device.type == "cpu" else {}
    replaced = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, earlier in replaced.items():
            del module.forward
            if earlier is not None:  # a compiled one
                module.forward = earlier


@torch.no_grad()
def _shortcuts(policy: Policy) -> Forwards:
    forwards: Forwards = {}
    rotation = _Rotation()
    # A vision tower is left as it is, so that a picture's features are the same in the sampler and the learner.
    for module in (*policy.backbone.modules(), *policy.model.get_output_embeddings().modules()):  # parents come first
        if module in forwards:
            continue
        if _is_tuned_linear(module):
            forwards[module] = prepacked_linear(module.weight, module.bias)
        elif is_rms_norm(module) and (norm := _norm_in_one_call(module)):
            forwards[module] = norm
        elif (stock := rotary_function(module)) and _rotates_halves(stock):
            forwards[module] = forward_with_rotary(module, partial(rotation, stock))
        for names in _SAME_INPUT:
            forwards |= _joined([getattr(module, name, None) for name in names])
    return forwards


def _is_tuned_linear(module: Any) -> TypeGuard[TunedLinear]:
    return isinstance(module, TunedLinear) and "forward" not in vars(module)


def _joined(layers: Sequence[Any]) -> Forwards:
    """Nothing unless all are plain linear layers over one width, and one at least is worth tuning."""
    layers = [getattr(each, "base_layer", each) for each in layers]  # under LoRA
    if not all(type(each) in (nn.Linear, TunedLinear) for each in layers) or not any(map(_is_tuned_linear, layers)):
        return {}
    if len({each.in_features for each in layers}) > 1:
        return {}
    joined = _JoinedProjections(layers)
    return {layer: partial(joined.output, index) for index, layer in enumerate(layers)}


class _JoinedProjections:
    """Linear layers that read the same input, as one product. The first that is called computes it for all."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._widths = [each.out_features for each in layers]
        biases = [each.weight.new_zeros(each.out_features) if each.bias is None else each.bias for each in layers]
        bias = torch.cat(biases) if any(each.bias is not None for each in layers) else None
        self._linear = prepacked_linear(torch.cat([each.weight for each in layers]), bias)
        self._unclaimed: dict[int, tuple[Tensor, Tensor]] = {}  # by layer: the input, and its output

    def output(self, layer: int, inputs: Tensor) -> Tensor:
        if layer not in self._unclaimed or self._unclaimed[layer][0] is not inputs:
            outputs = self._linear(inputs).split(self._widths, dim=-1)
            self._unclaimed = {index: (inputs, each.contiguous()) for index, each in enumerate(outputs)}
        return self._unclaimed.pop(layer)[1]


def _norm_in_one_call(norm: Any) -> Callable[[Tensor], Tensor] | None:
    """Only in float32, since families round to half precision at different points."""
    epsilon = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)
    if epsilon is None or norm.weight.dtype != torch.float32:
        return None
    # The small row shows where the epsilon goes.
    trial = _pattern(2, len(norm.weight)) * torch.tensor([[1.0], [epsilon**0.5]])
    own = type(norm).forward(norm, trial)
    for weight in (norm.weight, 1 + norm.weight):  # Gemma stores the second
        shortcut = partial(F.rms_norm, normalized_shape=weight.shape, weight=weight, eps=epsilon)
        if not differs(shortcut(trial), own, torch.float32):
            return shortcut
    return None


class _Rotation:
    """The rotary embedding that pairs each half of a head with the other, in three calls for each of its inputs."""

    def __init__(self) -> None:
        self._for_sines: Tensor | None = None
        self._cosines = self._signed_sines = torch.empty(0)

    def __call__(self, stock: Callable[..., Tensors], *args: Any, **kwargs: Any) -> Tensors:
        """The usual call has queries and keys [batch, heads, tokens, dim], then cosines and sines for the whole dim."""
        if kwargs or [getattr(each, "ndim", None) for each in args] != [4, 4, 3, 3]:
            return stock(*args, **kwargs)
        query, key, cosines, sines = args
        if sines.shape[-1] != query.shape[-1] or {query.dtype, sines.dtype} != {torch.float32}:
            return stock(*args)
        half = sines.shape[-1] // 2
        if sines is not self._for_sines:  # layers share them
            self._for_sines, self._cosines = sines, cosines.unsqueeze(1)
            self._signed_sines = torch.cat([-sines[..., :half], sines[..., half:]], dim=-1).unsqueeze(1)
        return tuple((each * self._cosines).addcmul_(each.roll(half, -1), self._signed_sines) for each in (query, key))


@cache
def _rotates_halves(stock: Callable[..., Tensors]) -> bool:
    """Some families pair neighbours instead, and some have other arguments."""
    query, key, angles = _pattern(1, 2, 3, 8), _pattern(1, 1, 3, 8), _pattern(1, 3, 4).repeat(1, 1, 2)
    inputs = query, key, angles.cos(), angles.sin()
    try:
        own = stock(*inputs)
    except (IndexError, RuntimeError, TypeError, ValueError):
        return False
    return not any(differs(*pair, torch.float32) for pair in zip(_Rotation()(stock, *inputs), own, strict=True))


def _pattern(*shape: int) -> Tensor:
    """Fixed values for a trial. Random ones would move the run's random stream."""
    return torch.arange(1, 1 + torch.Size(shape).numel()).sin().view(shape)
