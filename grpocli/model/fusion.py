"""Route a model's norms, rotary embedding and gated activations through the compiler.

What is compiled is the model's own code for each, so no family's arithmetic is written again here. Matrix products and
attention stay outside, where ZeRO-3's hooks, LoRA and checkpointing expect them.
"""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.func import functional_call

from grpocli.model.compiler import Compiler, Tensors, TokenFunction
from grpocli.model.parts import whole_shape

_ROTARY = "apply_rotary_pos_emb"

# Modules that differ only in their weights share one function, and so one graph.
_functions: dict[tuple[type, str], TokenFunction] = {}


def fuse(backbone: nn.Module, compiler: Compiler) -> list[nn.Module]:
    """Returns the modules that were given a new `forward`; deleting that attribute undoes it."""
    forwards: dict[nn.Module, Callable[..., Any]] = {}
    for module in backbone.modules():
        if is_rms_norm(module):
            forwards[module] = partial(_norm_forward, compiler, _shared(_norm_function, module), module)
        elif activation := _gate_activation(module):
            forwards[activation] = partial(_PendingGate, compiler, _shared(_gate_function, activation))
        elif stock := rotary_function(module):
            forwards[module] = forward_with_rotary(module, partial(_rotate, compiler, stock))
    for module, forward in forwards.items():
        module.forward = forward
    return list(forwards)


def _shared(make: Callable[[nn.Module], TokenFunction], module: nn.Module) -> TokenFunction:
    settings = {name: value for name, value in vars(module).items() if name != "training" and name[0] != "_"}
    key = (type(module), repr(settings))
    if key not in _functions:
        # A copy without the weights or hooks, since ZeRO-3 goes on to change the module itself.
        bare = copy.copy(module)
        nn.Module.__init__(bare)
        _functions[key] = make(bare)
    return _functions[key]


def _rows(states: Tensor) -> Tensor:
    return states.reshape(-1, states.shape[-1])


def is_rms_norm(module: Any) -> bool:
    if not type(module).__name__.endswith("RMSNorm") or len(inspect.signature(module.forward).parameters) != 1:
        return False
    return list(module.state_dict()) == ["weight"] and len(whole_shape(module.weight)) == 1


def _norm_function(bare: nn.Module) -> TokenFunction:
    bare.register_parameter("weight", None)

    def norm(states: Tensor, weight: Tensor) -> Tensors:
        return (functional_call(bare, {"weight": weight}, (states,)),)

    return norm


def _norm_forward(compiler: Compiler, norm: TokenFunction, module: Any, states: Tensor) -> Tensor:
    (normed,) = compiler(norm, _rows(states), module.weight, trained=2)
    return normed.view(states.shape)


def _gate_activation(module: nn.Module) -> nn.Module | None:
    activation = getattr(module, "act_fn", None) or getattr(module, "activation_fn", None)
    is_gated = hasattr(module, "gate_proj") or hasattr(module, "gate_up_proj")
    is_plain = isinstance(activation, nn.Module) and not activation.state_dict() and not list(activation.children())
    return activation if is_gated and is_plain else None


def _gate_function(activation: nn.Module) -> TokenFunction:
    def gated_activation(gate: Tensor, up: Tensor) -> Tensors:
        return (activation(gate) * up,)

    return gated_activation


@dataclass(frozen=True)
class _PendingGate:
    """Stands for `activation(gate)` until the model multiplies it by the up projection."""

    compiler: Compiler
    gated_activation: TokenFunction
    gate: Tensor

    def __mul__(self, up: Tensor) -> Tensor:
        (product,) = self.compiler(self.gated_activation, _rows(self.gate), _rows(up), trained=2)
        return product.view(self.gate.shape)

    __rmul__ = __mul__


def rotary_function(module: nn.Module) -> Callable[..., Tensors] | None:
    """The function with which an attention layer rotates its queries and keys."""
    forward = inspect.unwrap(type(module).forward)
    return forward.__globals__.get(_ROTARY) if _ROTARY in forward.__code__.co_names else None


def forward_with_rotary(attention: nn.Module, rotate: Callable[..., Any]) -> Callable[..., Any]:
    """Its own forward, seeing `rotate` under the global name. Patching that name would change other models."""
    stock = inspect.unwrap(type(attention).forward)
    names = stock.__globals__ | {_ROTARY: rotate}
    forward = FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__, stock.__closure__)
    forward.__kwdefaults__ = stock.__kwdefaults__
    return MethodType(forward, attention)


def _rotate(compiler: Compiler, stock: Any, *args: Any, **kwargs: Any) -> Any:
    """The usual call has queries and keys [batch, heads, tokens, dim], then cosines and sines [batch, tokens, dim]."""
    if kwargs or [getattr(each, "ndim", None) for each in args] != [4, 4, 3, 3]:
        return stock(*args, **kwargs)
    batch, _, tokens, _ = args[0].shape
    states = [each.transpose(1, 2).flatten(0, 1) for each in args[:2]]
    angles = [_rows(each.expand(batch, tokens, -1)).contiguous() for each in args[2:]]
    rotated = compiler(_rotation_of_tokens(stock), *states, *angles, trained=2)
    return tuple(each.unflatten(0, (batch, tokens)).transpose(1, 2) for each in rotated)


@cache
def _rotation_of_tokens(stock: Callable[..., Tensors]) -> TokenFunction:
    def rotary_embedding(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Tensors:
        # Each token poses as a sequence of length 1.
        rotated = stock(query.unsqueeze(2), key.unsqueeze(2), cos.unsqueeze(1), sin.unsqueeze(1))
        return tuple(each.squeeze(2).contiguous() for each in rotated)

    return rotary_embedding
