"""Tell whether the text right beside a stated value denies it, works on it or offers another.

A pattern for the text before the value has the REVERSE flag. It is matched backwards from the value, and so costs
little where nothing is denied.
"""

import regex
from regex import IGNORECASE, REVERSE, VERBOSE

from grpocli.answers.normalise import single_spaced

DENIED = "\\text{not } "  # put before a value, so that it matches no gold

_REACH = 120  # characters on each side of the value
# The < and > of these compare nothing.
_MARKUP = regex.compile(
    r"""
    <+ [^\s<>\\]+ >+        # a tag: <answer>
    | [-=">]>               # an arrow: ->
    | \n [ >]* >            # a quoted line
    | \#{4,}                # the mark before a GSM8K answer
    """,
    VERBOSE,
)
_LAYOUT = regex.compile(
    r"""
    \\(?: text\w* | math[a-z]{2} | q?quad | left | right | [bB]igg? | displaystyle )    # \mathbf
    | \\[][(){},;:!$ ]                                                                  # \[ or \,
    | [$*{}()&:~]
    """,
    VERBOSE,
)
# A strict bound leaves the value out. One that allows it, as in x ≤ 5 or "no more than 5", is how a maximum is stated.
_EXCLUDING_SIGN = r"""(?:
    \\(?: neq? | neg | lnot | notin | not\s?\\[a-z]+ | n(?:[lg]eq|sim|cong) | [lg]t )\b     # \neq or \not\approx
    | \\not\s?= | (?<!\S)!= | =?/= | <> | [≠≢≉∉¬<>]                                         # != but not the ! of 4!=
)"""
_NOT = r"(?: (?<!\bor\s)\bnot | n['’]t | \bcannot | \bnever | \bneither | \bnor )"  # isn't, but not "even or not"
_DENIAL_BEFORE = regex.compile(
    rf"""
    (?!^>)
    (?: {_EXCLUDING_SIGN}
      | {_NOT} (?:\s (?:be|equals?|to|ever|exactly|just|simply|possibly|actually|the\sanswer) )*    # cannot be
      | \b(?:less|fewer|smaller|more|greater|larger|other|rather) \s than                           # less than
      | \b(?: instead\sof | except(?:\sfor)? | excluding | anything\sbut | unequal\sto
            | differ(?:s|ent)\sfrom | rules?\sout )
      | (?:false|not\strue|not\sthe\scase|impossible) \s that (?:\sthe\sanswer\sis)?                # it is false that
      | (?:wrong|incorrect) \s answer (?:\sis)?                                                     # a wrong answer is
      | 不是 | 不等于 | \bno\s(?:es|son) | \bnão\sé | \bnon\sè | \bn['’]est\spas | \bnicht | \bне (?:\sрав\w+)?
    )
    (?: \s [a-z] \s? = )? $                                                                         # not x =
    """,
    VERBOSE | REVERSE | IGNORECASE,
)
_DOUBLE_NEGATIVE = regex.compile(
    rf"""
    (?: \bno | \bnone | {_NOT} ) (?:\sbe)? \s \w+ \s than $                     # cannot be less than
    | (?: \bno | \bnone | \bnothing | {_NOT} (?:\s\w+)? \s any\w* )             # no solutions other than x =
      (?: \s (?! (?:and|but|so|thus|hence|then|any\w*|every\w*|all)\b ) [\w-]+ ){{0,5}} ,?
      \s (?: other\sthan | except(?:\sfor)? ) (?: \s [a-z] \s? = )? $
    | {_NOT} \s be \s anything \s but $
    """,
    VERBOSE | IGNORECASE,
)
_DENIAL_AFTER = regex.compile(
    rf"""
    {_EXCLUDING_SIGN} \s? [a-z]\b                                   # 23 \neq x
    | is \s (?:wrong|incorrect|impossible)                          # 23 is wrong
    | (?: is\snot | isn['’]t | cannot\sbe | can['’]t\sbe ) \s       # 23 is not the right answer
      (?: correct | right | possible | (?:the|a) \s (?:\w+\s)? (?:answer|solution) )
    """,
    VERBOSE,
)
# These two find that the value is only a part of a formula. They read the text with its layout.
_OPERATOR_BEFORE = regex.compile(
    r"""
    (?: [-−\d] | [$=][ ]?-[ ]                       # -23, 123 or x = - 23
      | \d [ ]? [-+/^] [ ]? \{?                     # 14 + 23 or 2^{23}
      | \\(?:pm|mp) [ ]? | sqrt [ ]? [{(]           # \pm 23 or \sqrt{23}
      | frac\{ (?:[^{}]*\}\{)?                      # \frac{23}{2} or \frac{1}{23}
    ) \Z
    """,
    VERBOSE | REVERSE,
)
_OPERATOR_AFTER = regex.compile(
    r"""
    \.?\d                                           # 23.5
    | [ ]? [-+/^] [ ]? \{? \d                       # 23 + 1 or 23^2
    | [ ]? \\(?:pi|sqrt|times|cdot)\b               # 23\pi
    """,
    VERBOSE,
)
# Only whole numbers can be told apart here: "1/2 or 0.5" and "half of 64, or 32" state one value.
_WHOLE_NUMBER = regex.compile(r"-?\d+")
_OR = r"""(?:
    or (?: \s (?:maybe|perhaps|possibly|else|it\s(?:could|might|may)\sbe) )*        # or maybe
    | ou? | oder | oppure | или | 或者? | または | 또는
)"""
_RIVAL_BEFORE = regex.compile(
    rf"(?: ^ | (?:\.|\bis|\bbe|either)\s ) (?P<rival>-?\d+) \s?,?\s {_OR} $  # it is 14 or 23",
    VERBOSE | REVERSE | IGNORECASE,
)
_RIVAL_AFTER = regex.compile(
    rf"""
    (?: [.,，]? \s? {_OR}                                   # 23, or possibly 24
      | .* \b(?:final|correct) \s answer (?:\sis)? )        # 23. Wait, the correct answer is 14
    \s? (?P<rival>-?\d+) \s? (?: [.。](?!\d) | $ )
    """,
    VERBOSE | IGNORECASE,
)


def as_stated(value: str, text: str, start: int, end: int) -> str:
    """The value that stands from `start` to `end` in the text, marked as `DENIED` unless the text lets it stand."""
    before, after = text[max(0, start - _REACH) : start], text[end : end + _REACH]
    is_operand = _OPERATOR_BEFORE.match(before) or _OPERATOR_AFTER.match(after)
    before, after = _without_layout(before), _without_layout(after)
    if value and (is_operand or _is_denied(before, after) or _has_rival(value, before, after)):
        return DENIED + value
    return value


def _without_layout(text: str) -> str:
    return single_spaced(_LAYOUT.sub(" ", _MARKUP.sub(" ", text)))


def _is_denied(before: str, after: str) -> bool:
    return bool((_DENIAL_BEFORE.match(before) and not _DOUBLE_NEGATIVE.search(before)) or _DENIAL_AFTER.match(after))


def _has_rival(value: str, before: str, after: str) -> bool:
    if not _WHOLE_NUMBER.fullmatch(value):
        return False
    offer = _RIVAL_BEFORE.match(before) or _RIVAL_AFTER.match(after)
    # The reach may have cut the other number short, so the start of the value is no rival.
    return bool(offer) and not value.lstrip("0").startswith(offer["rival"].lstrip("0"))
