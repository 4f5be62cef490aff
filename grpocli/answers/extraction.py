"""Find the answer that a response commits to. Every function is linear in the text."""

import re
from collections import deque
from collections.abc import Callable

_BOX_OPENING = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ANSWER_LABEL = re.compile(r"\banswer\*{0,2} ?:\*{0,2}", re.IGNORECASE)
_NUMBER = re.compile(r"(?:(?<![\w)])[-−])?(?:\d+(?:,\d{3}(?!\d))*(?:\.\d+)?|(?<![\w.])\.\d+)(?:/\d+|[eE][-+]?\d+)?")


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return next(iter(deque(pattern.finditer(text), maxlen=1)), None)


def last_box(text: str) -> str | None:
    """What the last box holds; None if there is none or it never closes."""
    opening = _last(_BOX_OPENING, text)
    if opening is None:
        return None
    depth = 1
    for brace in _BRACE.finditer(text, opening.end()):
        depth += {"{": 1, "}": -1}.get(brace.group(), 0)
        if depth == 0:
            return text[opening.end() : brace.start()]
    return None


def _unboxed(text: str) -> str | None:
    return last_box(text) if _BOX_OPENING.search(text) else text


def _first_line(text: str) -> str | None:
    return _unboxed(text.lstrip().partition("\n")[0])


def _answer_tags(text: str) -> str | None:
    _, opened, rest = text.rpartition("<answer>")
    content, closed, _ = rest.partition("</answer>")
    return _unboxed(content) if opened and closed else None


def after_hashes(text: str) -> str | None:
    _, hashes, rest = text.rpartition("####")
    return _first_line(rest) if hashes else None


def _answer_line(text: str) -> str | None:
    label = _last(_ANSWER_LABEL, text)
    return _first_line(text[label.end() :]) if label else None


def _last_number(text: str) -> str | None:
    number = _last(_NUMBER, text)
    return number.group() if number else None


# For each --answer_format: its reader, and how a perfect response states an answer.
FORMATS: dict[str, tuple[Callable[[str], str | None], str]] = {
    "boxed": (last_box, "\\boxed{%s}"),
    "answer_tags": (_answer_tags, "<answer>%s</answer>"),
    "hashes": (after_hashes, "#### %s"),
    "answer_line": (_answer_line, "Answer: %s"),
    "last_number": (_last_number, "%s"),
}


def extract_answer(response: str, answer_format: str = "boxed") -> str | None:
    """The answer stated after the last `</think>`, or anywhere if there is none."""
    read, _ = FORMATS[answer_format]
    return (read(response.rpartition("</think>")[2]) or "").strip() or None
