"""Load a tokenizer as its tokenizer.json defines it, and copy its files to a saved model."""

import json
import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from grpocli.errors import UserError
from grpocli.model import files
from grpocli.model.metadata import from_pretrained
from grpocli.model.source import commits, locate

_SETTINGS = "tokenizer_config.json"
_PROBE = " Add 12345 and 4.\n\n  Is $x^2 ≤ 7$? It's 答案."


def load_tokenizer(flag: str, name: str, trust_remote_code: bool = False) -> Any:
    """AutoTokenizer would rebuild it by the rules of the class that its config names, which may be another family's."""
    source, described = locate(flag, name), f"--{flag} {name}"
    folder = source.tokenizer_folder
    has_own_code = (folder / _SETTINGS).exists() and "auto_map" in files.read_json(folder / _SETTINGS)
    owner = source.name if folder == source.folder else name
    if (folder / "tokenizer.json").exists() and not (has_own_code and trust_remote_code):
        tokenizer = from_pretrained(PreTrainedTokenizerFast, described, folder)
    elif commit := commits().get(owner):  # only its class knows which further files to fetch
        tokenizer = from_pretrained(AutoTokenizer, described, owner, trust_remote_code, revision=commit)
    else:
        tokenizer = from_pretrained(AutoTokenizer, described, folder, trust_remote_code)
    if not _ids(tokenizer):
        raise UserError(f"{described} holds no usable tokenizer. Name one with --tokenizer.")
    tokenizer.name_or_path = str(folder)
    return tokenizer


def use_processors_template(tokenizer: Any) -> None:
    """Multimodal models may keep their chat template in a file that only their processor reads."""
    path = Path(tokenizer.name_or_path, "chat_template.json")
    if not tokenizer.chat_template and path.exists():
        tokenizer.chat_template = files.read_json(path).get("chat_template")


def copy_tokenizer(tokenizer: Any, target: Path) -> None:
    """Copies the files as they are, since older releases of transformers cannot read those that a newer one writes."""
    folder = Path(tokenizer.name_or_path)
    own_code = ["*.py"] if "auto_map" in tokenizer.init_kwargs else []
    templates = f"{files.TEMPLATE_FOLDER}/*.jinja"
    for pattern in (*files.TOKENIZER_FILES, templates, *tokenizer.vocab_files_names.values(), *own_code):
        for file in folder.glob(pattern):
            copy = target / file.relative_to(folder)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    if (target / _SETTINGS).exists() and not own_code and _is_misread(tokenizer, target):
        settings = files.read_json(target / _SETTINGS) | {"tokenizer_class": "PreTrainedTokenizerFast"}
        (target / _SETTINGS).write_text(json.dumps(settings, indent=2))


def _is_misread(tokenizer: Any, folder: Path) -> bool:
    """Whether the class that the config names would give other ids than the run trained on."""
    usual = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return isinstance(usual, PreTrainedTokenizerFast) and _ids(usual) != _ids(tokenizer)


def _ids(tokenizer: Any) -> list[int]:
    return tokenizer(_PROBE, add_special_tokens=False).input_ids
