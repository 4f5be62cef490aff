"""The problems of the training data or of one benchmark: an index into their sources, which makes prompts on demand."""

import copy
import hashlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

from grpocli.prompts.encoder import PromptEncoder
from grpocli.prompts.problem import Problem, RowCounts, Source
from grpocli.prompts.turns import question_text, user_text, with_last_words
from grpocli.records import Prompt
from grpocli.task import Task


@dataclass(frozen=True)
class Limits:
    """Which problems are kept."""

    max_tokens: int | None = None  # longer prompts are dropped
    exact_above: int = 0  # lengths above this are measured exactly
    dedup: bool = False


class Kind(NamedTuple):
    """Problems of one kind are prompted alike, and the same rule says what is correct."""

    task: Task
    gold_is_value: bool


class Problems:
    """A list of problems that does not change. `subset` gives another over the same sources."""

    def __init__(
        self, sources: Iterable[Source], encoder: PromptEncoder, limits: Limits, *, keeps_columns: bool
    ) -> None:
        """Only plug-ins read a prompt's columns, so it `keeps_columns` only for them."""
        self._encoder, self._keeps_columns = encoder, keeps_columns
        self.sources: list[Source] = []
        self.counts = RowCounts()
        self.column_names: dict[Task, dict[str, None]] = defaultdict(dict)
        self.longest = 0  # in tokens; exact if above limits.exact_above, else an upper bound
        # One entry for each problem.
        self.source_numbers, self._positions, self._kind_numbers = array("I"), array("q"), array("I")
        self.ids, self.keys = array("Q"), array("Q")
        self._kinds: dict[Kind, int] = {}
        content = hashlib.blake2b(digest_size=8)
        for position, problem in self._usable(sources, limits):
            self._enter(position, problem)
            content.update(problem.identity)
        self.fingerprint = content.hexdigest()  # of all that was read, which a subset keeps

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Problem:
        return self.sources[self.source_numbers[index]].problem_at(self._positions[index])

    @property
    def ids_digest(self) -> str:
        """Changes when the problems that are now in it do."""
        return hashlib.blake2b(self.ids.tobytes(), digest_size=8).hexdigest()

    def prompt(self, index: int, key: int) -> Prompt:
        problem = self[index]
        question = problem.question
        text, messages = self._encoder.render(question, self._format_of(problem))
        return Prompt(
            key=key,
            question=question_text(question),
            text=text,
            input=self._encoder.encode(text),
            answers=problem.golds,
            columns=problem.columns if self._keeps_columns else {},
            problem_id=f"{problem.id:016x}",
            source=problem.source,
            messages=tuple(messages),
            gold_cell=problem.gold_cell,
            task=problem.task,
            plain_question=user_text(problem.question),
            gold_is_value=problem.gold_is_value,
        )

    def rendered_with(self, index: int, text: str) -> str:
        """That problem's prompt, with `text` for what its user asks last."""
        problem = self[index]
        return self._encoder.render(with_last_words(problem.question, text), self._format_of(problem))[0]

    def by_kind(self) -> dict[Kind, list[int]]:
        """The indices of each kind's problems."""
        kinds, indices = list(self._kinds), defaultdict(list)
        for index, number in enumerate(self._kind_numbers):
            indices[number].append(index)
        return {kinds[number]: each for number, each in indices.items()}

    def by_task(self) -> dict[Task, list[int]]:
        indices: dict[Task, list[int]] = defaultdict(list)
        for kind, each in self.by_kind().items():
            indices[kind.task] += each
        return dict(indices)

    def subset(self, indices: Iterable[int]) -> Self:
        kept, part = list(indices), copy.copy(self)
        for name, column in vars(self).items():
            if isinstance(column, array):
                setattr(part, name, array(column.typecode, (column[index] for index in kept)))
        return part

    def columns_digest(self, is_read: Callable[[str], bool]) -> str:
        """Changes when a cell of a column that `is_read` does."""
        digest = hashlib.blake2b(digest_size=8)
        is_read = cache(is_read)
        for index in range(len(self)):
            cells = {name: value for name, value in self[index].columns.items() if is_read(name)}
            digest.update(ascii(sorted(cells.items())).encode())
        return digest.hexdigest()

    def summary(self) -> str:
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in self.counts.dropped.items() if count)
        text = f"{len(self):,} of {self.counts.total:,} rows"
        if (distinct := len(set(self.keys))) < len(self):
            text += f" ({distinct:,} distinct)"
        return f"{text}; dropped: {dropped}" if dropped else text

    def _format_of(self, problem: Problem) -> str | None:
        return self._encoder.format_to_ask(problem.task, gold_is_value=problem.gold_is_value)

    def _usable(self, sources: Iterable[Source], limits: Limits) -> Iterator[tuple[int, Problem]]:
        seen = set()
        for source in sources:
            self.sources.append(source)
            for position, problem in source.scan(self.counts):
                if limits.dedup:
                    if problem.key in seen:
                        self.counts.dropped["repeated"] += 1
                        continue
                    seen.add(problem.key)
                length = self._encoder.length_bound(problem.question, limits.exact_above, self._format_of(problem))
                if limits.max_tokens is not None and length > limits.max_tokens:
                    self.counts.dropped["overlong"] += 1
                    continue
                self.longest = max(self.longest, length)
                yield position, problem

    def _enter(self, position: int, problem: Problem) -> None:
        self.source_numbers.append(len(self.sources) - 1)
        self._positions.append(position)
        self._kind_numbers.append(self._kinds.setdefault(Kind(problem.task, problem.gold_is_value), len(self._kinds)))
        self.ids.append(problem.id)
        self.keys.append(int.from_bytes(problem.key))
        names = (name for name, cell in problem.columns.items() if name != "answer" or cell is not None)
        self.column_names[problem.task].update(dict.fromkeys(names))
