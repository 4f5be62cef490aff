"""A model of how vLLM divides its share of a GPU, and the limits that the plan therefore gives its engine.

vLLM loads the weights, measures a pass over its largest batch and its CUDA graphs, and caches in what is left of its
share. It refuses to start if that cannot hold one sequence of full length, or a recurrent state for each sequence.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from grpocli.config.config import Config
from grpocli.config.memory.sizes import GIB, ModelShape, PictureSizes, bytes_per_value
from grpocli.config.sections import SamplerConfig
from grpocli.config.values import vllm_arguments

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # those that its kernels are built for
_MOST_SEQUENCES = 1024
_BATCHED_TOKENS = (16_384, 8192, 4096, 2048)
# Of the room beside the weights. Responses are long and prompts short, so the cache comes first.
_SHARE_FOR_PREFILL = 0.15
_SHORT_SEQUENCE = 256  # tokens; a place for more sequences than the cache holds of these would only cost memory
_BLOCK = 16  # tokens
_BATCHES_IN_FLIGHT = 2  # it schedules one ahead
_BLOCKS_FOR_A_STATE = 1 + _BATCHES_IN_FLIGHT
# These two are allowances, and no GPU has confirmed them.
_GRAPH_BYTES_PER_LAYER = 20 * 2**20
_LIBRARY_BUFFERS = GIB / 4
_SMALL_TENSORS = GIB / 3  # rotary tables, inputs, and whatever else no formula here counts
# For each sequence and each token of the vocabulary.
_PENALTY_BYTES = 4.125  # a table that it makes whether or not a penalty is asked for
_SAMPLING_BYTES = 12  # the logits, their float32 copy, and what top-k and top-p add


class EngineLimits(NamedTuple):
    """The sizes of vLLM's largest batch, under its own names for them."""

    max_num_seqs: int
    max_num_batched_tokens: int


