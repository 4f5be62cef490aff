"""The words around an answer, and the answers that are words."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from grpocli.answers.normalise import compact, unwrap_text
from grpocli.answers.units import split_unit
from grpocli.answers.vocabulary import only_introduces

_GIVES_AMOUNT = "ha[sd]|have|makes|made|gets|got|needs|costs?|pays|paid|earn(?:s|ed)|spen(?:ds|t)|takes|took|was|were"
_LINKING_VERB = rf"is|are|equals|be|(?:{_GIVES_AMOUNT})(?= [\\$]*\d)"
_SENTENCE = re.compile(rf"((?:[A-Za-z]{{2,}}|A) .*?)\b(?:{_LINKING_VERB})\b(?: equal to)?:? ?(.+)")
_DENIAL = re.compile(r"(?i)\b(?:not|no|never|cannot|neither|nor|if|when|than|is|are|least \d|most \d)\b")
_VERDICT = re.compile(r"(?i)(yes|no|true|false)(?:[,.:;!] ?(.*))?")
# All that an answer may add to a verdict: that the thing can be done, or cannot.
_RESTATEMENT = re.compile(
    r"(?i)(?:(?:it|this|that|they|he|she|there|(?:the|such an?|such|an?) \w+) )?(?:(?:is|are|do|does|can|will) ?)?"
    r"(?:not ?)?(?:always )?(?:(?:im)?possible|exists?|be (?:done|\w+ed))?"
)
_THING = r"[\w-]+(?: [\w-]+){0,2}(?: ?\([\w, ]+\))?"
_NONE_EXISTS = re.compile(
    rf"(?i)no such {_THING} exists?|there (?:(?:is|are|exists?) no such|do(?:es)? not exist such) {_THING}"
    rf"|no such \w+|(?:it |such {_THING} )?do(?:es)? not exist"
)
_RESERVATION = re.compile(r"(?i)\b(?:or|but|except|other|unless|if|maybe|perhaps|probably)\b")
_TIME = re.compile(r"(\d{1,2})(?::([0-5]\d))?(:[0-5]\d)? ?(?:([ap])\.? ?m\.?)?", re.IGNORECASE)
_IN_BASE = re.compile(r"\(?(\d[\dA-Za-z.]*|[A-F][\dA-F]+)\)?(?:_\{?|\(?base)(\d+|[a-z]{3,})[})]?")
_WORDS = re.compile(r"\(?(?:(?i:an?|the) (?=\w{3}))?([^\W\d_]+(?:[- '][^\W\d_]{2,})*)[.)]?")
_PHRASES = {
    r"infinity|infinite|infinitely many": r"\\infty",
    r"all real(?:s| numbers)": r"\\mathbb{R}",
    r"(?:there (?:is|are) )?no (?:real |integer )?(?:solution|root)s?(?: exists?)?": r"\\emptyset",
    r"none|(?:the )?empty set": r"\\emptyset",
    r"all real(?:s| numbers) except(?: for)? (.+)": r"\\mathbb{R} \\setminus \\{\1\\}",
    r"(?:exactly|given by|of the form|(?:final )?answer ?:|option|choice) ?(.+)": r"\1",
    r"(?:all|any) (?:(?:function|polynomial|pair|triple|solution)s?+ ?+|(?=multiples |powers ))(?!are )(.+)": r"\1",
    r"(.+?),? \(?(?:only|respectively|in any order|(?:is|are) the only solutions?)\)?": r"\1",
}
_NOTE = re.compile(
    r"(.+?)(?:(?:\\text\{ ?\(|\( ?\\text\{| \((?=[A-Za-z]{4}|[A-Za-z]{2,} [a-z]))([^()]*)\) ?\.?\}?"
    r"|[,.;] ?(?:\\text\{ ?)?((?:Note:|(?:attained|achieved) (?:at|when)) .*))"
)
_CHANGES_THE_GOLD = re.compile(r"permut|cycl|symmetr|exc(?:ept|lud)|inclu|integer|odd|even|^\W*(?:and|or)\b(?! equiv)")


class Token(NamedTuple):
    """A verdict, a choice, a time of day, a numeral in some base, or words. Equal ones share a meaning."""

    kind: str
    meanings: set[str]


def without_wording(text: str, vouched: frozenset[str] | None) -> str:
    """Less one layer of the words that leave a value as it is. `vouched` is None for a gold, which may have a note."""
    plain = unwrap_text(text).rstrip(". ")
    for pattern, replacement in _PHRASES.items():
        if phrase := re.fullmatch(pattern, plain, re.IGNORECASE):
            return phrase.expand(replacement)
    note = _NOTE.fullmatch(text) if vouched is None else None
    if note and not _CHANGES_THE_GOLD.search(remark := (note[2] or note[3]).strip("{} ")):
        with_unit = f"{note[1].strip()} \\text{{ {remark}}}"  # as in 5 (million) or 9 (apples)
        is_unit = " " not in remark and split_unit(with_unit, None).number is not None
        return with_unit if is_unit else note[1].strip()
    return in_other_words(text, vouched) or text


def in_other_words(text: str, vouched: frozenset[str] | None = None) -> str | None:
    """The answer that a sentence, a phrase or a labelled choice states. `vouched` is None for a gold."""
    plain = unwrap_text(text).rstrip(". ")
    if plain.lower().startswith("only "):
        return plain[5:]
    if listed := re.fullmatch(r"\\text\{([^{}]*(?:,| and | or )[^{}]*)\}", text):
        return listed[1].strip()
    if vouched is None and (choice := re.fullmatch(r"\([A-E]\) ?([^A-Z]+)", plain)):
        return choice[1]
    sentence = _SENTENCE.fullmatch(plain)
    if sentence and (not _DENIAL.search(sentence[1]) if vouched is None else only_introduces(sentence[1], vouched)):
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
        yield Token("words", {spelling.casefold() if is_prose(text) or spelling.istitle() else spelling})
    if verdicts := _verdicts(plain.rstrip(". "), is_gold):
        yield Token("a verdict", verdicts)
    choice = re.fullmatch(r"\(?([A-Ja-e])[).]?", plain)
    if choice and (choice[1].isupper() or plain != text or ")" in text or not is_gold):
        yield Token("a choice", {choice[1].upper()})
    if (time := _TIME.fullmatch(re.sub(" ?: ?", ":", plain))) and (time[2] or time[4]):
        hour, minutes = int(time[1]), f":{time[2] or '00'}{time[3] or ':00'}"
        of_the_day = hour % 12 + 12 * (time[4].lower() == "p") if time[4] else hour
        # Where only one side says a.m. or p.m., the other may mean either.
        hours = {str(of_the_day), f"half named by the {'gold' if is_gold == bool(time[4]) else 'answer'}: {hour}"}
        yield Token("a time", {each + minutes for each in hours})
    if numeral := _IN_BASE.fullmatch(tight := compact(plain)):  # an answer may leave out the gold's base
        digits, base = numeral[1].lstrip("0").upper(), split_unit(numeral[2]).number or numeral[2]
        yield Token("a numeral", {f"{digits} in {base}", *([digits] if is_gold else [])})
    elif tight.isalnum() and (tight.isdecimal() or not is_gold):
        yield Token("a numeral", {tight.lstrip("0").upper() + " in 10" * is_gold})


def _verdicts(text: str, is_gold: bool) -> set[str]:
    if text == "\\emptyset":
        return {"none exists"}
    if _NONE_EXISTS.fullmatch(re.sub("(?i)^no, ", "", text)) and not _RESERVATION.search(text):
        return {"no", "none exists"}
    if not (verdict := _VERDICT.fullmatch(re.sub("(?i)^(?=(?:it is )?(?:not |im)possible$)", "no, ", text))):
        return set()
    word, reason = verdict[1].lower(), verdict[2] or ""
    if is_gold:
        return set() if re.search(r"(?i)\d|\b(?:yes|true|false|unless|but|or)\b", reason) else {word}
    denials = len(re.findall(r"(?i)not\b|impossible", reason))
    return {word} if not reason or (_RESTATEMENT.fullmatch(reason) and denials == (word in ("no", "false"))) else set()
