"""The checkpoint format: whole tensors in safetensors shards, and JSON. It names no rank and no ZeRO stage."""

import json
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import safetensors.numpy
import safetensors.torch
from torch import Tensor

from grpocli.cluster.world import Mapper, World
from grpocli.config.migration import migrated
from grpocli.errors import UserError, first_line
from grpocli.model.state_dict_adapter import NamedTensors
from grpocli.records import Arrays
from grpocli.storage.files import atomically, reporting_failure, step_folders, sync

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_MANIFEST = "checkpoint.json"
_ARRAYS = "progress.safetensors"
_SHARD_BYTES = 2**29


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint folder whose checksums hold."""

    path: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        return self.manifest["state"]["step"]

    def tensor(self, name: str) -> Tensor:
        """Mapped from its file, not read."""
        stored = name if name in self.manifest["tensors"] else self._by_text_name.get(_text_name(name))
        if stored is None:
            raise UserError(f"{self.path} holds no {name}. Resume with the model and method that it was written with.")
        with safetensors.safe_open(self.path / self.manifest["tensors"][stored], "pt") as shard:
            return shard.get_tensor(stored)

    def arrays(self) -> Arrays:
        """The responses in flight and the prompts' history. Format 1 has neither, and so resumes with none."""
        return safetensors.numpy.load_file(self.path / _ARRAYS) if _ARRAYS in self.manifest["crc32"] else {}

    @cached_property
    def _by_text_name(self) -> dict[str, str]:
        return {_text_name(name): name for name in self.manifest["tensors"]}


def _text_name(name: str) -> str:
    """A multimodal model's tensor may have been stored with or without the wrapper around its text model."""
    return re.sub(r"\blanguage_model\.", "", name)


class TornCheckpoint(Exception):
    """A checkpoint's files are missing or damaged."""


def write_checkpoint(
    path: Path, tensors: NamedTensors, contents: dict[str, Any], world: World, arrays: Arrays | None = None
) -> None:
    """A collective, since drawing each tensor is one. Every rank that sees the folder writes a share."""
    with ExitStack() as pending:  # rank 0's draft, which a failure on any rank removes

        def start() -> Path:
            draft = pending.enter_context(atomically(path))
            with reporting_failure(path):
                draft.mkdir()
            return draft

        def finish() -> None:
            data = safetensors.numpy.save(arrays or {})
            manifest["crc32"][_ARRAYS] = zlib.crc32(data)
            with reporting_failure(path):
                (draft / _ARRAYS).write_bytes(data)
                (draft / _MANIFEST).write_text(json.dumps(manifest, indent=1))
            pending.close()

        draft = world.on_main(start)
        writers = [rank for rank, sees_it in enumerate(world.gather(draft.is_dir())) if sees_it]
        manifest: dict[str, Any] = {"format_version": FORMAT_VERSION, **contents, "crc32": {}, "tensors": {}}
        for number, shard in enumerate(_shards(tensors, writers, world.rank)):
            name = f"shard_{number * world.size + world.rank:05d}.safetensors"
            for part in world.on_each(partial(_write_shard, draft / name, shard, path)):
                for field, entries in part.items():
                    manifest[field] |= entries
        world.on_main(finish)


def _shards(tensors: NamedTensors, writers: list[int], rank: int) -> Iterator[dict[str, Tensor]]:
    """This rank's share of each round. The shares fill evenly, so that all are written at the same time."""
    shard = {}
    loads = dict.fromkeys(writers, 0)
    for name, tensor in tensors:
        writer = min(loads, key=loads.__getitem__)
        loads[writer] += tensor.nbytes
        if writer == rank:
            shard[name] = tensor.detach().to("cpu", copy=True).contiguous()
        if min(loads.values()) >= _SHARD_BYTES:
            yield shard
            shard = {}
            loads = dict.fromkeys(writers, 0)
    yield shard


def _write_shard(file: Path, shard: dict[str, Tensor], checkpoint: Path) -> dict[str, dict[str, Any]]:
    """Returns what the manifest gains."""
    if not shard:
        return {}
    data = safetensors.torch.save(shard)
    with reporting_failure(checkpoint):
        file.write_bytes(data)
        sync(file)  # rank 0 cannot flush another node's writes
    return {"crc32": {file.name: zlib.crc32(data)}, "tensors": dict.fromkeys(shard, file.name)}


def open_checkpoint(path: Path, mapper: Mapper = map) -> Checkpoint:
    """`mapper` may spread the checksums over the ranks."""
    try:
        manifest = json.loads((path / _MANIFEST).read_text())
        version = manifest["format_version"]
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, from a newer grpo-train. Upgrade to resume it.")
        files = [path / name for name in manifest["crc32"]]
        for file, checksum in zip(files, checksums(files, mapper), strict=True):
            if checksum != manifest["crc32"][file.name]:
                raise TornCheckpoint(f"{file.name} fails its checksum")
        if "run" in manifest:
            manifest["run"] = migrated(manifest["run"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError) as error:
        raise TornCheckpoint(first_line(error)) from error
    return Checkpoint(path, manifest)


def is_rolling(path: Path) -> bool:
    """A checkpoint that cannot be read is not, so it is never dropped as one."""
    try:
        return json.loads((path / _MANIFEST).read_text()).get("rolling", False)
    except (OSError, ValueError):
        return False


def checksums(files: Sequence[Path], mapper: Mapper) -> list[int]:
    """Another rank may not see a file, so only this one's failure to read it counts."""
    found = zip(files, mapper(_checksum_if_readable, files), strict=True)
    return [_checksum(file) if checksum is None else checksum for file, checksum in found]


def _checksum_if_readable(path: Path) -> int | None:
    try:
        return _checksum(path)
    except OSError:
        return None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def newest_checkpoint(parent: Path, mapper: Mapper = map) -> Checkpoint | None:
    for path in reversed(step_folders(parent).values()):
        try:
            return open_checkpoint(path, mapper)
        except TornCheckpoint as damage:
            log.warning(f"Passing over the torn checkpoint {path} ({damage}).")
    return None
