"""Open a data source, whether a file, a folder or a hub id, as named splits of rows."""

import glob
import os
import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from huggingface_hub import metadata_load

from grpocli.config.presets import DEMO_SOURCE, PICTURE_DEMO_SOURCE, TOOL_DEMO_SOURCE
from grpocli.errors import Unavailable, UserError, first_line
from grpocli.prompts import demo, demo_pictures
from grpocli.prompts.arrow import HubDatasets, arrow_rows, batch_rows, declared_files, loaded_splits, saved_splits
from grpocli.prompts.columns import ColumnSpec, RowOfFile, folders_of
from grpocli.prompts.text import MAX_FILE_BYTES, UNREADABLE, TextFile
from grpocli.prompts.textfiles import NumberedRows, json_splits, table_rows

Splits = dict[str, NumberedRows]

_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".tab", ".txt")
_SUFFIXES = (*_JSON, *_TABLES, ".parquet")
_NO_DATA = ("dataset_info.json", "dataset_infos.json", "config.json")  # what the hub keeps beside the data
_SPLIT_FOLDERS = ("train", "validation", "test")
# How the hub, Spark, Arrow and people number a table's files. aime_24 and aime_2024 are no shards.
_SHARD_NUMBER = re.compile(
    r"-\d+-of-\d+.*|^(?:part|shard|chunk|data)[-_.]?\d+.*|^\d+$|[-_.](?:(?:part|shard|chunk)[-_.]?\d+|0\d*|\d{5,})$"
    r"|(?<=^train)[-_.]?\d+$"
)


@dataclass(frozen=True)
class Reading:
    """What it takes to read a source: the columns to look for, --encoding, and the way to the hub."""

    question: ColumnSpec
    answer: ColumnSpec
    encoding: str | None
    hub: HubDatasets


# Each has the splits train and held_out.
GENERATED = {
    DEMO_SOURCE: demo.splits,
    TOOL_DEMO_SOURCE: demo.large_number_splits,
    PICTURE_DEMO_SOURCE: demo_pictures.splits,
}


def open_source(source: str, reading: Reading) -> Splits:
    """Lazy rows by split name. A source that has no splits gives one whose name is empty."""
    try:
        splits = next((found for kind in KINDS if (found := kind(source, reading)) is not None), None)
    except UNREADABLE as error:
        raise _unreadable(source, error) from error
    if splits is None:
        raise Unavailable(f"There is no file or folder {source!r}. Check the path; a hub id is owner/name.")
    return {name: _guarded(source, rows) for name, rows in splits.items()}


def _generated(source: str, _: Reading) -> Splits | None:
    if source not in GENERATED:
        return None
    return {name: enumerate(rows, start=1) for name, rows in GENERATED[source]().items()}


def _local(source: str, reading: Reading) -> Splits | None:
    path = Path(source).expanduser()
    if path.is_file():
        return _file(path, reading)
    if path.is_dir():
        return _in_folder(_folder(path, reading), path)
    subset, _, folder = source.partition("@")
    is_subset = re.fullmatch(r"[\w.-]+", subset) and folder and Path(folder).expanduser().is_dir()
    if not is_subset:
        return None
    return _in_folder(_downloaded(Path(folder).expanduser(), subset, reading), Path(folder).expanduser())


def _glob(source: str, reading: Reading) -> Splits | None:
    if not (matches := sorted(map(Path, glob.glob(str(Path(source).expanduser()), recursive=True)))):
        return None
    if not (files := _data_files(matches)):
        raise UserError(f"{source} holds no data files. Check the pattern.")
    return {"": chain.from_iterable(_all_rows(each, reading) for each in files)}


def _hub(source: str, reading: Reading) -> Splits | None:
    is_hub_id = re.fullmatch(r"([^@/]+@)?[\w-][\w.-]*/[\w.-]+", source) and not _looks_local(Path(source).expanduser())
    return reading.hub.splits(source) if is_hub_id else None


# Each opens a source of its kind, and gives None for any other. The first that knows a source opens it.
KINDS = (_generated, _local, _glob, _hub)


def _looks_local(path: Path) -> bool:
    return _suffix(path) in _SUFFIXES or path.parent.is_dir()


def _unreadable(source: str, error: Exception) -> UserError:
    return UserError(f"Cannot read {source} ({first_line(error)}). Check that it is whole and in the format it names.")


