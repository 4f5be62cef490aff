"""What every check works with: the ranks, a folder that they share, and models and data made on the spot."""

import json
import zlib
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM, Qwen2Tokenizer

from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.hardware import settle
from grpocli.config.notes import USED_BY_CHECK_CLUSTER
from grpocli.config.resolve import resolve
from grpocli.config.views import LearnerConfig
from grpocli.learner.models import Models
from grpocli.model.loading import ModelLoader
from grpocli.storage.files import reporting_failure

TINY: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 2304,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.05,
}
QWEN_1_5B = {
    "model_type": "qwen2",
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


class Verdict(StrEnum):
    """How a check ended."""

    PASS = "pass"
    FAIL = "FAIL"
    SKIPPED = "skipped"


@dataclass(frozen=True)
class Finding:
    """A check's verdict, with the figure or the reason behind it."""

    verdict: Verdict
    figure: str

    @classmethod
    def of(cls, passed: bool, figure: str) -> "Finding":
        return cls(Verdict.PASS if passed else Verdict.FAIL, figure)

    @classmethod
    def skipped(cls, reason: str) -> "Finding":
        return cls(Verdict.SKIPPED, reason)


def write_random_model(folder: Path, shape: dict[str, Any], dtype: torch.dtype, device: torch.device) -> None:
    """With a tokenizer of single bytes."""
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=dtype)
    vocabulary = {token: index for index, token in enumerate(sorted(ByteLevel.alphabet()))}
    with reporting_failure(folder):
        model.save_pretrained(folder)
        Qwen2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)


def varied_reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Differs within every group, so that every step changes the weights."""
    return [zlib.crc32(json.dumps(ids).encode()) / 2**32 for ids in completion_ids]


@dataclass(frozen=True)
class Bench:
    """Makes the models and flags that the checks run on. Its methods are collectives."""

    config: Config  # the user's, settled
    world: World
    folder: Path

    @property
    def on_gpu(self) -> bool:
        return self.world.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.config.dtype_name)

    def model(self, name: str, shape: dict[str, Any]) -> str:
        folder = self.folder / name
        self.world.on_main(
            lambda: None if folder.exists() else write_random_model(folder, shape, self.dtype, self.world.device)
        )
        return str(folder)

    def flags(self, **changes: Any) -> Config:
        """A short run on the user's devices, precision and kernels, with the torch sampler unless changed."""
        problems = self.folder / "problems.jsonl"
        rows = "".join(
            json.dumps({"problem": f"What is {number} + 1?"}) + "\n" for number in range(4 * self.world.size)
        )
        self.world.on_main(lambda: problems.write_text(rows))
        chosen = {name: value for name, value in self.config.values().items() if name in USED_BY_CHECK_CLUSTER}
        short_run = {
            "check_cluster": False,
            "sampler": "torch",
            "num_gpus_per_actor": 1,
            "sampler_cache_gib": 0.1,
            "max_tokens_per_device": 1024,
            "prompt_data": str(problems),
            "prompt_template": "no",
            "reward_fn": f"{__file__}:{varied_reward.__name__}",
            "num_prompt_epoch": 10,
            "rollout_batch_size": 2 * self.world.size,
            "num_samples": 4,
            "steps_per_generation": 1,
            "generate_max_length": 24,
            "beta": 0,
            "learning_rate": 1e-3,
            "lr_scheduler": "constant",
        }
        return settle(resolve(chosen | short_run | changes), self.world.device.type, self.world.size)

    def models(self, config: Config, longest: int) -> Models:
        return Models(
            config.view(LearnerConfig), ModelLoader(config.model, self.dtype, self.world.device, longest), self.world
        )
