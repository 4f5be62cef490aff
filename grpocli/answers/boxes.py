"""Read a text's closing boxes as one answer. Every function is linear in the text."""

import re
from collections import deque
from fractions import Fraction
from itertools import chain
from typing import NamedTuple

import regex

from grpocli.answers.denial import as_stated
from grpocli.answers.names import is_name
from grpocli.answers.normalise import compact, normalise
from grpocli.answers.patterns import verbose
from grpocli.answers.sides import ANSWER, Side
from grpocli.answers.syntax import enclosed, group_end, items_of
from grpocli.answers.units import split_unit

BOX_OPENING = re.compile(r"\\(?:boxed|fbox)\s*\{")  # \boxed{

_MOST_BOXES = 32
_LONGEST_GAP = 200  # characters between two boxes of one answer
_LONGEST_RESTATED = 200  # characters in a box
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
_SENTENCE_END = regex.compile(
    r"""
    [.!?] [\s$*\\] | [。！？।؟]              # a full stop
    | \n\n (?=\W*[\p{Lu}\p{Lo}])            # a new paragraph, in a script with or without capitals
    """,
    regex.VERBOSE,
)
_ALTERNATIVE = verbose(
    r"""
    \b(?: or | maybe | perhaps | possibl[ye] | possibility | alternative(?:ly)? | else | otherwise | another
        | equivalently | that[ ]is,
        | (?:could|might|may|also) (?:[ ]\w+)? [ ]be        # it could also be
    ) (?![a-z])
    | \b(?: o(?![ ]\w) | ou | oder | oppure | или | либо | hoặc | atau | veya | या | أو | 또는 | 혹은      # or
          | quiz[aá]s? | tal[ ]vez | talvez | peut-être | vielleicht | forse | возможно | может     # maybe
          | tambi[eé]n | também | aussi | auch | anche | также | alternativ\w* | sinon | sonst      # also
          | o[ ]bien | podría | poderia | pourrait | könnte | potrebbe )\b                          # could
    | 或 | 也许 | 可能 | 也可 | 还是 | 否则 | 另一 | または | あるいは | もしくは | かもしれ
    """,
    re.IGNORECASE,
)
_CONCLUSION = verbose(
    r"""
    \b(?: so | thus | hence | therefore | then | which | gives | get | implies | rightarrow     # so the total is
        | final | answer | correct | wait | actually                                            # wait, it is
        | por[ ](?:lo[ ])?tanto | entonces | así[ ]que | luego | respuesta                      # Spanish
        | portanto | então | logo | assim | resposta                                            # Portuguese
        | donc | alors | ainsi | d'où | par[ ]conséquent | réponse                              # French
        | daher | somit | deshalb | folglich | damit | ergibt | antwort                         # German
        | also[ ](?:ist|sind|beträgt|gilt|hat|kostet|insgesamt)
        | quindi | dunque | perciò | pertanto | risposta                                        # Italian
        | поэтому | значит | следовательно | итак | итого | тогда | ответ | таким[ ]образом     # Russian
        | vậy | do[ ]đó | jadi | maka | sehingga | dolayısıyla | więc | zatem | dus
        | 따라서 | 그러므로 | 그래서 | إذن | لذلك )\b
    | 所以 | 因此 | 因而 | 于是 | 故 | 那么 | 综上 | 答案 | 最终 | したがって | よって | ゆえに | 答え | इसलिए | अतः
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
    if not side.is_gold and (start := _start_of_restatement(items, gaps)):
        items, gaps = items[start:], gaps[start:]
    # The text means a value twice only if it lists it twice or gives it two names.
    is_listed = not side.is_gold and any(map(_AND_GAP.fullmatch, gaps))
    names = {item.name for item in items} - {""}
    if len({item.content for item in items}) == 1 and len(names) < 2 and not is_listed:
        return items[-1].content
    return _joint(gaps, side).join(item.name + item.content for item in items)


def _start_of_restatement(items: list[_Item], gaps: list[str]) -> int:
    """The box from which the text only says again what the boxes before it said, as `14` after `t = 14`; or 0."""
    if len(items) < 2 or any(len(item.content) > _LONGEST_RESTATED for item in items):
        return 0
    texts = [normalise(item.name + item.content) for item in items]
    if not any(enclosed(text).brackets for text in texts[:-1]):  # a point may gather its coordinates
        texts[-1] = enclosed(texts[-1]).inside
    stated = [[_name_and_value(part) for part in items_of(text)] for text in texts]
    for start in reversed(range(1, len(items))):
        before, after = list(chain(*stated[:start])), list(chain(*stated[start:]))
        has_same_values = {value for _, value in before} == {value for _, value in after}
        names = {name for name, _ in before + after} - {""}
        if has_same_values and len(names) <= len(after) and not _AND_GAP.fullmatch(gaps[start - 1]):
            return start if _joint(gaps, ANSWER) == ", " else 0
    return 0


def _name_and_value(text: str) -> tuple[str, Fraction | str]:
    """The symbol before an equals sign, if there is one, and the number or else the text that it stands for."""
    name, _, value = text.rpartition("=")
    if name and not is_name(name.strip(), value.strip(), ANSWER):
        name, value = "", text
    quantity = split_unit(value.strip())
    return compact(name), compact(value) if quantity.number is None else quantity.number * quantity.share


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
