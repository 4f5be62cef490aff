"""The result of a call, as the model sees it."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Status = Literal["ok", "error", "timeout"]

_CUT = "[... output cut]"
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]{6,16}\b")


@dataclass(frozen=True)
class Outcome:
    """What one piece of code printed and gave, and how it ended."""

    text: str
    status: Status
    # What the user's functions answered to the code, which a replay of it is given in their place.
    function_results: tuple[str, ...] = field(default=(), compare=False)


class ProgramResult(NamedTuple):
    """What a reward's `run_python` returns."""

    output: str  # the standard output, and after it the error unless the status is "ok"
    status: Status


def compose(printed: str, ending: str, folder: str, max_chars: int) -> str:
    """What was printed, then the final value or the error, which a flood of output does not push out."""
    printed, ending = _repeatable(printed, folder), _repeatable(ending, folder)
    if not printed or not ending:
        return _cut(printed + ending, max_chars)
    printed = printed.removesuffix("\n")
    ending = _cut(ending, max(max_chars // 2, max_chars - len(printed) - 1))
    return f"{_cut(printed, max_chars - len(ending) - 1)}\n{ending}"


def _repeatable(text: str, folder: str) -> str:
    """Addresses and the folder's name differ from run to run, and a lone surrogate cannot be tokenised."""
    return _ADDRESS.sub(" at 0x...", text.replace(folder, ".")).encode(errors="replace").decode()


def _cut(text: str, max_chars: int) -> str:
    if len(text) <= max_chars:
        return text
    return text[: max_chars - len(_CUT)] + _CUT if max_chars > len(_CUT) else text[:max_chars]
