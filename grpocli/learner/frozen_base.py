"""The frozen weights under LoRA's adapters, which can wait on the host while vLLM generates."""

import torch
from torch import Tensor, nn


class FrozenBase:
    """Moves a model's frozen parameters between the device and the host.

    They never change, so they are copied to the host once, and leaving the device costs nothing after that.
    """

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._parameters = [each for each in model.parameters() if not each.requires_grad]
        self._device = device
        self._on_host: list[Tensor] = []
        self._is_offloaded = False

    def offload(self) -> None:
        """The parameters stay readable, so vLLM and a saved model can take them from the host."""
        if not self._on_host:
            self._on_host = [each.detach().to("cpu", copy=True) for each in self._parameters]
        for parameter, on_host in zip(self._parameters, self._on_host, strict=True):
            parameter.data = on_host
        self._is_offloaded = True

    def reload(self) -> None:
        if self._is_offloaded:
            for parameter, on_host in zip(self._parameters, self._on_host, strict=True):
                parameter.data = on_host.to(self._device, copy=True)
            self._is_offloaded = False
