"""Read the answers that are not quantities: words, a verdict, an option's letter, a time of day or a numeral."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from grpocli.answers.normalise import compact, unwrap_text
from grpocli.answers.patterns import verbose
from grpocli.answers.sides import Side
from grpocli.answers.units import split_unit
from grpocli.answers.verdicts import verdict_meanings

WORDS, VERDICT, CHOICE, TIME, NUMERAL = "words", "a verdict", "a choice", "a time", "a numeral"

_WORDS = verbose(
    r"""
    \(? (?: (?i:an?|the) \s (?=\w{3}) )?                    # an isosceles triangle
    (?P<words> [^\W\d_]+ (?: [-\s'] [^\W\d_]{2,} )* )
    [.)]?
    """
)
_LOOKS_LIKE_A_WORD = verbose(r"[^\W\d_]{4} | ^(?i:yes|no|odd)$ | ^[A-Z][a-z]{2}")  # even, odd or Ann, but not xyz
_OPTION_LETTER = verbose(r"\(? (?P<letter>[A-Ja-e]) [).]?")  # (B)
_SPACED_COLON = re.compile(" ?: ?")
_TIME = verbose(
    r"""
    (?P<hour>\d{1,2}) (?P<minutes>:[0-5]\d)? (?P<seconds>:[0-5]\d)?     # 4:30
    \s? (?: (?P<half>[ap]) \.? \s? m \.? )?                             # p.m.
    """,
    re.IGNORECASE,
)
_NUMERAL_WITH_BASE = verbose(
    r"""
    \(? (?P<digits> \d[\dA-Za-z.]* | [A-F][\dA-F]+ ) \)?        # 52_8, 1101_{two} or 52(base8)
    (?: _\{? | \(?base ) (?P<base> \d+ | [a-z]{3,} ) [})]?
    """
)


class Token(NamedTuple):
    """One reading of such an answer. Two tokens of one kind are equal if they share a meaning."""

    kind: str
    meanings: set[str]


def read_tokens(text: str, side: Side) -> Iterator[Token]:
    plain = unwrap_text(text)
    meanings_by_kind = {
        WORDS: _as_words(text),
        VERDICT: verdict_meanings(plain.rstrip(". "), side),
        CHOICE: _as_choice(text, side),
        TIME: _as_time(plain, side),
        NUMERAL: _as_numeral(compact(plain), side),
    }
    return (Token(kind, meanings) for kind, meanings in meanings_by_kind.items() if meanings)


def is_prose(text: str) -> bool:
    """Whether the text is words. Algebra would read a word as a product of letters, and accept its anagrams."""
    words = _words_in(text)
    return bool(words) and ("\\text" in text or bool(_LOOKS_LIKE_A_WORD.search(words)))


def is_option_letter(text: str) -> bool:
    return bool(_OPTION_LETTER.fullmatch(unwrap_text(text)))


def _words_in(text: str) -> str:
    """The text without its article, if it is all letters and more than one. Otherwise it is empty."""
    match = _WORDS.fullmatch(unwrap_text(text))
    return match["words"] if match and len(match["words"]) > 1 else ""


def _as_words(text: str) -> set[str]:
    words = _words_in(text).replace("-", " ")
    if not words:
        return set()
    return {words.casefold() if is_prose(text) or words.istitle() else words}


def _as_choice(text: str, side: Side) -> set[str]:
    option = _OPTION_LETTER.fullmatch(unwrap_text(text))
    if not option:
        return set()
    is_variable = side.is_gold and option["letter"].islower() and "\\text" not in text and ")" not in text
    return set() if is_variable else {option["letter"].upper()}


def _as_time(plain: str, side: Side) -> set[str]:
    time = _TIME.fullmatch(_SPACED_COLON.sub(":", plain))
    if not time or not (time["minutes"] or time["half"]):
        return set()
    hour, half = int(time["hour"]), (time["half"] or "").lower()
    rest = (time["minutes"] or ":00") + (time["seconds"] or ":00")
    hour_of_the_day = {"": hour, "a": hour % 12, "p": hour % 12 + 12}[half]
    # Where only one side says a.m. or p.m., the other may mean either. Both sides then name the same one here.
    this_side, other_side = ("gold", "answer") if side.is_gold else ("answer", "gold")
    side_with_half = this_side if half else other_side
    return {f"{hour_of_the_day}{rest}", f"{hour}{rest}, in the half of the day that the {side_with_half} names"}


def _as_numeral(tight: str, side: Side) -> set[str]:
    """An answer may leave out the gold's base, whereas a gold without one is in base ten."""
    if numeral := _NUMERAL_WITH_BASE.fullmatch(tight):
        digits = numeral["digits"].lstrip("0").upper()
        base = split_unit(numeral["base"]).number or numeral["base"]
        return {f"{digits} in {base}", digits} if side.is_gold else {f"{digits} in {base}"}
    digits = tight.lstrip("0").upper()
    if side.is_gold:
        return {f"{digits} in 10"} if tight.isdecimal() else set()
    return {digits} if tight.isalnum() else set()
