"""Turn a model's name into folders on this node, asking the hub as little as possible."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub

from grpocli.cluster.world import World
from grpocli.errors import Unavailable, UserError, first_line

log = logging.getLogger(__name__)

_ADAPTER_CONFIG = "adapter_config.json"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py"]
# In transformers' order of preference.
_WEIGHT_FILES = ("model.safetensors", "adapter_model.safetensors", "pytorch_model.bin", "adapter_model.bin")
_HUB_PATIENCE_SECONDS = 10

# Each hub model's snapshot. A process looks a name up once, so all its parts read one revision.
_snapshots: dict[str, Path] = {}


@dataclass(frozen=True)
class Source:
    name: str  # of the whole model, which for an adapter is its base
    folder: Path
    adapter: Path | None = None

    @property
    def tokenizer_folder(self) -> Path:
        return self.adapter if self.adapter and (self.adapter / "tokenizer_config.json").exists() else self.folder


def locate(flag: str, name: str, *, weights: bool = False, world: World | None = None) -> Source:
    """Where the model `name` lies, with its `weights` downloaded if asked. Given a `world`, a collective."""
    folder = _folder(f"--{flag} {name}", name, weights, world)
    if not (folder / _ADAPTER_CONFIG).exists():
        return Source(_portable_name(name), folder)
    base = _read_json(folder / _ADAPTER_CONFIG).get("base_model_name_or_path")
    if not base:
        raise UserError(f"--{flag} {name} names no base model. Set base_model_name_or_path in its {_ADAPTER_CONFIG}.")
    described = f"--{flag} {name} is an adapter, and the base in its {_ADAPTER_CONFIG}, {base},"
    return Source(_portable_name(base), _folder(described, base, weights, world), adapter=folder)


def weight_files(folder: Path) -> list[Path]:
    """Those that the folder holds or its index lists."""
    for name in _WEIGHT_FILES:
        if (folder / name).exists():
            return [folder / name]
        index = folder / f"{name}.index.json"
        if index.exists():
            return [folder / shard for shard in sorted(set(_read_json(index)["weight_map"].values()))]
    return []


def _portable_name(name: str) -> str:
    """An adapter records it, and is used from other working directories."""
    path = Path(name).expanduser()
    return str(path.absolute()) if os.path.isdir(path) else name


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Restore that file.") from error


def _folder(described: str, name: str, weights: bool, world: World | None) -> Path:
    path = Path(name).expanduser()
    if os.path.isdir(path):  # unlike Path's, it takes a name of any length
        return path
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise Unavailable(f"{described}: there is no such folder. Check the path.")
    fetch = partial(_fetch, described, name, weights)
    _snapshots[name] = fetch() if world is None else _fetch_together(fetch, weights, world)
    return _snapshots[name]


def _fetch_together(fetch: Callable[[], Path], weights: bool, world: World) -> Path:
    """The hub limits calls per address, so rank 0 asks, and another node only if it cannot see that cache."""
    folder = world.on_main(fetch)
    is_here = folder.is_dir() and (not weights or _has_weights(folder))
    return world.on_each_node(lambda: folder if is_here else fetch())


def _fetch(described: str, name: str, weights: bool) -> Path:
    try:
        folder = _snapshots[name] if name in _snapshots else _fetch_small_files(name)
        if weights and not _has_weights(folder):
            _fetch_weights(name, folder)
    except Exception as error:  # the hub client raises its HTTP library's types too
        raise Unavailable(
            f"{described} is not a model folder or a reachable hub model ({first_line(error)})."
            " Check the name and the network; a gated model needs HF_TOKEN."
        ) from error
    return folder


def _fetch_small_files(name: str) -> Path:
    if huggingface_hub.is_offline_mode():
        return _cached(name)
    log.info(f"Asking the hub for {name}. HF_HUB_OFFLINE=1 uses a cached copy without asking.")
    try:
        huggingface_hub.model_info(name, timeout=_HUB_PATIENCE_SECONDS)  # a download would wait without limit
    except Exception as error:
        if not any(huggingface_hub.try_to_load_from_cache(name, file) for file in ("config.json", _ADAPTER_CONFIG)):
            raise
        log.warning(f"Using the cached {name}, since asking the hub failed ({first_line(error)}).")
        return _cached(name)
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=_SMALL_FILES, ignore_patterns="*/*"))


def _cached(name: str) -> Path:
    configs = ["config.json", _ADAPTER_CONFIG]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=configs, local_files_only=True))


def _has_weights(folder: Path) -> bool:
    files = weight_files(folder)
    return bool(files) and all(file.exists() for file in files)


def _fetch_weights(name: str, snapshot: Path) -> None:
    log.info(f"Downloading the weights of {name}.")
    for file in [snapshot / each for each in _WEIGHT_FILES]:
        wanted = [each.name for each in weight_files(snapshot) or [file]]
        huggingface_hub.snapshot_download(name, revision=snapshot.name, allow_patterns=wanted)
        if _has_weights(snapshot):
            return
