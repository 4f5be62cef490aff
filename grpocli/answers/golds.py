"""Read a data set's answer cell as the gold answers that it states."""

import html
import re
from typing import Any

from grpocli.answers.boxes import BOX_OPENING, closing_boxes
from grpocli.answers.clauses import without_clause
from grpocli.answers.extraction import after_hashes
from grpocli.answers.normalise import normalise, unwrap_text
from grpocli.answers.patterns import verbose
from grpocli.answers.prose import in_other_words
from grpocli.answers.sides import GOLD
from grpocli.answers.syntax import group_end, items_of

MAX_GOLD_LENGTH = 500
_MOST_WORDS = 30  # a cell with more is a worked solution
_MOST_WORDS_IN_A_NAME = 3
_PLACEHOLDERS = {"", "nan", "null", "n/a", "#n/a"}

_QUOTED = r"""(?:'[^']*'|"[^"]*")"""  # '0.5'
_LIST_OF_TEXTS = verbose(rf"\[ \s* {_QUOTED} (?: \s*,?\s* {_QUOTED} )* \s* \]")  # ['1/2', '0.5'], as CSV holds a list
_PYTHON_ESCAPE = verbose(r"\\ ( \\ | n(?![a-z]) )")  # a doubled backslash or a \n, but not the start of \neq
_BRACELESS_BOX = verbose(r"\\boxed \s+ ([^\s${}]+)")  # \boxed 2
# What is left of a command whose backslash and first letter were read as an escape.
_LOST_ESCAPE = verbose(
    r"""
    [\a\x08\v] (?=[a-z])                                # \alpha, \beta or \vec
    | \f (?=rac|orall|box)                              # \frac
    | \t (?=ext|imes|heta|frac|riangle|an\b|au\b)       # \times
    | \r (?=ight|floor|ceil|angle|ho\b)                 # \right
    | \n (?=eq\b|otin|abla)                             # \neq
    | (?<![\w\\\f]) (?=rac[ ]?\{)                       # \frac, once its form feed was stripped too
    """
)
_ESCAPES = {"\a": r"\a", "\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t", "\v": r"\v", "": r"\f"}
_DOUBLED_BACKSLASH = verbose(r"\\\\ (?= [A-Za-z]{2} | [{}] )")  # \\frac
_HTML_SIGN = re.compile("&[lg][te];")  # &lt;
_HTML_SCRIPTS = {"<sup>": "^{", "<sub>": "_{", "</sup>": "}", "</sub>": "}"}
_CONTENT = verbose(r"[^\W_] | [∅∞<>=≤≥≠] | \\\{")  # a letter, a digit or a sign that can be an answer, such as <
_WORD = re.compile(r"(?<![\\\w])[A-Za-z]{2,}")  # "of", but not \frac
_LETTER_RUN = re.compile("[A-Za-z]{3,}")  # "the", or the frac of \frac
_LONG_WORD = re.compile(r"(?<![\\A-Za-z{])[a-z]{3,}\b")  # "the", but not \frac or {pmatrix}
_VERDICT_IN_WORDS = verbose(r"(?:yes|no) [,.] \D* $", re.IGNORECASE)  # No, it cannot be done.


class UnusableGold(ValueError):
    """The cell states no answer that a response could match; the message says why."""


def gold_answers(cell: Any) -> tuple[str, ...]:
    """The alternatives in a string, a number or a list of those; a worked solution gives its final answer."""
    if isinstance(cell, str) and _LIST_OF_TEXTS.fullmatch(cell.strip()):
        unescaped = _PYTHON_ESCAPE.sub(lambda escape: escape[1].replace("n", "\n"), cell)
        cell = [quoted[1:-1] for quoted in re.findall(_QUOTED, unescaped)]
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
    if len(_LETTER_RUN.findall(gold)) <= _MOST_WORDS_IN_A_NAME:
        return True
    text = without_clause(normalise(gold))
    text = unwrap_text(in_other_words(text, GOLD) or text)
    if _VERDICT_IN_WORDS.match(text):
        return True
    word_counts = [len(_LONG_WORD.findall(item.lower())) for item in items_of(text)]
    return sum(word_counts) <= _MOST_WORDS_IN_A_NAME or max(word_counts) < _MOST_WORDS_IN_A_NAME


def _repaired(text: str) -> str:
    """The LaTeX that a cell held before an export or a web page damaged it."""
    text = _LOST_ESCAPE.sub(lambda lost: _ESCAPES[lost[0]], text)
    if "\\begin" not in text:  # where two backslashes end a row
        text = _DOUBLED_BACKSLASH.sub(r"\\", text)
    text = _HTML_SIGN.sub(lambda entity: html.unescape(entity[0]), text)
    for tag, latex in _HTML_SCRIPTS.items():
        text = text.replace(tag, latex)
    return text


def _gold(value: Any) -> str:
    if isinstance(value, dict | list | bytes):
        raise UnusableGold("answer is nested; name its field with a dotted --output_key")
    text = "" if value is None else _repaired(str(value)).strip()
    if "####" in text:
        text = after_hashes(text, GOLD) or ""
    elif "\\boxed" in text or "\\fbox" in text:
        text = closing_boxes(_BRACELESS_BOX.sub(r"\\boxed{\1}", text), GOLD) or ""
        if not text:
            raise UnusableGold("unclosed or empty box")
    text = text.strip()
    if text.lower() in _PLACEHOLDERS or not _CONTENT.search(text):
        raise UnusableGold("empty answer")
    if len(text) > MAX_GOLD_LENGTH or len(_WORD.findall(text)) > _MOST_WORDS:
        raise UnusableGold("worked solution without a box or ####")
    if BOX_OPENING.search(text) or group_end(text + "}", 0) != len(text):
        raise UnusableGold("unbalanced braces")
    return text
