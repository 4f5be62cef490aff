"""Compile small functions of a pack's tokens, each only after it has matched its plain form.

A function takes and returns tensors. Those with two or more axes have the tokens on the first, and only that axis may
change between calls. Each function becomes one forward graph and one backward graph, which computes again what it
needs. So only the inputs are kept, and passes with and without gradients round alike.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from grpocli.errors import first_line

Tensors = tuple[Tensor, ...]
TokenFunction = Callable[..., Tensors]

# Relative errors that rounding alone explains.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2e-2, torch.bfloat16: 8e-2}
# Inductor tunes a kernel for the first size that it sees, so trials are about as large as packs.
_TRIAL_TOKENS = {"cpu": 1000, "cuda": 4000}
_MOST_GRAPHS = 256  # every function's graphs count against the limit of `_forward` or `_backward`


def differs(ours: Tensor, plain: Tensor, dtype: torch.dtype) -> bool:
    error = (ours.float() - plain.float()).norm()
    return not error <= _TOLERANCE[dtype] * plain.float().norm()


def _forward(function: TokenFunction, inputs: Tensors) -> Tensors:
    return function(*inputs)


def _backward(function: TokenFunction, trained: Tensors, fixed: Tensors, output_grads: Tensors) -> Tensors:
    pull_back = torch.func.vjp(lambda *inputs: function(*inputs, *fixed), *trained)[1]
    return pull_back(output_grads)


@cache
def compiled(function: Callable[..., Tensors]) -> Callable[..., Tensors]:
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS)
    return torch.compile(function, fullgraph=True, dynamic=False)


def _with_any_token_count(tensors: Sequence[Tensor]) -> Tensors:
    detached = tuple(tensor.detach() for tensor in tensors)
    for tensor in detached:
        if tensor.ndim > 1:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return detached


class _Compiled(torch.autograd.Function):
    """A compiled function and its compiled gradient, as one operator for autograd."""

    @staticmethod
    def forward(ctx: Any, function: TokenFunction, trained: int, *inputs: Tensor) -> Tensors:
        ctx.function, ctx.trained = function, trained
        ctx.save_for_backward(*inputs)
        return compiled(_forward)(function, _with_any_token_count(inputs))

    @staticmethod
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = _with_any_token_count(ctx.saved_tensors)
        trained, fixed = inputs[: ctx.trained], inputs[ctx.trained :]
        output_grads = _with_any_token_count([grad.contiguous() for grad in output_grads])
        grads = compiled(_backward)(ctx.function, trained, fixed, output_grads)
        return None, None, *grads, *(None for _ in fixed)


class Compiler:
    """Runs a function compiled if it passed a trial with inputs laid out alike, and plainly otherwise."""

    def __init__(self) -> None:
        self.problems: dict[str, str] = {}  # by function name
        self.passed: set[Hashable] = set()
        self.is_trying = True  # nothing compiles once start-up has cleared this
        self._is_paused = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For a few tokens on a CPU, entering a compiled function takes longer than the plain one does."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def __call__(self, function: TokenFunction, *inputs: Tensor, trained: int = 0) -> Tensors:
        """`function(*inputs)`. Gradients flow to the first `trained` inputs, which the tokens' must lead."""
        if self._is_paused or len(inputs[0]) < 2:  # dynamo would compile again for 0 or 1 tokens
            return function(*inputs)
        signature = (function, *((each.dtype, each.shape[1:], each.stride()) for each in inputs))
        if self.is_trying and signature not in self.passed and function.__name__ not in self.problems:
            if problem := _trial_problem(function, inputs, trained):
                self.problems[function.__name__] = problem
            else:
                self.passed.add(signature)
        if signature in self.passed:
            return _Compiled.apply(function, trained, *inputs)
        return function(*inputs)


@torch.enable_grad()
def _trial_problem(function: TokenFunction, examples: Tensors, trained: int) -> str | None:
    inputs = [_enlarged(each).requires_grad_(index < trained) for index, each in enumerate(examples)]
    plain = _outputs_and_gradients(function(*inputs), inputs[:trained])
    try:
        ours = _outputs_and_gradients(_Compiled.apply(function, trained, *inputs), inputs[:trained])
    except Exception as error:  # whatever the toolchain raises, the plain form still works
        return f"compiling raised {first_line(error)}"
    if any(differs(first, second, examples[0].dtype) for first, second in zip(ours, plain, strict=True)):
        return "the compiled result differs from the plain one"
    return None


def _enlarged(example: Tensor) -> Tensor:
    """Its tokens repeated, with the same strides."""
    example = example.detach()
    if example.ndim < 2:
        return example.clone()
    tokens = _TRIAL_TOKENS["cpu" if example.is_cpu else "cuda"]
    repeated = example[torch.arange(tokens, device=example.device) % len(example)]
    return example.new_empty_strided(repeated.shape, example.stride()).copy_(repeated)


def _outputs_and_gradients(outputs: Tensors, trained: Sequence[Tensor]) -> Tensors:
    if not trained:
        return outputs
    # Any fixed pattern would do. Random ones would move the run's random stream.
    weights = [torch.arange(each.numel(), device=each.device).sin().view(each.shape).to(each) for each in outputs]
    return *outputs, *torch.autograd.grad(outputs, trained, weights)
