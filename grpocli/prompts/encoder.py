"""Turn a question into its prompt's text and tokens."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

from grpocli.config.config import Config
from grpocli.model.vision.processor import PictureProcessor
from grpocli.pictures import MARK
from grpocli.prompts.chat_format import ChatFormat
from grpocli.prompts.instructions import INSTRUCTIONS, formats_asked_for, needs_instruction
from grpocli.prompts.templates import SLOT, Template
from grpocli.prompts.turns import Messages, Question, as_messages, question_text, templated_turns, with_suffix
from grpocli.records import ModelInput, Picture, TokenIds

_TOKEN_SLACK = 4  # for a prefix space, and merges that break where the question meets the template


class PromptEncoder:
    """Wraps a question in the template, once, and asks for an answer format if nothing else does.

    Wherever a method takes an `answer_format`, None means that the prompt asks for none.
    """

    def __init__(self, config: Config, chat_format: ChatFormat, pictures: PictureProcessor) -> None:
        self.pictures = pictures
        self._system_prompt = config.data.system_prompt
        self._format, self._template, self._chat = chat_format, chat_format.template, chat_format.chat
        with_additions = chat_format.tokenizer("1").input_ids
        self._bos = with_additions[0] if with_additions[:1] != chat_format.encode("1")[:1] else None
        self._text_length = lru_cache(2**16)(self._length)
        self._chat_overhead = lru_cache(None)(self._measure_chat_overhead)

    @property
    def template_text(self) -> str:
        """All that may wrap a question or end its response, for resuming to compare."""
        template = self._template
        chat = self._chat.source if self._chat and template.chat_for_messages else ""
        return (template.text or "") + chat + "".join(template.stop_strings)

    def template_name(self, question: Question, answer_format: str | None) -> str:
        template = self._template.for_format(answer_format)
        return "chat" if _uses_chat(self._unwrapped(question), template) else template.name

    def format_asked_by(self, questions: Sequence[Question]) -> str | None:
        """The one answer format that all these prompts ask for by themselves, if there is one."""
        questions = [self._unwrapped(each) for each in questions]
        # Within a conversation, what the user asks for outranks a system message that serves many tasks.
        own_turns = ["" if isinstance(each, str) else each[-1]["content"] for each in questions]
        for texts in (own_turns, [self._wrap(each, "", self._template.for_format(None)) for each in questions]):
            asked = list(map(formats_asked_for, texts))
            if asked and len(asked[0]) == 1 and all(each == asked[0] for each in asked):
                return asked[0].pop()
        return None

    def render(
        self, question: Question, answer_format: str | None, *, has_pictures: bool = False
    ) -> tuple[str, Messages]:
        """The prompt's text, and the same as a conversation for plug-ins."""
        question, template = self._unwrapped(question), self._template.for_format(answer_format)
        text = self._wrap(question, "", template)
        takes_instruction = template.takes_instruction or _uses_chat(question, template)
        additions = [self._format.tool_note] if takes_instruction and self._format.tool_note else []
        if answer_format and takes_instruction and needs_instruction(text, answer_format):
            additions.append(INSTRUCTIONS[answer_format])
        if suffix := "".join(f"\n{each}" for each in additions):
            text, question = self._wrap(question, suffix, template), with_suffix(question, suffix)
        if has_pictures:  # A chat template that knows pictures has written the model's own marks already.
            text = text.replace(MARK, self.pictures.family.mark)
        return text, self._messages(question)

    def encode(self, text: str, pictures: Sequence[Picture] = ()) -> ModelInput:
        return self.pictures.show(text, pictures, self._token_ids) if pictures else ModelInput(self._token_ids(text))

    def _token_ids(self, text: str) -> TokenIds:
        """Exactly one BOS if the tokenizer adds one, whatever the template holds."""
        ids = self._format.encode(text)
        if self._bos is not None:
            start = next((index for index, token in enumerate(ids) if token != self._bos), len(ids))
            ids = [self._bos, *ids[start:]]
        return np.array(ids, dtype=np.int32)

    def length_bound(self, question: Question, limit: int, answer_format: str | None) -> int:
        """At least the prompt's length in tokens, and exactly that if it exceeds `limit`.

        A character of ASCII makes at most one token, which spares tokenising most rows of a large data set.
        """
        question, template = self._unwrapped(question), self._template.for_format(answer_format)
        text = question_text(question)
        if text.isascii():
            if _uses_chat(question, template):
                bound = self._chat_overhead(answer_format) * len(as_messages(question)) + len(text)
            else:
                overhead = self._text_length("?", answer_format) + _TOKEN_SLACK
                bound = overhead + len(text) * (template.text or "").count(SLOT)
            if bound <= limit:
                return bound
        if isinstance(question, str):
            return self._text_length(question, answer_format)
        return self._length(question, answer_format)

    def _unwrapped(self, question: Question) -> Question:
        """Turns in a template's own markup become messages, unless they are a finished prompt for this model."""
        messages = as_messages(question)
        if self._template.text == SLOT or messages[-1]["role"] != "user":
            return question
        text = messages[-1]["content"]
        if len(messages) == 1 and self._system_prompt is None and self._end_of_question(text) is not None:
            return text
        turns = templated_turns(text)
        return [*messages[:-1], *turns] if turns else question

    def _end_of_question(self, text: str) -> int | None:
        """Where the user's words end, if `text` is already wrapped as this run would wrap it."""
        for header in self._assistant_headers:
            start = text.rfind(header)
            opening = text[start + len(header) :]
            if start >= 0 and self._format.stop_ids.isdisjoint(self._format.encode(opening)):
                return start
        before, _, after = (part.strip() for part in (self._template.text or "").partition(SLOT))
        if before and after and text.lstrip().startswith(before) and text.rstrip().endswith(after):
            return text.rfind(after)
        return None

    @cached_property
    def _assistant_headers(self) -> list[str]:
        endings = [(self._template.text or "").rpartition(SLOT)[2], self._chat.after_question if self._chat else ""]
        return list(filter(None, map(self._format.controls.assistant_header, endings)))

    def _wrap(self, question: Question, instruction: str, template: Template) -> str:
        if isinstance(question, str) and (end := self._end_of_question(question)) is not None:
            return question[:end] + instruction + question[end:]
        question = with_suffix(question, instruction)
        if self._chat and _uses_chat(question, template):
            return self._chat.render(self._messages(question))
        messages = as_messages(question)
        opening = messages[-1]["content"] if messages[-1]["role"] == "assistant" else None
        asked = question_text(messages if opening is None else messages[:-1])
        # Not str.format: templates and questions are full of LaTeX braces.
        return (template.text or SLOT).replace(SLOT, asked) + (opening or "")

    def _messages(self, question: Question) -> Messages:
        messages = as_messages(question)
        if self._system_prompt is None:
            return messages
        others = [message for message in messages if message["role"] != "system"]
        return [{"role": "system", "content": self._system_prompt}, *others]

    def _length(self, question: Question, answer_format: str | None) -> int:
        return len(self.encode(self.render(question, answer_format)[0]).token_ids)

    def _measure_chat_overhead(self, answer_format: str | None) -> int:
        return self._length(as_messages("?"), answer_format) + _TOKEN_SLACK


def _uses_chat(question: Question, template: Template) -> bool:
    return template.text is None or (template.chat_for_messages and not isinstance(question, str))
