"""Judge how far an expression is worked out. Paid for less than the gold, a model learns to leave the work undone."""

from fractions import Fraction
from math import comb, factorial, isqrt

from grpocli.answers.expressions import (
    BINOMIAL,
    DIVISION,
    FACTORIAL,
    FRACTION,
    NEGATION,
    NUMBER,
    POWER,
    PRODUCT,
    ROOT,
    SELECTIONS,
    SUM,
    TOO_DEEP,
    Node,
    has_no_variable,
    unsigned,
)
from grpocli.answers.forms import form

_LARGE = 1000  # from here on, a power or a factorial is a usual way to write a number
_LARGEST_WORKED_OUT = 64  # exponent or factorial; with any more the value is plainly large
_ARITHMETIC = {SUM, NEGATION, PRODUCT, FRACTION, DIVISION}
_CALCULUS = {"\\sum", "\\prod", "\\int", "\\lim"}
_NAMED_VALUES = {ROOT, *(f"\\{name}" for name in "log ln lg sin cos tan cot sec csc Gamma".split())}


def is_closed_form(node: Node) -> bool:
    """Whether it may stand for a gold that is one number, as `2^{10} - 1` may, and `48 + 27` and `|75|` may not."""
    node = unsigned(node)
    if node.operation in _NAMED_VALUES:  # \log_2 8 or \sin 30^\circ
        return has_no_variable(node) and not any(map(_has_arithmetic, node.operands))
    shorthands, numbers = _shorthands_and_numbers(node)
    may_cancel = shorthands > 1 and numbers > 1 and not _is_factorisation(node)  # 48 · 2^{10} / 2^{10} + 27
    return not may_cancel and _size(node) is not None


def steps_left(node: Node) -> int:
    """How many steps of plain arithmetic or calculus remain, anywhere in an expression."""
    return sum(map(_own_steps, node.walk()))


def factor_count(node: Node) -> int:
    """How many factors with a letter it is a product of, where a power counts as often as it says."""
    node = unsigned(node)
    if node.operation == PRODUCT:
        return sum(map(factor_count, node.operands))
    if node.operation == FRACTION:
        return factor_count(node.operands[0])
    if node.operation == POWER and (exponent := _plain_number(node.operands[1])) and exponent > 1:
        return int(exponent) * factor_count(node.operands[0])
    return 0 if has_no_variable(node) else 1


def like_terms(node: Node) -> int:
    """How many terms, anywhere in an expression, could be gathered into another, as in `4x + x`."""
    sums = [each.operands for each in node.walk() if each.operation == SUM]
    return sum(len(terms) - len(set(map(_irrational_factors, terms))) for terms in sums)


def has_brackets_to_expand(node: Node) -> bool:
    """Whether a sum is multiplied by something with a letter, as in `x(x + 5) + 4`."""
    products = [each for each in node.walk() if each.operation in (PRODUCT, POWER) and factor_count(each) > 1]
    return any(unsigned(factor).operation == SUM for product in products for factor in product.operands)


def divides_by_a_letter(node: Node) -> bool:
    return not all(map(has_no_variable, _divisors(node)))


def has_root_to_simplify(node: Node) -> bool:
    """Whether it divides by a root of a number, or has one of a fraction or of a multiple of a square, as `√18` is."""
    if any(_square_roots(divisor) for divisor in _divisors(node)):
        return True
    return any(radicand.denominator > 1 or _has_square_factor(int(radicand)) for radicand in _square_roots(node))


def _divisors(node: Node) -> list[Node]:
    """Each denominator, and each power with a negative exponent."""
    fractions = [each for each in node.walk() if each.operation in (FRACTION, DIVISION)]
    powers = [each for each in node.walk() if each.operation == POWER and (_plain_number(each.operands[1]) or 0) < 0]
    return [fraction.operands[1] for fraction in fractions] + powers


def _square_roots(node: Node) -> list[Fraction]:
    """Each number that it takes the square root of, with a root sign or with a half in the exponent."""
    radicands = []
    for each in node.walk():
        if each.operation in (ROOT, POWER):
            radicand, degree = map(_plain_number, each.operands)
            if radicand and degree and (degree if each.operation == ROOT else degree.denominator) == 2:
                radicands.append(radicand)
    return radicands


def _has_square_factor(number: int) -> bool:
    return any(number % root**2 == 0 for root in range(2, min(isqrt(abs(number)) + 1, _LARGE)))


def is_lone_number(node: Node) -> bool:
    """Whether it is a decimal, or a fraction in its lowest terms."""
    node = unsigned(node)
    value = _plain_number(node)
    if value is None or node.operation == NUMBER:
        return value is not None
    return value.denominator > 1 and unsigned(node.operands[1]).value == value.denominator


def _plain_number(node: Node) -> Fraction | None:
    """The value of a number or of a fraction of two, with any sign."""
    if node.operation == NEGATION:
        value = _plain_number(node.operands[0])
        return None if value is None else -value
    if node.operation == FRACTION and all(unsigned(each).operation == NUMBER for each in node.operands):
        top, bottom = map(_plain_number, node.operands)
        return top / bottom if top is not None and bottom else None
    return node.value if node.operation == NUMBER else None


def _has_arithmetic(argument: Node) -> bool:
    return steps_left(argument) > 0 or any(each.operation in (SUM, *_NAMED_VALUES) for each in argument.walk())


