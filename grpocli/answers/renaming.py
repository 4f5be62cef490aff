"""Give an answer the gold's letters where the choice of letter is free: `f(t) = t + k` is `f(x) = x + c`."""

import re

from grpocli.answers.claims import Claim
from grpocli.answers.clauses import declared_in
from grpocli.answers.syntax import letters_of

_FUNCTION_NAME = re.compile(r"\w\(")  # the start of f(x)
_ARGUMENTS = re.compile(r"^\w\(([a-z,]+)\)")  # the x,t of u(x,t)
_COMMAND_OR_LETTER = re.compile(r"\\[A-Za-z]+|[A-Za-z]")  # \pi or k
_FAMILY_CONSTANTS = set("abcdkCK")  # the usual letters for the constant in a family such as f(x) = cx


def in_golds_letters(answer: Claim, gold: Claim) -> Claim:
    """The answer with the gold's names for a function's argument, a free constant or the whole number in kπ."""
    answer_letters, gold_letters = letters_of(answer.statement), letters_of(gold.statement)
    only_in_answer = [letter for letter in answer_letters if letter not in gold_letters]
    only_in_gold = [letter for letter in gold_letters if letter not in answer_letters]
    if len(only_in_answer) != len(only_in_gold):
        return answer
    new_names = dict(zip(only_in_answer, only_in_gold, strict=True))
    if not new_names or not all(_may_rename(old, new, answer, gold) for old, new in new_names.items()):
        return answer

    def renamed(text: str) -> str:
        return _COMMAND_OR_LETTER.sub(lambda letter: new_names.get(letter[0], letter[0]), text)

    return answer._replace(
        statement=renamed(answer.statement),
        name=renamed(answer.name),
        value=renamed(answer.value),
        clause=renamed(answer.clause),
    )


def _may_rename(old: str, new: str, answer: Claim, gold: Claim) -> bool:
    if _FUNCTION_NAME.match(gold.name) and {old, new} <= _FAMILY_CONSTANTS:
        # In a family of functions, one side's word that a constant is free is enough.
        return _is_free(old, answer) or _is_free(new, gold)
    return _is_free(old, answer) and _is_free(new, gold)


def _is_free(letter: str, claim: Claim) -> bool:
    arguments = "".join(_ARGUMENTS.findall(claim.name))
    is_added_last = re.search(rf"x.*\+ ?{letter}$", claim.statement)  # as in x^2 + C
    is_constant = letter in "cCkK" and bool(arguments or is_added_last)
    is_multiple_of_pi = letter in "kn" and "\\pi" in claim.statement
    return is_constant or is_multiple_of_pi or letter in arguments or letter in declared_in(claim.clause)
