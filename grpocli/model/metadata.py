"""What can be learned of a model without loading its weights."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from grpocli.errors import Unavailable, UserError, first_line
from grpocli.model.parts import is_wrapper
from grpocli.model.source import locate
from grpocli.records import TokenIds

_UNLIMITED_CONTEXT = 2**30
# A wrapper is loaded whole, though transformers can load the text model out of some.
_WRAPPER_CLASSES = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM")


def _from_pretrained(loader: Any, described: str, folder: Path, trust_remote_code: bool) -> Any:
    try:
        return loader.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # a model's own code may raise anything
        raise _refusal(described, error) or Unavailable(
            f"{described} is not a model that transformers {transformers.__version__} can read ({first_line(error)})."
            " Check the name, or upgrade transformers."
        ) from error


def _refusal(described: str, error: Exception) -> UserError | None:
    if "trust_remote_code" not in str(error):
        return None
    return UserError(f"{described} comes with its own Python code. Read it, then pass --trust_remote_code.")


def load_config(flag: str, name: str, trust_remote_code: bool = False) -> Any:
    """For an adapter, that of its base."""
    transformers.logging.disable_progress_bar()
    return _from_pretrained(AutoConfig, f"--{flag} {name}", locate(flag, name).folder, trust_remote_code)


def load_tokenizer(flag: str, name: str, trust_remote_code: bool = False) -> Any:
    folder = locate(flag, name).tokenizer_folder
    tokenizer = _from_pretrained(AutoTokenizer, f"--{flag} {name}", folder, trust_remote_code)
    if not tokenizer("1 + 1", add_special_tokens=False).input_ids:
        raise UserError(f"--{flag} {name} holds no usable tokenizer. Name one with --tokenizer.")
    return tokenizer


def auto_class(config: Any) -> Any:
    """The loader that gives the checkpoint's own class."""
    if is_wrapper(config) and not config.is_encoder_decoder:
        for name in _WRAPPER_CLASSES:
            loader = getattr(transformers, name)
            if type(config) in loader._model_mapping or name in getattr(config, "auto_map", {}):
                return loader
    return transformers.AutoModelForCausalLM


def skeleton(flag: str, config: Any, trust_remote_code: bool = False) -> Any:
    """The model's modules and shapes, with no storage."""
    try:
        with torch.device("meta"):
            return auto_class(config).from_config(config, trust_remote_code=trust_remote_code)
    except ValueError as error:
        raise _refusal(f"--{flag}", error) or UserError(
            f"--{flag} is a {config.model_type} model. Choose a causal language model."
        ) from error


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
        folder = locate("pretrain", name).folder
        if (folder / "generation_config.json").exists():
            named.append(GenerationConfig.from_pretrained(folder).eos_token_id)
        ids = [token for each in named for token in (each if isinstance(each, list) else [each])]
        return cls(tokenizer, frozenset(token for token in ids if token is not None))

    @cached_property
    def _size(self) -> int:
        return len(self.tokenizer)

    def decode(self, token_ids: TokenIds | list[int]) -> str:
        """Special tokens stay, since `</think>` may be one. Ids that only the padded head has decode to nothing."""
        known = [token for token in map(int, token_ids) if token < self._size and token not in self.stop_ids]
        return self.tokenizer.decode(known, skip_special_tokens=False, clean_up_tokenization_spaces=False)
