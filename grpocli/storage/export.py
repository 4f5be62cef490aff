"""Save the policy as a folder that `from_pretrained` loads, in the class and the names that it started from."""

import json
import shutil
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig

from grpocli.cluster.world import World
from grpocli.config.memory.sizes import MODEL_FILE_BYTES
from grpocli.model import files
from grpocli.model.state_dict_adapter import NamedTensors
from grpocli.model.tokenizer import copy_tokenizer
from grpocli.model.weights import Weights
from grpocli.prompts.chat_format import ChatFormat
from grpocli.storage.files import atomically


def export_model(
    path: Path,
    weights: Weights,
    adapters: Any,
    chat_format: ChatFormat,
    world: World,
    further_files: Mapping[str, str] | None = None,
) -> None:
    """A collective. With LoRA the folder holds the model merged in float32, and the adapter alone in `adapter/`."""
    model, layout = weights.policy.model, weights.policy.state_dict_adapter
    adapter_state = _adapter_state(weights, adapters)
    tensors = weights.checkpoint_tensors(exact=True)
    dtype = model.dtype if adapters is None else torch.float32

    def write() -> None:
        with atomically(path) as draft:
            draft.mkdir()
            stored = ((name, tensor) for name, tensor in tensors if layout.stores(name))
            _write_weights(draft, chain(stored, layout.unloaded_tensors()))
            _write_config(draft, model, layout.source.folder, dtype)
            _write_generation_config(draft, model, layout.source.folder, chat_format)
            for name, text in (further_files or {}).items():
                (draft / name).write_text(text)
            copy_tokenizer(chat_format.tokenizer, draft)
            if adapters is not None:
                adapters.save_pretrained(draft / "adapter", state_dict=adapter_state, save_embedding_layers=False)

    def take_part() -> None:
        try:
            if world.is_main:
                write()
        finally:
            for _ in tensors:  # drawing each is a collective, which the others wait in even after a failed write
                pass

    world.on_each(take_part)


def _adapter_state(weights: Weights, adapters: Any) -> dict[str, Tensor]:
    if adapters is None:
        return {}
    factors = {name: each for name, each in adapters.named_parameters() if ".lora_" in name}
    return {name: weights.whole(each).to("cpu", copy=True) for name, each in factors.items()}


def _shards(tensors: NamedTensors) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > MODEL_FILE_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensor.nbytes
    yield shard


def _write_weights(folder: Path, tensors: NamedTensors) -> None:
    contents: list[list[str]] = []
    size = 0
    for shard in _shards(tensors):
        save_file(shard, folder / str(len(contents)), metadata={"format": "pt"})
        contents.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(contents) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(contents):
        file = f"model-{index + 1:05d}-of-{len(contents):05d}.safetensors"
        (folder / str(index)).rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index_text = json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=1)
    (folder / "model.safetensors.index.json").write_text(index_text)


def _write_config(folder: Path, model: Any, start: Path, dtype: torch.dtype) -> None:
    """Edits the starting file. transformers would write it anew under names that older readers pass over."""
    config = _as_trained(files.read_json(start / files.CONFIG), str(dtype).removeprefix("torch."))
    (folder / files.CONFIG).write_text(json.dumps(config | {"architectures": [type(model).__name__]}, indent=2))
    for pattern in (*files.PROCESSOR_FILES, *(["*.py"] if "auto_map" in config else [])):
        for file in start.glob(pattern):
            shutil.copyfile(file, folder / file.name)


def _as_trained(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """A config, and those of the model's parts within it, for dense weights of this precision."""
    parts = {name: _as_trained(part, dtype) for name, part in config.items() if isinstance(part, dict)}
    precision = {name: dtype for name in ("dtype", "torch_dtype") if config.get(name)}
    return {name: value for name, value in (config | parts | precision).items() if name != "quantization_config"}


def _write_generation_config(folder: Path, model: Any, start: Path, chat_format: ChatFormat) -> None:
    """So that the saved model ends a response where training did."""
    path = start / files.GENERATION_CONFIG
    config = files.read_json(path) if path.exists() else GenerationConfig.from_model_config(model.config).to_diff_dict()
    own = config.get("eos_token_id")
    changes: dict[str, Any] = {}
    if chat_format.stop_ids and set(own if isinstance(own, list) else [own]) != chat_format.stop_ids:
        changes["eos_token_id"] = sorted(chat_format.stop_ids)
    if list(chat_format.stop_strings) != (config.get("stop_strings") or []):
        changes["stop_strings"] = list(chat_format.stop_strings) or None
    if changes:
        config.pop("_from_model_config", None)  # or loading would rebuild it from config.json
    (folder / files.GENERATION_CONFIG).write_text(json.dumps(config | changes, indent=2))
