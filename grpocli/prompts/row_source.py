"""The source whose problems are the rows of a file, a folder or a data set."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, islice, tee
from typing import NamedTuple

from grpocli.answers.golds import UnusableGold, is_reliable
from grpocli.config.sections import DataConfig, RewardConfig
from grpocli.errors import UserError
from grpocli.model.vision.processor import PictureProcessor
from grpocli.prompts.columns import ENV_SEED, ColumnPath, ColumnSpec, Row
from grpocli.prompts.golds import read_gold
from grpocli.prompts.naming import name_of_row
from grpocli.prompts.picture_marks import PictureReader
from grpocli.prompts.problem import Problem, RowCounts, data_source
from grpocli.prompts.questions import Example, RowReader
from grpocli.prompts.solutions import Use
from grpocli.prompts.spool import Spool
from grpocli.prompts.tasks import Resolve
from grpocli.prompts.textfiles import NumberedRows
from grpocli.prompts.turns import UnusableQuestion
from grpocli.reward.notes import advice_without_gold, is_graded_besides
from grpocli.task import SourceName, Task

log = logging.getLogger(__name__)

_ROWS_TO_DETECT_COLUMNS = 100
_ROWS_TO_LOOK_AHEAD = 2000  # for that many of one data_source
_ROWS_TO_NAME = 10
_REASONS: dict[type, str] = {UnicodeEncodeError: "invalid Unicode", RecursionError: "nested too deeply"}

_is_reliable = lru_cache(2**16)(is_reliable)


@dataclass(frozen=True)
class RowRules:
    """How rows are read."""

    data: DataConfig
    reward: RewardConfig
    question: ColumnSpec
    answer: ColumnSpec
    needs_gold: Callable[[SourceName], bool]
    resolve: Resolve
    pictures: PictureProcessor
    keeps_columns: bool  # for plug-ins
    drops_unreliable_golds: bool = False
    solution_use: Use = Use.NONE


class _Part(NamedTuple):
    """The rows of one `data_source`, or all the rows of a file that names none."""

    called: SourceName
    reader: RowReader
    task: Task


class RowSource:
    """Checks each row once and keeps the usable ones on disk. A position is an offset in that file."""

    def __init__(self, name: str, called: SourceName, rows: NumberedRows, limit: int | None, rules: RowRules) -> None:
        """`name` is the one in messages, and `limit` the most rows to read."""
        self.name = name
        self._called, self._rows, self._limit, self._rules = called, rows, limit, rules
        self._parts: dict[str | None, _Part] = {}
        self._spool = Spool()

    @property
    def origin(self) -> str:
        return ", ".join(dict.fromkeys(f"columns {part.reader.columns_read}" for part in self._parts.values()))

    @property
    def columns_read(self) -> list[tuple[ColumnPath, ColumnPath | None]]:
        """The question's and the answer's, for each part."""
        return [(part.reader.question_path, part.reader.answer_path) for part in self._parts.values()]

    @property
    def has_image_key(self) -> bool:
        """Whether a row has the column that --image_key names."""
        return any(part.reader.pictures.has_given_column for part in self._parts.values())

    def problem_at(self, position: int) -> Problem:
        return self._spool.read(position)

    def scan(self, counts: RowCounts) -> Iterator[tuple[int, Problem]]:
        named: list[str] = []
        dropped = 0
        rows, goldless = Counter[str | None](), Counter[str | None]()  # by part
        for number, row in islice(iter(lambda: next(self._rows, None), None), self._limit):
            counts.total += 1
            rows[data_source(row)] += 1
            try:
                problem = self._read(number, row, counts)
                position = self._spool.write(problem) if self._is_kept(problem, counts) else None
            except (UnusableQuestion, UnusableGold, UnicodeEncodeError, RecursionError) as error:
                dropped += 1
                goldless[data_source(row)] += isinstance(error, UnusableGold)
                counts.dropped["unusable"] += 1
                if len(named) < _ROWS_TO_NAME:
                    named.append(f"row {number} ({_REASONS.get(type(error), error)})")
                continue
            if position is not None:
                yield position, problem
        self._rows = iter(())  # closes a file that the limit left unfinished
        if not self._parts:
            raise UserError(f"{self.name} holds no rows. Check the file.")
        self._spool.flush()
        for name, part in self._parts.items():
            if goldless[name] == rows[name] and is_graded_besides(self._rules.reward, part.called):
                advice = advice_without_gold(self._rules.reward, part.called)
                raise UserError(f"{self._described(name)} has no gold that the built-in grader can read. {advice}")
            part.reader.pictures.require_any_found()
            part.reader.report()
        if dropped:
            more = ", ..." if dropped > len(named) else ""
            log.warning(f"{self.name}: dropped {dropped} unusable row(s): {', '.join(named)}{more}.")

    def _read(self, number: int, row: Row, counts: RowCounts) -> Problem:
        part = self._parts.get(data_source(row)) or self._begin_part(row)
        example = part.reader.read(number, row, lambda: self._rows_like(row))
        is_imitated = self._rules.solution_use is Use.IMITATION
        if example.pictures and not self._rules.keeps_columns:  # or their bytes would be on disk twice
            row = {name: cell for name, cell in row.items() if not part.reader.pictures.is_column(name)}
        problem = make_problem(row, example, part.task, self.name, may_lack_gold=is_imitated)
        if is_imitated and not problem.gold_is_value:  # its solution would teach the model to ignore the instruction
            problem = replace(problem, takes_instruction=False)
        counts.interpreted += not part.reader.is_verbatim(row, problem.question, problem.golds)
        return problem

    def _begin_part(self, row: Row) -> _Part:
        """Each part has its own columns, since sources that were joined into one file keep theirs."""
        rules, called = self._rules, name_of_row(row, self._called)
        examples = list(islice(self._rows_like(row, within=_ROWS_TO_LOOK_AHEAD), _ROWS_TO_DETECT_COLUMNS))
        question, answer = rules.question, rules.answer
        if data_source(row):  # a flag may name a column that only another part fills
            question, answer = (replace(each, may_fall_back=True) for each in (question, answer))
        answer = replace(answer, advice=f"{answer.advice} {advice_without_gold(rules.reward, called)}")
        described = self._described(data_source(row))
        reader = RowReader(
            rules.data,
            (question, answer),
            examples,
            described,
            PictureReader(rules.pictures, rules.data.image_key, examples, described),
            needs_answer=rules.needs_gold(called),
            solution_use=rules.solution_use,
        )
        part = self._parts[data_source(row)] = _Part(called, reader, rules.resolve(called, reader.first_questions()))
        return part

    def _described(self, part: str | None) -> str:
        return f"{self.name} ({part})" if part else self.name

    def _rows_like(self, row: Row, within: int | None = None) -> Iterator[Row]:
        """This row and the later ones of its part. Looking at them does not use them up."""
        self._rows, ahead = tee(self._rows)
        later = (each for _, each in islice(ahead, within) if data_source(each) == data_source(row))
        return chain([row], later)

    def _is_kept(self, problem: Problem, counts: RowCounts) -> bool:
        """Notes a gold that only its very words would match, where that matters."""
        drops = self._rules.drops_unreliable_golds
        matters = problem.gold_is_value and (drops or problem.task.needs_gold)
        if matters and not any(map(_is_reliable, problem.golds)):
            counts.unreliable_golds.append(problem.golds[0])
            if drops:
                counts.dropped["with an unreliable gold"] += 1
                return False
        return True


def make_problem(row: Row, example: Example, task: Task, source: str, *, may_lack_gold: bool = False) -> Problem:
    gold = read_gold(example.gold)
    if gold.fault and task.needs_gold and not may_lack_gold:
        raise UnusableGold(gold.fault)
    problem = Problem(
        question=example.question,
        task=task,
        source=source,
        columns={"answer": example.answer} | row,
        golds=gold.alternatives,
        gold_cell=example.gold,
        gold_is_value=gold.fault is None,
        seed=row.get(ENV_SEED),
        index_columns=example.index_columns,
        solution=example.solution,
        pictures=example.pictures,
    )
    _ = problem.identity  # raises for text that is not valid Unicode
    return problem
