"""Multiple choice that is kept as one right answer and some wrong ones, as in GPQA and SciQ."""

import hashlib
import re
from functools import lru_cache

from grpocli.prompts.columns import ColumnPath, Row, cell, fold

# As in "Incorrect Answer 1", "distractor3" or, for a list of them, "wrong_answers".
_WRONG = re.compile(r"(?:(?:incorrect|wrong)_?(?:answer|option|choice)|distractor)(?:s|_?\d+|_[a-z])")


def distractors(row: Row) -> list[str]:
    cells = (row[name] for name in _wrong_columns(tuple(row)))
    items = (item for each in cells for item in (each if isinstance(each, list) else [each]))
    return [text for item in items if item is not None and (text := str(item).strip())]


def lettered_with_distractors(row: Row, question: ColumnPath, answer: ColumnPath) -> tuple[tuple[str, ...], int] | None:
    """The options in order, and the right one's place. The order follows from the question, and never shows which."""
    gold, wrong = cell(row, answer), distractors(row)
    if not (wrong and isinstance(gold, str | int | float) and (right := str(gold).strip())):
        return None
    asked, texts = _text(cell(row, question)), {right, *wrong}
    letters = {text: _letter_in(asked, text) for text in texts}
    if all(letters.values()):  # the question lists them already, as a row of a run's problems.jsonl does
        order = sorted(texts, key=lambda text: (letters[text], text))
    else:
        order = sorted(texts, key=lambda text: hashlib.blake2b(ascii((asked, text)).encode()).digest())
    return (tuple(order), order.index(right)) if len(order) > 1 else None


@lru_cache(64)
def _wrong_columns(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if _WRONG.fullmatch(fold(name))]


def _text(question: object) -> str:
    if isinstance(question, list):
        return "\n".join(str(turn.get("content")) for turn in question if isinstance(turn, dict))
    return str(question)


def _letter_in(question: str, option: str) -> str:
    found = re.search(rf"(?m)\b([A-Z]) ?[).:]\s*{re.escape(option)}(?=\s*$|[,;]?\s+\(?[A-Z] ?[).:])", question)
    return found[1] if found else ""
