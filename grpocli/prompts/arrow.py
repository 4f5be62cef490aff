"""Rows from data sets of the hub, and from those that `save_to_disk` wrote. Nothing else imports datasets."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from grpocli.cluster.world import World
from grpocli.errors import Unavailable, UserError, first_line
from grpocli.prompts.columns import Row
from grpocli.prompts.textfiles import NumberedRows

_BATCH_ROWS, _BATCH_ROWS_WITH_BYTES = 2048, 16


class _Cached(NamedTuple):
    """A hub data set in the cache."""

    commit: str | None
    files: dict[str, list[str]]  # by split

    def is_here(self) -> bool:
        return all(os.path.exists(file) for files in self.files.values() for file in files)


class HubDatasets:
    """Fetches each data set at its commit in `pinned`, or else the newest. With a `world`, that is a collective."""

    def __init__(self, pinned: Mapping[str, str] | None = None, world: World | None = None) -> None:
        self.commits = dict(pinned or {})  # a data set's is under datasets/SOURCE, apart from any model's
        self._world = world

    def splits(self, source: str) -> dict[str, NumberedRows]:
        import datasets

        fetch = partial(self._fetch, source)
        cached = self._world.once_per_cache(fetch, _Cached.is_here) if self._world else fetch(None)
        if cached.commit:
            self.commits[f"datasets/{source}"] = cached.commit
        tables = {name: [datasets.Dataset.from_file(file) for file in files] for name, files in cached.files.items()}
        return {name: _dataset_rows(parts) for name, parts in tables.items()}

    def _fetch(self, source: str, like: _Cached | None) -> _Cached:
        import datasets

        subset, _, repository = source.rpartition("@")
        try:
            commit = like.commit if like else self.commits.get(f"datasets/{source}")
            loaded = datasets.load_dataset(repository, subset or None, revision=commit)
        except Exception as error:  # the hub client raises its HTTP library's types too
            raise Unavailable(
                f"{source!r} is not a local path, and the hub did not give it ({first_line(error)})."
                " Check the name and the network; a subset is written config@owner/name."
            ) from error
        cached = _cached(loaded)
        if commit and cached.commit not in (None, commit):  # Without the hub, the library takes its newest copy.
            return _cached(_other_commit(source, cached, commit))
        return cached


def _cached(loaded: Mapping[Any, Any]) -> _Cached:
    files = {str(name): [each["filename"] for each in split.cache_files] for name, split in loaded.items()}
    # The library names its cache folder after the commit, also where it could not ask the hub.
    folders = (Path(file).parent.name for each in files.values() for file in each)
    return _Cached(next((name for name in folders if re.fullmatch("[0-9a-f]{40}", name)), None), files)


def _other_commit(source: str, newest: _Cached, commit: str) -> Mapping[Any, Any]:
    """The cache keeps a subset's commits side by side, as SUBSET/VERSION/COMMIT."""
    from datasets.packaged_modules.cache.cache import Cache

    commits = Path(next(file for files in newest.files.values() for file in files)).parent.parent
    if not (commits / commit / "dataset_info.json").exists():
        raise Unavailable(
            f"This run uses the commit {commit} of {source!r}, which is not cached, and the hub cannot be asked."
            " Run the command once with the network."
        )
    repository = source.rpartition("@")[2]
    names = {"repo_id": repository, "dataset_name": repository.rpartition("/")[2], "config_name": commits.parent.name}
    return Cache(**names, version=commits.name, hash=commit).as_dataset()


def saved_splits(folder: Path) -> dict[str, NumberedRows]:
    import datasets

    loaded = datasets.load_from_disk(str(folder))
    splits = loaded if isinstance(loaded, dict) else {"": loaded}
    return {str(name): _dataset_rows([split]) for name, split in splits.items()}


def declared_files(folder: Path, subset: str | None) -> dict[str, list[Path]]:
    """By split, the files that `load_dataset` would read in this folder."""
    import datasets

    try:
        files = datasets.load_dataset_builder(str(folder.absolute()), subset).config.data_files
    except FileNotFoundError as error:
        raise UserError(f"{folder} holds no data files and was not written by save_to_disk. Check the path.") from error
    except ValueError as error:
        reason = " ".join(str(error).partition("Example of usage")[0].split())
        raise UserError(f"Cannot read {folder} ({reason}). A subset is written NAME@{folder}.") from error
    return {str(split): list(map(Path, each)) for split, each in files.items()}


def loaded_splits(folder: Path, subset: str | None) -> dict[str, NumberedRows]:
    import datasets

    try:
        loaded = datasets.load_dataset(str(folder.absolute()), subset)
    except datasets.exceptions.DatasetsError as error:
        raise UserError(f"Cannot read {folder} ({first_line(error.__cause__ or error)}). Check its files.") from error
    return {str(name): _dataset_rows([split]) for name, split in loaded.items()}


def _dataset_rows(parts: Iterable[Any]) -> NumberedRows:
    return arrow_rows(batch for part in parts for batch in part.with_format("arrow").iter(batch_rows(part.data.schema)))


def batch_rows(schema: Any) -> int:
    """Few where a column holds bytes, since a row of pictures may take megabytes."""
    return _BATCH_ROWS_WITH_BYTES if any("binary" in str(kind) for kind in schema.types) else _BATCH_ROWS


def arrow_rows(batches: Iterable[Any]) -> NumberedRows:
    def rows() -> Iterator[Row]:
        for batch in batches:
            for index, column in enumerate(batch.schema):
                if column.type == "float32":
                    # Widened directly, 0.1 would become 0.10000000149.
                    batch = batch.set_column(index, column.name, batch[index].cast("string").cast("float64"))
            yield from batch.to_pylist()

    return enumerate(rows(), start=1)
