"""A model of the memory that the learner takes on one device. Traces of the real learner are its test."""

from dataclasses import dataclass

from grpocli.config.config import Config
from grpocli.config.memory.sizes import (
    EXPERTS,
    GIB,
    ModelShape,
    PictureSizes,
    bytes_per_value,
    largest_pack,
    longest_sequence,
)

# Where shared prefixes make more keys than this, attention is computed again in backward and they are not kept.
KEPT_KEYS_PER_TOKEN = 1.25
_MARGIN = 1.02  # on activations, for the small tensors that no formula here counts
_PLAIN_HEAD_WORKSPACE = {"cpu": 0.5 * GIB, "cuda": 1.8 * GIB}  # three chunks of logits, and the kept exponentials
_COMPILED_HEAD_BYTES = 3 * 8192  # for each token and byte of a value: a chunk of logits, and two of their gradient
_WHOLE_LOGIT_BYTES = 18  # the model's own, and four float32 copies on the way to log-probs and entropies
_WHOLE_SCORE_BYTES = 8  # the capped scores, their softmax in float32, and that in half precision
_RECURRENT_BYTES = 96  # for each value of such a layer, in transformers' float32 code for Gated DeltaNet
_STAGE_1_BUCKET = 500_000_000  # elements that DeepSpeed copies for each reduction of the summed gradient
_GATHERED_PARAMETERS = 1e9  # DeepSpeed's stage3_max_live_parameters


def reduction_bucket(device: str, trained_parameters: float) -> int:
    """The elements in each reduction of gradients. Large buckets only cost copies on a CPU."""
    on_a_cpu, on_a_gpu = 2_000_000, 100_000_000
    if device == "cpu":
        return on_a_cpu
    return round(min(max(on_a_cpu, trained_parameters / 4), on_a_gpu))  # small for an adapter, where memory is short