def _guarded(source: str, rows: NumberedRows) -> NumberedRows:
    try:
        yield from rows
    except UNREADABLE as error:
        raise _unreadable(source, error) from error


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def stem(source: str) -> str:
    path = Path(source)
    if not os.path.exists(source) and glob.has_magic(source):
        fixed = re.split(r"[*?[]", source)[0]
        return (
            re.sub(r"^(?:part|shard|chunk)$", "", os.path.basename(fixed).strip("-_.0"))
            or Path(fixed + "_").parent.resolve().name
        )
    return Path(path.name.removesuffix(".gz")).stem if _suffix(path) in _SUFFIXES else path.resolve().name


def _in_folder(splits: Splits, folder: Path) -> Splits:
    """Their relative paths are looked for there too."""
    folder = folder.absolute()
    return {
        name: ((number, RowOfFile(row, (*folders_of(row), folder))) for number, row in rows)
        for name, rows in splits.items()
    }


def _file(path: Path, reading: Reading) -> Splits:
    return _in_folder(_splits_of_file(path, reading), path.parent)


def _splits_of_file(path: Path, reading: Reading) -> Splits:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise UserError(f"{path} is over the limit of 16 GiB for one file. Split it, or keep fewer columns.")
    suffix = _suffix(path)
    if suffix in _JSON:
        return json_splits(TextFile(path, reading.encoding))
    if suffix in _TABLES:
        return {"": table_rows(TextFile(path, reading.encoding), reading.question, reading.answer)}
    if suffix == ".parquet":
        return {"": _parquet_rows(path)}
    raise UserError(f"{path} is not in a supported format. Save it as .jsonl, .json, .csv, .tsv or .parquet.")


def _parquet_rows(path: Path) -> NumberedRows:
    """Opened at its first row, since a folder may hold more shards than a process may have open."""
    from pyarrow import default_memory_pool
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if sum(group.total_byte_size for group in groups) > MAX_FILE_BYTES:
            raise UserError(f"{path} expands beyond the limit of 16 GiB for one file. Split it.")
        yield from arrow_rows(file.iter_batches(batch_rows(file.schema_arrow), use_threads=False))
    default_memory_pool().release_unused()  # A page of pictures may have taken hundreds of MB.


def _folder(path: Path, reading: Reading) -> Splits:
    if (path / "dataset_dict.json").exists() or (path / "state.json").exists():
        return saved_splits(path)
    by_split = [
        file for folder in _SPLIT_FOLDERS for file in (*path.glob(f"{folder}/*"), *path.glob(f"data/{folder}/*"))
    ]
    files = _data_files([*path.iterdir(), *path.glob("data/*"), *by_split])
    if not files or _declares_its_splits(path):
        return _downloaded(path, None, reading)
    names = [file.parent.name if file in by_split else _SHARD_NUMBER.sub("", stem(file.name)) for file in files]
    shards: dict[str, list[NumberedRows]] = {}
    for file, name in zip(files, names, strict=True):
        alone = stem(file.name) if names.count(name) == 1 and file not in by_split and "-of-" not in file.name else name
        for inner, rows in _file(file, reading).items():
            shards.setdefault(inner or alone or ("train" if any(names) else ""), []).append(rows)
    return {split: chain.from_iterable(parts) for split, parts in shards.items()}


def _declares_its_splits(folder: Path) -> bool:
    """Whether it has the hub's card, with one subset or with a default one."""
    card = folder / "README.md"
    if not (card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes())):
        return False
    subsets = (metadata_load(card) or {}).get("configs") or []
    return len(subsets) == 1 or any(each.get("default") or each.get("config_name") == "default" for each in subsets)


def _downloaded(folder: Path, subset: str | None, reading: Reading) -> Splits:
    """A copy of a hub data set. `datasets` says which files make each split; our readers never retype an answer."""
    files = declared_files(folder, subset)
    if not all(_suffix(file) in _SUFFIXES for each in files.values() for file in each):
        return loaded_splits(folder, subset)
    return {split: chain.from_iterable(_all_rows(file, reading) for file in each) for split, each in files.items()}


def _data_files(candidates: list[Path]) -> list[Path]:
    """Without the notes and marks that tools leave beside them."""
    named = (file for file in sorted(candidates) if not (file.name.startswith((".", "_")) or file.name in _NO_DATA))
    return [file for file in named if _suffix(file) in _SUFFIXES and file.suffix != ".txt"]


def _all_rows(file: Path, reading: Reading) -> NumberedRows:
    splits = _file(file, reading)
    if len(splits) > 1:
        raise UserError(f"{file} holds the splits {', '.join(splits)}, which a glob would mix. Name it on its own.")
    return next(iter(splits.values()))
