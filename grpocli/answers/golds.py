"""Read a data set's answer cell as the gold answers that it states."""

import re
from typing import Any

from grpocli.answers.extraction import after_hashes, last_box

MAX_GOLD_LENGTH = 500
_MAX_WORDS = 30
_PLACEHOLDERS = {"", "nan", "null", "n/a", "#n/a"}
_QUOTED = r"""'[^']*'|"[^"]*\""""
_LIST_OF_TEXTS = re.compile(rf"\[\s*(?:{_QUOTED})(?:\s*,?\s*(?:{_QUOTED}))*\s*\]")
_BRACELESS_BOX = re.compile(r"\\boxed\s+([^\s${}]+)")


class UnusableGold(ValueError):
    """The cell states no answer that a response could match; the message says why."""


def gold_answers(cell: Any) -> tuple[str, ...]:
    """The alternatives in a string, a number or a list of those; a worked solution gives its final answer."""
    if isinstance(cell, str) and _LIST_OF_TEXTS.fullmatch(cell.strip()):
        # A list as a CSV export spells it.
        cell = [re.sub(r"\\(\\|n(?![a-z]))", _unescape, item[1:-1]) for item in re.findall(_QUOTED, cell)]
    golds = []
    problem = UnusableGold("empty answer")
    for alternative in cell if isinstance(cell, list | tuple) else [cell]:
        try:
            golds.append(_gold(alternative))
        except UnusableGold as error:
            problem = error
    if not golds:
        raise problem
    return tuple(dict.fromkeys(golds))


def _unescape(escape: re.Match[str]) -> str:
    return "\n" if escape[1] == "n" else "\\"


def _gold(value: Any) -> str:
    if isinstance(value, dict | list | bytes):
        raise UnusableGold("answer is nested; name its field with a dotted --output_key")
    text = "" if value is None else str(value).strip()
    if "####" in text:
        text = after_hashes(text) or ""
    elif "\\boxed" in text or "\\fbox" in text:
        boxed = last_box(_BRACELESS_BOX.sub(r"\\boxed{\1}", text))
        if boxed is None:
            raise UnusableGold("unclosed box")
        text = boxed
    text = text.strip()
    if text.lower() in _PLACEHOLDERS or not re.search(r"[^\W_]|[∅∞]|\\\{", text):
        raise UnusableGold("empty answer")
    if len(text) > MAX_GOLD_LENGTH or len(re.findall(r"(?<![\\\w])[A-Za-z]{2,}", text)) > _MAX_WORDS:
        raise UnusableGold("worked solution without a box or ####")
    if last_box(f"\\boxed{{{text}}}") != text:
        raise UnusableGold("unbalanced braces")
    return text
