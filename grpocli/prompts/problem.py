"""A problem, and the source that gives it."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

from grpocli.prompts.columns import DATA_SOURCE, Row, cell
from grpocli.prompts.frames import core_question, plain_question
from grpocli.prompts.solutions import Solution
from grpocli.prompts.turns import Question, question_text
from grpocli.records import Picture
from grpocli.task import Task

_PLAIN_PUNCTUATION = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")


@dataclass(frozen=True)
class Problem:
    """A question with all that grading needs, before any template or tokenizer has touched it."""

    question: Question
    task: Task
    source: str  # the file or data set, as the flags have it
    columns: Row  # the row as it was read, for plug-ins
    golds: tuple[str, ...] = ()  # alternatives, any of which is correct
    gold_cell: Any = None  # as the data has it, or the right option's letter
    gold_is_value: bool = False  # whether the built-in grader can read it
    seed: int | None = None  # of its episode, under --env
    index_columns: tuple[str, ...] = ()  # those that give the right option otherwise than by its letter
    solution: Solution | None = None
    takes_instruction: bool = True  # whether its prompt may ask for its task's answer format
    pictures: tuple[Picture, ...] = ()  # one for each mark in the question

    @cached_property
    def key(self) -> bytes:
        """Equal for two problems that ask the same, whatever their case and spacing. --dedup and the id follow it."""
        text = question_text(self.question) + self._picture_digests
        return text_key(text if self.seed is None else f"{text} {self.seed}")  # episodes that open alike still differ

    @cached_property
    def plain_question(self) -> str:
        return plain_question(self.question, self.task.frame)

    @property
    def question_key(self) -> bytes:
        """Equal for one question under any frame, system message, hint or seed."""
        return text_key(self.plain_question + self._picture_digests)

    @property
    def _picture_digests(self) -> str:
        return "".join(f" {each.digest}" for each in self.pictures)

    @property
    def core_key(self) -> bytes:
        """Also equal under the instructions that are no part of a frame, and however accents and quotes are typed."""
        if self.seed is not None:  # an environment's text is taken whole
            return self.question_key
        text = core_question(self.plain_question, self.task.shared_ends) + self._picture_digests
        return text_key(text if text.isascii() else unicodedata.normalize("NFC", text).translate(_PLAIN_PUNCTUATION))

    @property
    def source_label(self) -> str:
        """What the dumps call its source."""
        return data_source(self.columns) or self.source

    @cached_property
    def identity(self) -> bytes:
        """The question and its golds, and so the same in every run and file."""
        return self.key + "\0".join(self.golds).encode()

    @property
    def id(self) -> int:
        return int.from_bytes(hashlib.blake2b(self.identity, digest_size=8).digest())


def data_source(row: Row) -> str | None:
    """The source that a row names for itself, as verl's do."""
    name = cell(row, (DATA_SOURCE,))
    return name.strip() or None if isinstance(name, str) else None


def text_key(text: str) -> bytes:
    return hashlib.blake2b(" ".join(text.casefold().split()).encode(), digest_size=8).digest()


@dataclass
class RowCounts:
    """How many rows were read, and how many were left out for each reason."""

    total: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    unreliable_golds: list[str] = field(default_factory=list)
    interpreted: int = 0  # the rows whose question or gold is not simply the text of a cell


class Source(Protocol):
    """Gives the problem at a position. Only the source knows what its positions mean."""

    name: str  # as the flags have it

    @property
    def origin(self) -> str:
        """Where its questions and golds come from, for the plan."""

    def scan(self, counts: RowCounts) -> Iterator[tuple[int, Problem]]:
        """Each usable problem with its position. It is called once, at start-up, and counts what it leaves out."""

    def problem_at(self, position: int) -> Problem: ...
