"""A row's question and gold, with whatever other parts of the prompt the row holds."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from grpocli.config.sections import DataConfig
from grpocli.errors import UserError
from grpocli.prompts.columns import ColumnPath, ColumnSpec, Row, cell, fold
from grpocli.prompts.options import GOLD_NAMES, OptionReader, Options, has_options, with_its_letter
from grpocli.prompts.picture_marks import PictureReader
from grpocli.prompts.solutions import TURNS_AS_JSON, Solution, SolutionReader, Use, states_an_answer, without_tool_use
from grpocli.prompts.turns import (
    Messages,
    Question,
    UnusableQuestion,
    as_messages,
    is_turn,
    question_text,
    templated_turns,
    with_role_and_content,
    with_suffix,
)
from grpocli.prompts.unsupported import refuse_unsupported
from grpocli.records import Picture

log = logging.getLogger(__name__)

_SYSTEM_NAMES = ("system", "system_prompt", "system_message")
_INSTRUCTION_NAMES = ("instruction", "instructions", "context", "body", "passage")


class Example(NamedTuple):
    """What a row asks, and what it gives as the answer."""

    question: Question
    answer: Any  # the cell as it is
    gold: Any  # the same, but for multiple choice the right option's letter
    index_columns: tuple[str, ...] = ()  # those that give the right option otherwise than by its letter
    solution: Solution | None = None
    pictures: tuple[Picture, ...] = ()  # one for each mark in the question


class RowReader:
    """Reads one source's rows, and notes what looks like part of a prompt and is left out.

    `examples` are its first rows.
    """

    def __init__(
        self,
        config: DataConfig,
        columns: tuple[ColumnSpec, ColumnSpec],
        examples: Sequence[Row],
        source: str,
        pictures: PictureReader,
        *,
        needs_answer: bool,
        solution_use: Use = Use.NONE,
    ) -> None:
        self._examples, self._source, self.pictures = examples, source, pictures
        self._continues = config.continue_final_message
        self._use = solution_use
        self._closing_turns = 0
        self.question_path = self._question_column(columns[0])
        self._is_alpaca = self.question_path == ("input",) and self._has_alpacas_columns(config)
        if self._is_alpaca:
            self.question_path = ("instruction",)
        self.answer_path = self._answer_column(columns[1], needs_answer)
        self._gold_is_last_turn = needs_answer and self.answer_path is None
        self._solutions = SolutionReader(config.solution_key, examples, source, self.question_path, self.answer_path)
        self._system = self._column("system_key", config.system_key, _SYSTEM_NAMES)
        self._instruction = self._column("instruction_key", config.instruction_key, _INSTRUCTION_NAMES)
        self._options = OptionReader(self.question_path, self.answer_path, source)

    @property
    def columns_read(self) -> str:
        return " and ".join(".".join(path) for path in (self.question_path, self.answer_path) if path)

    def read(self, number: int, row: Row, rows_from_here: Callable[[], Iterator[Row]]) -> Example:
        return self._example(number, row, self._options.of(row, rows_from_here))

    def is_verbatim(self, row: Row, question: Question, golds: tuple[str, ...]) -> bool:
        """Whether the question and the gold are just what their cells hold, so that no rule of reading shaped them."""
        answer = cell(row, self.answer_path) if self.answer_path else None
        return question == cell(row, self.question_path) and golds == (() if answer is None else (str(answer),))

    def _example(self, number: int, row: Row, options: Options | None) -> Example:
        asked = without_tool_use(self._turns(cell(row, self.question_path)), self._use)
        asked, picture_parts = self.pictures.with_parts_marked(asked)
        refuse_unsupported(row, asked, f"{self._source}, row {number}", takes_tools=self._use.takes_tools)
        answer = cell(row, self.answer_path) if self.answer_path else None
        if self._gold_is_last_turn and _ends_with_assistant(asked):
            *asked, last = asked
            truth = last.get("ground_truth") or last.get("content")
            answer = truth.get("value") if isinstance(truth, dict) else truth
            if self._use is Use.IMITATION and not (last.get("ground_truth") or states_an_answer(answer)):
                answer = None
        question = self._question(asked)
        if self._is_alpaca and (details := _text(row, ("input",))):
            question = with_suffix(question, f"\n\n{details}")
        instruction, system = _text(row, self._instruction), _text(row, self._system)
        listing = options.shown_after(question_text(question), answer) if options else ""
        if isinstance(question, str) and (instruction or system or listing):
            question = templated_turns(question) or question  # they belong inside its turns
        if instruction:
            question = self._with_instruction(question, instruction)
        if system:
            others = [message for message in as_messages(question) if message["role"] != "system"]
            question = [{"role": "system", "content": system}, *others]
        gold = options.golds(answer) if options else answer
        if not options:
            gold = with_its_letter(gold, row, question_text(question))
        names = ("answer", *(self.answer_path or ())[:1]) if options and options.is_named_otherwise(answer) else ()
        index_columns = tuple(name for name in names if row.get(name, answer) == answer)
        question, pictures = self.pictures.attach(number, row, with_suffix(question, listing), picture_parts)
        return Example(question, answer, gold, index_columns, self._solutions.read(row), pictures)

    def first_questions(self) -> list[Question]:
        """Those of the examples that have one, without their options."""
        questions = []
        for row in self._examples:
            with suppress(UnusableQuestion, UserError, RecursionError):  # reading the row in its turn reports that
                questions.append(self._example(0, row, None).question)
        self._closing_turns = 0
        return questions

    def report(self) -> None:
        if self._closing_turns and not self._continues and self._use is Use.NONE:
            log.warning(
                f"{self._source}: {self._closing_turns:,} row(s) close with an assistant message, which is left out."
                " If it opens the response, pass --continue_final_message."
            )
        elif self._continues and not self._closing_turns:
            log.warning(f"{self._source}: no row closes with an assistant message for --continue_final_message.")

    @property
    def _has_options(self) -> bool:
        return any(has_options(row, self.question_path) for row in self._examples)

    def _question_column(self, spec: ColumnSpec) -> ColumnPath:
        """Beside a picture, MathVista's `query` is its `question` with the options, the unit and the precision."""
        path = spec.require(self._examples, self._source)
        is_within_query = spec.given is None and all(
            any(map(self.pictures.is_column, row)) and _text(row, path).strip() in _text(row, ("query",)) != ""
            for row in self._examples
        )
        return ("query",) if is_within_query and _text(self._examples[0], path) else path

    def _has_alpacas_columns(self, config: DataConfig) -> bool:
        """There the question is the `instruction`, followed by any `input`."""
        is_chosen = config.input_key or config.instruction_key
        return not is_chosen and all(_text(row, ("instruction",)) and "output" in row for row in self._examples)

    def _answer_column(self, spec: ColumnSpec, is_needed: bool) -> ColumnPath | None:
        """None where there is no gold, or where each conversation's last turn gives it."""
        if self._has_options:
            spec = replace(spec, usual=(*spec.usual, *GOLD_NAMES))
        path = spec.find(self._examples, self._source)
        if path and is_needed and not spec.is_given(path) and self._rates_a_response(path):
            raise UserError(
                f"{self._source}: {path[-1]!r} is true or false beside a finished response, so it rates that response"
                f" and is no gold answer. {spec.advice}"
            )
        if path is None and is_needed and self._use is not Use.IMITATION:
            cells = (cell(row, self.question_path) for row in self._examples)
            turns = ([with_role_and_content(turn) for turn in each] for each in cells if isinstance(each, list))
            if self._continues or not any(map(_ends_with_assistant, turns)):
                raise spec.missing(self._examples, self._source)
        return path

    def _rates_a_response(self, path: ColumnPath) -> bool:
        """As the `label` of preference data does."""
        return fold(path[-1]) == "label" and all(
            str(cell(row, path)).lower() in ("true", "false")
            and ("completion" in row or _ends_with_assistant(cell(row, self.question_path)))
            for row in self._examples
        )

    def _column(self, flag: str, given: str | None, usual: tuple[str, ...]) -> ColumnPath | None:
        if given is not None:
            # One of several sources may lack the column, so that is no error.
            if (path := self._named(given)) is None:
                log.warning(f"{self._source} has no column {given!r}, so --{flag} adds nothing to its prompts.")
            return path
        for path in filter(None, map(self._named, usual)):
            if path != self.question_path and any(_text(row, path) for row in self._examples):
                name = ".".join(path)
                log.warning(f"{self._source}: the column {name!r} is left out of the prompt. --{flag} {name} uses it.")
        return None

    def _named(self, name: str) -> ColumnPath | None:
        return ColumnSpec(advice="", given=None, usual=(fold(name),)).find(self._examples, self._source)

    def _turns(self, value: Any) -> Any:
        """The question's cell, with any turns as a list of role and content."""
        if isinstance(value, str) and TURNS_AS_JSON.match(value):
            try:
                value = json.loads(value)
            except ValueError:
                raise UnusableQuestion("messages that are not valid JSON") from None
        if isinstance(value, list):
            return [with_role_and_content(turn) for turn in value]
        return value

    def _question(self, value: Any) -> Question:
        opening: Messages = []
        if isinstance(value, list):
            value = [_message(each) for each in value]
            self._closing_turns += _ends_with_assistant(value)
            # By default a closing assistant turn is the solution, which the prompt must not give away.
            while _ends_with_assistant(value):
                opening.insert(0, value.pop())
        if not isinstance(value, str | list) or not question_text(value).strip():
            raise UnusableQuestion("no question text")
        if self._continues and question_text(opening).strip():
            return [*as_messages(value), {"role": "assistant", "content": question_text(opening)}]
        return value

    def _with_instruction(self, question: Question, instruction: str) -> Question:
        """A question from a run's problems.jsonl has its instruction already."""
        messages = as_messages(question)
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), 0)
        text = messages[first]["content"]
        if not text.startswith(f"{instruction}\n\n"):
            text = f"{instruction}\n\n{text}"
        if isinstance(question, str):
            return text
        return [message | {"content": text} if at == first else message for at, message in enumerate(messages)]


def _ends_with_assistant(turns: Any) -> bool:
    return isinstance(turns, list) and bool(turns) and is_turn(turns[-1]) and turns[-1].get("role") == "assistant"


def _message(value: Any) -> dict[str, str]:
    content = value.get("content") if isinstance(value, dict) and "role" in value else None
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise UnusableQuestion("a message with a part that is not text")
        content = "\n".join(map(str, parts))
    if not isinstance(content, str):
        raise UnusableQuestion("messages without a role or text content")
    return {"role": value["role"], "content": content}


def _text(row: Row, path: ColumnPath | None) -> str:
    value = cell(row, path) if path else None
    return value if isinstance(value, str) and value.strip() else ""
