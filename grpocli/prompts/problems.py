"""Check rows and keep the usable ones on disk, so that memory does not grow with their text."""

import hashlib
import json
import logging
import pickle
import tempfile
import weakref
from array import array
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from grpocli.errors import UserError
from grpocli.prompts.columns import ColumnPath, Row, Wanted, cell
from grpocli.prompts.templates import PromptEncoder, Question, question_text
from grpocli.prompts.textfiles import NumberedRows
from grpocli.records import Prompt
from grpocli.reward.golds import UnusableGold, gold_answers

log = logging.getLogger(__name__)

_ROWS_TO_DETECT_COLUMNS = 100
_ROWS_TO_NAME = 10


@dataclass(frozen=True)
class RowRules:
    question: Wanted
    answer: Wanted
    needs_answer: bool
    keeps_columns: bool  # only plug-ins read them
    max_tokens: int | None  # longer prompts are dropped
    exact_above: int  # lengths above this are measured exactly
    dedup: bool = False


@dataclass
class RowCounts:
    total: int = 0
    overlong: int = 0
    duplicates_removed: int = 0
    unusable: Counter[str] = field(default_factory=Counter)


class _UnusableQuestion(ValueError):
    pass


def _read_question(value: Any) -> Question:
    if isinstance(value, str) and value.startswith("[{") and '"role"' in value:
        try:
            value = json.loads(value)
        except ValueError:
            raise _UnusableQuestion("messages that are not valid JSON") from None
    if isinstance(value, list):
        if not all(isinstance(m, dict) and isinstance(m.get("content"), str) and "role" in m for m in value):
            raise _UnusableQuestion("messages without a role or text content")
        messages = [{"role": message["role"], "content": message["content"]} for message in value]
        # A closing assistant turn is the solution, which the prompt must not give away.
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        value = messages
    if not isinstance(value, str | list) or not question_text(value).strip():
        raise _UnusableQuestion("no question text")
    return value


_cached_golds = lru_cache(2**16)(gold_answers)


class Problems:
    """An indexed collection of problems that tokenises each on demand."""

    def __init__(self, encoder: PromptEncoder, rules: RowRules) -> None:
        self._encoder, self._rules = encoder, rules
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._spool.close)
        self._offsets = array("q")
        self._content_hash = hashlib.blake2b(digest_size=8)
        self._length_bound = lru_cache(2**16)(lambda text: encoder.length_bound(text, rules.exact_above))
        self.question_digests: set[bytes] = set()
        self.counts = RowCounts()
        self.longest = 0  # in tokens; exact if above rules.exact_above, else an upper bound

    def __len__(self) -> int:
        return len(self._offsets)

    @property
    def fingerprint(self) -> str:
        """Changes when the questions, the answers or their order do."""
        return self._content_hash.hexdigest()

    def prompt(self, index: int, key: int) -> Prompt:
        self._spool.seek(self._offsets[index])
        # An unnamed file that only this object writes, so unpickling it is safe.
        question, answers, columns = pickle.load(self._spool)
        text = self._encoder.render(question)
        return Prompt(key, question_text(question), text, self._encoder.encode(text), answers, columns)

    def add(self, source: str, rows: NumberedRows, limit: int | None) -> None:
        head = list(islice(rows, _ROWS_TO_DETECT_COLUMNS))
        if not head:
            raise UserError(f"{source} holds no rows. Check the file.")
        examples, rules = [row for _, row in head], self._rules
        question_path = rules.question.require(examples, source)
        answer_path = (rules.answer.require if rules.needs_answer else rules.answer.find)(examples, source)
        self._spool.seek(0, 2)
        named: list[str] = []
        before = self.counts.unusable.total()
        for number, row in islice(chain(head, rows), limit):
            self.counts.total += 1
            try:
                self._add_row(row, question_path, answer_path)
            except (_UnusableQuestion, UnusableGold, UnicodeEncodeError) as error:
                reason = "invalid Unicode" if isinstance(error, UnicodeEncodeError) else str(error)
                self.counts.unusable[reason] += 1
                if len(named) < _ROWS_TO_NAME:
                    named.append(f"row {number} ({reason})")
        if dropped := self.counts.unusable.total() - before:
            more = ", ..." if dropped > len(named) else ""
            log.warning(f"{source}: dropped {dropped} unusable row(s): {', '.join(named)}{more}.")

    def summary(self) -> str:
        counts = self.counts
        parts = [f"{counts.total:,} rows", f"{len(self.question_digests):,} unique"]
        parts += [f"{counts.unusable.total():,} dropped as unusable", f"{counts.overlong:,} overlong"]
        if self._rules.dedup:
            parts.append(f"{counts.duplicates_removed:,} duplicates removed")
        return f"{', '.join(parts)}; {len(self):,} used"

    def _add_row(self, row: Row, question_path: ColumnPath, answer_path: ColumnPath | None) -> None:
        rules = self._rules
        question = _read_question(cell(row, question_path))
        answer = cell(row, answer_path) if answer_path else None
        answers = self._golds(answer)
        text = question_text(question)
        digest = hashlib.blake2b(" ".join(text.casefold().split()).encode(), digest_size=8).digest()
        if rules.dedup and digest in self.question_digests:
            self.counts.duplicates_removed += 1
            return
        self.question_digests.add(digest)
        if isinstance(question, str):
            length = self._length_bound(question)
        else:
            length = self._encoder.length_bound(question, rules.exact_above)
        if rules.max_tokens is not None and length > rules.max_tokens:
            self.counts.overlong += 1
            return
        self._content_hash.update(digest + "\0".join(answers).encode())
        self.longest = max(self.longest, length)
        self._offsets.append(self._spool.tell())
        columns = {"answer": answer} | row if rules.keeps_columns else {}
        self._spool.write(pickle.dumps((question, answers, columns)))

    def _golds(self, answer: Any) -> tuple[str, ...]:
        try:
            return _cached_golds(answer) if isinstance(answer, str) else gold_answers(answer)
        except UnusableGold:
            if self._rules.needs_answer:
                raise
            return ()
