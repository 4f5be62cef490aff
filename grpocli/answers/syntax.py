"""The shape of normalised text: its brackets, and the separators that none of them encloses."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

SEPARATORS = r"[,;]|\\text\{ ?,? ?(?:or|and) ?\}| (?:or|and) "
OR = r"\\text\{ ?or ?\}| or "
VARIABLE = r"(?:[A-Za-z]|\\(?!pi\b|infty)[a-z]+)(?:_\w|_\{[^{}]+\})?"
SIGNS = r"=|<|>|\\(?:le|ge|ne|approx)(?![a-z])"
INEQUALITY = r"<|>|\\(?:le|ge|ne)(?![a-z])"

_THOUSANDS = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])")
_SUBSCRIPT = re.compile(r"(?<!\d)_\{[^{}]*(?:\{[^{}]*\})?\}")
# What the algebra's parser would drop or misread: signs, marks, numbers side by side, a numeral's base, and names
# such as ∠PQR, whose letters are in order and no product.
_NO_EXPRESSION = re.compile(
    rf"{SIGNS}|\\(?:pm|pmod|mp|cup|cap|in|to|mid|text|emptyset|begin|langle)(?![a-z])|\\\{{|[;:&\"]|\d ?'|dots\W*$"
    r"|^[\d ]+ \d+$|(?<![\w^])\d[\dA-F.]*\)?_|^[A-Z]{2,}$|\\(?:angle|triangle|vec|over[a-z]+)\W*[A-Z] ?[A-Z]"
)
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_BRACKET = r"(?P<open>\\\{|[(\[{]|\\begin)|(?P<close>\\\}|[)\]}]|\\end)|\\[^A-Za-z]"


@lru_cache(maxsize=4096)
def split(text: str, separators: str) -> tuple[list[str], list[str]]:
    """The parts, and the separators between them. Text whose brackets do not balance is one part."""
    parts, found, start, depth = [], [], 0, 0
    for token in re.finditer(f"(?P<separator>{separators})|{_BRACKET}", text):
        depth += bool(token["open"]) - bool(token["close"])
        if depth < 0:
            break
        if token["separator"] and depth == 0:
            parts.append(text[start : token.start()].strip())
            found.append(token[0].strip())
            start = token.end()
    return ([*parts, text[start:].strip()], found) if depth == 0 else ([text], [])


def group_end(text: str, start: int) -> int | None:
    """Where the closing brace is, for the group whose content begins at `start`."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def rewritten(text: str, rules: Mapping[str, Any]) -> str:
    for pattern, replacement in rules.items():
        text = re.sub(pattern, replacement, text)
    return text


def items_of(text: str, separators: str = SEPARATORS) -> list[str]:
    return [part for part in split(text, separators)[0] if part]


def enclosed(text: str) -> tuple[str, str]:
    """The brackets around all of it, such as "(]" or "{}" for a set's, and what they hold. Else "" and the text."""
    if (match := re.fullmatch(r"(\\\{|[(\[])(.*?)(\\\}|[)\]])", text)) and split(f"{match[2]}\0", "\0")[1]:
        return match[1][-1] + match[3][-1], match[2].strip()
    return "", text


def without_commas(text: str) -> str:
    """Those that separate thousands. In brackets they more likely separate coordinates."""
    return text if enclosed(text)[0] else _THOUSANDS.sub(lambda match: match[0].replace(",", ""), text)


def letters_of(text: str) -> list[str]:
    """The letters outside LaTeX's commands, each once, in the order that they appear."""
    return list(dict.fromkeys(re.findall("[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", text))))


def is_expression(text: str) -> bool:
    return len(items_of(enclosed(text)[1])) == 1 and not _NO_EXPRESSION.search(_SUBSCRIPT.sub("", text))
