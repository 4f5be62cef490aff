"""Find the answer that a response commits to. Every function is linear in the text."""

import re
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from grpocli.answers.denial import as_stated
from grpocli.answers.syntax import group_end

THINK_END = "</think>"
BOX_OPENING = re.compile(r"\\(?:boxed|fbox)\s*\{")

_MOST_BOXES = 32
_BOX_NAME = re.compile(r"(?<![\w\\])[A-Za-z](?:_\{?\w\}?)? ?= ?$")
_SPACING = r"(?:[\s$*]|\\[][(),; ]|\\q?quad|\\text\{|\}){0,12}+"
_JOINT = re.compile(
    rf"{_SPACING}[,;]?{_SPACING}"
    r"(?:or(?: (?:maybe|perhaps|possibly|else))?"
    r"|and(?: the (?!correct|final|answer|actual|real|right|true)[a-z ]{1,30} is)?)?"
    rf"{_SPACING}(?:[A-Za-z](?:_\{{?\w\}}?)? ?=)?{_SPACING}"
)
_EQUALS = re.compile(rf"{_SPACING}(=|≈|\\approx){_SPACING}")
_AND = re.compile(rf"{_SPACING}(?:,? ?and|,){_SPACING}")
_LONGEST_GAP = 200
_SENTENCE_END = re.compile(r"[.!?][\s$*\\]|\n\n(?=\W*[A-Z])")
_ALTERNATIVE = re.compile(
    r"(?i)\b(?:or|maybe|perhaps|possibl[ye]|possibility|alternative(?:ly)?|else|otherwise|equivalently|that is,"
    r"|another|(?:could|might|may|also)(?: \w+)? be)(?![a-z])"
)
_CONCLUSION = re.compile(
    r"(?i)\b(?:so|thus|hence|therefore|then|which|gives|get|final|answer|correct|wait|actually|implies|rightarrow)\b"
)
_HIDDEN = re.compile(r"\\(?:[hv]?phantom|[bx]?cancel|sout|textcolor\{white\})(?![a-z])\s*(?:\\[A-Za-z]+|.)?")
_NUMBER = r"(?:(?<![\w)])[-−])?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+|[eE][-+]?\d+)?"


def without_hidden(text: str) -> str:
    """What is not shown, or is struck out, states nothing."""
    shown, start = [], 0
    while hidden := _HIDDEN.search(text, start):
        shown.append(text[start : hidden.start()])
        start = (group_end(text, hidden.end()) or len(text)) + 1 if hidden[0].endswith("{") else hidden.end()
    return " ".join([*shown, text[start:]])


def _leaves_standing(gap: str) -> bool:
    """Whether the box before a gap is still part of the answer: it is, unless the text has moved on from it."""
    *ended, sentence = _SENTENCE_END.split(gap)
    return len(gap) <= _LONGEST_GAP and bool(_ALTERNATIVE.search(sentence) or not (ended or _CONCLUSION.search(gap)))


def _last_boxes(text: str, *, with_nested: bool) -> list[tuple[re.Match[str], int | None]]:
    """Each one's opening, and where it is closed. A nested box is part of what the outer one says."""
    boxes, outer_end = [], 0
    for opening in deque(BOX_OPENING.finditer(text), _MOST_BOXES):
        if with_nested or opening.start() >= outer_end:
            boxes.append((opening, end := group_end(text, opening.end())))
            outer_end = end or 0
    return boxes


def closing_boxes(text: str, *, is_gold: bool = False) -> str | None:
    """The last box that holds anything, with those that stand together with it, as one answer.

    A gold's boxes stand together only in a plain list. That must not change, as golds are in a run's data fingerprint.
    """
    items: list[tuple[str, str]] = []  # names and contents, the last first
    joint, list_start, may_repeat = ", ", 0, False
    for opening, end in reversed(_last_boxes(text, with_nested=is_gold)):
        gap = text[end + 1 : list_start] if end else ""
        stands = _JOINT.fullmatch(gap) or (not is_gold and _leaves_standing(gap))
        if end is None or (items and not (end < list_start and stands)):
            break
        if _ALTERNATIVE.search(gap) if not is_gold else re.search(r"\bor\b", gap):
            joint = " \\text{ or } "
        elif sign := _EQUALS.fullmatch(gap):
            joint = f" {sign[1]} "
        may_repeat |= not is_gold and bool(_AND.fullmatch(gap))
        if content := text[opening.end() : end].strip():
            content = content if is_gold else as_stated(content, text, opening.start(), end + 1)
            name = _BOX_NAME.search(text, max(0, opening.start() - 12), opening.start())
            items.append((name[0], content) if name else ("", content))
            list_start = opening.start()
    if len({content for _, content in items}) == 1 and len({name for name, _ in items} - {""}) < 2 and not may_repeat:
        return items[0][1]
    return joint.join(name + content for name, content in reversed(items)) or None


def _at_last(marker: str, statement: str, text: str, *, is_gold: bool = False) -> str | None:
    """What the last `marker` and the `statement` after it capture, or the boxes in that."""
    last = deque(re.finditer(marker, text), 1)
    if not (stated := last and re.compile(marker + statement).match(text, last[0].start())):
        return None
    if BOX_OPENING.search(stated[1]):
        return closing_boxes(stated[1], is_gold=is_gold)
    return stated[1] if is_gold else as_stated(stated[1].strip(), text, *stated.span(1))


after_hashes = partial(_at_last, "#{4,}", r"\s*(.*)")
# For each --answer_format: its reader, and how a perfect response states an answer.
FORMATS: dict[str, tuple[Callable[[str], str | None], str]] = {
    "boxed": (closing_boxes, "\\boxed{%s}"),
    "answer_tags": (partial(_at_last, "<answer>", "((?s:.*?))</answer>"), "<answer>%s</answer>"),
    "hashes": (after_hashes, "#### %s"),
    "answer_line": (partial(_at_last, r"(?i)\banswer\*{0,2} ?:\*{0,2}", r"\s*(.*)"), "Answer: %s"),
    "last_number": (partial(_at_last, f"({_NUMBER})", ""), "%s"),
}


def after_thinking(response: str, thinking_ends: Iterable[str] = (THINK_END,)) -> str:
    """What follows the last marker that ends thinking, or the whole response if it has none."""
    for marker in thinking_ends:
        response = response.rpartition(marker)[2]
    return response


def extract_answer(response: str, answer_format: str = "boxed") -> str | None:
    """The answer stated after the last `</think>`, or anywhere if there is none."""
    return (FORMATS[answer_format][0](without_hidden(after_thinking(response))) or "").strip() or None
