"""Turn a model's name into folders on this node."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from grpocli.cluster.world import World
from grpocli.errors import Unavailable, UserError, first_line
from grpocli.model import files
from grpocli.model.hub import Snapshot, open_snapshot

# A process looks a hub model up once for each run, so all its parts read one commit.
_snapshots: dict[str, Snapshot] = {}
_revisions: dict[str, str] = {}


@dataclass(frozen=True)
class Source:
    """The folders that hold a model."""

    name: str  # of the whole model, which for an adapter is its base
    folder: Path
    adapter: Path | None = None

    @property
    def tokenizer_folder(self) -> Path:
        return self.adapter if self.adapter and (self.adapter / "tokenizer_config.json").exists() else self.folder


def locate(flag: str, name: str, *, weights: bool = False, world: World | None = None) -> Source:
    """Where the model `name` lies, with its `weights` downloaded if asked. Given a `world`, a collective."""
    described, folder = f"--{flag} {name}", partial(_folder, weights=weights, world=world)
    own = folder(described, name, _revisions.get(name))
    if not (own / files.ADAPTER_CONFIG).exists():
        return Source(_portable_name(name), own)
    adapter = files.read_json(own / files.ADAPTER_CONFIG)
    if not (base := adapter.get("base_model_name_or_path")):
        raise UserError(f"{described} names no base model. Set base_model_name_or_path in its {files.ADAPTER_CONFIG}.")
    described += f" is an adapter, and the base in its {files.ADAPTER_CONFIG}, {base},"
    revision = _revisions.get(base) or adapter.get("revision")
    return Source(_portable_name(base), folder(described, base, revision), adapter=own)


def commits() -> dict[str, str]:
    """The commit of each hub model that has been located, by name."""
    return {name: snapshot.folder.name for name, snapshot in _snapshots.items()}


def use_revisions(revisions: Mapping[str, str]) -> None:
    """Begin a run, in which these hub models are read at these revisions and any other at its newest."""
    _snapshots.clear()
    _revisions.clear()
    _revisions.update(revisions)


def _portable_name(name: str) -> str:
    """An adapter records it, and is used from other working directories."""
    path = Path(name).expanduser()
    return str(path.absolute()) if os.path.isdir(path) else name


def _folder(described: str, name: str, revision: str | None, weights: bool, world: World | None) -> Path:
    path = Path(name).expanduser()
    if os.path.isdir(path):  # unlike Path's, it takes a name of any length
        return path
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise Unavailable(f"{described}: there is no such folder. Check the path.")

    def is_here(snapshot: Snapshot) -> bool:
        return snapshot.folder.is_dir() and (not weights or files.has_weights(snapshot.folder))

    def fetch(like: Snapshot | None) -> Snapshot:
        try:
            snapshot = _snapshots.get(name) or open_snapshot(name, like.folder.name if like else revision)
            if not is_here(snapshot):
                snapshot.fetch_weights()
        except Exception as error:  # the hub client raises its HTTP library's types too
            raise Unavailable(
                f"{described} is not a model folder or a reachable hub model ({first_line(error)})."
                " Check the name, any --revision and the network; a gated model needs HF_TOKEN."
            ) from error
        return snapshot

    _snapshots[name] = world.once_per_cache(fetch, is_here) if world else fetch(None)
    return _snapshots[name].folder
