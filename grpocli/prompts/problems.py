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
from typing import IO, Any

from grpocli.answers.golds import UnusableGold, gold_answers, is_reliable
from grpocli.errors import UserError
from grpocli.prompts.columns import ColumnPath, ColumnSpec, Row, cell
from grpocli.prompts.questions import QuestionReader, UnusableQuestion
from grpocli.prompts.templates import PromptEncoder, Question, question_text
from grpocli.prompts.textfiles import NumberedRows
from grpocli.records import Prompt

log = logging.getLogger(__name__)

_ROWS_TO_DETECT_COLUMNS = 100
_ROWS_TO_NAME = 10
_REASONS: dict[type, str] = {UnicodeEncodeError: "invalid Unicode", RecursionError: "nested too deeply"}


@dataclass(frozen=True)
class RowRules:
    question: ColumnSpec
    answer: ColumnSpec
    needs_answer: bool
    keeps_columns: bool  # only plug-ins read them
    max_tokens: int | None  # longer prompts are dropped
    exact_above: int  # lengths above this are measured exactly
    dedup: bool = False
    drops_unreliable_golds: bool | None = None  # None where the grader gives no reward


@dataclass
class RowCounts:
    total: int = 0
    overlong: int = 0
    duplicates_removed: int = 0
    unreliable_golds: list[str] = field(default_factory=list)
    unusable: Counter[str] = field(default_factory=Counter)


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

    def prompt(self, index: int, key: int) -> Prompt:
        question, answers, columns, source = self._row(index)
        text = self._encoder.render(question)
        token_ids = self._encoder.encode(text)
        columns = columns if self._rules.keeps_columns else {}
        problem_id = f"{self.ids[index]:016x}"
        messages = tuple(self._encoder.messages(question))
        return Prompt(
            key, question_text(question), text, token_ids, answers, columns, problem_id, self.sources[source], messages
        )

    def rendered_with(self, text: str) -> str:
        """The first prompt, with `text` for what its user asks."""
        question = self._row(0)[0]
        if isinstance(question, str):
            return self._encoder.render(text)
        asking = max((at for at, message in enumerate(question) if message["role"] == "user"), default=0)
        return self._encoder.render(
            [each | {"content": text} if at == asking else each for at, each in enumerate(question)]
        )

    def hold_out(self, count: int) -> "Problems":
        """Remove that many questions, with their repeats. The choice follows from their text and from no seed."""
        chosen = set(sorted(self.question_digests)[:count])
        first_rows = {digest: index for index, digest in reversed(list(enumerate(self._digests))) if digest in chosen}
        held_out = copy.copy(self)
        held_out._keeps_spool_open = self
        held_out.keep(sorted(first_rows.values()))
        self.keep(index for index, digest in enumerate(self._digests) if digest not in chosen)
        return held_out

    def keep(self, indices: Iterable[int]) -> None:
        kept = list(indices)
        self._offsets, self.ids, self.source_numbers = (
            array(column.typecode, (column[index] for index in kept))
            for column in (self._offsets, self.ids, self.source_numbers)
        )
        self._digests = [self._digests[index] for index in kept]
        self.question_digests = set(self._digests)

    def stored_row(self, index: int) -> tuple[Row, str]:
        """Its own columns, with `problem` and `answer` added where it has none so named, and its source."""
        question, _, columns, source = self._row(index)
        return {"problem": question} | columns, self.sources[source]

    def columns_digest(self, is_read: Callable[[str], bool]) -> str:
        """Changes when a cell of a column that `is_read` does."""
        digest = hashlib.blake2b(digest_size=8)
        is_read = cache(is_read)
        for index in range(len(self)):
            cells = {name: value for name, value in self._row(index)[2].items() if is_read(name)}
            digest.update(ascii(sorted(cells.items())).encode())
        return digest.hexdigest()

    def _row(self, index: int) -> tuple[Question, tuple[str, ...], Row, int]:
        self._spool.seek(self._offsets[index])
        # An unnamed file that only this object writes, so unpickling it is safe.
        return pickle.load(self._spool)

    def add(self, source: str, rows: NumberedRows, limit: int | None) -> None:
        head = list(islice(rows, _ROWS_TO_DETECT_COLUMNS))
        if not head:
            raise UserError(f"{source} holds no rows. Check the file.")
        examples = [row for _, row in head]
        rules = self._rules
        question_path = rules.question.require(examples, source)
        answer_path = (rules.answer.require if rules.needs_answer else rules.answer.find)(examples, source)
        questions = QuestionReader(self._encoder.config, question_path, examples, source)
        self._spool.seek(0, 2)
        self.sources.append(source)
        named: list[str] = []
        before = self.counts.unusable.total()
        for number, row in islice(chain(head, rows), limit):
            self.counts.total += 1
            try:
                self._add_row(row, questions.read(row), answer_path)
            except (UnusableQuestion, UnusableGold, UnicodeEncodeError, RecursionError) as error:
                reason = _REASONS.get(type(error), str(error))
                self.counts.unusable[reason] += 1
                if len(named) < _ROWS_TO_NAME:
                    named.append(f"row {number} ({reason})")
        self._spool.flush()  # a full disk shows now, and not in the middle of a run
        questions.report()
        if dropped := self.counts.unusable.total() - before:
            more = ", ..." if dropped > len(named) else ""
            log.warning(f"{source}: dropped {dropped} unusable row(s): {', '.join(named)}{more}.")

    def summary(self) -> str:
        counts = self.counts
        parts = [f"{counts.total:,} rows", f"{len(self.question_digests | self._overlong_digests):,} unique"]
        parts += [f"{counts.unusable.total():,} dropped as unusable", f"{counts.overlong:,} overlong"]
        if self._rules.dedup:
            parts.append(f"{counts.duplicates_removed:,} duplicates removed")
        return f"{', '.join(parts)}; {len(self):,} used"

    def _add_row(self, row: Row, question: Question, answer_path: ColumnPath | None) -> None:
        rules = self._rules
        answer = cell(row, answer_path) if answer_path else None
        answers = self._golds(answer)
        if rules.drops_unreliable_golds is not None and answers and not any(map(_is_reliable, answers)):
            self.counts.unreliable_golds.append(answers[0])
            if rules.drops_unreliable_golds:
                return
        text = question_text(question)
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
        stored = pickle.dumps((question, answers, {"answer": answer} | row, len(self.sources) - 1))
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
