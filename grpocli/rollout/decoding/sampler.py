"""The embedded sampler: continuous batching on the learner's own weights."""

import time
from collections.abc import Callable, Iterator, Sequence

from grpocli.model.decoder import Policy
from grpocli.model.kernels import set_prepacked
from grpocli.model.weights import Weights
from grpocli.prompts.chat_format import ChatFormat
from grpocli.records import Prompt
from grpocli.rollout.decoding.batches import PackedBatch, StockBatch
from grpocli.rollout.decoding.picking import Picker
from grpocli.rollout.sampler import Batch, Finished, Sampling, generate_whole
from grpocli.rollout.thinking import with_thinking_budget


class TorchSampler:
    """`replica` is a copy of the model to sample from, for when ZeRO-3 has sharded the learner's.

    `graphs` lets it replay its decoding steps as CUDA graphs, wherever it has flash attention.
    """

    def __init__(
        self,
        chat_format: ChatFormat,
        context: int,
        cache_bytes: float,
        replica: Policy | None = None,
        *,
        graphs: bool = False,
    ) -> None:
        self._chat_format, self._context, self._cache_bytes, self._replica = chat_format, context, cache_bytes, replica
        self._graphs = graphs
        self._policy: Policy | None = None

    def wake(self, weights: Weights | None) -> float:
        assert weights is not None, "this sampler cannot lag behind the learner"
        started = time.perf_counter()
        if self._replica is not None:
            weights.copy_into(self._replica)
        self._policy = self._replica or weights.policy
        set_prepacked(self._policy, True)
        return time.perf_counter() - started

    def sleep(self) -> None:
        if self._policy is not None:
            set_prepacked(self._policy, False)
        self._policy = None

    def open_batch(self, sampling: Sampling, slots: int | None = None) -> Batch:
        assert self._policy is not None, "wake the sampler first"
        picker = Picker(sampling, self._chat_format)
        if self._policy.path.packed:
            batch: Batch = PackedBatch(self._policy, picker, self._cache_bytes, slots, graphs=self._graphs)
        else:
            batch = StockBatch(self._policy, picker)
        return with_thinking_budget(batch, sampling, self._chat_format)

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling, stop: Callable[[], bool]) -> Iterator[Finished]:
        return generate_whole(self.open_batch(sampling), prompts, sampling, self._context, stop)
