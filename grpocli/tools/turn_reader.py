"""Take one of the model's turns apart into its thinking, its calls and what it says."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from grpocli.prompts.chat_format import ChatFormat
from grpocli.prompts.chat_template import ChatTemplate
from grpocli.prompts.templates import SLOT
from grpocli.tools.dialects import FENCE, FENCED, Call, Dialect, Schemas, Written

_GAP_AFTER_THINKING = re.compile(r"\A(?:\s*\n|[ \t]*)")  # It leaves the indentation of a first line of code.


class Turn(NamedTuple):
    """One turn, taken apart."""

    calls: list[Call]
    said: str  # what follows the thinking, without the calls and the template's markers
    is_fenced: bool  # its call is a Python block, so the output and the next turn continue the same message
    ends_thinking: bool  # it holds the end of the model's thinking
    is_thought: bool  # it opens the model's thinking and never ends it


@dataclass(frozen=True)
class TurnReader:
    """Reads turns in one model's notation."""

    chat_format: ChatFormat
    schemas: Schemas
    native: Dialect | None  # the model's own notation for calls, if that is used
    runs_fences: bool  # whether a Python block that ends a turn is a call

    @property
    def pauses(self) -> tuple[str, ...]:
        """Where sampling must stop though the model has not, or it would make up the output itself."""
        return (FENCE,) if self.runs_fences else ()

    @property
    def chat(self) -> ChatTemplate | None:
        """The template whose turns the model reads. A text template without control tokens has none."""
        text = self.chat_format.template.text
        return self.chat_format.chat if text is None or self.chat_format.controls.found_in(text) else None

    def read(self, text: str, previous: Turn | None = None) -> Turn:
        said, ends_thinking = self._after_thinking(text)
        is_thought = not ends_thinking and text.lstrip().startswith(self.openings_of_thinking)
        written = list(self.native.find(said, self.schemas)) if self.native else []
        is_fenced = False
        if self.runs_fences and not written:
            # A model with calls of its own drafts code while it thinks. One without them has no other way to run any.
            is_drafting = self.native and not ends_thinking and (is_thought or self.begins_in_thought(previous))
            written = [] if is_drafting else list(FENCED.find(said, self.schemas))
            is_fenced = bool(written)
        calls = [call for each in written for call in each.calls]
        return Turn(calls, self._bare(_without(said, written), ends_thinking), is_fenced, ends_thinking, is_thought)

    def begins_in_thought(self, previous: Turn | None) -> bool:
        """Whether the thinking is open already when the turn after `previous` begins."""
        if previous and previous.is_fenced:
            return previous.is_thought
        return self._prompt_opens_thinking

    def _after_thinking(self, text: str) -> tuple[str, bool]:
        """What follows the last marker that ends thinking and is not within a call, and whether there is one."""
        dialects = [each for each in (self.native, FENCED if self.runs_fences else None) if each]
        rest = text
        # Bare JSON is a call only at the start of the answer, so calls are looked for again after the first marker.
        for which in (0, -1):
            found = (written for dialect in dialects for written in dialect.find(rest, self.schemas))
            markers = list(self._end_of_thinking.finditer(rest))
            sound = [each for each in found if not any(call.problem for call in each.calls)] if markers else []
            outside = [each for each in markers if not any(start < each.start() < end for _, start, end in sound)]
            rest = rest[outside[which].end() :] if outside else rest
        return rest, rest != text

    def _bare(self, said: str, ends_thinking: bool) -> str:
        opening, closing = self._around_answer
        if ends_thinking:
            said = _GAP_AFTER_THINKING.sub("", said)
        elif headers := self.chat_format.controls.found_in(opening):
            header = headers[-1]  # as <|message|>, which follows a channel or a recipient
            said = said.partition(header)[2] if header in said else said
        elif opening.isspace():
            said = said.removeprefix(opening)
        return said.removesuffix(closing)

    @cached_property
    def _around_answer(self) -> tuple[str, str]:
        """What the model itself writes before and after an answer, apart from the token at which it stops."""
        if self.chat is None:
            return "", ""
        closing, controls = self.chat.after_answer[0], self.chat_format.controls
        stops = (token for token in controls.found_in(closing) if controls.ids[token] in self.chat_format.stop_ids)
        return self.chat.before_answer, closing.partition(stop)[0] if (stop := next(stops, None)) else closing

    @cached_property
    def _end_of_thinking(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.chat_format.thinking.ends)))

    @cached_property
    def openings_of_thinking(self) -> tuple[str, ...]:
        """As <think> for </think>, and Gemma's <|channel> for <channel|>."""
        ends = self.chat_format.thinking.ends
        mirrored = [end.replace("/", "").replace("<channel|>", "<|channel>") for end in ends]
        shown = self.chat.before_thought.strip() if self.chat else ""
        return tuple(each for each in (*mirrored, shown) if each and each not in ends)

    @cached_property
    def _prompt_opens_thinking(self) -> bool:
        text = self.chat_format.template.text
        ending = self.chat.after_question if text is None and self.chat else (text or "").rpartition(SLOT)[2]
        return ending.rstrip().endswith(self.openings_of_thinking)


def _without(text: str, parts: list[Written]) -> str:
    for part in reversed(parts):
        text = text[: part.start] + text[part.end :]
    return text
