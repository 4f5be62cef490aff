"""The embedded sampler: continuous batching on the learner's own weights."""

import time
from contextlib import ExitStack

from grpocli.inference.decoding.batches import PackedBatch, StockBatch
from grpocli.inference.decoding.picking import Picker
from grpocli.inference.decoding.shortcuts import taking_shortcuts
from grpocli.inference.sampler import Batch, SamplingParams
from grpocli.model.decoder import Policy
from grpocli.model.weights import Weights
from grpocli.prompts.chat_format import ChatFormat


class TorchSampler:
    """Samples with the learner's own model, or with the copy in `replica` where ZeRO-3 has sharded that.

    `graphs` lets it replay its decoding steps as CUDA graphs, wherever it has flash attention.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        cache_bytes: float,
        replica: Policy | None = None,
        *,
        graphs: bool = False,
    ) -> None:
        self._chat_format, self._cache_bytes, self._replica = chat_format, cache_bytes, replica
        self._graphs = graphs
        self._policy: Policy | None = None
        self._while_awake = ExitStack()

    def wake(self, weights: Weights | None) -> float:
        assert weights is not None, "this sampler cannot lag behind the learner"
        started = time.perf_counter()
        self.sleep()
        if self._replica is not None:
            weights.copy_into(self._replica)
            self._replica.tower = weights.policy.tower
        self._policy = self._replica or weights.policy
        self._while_awake.enter_context(taking_shortcuts(self._policy))
        return time.perf_counter() - started

    def sleep(self) -> None:
        self._while_awake.close()
        self._policy = None

    def open_batch(self, sampling: SamplingParams, slots: int | None = None) -> Batch:
        assert self._policy is not None, "wake the sampler first"
        picker = Picker(sampling, sampling.stops_of(self._chat_format))
        if self._policy.path.packed:
            return PackedBatch(self._policy, picker, self._cache_bytes, slots, graphs=self._graphs)
        return StockBatch(self._policy, picker)
