"""Check rows and keep the usable ones on disk, so that memory does not grow with their text."""

import copy
import hashlib
import logging
import pickle
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from grpocli.answers.golds import UnusableGold, gold_answers, is_reliable
from grpocli.errors import UserError
from grpocli.prompts.columns import ENV_SEED, ColumnPath, ColumnSpec, Row
from grpocli.prompts.encoder import PromptEncoder
from grpocli.prompts.questions import Example, RowReader
from grpocli.prompts.textfiles import NumberedRows
from grpocli.prompts.turns import Question, UnusableQuestion, question_text
from grpocli.records import Prompt

log = logging.getLogger(__name__)

_ROWS_TO_DETECT_COLUMNS = 100
_ROWS_TO_NAME = 10
_REASONS: dict[type, str] = {UnicodeEncodeError: "invalid Unicode", RecursionError: "nested too deeply"}


@dataclass(frozen=True)
class RowRules:
    """Which columns to read, and which rows to keep."""

    question: ColumnSpec
    answer: ColumnSpec
    needs_answer: bool
    keeps_columns: bool  # only plug-ins read them
    max_tokens: int | None  # longer prompts are dropped
    exact_above: int  # lengths above this are measured exactly
    dedup: bool = False
    drops_unreliable_golds: bool | None = None  # None where the grader gives no reward
    reads_all_parts: bool = True  # False for the training data of a run under the first prompt rules


@dataclass
class RowCounts:
    """How many rows were read, and how many were left out for each reason."""

    total: int = 0
    overlong: int = 0
    duplicates_removed: int = 0
    unreliable_golds: list[str] = field(default_factory=list)
    unusable: Counter[str] = field(default_factory=Counter)


class _Stored(NamedTuple):
    """A usable row, as it lies on disk."""

    question: Question
    answers: tuple[str, ...]
    columns: Row
    source: int
    index_columns: tuple[str, ...]  # those that give the right option otherwise than by its letter
    gold_cell: Any  # as the data has it, or the right option's letter


_cached_golds = lru_cache(2**16)(gold_answers)
_is_reliable = lru_cache(2**16)(is_reliable)


def _discard(spool: IO[bytes]) -> None:
    with suppress(OSError):  # closing flushes, which a full disk refuses a second time
        spool.close()


