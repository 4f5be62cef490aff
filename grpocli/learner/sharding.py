"""ZeRO-3 from the moment of loading: rank 0 reads a model, and each device keeps its part of one tensor at a time."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from grpocli.cluster.world import World
from grpocli.learner.engine import import_deepspeed
from grpocli.model.decoder import Decoder


@dataclass(frozen=True)
class Zero3Sharding:
    """Partitions a model's weights over the ranks as it loads, and gathers them when they are needed."""

    world: World
    on_host: bool = False  # keep the parts in the CPU's memory

    @property
    def staging_device(self) -> torch.device:
        return torch.device("cpu" if self.world.is_main else "meta")

    def shard(self, decoder: Decoder, dtype: torch.dtype) -> None:
        deepspeed = import_deepspeed()
        deepspeed.init_distributed(dist.get_backend())
        options = {"dtype": dtype, "remote_device": "cpu" if self.on_host else None, "mem_efficient_linear": False}
        for parameter in decoder.parameters():
            whole = nn.Parameter(self._on_device(parameter).to(dtype), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, whole)  # in place, so that tied weights stay tied
            deepspeed.zero.Init(module=nn.ParameterList([parameter]), **options)  # broadcasts rank 0's, then splits it
        for module in decoder.modules():
            for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
                module._buffers[name] = ours = self._on_device(buffer)
                dist.broadcast(ours, src=0)

    @contextmanager
    def by_layer(self, decoder: Decoder) -> Iterator[None]:
        """Each layer is whole while it runs, and what lies outside the layers is whole throughout."""
        layers = list(_layers(decoder))
        inside = {parameter for layer in layers for parameter in layer.parameters()}
        running = ExitStack()

        def gather(layer: nn.Module, _inputs: Any) -> None:
            running.enter_context(self.gathered(list(layer.parameters())))

        with ExitStack() as hooks, self.gathered([each for each in decoder.parameters() if each not in inside]):
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(gather))
                hooks.enter_context(layer.register_forward_hook(lambda *_: running.close(), always_call=True))
            yield

    def gathered(self, tensors: list[Any]) -> AbstractContextManager[Any]:
        return import_deepspeed().zero.GatheredParameters(tensors)

    def writable(self, tensors: list[Tensor]) -> AbstractContextManager[Any]:
        """What rank 0 writes into them stays."""
        return import_deepspeed().zero.GatheredParameters(tensors, modifier_rank=0)

    def _on_device(self, tensor: Tensor) -> Tensor:
        if tensor.is_meta:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=self.world.device)
        return tensor.detach().to(self.world.device, copy=True, memory_format=torch.contiguous_format)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(module, nn.ModuleList):
            yield child
        else:
            yield from _layers(child)
