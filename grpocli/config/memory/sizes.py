"""The sizes that decide a run's memory: those of its model, and of its sequences."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from grpocli.config.config import Config
from grpocli.config.values import comma_list

GIB = 2**30
MODEL_FILE_BYTES = 5 * 10**9  # the host holds one file of a model as it is saved
EXPERTS = "experts"  # the name under which a mixture's stacked weights are LoRA's targets


class PictureSizes(NamedTuple):
    """The largest that a run's pictures get."""

    in_a_prompt: int
    tokens: int  # of one


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """The sizes of a model that decide its memory. A width is the number of values for one token in one layer."""

    parameters: float
    layers: int
    hidden: int
    intermediate: int  # of a mixture of experts, the sum over those that one token passes, or a wider dense layer's
    vocabulary: int
    heads: int
    kv_heads: int
    head_size: int
    norm_width: int  # summed over a layer's norms
    largest_in_a_layer: int  # the values in that weight
    ties_head: bool = False  # the head is the embedding matrix
    tower_parameters: float = 0  # of the parts that text never reaches, which are frozen
    tower_width: int = 0  # what a layer of the vision tower holds at once, for each of a picture's tokens
    feature_width: int = 0  # what the tower gives for one
    adapter_widths: Mapping[str, int] = field(default_factory=dict)  # LoRA's parameters for each rank, by target

    routed_experts: int = 0  # how many get a copy of each token
    expert_parameters: int = 0  # in one layer

    attention_layers: int
    sliding_layers: int = 0  # among those
    window: int = 0
    latent_width: int = 0  # what latent attention caches in place of keys and values
    recurrent_layers: int = 0  # linear attention, state-space or convolutional
    recurrent_width: int = 0
    state_values: int = 0  # what such a layer remembers of one sequence
    convolved_values: int = 0  # and the last inputs of its convolution

    can_recompute: bool = True
    can_pack: bool = True
    holds_all_logits: bool = False  # it transforms them, so the head cannot run a slice at a time
    holds_all_scores: bool = False  # its attention is transformers' eager one

    @classmethod
    def guessed_from(cls, name: str) -> "ModelShape | None":
        """A typical decoder of the size that a name such as Qwen-1.5B states."""
        if not (size := re.search(r"(?<![A-Za-z\d.])(\d+(?:\.\d+)?)([BM])(?![A-Za-z])", name, re.IGNORECASE)):
            return None
        parameters = float(size[1]) * (1e9 if size[2] in "Bb" else 1e6)
        layers, heads = 28, 32
        hidden = round((parameters / (20 * layers)) ** 0.5)
        return cls(
            parameters=parameters,
            layers=layers,
            attention_layers=layers,
            hidden=hidden,
            intermediate=5 * hidden,
            vocabulary=152_000,
            heads=heads,
            kv_heads=heads // 8,
            head_size=hidden // heads,
            norm_width=2 * hidden,
            largest_in_a_layer=5 * hidden**2,
            adapter_widths={"q_proj": 25 * layers * hidden},
        )

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def head_parameters(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def text_parameters(self) -> float:
        return self.parameters - self.tower_parameters

    def splits_over(self, gpus: int) -> bool:
        """vLLM shares out the heads evenly. Where there are fewer key heads than GPUs, it copies them evenly."""
        return self.heads % gpus == 0 and (self.kv_heads % gpus == 0 or gpus % self.kv_heads == 0)

    def adapted_widths(self, config: Config) -> dict[str, int]:
        """The entries of `adapter_widths` that this run's LoRA adapts."""
        targets = {each.rpartition(".")[2] for each in comma_list(config.model.target_modules)}
        if targets & {"gate_proj", "up_proj", "down_proj", "gate_up_proj", "w1", "w2", "w3"}:
            targets.add(EXPERTS)
        adapted = {name: width for name, width in self.adapter_widths.items() if targets & {name, "all-linear"}}
        return adapted if config.model.lora_rank else {}


def bytes_per_value(config: Config) -> int:
    return 4 if config.dtype_name == "float32" else 2


def longest_sequence(config: Config) -> int:
    """A bound on the tokens in a prompt and a response that are trained on."""
    mode = config.mode
    if mode.dry_run:
        return mode.dry_run_prompt_len + mode.dry_run_response_len
    return _with_a_prompt(config, config.rollout.generate_max_length)


def longest_sample(config: Config) -> int:
    """The same for all that is sampled, in training or in evaluation, as far as the flags alone can tell."""
    if not (limit := config.evaluation.eval_generate_max_length) or config.mode.dry_run:
        return longest_sequence(config)
    return max(_with_a_prompt(config, limit), 0 if config.mode.eval_only else longest_sequence(config))


def largest_pack(config: Config) -> int:
    """A sequence that exceeds the token budget gets a pack of its own."""
    return max(config.engine.max_tokens_per_device, longest_sequence(config))


def _with_a_prompt(config: Config, response: int) -> int:
    return min(config.data.prompt_max_length + response, config.sampler.max_model_len or 2**62)


def cached_picture_tokens(config: Config, ranks: int) -> int:
    """Whose features a rank keeps: all of a small data set's, and otherwise its share of two steps' prompts."""
    return max(2**16, 2 * config.rollout.rollout_batch_size * config.data.prompt_max_length // ranks)
