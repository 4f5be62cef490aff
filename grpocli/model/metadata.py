"""What can be learned of a model without loading its weights."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig

from grpocli.errors import Unavailable, UserError, first_line
from grpocli.model import files
from grpocli.model.parts import is_wrapper
from grpocli.model.quantised import check_restorable
from grpocli.model.source import locate

_UNLIMITED_CONTEXT = 2**30
# A wrapper is loaded whole, though transformers can load the text model out of some.
_WRAPPER_CLASSES = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM")


def from_pretrained(loader: Any, described: str, name: Path | str, trusted: bool = False, **options: str) -> Any:
    """Load a config or a tokenizer. A failure becomes a message about the flag that is `described`."""
    try:
        return loader.from_pretrained(name, trust_remote_code=trusted, **options)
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
    config = from_pretrained(AutoConfig, f"--{flag} {name}", locate(flag, name).folder, trust_remote_code)
    check_restorable(f"--{flag} {name}", config)
    return config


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


def named_stop_ids(name: str, config: Any, tokenizer: Any) -> set[int]:
    """Chat models often end on a token that only one of their three configs names."""
    named = [tokenizer.eos_token_id, getattr(config.get_text_config(), "eos_token_id", None)]
    if (path := locate("pretrain", name).folder / files.GENERATION_CONFIG).exists():
        named.append(files.read_json(path).get("eos_token_id"))
    ids = [token for each in named for token in (each if isinstance(each, list) else [each])]
    return {token for token in ids if token is not None}
