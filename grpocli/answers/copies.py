"""Tell whether an answer that equals its gold only repeats the question.

Where the task is to factor, simplify or evaluate, the question's own formula equals the gold.
"""

from itertools import permutations
from typing import NamedTuple

from grpocli.answers.comparison import Algebra
from grpocli.answers.expressions import POWER, PRODUCT, SUM, SYMBOL, Node, has_no_variable, parse
from grpocli.answers.forms import form, pieces
from grpocli.answers.normalise import compact
from grpocli.answers.numbers import is_scientific
from grpocli.answers.question import asks_to_choose, formulas_in, names_a_notation
from grpocli.answers.reals import read_relation
from grpocli.answers.syntax import is_expression, letters_of, without_commas
from grpocli.answers.vocabulary import NUMBER_WORDS
from grpocli.answers.working import (
    divides_by_a_letter,
    factor_count,
    has_brackets_to_expand,
    has_root_to_simplify,
    is_lone_number,
    like_terms,
)


class _Relation(NamedTuple):
    """The form of an equation or inequality, with its signs: side by side, and with all its terms on one side."""

    sides: tuple[str | Node, ...]
    terms: tuple[str | Node, ...]


def repeats_expression(answer: str, gold: str, question: str, algebra: Algebra) -> bool:
    """Whether the answer is an expression of the question, perhaps in disguise, and the gold is written otherwise."""
    answer_tree, gold_tree = parse(without_commas(answer)), parse(without_commas(gold))
    is_in_words = answer.lower() in NUMBER_WORDS  # the question's "two" is no product of three letters
    if not question or is_in_words or form(answer_tree) == form(gold_tree):
        return False
    is_given = any(form(parse(each)) == form(answer_tree) for each in _given(question))
    if is_given and has_no_variable(answer_tree) and asks_to_choose(question):
        return False
    if is_lone_number(answer_tree):  # 0.5 may be both given and the answer, unless the task is to rewrite it
        return is_given and names_a_notation(question)
    if is_given or is_scientific(compact(answer)):
        return is_given
    for given in _given(question):
        given_tree = parse(given)
        if _is_nearer_to_given(answer_tree, gold_tree, given_tree) and _may_equal(given, gold) and algebra(given, gold):
            return True
    return False


def repeats_relation(answer: str, gold: str, question: str, algebra: Algebra) -> bool:
    """The same for an equation or inequality, as where a line is to be put in another form."""
    stated, wanted = _relation(answer), _relation(gold)
    if not stated or (wanted and stated.sides == wanted.sides):
        return False
    given = [relation for formula in formulas_in(question) if (relation := _relation(formula))]
    only_moves_terms = wanted and stated.terms == wanted.terms  # then the sides alone tell a copy from the gold
    if any(each.sides == stated.sides or (each.terms == stated.terms and not only_moves_terms) for each in given):
        return True
    if not _subjects(gold) or _subjects(gold) & _subjects(answer):
        return False
    # The gold is solved for a letter and the answer is not, which is the whole task if the question gave the relation.
    unsolved = [each for each in formulas_in(question) if _relation(each) and not _subjects(each) & _subjects(gold)]
    return any(set(letters_of(each)) == set(letters_of(gold)) and algebra(each, gold) for each in unsolved)


def _subjects(relation: str) -> set[str]:
    """The letters that stand alone on a side, as the y of `y = 5 - 2x` does."""
    return {side for side in read_relation(relation).parts if parse(side).operation == SYMBOL}


def _given(question: str) -> list[str]:
    return [formula for formula in formulas_in(question) if is_expression(formula)]


def _is_nearer_to_given(answer: Node, gold: Node, given: Node) -> bool:
    """Whether the answer keeps what the gold did away with: all the given's pieces, or some of the work on it."""
    if form(given) == form(gold) or is_lone_number(given):
        return False
    is_padded = pieces(given) <= pieces(answer) and not pieces(given) <= pieces(gold)
    is_partly_factored = max(factor_count(given), factor_count(answer)) < factor_count(gold)
    is_to_be_expanded = gold.operation == SUM and given.operation in (PRODUCT, POWER) and factor_count(given) > 1
    is_unexpanded = factor_count(answer) > 1 or (has_brackets_to_expand(answer) and not has_brackets_to_expand(gold))
    is_unevaluated = is_lone_number(gold) and has_no_variable(given)  # 4^5, where the task is to evaluate 2^{10}
    is_unsimplified = like_terms(answer) > like_terms(gold) or any(
        has_work(given) and has_work(answer) and not has_work(gold)
        for has_work in (divides_by_a_letter, has_root_to_simplify)
    )
    return is_padded or is_partly_factored or (is_to_be_expanded and is_unexpanded) or is_unevaluated or is_unsimplified


def _may_equal(given: str, gold: str) -> bool:
    """A quick test that spares algebra most of a question's formulas."""
    return set(letters_of(gold)) <= set(letters_of(given))


def _relation(text: str) -> _Relation | None:
    sides, signs = read_relation(text)
    if not sides:
        return None
    forms = [form(parse(side)) for side in sides]
    differences = [form(parse(f"({first}) - ({second})")) for first, second in permutations(sides[:2])]
    if set(signs) <= {"=", "\\ne"}:  # either side may come first
        forms, differences = sorted(forms), sorted(differences)
    return _Relation(sides=(*signs, *forms), terms=(*signs, *differences, *forms[2:]))
