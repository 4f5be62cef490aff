"""What can be learned of a model without loading its weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from grpocli.errors import Unavailable, UserError, first_line
from grpocli.records import TokenIds

_UNLIMITED_CONTEXT = 2**30


def _from_pretrained(loader: Any, flag: str, name: str) -> Any:
    looks_local = name.startswith((".", "/", "~")) or name.count("/") > 1
    if looks_local and not Path(name).is_dir():
        raise Unavailable(f"--{flag} {name}: there is no such folder. Check the path.")
    try:
        return loader.from_pretrained(name)
    except Exception as error:  # the hub client raises its HTTP library's types too
        raise Unavailable(
            f"--{flag} {name} is not a model folder or a reachable hub model ({first_line(error)})."
            " Check the name and the network; a gated model needs HF_TOKEN."
        ) from error


def load_config(flag: str, name: str) -> Any:
    transformers.logging.disable_progress_bar()
    return _from_pretrained(AutoConfig, flag, name)


def load_tokenizer(flag: str, name: str) -> Any:
    tokenizer = _from_pretrained(AutoTokenizer, flag, name)
    if not tokenizer("1 + 1", add_special_tokens=False).input_ids:
        raise UserError(f"--{flag} {name} holds no usable tokenizer. Name one with --tokenizer.")
    return tokenizer


def skeleton(flag: str, config: Any) -> Any:
    """The model's modules and shapes, with no storage."""
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config)
    except ValueError as error:
        raise UserError(f"--{flag} is a {config.model_type} model. Choose a causal language model.") from error


def context_length(config: Any) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or _UNLIMITED_CONTEXT


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Any
    stop_ids: frozenset[int]

    @classmethod
    def of(cls, name: str, config: Any, tokenizer: Any) -> "Vocabulary":
        """Chat models often end on a token that only one of their three configs names."""
        named = [tokenizer.eos_token_id, getattr(config.get_text_config(), "eos_token_id", None)]
        if transformers.utils.cached_file(name, "generation_config.json", _raise_exceptions_for_missing_entries=False):
            named.append(GenerationConfig.from_pretrained(name).eos_token_id)
        ids = [token for each in named for token in (each if isinstance(each, list) else [each])]
        return cls(tokenizer, frozenset(token for token in ids if token is not None))

    @cached_property
    def _size(self) -> int:
        return len(self.tokenizer)

    def decode(self, token_ids: TokenIds | list[int]) -> str:
        """Special tokens stay, since `</think>` may be one. Ids that only the padded head has decode to nothing."""
        known = [token for token in map(int, token_ids) if token < self._size and token not in self.stop_ids]
        return self.tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False)
