"""Read what a question tells the grader: its formulas, what it asks to count, and its lettered options."""

import re
from functools import lru_cache
from string import ascii_lowercase

from grpocli.answers.normalise import normalise, unwrap_text
from grpocli.answers.patterns import any_of, verbose
from grpocli.answers.plain_text import as_latex
from grpocli.answers.syntax import COMMAND, SIGNS, enclosed, items_of, split, without_commas
from grpocli.answers.units import split_unit

_LONGEST_READ = 8000  # characters, from the end, since examples and instructions come before the problem
_LONGEST_FORMULA = 2000  # characters; no answer is longer
_BREAK = " ¦ "  # stands for whatever ends a formula

_DELIMITER = verbose(
    r"""
    (?<!\\)\$ | \\[][()] | \\(?:begin|end)\{(?:equation|align|eqnarray|gather|multline)\*?\}     # $ or \[
    | [.?](?=\s|$) | [。？，：`] | \n\s*\n                                                          # a sentence's end
    """
)
_LINE_BREAK = verbose(r"\\\\ | & | \\(?:allowbreak|nonumber|limits)")  # within an aligned formula
_SHORT_WORDS = """
    of is to as by in if on at or it be do so we an no the and for let are not has you can out its but get put was all
    de la el le en et es un une der die das und von que
"""
_WORD = verbose(
    rf"""
    \\text\s?\{{[^{{}}]*\}}                                                     # \text{{ for all }}
    | (?<![\\A-Za-z{{]) (?: (?P<long>[A-Za-z]{{4,}}) | (?i:{any_of(_SHORT_WORDS)}) ) (?![A-Za-z]) :?
    | [^\W\d_A-Za-zα-ωΑ-Ω]+                                                     # a word in another script
    """
)
_NAMES_A_NOTATION = verbose(
    r"""
    fra[ckç]|d[eé][cz]imal|percent|scientific|mixed|radian|power|factor|simpl|convert|notation|\bform\b
    | \b(?:re)?write\b | \bexpress\b | bruch | дроб | 分数 | 小数 | 化
    """,
    re.IGNORECASE,
)
_EXTREME = r"(?:larg|great|bigg|small|high|low)(?:er|est) | least | less(?:er)?"  # larger or smallest
_CHOICE_OF_VALUES = verbose(
    rf"""
    \bwhich \s (?:\w+\s){{0,4}} (?:is|has) \s (?:the\s)? (?:{_EXTREME}) \b (?!\scommon)     # which fraction is larger
    | \b(?:what\sis|find) \s the \s (?:{_EXTREME}) \s (?:of|among) \b                       # find the least of
    """,
    re.IGNORECASE,
)
_REWRITING = verbose(
    r"\b(?: (?:re)?write | express | simpl\w+ | convert | evaluate | compute | as\san? )\b  # as a decimal",
    re.IGNORECASE,
)
_REQUEST = verbose(
    r"""
    (?: ^ | [.?:,\n] | \b(?:and|then|please) ) \s{0,9}          # List the roots in increasing order
    (?: list | order | arrange | sort | rank | enter | write | give | put | find | determine | compute | what )
    \b (?P<rest> (?: [^.?] | \.(?=\S) ){1,400} )
    """,
    re.IGNORECASE,
)
_SMALLEST, _LARGEST = any_of("least smallest lowest"), any_of("greatest largest biggest highest")
_ORDER = verbose(
    rf"""
    \b(?: (?P<increasing> (?:increasing|ascending) \s order | {_SMALLEST} \s to \s (?:the\s)? {_LARGEST} )
        | (?P<decreasing> (?:decreasing|descending) \s order | {_LARGEST} \s to \s (?:the\s)? {_SMALLEST} )
        | respectively \W* $ | in \s th(?:at|is) \s order \W* $ )         # the mean and the median, respectively
    """,
    re.IGNORECASE,
)
# After one of these, an order describes the problem and not the answer: "Find all n whose digits are in that order".
_DESCRIPTION = verbose(
    r"\b(?: whose | where | which | when | if | with | such | so\sthat | are\sin | is\sin | form | ways )\b",
    re.IGNORECASE,
)
_VERB = any_of("is are was were do does did will would can could should must has have had")
_COUNTED = verbose(
    rf"""
    \bhow \s (?:many|much) \s (?!{_VERB}\b) (?P<phrase>[A-Za-z' -]{{1,80}}?)       # how many fewer quarters does
    (?= \s{_VERB}\b | [^A-Za-z' -] | $ )
    | \bin \s (?P<scale> dozens|hundreds|thousands|[mb]illions )\b                # in millions of dollars
    """,
    re.IGNORECASE,
)
_OPTION_MARK = verbose(r"(?<![\w\\]) \(? (?P<letter>[A-J]) (?: \) | [.:](?=\s) )")  # (B), B) or B.


