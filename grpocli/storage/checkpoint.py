"""The checkpoint format: whole tensors in safetensors shards, and JSON. It names no rank and no ZeRO stage."""

import json
import logging
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from grpocli.cluster.world import World
from grpocli.errors import UserError, first_line
from grpocli.storage.files import atomically, step_folders

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_MANIFEST = "checkpoint.json"
_SHARD_BYTES = 2**29

NamedTensors = Iterator[tuple[str, Tensor]]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return self.manifest["state"]["step"]

    def tensor(self, name: str) -> Tensor:
        if name not in self.manifest["tensors"]:
            raise UserError(f"{self.path} holds no {name}. Resume with the model and method that it was written with.")
        with safetensors.safe_open(self.path / self.manifest["tensors"][name], "pt") as shard:
            return shard.get_tensor(name)


class TornCheckpoint(Exception):
    pass


def write_checkpoint(path: Path, tensors: NamedTensors, contents: dict[str, Any], world: World) -> None:
    """A collective, since drawing each tensor is one. Rank 0 writes, holding one shard in memory at a time."""

    def write() -> None:
        try:
            with atomically(path) as draft:
                _write_files(draft, tensors, contents)
        finally:
            _drain(tensors)  # after a failed write, the other ranks still wait in the remaining collectives

    if not world.is_main:
        _drain(tensors)
    world.on_main(write)


def _drain(tensors: NamedTensors) -> None:
    for _ in tensors:
        pass


def _write_files(folder: Path, tensors: NamedTensors, contents: dict[str, Any]) -> None:
    folder.mkdir()
    checksums: dict[str, int] = {}
    locations: dict[str, str] = {}
    for number, shard in enumerate(_shards(tensors)):
        name, data = f"shard_{number:05d}.safetensors", safetensors.torch.save(shard)
        (folder / name).write_bytes(data)
        checksums[name] = zlib.crc32(data)
        locations |= dict.fromkeys(shard, name)
    manifest = {"format_version": FORMAT_VERSION, **contents, "crc32": checksums, "tensors": locations}
    (folder / _MANIFEST).write_text(json.dumps(manifest, indent=1))


def _shards(tensors: NamedTensors) -> Iterator[dict[str, Tensor]]:
    shard, size = {}, 0
    for name, tensor in tensors:
        shard[name] = tensor.detach().to("cpu", copy=True).contiguous()
        if (size := size + tensor.nbytes) >= _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
    if shard:
        yield shard


def open_checkpoint(path: Path) -> Checkpoint:
    try:
        manifest = json.loads((path / _MANIFEST).read_text())
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, from a newer grpo-train. Upgrade to resume it.")
        for name, checksum in manifest["crc32"].items():
            if _checksum(path / name) != checksum:
                raise TornCheckpoint(f"{name} fails its checksum")
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise TornCheckpoint(first_line(error)) from error
    return Checkpoint(path, manifest)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def newest_checkpoint(parent: Path) -> Checkpoint | None:
    for path in reversed(step_folders(parent).values()):
        try:
            return open_checkpoint(path)
        except TornCheckpoint as damage:
            log.warning(f"Passing over the torn checkpoint {path} ({damage}).")
    return None
