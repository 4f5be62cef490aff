"""Find what all of a source's rows put around their questions, to take it off them or to give it to a benchmark."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import TypeVar

from grpocli.pictures import MARK
from grpocli.prompts.instructions import formats_asked_for
from grpocli.prompts.turns import Question, as_messages, last_user_turn, last_words, templated_turns, user_text
from grpocli.task import Frame

T = TypeVar("T")

# The end of an opening instruction: all up to the last line break, or else up to the last whole sentence.
_WHOLE_LINES, _WHOLE_SENTENCES = re.compile(r"(?s).*\n"), re.compile(r"(?s).*[.!?:]\s+")
# The start of a closing one: the space before a new line or sentence, as in "8. Put it in a box".
_BREAK = re.compile(r"\s*\n|(?:\A|(?<=[.!?]))\s+(?=[A-Z])")
_BETWEEN_SENTENCES = re.compile(r"[.!?]\s|\n")
_STEP_BY_STEP = re.compile(r"step[- ]by[- ]step", re.IGNORECASE)
_PART_OF_A_QUESTION = re.compile(r"[\d?]")


def frame_of(questions: Sequence[Question]) -> Frame:
    """`questions` are a source's first ones."""
    if not questions:
        return Frame()
    questions = [_unwrapped(each) for each in questions]
    before, after = _shared_instruction(sorted({last_words(each).replace(MARK, "") for each in questions}))
    is_chat = not any(isinstance(each, str) for each in questions)
    return Frame(is_chat, _shared_turns(questions), before, after)


def framed(question: Question, frame: Frame) -> Question:
    """A bare question, as the rows with this frame would ask it. One that has turns of its own stays as it is."""
    messages = as_messages(_unwrapped(question))
    if len(messages) > 1 or messages[0]["role"] != "user" or messages != as_messages(question):
        return question
    text = messages[0]["content"]
    if not formats_asked_for(text):
        text = frame.before + text + frame.after
    if not frame.is_chat:
        return text
    return [{"role": role, "content": content} for role, content in (*frame.turns, ("user", text))]


def plain_question(question: Question, frame: Frame) -> str:
    """What the user asks, without the frame, marks of pictures, a system message or what the assistant says."""
    messages = as_messages(_unwrapped(question))
    if frame.turns and _pairs(messages[: len(frame.turns)]) == frame.turns:
        messages = messages[len(frame.turns) :]
    return user_text(messages).replace(MARK, "").replace(frame.before, "", 1).replace(frame.after, "", 1)


def shared_ends(questions: Sequence[Question], frame: Frame) -> tuple[str, str]:
    """The sentences that a source's first questions all begin and end with, within their frame."""
    return _shared_sentences(sorted({plain_question(each, frame) for each in questions}))


def core_question(text: str, ends: tuple[str, str]) -> str:
    """A plain question without all that may be an instruction. That can be too much, so it serves only to compare.

    A frame misses the instructions that ask for no format, that vary between rows, or that a lone question has.
    """
    core = text.removeprefix(ends[0]).removesuffix(ends[1])
    cuts = [0, *(each.end() for each in _BETWEEN_SENTENCES.finditer(core)), len(core)]
    for first, second, outer in ((0, 1, 0), (-2, -1, -1)):
        while len(cuts) > 2 and _is_instruction(core[cuts[first] : cuts[second]]):
            del cuts[outer]
    return core[cuts[0] : cuts[-1]].strip() or text


def _is_instruction(sentence: str) -> bool:
    if _PART_OF_A_QUESTION.search(sentence):
        return False
    return bool(not sentence.strip() or _STEP_BY_STEP.search(sentence) or formats_asked_for(sentence))


def _unwrapped(question: Question) -> Question:
    return (templated_turns(question) or question) if isinstance(question, str) else question


def _pairs(question: Question) -> tuple[tuple[str, str], ...]:
    return tuple((message["role"], message["content"]) for message in as_messages(question))


def _common_start(sequences: Sequence[Sequence[T]]) -> list[T]:
    return [items[0] for items in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))]


def _shared_turns(questions: Sequence[Question]) -> tuple[tuple[str, str], ...]:
    openings = [_pairs(each)[: last_user_turn(as_messages(each))] for each in questions]
    shared = list(takewhile(lambda turn: MARK not in turn[1], _common_start(openings)))  # a picture is its row's own
    while shared and shared[-1][0] == "user":  # its answers differ, so it is no worked example
        shared.pop()
    return tuple(shared)


def _shared_sentences(texts: list[str]) -> tuple[str, str]:
    """Those that these distinct texts all begin with, and those that they all end with."""
    if len(texts) < 2:
        return "", ""
    start = "".join(_common_start(texts))
    opening = _WHOLE_LINES.match(start) or _WHOLE_SENTENCES.match(start)
    before = opening[0] if opening else ""
    end = "".join(_common_start([text[len(before) :][::-1] for text in texts]))[::-1]
    closing = _BREAK.search(end, end.rfind("?") + 1)
    return before, end[closing.start() :] if closing else ""


def _shared_instruction(texts: list[str]) -> tuple[str, str]:
    """The sentences that these distinct texts all begin and end with, where they ask for an answer format.

    Generated questions share other sentences too, such as "How many are left?", and those belong to the question.
    """
    before, after = _shared_sentences(texts)
    if not formats_asked_for(before + after):
        return "", ""
    # The side that asks for no format counts only if a line break sets it apart from the question.
    keeps_before = formats_asked_for(before) or before.endswith("\n")
    keeps_after = formats_asked_for(after) or after.startswith("\n")
    return before if keeps_before else "", after if keeps_after else ""
