"""The words around an answer, and the answers that are words."""

import re
from collections.abc import Iterator

from grpocli.answers.normalise import compact, unwrap_text
from grpocli.answers.numbers import exact_value, word_value
from grpocli.answers.values import Token

_CLAUSE_START = re.compile(
    r"[,;]? ?(?:\\text\{ ?,? ?)?\(?(?:\bfor (?:all|any|every|each|some)\b|\bwhere\b|\\forall)"
    r"|, ?(?=\w ?\\in ?\\mathbb)"
)
_CLAUSE_WORDS = """
    for all any every each some where is are a an and arbitrary positive nonnegative non negative real rational natural
    integer integers number numbers reals constant constants value values of in text mathbb forall ge
"""
_CLAUSE = re.compile(rf"(?:\\?(?:{'|'.join(_CLAUSE_WORDS.split())}|[A-Za-z])(?![A-Za-z])|[-+>_^*{{}}(),.01 ])*+")
_GIVES_AN_AMOUNT = (
    "ha[sd]|have|makes|made|gets|got|needs|costs?|pays|paid|earn(?:s|ed)|spen(?:ds|t)|takes|took|was|were"
)
_SENTENCE = re.compile(
    rf"((?:[A-Za-z]{{2,}}|A) .*?)\b(?:is|are|equals|be|(?:{_GIVES_AN_AMOUNT})(?= [\\$]*\d))\b(?: equal to)?:? ?(.+)"
)
# An answer may be introduced by these words alone; a gold by any that do not deny it.
_INTRODUCTION = re.compile(
    r"(?i)(?:(?:so|thus|therefore|the|final|only|answers?|solutions?|roots?|results?|values?|maximum|minimum|sum"
    r"|least|greatest|largest|smallest|possible|total),? )+"
)
_DENIAL = re.compile(r"(?i)\b(?:not|no|never|cannot|neither|nor|if|when|than|is|are|least \d|most \d)\b")
_VERDICT = re.compile(r"(?i)(yes|no|true|false)(?:[,.:;!] ?(.*))?")
_WAVERING = re.compile(r"(?i)\b(?:yes|true|false|maybe|perhaps|unless|actually|wait|but|or)\b|\bno\b(?! [a-z])")
_TIME = re.compile(r"(\d{1,2})(?::([0-5]\d))?(:[0-5]\d)? ?(?:([ap])\.? ?m\.?)?", re.IGNORECASE)
_IN_BASE = re.compile(r"\(?(\d[\dA-Za-z.]*|[A-F][\dA-F]+)\)?(?:_\{?|\(?base)(\d+|[a-z]{3,})[})]?")
_WORDS = re.compile(r"\(?(?:(?i:an?|the) (?=\w{3}))?([^\W\d_]+(?:[- '][^\W\d_]{2,})*)[.)]?")
_SYMBOLS_IN_WORDS = {
    **dict.fromkeys(("infinity", "infinite", "infinitely many"), "\\infty"),
    **dict.fromkeys(("no solution", "no solutions", "empty set", "the empty set"), "\\emptyset"),
    **dict.fromkeys(("all real numbers", "all reals"), "\\mathbb{R}"),
}


def without_clause(text: str) -> str:
    """Less a closing `for all real x` or `where k is an integer`. One that says any more stays."""
    start = _CLAUSE_START.search(text, 1)
    if not start or not _CLAUSE.fullmatch(text, start.start()):
        return text
    before = text[: start.start()]
    return before.strip() if before.count("{") == before.count("}") else text


def in_other_words(text: str, *, is_gold: bool) -> str | None:
    """The answer that a sentence, a phrase or a labelled choice states."""
    plain = unwrap_text(text).rstrip(". ")
    if plain.lower() in _SYMBOLS_IN_WORDS:
        return _SYMBOLS_IN_WORDS[plain.lower()]
    if plain.lower().startswith("only "):
        return plain[5:]
    if listed := re.fullmatch(r"\\text\{([^{}]*(?:,| and | or )[^{}]*)\}", text):
        return listed[1].strip()
    if is_gold and (choice := re.fullmatch(r"\([A-E]\) ?([^A-Z]+)", plain)):
        return choice[1]
    sentence = _SENTENCE.fullmatch(plain)
    if sentence and (not _DENIAL.search(sentence[1]) if is_gold else _INTRODUCTION.fullmatch(sentence[1])):
        return sentence[2]
    return None


def is_prose(text: str) -> bool:
    """Algebra would read a word as a product of letters, and accept its anagrams."""
    words = _WORDS.fullmatch(unwrap_text(text))
    looks_like_a_word = r"[^\W\d_]{4}|^(?i:yes|no|odd)$|^[A-Z][a-z]{2}"
    return bool(words and len(words[1]) > 1 and ("\\text" in text or re.search(looks_like_a_word, words[1])))


def read_tokens(text: str, *, is_gold: bool) -> Iterator[Token]:
    plain = unwrap_text(text)
    if (words := _WORDS.fullmatch(plain)) and len(words[1]) > 1:
        spelling = words[1].replace("-", " ")
        yield Token("words", frozenset({spelling.casefold() if is_prose(text) or spelling.istitle() else spelling}))
    verdict = _VERDICT.fullmatch(plain)
    if verdict and not _WAVERING.search(verdict[2] or "") and not (is_gold and re.search(r"\d", plain)):
        yield Token("verdict", frozenset({verdict[1].lower()}))
    choice = re.fullmatch(r"\(?([A-Ea-e])(?:\)|[).:] (?![+*/])(.+))?", plain)
    names_another = choice and re.search(r"\b(?:[A-E]|or)\b|\([a-e]\)", choice[2] or "")
    if choice and not names_another and (choice[1].isupper() or plain != text or ")" in text or not is_gold):
        yield Token("choice", frozenset({choice[1].upper()}))
    time = _TIME.fullmatch(re.sub(" ?: ?", ":", plain))
    if time and (time[2] or time[4]):
        hour, minutes = int(time[1]), f":{time[2] or '00'}{time[3] or ':00'}"
        of_the_day = hour % 12 + 12 * (time[4].lower() == "p") if time[4] else hour
        # Where only one side says a.m. or p.m., the other may mean either.
        hours = {str(of_the_day), f"half named by the {'gold' if is_gold == bool(time[4]) else 'answer'}: {hour}"}
        yield Token("time", frozenset(each + minutes for each in hours))
    yield from _numerals(compact(plain), is_gold)


def _numerals(text: str, is_gold: bool) -> Iterator[Token]:
    """An answer may leave out the gold's base."""
    if numeral := _IN_BASE.fullmatch(text):
        digits = numeral[1].lstrip("0").upper()
        base = exact_value(numeral[2]) or word_value(numeral[2]) or numeral[2]
        yield Token("numeral", frozenset({f"{digits} in {base}", *([digits] if is_gold else [])}))
    elif text.isalnum() and (text.isdecimal() or not is_gold):
        yield Token("numeral", frozenset({text.lstrip("0").upper() + " in 10" * is_gold}))
