"""Read a yes or a no, with the reason that may follow it."""

import re

from grpocli.answers.normalise import unwrap_text
from grpocli.answers.patterns import verbose
from grpocli.answers.sides import Side

_VERDICT = verbose(
    r"""
    (?P<word>yes|no|true|false)
    (?: (?: \s?[,.:;!(]+\s? | \s-+\s? | -+(?=(?:it|the|there)\s)        # No, it cannot
          | \s (?= (?:because|since|as|it|there|they|he|she|we)\b ) )   # No it cannot, but not "No idea"
        (?P<reason>.*) )?
    """,
    re.IGNORECASE,
)
_VERDICT_WORD = verbose(r"\b(?: yes | true | false | no(?!\s\w) )\b  # but not the no of 'no roots'", re.IGNORECASE)
_IMPOSSIBLE = verbose(r"(?:it\sis\s)? (?:not\s|im) possible  # it is impossible", re.IGNORECASE)
_OPENING_NO = re.compile("^no, ", re.IGNORECASE)
_THING = r"""
    [\w-]+ (?:\s[\w-]+){0,2}
    (?: \s?\([\w,\s]+\) | (?: (?:,\s? | ,?\sand\s) [A-Za-z]\b ){1,4} )?     # positive integers (a, b), or sets A and B
"""
_NONE_EXISTS = verbose(
    rf"""
    no\ssuch \s {_THING} \s exists? | no\ssuch \s \w+                                   # no such n exists
    | there \s (?: (?:is|are|exists?)\sno\ssuch | do(?:es)?\snot\sexist\ssuch ) \s {_THING}     # there is no such n
    | (?: it\s | such\s{_THING}\s )? do(?:es)?\snot\sexist                              # such an n does not exist
    """,
    re.IGNORECASE,
)
_RESERVATION = re.compile(r"\b(?:or|but|except|other|unless|if|maybe|perhaps|probably)\b", re.IGNORECASE)
_MORE_THAN_A_VERDICT = verbose(r"\d | \b(?:unless|but|or)\b  # Yes, at 6 points", re.IGNORECASE)

# The patterns below read the words after a verdict or an option's letter.
SECOND_THOUGHTS = verbose(
    r"""
    \? | \b(?: maybe | perhaps | probably | possibly | (?:un)?likely | presumably | unsure | unclear | guess\w*
             | kidding | joking | wait | actually | sorry | oops | however | instead | rather | otherwise
             | alternatively | on\ssecond\sthought | scratch\sthat | never\s?mind | just\snot | idk | nope
             | (?:ignore|disregard|forget) \s (?:that|this|it) | retract\w*
             | i \s (?:do|don|can|cannot|am|think|believe|doubt|suppose|mean|take|lied|was|have) # I do not know
             | (?:not|n't) \s (?:sure|certain|know|really) | no \s (?:idea|clue)
             | (?:hard|impossible) \s to \s (?:say|tell|know) | who\sknows
             | wrong | incorrect | mistaken? | opposite \s (?:is|holds) )\b
    """,
    re.IGNORECASE,
)
_CONDITION = verbose(
    r"""
    \b(?: or | but | yet | (?:al)?though | except | unless | if | depend\w* | sometimes | might | may
        | unknown | (?:be|to)\s(?:determine|decide|know)\w* | tell | say | information )\b     # cannot be determined
    """,
    re.IGNORECASE,
)
# What follows one of these argues for the verdict or describes the thing, and does not restate the verdict.
_GROUNDS = verbose(r"\b(?: because | since | as | by | with | where | which | (?:so|such)\sthat )\b", re.IGNORECASE)
_CLAUSE_END = verbose(r"[,.;:]\s | \sso\s(?!that)")
_NEGATION = verbose(
    r"\b(?: not | cannot | never | no | none | neither | nobody | impossible | false | untrue | fails? )\b | n['’]t\b",
    re.IGNORECASE,
)
_AFFIRMATION = verbose(
    r"""
    \b(?: possible | true | correct | always | holds | works | indeed | can | (?:is|are)\ssuch     # it is possible
        | (?<!counterexample\s) exists? (?!\sa\scounterexample) )\b                             # such an n exists
    | \b(?: is | are | does | do | will | has ) \W*$                                            # it is
    """,
    re.IGNORECASE,
)
_STATEMENT = verbose(
    r"[^\W\d_]{2} .* \s | \s .* [^\W\d_]{2} | [=<>] | possible | never | always"
)  # two words, or 7 > 5
_ANSWERS_AGAIN = verbose(r"\b(?: yes | no(?!\s\w) )\b | (?:^|[,.;]\s?) (?:true|false)\b", re.IGNORECASE)  # No, yes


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
    if _ANSWERS_AGAIN.search(reason):
        return set()
    if side.is_gold:
        return set() if _MORE_THAN_A_VERDICT.search(reason) else {word}
    return {word} if not reason or _upholds(word, reason) else set()


def answers_in_turn(items: list[str]) -> bool:
    """Whether a list answers several questions in their order, as `Yes, No` and `T, F, T` do."""
    plain = [unwrap_text(item) for item in items]
    return sum(bool(_VERDICT_WORD.search(item)) for item in plain) > 1 or set(plain) in ({"T", "F"}, {"Y", "N"})


def _upholds(word: str, reason: str) -> bool:
    """Whether it is a reason at all, and neither hedges nor says the opposite."""
    if not _STATEMENT.search(reason) or SECOND_THOUGHTS.search(reason) or _CONDITION.search(reason):
        return False
    # Each clause is held to the verdict, so that a later one cannot take back an earlier one.
    restatements = [_GROUNDS.split(clause)[0] for clause in _CLAUSE_END.split(reason)]
    return all(_agrees(word, restatement) for restatement in restatements)


def _agrees(word: str, restatement: str) -> bool:
    negations = len(_NEGATION.findall(restatement))
    if word in ("yes", "true"):
        return negations == 0
    return negations == 1 or (negations == 0 and not _AFFIRMATION.search(restatement))
