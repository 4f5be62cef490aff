"""Read an option's letter with what follows it: the option's own value or words, or a reason."""

import re
from typing import NamedTuple

from grpocli.answers.normalise import compact, unwrap_text
from grpocli.answers.patterns import verbose
from grpocli.answers.sides import Side
from grpocli.answers.units import split_unit
from grpocli.answers.verdicts import SECOND_THOUGHTS

_LETTER_WITH_TEXT = verbose(
    r"""
    (?: \( (?P<bracketed> [A-J] | [a-e](?=\)[\s,.:]) ) \) (?: [,.:] | \s-(?=\s[A-Za-z]{2}) )? \s?+      # (D) 36
      | (?P<bare>[A-J]) (?: [).:] (?:\s|(?=[A-Z][a-z]))                                                 # D. 36
                          | ,?\s (?=because\s|since\s)                                                  # D, since
                          | \s-\s (?=[A-Za-z]{3,}\s) | \s (?=\([A-Za-z]{3,}\s) ) )                      # D (the rest)
    (?![+*/=^]) (?P<text>.+)
    """
)
_ANOTHER_LETTER = verbose(
    r"""
    (?<![\w\\]) \( [A-Ja-e] \)                                      # (c), but not f(c)
    | (?<![\\°]) (?<!circ\s) (?! (?<=\+)C$ | (?<=\+\s)C$ )          # C, but not an integral's closing + C
      \b[B-E]\b (?!\s?[=^_(])                                       # and not the E of E = mc^2
    | \bA\b (?! \s?[=^_(] | \s(?!or\b|and\b|is\b)[a-z]{2} )         # A, but not "A line"
    | (?: ^ | [,;:=] | \b(?:or|and|is|option|choice|answer) ) [\W_]* [a-e] [\W_]* $     # a closing b
    """
)
_REJECTION = verbose(
    r"""
    ^\W* (?: is | isn['’]t | was | and | but | nor | fails | no\b.+ , | not\W*$ | never\W*$ | not\s[\d\\] )(?![a-z])
    | \bor\b | \b(?:but|unless)\b
    | (?: \bnot | n['’]t | \bnever | \bcannot ) \s (?:be\s)?                # cannot be right
      (?: right | correct | true | it | this(?:\sone)? | that(?:\sone)? | valid | chosen | work | apply | hold | fit
        | (?:the|an?|my) \s (?:\w+\s)? (?:answer|option|choice|one) ) \W*$
    | \b(?: eliminated | excluded | rejected | ruled\sout | distractor | trap | (?:is|are)\s(?:false|invalid) )\b
    """,
    re.IGNORECASE,
)


class Option(NamedTuple):
    """The option that a text chooses."""

    letter: str
    text: str


def read_option(text: str, side: Side) -> Option | None:
    """None unless the text is a letter and more, which neither rejects that option nor names another."""
    labelled = _LETTER_WITH_TEXT.fullmatch(unwrap_text(text))
    if not labelled:
        return None
    option = Option(labelled["bracketed"] or labelled["bare"], labelled["text"])
    described = {letter for letter, words in side.options if _plain(words) == _plain(option.text)}
    if described:  # the question's own words settle it, also where they are "Both A and B"
        return option if option.letter.upper() in described else None
    amount = split_unit(option.text, side).amount
    is_taken_back = not side.is_gold and (SECOND_THOUGHTS.search(option.text) or _REJECTION.search(option.text))
    return None if is_taken_back or _ANOTHER_LETTER.search(amount) else option


def _plain(words: str) -> str:
    return compact(words).rstrip(".").casefold()
