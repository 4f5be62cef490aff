"""Find the control tokens with which a model ends its thinking and its turn."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from grpocli.answers.extraction import THINK_END
from grpocli.prompts.chat_template import ChatTemplate

_BRACKETED = re.compile(r"[<\[◁]\S+[>\]▷]")
_ABOUT_THINKING = re.compile(r"think|thought|reason|channel", re.IGNORECASE)
# As </think>, [/THINK], </seed:think> and <|END_THINKING|> are.
_ENDS_THINKING = re.compile(r"[<\[◁]\|?(?:/|end_(?:of_)?)(?:\w+:)?(?:think|thought|reason)\w*\|?[>\]▷]", re.IGNORECASE)
_OPENS_THE_ANSWER = "[BEGIN FINAL RESPONSE]"  # Apriel marks the answer, and not the thinking
# Families with channels: the tokens that give them away, the marker, and all that leads from a thought to the answer.
_CHANNELS = [
    (
        {"<|channel|>", "<|message|>"},
        "<|channel|>final<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
    ),
    ({"<|channel>", "<channel|>"}, "<channel|>", "\n<channel|>"),
]
# How the control tokens of well-known families are spelt, to recognise those that a tokenizer lacks.
_USUAL_CONTROL_TOKEN = re.compile(r"<[|｜][^\s<>]+[|｜]>|<(?:start|end)_of_turn>|\[/?INST\]")


@dataclass(frozen=True)
class Thinking:
    """How a response leaves its thinking."""

    ends: tuple[str, ...] = (THINK_END,)  # the answer follows the last of these; the model's own is first
    closing: str = f"\n{THINK_END}\n\n"  # what leads from a thought to the answer
    is_known: bool = False  # whether the model's files or its prompt show that it thinks


class ControlTokens:
    """A tokenizer's added tokens that mark a prompt's structure."""

    def __init__(self, tokenizer: Any) -> None:
        self.ids = {token: index for token, index in tokenizer.get_added_vocab().items() if _BRACKETED.fullmatch(token)}
        self._any = re.compile("|".join(map(re.escape, sorted(self.ids, key=len, reverse=True))) or "(?!)")

    def found_in(self, text: str) -> list[str]:
        return self._any.findall(text)

    def lacking_from(self, text: str) -> list[str]:
        """Other families' control tokens in `text`, which this tokenizer would spell out as plain text."""
        return [token for token in dict.fromkeys(_USUAL_CONTROL_TOKEN.findall(text)) if token not in self.ids]

    def assistant_header(self, after_question: str) -> str:
        """The part of a template's ending from its first control token to any opening of the thinking."""
        tokens = list(self._any.finditer(after_question))
        if not tokens:
            return ""
        end = next((each.start() for each in tokens if _ABOUT_THINKING.search(each[0])), None)
        return after_question[tokens[0].start() : end].partition("<think>")[0].strip()


def find_thinking(controls: ControlTokens, chat: ChatTemplate | None, template_text: str) -> Thinking:
    """`template_text` is that of a text template, which may ask for markers of its own."""
    found = list(_ways_out_of_thinking(controls, chat, template_text))
    if not found:
        return Thinking()
    return Thinking(tuple(dict.fromkeys([*(end for end, _ in found), THINK_END])), found[0][1], is_known=True)


def _ways_out_of_thinking(
    controls: ControlTokens, chat: ChatTemplate | None, template_text: str
) -> Iterator[tuple[str, str]]:
    """Each marker with its closing, the best attested first."""
    for tokens, end, closing in _CHANNELS:
        if tokens <= controls.ids.keys():
            yield end, closing
    texts = [template_text, chat.after_thought, chat.source] if chat else [template_text]
    if any(_OPENS_THE_ANSWER in text for text in texts):
        yield _OPENS_THE_ANSWER, f"\n{_OPENS_THE_ANSWER}\n"
    for end in _ENDS_THINKING.findall(" ".join([*texts, *controls.ids])):
        yield end, f"\n{end}\n\n" if end == THINK_END else end
    if "<think>" in template_text or (chat and "<think>" in chat.after_question):
        yield THINK_END, Thinking.closing
    if chat and controls.found_in(chat.after_thought) and not _ENDS_THINKING.search(chat.after_thought):
        yield chat.after_thought.strip(), chat.after_thought


def find_turn_ends(
    controls: ControlTokens, chat: ChatTemplate | None, after_question: str, thinking: Thinking
) -> set[int]:
    """The ids that close a turn in the chat template, and in a text template that ends in `after_question`."""
    endings = [controls.found_in(text) for text in (chat.after_answer if chat else ())]
    # A text template shows only the user's turn. Its first token closes that if another then opens the assistant's.
    endings.append(controls.found_in(controls.assistant_header(after_question))[:-1][:1])
    # Where thinking is a message of its own, the token that closes any message must not end the response.
    inside_a_turn = controls.found_in(thinking.closing)
    closers = [[token for token in tokens if token not in inside_a_turn] for tokens in endings]
    if chat and closers[0] and endings[1][:1] != closers[1][:1]:
        del closers[1]  # what is left of it opens the next turn
    return {controls.ids[tokens[0]] for tokens in closers if tokens}
