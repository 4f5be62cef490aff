"""The shape of normalised text: its brackets, and the separators that none of them encloses."""

import re
from functools import lru_cache
from typing import NamedTuple

from grpocli.answers.patterns import verbose

# These are parts of other patterns, verbose or not, so they hold no bare space.
SEPARATORS = r"[,;]|\\text\{\s?,?\s?(?:or|and)\s?\}|\s(?:or|and)\s"  # between the items of 1, 2 \text{ and } 3
OR = r"\\text\{\s?or\s?\}|\sor\s"  # between the items of 1 \text{ or } 2
VARIABLE = r"(?:[A-Za-z]|\\(?!pi\b|infty)[a-z]+)(?:_\w|_\{[^{}]+\})?"  # x, \theta or a_{10}
SIGNS = r"=|<|>|\\(?:le|ge|ne|approx)(?![a-z])"  # between the sides of x \le 3
INEQUALITY = r"<|>|\\(?:le|ge|ne)(?![a-z])"

COMMAND = re.compile(r"\\[A-Za-z]+")  # \frac
_THOUSANDS = verbose(r"(?<![\d,.]) [1-9]\d{0,2} (?:,\d{3})+ (?![\d,])")  # 1,234,567
_SUBSCRIPT = verbose(r"(?<!\d) _\{ [^{}]* (?:\{[^{}]*\})? \}")  # the _{\text{max}} of v_{\text{max}}
# The algebra's parser would drop or misread each of these.
_NO_EXPRESSION = verbose(
    SIGNS
    + r"""
    | \\(?:pm|pmod|mp|cup|cap|in|to|mid|text|emptyset|begin|langle)(?![a-z]) | \\\{ | [;:&"]
    | \d\s?'                                                    # feet or minutes: 5'
    | [)\]] \s? (?: ' | \^\{?\\prime )                          # a derivative: (x^2)'
    | dots\W*$                                                  # a list that goes on: 6 \ldots
    | ^[\d\s]+\s\d+$                                            # numbers side by side: 1 2
    | (?<![\w^]) \d[\dA-F.]* \)? _                              # a numeral with its base: 52_8
    | ^[A-Z]{2,}$                                               # letters in order, which are no product: ABC
    | \\(?:angle|triangle|vec|over[a-z]+) \W* [A-Z]\s?[A-Z]     # the same in a figure's name: \angle PQR
    """
)
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]", re.DOTALL)  # { or }, or a \{ that must not count as one
_BRACKET = r"(?P<open>\\\{|[(\[{]|\\begin)|(?P<close>\\\}|[)\]}]|\\end)|\\[^A-Za-z]"  # ( or \end, or the escape \,
_BRACKETED = verbose(r"(?P<open> \\\{ | [(\[] ) (?P<inside>.*?) (?P<close> \\\} | [)\]] )")  # (1, 2]


class Split(NamedTuple):
    """A text's parts, and the separators between them."""

    parts: list[str]
    separators: list[str]


class Enclosed(NamedTuple):
    """The brackets around a whole text, such as "(]", or "{}" for a set's, and what they hold."""

    brackets: str
    inside: str


@lru_cache(maxsize=4096)
def split(text: str, separators: str) -> Split:
    """Split at the separators outside all brackets. Text whose brackets do not balance is one part."""
    parts, found, start, depth = [], [], 0, 0
    for token in re.finditer(f"(?P<separator>{separators})|{_BRACKET}", text):
        if token["open"]:
            depth += 1
        elif token["close"]:
            depth -= 1
        if depth < 0:
            break
        if token["separator"] and depth == 0:
            parts.append(text[start : token.start()].strip())
            found.append(token[0].strip())
            start = token.end()
    if depth != 0:
        return Split([text], [])
    return Split([*parts, text[start:].strip()], found)


def items_of(text: str, separators: str = SEPARATORS) -> list[str]:
    """The parts of a list that are not empty."""
    return [part for part in split(text, separators).parts if part]


def group_end(text: str, start: int) -> int | None:
    """Where the closing brace is, for the group whose content begins at `start`."""
    depth = 1
    for brace in _BRACE_OR_ESCAPE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def enclosed(text: str) -> Enclosed:
    """A text's outer brackets. A text such as `(1)(2)` has none, and is all `inside`."""
    match = _BRACKETED.fullmatch(text)
    if match and _is_balanced(match["inside"]):
        return Enclosed(match["open"][-1] + match["close"][-1], match["inside"].strip())
    return Enclosed("", text)


def _is_balanced(text: str) -> bool:
    # A mark after the text is outside all brackets only if each of them was closed.
    return bool(split(f"{text}\0", "\0").separators)


def without_commas(text: str) -> str:
    """The text without the commas that separate thousands. In brackets they more likely separate coordinates."""
    if enclosed(text).brackets:
        return text
    return _THOUSANDS.sub(lambda number: number[0].replace(",", ""), text)


def letters_of(text: str) -> list[str]:
    """The letters outside LaTeX's commands, each once, in the order that they appear."""
    return list(dict.fromkeys(re.findall("[A-Za-z]", COMMAND.sub("", text))))


def is_expression(text: str) -> bool:
    """Whether the text is one formula that algebra can be trusted to read."""
    return len(items_of(enclosed(text).inside)) == 1 and not _NO_EXPRESSION.search(_SUBSCRIPT.sub("", text))
