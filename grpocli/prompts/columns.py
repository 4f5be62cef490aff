"""Find the question and the answer among a data set's columns."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from grpocli.errors import UserError

Row = dict[str, Any]
ColumnPath = tuple[str, ...]

_DEEPEST_COLUMN = 32
EMPTY_CELLS = ("", "[]", "{}", "none", "null", "nan")  # as tables write them, in lower case
ENV_QUESTION, ENV_SEED = "env_question", "env_seed"  # the columns that --env adds to each row
DATA_SOURCE = "data_source"  # the column in which verl's rows name their source

# In order of preference.
QUESTION_NAMES = (
    "problem",
    "question",
    "prompt",
    "messages",
    "input",
    "query",
    "conversations",
    "conversation",
    "instruction",
)
ANSWER_NAMES = ("answer", "final_answer", "reward_model.ground_truth", "ground_truth", "label", "target", "solution")


class RowOfFile(Row):
    """A row that knows the folders in which its relative paths are looked for."""

    __slots__ = ("folders",)

    def __init__(self, cells: Row, folders: tuple[Path, ...]) -> None:
        super().__init__(cells)
        self.folders = folders


def folders_of(row: Row) -> tuple[Path, ...]:
    return row.folders if isinstance(row, RowOfFile) else ()


@lru_cache(2**12)  # it is asked for each cell of each row
def fold(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


@dataclass(frozen=True)
class ColumnSpec:
    """A column to look for: the one that a flag names, or else one with a usual name."""

    advice: str  # how the user names it, for messages
    given: str | None
    usual: tuple[str, ...]
    may_fall_back: bool = False  # use a usual name if the given one is absent or empty

    @property
    def names(self) -> tuple[str, ...]:
        if self.given is None:
            return self.usual
        return (fold(self.given), *(self.usual if self.may_fall_back else ()))

    def pick(self, available: Iterable[str]) -> str | None:
        listed = list(available)
        if self.given in listed:
            return self.given
        folded = {fold(name): name for name in reversed(listed)}
        return next((folded[name] for name in self.names if name in folded), None)

    def is_given(self, path: ColumnPath | None) -> bool:
        """Whether it is the column that the flag names."""
        return path is not None and self.given is not None and fold(".".join(path)) == fold(self.given)

    def find(self, rows: Sequence[Row], source: str) -> ColumnPath | None:
        """The column's path in these rows. None only if no flag insists on it."""
        paths = _paths(rows)
        # A table that serves several tasks keeps the columns that one of them leaves empty.
        is_settled = self.given in paths and not self.may_fall_back
        name = self.pick(paths if is_settled else _filled(paths, rows, self.names)) or self.pick(paths)
        if name is None and self.given is not None and not self.may_fall_back:
            raise self.missing(rows, source)
        return None if name is None else paths[name]

    def require(self, rows: Sequence[Row], source: str) -> ColumnPath:
        if (path := self.find(rows, source)) is None:
            raise self.missing(rows, source)
        return path

    def missing(self, rows: Sequence[Row], source: str) -> UserError:
        sought = repr(self.given) if self.given else f"named {' or '.join(self.usual[:3])}"
        present = ", ".join(repr(name[:40]) for name in list(_paths(rows))[:20])
        return UserError(f"{source} has no column {sought}. Its columns: {present}. {self.advice}")


def _paths(rows: Sequence[Row]) -> dict[str, ColumnPath]:
    def walk(value: Row, prefix: ColumnPath) -> Iterator[ColumnPath]:
        for key, inner in value.items():
            yield (*prefix, key)
            if isinstance(inner, dict) and len(prefix) < _DEEPEST_COLUMN:
                yield from walk(inner, (*prefix, key))

    return {".".join(path): path for row in rows for path in walk(row, ())}


def _filled(paths: dict[str, ColumnPath], rows: Sequence[Row], names: Sequence[str]) -> Iterator[str]:
    for name, path in paths.items():
        if fold(name) in names and any(cell(row, path) not in (None, "", []) for row in rows):
            yield name


def cell(row: Row, path: ColumnPath) -> Any:
    value: Any = row
    for key in path:
        if not isinstance(value, dict):
            return None
        spellings = (name for name in value if fold(name) == fold(key))
        value = value.get(key if key in value else next(spellings, None))
    return value
