"""Turn a question into its prompt's text and tokens."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from grpocli.config.config import Config
from grpocli.prompts.chat_format import ChatFormat
from grpocli.prompts.instructions import INSTRUCTIONS, formats_asked_for
from grpocli.prompts.templates import SLOT
from grpocli.prompts.turns import Messages, Question, as_messages, question_text, templated_turns, with_suffix
from grpocli.records import TokenIds
from grpocli.reward.scorer import uses_built_in

_TOKEN_SLACK = 4  # for a prefix space, and merges that break where the question meets the template


class PromptEncoder:
    """Wraps a question in the template, once, and asks for the graded answer format if nothing else does."""

    def __init__(self, config: Config, chat_format: ChatFormat) -> None:
        self.config, self.answer_format = config.data, config.reward.answer_format
        self._format, self._template, self._chat = chat_format, chat_format.template, chat_format.chat
        self._follows_first_rules = config.pins.prompt_rules == 1
        self._may_instruct = uses_built_in(config.reward) and not self._follows_first_rules
        self._may_adopt_format = self._may_instruct and "answer_format" not in config.given
        with_additions = chat_format.tokenizer("1").input_ids
        self._bos = with_additions[0] if with_additions[:1] != chat_format.encode("1")[:1] else None

    @property
    def template_text(self) -> str:
        """All that may wrap a question or end its response, for resuming to compare."""
        template = self._template
        chat = self._chat.source if self._chat and template.chat_for_messages else ""
        return (template.text or "") + chat + "".join(template.stop_strings)

    def adopt_answer_format(self, questions: Sequence[Question]) -> None:
        """Without --answer_format, the first source decides: the one format that all these prompts ask for."""
        if self._may_adopt_format and questions:
            self._may_adopt_format = False
            questions = [self._unwrapped(each) for each in questions]
            # Within a conversation, what the user asks for outranks a system message that serves many tasks.
            own_turns = ["" if isinstance(each, str) else each[-1]["content"] for each in questions]
            for texts in (own_turns, [self._wrap(each, "") for each in questions]):
                asked = list(map(formats_asked_for, texts))
                if len(common := set.intersection(*asked)) == 1 and all(len(each) == 1 for each in asked):
                    (self.answer_format,) = common  # type: ignore[assignment]
                    return

    def render(self, question: Question) -> tuple[str, Messages]:
        """The prompt's text, and the same as a conversation for plug-ins."""
        question = self._unwrapped(question)
        text = self._wrap(question, "")
        takes_instruction = self._template.takes_instruction or self._uses_chat(question)
        additions = [self._format.tool_note] if takes_instruction and self._format.tool_note else []
        if self._may_instruct and takes_instruction and not formats_asked_for(text):
            additions.append(INSTRUCTIONS[self.answer_format])
        if suffix := "".join(f"\n{each}" for each in additions):
            return self._wrap(question, suffix), self._messages(with_suffix(question, suffix))
        return text, self._messages(question)

    def encode(self, text: str) -> TokenIds:
        """Exactly one BOS if the tokenizer adds one, whatever the template holds."""
        ids = self._format.encode(text)
        if self._bos is not None:
            start = next((index for index, token in enumerate(ids) if token != self._bos), len(ids))
            ids = [self._bos, *ids[start:]]
        return np.array(ids, dtype=np.int32)

    def length_bound(self, question: Question, limit: int) -> int:
        """At least the prompt's length in tokens, and exactly that if it exceeds `limit`.

        A character of ASCII makes at most one token, which spares tokenising most rows of a large data set.
        """
        question = self._unwrapped(question)
        text = question_text(question)
        if text.isascii():
            if self._uses_chat(question):
                bound = self._chat_overhead * len(as_messages(question)) + len(text)
            else:
                bound = self._overhead + len(text) * (self._template.text or "").count(SLOT)
            if bound <= limit:
                return bound
        return self._length(question)

    def _unwrapped(self, question: Question) -> Question:
        """Turns in a template's own markup become messages, unless they are a finished prompt for this model."""
        messages = as_messages(question)
        if self._follows_first_rules or self._template.text == SLOT or messages[-1]["role"] != "user":
            return question
        text = messages[-1]["content"]
        if len(messages) == 1 and self.config.system_prompt is None and self._end_of_question(text) is not None:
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

    def _wrap(self, question: Question, instruction: str) -> str:
        is_text = isinstance(question, str) and not self._follows_first_rules
        if is_text and (end := self._end_of_question(text := question_text(question))) is not None:
            return text[:end] + instruction + text[end:]
        question = with_suffix(question, instruction)
        if self._chat and self._uses_chat(question):
            return self._chat.render(self._messages(question))
        messages = as_messages(question)
        opening = messages[-1]["content"] if messages[-1]["role"] == "assistant" else None
        asked = question_text(messages if opening is None else messages[:-1])
        # Not str.format: templates and questions are full of LaTeX braces.
        return (self._template.text or SLOT).replace(SLOT, asked) + (opening or "")

    def _uses_chat(self, question: Question) -> bool:
        return self._template.text is None or (self._template.chat_for_messages and not isinstance(question, str))

    def _messages(self, question: Question) -> Messages:
        messages = as_messages(question)
        if self.config.system_prompt is None:
            return messages
        others = [message for message in messages if message["role"] != "system"]
        return [{"role": "system", "content": self.config.system_prompt}, *others]

    def _length(self, question: Question) -> int:
        return len(self.encode(self.render(question)[0]))

    @cached_property
    def _overhead(self) -> int:
        return self._length("?") + _TOKEN_SLACK

    @cached_property
    def _chat_overhead(self) -> int:
        return self._length(as_messages("?")) + _TOKEN_SLACK