class Problems:
    """An indexed collection of problems that tokenises each on demand."""

    def __init__(self, encoder: PromptEncoder, rules: RowRules) -> None:
        self._encoder, self._rules = encoder, rules
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _discard, self._spool)
        self._keeps_spool_open: Problems | None = None
        self._offsets = array("q")
        self.ids = array("Q")  # each problem's id, as a number
        self._content_hash = hashlib.blake2b(digest_size=8)
        self._length_bound = lru_cache(2**16)(lambda text: encoder.length_bound(text, rules.exact_above))
        self.source_numbers = array("I")  # each problem's place in `sources`
        self._digests: list[bytes] = []  # of each problem's question
        self.question_digests: set[bytes] = set()
        self.column_names: dict[str, None] = {}
        self.columns_read: dict[str, None] = {}  # the question's and the answer's of each source, for the plan
        self.without_gold = 0
        self._overlong_digests: set[bytes] = set()
        self.sources: list[str] = []
        self.counts = RowCounts()
        self.longest = 0  # in tokens; exact if above rules.exact_above, else an upper bound

    def __len__(self) -> int:
        return len(self._offsets)

    @property
    def fingerprint(self) -> str:
        """Changes when the questions, the answers or their order do."""
        return self._content_hash.hexdigest()

    @property
    def ids_digest(self) -> str:
        """Changes when the problems that are now in it do."""
        return hashlib.blake2b(self.ids.tobytes(), digest_size=8).hexdigest()

    def prompt(self, index: int, key: int) -> Prompt:
        question, answers, columns, source, _, gold_cell = self._row(index)
        text, messages = self._encoder.render(question)
        token_ids = self._encoder.encode(text)
        columns = columns if self._rules.keeps_columns else {}
        problem_id = f"{self.ids[index]:016x}"
        asked, origin = question_text(question), self.sources[source]
        return Prompt(key, asked, text, token_ids, answers, columns, problem_id, origin, tuple(messages), gold_cell)

    def rendered_with(self, text: str) -> str:
        """The first prompt, with `text` for what its user asks."""
        question = self._row(0).question
        if isinstance(question, str):
            return self._encoder.render(text)[0]
        asking = max((at for at, message in enumerate(question) if message["role"] == "user"), default=0)
        messages = [each | {"content": text} if at == asking else each for at, each in enumerate(question)]
        return self._encoder.render(messages)[0]

    def hold_out(self, count: int) -> "Problems":
        """Remove that many questions, with their repeats. The choice follows from their text and from no seed."""
        chosen = set(sorted(self.question_digests)[:count])
        first_rows = {digest: index for index, digest in reversed(list(enumerate(self._digests))) if digest in chosen}
        held_out = self.first(None)
        held_out.keep(sorted(first_rows.values()))
        self.keep(index for index, digest in enumerate(self._digests) if digest not in chosen)
        return held_out

    def first(self, count: int | None) -> "Problems":
        head = copy.copy(self)
        head._keeps_spool_open = self
        head.keep(range(len(self))[:count])
        return head

    def keep(self, indices: Iterable[int]) -> None:
        kept = list(indices)
        self._offsets, self.ids, self.source_numbers = (
            array(column.typecode, (column[index] for index in kept))
            for column in (self._offsets, self.ids, self.source_numbers)
        )
        self._digests = [self._digests[index] for index in kept]
        self.question_digests = set(self._digests)

    def stored_row(self, index: int) -> tuple[Row, str]:
        """Its own columns, with `problem` and `answer` added where it has none so named, and its source.

        A gold that was an option's index is its letter, since a few of the rows may not show how indexes count.
        """
        stored = self._row(index)
        row = {"problem": stored.question} | stored.columns
        for name in stored.index_columns:
            row[name] = stored.answers[0]
        return row, self.sources[stored.source]

    def as_read(self, index: int) -> Row:
        """All that was read of a problem, for `restore`."""
        row = self._row(index)
        return {
            "problem": row.question,
            "answer": row.gold_cell,
            "source": self.sources[row.source],
            "row": row.columns,
        }

    def restore(self, problems: Iterable[Row]) -> None:
        for each in problems:
            if self.sources[-1:] != [each["source"]]:
                self.sources.append(each["source"])
            self.counts.total += 1
            self._add_row(each["row"], Example(each["problem"], each["answer"], each["answer"]), None)

    def columns_digest(self, is_read: Callable[[str], bool]) -> str:
        """Changes when a cell of a column that `is_read` does."""
        digest = hashlib.blake2b(digest_size=8)
        is_read = cache(is_read)
        for index in range(len(self)):
            cells = {name: value for name, value in self._row(index).columns.items() if is_read(name)}
            digest.update(ascii(sorted(cells.items())).encode())
        return digest.hexdigest()

    def _row(self, index: int) -> _Stored:
        self._spool.seek(self._offsets[index])
        # An unnamed file that only this object writes, so unpickling it is safe.
        return pickle.load(self._spool)

    def add(self, source: str, rows: NumberedRows, limit: int | None) -> None:
        head = list(islice(rows, _ROWS_TO_DETECT_COLUMNS))
        if not head:
            raise UserError(f"{source} holds no rows. Check the file.")
        examples = [row for _, row in head]
        rules = self._rules
        reader = RowReader(
            self._encoder.config,
            (rules.question, rules.answer),
            examples,
            source,
            needs_answer=rules.needs_answer,
            reads_all_parts=rules.reads_all_parts,
        )
        self._encoder.adopt_answer_format(reader.first_questions())
        self.columns_read[
            " and ".join(".".join(path) for path in (reader.question_path, reader.answer_path) if path)
        ] = None
        self._spool.seek(0, 2)
        self.sources.append(source)
        named: list[str] = []
        before = self.counts.unusable.total()
        for number, row, options in islice(reader.with_options(chain(head, rows)), limit):
            self.counts.total += 1
            try:
                self._add_row(row, reader.read(number, row, options), reader.answer_path)
            except (UnusableQuestion, UnusableGold, UnicodeEncodeError, RecursionError) as error:
                reason = _REASONS.get(type(error), str(error))
                self.counts.unusable[reason] += 1
                if len(named) < _ROWS_TO_NAME:
                    named.append(f"row {number} ({reason})")
        self._spool.flush()  # a full disk shows now, and not in the middle of a run
        reader.report()
        if dropped := self.counts.unusable.total() - before:
            more = ", ..." if dropped > len(named) else ""
            log.warning(f"{source}: dropped {dropped} unusable row(s): {', '.join(named)}{more}.")

    def summary(self) -> str:
        counts = self.counts
        left_out = {
            "unusable": counts.unusable.total(),
            "overlong": counts.overlong,
            "repeated": counts.duplicates_removed,
        }
        dropped = ", ".join(f"{count:,} {kind}" for kind, count in left_out.items() if count)
        distinct = f" ({len(self.question_digests):,} distinct)" if len(self.question_digests) < len(self) else ""
        return f"{len(self):,} of {counts.total:,} rows{distinct}" + (f"; dropped: {dropped}" if dropped else "")

    def _add_row(self, row: Row, example: Example, answer_path: ColumnPath | None) -> None:
        rules = self._rules
        question, answer, gold = example
        answers = self._golds(gold)
        if rules.drops_unreliable_golds is not None and answers and not any(map(_is_reliable, answers)):
            self.counts.unreliable_golds.append(answers[0])
            if rules.drops_unreliable_golds:
                return
        text = question_text(question)
        text += f" {row[ENV_SEED]}" if ENV_SEED in row else ""  # episodes that open alike still differ
        digest = hashlib.blake2b(" ".join(text.casefold().split()).encode(), digest_size=8).digest()
        if rules.dedup and (digest in self.question_digests or digest in self._overlong_digests):
            self.counts.duplicates_removed += 1
            return
        if isinstance(question, str):
            length = self._length_bound(question)
        else:
            length = self._encoder.length_bound(question, rules.exact_above)
        if rules.max_tokens is not None and length > rules.max_tokens:
            self.counts.overlong += 1
            self._overlong_digests.add(digest)
            return
        identity = digest + "\0".join(answers).encode()
        columns = {"answer": answer} | row
        names = ("answer", *(answer_path or ())[:1]) if gold != answer and isinstance(gold, str) else ()
        index_columns = tuple(name for name in names if columns.get(name) == answer)
        stored = pickle.dumps(_Stored(question, answers, columns, len(self.sources) - 1, index_columns, gold))
        # Nothing below can refuse the row.
        self.question_digests.add(digest)
        self._digests.append(digest)
        self.source_numbers.append(len(self.sources) - 1)
        self.column_names.update(dict.fromkeys(row if answer is None else ["answer", *row]))
        self.without_gold += not answers
        self._content_hash.update(identity)
        self.ids.append(int.from_bytes(hashlib.blake2b(identity, digest_size=8).digest()))
        self.longest = max(self.longest, length)
        self._offsets.append(self._spool.tell())
        self._spool.write(stored)

    def _golds(self, answer: Any) -> tuple[str, ...]:
        try:
            return _cached_golds(answer) if isinstance(answer, str) else gold_answers(answer)
        except UnusableGold:
            if self._rules.needs_answer:
                raise
            return ()
