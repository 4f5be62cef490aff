"""The CUDA branches without a GPU. Meta tensors take them, since the code only asks whether a tensor is on the CPU."""

import weakref
from collections import Counter

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from grpocli.model.attention import IMPLEMENTATION
from grpocli.model.decoder import FastPath, Policy
from grpocli.trajectory import Trajectory

aten = torch.ops.aten
HALF = (torch.bfloat16, torch.float16)


def storageless_policy(shape, dtype=torch.bfloat16, *, flash=True):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=dtype).eval()
    model.set_attn_implementation(IMPLEMENTATION)
    policy = Policy(model)
    policy.path = FastPath(packed=True, flash=flash, chunked_head=True)
    return policy


def random_group(prompt, responses, vocabulary):
    rng = np.random.default_rng(0)
    ids = rng.integers(vocabulary, size=prompt, dtype=np.int32)
    return [Trajectory.made_up(ids, rng.integers(vocabulary, size=length, dtype=np.int32)) for length in responses]


def tensors_in(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _flash_door(query, key, value, query_starts, key_starts):
    assert query.dtype == key.dtype == value.dtype
    assert query.dtype in HALF
    assert query_starts.dtype == key_starts.dtype == torch.int32
    assert query_starts.shape == key_starts.shape
    assert all(each.stride(-1) == 1 for each in (query, key, value))
    assert query.shape[1] % key.shape[1] == 0


def _flash_backward_door(grad, query, key, value, output, log_mass, query_starts, key_starts):
    _flash_door(query, key, value, query_starts, key_starts)
    assert grad.dtype == output.dtype == query.dtype
    assert log_mass.dtype == torch.float32


def _one_dtype(*tensors):
    assert len({each.dtype for each in tensors if each.is_floating_point()}) == 1


def _long_index(source, index, *rest):
    assert index.dtype == torch.long
    assert all(each.dtype == source.dtype for each in rest)


# What the real kernels insist on, and their meta versions do not check. Each takes an operator's tensors.
DOORS = {
    "torch_attn._varlen_attn": _flash_door,
    "torch_attn._varlen_attn_backward": lambda *tensors: _flash_backward_door(*tensors[:8]),
    **dict.fromkeys(["aten.mm", "aten.addmm", "aten.bmm"], _one_dtype),
    **dict.fromkeys(["aten.gather", "aten.scatter_add_", "aten.index_select", "aten.embedding"], _long_index),
}


class Device(TorchDispatchMode):
    """Checks each operator's arguments as a GPU would, and follows the memory that its results take."""

    def __init__(self):
        super().__init__()
        self.calls, self.products, self.live, self.peak = Counter(), [], 0, 0
        self._storages = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, inputs = str(operator.overloadpacket), tensors_in((args, kwargs))
        if name not in ("aten._to_copy", "aten.copy_"):
            assert len({each.device for each in inputs if each.ndim}) <= 1, f"{name} mixes devices"
        if any(each.is_meta for each in inputs):
            self.calls[name] += 1
            DOORS.get(name, lambda *_: None)(*inputs)
        result = operator(*args, **kwargs or {})
        if name == "aten.mm":
            self.products.append((inputs[0].shape, inputs[1].shape, result.dtype))
        known = {each.untyped_storage() for each in inputs}
        for storage in (each.untyped_storage() for each in tensors_in(result) if each.is_meta):
            if storage not in known and storage not in self._storages:
                self._storages.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)
