"""Read a yes or a no, with the reason that may follow it."""

import re

from grpocli.answers.patterns import verbose
from grpocli.answers.sides import Side

_VERDICT = verbose(r"(?P<word>yes|no|true|false) (?: [,.:;!] \s? (?P<reason>.*) )?  # No, it cannot", re.IGNORECASE)
_IMPOSSIBLE = verbose(r"(?:it\sis\s)? (?:not\s|im) possible  # it is impossible", re.IGNORECASE)
_OPENING_NO = re.compile("^no, ", re.IGNORECASE)
# This is all that an answer may add to a verdict: that the thing can be done, or cannot.
_RESTATEMENT = verbose(
    r"""
    (?: (?: it|this|that|they|he|she|there | (?:the|such\san?|such|an?)\s\w+ ) \s )?        # the board
    (?: (?:is|are|do|does|can|will) \s? )? (?:not\s?)? (?:always\s)?                        # cannot
    (?: (?:im)?possible | exists? | be\s(?:done|\w+ed) )?                                   # be tiled
    """,
    re.IGNORECASE,
)
_NEGATION = re.compile(r"not\b|impossible", re.IGNORECASE)
_THING = r"[\w-]+ (?:\s[\w-]+){0,2} (?:\s?\([\w,\s]+\))?"  # positive integers (a, b)
_NONE_EXISTS = verbose(
    rf"""
    no\ssuch \s {_THING} \s exists? | no\ssuch \s \w+                                   # no such n exists
    | there \s (?: (?:is|are|exists?)\sno\ssuch | do(?:es)?\snot\sexist\ssuch ) \s {_THING}     # there is no such n
    | (?: it\s | such\s{_THING}\s )? do(?:es)?\snot\sexist                              # such an n does not exist
    """,
    re.IGNORECASE,
)
_RESERVATION = re.compile(r"\b(?:or|but|except|other|unless|if|maybe|perhaps|probably)\b", re.IGNORECASE)
_MORE_THAN_A_VERDICT = verbose(r"\d | \b(?:yes|true|false|unless|but|or)\b  # Yes, at 6 points", re.IGNORECASE)


def verdict_meanings(text: str, side: Side) -> set[str]:
    """What the text says as a verdict, such as {"yes"}. It is empty if the text is no verdict."""
    if text == "\\emptyset":
        return {"none exists"}
    if _NONE_EXISTS.fullmatch(_OPENING_NO.sub("", text)) and not _RESERVATION.search(text):
        return {"no", "none exists"}
    if _IMPOSSIBLE.fullmatch(text):
        return {"no"}
    verdict = _VERDICT.fullmatch(text)
    if not verdict:
        return set()
    word, reason = verdict["word"].lower(), verdict["reason"] or ""
    if side.is_gold:
        return set() if _MORE_THAN_A_VERDICT.search(reason) else {word}
    return {word} if not reason or _restates(word, reason) else set()


def _restates(word: str, reason: str) -> bool:
    expected_negations = 1 if word in ("no", "false") else 0
    return bool(_RESTATEMENT.fullmatch(reason)) and len(_NEGATION.findall(reason)) == expected_negations