@dataclass(frozen=True)
class VllmMemory:
    """Bytes on each GPU of a replica that is to decode `rows` sequences at once, of up to `context` tokens."""

    shape: ModelShape
    config: Config
    share: float
    rows: int
    context: int
    pictures: PictureSizes | None = None

    @cached_property
    def limits(self) -> EngineLimits:
        """As many sequences as are wanted, or as the cache then holds. `--vllm_args` overrides each."""
        room = self.share - self.weights
        affordable = (each for each in _BATCHED_TOKENS if self._prefill(each) <= _SHARE_FOR_PREFILL * room)
        tokens = next(affordable, _BATCHED_TOKENS[-1])
        sequences = min(self.rows, _MOST_SEQUENCES)
        short = self._sequence_bytes(min(_SHORT_SEQUENCE, self.context))
        while True:
            limits = self._with_overrides(sequences, tokens)
            if sequences == 1 or sequences * short <= self._cache(limits):
                return limits
            sequences = sequences * 7 // 8

    @cached_property
    def weights(self) -> float:
        """With the places that it keeps for an adapter."""
        shape, gpus = self.shape, self._gpus
        copied_keys = 2 * shape.attention_layers * shape.hidden * (self._key_width - shape.key_width / gpus)
        adapter = self._adapter_rank * (sum(shape.adapter_widths.values()) + 2 * shape.vocabulary)
        tower = shape.tower_parameters if self.pictures else 0  # Not every family's is split over the GPUs.
        return self._width * (shape.text_parameters / gpus + copied_keys + adapter + tower)

    @property
    def sequences_cached(self) -> float:
        """Of full length, as they decode. Under 1 where there is no room to read one in."""
        spare = self._cache(self.limits) - self._prefilled_bytes(self.limits)
        return min(self.concurrency, 1) + max(0, spare) / self._sequence_bytes(self.context)

    @property
    def concurrency(self) -> float:
        """The same as vLLM reports it, which is as if all were being read in at once."""
        return self._cache(self.limits) / self._prefilled_bytes(self.limits)

    def share_for(self, sequences: int) -> float:
        """The share whose cache holds so many of full length."""
        limits = self._with_overrides(min(self.rows, _MOST_SEQUENCES), _BATCHED_TOKENS[0])
        wanted = self._prefilled_bytes(limits) + (sequences - 1) * self._sequence_bytes(self.context)
        return self.share - self._cache(limits) + wanted

    @property
    def beyond_its_share(self) -> float:
        """What its own measurement misses: real sampling, and the copies that new weights are loaded through."""
        largest = max(self.shape.head_parameters, self.shape.largest_in_a_layer)
        reloads_beside_the_cache = not self.config.sampler.vllm_sleep and not self._adapter_rank
        reloading = 2 * self._width * largest * reloads_beside_the_cache
        return max(0, max(self._sampling(self.limits), reloading) - self._prefill(self.limits.max_num_batched_tokens))

    @property
    def allowance(self) -> float:
        """For what only a GPU can show: CUDA graphs, and libraries' own buffers."""
        return self._graphs + _LIBRARY_BUFFERS

    @property
    def asleep(self) -> float:
        """Sleep frees the weights and the cache, and nothing else."""
        return self.allowance + self._experts_workspace(self.limits.max_num_batched_tokens)

    def refusal(self) -> str | None:
        """Why the engine would not start."""
        sequences, tokens = self.limits
        if self.concurrency < 1:
            return f"vLLM's share cannot hold its weights and one sequence of {self.context:,} tokens"
        if self.shape.recurrent_layers and sequences * self._block_bytes > self._cache(self.limits):
            return f"vLLM's cache cannot hold the recurrent states of {sequences:,} sequences"
        if tokens < (least := max(sequences, self._unchunked_tokens)):
            return f"vLLM needs a max_num_batched_tokens of {least:,} or more in --vllm_args"
        return None

    def _with_overrides(self, sequences: int, tokens: int) -> EngineLimits:
        given_tokens = self._arguments.get("max_num_batched_tokens")
        sequences = self._arguments.get("max_num_seqs") or min(sequences, given_tokens or sequences)
        tokens = max(min(tokens, sequences * self.context), sequences, self._unchunked_tokens)
        return EngineLimits(sequences, given_tokens or tokens)

    def _cache(self, limits: EngineLimits) -> float:
        tokens = limits.max_num_batched_tokens
        penalties = limits.max_num_seqs * self.shape.vocabulary * _PENALTY_BYTES
        largest_pass = max(self._prefill(tokens), self._experts_workspace(tokens) + self._sampling(limits))
        unused = 2 * self._block_bytes  # one block is held back, and less than one is left over
        return self.share - self.weights - self.allowance - _SMALL_TENSORS - penalties - largest_pass - unused

    def _prefill(self, tokens: int) -> float:
        """The residual stream, and the widest step within a layer."""
        shape = self.shape
        attention = 3 * shape.query_width + 4 * shape.key_width
        widest = max(3 * shape.intermediate, attention, 12 * shape.recurrent_width) / self._gpus
        text = tokens * self._width * (5 * shape.hidden + widest) + self._experts_workspace(tokens)
        if not self.pictures:
            return text
        # It encodes a batch's worth of pictures at once, before the text, and keeps their features beside it.
        encoded = max(tokens, self.pictures.tokens) * self._width
        return max(text, encoded * shape.tower_width) + 3 * encoded * shape.feature_width

    def _experts_workspace(self, tokens: int) -> float:
        """Two buffers, each with a row for every token and expert that it is routed to."""
        if not self._is_mixture:
            return 0
        return 2 * tokens * self._width * (self.shape.routed_experts * self.shape.hidden + self.shape.intermediate)

    def _sampling(self, limits: EngineLimits) -> float:
        return limits.max_num_seqs * self.shape.vocabulary * _SAMPLING_BYTES

    def _prefilled_bytes(self, limits: EngineLimits) -> float:
        """A sequence of full length as it is read in. A window's old tokens are freed only after each batch."""
        return self._sequence_bytes(self.context, _BATCHES_IN_FLIGHT * limits.max_num_batched_tokens)

    def _sequence_bytes(self, length: int, in_flight: int = _BATCHES_IN_FLIGHT) -> float:
        """Each kind of layer takes whole blocks, for whole groups of layers."""
        shape = self.shape
        blocks = math.ceil(length / self._block_tokens)
        in_window = min(length, shape.window + in_flight)
        blocks_by_kind = (blocks, math.ceil(in_window / self._block_tokens) + 2, _BLOCKS_FOR_A_STATE)
        groups = (math.ceil(layers / self._group_size) for layers in self._layers_by_kind)
        return self._block_bytes * sum(count * each for count, each in zip(groups, blocks_by_kind, strict=True))

    @property
    def _layers_by_kind(self) -> tuple[int, int, int]:
        """Those with full attention, those with a sliding window, and the recurrent ones."""
        shape = self.shape
        return shape.attention_layers - shape.sliding_layers, shape.sliding_layers, shape.recurrent_layers

    @cached_property
    def _group_size(self) -> int:
        """A block serves so many layers: as many as the rarest kind has, or where the kinds are near, the commonest."""
        counts = [each for each in self._layers_by_kind if each]
        return max(counts) if max(counts) < 1.5 * min(counts) else min(counts)

    @cached_property
    def _block_tokens(self) -> int:
        """Beside recurrent layers a block grows until it is as large as a state."""
        block = self._arguments.get("block_size") or _BLOCK
        if not self._token_bytes:
            return block
        return block * max(1, math.ceil(self._state_bytes / (block * self._token_bytes)))

    @property
    def _block_bytes(self) -> float:
        return self._group_size * max(self._block_tokens * self._token_bytes, self._state_bytes)

    @property
    def _token_bytes(self) -> float:
        """In one layer: a key and a value, or their latent, of which every GPU holds the whole."""
        is_eight_bits = str(self._arguments.get("kv_cache_dtype")).startswith("fp8")
        return (self.shape.latent_width or 2 * self._key_width) * (1 if is_eight_bits else self._width)

    @property
    def _state_bytes(self) -> float:
        return (4 * self.shape.state_values + self._width * self.shape.convolved_values) / self._gpus

    @property
    def _unchunked_tokens(self) -> int:
        """The most that one request may need in one batch."""
        if self._arguments.get("enable_chunked_prefill") is False:
            return self.context
        picture = self.pictures.tokens if self.pictures else 1
        return max(picture, self._block_tokens) if self.shape.recurrent_layers else picture

    @property
    def _graphs(self) -> float:
        """With an adapter each size is captured twice."""
        if self._arguments.get("enforce_eager"):
            return 0
        return _GRAPH_BYTES_PER_LAYER * self.shape.layers * (2 if self._adapter_rank else 1)

    @property
    def _adapter_rank(self) -> int:
        """0 where it gets whole or merged weights."""
        rank = self.config.model.lora_rank
        return min((each for each in LORA_RANKS if each >= rank), default=0) if rank and not self._is_mixture else 0

    @property
    def _key_width(self) -> float:
        """Each GPU holds at least one whole key head."""
        return self.shape.key_width / min(self._gpus, self.shape.kv_heads or 1)

    @property
    def _is_mixture(self) -> bool:
        return self.shape.routed_experts > 0

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        return vllm_arguments(self.config.sampler.vllm_args)

    @property
    def _gpus(self) -> int:
        return self.config.sampler.num_gpus_per_actor

    @property
    def _width(self) -> int:
        return bytes_per_value(self.config)


def sleep_level(sampler: SamplerConfig) -> int:
    """Level 2 discards the weights. Level 1 parks them on the host, for those that a wake does not bring back."""
    has_draft_model = any(name.startswith("spec") for name in vllm_arguments(sampler.vllm_args))
    return 1 if sampler.sync_params_every > 1 or has_draft_model else 2
