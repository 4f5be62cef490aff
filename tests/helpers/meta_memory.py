"""Count the memory of tensors on the meta device, which stands for a GPU. They have shapes and no values."""

import math
import weakref
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


def _tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _layout(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_layout, value)) if isinstance(value, list | tuple) else (type(value), value)


class MetaMemory(TorchDispatchMode):
    """Follows the bytes that are alive. Whatever the program reads back from the device is zero."""

    def __init__(self, capacity=math.inf):
        super().__init__()
        self.capacity = capacity
        self.live = self.peak = 0
        self._counted, self._is_fused, self._known_results = weakref.WeakSet(), False, {}

    def reset_peak(self):
        self.peak = self.live

    def count(self, values):
        for storage in (each.untyped_storage() for each in _tensors(values) if each.is_meta):
            if storage not in self._counted:
                if self.live + storage.nbytes() > self.capacity:
                    raise torch.OutOfMemoryError("the meta device is full")
                self._counted.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return values

    def as_one_kernel(self, function):
        """`function` as a compiler makes it: only its results take memory."""

        def kernel(*args, **kwargs):
            with self._fused():
                results = function(*args, **kwargs)
            return results if self._is_fused else self.count(results)

        return kernel

    @contextmanager
    def _fused(self):
        before, self._is_fused = self._is_fused, True
        try:
            yield
        finally:
            self._is_fused = before

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if operator is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        if operator is aten._to_copy.default and args[0].is_meta and str(kwargs.get("device")) == "cpu":
            # One value stands for all, so that a model on the host takes no memory here either.
            return torch.zeros((), dtype=kwargs.get("dtype") or args[0].dtype).expand(args[0].shape)
        if operator is aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0].zero_()
        if operator.namespace == "vllm" and not operator._schema.returns:  # a kernel that fills what it is given
            return None
        is_shape_only = operator is aten.zeros_like.default and "device" in kwargs  # DeepSpeed's own meta tensors
        if operator.is_view or is_shape_only:
            return operator(*args, **kwargs)
        result = self._remembered(operator, args, kwargs)
        return result if self._is_fused else self.count(result)

    def _remembered(self, operator, args, kwargs):
        """Most meta operators are written in Python and slow, and every layer repeats the same calls."""
        if operator.namespace != "aten" or not (args and isinstance(args[0], torch.Tensor) and args[0].is_meta):
            return operator(*args, **kwargs)
        key = operator, _layout(args), _layout(tuple(kwargs.items()))
        if make := self._known_results.get(key):
            return make(args[0])
        result = operator(*args, **kwargs)
        if result is args[0] and torch.Tag.pointwise in operator.tags:
            self._known_results[key] = lambda changed: changed
        elif isinstance(result, torch.Tensor) and result.is_meta and _is_new(result, (args, kwargs)):
            shape, stride, dtype, _ = _layout(result)
            self._known_results[key] = lambda _: torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        return result


def _is_new(result, inputs):
    return all(result.untyped_storage() is not each.untyped_storage() for each in _tensors(inputs))
