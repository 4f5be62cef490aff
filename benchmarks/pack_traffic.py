"""Count the operator calls and elementwise bytes of one training pack, before and after fusing.

python benchmarks/pack_traffic.py

A model of cost: the pass runs on tensors without storage, down the branches that a GPU takes. A plain operator is
charged for its inputs and outputs. A fused function is really compiled, for this CPU and at its full size, and is
charged what Inductor counts for the kernels that it made.
"""

import logging
from dataclasses import dataclass

import numpy as np
import torch
from torch._inductor import metrics
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers import AutoConfig, AutoModelForCausalLM

from grpocli.checkup.bench import QWEN_1_5B
from grpocli.model import compiler
from grpocli.model.attention import IMPLEMENTATION
from grpocli.model.decoder import FastPath, Policy
from grpocli.model.fusion import fuse
from grpocli.model.loading import set_training
from grpocli.model.recompute import recompute_layers
from grpocli.records import Sample

PROMPT, RESPONSE = 1022, 4096  # 5,117 tokens: the last predicts nothing
PRODUCTS = ("aten.mm", "aten.addmm", "aten.bmm", "torch_attn._varlen_attn", "torch_attn._varlen_attn_backward")
NO_KERNEL = ("aten.empty", "aten.empty_like", "aten.new_empty", "aten._unsafe_view")
LOOKUPS = ("aten.embedding", "aten.index_select", "aten.gather")  # read only as much as they write


def tensors_in(values: object) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def stored_bytes(tensor: torch.Tensor) -> int:
    """A broadcast axis is read once."""
    return tensor.element_size() * int(
        np.prod([n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step])
    )


@dataclass(eq=False)
class Traffic(TorchDispatchMode):
    calls: int = 0
    bytes: int = 0

    def __post_init__(self) -> None:
        super().__init__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), str(operator.overloadpacket)
        if operator.is_view or name in NO_KERNEL or not any(each.is_meta for each in tensors_in(result)):
            return result
        self.calls += 1
        if name in LOOKUPS:
            self.bytes += 2 * stored_bytes(result)
        elif name == "aten.scatter_add_":
            self.bytes += 3 * stored_bytes(args[3])
        elif name not in PRODUCTS:
            self.bytes += sum(map(stored_bytes, tensors_in((args, kwargs, result))))
        return result


def charge_compiled(traffic: Traffic) -> None:
    """Stand in for torch.compile: charge each function's real kernels, and compute only its shapes."""
    really_compiled, costs = compiler.compiled, {}

    def on_the_cpu(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).zero_()

    def stand_in(graph):
        def run(function, *inputs):
            with _disable_current_modes():
                key = (graph, function, *(each.shape for each in tensors_in(inputs)))
                if key not in costs:
                    metrics.reset()
                    really_compiled(graph)(function, *tree_map_only(torch.Tensor, on_the_cpu, inputs))
                    costs[key] = metrics.generated_kernel_count, metrics.num_bytes_accessed
                    assert all(costs[key]), f"Inductor counted nothing for {function.__name__}"
                traffic.calls += costs[key][0]
                traffic.bytes += costs[key][1]
                return graph(function, *inputs)

        return run

    torch._logging.set_logs(inductor_metrics=True)  # it counts only while this log is on
    logging.getLogger("torch._inductor.compile_fx.__inductor_metrics").addFilter(lambda _: False)
    torch._inductor.config.fx_graph_cache = False  # a cached graph is not counted
    compiler.compiled, compiler._trial_problem = stand_in, lambda *_: None


def one_pack(*, fused: bool) -> Traffic:
    with torch.device("meta"):
        policy = Policy(AutoModelForCausalLM.from_config(AutoConfig.for_model(**QWEN_1_5B), dtype=torch.bfloat16))
    policy.model.set_attn_implementation(IMPLEMENTATION)
    policy.path = FastPath(packed=True, flash=True, chunked_head=True)
    recompute_layers(policy)
    set_training(policy, True)
    traffic, kernels = Traffic(), compiler.Compiler()
    if fused:
        fuse(policy.backbone, kernels)
        policy.compiler = kernels
        charge_compiled(traffic)
    ids = np.random.default_rng(0).integers(QWEN_1_5B["vocab_size"], size=PROMPT + RESPONSE, dtype=np.int32)
    with kernels.trials(), traffic:
        policy([Sample(ids[:PROMPT], ids[PROMPT:])], 1.0)[0].sum().backward()
    return traffic


if __name__ == "__main__":
    print(f"One pack of {PROMPT + RESPONSE - 1:,} tokens, 1.5B parameters, bfloat16, with gradient checkpointing")
    for label, fused in (("plain", False), ("fused", True)):
        traffic = one_pack(fused=fused)
        print(f"{label}: {traffic.calls:,} operator calls, {traffic.bytes / 1e9:.0f} GB of elementwise traffic")
