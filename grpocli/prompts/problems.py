"""The problems of the training data or of one benchmark: an index into their sources, which makes prompts on demand."""

import copy
import hashlib
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple, Self

from grpocli.prompts.encoder import PromptEncoder
from grpocli.prompts.frames import framed
from grpocli.prompts.problem import Problem, RowCounts, Source
from grpocli.prompts.templates import SLOT
from grpocli.prompts.turns import Question, question_text, with_last_words, without_opening
from grpocli.records import Prompt, ShownPicture
from grpocli.task import Rule, Task

_TOKENS_OF_AN_INSTRUCTION = 100  # at most; another release may have added one, and so have dropped a long prompt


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
        self,
        sources: Iterable[Source],
        encoder: PromptEncoder,
        limits: Limits,
        *,
        keeps_columns: bool,
        is_held_out: bool = False,
    ) -> None:
        """Only plug-ins read a prompt's columns, so it `keeps_columns` only for them."""
        self._encoder, self._keeps_columns, self._is_held_out = encoder, keeps_columns, is_held_out
        self.sources: list[Source] = []
        self.counts = RowCounts()
        self.column_names: dict[Task, dict[str, None]] = defaultdict(dict)
        self.longest = 0  # in tokens; exact if above limits.exact_above, else an upper bound
        self.most_pictures = 0  # in one problem
        self.picture_counts: Counter[tuple[int, bool]] = Counter()  # by their tokens, and whether they were shrunk
        # One entry for each problem.
        self.source_numbers, self._positions, self._kind_numbers = array("I"), array("q"), array("I")
        self.ids, self.keys, self.question_keys, self._core_keys = array("Q"), array("Q"), array("Q"), array("Q")
        self.has_solution = array("b")
        self._kinds: dict[Kind, int] = {}
        content = hashlib.blake2b(digest_size=8)
        for position, problem in self._usable(sources, limits):
            self._enter(position, problem)
            content.update(problem.identity)
        self.fingerprint = content.hexdigest()  # of all that was read, which a subset keeps
        self._is_near_the_limit = self.longest + _TOKENS_OF_AN_INSTRUCTION > (limits.max_tokens or math.inf)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Problem:
        return self.sources[self.source_numbers[index]].problem_at(self._positions[index])

    @property
    def is_verbatim(self) -> bool:
        """Whether every row was kept just as its cells have it. Every release reads such data alike."""
        return not (self.counts.interpreted or self.counts.dropped.total() or self._is_near_the_limit)

    @property
    def ids_digest(self) -> str:
        """Changes when the problems that are now in it do."""
        return hashlib.blake2b(self.ids.tobytes(), digest_size=8).hexdigest()

    def prompt(self, index: int, key: int) -> Prompt:
        problem = self[index]
        text, messages = self._encoder.render(*self._as_asked(problem), has_pictures=bool(problem.pictures))
        return Prompt(
            key=key,
            question=question_text(self._without_hint(problem.question)),
            text=text,
            input=self._encoder.encode(text, problem.pictures),
            answers=problem.golds if problem.gold_is_value else (),
            columns=problem.columns if self._keeps_columns else {},
            problem_id=f"{problem.id:016x}",
            source=problem.source_label,
            messages=tuple(messages),
            gold_cell=problem.gold_cell,
            task=problem.task,
            plain_question=problem.plain_question,
            gold_is_value=problem.gold_is_value,
        )

    def prompt_format(self, index: int) -> str:
        """That problem's prompt, with {question} in place of its own words."""
        problem = self[index]
        frame = problem.task.frame
        blank = with_last_words(without_opening(problem.question), frame.before + SLOT + frame.after)
        return self._encoder.render(*self._as_asked(replace(problem, question=blank)))[0]

    def template_name(self, index: int) -> str:
        return self._encoder.template_name(*self._as_asked(self[index]))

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

    def spellings(self, index: int) -> tuple[int, ...]:
        """The keys of that question, with and without what surrounds it. Two problems that share one ask the same."""
        return self.keys[index], self.question_keys[index], self._core_keys[index]

    def count_asked_in(self, other: "Problems") -> int:
        """How many of its distinct questions the other problems ask too."""
        asked = {*other.keys, *other.question_keys, *other._core_keys}
        return len({key for at, key in enumerate(self.question_keys) if not asked.isdisjoint(self.spellings(at))})

    def subset(self, indices: Iterable[int]) -> Self:
        kept, part = list(indices), copy.copy(self)
        for name, column in vars(self).items():
            if isinstance(column, array):
                setattr(part, name, array(column.typecode, (column[index] for index in kept)))
        return part

    def held_out(self, indices: Iterable[int]) -> Self:
        """A subset that is asked as benchmarks are."""
        part = self.subset(indices)
        part._is_held_out = True
        return part

    def columns_digest(self, is_read: Callable[[str], bool]) -> str:
        """Changes when a cell of a column that `is_read` does."""
        digest = hashlib.blake2b(digest_size=8)
        is_read = cache(is_read)
        for index in range(len(self)):
            cells = {name: value for name, value in self[index].columns.items() if is_read(name)}
            digest.update(ascii(sorted(cells.items())).encode())
        return digest.hexdigest()

    def solutions_digest(self) -> str:
        digest = hashlib.blake2b(digest_size=8)
        for index in range(len(self)):
            digest.update(ascii(self[index].solution).encode())
        return digest.hexdigest()

    def summary(self) -> str:
        dropped = ", ".join(f"{count:,} {reason}" for reason, count in self.counts.dropped.items() if count)
        text = f"{len(self):,} of {self.counts.total:,} rows"
        if (distinct := len(set(self.keys))) < len(self):
            text += f" ({distinct:,} distinct)"
        return f"{text}; dropped: {dropped}" if dropped else text

    def _without_hint(self, question: Question) -> Question:
        """Only training may begin a response for the model."""
        return without_opening(question) if self._is_held_out else question

    def _as_asked(self, problem: Problem) -> tuple[Question, str | None]:
        """The question, and the answer format that its prompt is to ask for, if any."""
        question, task = self._without_hint(problem.question), problem.task
        if task.training_frame is not None:
            question = framed(question, task.training_frame)
        # A conversation is its author's own prompt, so it is not changed where the grader has no part in the reward.
        grader_decides = task.rule(gold_is_value=problem.gold_is_value, has_acc=task.expects_acc) is Rule.GOLD
        is_asked = task.relies_on_grader or (grader_decides and isinstance(question, str))
        return question, task.answer_format if is_asked and problem.takes_instruction else None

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
                length, shown = self._measure(problem, limits.exact_above)
                if limits.max_tokens is not None and length > limits.max_tokens:
                    self.counts.dropped["overlong"] += 1
                    continue
                self.longest = max(self.longest, length)
                self.most_pictures = max(self.most_pictures, len(shown))
                for each in shown:
                    self.picture_counts[len(each.slots), self._encoder.pictures.is_shrunk(each)] += 1
                yield position, problem

    def _measure(self, problem: Problem, exact_above: int) -> tuple[int, tuple[ShownPicture, ...]]:
        """A bound on the prompt's length, with all of its pictures' tokens."""
        question, answer_format = self._as_asked(problem)
        if not problem.pictures:
            return self._encoder.length_bound(question, exact_above, answer_format), ()
        text, _ = self._encoder.render(question, answer_format, has_pictures=True)
        whole = self._encoder.encode(text, problem.pictures)
        return len(whole.token_ids), whole.pictures

    def _enter(self, position: int, problem: Problem) -> None:
        self.source_numbers.append(len(self.sources) - 1)
        self._positions.append(position)
        self._kind_numbers.append(self._kinds.setdefault(Kind(problem.task, problem.gold_is_value), len(self._kinds)))
        self.ids.append(problem.id)
        self.has_solution.append(problem.solution is not None)
        self.keys.append(int.from_bytes(problem.key))
        self.question_keys.append(int.from_bytes(problem.question_key))
        self._core_keys.append(int.from_bytes(problem.core_key))
        names = (name for name, cell in problem.columns.items() if name != "answer" or cell is not None)
        self.column_names[problem.task].update(dict.fromkeys(names))
