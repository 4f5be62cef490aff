"""What sources and benchmarks are called in metrics, file names and flags."""

import re
from collections.abc import Sequence

from grpocli.prompts.columns import Row
from grpocli.prompts.problem import data_source
from grpocli.prompts.sources import stem
from grpocli.task import SourceName


def metric_safe(name: str) -> str:
    """It becomes part of metric names, and of file names."""
    return re.sub(r"[^\w.@+-]+", "_", name)


def name_of_file(source: str, among: Sequence[str]) -> SourceName:
    """Its file name, or all of its path where two of the sources `among` which it stands have the same."""
    is_clear = len({stem(each) for each in among}) == len(set(among))
    aliases = frozenset({source, stem(source), metric_safe(stem(source))})
    return SourceName(metric_safe(stem(source) if is_clear else source), aliases)


def name_of_benchmark(name: str, source: str) -> SourceName:
    """A reward that names a data set also grades the benchmarks that are its splits."""
    return SourceName(name, name_of_file(source, [source]).aliases)


def name_of_row(row: Row, file: SourceName) -> SourceName:
    """A row with a `data_source` belongs to the source of that name, which flags may also call by its file's."""
    if (own := data_source(row)) is None:
        return file
    return SourceName(metric_safe(own), file.aliases | {file.name, own})
