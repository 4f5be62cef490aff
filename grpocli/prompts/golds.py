"""Tell a gold answer from what else an answer column holds: code, tests, or a word that stands for no answer."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from grpocli.answers.golds import UnusableGold, gold_answers

# As in NuminaMath's "proof" and "notfound". Some questions do have the answer "none", "unknown" or "solution".
_PLACEHOLDER = re.compile(
    r"""(?:\\text\w*)?\W*
    (?: proof | see\W*(?:the\W*)?(?:proof|solution|explanation) | prove[dn]? | to\W*prove | no\W*answer
      | (?:answer\W*)?not[\W_]*(?:found|available|provided) | todo | tbd | placeholder
      | \#(?:div/0|n/a|name|null|num|ref|value|spill|calc|error)  # a spreadsheet's errors
    )\W*""",
    re.VERBOSE | re.IGNORECASE,
)
# As in {"inputs": ...}, [{"input": ...}] or [["1 2"], ["3"]]. A set, an interval and a list of answers are values.
_STRUCTURED = re.compile(r"""\s*(?:\[\s*)*\{\s*(["'])[^"']*\1\s*: | \s*\[\s*\[\s*["']""", re.VERBOSE)
_CODE = re.compile(
    r"""```
    | ^\s*(?: assert[ (] | def\ \w+\( | class\ \w+[(:] | import\ [a-z][\w.]*(?:$|[,;]|\ as\ ) | from\ [\w.]+\ import
            | print\( | \#include | (?:function|fn|func)\ \w+\(.*\).*\{ | public\ (?:class|static) )
    | ^(?:\ {2,}|\t)return\b
    | \b(?i:select)\b.+\bFROM\b
    """,
    re.VERBOSE | re.MULTILINE,
)


class Gold(NamedTuple):
    """What an answer cell holds."""

    alternatives: tuple[str, ...]  # as the built-in grader reads them; any of them is correct
    fault: str | None  # why the built-in grader cannot grade by it, if it cannot


def read_gold(cell: Any) -> Gold:
    return _read_text(cell) if isinstance(cell, str) else _read(cell)


@lru_cache(2**16)
def _read_text(cell: str) -> Gold:
    return _read(cell)


def _read(cell: Any) -> Gold:
    is_structured = isinstance(cell, str) and _STRUCTURED.match(cell) is not None
    try:
        alternatives = gold_answers(cell)
    except UnusableGold as error:
        return Gold((), "JSON, which needs a --reward_fn" if is_structured else str(error))
    if is_structured or any(map(_CODE.search, alternatives)):
        return Gold(alternatives, "code or JSON, which needs a --reward_fn")
    if stated := tuple(each for each in alternatives if not _PLACEHOLDER.fullmatch(each)):
        return Gold(stated, None)
    return Gold((), f"{alternatives[0]!r} stands for no answer")
