"""Refuse data whose questions need something that a prompt cannot hold yet."""

import re
from functools import lru_cache
from typing import Any

from grpocli.errors import UserError
from grpocli.prompts.columns import EMPTY_CELLS, Row, fold

_COLUMN = re.compile(
    r"""(?:decoded_|question_)?(?:video|audio)s?  # videos, question_audio
        (?:_?(?:\d+|url|path|file|bytes)s?)?  # video_1, audio_path
    |tools""",
    re.VERBOSE,
)
_PLACEHOLDER = re.compile(r"<(?:video|audio)(?:[ _]?\d+)?>|<\|video_pad\|>")
_FIX = (
    "Only text, and pictures in the question, can be trained on. Remove those rows, or that part of them if the"
    " questions do not need it."
)


def refuse_unsupported(row: Row, turns: Any, where: str, *, takes_tools: bool = False) -> None:
    """`turns` is the question's cell: text, or a list of messages."""
    for name in _suspect_columns(tuple(row)):
        if _holds_something(row[name]) and not (takes_tools and name == "tools"):
            raise UserError(f"{where}: the column {name!r} holds what the model would never see. {_FIX}")
    for turn in turns if isinstance(turns, list) else [{"content": turns}]:
        content = turn.get("content") if isinstance(turn, dict) else None
        if isinstance(turn, dict) and _holds_something(turn.get("tool_calls")):
            raise UserError(f"{where}: a message holds tool_calls. {_FIX}")
        for part in content if isinstance(content, list) else [content]:
            text = part.get("text") if isinstance(part, dict) else part
            if isinstance(part, dict) and text is None:
                raise UserError(f"{where}: a message has a part of type {part.get('type', 'image')!r}. {_FIX}")
            if isinstance(text, str) and (found := _PLACEHOLDER.search(text)):
                raise UserError(f"{where}: the question holds {found[0]}, which stands for something unseen. {_FIX}")


@lru_cache(64)
def _suspect_columns(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if _COLUMN.fullmatch(fold(name))]


def _holds_something(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_holds_something, value.values()))
    if isinstance(value, list):
        return any(map(_holds_something, value))
    if isinstance(value, str):
        return value.strip().lower() not in EMPTY_CELLS
    return isinstance(value, bytes) and bool(value)