@dataclass(frozen=True)
class LearnerMemory:
    """Bytes on one of `ranks` devices."""

    shape: ModelShape
    config: Config
    ranks: int
    teacher_parameters: float = 0
    activation_factor: float = 1.0  # how far a rehearsal's activations have exceeded this model's
    pictures: PictureSizes | None = None

    def while_generating(self) -> dict[str, float]:
        config, engine = self.config, self.config.engine
        base = self.shape.parameters * self._width if config.swaps_base and self._on_gpu else 0
        return {
            "weights": self._weights - base,
            "optimiser": 0.0 if engine.swap_optimizer and self._on_gpu else self._optimiser,
            "gradients": 0.0 if engine.zero_stage == 2 else self._gradients,  # the other stages may keep their buffer
            "reference": 0.0 if self._offloads_frozen_models else self.frozen_models,
        }

    def while_training(self) -> dict[str, float]:
        """At the moment of a step that takes the most."""
        is_sharded = self.config.engine.zero_stage == 3
        always = {
            "weights": self._weights,
            "optimiser": self._optimiser,
            "gradients": self._gradients,
            "gathered": self._gathered if is_sharded else 0.0,
            "reference": 0.0 if self._offloads_frozen_models else self.frozen_models,
        }
        fullest = max(self._moments(), key=lambda moment: sum(moment.values()))
        return {name: always.get(name, 0) + fullest.get(name, 0) for name in (*always, "activations")}

    def pass_bytes(self, tokens: int) -> float:
        """The most that a forward and a backward pass over so many tokens take, without the weights' gradients."""
        return self.kept_bytes(tokens) + max(self._head_workspace(tokens), self._layer_workspace(tokens))

    @property
    def recomputed_layers(self) -> int:
        config = self.config
        return round(self.shape.layers * config.recompute.layer_share) if config.model.gradient_checkpointing else 0

    @property
    def trained_parameters(self) -> float:
        config, shape = self.config, self.shape
        adapters = config.model.lora_rank * sum(shape.adapted_widths(config).values())
        policy = adapters if config.model.lora_rank else shape.text_parameters
        return policy + config.objective.has_critic * shape.text_parameters

    @property
    def frozen_models(self) -> float:
        """A reference with weights of its own, and a teacher."""
        has_own_reference = self.config.objective.has_reference and not self.config.reference_is_the_base
        return self._width * (has_own_reference * self.shape.parameters + self.teacher_parameters) / self._shards

    def _moments(self) -> list[dict[str, float]]:
        """What comes and goes within a step, at each moment that may be its fullest."""
        shape, width, tokens = self.shape, self._width, largest_pack(self.config)
        trains_all = not self.config.model.lora_rank or self.config.objective.has_critic
        head = shape.head_parameters if trains_all else 0
        in_a_layer = shape.largest_in_a_layer if trains_all else min(self.trained_parameters, shape.largest_in_a_layer)
        held_head = width * head * shape.ties_head  # until backward reaches the embeddings
        scoring = self.frozen_models if self._offloads_frozen_models else 0
        kept = self.kept_bytes(tokens)
        if self._reduces_in_backward:
            bucket = reduction_bucket(self.config.cluster.device, self.trained_parameters)
            buckets = 2 * width * bucket

            def reducing(values: float) -> float:
                """A gradient, a flat copy of it or of its bucket, and that in float32."""
                return buckets + width * values + (width + 4) * max(values, bucket)

            after_the_head = buckets + held_head if shape.ties_head else reducing(head)
            at_the_end = reducing(head) + held_head
            in_the_step = 8 * min(max(head, in_a_layer), self.trained_parameters / self.ranks)  # its norm is a double
        else:
            after_the_head = width * head

            def reducing(values: float) -> float:
                return width * values

            at_the_end = held_head + 4 * max(head, in_a_layer)  # each is added to its sum in float32
            in_the_step = 8 * min(self.trained_parameters, _STAGE_1_BUCKET + head)
        return [
            {"reference": scoring, "activations": self._head_workspace(tokens) + self._layer_workspace(tokens)},
            {"activations": kept + self._head_workspace(tokens), "gradients": width * head},
            {"activations": kept, "gradients": after_the_head},
            {"activations": kept + self._layer_workspace(tokens), "gradients": held_head + reducing(in_a_layer)},
            {"activations": self._one_layer(tokens) + self._layer_workspace(tokens), "gradients": at_the_end},
            {"gradients": in_the_step},
            {
                "reference": scoring,
                "activations": width * shape.tower_width * (self.pictures.tokens if self.pictures else 0),
            },
        ]

    def kept_bytes(self, tokens: int) -> float:
        """What forward leaves for backward. A layer that is recomputed leaves only its input."""
        config, shape = self.config, self.shape
        recomputed = self.recomputed_layers
        # The first recomputed layer is built again only when those that were kept have been freed.
        whole = max((shape.layers - recomputed) * self._mean_layer(tokens), self._one_layer(tokens))
        inputs = (recomputed + 3) * shape.hidden * self._width * tokens  # with those of the last norm and the head
        logit_bytes = self._width if config.model.compile else 4
        keeps_logits = config.recompute.keeps_logits and not shape.holds_all_logits
        if self.pictures:  # a pack's features, as a table and in their slots
            inputs += 2 * shape.feature_width * self._width * tokens
        return whole + inputs + keeps_logits * tokens * shape.vocabulary * logit_bytes

    def _mean_layer(self, tokens: int) -> float:
        attention = self.shape.attention_layers * self._attention_bytes()
        recurrent = self.shape.recurrent_layers * self.shape.recurrent_width * _RECURRENT_BYTES
        return self._layer_with((attention + recurrent) / self.shape.layers, tokens)

    def _one_layer(self, tokens: int) -> float:
        """The largest."""
        return self._layer_with(max(self._attention_bytes(), self.shape.recurrent_width * _RECURRENT_BYTES), tokens)

    def _layer_with(self, mixer_bytes: float, tokens: int) -> float:
        """What a layer keeps, given what its attention or recurrence keeps of each token."""
        model, shape, width = self.config.model, self.shape, self._width
        norms = shape.norm_width * (width if model.compile else 8)  # plain code keeps two float32 copies
        # The inputs of the projections, the gate, the up projection and their product; plain code keeps the activation.
        values: float = 2 * shape.hidden + (3 if model.compile else 4) * shape.intermediate
        values += 3 * shape.routed_experts * shape.hidden
        adapted = shape.adapted_widths(self.config)
        values += model.lora_rank * len(adapted)
        if adapted and model.lora_dropout:  # each adapter keeps an input of its own, and its mask
            values += 1.5 * (4 * shape.hidden + shape.query_width) + 0.5 * shape.intermediate
        merged_experts = shape.expert_parameters * (EXPERTS in adapted)  # peft adds the adapter to a copy of them
        kept = tokens * (norms + width * values + mixer_bytes) + width * merged_experts
        return _MARGIN * self.activation_factor * kept

    def _attention_bytes(self) -> float:
        """For each token: the queries and keys before and after their rotation, the values, and the result."""
        shape, width, longest = self.shape, self._width, longest_sequence(self.config)
        uses_flash = self._on_gpu and shape.can_pack and self.config.model.flash_attn and width == 2
        rotated = (shape.query_width + shape.key_width) * bool(self.config.model.compile)
        if uses_flash or (shape.can_pack and not self._on_gpu):
            return width * (rotated + 2 * shape.query_width + 2 * KEPT_KEYS_PER_TOKEN * shape.key_width)
        # Other kernels get a key and a value for each query head, and a mask, and their result is copied.
        if shape.holds_all_scores and not shape.can_pack:
            return width * (rotated + 4 * shape.query_width) + shape.heads * longest * _WHOLE_SCORE_BYTES
        masked = 1 if shape.can_pack else shape.sliding_layers * (shape.window < longest)
        return width * (rotated + 5 * shape.query_width + longest * masked / max(1, shape.attention_layers))

    def _layer_workspace(self, tokens: int) -> float:
        """The gradients that pass through a layer are at most as large as what it kept."""
        config, shape = self.config, self.shape
        rows = min(config.optimiser.train_batch_size / self.ranks, tokens)
        copied_keys = tokens + rows * min(config.data.prompt_max_length, longest_sequence(config))
        copies = 4 * self._width * shape.key_width * copied_keys if shape.can_pack else 0  # with values and gradients
        recurrence = shape.recurrent_width * _RECURRENT_BYTES / 3  # its backward goes a chunk at a time
        return max(self._layer_with(max(self._attention_bytes(), recurrence), tokens), copies)

    def _head_workspace(self, tokens: int) -> float:
        config, shape = self.config, self.shape
        if shape.holds_all_logits:
            return self.activation_factor * tokens * shape.vocabulary * _WHOLE_LOGIT_BYTES
        chunks = _PLAIN_HEAD_WORKSPACE[config.cluster.device]
        if config.model.compile:
            chunks = tokens * _COMPILED_HEAD_BYTES * (4 if config.model.fp32_head else self._width)
        return chunks + tokens * shape.hidden * (4 + 2 * self._width)  # the hidden states' gradient

    @property
    def _weights(self) -> float:
        config, shape = self.config, self.shape
        adapters = config.model.lora_rank * sum(shape.adapted_widths(config).values())
        whole_tower = shape.tower_parameters if self.pictures and config.engine.zero_stage == 3 else 0
        sharded = shape.parameters * (1 + config.objective.has_critic) + adapters
        return self._width * (sharded / self._shards + whole_tower)

    @property
    def _gathered(self) -> float:
        """Under ZeRO-3: the module that is running, which may be all of a layer's experts, and those fetched ahead."""
        shape = self.shape
        running = max(shape.expert_parameters, shape.largest_in_a_layer, shape.head_parameters)
        return self._width * min(shape.parameters, running + _GATHERED_PARAMETERS)

    @property
    def _optimiser(self) -> float:
        """Float32 master weights, and Adam's two moments."""
        engine = self.config.engine
        if engine.adam_offload and self._on_gpu:
            return 0.0
        return 12 * self.trained_parameters / (self.ranks if engine.zero_stage else 1)

    @property
    def _gradients(self) -> float:
        """Their float32 sums over an update's packs. Below stage 2, a pack's own stay beside those."""
        if self._reduces_in_backward:
            return 4 * self.trained_parameters / self.ranks
        return (6 if self._width == 2 else 4) * self.trained_parameters

    @property
    def _reduces_in_backward(self) -> bool:
        return self.config.engine.zero_stage >= 2

    @property
    def _offloads_frozen_models(self) -> bool:
        return bool(self.config.engine.ref_offload) and self._on_gpu

    @property
    def _shards(self) -> int:
        return self.ranks if self.config.engine.zero_stage == 3 else 1

    @property
    def _on_gpu(self) -> bool:
        return self.config.cluster.device == "cuda"

    @property
    def _width(self) -> int:
        return bytes_per_value(self.config)
