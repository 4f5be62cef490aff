"""The files that a model's folder holds."""

import json
from pathlib import Path
from typing import Any

from grpocli.errors import UserError, first_line

CONFIG, ADAPTER_CONFIG, GENERATION_CONFIG = "config.json", "adapter_config.json", "generation_config.json"
TOKENIZER_FILES = """
    tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json chat_template.jinja
    chat_template.json tokenizer.model vocab.json merges.txt tekken.json
""".split()
TEMPLATE_FOLDER = "additional_chat_templates"  # holds NAME.jinja, of which tool_use is taken when there are tools
IMAGE_PROCESSOR_FILES = ["preprocessor_config.json", "processor_config.json"]  # the second has a section for it
PROCESSOR_FILES = [*IMAGE_PROCESSOR_FILES, "video_preprocessor_config.json"]
# In transformers' order of preference. An index lists the shards.
WEIGHT_FILES = """
    model.safetensors model.safetensors.index.json adapter_model.safetensors
    pytorch_model.bin pytorch_model.bin.index.json adapter_model.bin
""".split()


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Restore that file.") from error


def weight_files(folder: Path) -> list[Path]:
    """Those that the folder holds or its index lists."""
    first = next((folder / name for name in WEIGHT_FILES if (folder / name).exists()), None)
    if first and first.suffix == ".json":
        return [folder / shard for shard in sorted(set(read_json(first)["weight_map"].values()))]
    return [first] if first else []


def has_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(file.exists() for file in files)
