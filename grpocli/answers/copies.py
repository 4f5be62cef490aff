"""Tell whether an answer that equals its gold only repeats the question.

Where the task is to factor, simplify or evaluate, the question's own formula equals the gold.
"""

from itertools import permutations
from typing import NamedTuple

from grpocli.answers.comparison import Algebra
from grpocli.answers.expressions import POWER, PRODUCT, SUM, Node, parse
from grpocli.answers.forms import form, pieces
from grpocli.answers.question import formulas_in, names_a_notation
from grpocli.answers.reals import read_relation
from grpocli.answers.syntax import is_expression, letters_of, without_commas
from grpocli.answers.working import factor_count, is_lone_number


class _Relation(NamedTuple):
    """The form of an equation or inequality, with its signs: side by side, and with all its terms on one side."""

    sides: tuple[str | Node, ...]
    terms: tuple[str | Node, ...]


def repeats_expression(answer: str, gold: str, question: str, algebra: Algebra) -> bool:
    """Whether the answer is an expression of the question, perhaps in disguise, and the gold is written otherwise."""
    answer_tree, gold_tree = parse(without_commas(answer)), parse(without_commas(gold))
    if not question or form(answer_tree) == form(gold_tree):
        return False
    if is_lone_number(answer_tree):  # 0.5 may be both given and the answer, unless the task is to rewrite it
        return names_a_notation(question) and any(form(parse(each)) == form(answer_tree) for each in _given(question))
    for given in _given(question):
        given_tree = parse(given)
        if form(given_tree) == form(answer_tree):
            return True
        if _is_nearer_to_given(answer_tree, gold_tree, given_tree) and _may_equal(given, gold) and algebra(given, gold):
            return True
    return False


def repeats_relation(answer: str, gold: str, question: str) -> bool:
    """The same for an equation or inequality, as where a line is to be put in another form."""
    stated, wanted = _relation(answer), _relation(gold)
    if not stated or (wanted and stated.sides == wanted.sides):
        return False
    given = [relation for formula in formulas_in(question) if (relation := _relation(formula))]
    only_moves_terms = wanted and stated.terms == wanted.terms  # then the sides alone tell a copy from the gold
    return any(each.sides == stated.sides or (each.terms == stated.terms and not only_moves_terms) for each in given)


def _given(question: str) -> list[str]:
    return [formula for formula in formulas_in(question) if is_expression(formula)]


def _is_nearer_to_given(answer: Node, gold: Node, given: Node) -> bool:
    """Whether the answer keeps what the gold did away with: all the given's pieces, its sums or its factors."""
    if form(given) == form(gold) or is_lone_number(given):
        return False
    is_padded = pieces(given) <= pieces(answer) and not pieces(given) <= pieces(gold)
    is_partly_factored = max(factor_count(given), factor_count(answer)) < factor_count(gold)
    is_to_be_expanded = gold.operation == SUM and given.operation in (PRODUCT, POWER) and factor_count(given) > 1
    return is_padded or is_partly_factored or (is_to_be_expanded and factor_count(answer) > 1)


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
