"""Save the policy as a folder that `from_pretrained` loads, in the class and the names that it started from."""

import copy
import json
import logging
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from grpocli.cluster.world import World
from grpocli.model.origin import NamedTensors
from grpocli.model.weights import Weights
from grpocli.storage.files import atomically

log = logging.getLogger(__name__)

_FILE_BYTES = 50 * 10**9  # as in transformers
_COMPANIONS = ("*processor*.json", "chat_template.json", "tekken.json")


class Stops(NamedTuple):
    """Where training ended a response."""

    token_ids: Collection[int] = ()
    strings: Sequence[str] = ()


def export_model(
    path: Path,
    weights: Weights,
    adapters: Any,
    tokenizer: Any,
    world: World,
    stops: Stops | None = None,
    further_files: Mapping[str, str] | None = None,
) -> None:
    """A collective. With LoRA the folder holds the merged model, and the adapter alone in `adapter/`."""
    model, origin = weights.policy.model, weights.policy.origin
    adapter_state = _adapter_state(weights, adapters)
    if adapters is not None and model.dtype != torch.float32:
        log.info(
            f"Merging in {str(model.dtype).removeprefix('torch.')} keeps {weights.share_kept_by_merging():.0%} of the"
            f" adapter's change. {path / 'adapter'} holds all of it."
        )
    tensors = weights.checkpoint_tensors()

    def write() -> None:
        with atomically(path) as draft:
            draft.mkdir()
            stored = ((name, tensor) for name, tensor in tensors if origin.stores(name))
            _write_weights(draft, chain(stored, origin.unloaded_tensors()))
            _write_configs(draft, model, origin.source.folder, stops or Stops())
            for name, text in (further_files or {}).items():
                (draft / name).write_text(text)
            tokenizer.save_pretrained(draft)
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
        if shard and size + tensor.nbytes > _FILE_BYTES:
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
    files: dict[str, str] = {}
    for index, names in enumerate(contents):
        file = f"model-{index + 1:05d}-of-{len(contents):05d}.safetensors"
        (folder / str(index)).rename(folder / file)
        files |= dict.fromkeys(names, file)
    index_text = json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=1)
    (folder / "model.safetensors.index.json").write_text(index_text)


def _write_configs(folder: Path, model: Any, start: Path, stops: Stops) -> None:
    own_code = ["*.py"] if hasattr(model.config, "auto_map") else []
    for pattern in (*_COMPANIONS, *own_code):
        for file in start.glob(pattern):
            shutil.copyfile(file, folder / file.name)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    if generation_config := copy.deepcopy(getattr(model, "generation_config", None)):
        if stops.token_ids:
            own = generation_config.eos_token_id
            if set(own if isinstance(own, list) else [own]) != set(stops.token_ids):
                generation_config.eos_token_id = sorted(stops.token_ids)
            generation_config.stop_strings = list(stops.strings) or None
            generation_config._from_model_config = False  # or loading would rebuild it from config.json
        # Its own save_pretrained refuses an inconsistent one, though published models ship them.
        generation_config.to_json_file(folder / "generation_config.json")
