"""Find the answer that a response commits to. Every function is linear in the text."""

import re
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from grpocli.answers.boxes import BOX_OPENING, closing_boxes
from grpocli.answers.denial import as_stated
from grpocli.answers.normalise import without_hidden
from grpocli.answers.patterns import verbose
from grpocli.answers.sides import ANSWER, Side

THINK_END = "</think>"

_ANSWER_TAG = re.compile("<answer>")
_UP_TO_CLOSING_TAG = re.compile("(?P<answer>.*?)</answer>", re.DOTALL)  # 72</answer>
_HASHES = re.compile("#{4,}")  # the mark in #### 72
_ANSWER_LABEL = verbose(r"\banswer \*{0,2} [ ]? : \*{0,2}", re.IGNORECASE)  # Answer: or **Final answer:**
_NEXT_LINE_OF_TEXT = re.compile(r"\s*(?P<answer>.*)")
_NUMBER = verbose(
    r"""
    (?: (?<![\w)]) [-−] )?                                          # a minus sign, but not the dash of 3-5
    (?: \d+ (?:,\d{3}(?!\d))* (?:\.\d+)? | (?<![\w.]) \.\d+ )       # 1,250.5 or .5
    (?: /\d+ | [eE][-+]?\d+ )?                                      # 3/4 or 2e-3
    """
)


class AnswerFormat(NamedTuple):
    """One value of --answer_format."""

    read: Callable[[str], str | None]
    template: str  # how a perfect response states an answer, with %s for it


def after_hashes(text: str, side: Side = ANSWER) -> str | None:
    return _after_last(_HASHES, _NEXT_LINE_OF_TEXT, text, side)


def _in_answer_tags(text: str) -> str | None:
    return _after_last(_ANSWER_TAG, _UP_TO_CLOSING_TAG, text, ANSWER)


def _after_answer_label(text: str) -> str | None:
    return _after_last(_ANSWER_LABEL, _NEXT_LINE_OF_TEXT, text, ANSWER)


def _last_number(text: str) -> str | None:
    number = _last_match(_NUMBER, text)
    return as_stated(number[0], text, *number.span()) if number else None


FORMATS = {
    "boxed": AnswerFormat(closing_boxes, "\\boxed{%s}"),
    "answer_tags": AnswerFormat(_in_answer_tags, "<answer>%s</answer>"),
    "hashes": AnswerFormat(after_hashes, "#### %s"),
    "answer_line": AnswerFormat(_after_answer_label, "Answer: %s"),
    "last_number": AnswerFormat(_last_number, "%s"),
}


def after_thinking(response: str, thinking_ends: Iterable[str] = (THINK_END,)) -> str:
    """What follows the last marker that ends thinking, or the whole response if it has none."""
    for marker in thinking_ends:
        response = response.rpartition(marker)[2]
    return response


def extract_answer(response: str, answer_format: str = "boxed") -> str | None:
    """The answer stated after the last `</think>`, or anywhere if there is none."""
    answer = FORMATS[answer_format].read(without_hidden(after_thinking(response)))
    return (answer or "").strip() or None


def _after_last(marker: re.Pattern[str], statement: re.Pattern[str], text: str, side: Side) -> str | None:
    """The answer in the `statement` that follows the last `marker`, or the boxes in that answer if it has any."""
    last = _last_match(marker, text)
    stated = statement.match(text, last.end()) if last else None
    if not stated:
        return None
    answer = stated["answer"]
    if BOX_OPENING.search(answer):
        return closing_boxes(answer, side)
    return answer if side.is_gold else as_stated(answer.strip(), text, *stated.span("answer"))


def _last_match(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    last = deque(pattern.finditer(text), maxlen=1)
    return last[0] if last else None
