"""problems.jsonl: each training problem with its record, in a form that can be trained on."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from grpocli.prompts.columns import DATA_SOURCE, Row
from grpocli.prompts.history import History
from grpocli.prompts.picture_marks import without_pictures
from grpocli.prompts.problem import Problem, data_source
from grpocli.prompts.problems import Problems
from grpocli.prompts.textfiles import exact_json
from grpocli.records import Metrics, PicturePaths
from grpocli.storage.files import atomically

_SECONDS_PER_SECOND_WRITING = 100  # a large data set is rewritten less often than every step


class ProblemsFile:
    """Keeps problems.jsonl up to date."""

    def __init__(self, folder: Path, problems: Problems, history: History, paths: PicturePaths) -> None:
        self._picture_paths = paths
        self._path, self._problems, self._history = folder / "problems.jsonl", problems, history
        self._has_several_sources = len({task.name for task in problems.by_task()}) > 1
        self._due = 0.0

    def log(self, metrics: Metrics, samples: Sequence[dict[str, Any]]) -> None:
        if metrics["step"] and time.monotonic() >= self._due:
            self._write()

    def close(self) -> None:
        if any(self._history[problem].visits for problem in self._problems.ids):
            self._write()

    def _write(self) -> None:
        started = time.monotonic()
        with atomically(self._path) as draft, draft.open("w") as file:
            file.writelines(exact_json(row) + "\n" for row in self._rows())
        self._due = started + _SECONDS_PER_SECOND_WRITING * (time.monotonic() - started)

    def _rows(self) -> Iterator[dict[str, Any]]:
        seen = set()
        for index, problem in enumerate(self._problems.ids):
            if problem in seen:
                continue
            seen.add(problem)
            stored = self._problems[index]
            row = as_row(stored, names_source=self._has_several_sources)
            if stored.pictures:  # The row's own question may mark them in another order.
                paths = self._picture_paths(stored.pictures)
                row = without_pictures(row) | {"problem": stored.question, "images": paths}
            visits = self._history[problem]
            record = {
                "problem_id": f"{problem:016x}",
                "source": stored.source_label,
                "visits": visits.visits,
                "pass_rate": visits.pass_rate,
                "last_pass_rate": visits.last_pass_rate,
            }
            displaced = {f"original_{name}": row[name] for name in record if name in row}
            yield displaced | row | record


def as_row(problem: Problem, *, names_source: bool) -> Row:
    """Its own columns, with `problem` and `answer` added where it has none so named.

    A gold that was an option's index is its letter, since a few of the rows may not show how indexes count. A row
    that `names_source` keeps its own rewards and columns when it is read among the rows of other sources.
    """
    row = {"problem": problem.question} | problem.columns
    if names_source and not data_source(row):
        row[DATA_SOURCE] = problem.task.name
    for name in problem.index_columns:
        row[name] = problem.golds[0]
    return row
