"""A row's question: text or chat messages, with whatever other parts of the prompt the row holds."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from grpocli.config.sections import DataConfig
from grpocli.prompts.columns import ColumnPath, ColumnSpec, Row, cell, fold
from grpocli.prompts.templates import Messages, Question, question_text

log = logging.getLogger(__name__)

_SYSTEM_NAMES = ("system", "system_prompt", "system_message")
_INSTRUCTION_NAMES = ("instruction", "instructions", "context", "body", "passage")


class UnusableQuestion(ValueError):
    pass


class QuestionReader:
    """Reads one source's rows, and notes what looks like part of a prompt and is left out."""

    def __init__(self, config: DataConfig, question: ColumnPath, examples: Sequence[Row], source: str) -> None:
        self._question, self._examples, self._source = question, examples, source
        self._continues = config.continue_final_message
        self._closing_turns = 0
        self._system = self._column("system_key", config.system_key, _SYSTEM_NAMES)
        self._instruction = self._column("instruction_key", config.instruction_key, _INSTRUCTION_NAMES)

    def read(self, row: Row) -> Question:
        question = self._asked(cell(row, self._question))
        if instruction := _text(row, self._instruction):
            question = _with_instruction(question, instruction)
        if system := _text(row, self._system):
            others = [message for message in _as_messages(question) if message["role"] != "system"]
            question = [{"role": "system", "content": system}, *others]
        return question

    def report(self) -> None:
        if self._closing_turns and not self._continues:
            log.warning(
                f"{self._source}: {self._closing_turns:,} row(s) close with an assistant message, which is left out."
                " If it opens the response, pass --continue_final_message."
            )
        elif self._continues and not self._closing_turns:
            log.warning(f"{self._source}: no row closes with an assistant message for --continue_final_message.")

    def _column(self, flag: str, given: str | None, usual: tuple[str, ...]) -> ColumnPath | None:
        if given is not None:
            # One of several sources may lack the column, so that is no error.
            if (path := self._named(given)) is None:
                log.warning(f"{self._source} has no column {given!r}, so --{flag} adds nothing to its prompts.")
            return path
        for path in filter(None, map(self._named, usual)):
            if path != self._question and any(_text(row, path) for row in self._examples):
                name = ".".join(path)
                log.warning(f"{self._source}: the column {name!r} is left out of the prompt. --{flag} {name} uses it.")
        return None

    def _named(self, name: str) -> ColumnPath | None:
        return ColumnSpec(advice="", given=None, usual=(fold(name),)).find(self._examples, self._source)

    def _asked(self, value: Any) -> Question:
        if isinstance(value, str) and value.startswith("[{") and '"role"' in value:
            try:
                value = json.loads(value)
            except ValueError:
                raise UnusableQuestion("messages that are not valid JSON") from None
        opening: Messages = []
        if isinstance(value, list):
            value = [_message(each) for each in value]
            self._closing_turns += bool(value) and value[-1]["role"] == "assistant"
            # By default a closing assistant turn is the solution, which the prompt must not give away.
            while value and value[-1]["role"] == "assistant":
                opening.insert(0, value.pop())
        if not isinstance(value, str | list) or not question_text(value).strip():
            raise UnusableQuestion("no question text")
        if self._continues and question_text(opening).strip():
            return [*_as_messages(value), {"role": "assistant", "content": question_text(opening)}]
        return value


def _message(value: Any) -> dict[str, str]:
    content = value.get("content") if isinstance(value, dict) and "role" in value else None
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise UnusableQuestion("a message with an image or another part that is not text")
        content = "\n".join(map(str, parts))
    if not isinstance(content, str):
        raise UnusableQuestion("messages without a role or text content")
    return {"role": value["role"], "content": content}


def _text(row: Row, path: ColumnPath | None) -> str:
    value = cell(row, path) if path else None
    return value if isinstance(value, str) and value.strip() else ""


def _as_messages(question: Question) -> Messages:
    return [{"role": "user", "content": question}] if isinstance(question, str) else question


def _with_instruction(question: Question, instruction: str) -> Question:
    if isinstance(question, str):
        return f"{instruction}\n\n{question}"
    first = next((at for at, message in enumerate(question) if message["role"] == "user"), 0)
    return [
        message | {"content": f"{instruction}\n\n{message['content']}"} if at == first else message
        for at, message in enumerate(question)
    ]
