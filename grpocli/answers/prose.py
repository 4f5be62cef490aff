"""Take away the words around a value that leave it as it is, as in `The answer is 9` or `3, 4 (in any order)`."""

import re

from grpocli.answers.normalise import unwrap_text
from grpocli.answers.patterns import any_of, verbose
from grpocli.answers.sides import GOLD, Side
from grpocli.answers.units import split_unit
from grpocli.answers.vocabulary import only_introduces

_VERBS_OF_AMOUNT = (
    "has had have makes made gets got needs costs? pays paid earns earned spends spent takes took was were"
)
_SENTENCE = verbose(
    rf"""
    (?P<subject> (?:[A-Za-z]{{2,}}|A) \s .*? )
    \b(?: is | are | equals | be                                # The least value is 46
        | {any_of(_VERBS_OF_AMOUNT)} (?=\s[\\$]*\d)             # She makes $18
    )\b (?:\sequal\sto)? :? \s?
    (?P<value>.+)
    """
)
_QUALIFIED_SUBJECT = verbose(
    r"\b(?: not|no|never|cannot|neither|nor|if|when|than|is|are | least\s\d | most\s\d )\b  # He never has 3",
    re.IGNORECASE,
)
_LIST_SET_AS_TEXT = verbose(r"\\text\{ ( [^{}]* (?:,|\sand\s|\sor\s) [^{}]* ) \}")  # \text{red and blue}
_PARTS_SET_AS_TEXT = verbose(r"\\text\{ ( [^{};]* ; [^{}]* ) \}")  # \text{true; false}
_OPTION_WITH_VALUE = verbose(r"\([A-E]\) \s? (?P<value>[^A-Z]+)")  # (D) 36

_INFINITY = verbose(r"infinity | infinite | infinitely\smany", re.IGNORECASE)
_ALL_REALS = verbose(r"all \s real (?:s|\snumbers)", re.IGNORECASE)
_NO_SOLUTION = verbose(
    r"""
    (?:there\s(?:is|are)\s)? no \s (?:real\s|integer\s)? (?:solution|root)s? (?:\sexists?)?     # no real roots
    | none | (?:the\s)? empty \s set
    """,
    re.IGNORECASE,
)
_REALS_EXCEPT = verbose(
    r"all \s real (?:s|\snumbers) \s except (?:\sfor)? \s (.+)  # all reals except 2", re.IGNORECASE
)
_IDLE_OPENING = verbose(
    r"(?: exactly | given\sby | of\sthe\sform | (?:final\s)?answer\s?: | option | choice ) \s? (.+)  # Option B",
    re.IGNORECASE,
)
_ALL_OF_A_KIND = verbose(
    r"""
    (?:all|any) \s
    (?: (?:function|polynomial|pair|triple|solution) s?+ \s?+       # all pairs (k, 2k)
      | (?=multiples\s|powers\s) )                                  # all multiples of 3
    (?!are\s) (.+)
    """,
    re.IGNORECASE,
)
_IDLE_CLOSING = verbose(
    r"""
    (.+?) ,? \s \(?         # 3, 4 (in any order)
    (?: only | respectively | in\sany\sorder | (?:is|are)\sthe\sonly\ssolutions? ) \)?
    """,
    re.IGNORECASE,
)
# Each pattern matches a whole text, and its template gives what that text states.
_PHRASES = [
    (_INFINITY, r"\\infty"),
    (_ALL_REALS, r"\\mathbb{R}"),
    (_NO_SOLUTION, r"\\emptyset"),
    (_REALS_EXCEPT, r"\\mathbb{R} \\setminus \\{\1\\}"),
    (_IDLE_OPENING, r"\1"),
    (_ALL_OF_A_KIND, r"\1"),
    (_IDLE_CLOSING, r"\1"),
]

_VALUE_WITH_NOTE = verbose(
    r"""
    (?P<value>.+?)
    (?: (?: \\text\{\s?\( | \(\s?\\text\{ | \s\( (?=[A-Za-z]{4}|[A-Za-z]{2,}\s[a-z]) )
        (?P<bracketed>[^()]*) \) \s? \.? \}?                                    # 5 (see the figure)
      | [,.;] \s? (?:\\text\{\s?)?
        (?P<appended> (?: Note: | (?:attained|achieved)\s(?:at|when) ) \s .* )  # 5, attained when x = 2
    )
    """
)
_CHANGES_THE_GOLD = verbose(
    r"""
    permut | cycl | symmetr | exc(?:ept|lud) | inclu | integer | odd | even     # (and permutations)
    | ^\W* (?:and|or)\b (?!\sequiv)                                             # (or 6), but not (or equivalent)
    """
)


def without_wording(text: str, side: Side) -> str:
    """The text less one layer of the words that leave its value as it is."""
    plain = unwrap_text(text).rstrip(". ")
    for pattern, template in _PHRASES:
        if phrase := pattern.fullmatch(plain):
            return phrase.expand(template)
    if side.is_gold and (value := _without_note(text)) is not None:
        return value
    if listed := _PARTS_SET_AS_TEXT.fullmatch(text):
        return listed[1].strip()
    return in_other_words(text, side) or text


def in_other_words(text: str, side: Side) -> str | None:
    """The answer that a sentence, a phrase or a gold's labelled option states."""
    plain = unwrap_text(text).rstrip(". ")
    if plain.lower().startswith("only "):
        return plain[len("only ") :]
    if listed := _LIST_SET_AS_TEXT.fullmatch(text):
        return listed[1].strip()
    if side.is_gold and (option := _OPTION_WITH_VALUE.fullmatch(plain)):
        return option["value"]
    sentence = _SENTENCE.fullmatch(plain)
    if not sentence:
        return None
    subject = sentence["subject"]
    is_harmless = not _QUALIFIED_SUBJECT.search(subject) if side.is_gold else only_introduces(subject, side)
    if not side.is_gold and sentence["value"].startswith(("no ", "not ")):
        return None  # "There is no such n" is read whole
    return sentence["value"] if is_harmless else None


def _without_note(gold: str) -> str | None:
    """The gold's value, if a remark follows it that changes nothing or is only its unit."""
    noted = _VALUE_WITH_NOTE.fullmatch(gold)
    if not noted:
        return None
    value, remark = noted["value"].strip(), (noted["bracketed"] or noted["appended"] or "").strip("{} ")
    if _CHANGES_THE_GOLD.search(remark):
        return None
    with_unit = f"{value} \\text{{ {remark}}}"  # as in 5 (million) or 9 (apples)
    is_unit = " " not in remark and split_unit(with_unit, GOLD).number is not None
    return with_unit if is_unit else value
