"""The source whose problems are the rows of a file, a folder or a data set."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from grpocli.answers.golds import UnusableGold, gold_answers, is_reliable
from grpocli.config.sections import DataConfig
from grpocli.errors import UserError
from grpocli.prompts.columns import ENV_SEED, ColumnPath, ColumnSpec, Row
from grpocli.prompts.problem import Problem, RowCounts
from grpocli.prompts.questions import Example, RowReader
from grpocli.prompts.spool import Spool
from grpocli.prompts.tasks import TaskResolver
from grpocli.prompts.textfiles import NumberedRows
from grpocli.prompts.turns import UnusableQuestion
from grpocli.task import Task

log = logging.getLogger(__name__)

_ROWS_TO_DETECT_COLUMNS = 100
_ROWS_TO_NAME = 10
_REASONS: dict[type, str] = {UnicodeEncodeError: "invalid Unicode", RecursionError: "nested too deeply"}

_cached_golds = lru_cache(2**16)(gold_answers)
_is_reliable = lru_cache(2**16)(is_reliable)


@dataclass(frozen=True)
class RowRules:
    """How rows are read."""

    data: DataConfig
    question: ColumnSpec
    answer: ColumnSpec
    tasks: TaskResolver
    drops_unreliable_golds: bool = False


class RowSource:
    """Checks each row once and keeps the usable ones on disk. A position is an offset in that file."""

    def __init__(self, name: str, short_name: str, rows: NumberedRows, limit: int | None, rules: RowRules) -> None:
        """`short_name` is the one in metrics, and `limit` the most rows to read."""
        self.name, self.origin = name, ""
        self._short_name, self._rows, self._limit, self._rules = short_name, rows, limit, rules
        self._spool = Spool()

    def problem_at(self, position: int) -> Problem:
        return self._spool.read(position)

    def scan(self, counts: RowCounts) -> Iterator[tuple[int, Problem]]:
        rules = self._rules
        head = list(islice(self._rows, _ROWS_TO_DETECT_COLUMNS))
        if not head:
            raise UserError(f"{self.name} holds no rows. Check the file.")
        reader = RowReader(
            rules.data,
            (rules.question, rules.answer),
            [row for _, row in head],
            self.name,
            needs_answer=rules.tasks.needs_gold(self._short_name),
        )
        self.origin = "columns " + " and ".join(
            ".".join(path) for path in (reader.question_path, reader.answer_path) if path
        )
        task = rules.tasks.resolve(self._short_name, reader.first_questions())
        named: list[str] = []
        dropped = 0
        for number, row, options in islice(reader.with_options(chain(head, self._rows)), self._limit):
            counts.total += 1
            try:
                problem = _problem(row, reader.read(number, row, options), task, self.name, reader.answer_path)
                if self._is_kept(problem, counts):
                    position = self._spool.write(problem)
                else:
                    continue
            except (UnusableQuestion, UnusableGold, UnicodeEncodeError, RecursionError) as error:
                dropped += 1
                counts.dropped["unusable"] += 1
                if len(named) < _ROWS_TO_NAME:
                    named.append(f"row {number} ({_REASONS.get(type(error), error)})")
            else:
                yield position, problem
        self._spool.flush()
        reader.report()
        if dropped:
            more = ", ..." if dropped > len(named) else ""
            log.warning(f"{self.name}: dropped {dropped} unusable row(s): {', '.join(named)}{more}.")

    def _is_kept(self, problem: Problem, counts: RowCounts) -> bool:
        """Notes a gold that only its very words would match, where that matters."""
        drops = self._rules.drops_unreliable_golds
        if (drops or problem.task.needs_gold) and problem.golds and not any(map(_is_reliable, problem.golds)):
            counts.unreliable_golds.append(problem.golds[0])
            return not drops
        return True


class StoredSource:
    """The problems that a run has stored with `as_stored`. One without a gold stays, as it did in that run."""

    def __init__(self, name: str, stored: Iterable[Row], tasks: TaskResolver) -> None:
        self.name, self.origin = name, "stored with its run"
        self._problems = []
        for each in stored:
            task = tasks.resolve(name, [])
            example = Example(each["problem"], each["answer"], each["answer"])
            self._problems.append(_problem(each["row"], example, task, each["source"], None, needs_gold=False))

    def scan(self, counts: RowCounts) -> Iterator[tuple[int, Problem]]:
        counts.total += len(self._problems)
        return enumerate(self._problems)

    def problem_at(self, position: int) -> Problem:
        return self._problems[position]


def as_stored(problem: Problem) -> Row:
    """All that was read of a problem."""
    return {"problem": problem.question, "answer": problem.gold_cell, "source": problem.source, "row": problem.columns}


def as_row(problem: Problem) -> Row:
    """Its own columns, with `problem` and `answer` added where it has none so named.

    A gold that was an option's index is its letter, since a few of the rows may not show how indexes count.
    """
    row = {"problem": problem.question} | problem.columns
    return row | dict.fromkeys(problem.index_columns, problem.golds[0])


def _problem(
    row: Row, example: Example, task: Task, source: str, answer_path: ColumnPath | None, *, needs_gold: bool = True
) -> Problem:
    question, answer, gold = example
    golds = _golds(gold, is_needed=needs_gold and task.needs_gold)
    columns = {"answer": answer} | row
    names = ("answer", *(answer_path or ())[:1]) if gold != answer and isinstance(gold, str) else ()
    problem = Problem(
        question=question,
        task=task,
        source=source,
        columns=columns,
        golds=golds,
        gold_cell=gold,
        gold_is_value=bool(golds),
        seed=row.get(ENV_SEED),
        index_columns=tuple(name for name in names if columns.get(name) == answer),
    )
    _ = problem.identity  # raises for text that is not valid Unicode
    return problem


def _golds(cell: Any, *, is_needed: bool) -> tuple[str, ...]:
    try:
        return _cached_golds(cell) if isinstance(cell, str) else gold_answers(cell)
    except UnusableGold:
        if is_needed:
            raise
        return ()
