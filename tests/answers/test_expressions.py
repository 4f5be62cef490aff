"""The parser for written forms, against random trees whose value is known."""

import random
from fractions import Fraction
from math import prod

import pytest

from grpocli.answers.expressions import FRACTION, NEGATION, NUMBER, POWER, PRODUCT, SUM, TOO_DEEP, parse
from grpocli.answers.forms import form, pieces
from grpocli.answers.working import factor_count, is_closed_form, is_lone_number, steps_left

X = Fraction(37, 11)
SPELLINGS = {
    SUM: ["({} + {})", "[{}+{}]", "{{{} + {}}}"],
    PRODUCT: ["({} \\cdot {})", "({} \\times {})", "(({})({}))"],
    FRACTION: ["{{\\frac{{{}}}{{{}}}}}", "({} / {})"],
    NEGATION: ["(-{})"],
    POWER: ["({}^2)", "({}^{{2}})"],
}


def random_tree(rng, depth):
    if depth == 0:
        return rng.choice(["x", "2", "13", "0.25"])
    operation = rng.choice(list(SPELLINGS))
    return operation, [random_tree(rng, rng.randrange(depth)) for _ in range(1 + (operation not in (NEGATION, POWER)))]


def written(tree, rng):
    if isinstance(tree, str):
        return tree
    operation, operands = tree
    texts = [written(operand, rng) for operand in operands]
    return rng.choice(SPELLINGS[operation]).format(*(rng.sample(texts, 2) if operation in (SUM, PRODUCT) else texts))


def apply(operation, values):
    if operation in (SUM, PRODUCT):
        return sum(values) if operation == SUM else prod(values)
    if operation == FRACTION:
        return values[0] / values[1] if values[1] else Fraction(0)
    return -values[0] if operation == NEGATION else values[0] ** 2


def value_of_tree(tree):
    if isinstance(tree, str):
        return X if tree == "x" else Fraction(tree)
    return apply(tree[0], [value_of_tree(operand) for operand in tree[1]])


def value_of_node(node):
    if not node.operands:
        return node.value if node.operation == NUMBER else X
    return apply(node.operation, [value_of_node(operand) for operand in node.operands])


def test_a_parsed_formula_keeps_its_value_and_its_form_ignores_order_and_spelling():
    rng = random.Random(0)
    for _ in range(500):
        tree = random_tree(rng, 4)
        first, second = written(tree, rng), written(tree, rng)
        assert value_of_node(parse(first)) == value_of_tree(tree), first
        assert form(parse(first)) == form(parse(second)), (first, second)


@pytest.mark.parametrize(
    ("first", "second"), [("a - b", "b - a"), ("a/b", "b/a"), ("2^3", "3^2"), ("x(x + 1)", "x^2 + x"), ("10", "1")]
)
def test_other_ways_to_write_differ_in_form(first, second):
    assert form(parse(first)) != form(parse(second))


def test_any_text_is_parsed_and_judged():
    rng = random.Random(0)
    tokens = r"( ) [ ] { } | + - * / ^ _ ! , . 0 1 99 2.5 x i \frac \sqrt \binom \sin \gcd \lfloor \div \ ²".split()
    for _ in range(3000):
        tree = parse("".join(rng.choices(tokens, k=rng.randint(0, 12))))
        assert min(steps_left(tree), factor_count(tree), pieces(tree).total()) >= 0
        assert is_closed_form(tree) or not is_lone_number(tree)


@pytest.mark.parametrize("piece", ["(", "-", "2^", "1/", "\\sqrt", "\\sin", "\\frac", "2!"])
def test_deep_nesting_is_never_a_finished_answer(piece):
    tree = parse(piece * 1000 + "75" if piece != "2!" else "2" + "!" * 1000)
    assert (tree.operation, is_closed_form(tree), steps_left(tree)) == (TOO_DEEP, False, 1)
