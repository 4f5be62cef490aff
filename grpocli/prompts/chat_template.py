"""A tokenizer's chat template, and what made-up conversations show of it."""

import re
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from string import ascii_letters
from typing import Any

from jinja2 import TemplateError

from grpocli.errors import UserError, first_line
from grpocli.pictures import MARK
from grpocli.prompts.turns import Messages

# Words that no template holds, to find in a rendering.
_QUESTION, _THOUGHT, _ANSWER, _FOLLOW_UP = "Qxqx", "Txtx", "Axax", "Fxfx"
_ASKING = {"role": "user", "content": _QUESTION}
_ANSWERING = {"role": "assistant", "content": _ANSWER}
_THINKING = _ANSWERING | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _THOUGHT)
# It takes the place of the function that transformers gives templates, since no function can be passed in.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format) %}{% for code, part in fixed_clock.items() %}"
    "{% set date.text = date.text.replace(code, part) %}{% endfor %}{{ date.text }}{% endmacro %}\n"
)


@dataclass(frozen=True)
class ChatTemplate:
    """Renders messages as the model was trained to read them, always on the same date."""

    tokenizer: Any
    date: datetime
    variables: dict[str, Any] = field(default_factory=dict)  # from --chat_template_kwargs

    @property
    def source(self) -> str:
        return str(self.tokenizer.chat_template)

    def render(self, messages: Messages) -> str:
        """The prompt for a new response, or for the rest of a closing assistant message."""
        continues = messages[-1]["role"] == "assistant"
        ending = {"continue_final_message": True} if continues else {"add_generation_prompt": True}
        as_parts = self._needs_parts or (any(MARK in each["content"] for each in messages) and self._knows_pictures)
        try:
            return self._apply(messages, as_parts, **ending)
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(
                f"The chat template refused a prompt ({first_line(error)})."
                " Check --system_prompt, --chat_template_kwargs and the messages' roles."
            ) from error

    def try_render(self, messages: Messages) -> str:
        """Empty where the template refuses these messages."""
        return self._probe(messages, self._needs_parts, add_generation_prompt=True)

    def finished_turn(self, message: dict[str, Any]) -> str:
        """All that follows a question when this is its answer. Empty where the template refuses the message."""
        return self._probe([_ASKING, message], self._needs_parts).partition(_QUESTION)[2]

    @cached_property
    def after_question(self) -> str:
        """What closes the user's turn and opens the assistant's."""
        return self.try_render([_ASKING]).partition(_QUESTION)[2]

    @cached_property
    def before_thought(self) -> str:
        """What the assistant itself writes to open its thinking."""
        return self._written_before(_THOUGHT, _THINKING)

    @cached_property
    def before_answer(self) -> str:
        """What the assistant itself writes before an answer that it has not thought about."""
        return self._written_before(_ANSWER, _ANSWERING)

    @cached_property
    def after_thought(self) -> str:
        """What stands between the assistant's thinking and its answer; empty if the template shows no thinking."""
        text = self._probe([_ASKING, _THINKING], self._needs_parts)
        return text.rpartition(_THOUGHT)[2].partition(_ANSWER)[0] if _THOUGHT in text else ""

    @cached_property
    def after_answer(self) -> tuple[str, str]:
        """What follows the assistant's answer at the end of a conversation, and in the middle of one."""
        last = self._probe([_ASKING, _ANSWERING], self._needs_parts)
        earlier = self._probe([_ASKING, _ANSWERING, {"role": "user", "content": _FOLLOW_UP}], self._needs_parts)
        return last.partition(_ANSWER)[2], earlier.partition(_ANSWER)[2].partition(_FOLLOW_UP)[0]

    @cached_property
    def _needs_parts(self) -> bool:
        """Some multimodal models' templates drop a message's text unless it comes as a list of parts."""
        return _QUESTION not in self._probe([_ASKING], False) and _QUESTION in self._probe([_ASKING], True)

    @cached_property
    def _knows_pictures(self) -> bool:
        """Whether it writes something of its own for a part that is a picture. Others print the list, or fail."""
        plain, marked = (self._probe([_ASKING | {"content": text}], True) for text in (_QUESTION, MARK + _QUESTION))
        return _QUESTION in marked and marked != plain and "'type'" not in marked

    def _written_before(self, word: str, message: dict[str, str]) -> str:
        """Empty where the template drops that word, or renders a finished turn unlike the prompt for one."""
        turn = self.finished_turn(message)
        is_shown = word in turn and turn.startswith(self.after_question)
        return turn.removeprefix(self.after_question).partition(word)[0] if is_shown else ""

    def _probe(self, messages: Messages, as_parts: bool, **ending: bool) -> str:
        try:
            return self._apply(messages, as_parts, **ending)
        except (TemplateError, TypeError, ValueError):
            return ""  # a template may refuse a made-up conversation and still take the real ones

    def _apply(self, messages: list[Any], as_parts: bool, **ending: bool) -> str:
        if as_parts:
            messages = [each | {"content": _as_parts(each["content"])} for each in messages]
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **ending | self._dating | self.variables)

    @cached_property
    def _dating(self) -> dict[str, Any]:
        """The arguments that give the template our date for today's."""
        if "strftime_now" not in self.source:
            return {}
        parts = {code: self.date.strftime(code) for letter in ascii_letters for code in (f"%{letter}", f"%-{letter}")}
        source = self.tokenizer.get_chat_template(tools=self.variables.get("tools"))
        return {"chat_template": _FIXED_CLOCK + source, "fixed_clock": parts}


def _as_parts(text: str) -> list[dict[str, str]]:
    pieces = re.split(f"({MARK})", text)
    parts = [{"type": "image"} if each == MARK else {"type": "text", "text": each} for each in pieces if each]
    return parts or [{"type": "text", "text": ""}]
