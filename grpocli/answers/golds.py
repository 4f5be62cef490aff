"""Read a data set's answer cell as the gold answers that it states."""

import html
import re
from typing import Any

from grpocli.answers.clauses import without_clause
from grpocli.answers.extraction import BOX_OPENING, after_hashes, closing_boxes
from grpocli.answers.normalise import normalise, unwrap_text
from grpocli.answers.prose import in_other_words
from grpocli.answers.syntax import group_end, items_of

MAX_GOLD_LENGTH = 500
_MAX_WORDS = 30
_PLACEHOLDERS = {"", "nan", "null", "n/a", "#n/a"}
_QUOTED = r"""'[^']*'|"[^"]*\""""
_LIST_OF_TEXTS = re.compile(rf"\[\s*(?:{_QUOTED})(?:\s*,?\s*(?:{_QUOTED}))*\s*\]")
_BRACELESS_BOX = re.compile(r"\\boxed\s+([^\s${}]+)")
# What is left of a command whose backslash and first letter were read as an escape.
_LOST = re.compile(
    r"[\a\x08\v](?=[a-z])|\f(?=rac|orall|box)|\t(?=ext|imes|heta|frac|riangle|an\b|au\b)"
    r"|\r(?=ight|floor|ceil|angle|ho\b)|\n(?=eq\b|otin|abla)|(?<![\w\\\f])(?=rac ?\{)"
)
_ESCAPES = {"\a": r"\a", "\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t", "\v": r"\v", "": r"\f"}
_MOST_WORDS_IN_A_NAME = 3


class UnusableGold(ValueError):
    """The cell states no answer that a response could match; the message says why."""


def gold_answers(cell: Any) -> tuple[str, ...]:
    """The alternatives in a string, a number or a list of those; a worked solution gives its final answer."""
    if isinstance(cell, str) and _LIST_OF_TEXTS.fullmatch(cell.strip()):
        # A list as a CSV export spells it.
        cell = re.sub(r"\\(\\|n(?![a-z]))", lambda escape: escape[1].replace("n", "\n"), cell)
        cell = [item[1:-1] for item in re.findall(_QUOTED, cell)]
    golds, problem = [], UnusableGold("empty answer")
    for alternative in cell if isinstance(cell, list | tuple) else [cell]:
        try:
            golds.append(_gold(alternative))
        except UnusableGold as error:
            problem = error
    if not golds:
        raise problem
    return tuple(dict.fromkeys(golds))


def is_reliable(gold: str) -> bool:
    """False for prose and for cases, which only the very same words would match."""
    if "cases}" in gold:
        return False
    if len(re.findall("[A-Za-z]{3,}", gold)) <= _MOST_WORDS_IN_A_NAME:
        return True
    text = without_clause(normalise(gold))
    text = unwrap_text(in_other_words(text) or text)
    is_verdict = re.match(r"(?i)(?:yes|no)[,.]\D*$", text)
    words = [len(re.findall(r"(?<![\\A-Za-z{])[a-z]{3,}\b", item.lower())) for item in items_of(text)]
    return bool(is_verdict) or sum(words) <= _MOST_WORDS_IN_A_NAME or max(words) < _MOST_WORDS_IN_A_NAME


def _repaired(text: str) -> str:
    text = _LOST.sub(lambda match: _ESCAPES[match[0]], text)
    if "\\begin" not in text:  # where two backslashes end a row
        text = re.sub(r"\\\\(?=[A-Za-z]{2}|[{}])", r"\\", text)
    text = re.sub("&[lg][te];", lambda entity: html.unescape(entity[0]), text)
    return re.sub("</su[bp]>", "}", text).replace("<sup>", "^{").replace("<sub>", "_{")


def _gold(value: Any) -> str:
    if isinstance(value, dict | list | bytes):
        raise UnusableGold("answer is nested; name its field with a dotted --output_key")
    text = "" if value is None else _repaired(str(value)).strip()
    if "####" in text:
        text = after_hashes(text, is_gold=True) or ""
    elif "\\boxed" in text or "\\fbox" in text:
        text = closing_boxes(_BRACELESS_BOX.sub(r"\\boxed{\1}", text), is_gold=True) or ""
        if not text:
            raise UnusableGold("unclosed or empty box")
    text = text.strip()
    if text.lower() in _PLACEHOLDERS or not re.search(r"[^\W_]|[∅∞<>=≤≥≠]|\\\{", text):
        raise UnusableGold("empty answer")
    if len(text) > MAX_GOLD_LENGTH or len(re.findall(r"(?<![\\\w])[A-Za-z]{2,}", text)) > _MAX_WORDS:
        raise UnusableGold("worked solution without a box or ####")
    if BOX_OPENING.search(text) or group_end(text + "}", 0) != len(text):
        raise UnusableGold("unbalanced braces")
    return text