@lru_cache(maxsize=1024)
def formulas_in(question: str) -> tuple[str, ...]:
    """Each normalised relation, with its sides, and each other expression or coordinate. None needs a `$`."""
    text = normalise(_LINE_BREAK.sub(" ", _DELIMITER.sub(_BREAK, question[-_LONGEST_READ:])))
    stretches = [_WORD.sub(_as_break, as_latex(stretch)) for stretch in text.split(_BREAK.strip())]
    formulas = [formula.strip(" .:") for stretch in stretches for formula in stretch.split(_BREAK.strip())]
    items = [item for each in formulas if 0 < len(each) <= _LONGEST_FORMULA for item in items_of(without_commas(each))]
    return tuple(dict.fromkeys(part for item in items for part in _with_its_parts(item)))


def names_a_notation(question: str) -> bool:
    """Whether it may ask for a number in another notation, as "Write 0.75 as a fraction" does."""
    return bool(_NAMES_A_NOTATION.search(COMMAND.sub("", question)))


def asks_to_choose(question: str) -> bool:
    """Whether it asks only which of its values is the largest or smallest, so that any of them may be the answer."""
    text = question[-_LONGEST_READ:]
    return bool(_CHOICE_OF_VALUES.search(text)) and not _REWRITING.search(text)


@lru_cache(maxsize=1024)
def order_asked_in(question: str) -> str:
    """The sign between the items of the list that its last request asks for: "<", ">", or "," for another order.

    It is empty if any order will do.
    """
    requests = [request["rest"] for request in _REQUEST.finditer(question[-_LONGEST_READ:])]
    # A closing "Enter them separated by commas" may follow the request itself.
    for request in reversed(requests[-2:]):
        if "any order" in request:
            break
        if (order := _ORDER.search(request)) and not _DESCRIPTION.search(request, 0, order.start()):
            return "<" if order["increasing"] else ">" if order["decreasing"] else ","
    return ""


@lru_cache(maxsize=1024)
def counted_in(question: str) -> tuple[str, ...]:
    """Each phrase for what it asks to count, such as "fewer quarters" in "How many fewer quarters has she?"."""
    asked = _COUNTED.finditer(question[-_LONGEST_READ:])
    return tuple((each["phrase"] or each["scale"]).lower().strip() for each in asked)


@lru_cache(maxsize=1024)
def options_in(question: str) -> tuple[tuple[str, str], ...]:
    """The letter and the normalised text of each option in the last run of them that starts at A."""
    text = unwrap_text(question[-_LONGEST_READ:].replace("\\textbf", "\\text").replace("\n", _BREAK))
    marks: list[re.Match[str]] = []
    for mark in _OPTION_MARK.finditer(text):
        if mark["letter"] == "A":
            marks = [mark]
        elif marks and ord(mark["letter"]) == ord(marks[-1]["letter"]) + 1:
            marks.append(mark)
    if len(marks) < 2:
        return ()
    ends = [mark.start() for mark in marks[1:]] + [len(text)]
    texts = [text[mark.end() : end].split(_BREAK.strip())[0] for mark, end in zip(marks, ends, strict=True)]
    return tuple((mark["letter"], normalise(each).strip(",; ")) for mark, each in zip(marks, texts, strict=True))


def _with_its_parts(formula: str) -> list[str]:
    sides = [side for side in split(formula, SIGNS).parts if side]
    coordinates = [coordinate for side in sides for coordinate in items_of(enclosed(side).inside)]
    return [formula, *sides, *coordinates, *(split_unit(side).amount for side in sides)]


def _as_break(word: re.Match[str]) -> str:
    is_product = word["long"] and word["long"] in ascii_lowercase  # such as abcd
    return word[0] if is_product else _BREAK
