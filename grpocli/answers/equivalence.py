"""Decide whether an answer matches any of a problem's golds."""

from collections.abc import Sequence

from grpocli.answers.canonical import canonical
from grpocli.answers.comparison import Algebra
from grpocli.answers.marking import Marking
from grpocli.answers.plain_text import meanings_of
from grpocli.answers.tokens import is_option_letter

MAX_ANSWER_LENGTH = 2000


def matches_any(answer: str, golds: Sequence[str], question: str, algebra: Algebra) -> bool:
    if len(answer) > MAX_ANSWER_LENGTH or not (answer := canonical(answer)):
        return False
    alternatives = [canonical(each) for gold in golds if len(gold) <= MAX_ANSWER_LENGTH for each in meanings_of(gold)]
    if answer in alternatives:
        return True
    letters = [gold for gold in alternatives if is_option_letter(gold)]
    # Where the golds are a letter and its value, `(A) 36` must not be one guess at each.
    if letters and Marking(algebra, letters[0], question).settle_answer(answer).is_option:
        alternatives = letters
    return any(Marking(algebra, gold, question).equal(answer, gold) for gold in alternatives)


def exact_match(answer: str, golds: Sequence[str], question: str = "") -> bool | None:
    """The verdict of the exact rules alone; None where it takes algebra."""

    def no_algebra(answer: str, gold: str) -> bool:
        raise NotImplementedError

    try:
        return matches_any(answer, golds, question, no_algebra)
    except NotImplementedError:
        return None
