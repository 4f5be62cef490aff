"""Read a text's closing boxes as one answer. Every function is linear in the text."""

import re
from collections import deque
from typing import NamedTuple

from grpocli.answers.denial import as_stated
from grpocli.answers.patterns import verbose
from grpocli.answers.sides import ANSWER, Side
from grpocli.answers.syntax import group_end

BOX_OPENING = re.compile(r"\\(?:boxed|fbox)\s*\{")  # \boxed{

_MOST_BOXES = 32
_LONGEST_GAP = 200  # characters between two boxes of one answer
_LONGEST_NAME = 12  # characters
_NAME_BEFORE_BOX = verbose(r"(?<![\w\\]) [A-Za-z] (?:_\{?\w\}?)? [ ]?=[ ]? $")  # the x_1 = of x_1 = \boxed{3}

# The patterns below read the gap between two boxes.
_SPACING = r"(?:[\s$*]|\\[][(),; ]|\\q?quad|\\text\{|\}){0,12}+"  # $, \quad or \]
_LIST_GAP = verbose(
    rf"""
    {_SPACING} [,;]? {_SPACING}
    (?: or (?:[ ](?:maybe|perhaps|possibly|else))?                                          # or maybe
      | and (?:[ ]the[ ] (?!correct|final|answer|actual|real|right|true) [a-z ]{{1,30}} [ ]is)?     # and the width is
    )?
    {_SPACING} (?: [A-Za-z] (?:_\{{?\w\}}?)? [ ]?= )? {_SPACING}                            # y =
    """
)
_EQUALS_GAP = verbose(rf"{_SPACING} (?P<sign> = | ≈ | \\approx ) {_SPACING}")  # $ = $
_AND_GAP = verbose(rf"{_SPACING} (?: ,?[ ]?and | , ) {_SPACING}")  # $, and $
_OR = re.compile(r"\bor\b")
_SENTENCE_END = verbose(r"[.!?] [\s$*\\] | \n\n (?=\W*[A-Z])")  # a full stop, or a new paragraph
_ALTERNATIVE = verbose(
    r"""
    \b(?: or | maybe | perhaps | possibl[ye] | possibility | alternative(?:ly)? | else | otherwise | another
        | equivalently | that[ ]is,
        | (?:could|might|may|also) (?:[ ]\w+)? [ ]be        # it could also be
    ) (?![a-z])
    """,
    re.IGNORECASE,
)
_CONCLUSION = verbose(
    r"""
    \b(?: so | thus | hence | therefore | then | which | gives | get | implies | rightarrow     # so the total is
        | final | answer | correct | wait | actually )\b                                        # wait, it is
    """,
    re.IGNORECASE,
)


class _Box(NamedTuple):
    """Where a box is in the text."""

    start: int
    content_start: int
    content_end: int | None  # None if it is never closed


class _Item(NamedTuple):
    """One box of the answer."""

    name: str  # such as "x = ", from the text before the box
    content: str


def closing_boxes(text: str, side: Side = ANSWER) -> str | None:
    """The last box that holds anything, with those that stand together with it, as one answer."""
    items, gaps = _standing_boxes(text, side)
    if not items:
        return None
    # The text means a value twice only if it lists it twice or gives it two names.
    is_listed = not side.is_gold and any(map(_AND_GAP.fullmatch, gaps))
    names = {item.name for item in items} - {""}
    if len({item.content for item in items}) == 1 and len(names) < 2 and not is_listed:
        return items[-1].content
    return _joint(gaps, side).join(item.name + item.content for item in items)


def _standing_boxes(text: str, side: Side) -> tuple[list[_Item], list[str]]:
    """The boxes that make up the answer and the gaps between them, both in the text's order."""
    items: list[_Item] = []
    gaps: list[str] = []
    answer_start = 0
    for start, content_start, content_end in reversed(_last_boxes(text, side)):
        if content_end is None:
            break
        if items:
            gap = text[content_end + 1 : answer_start]
            if content_end >= answer_start or not _leaves_standing(gap, side):
                break
            gaps.insert(0, gap)
        if content := text[content_start:content_end].strip():
            if not side.is_gold:
                content = as_stated(content, text, start, content_end + 1)
            name = _NAME_BEFORE_BOX.search(text, max(0, start - _LONGEST_NAME), start)
            items.insert(0, _Item(name[0] if name else "", content))
            answer_start = start
    return items, gaps


def _last_boxes(text: str, side: Side) -> list[_Box]:
    """In an answer, a nested box is part of what the outer one says. In a gold it is a box of its own."""
    boxes, outer_end = [], 0
    for opening in deque(BOX_OPENING.finditer(text), _MOST_BOXES):
        if side.is_gold or opening.start() >= outer_end:
            end = group_end(text, opening.end())
            boxes.append(_Box(opening.start(), opening.end(), end))
            outer_end = end or 0
    return boxes


def _leaves_standing(gap: str, side: Side) -> bool:
    """Whether the box before a gap is still part of the answer: it is, unless the text has moved on from it.

    A gold's boxes stand together only in a plain list. That must not change, as golds are in a run's data fingerprint.
    """
    if _LIST_GAP.fullmatch(gap):
        return True
    if side.is_gold or len(gap) > _LONGEST_GAP:
        return False
    *ended_sentences, last_sentence = _SENTENCE_END.split(gap)
    has_moved_on = ended_sentences or _CONCLUSION.search(gap)
    return bool(_ALTERNATIVE.search(last_sentence)) or not has_moved_on


def _joint(gaps: list[str], side: Side) -> str:
    """What joins the boxes: the first "or" or equals sign among the gaps, and otherwise a comma."""
    offers_another = _OR if side.is_gold else _ALTERNATIVE
    for gap in gaps:
        if offers_another.search(gap):
            return " \\text{ or } "
        if equals := _EQUALS_GAP.fullmatch(gap):
            return f" {equals['sign']} "
    return ", "