def _shorthand_size(node: Node) -> Fraction | None:
    """About how large a power, factorial or binomial of numbers is. None for one that shortens nothing, as `75^1`."""
    if node.operation not in (POWER, FACTORIAL, BINOMIAL):
        return None
    if node.operation == POWER and (tower := _shorthand_size(node.operands[1])):
        node = Node(POWER, (node.operands[0], Node(NUMBER, text=str(_capped(tower)))))
    values = [value for operand in node.operands if (value := _plain_number(operand)) is not None]
    if len(values) < len(node.operands) or (first := abs(values[0])) in (0, 1):
        return None
    if node.operation == POWER:
        return None if values[1] in (0, 1) else max(first, 1 / first) ** _capped(abs(values[1]))
    if node.operation == FACTORIAL:
        return Fraction(factorial(_capped(first))) if first > 2 else None
    chosen = _capped(min(values[1], first - values[1]))
    return Fraction(comb(int(first), chosen)) if chosen > 1 else None


def _capped(count: Fraction) -> int:
    return min(int(count), _LARGEST_WORKED_OUT)


def _size(node: Node) -> Fraction | None:
    """The largest shorthand in a closed form, which is 0 for a plain number. None if it is no closed form."""
    if _plain_number(node) is not None:
        return Fraction(0)
    if node.operation not in (SUM, NEGATION, PRODUCT, FRACTION):
        return _shorthand_size(node)
    sizes = [size for operand in node.operands if (size := _size(operand)) is not None]
    if len(sizes) < len(node.operands) or not any(sizes):
        return None
    plain = [abs(value) for operand in node.operands if (value := _plain_number(operand)) is not None]
    if node.operation == SUM:
        is_off_by_one = len(sizes) == 2 and plain == [1]
        is_closed = is_off_by_one or (max(sizes) >= _LARGE and len(plain) < 2)
    else:
        is_closed = len(plain) < 2 or _is_factorisation(node)
    return max(sizes) if is_closed else None


def _shorthands_and_numbers(node: Node) -> tuple[int, int]:
    """How many shorthands arithmetic joins, and how many plain numbers other than 1."""
    if (value := _plain_number(node)) is not None:
        return 0, int(abs(value) != 1)
    if node.operation not in _ARITHMETIC:
        return 1, 0
    counts = [_shorthands_and_numbers(operand) for operand in node.operands]
    return sum(shorthands for shorthands, _ in counts), sum(numbers for _, numbers in counts)


def _is_factorisation(node: Node) -> bool:
    """Whether it is a product of distinct primes and their powers, as `2^3 · 3 · 5` is."""
    bases = [_plain_number(each.operands[0] if each.operation == POWER else each) for each in node.operands]
    return node.operation == PRODUCT and len(set(bases)) == len(bases) and all(map(_has_no_small_factor, bases))


def _has_no_small_factor(value: Fraction | None) -> bool:
    if value is None or value.denominator > 1 or value < 2:
        return False
    return all(value % divisor for divisor in range(2, min(int(value), _LARGE)))


def _is_rational(node: Node) -> bool:
    """Whether it is built from numbers by arithmetic alone, with no power so large that it is usual to leave it."""
    if node.operation in (POWER, FACTORIAL, BINOMIAL):
        are_whole = all((value := _plain_number(each)) is not None and value % 1 == 0 for each in node.operands)
        return are_whole and (_shorthand_size(node) or 0) < _LARGE
    is_arithmetic = node.operation in _ARITHMETIC or node.operation in SELECTIONS
    return node.operation == NUMBER or (is_arithmetic and all(map(_is_rational, node.operands)))


def _own_steps(node: Node) -> int:
    """The steps that this node's own operation leaves to do."""
    if node.operation == SUM:  # like terms, as in 48 + 27 + x or 2π + 3π
        kinds = [_irrational_factors(term) for term in node.operands if has_no_variable(term)]
        return len(kinds) - len(set(kinds))
    if node.operation == PRODUCT:  # 6 · 7π or (3 + 2i)(1 - 4i)
        numbers = sum(_plain_number(factor) is not None for factor in node.operands)
        return max(0, numbers - 1) + max(0, sum(map(_is_complex_sum, node.operands)) - 1)
    return int(_is_a_step(node))


def _is_a_step(node: Node) -> bool:
    if node.operation in SELECTIONS:  # |1 + i|
        return has_no_variable(node)
    if node.operation in (DIVISION, FACTORIAL, BINOMIAL):
        return _is_rational(node)
    if node.operation == ROOT:  # √25
        radicand, index = map(_plain_number, node.operands)
        return index == 2 and radicand is not None and radicand >= 0 and isqrt(int(radicand)) ** 2 == radicand
    if node.operation == POWER:  # 5^2 or (1 + i)^2, but not the 10^2 of scientific notation
        base = node.operands[0]
        return (_is_rational(node) and _plain_number(base) != 10) or (_is_complex_sum(base) and has_no_variable(node))
    if node.operation == FRACTION:  # d/dx or 5/(2 - i)
        return _is_derivative(node) or (_is_complex_sum(node.operands[1]) and has_no_variable(node))
    return node.operation in _CALCULUS or node.operation == TOO_DEEP


def _is_derivative(fraction: Node) -> bool:
    top, bottom = ([each.text or each.operation for each in part.walk()] for part in fraction.operands)
    return "\\partial" in bottom or (bottom[:2] == [PRODUCT, "d"] and "d" in top[:2])


def _irrational_factors(term: Node) -> tuple[Node, ...]:
    """What is left of a term without its coefficient."""
    if _is_rational(term):
        return ()
    if term.operation in (NEGATION, PRODUCT):
        return tuple(sorted(factor for operand in term.operands for factor in _irrational_factors(operand)))
    if term.operation == FRACTION and _is_rational(term.operands[1]):
        return _irrational_factors(term.operands[0])
    return (form(term),)


def _is_complex_sum(node: Node) -> bool:
    node = unsigned(node)
    return node.operation == SUM and has_no_variable(node) and any(each.text == "i" for each in node.walk())
