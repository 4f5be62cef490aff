"""Decide whether an answer is right: settle what it and the gold claim, then compare the readings of one type."""

import re
from collections.abc import Sequence
from fractions import Fraction
from itertools import product

from grpocli.answers.canonical import canonical
from grpocli.answers.claims import Claim, answer_side, settle
from grpocli.answers.clauses import domains_agree
from grpocli.answers.copies import Algebra, repeats_expression, repeats_relation
from grpocli.answers.expressions import parse
from grpocli.answers.names import is_constant
from grpocli.answers.normalise import compact
from grpocli.answers.plain_text import meanings_of
from grpocli.answers.reading import Items, Value, readings
from grpocli.answers.reals import Interval
from grpocli.answers.renaming import in_golds_letters
from grpocli.answers.rounding import is_long_decimal, printing_error
from grpocli.answers.sides import GOLD, Side
from grpocli.answers.syntax import VARIABLE, letters_of, without_commas
from grpocli.answers.tokens import Token, is_option_letter
from grpocli.answers.units import Quantity
from grpocli.answers.working import is_closed_form, steps_left

MAX_ANSWER_LENGTH = 2000
_DEEPEST = 12  # values within values
_UNWORKED = "the answer is yet to be worked out as far as the gold"
_COPIED = "the answer repeats the question, where the gold is in another form"


def matches_any(answer: str, golds: Sequence[str], question: str, algebra: Algebra) -> bool:
    if len(answer) > MAX_ANSWER_LENGTH or not (answer := canonical(answer)):
        return False
    alternatives = [canonical(each) for gold in golds if len(gold) <= MAX_ANSWER_LENGTH for each in meanings_of(gold)]
    if answer in alternatives:
        return True
    markings = {gold: Marking(algebra, answer_side(gold, question), question) for gold in alternatives}
    letters = [gold for gold in markings if is_option_letter(gold)]
    # Where the golds are a letter and its value, `(A) 36` must not be one guess at each.
    if letters and markings[letters[0]].claim(answer, markings[letters[0]].answer_side).is_option:
        markings = {gold: markings[gold] for gold in letters}
    return any(marking.equal(answer, gold) for gold, marking in markings.items())


def exact_match(answer: str, golds: Sequence[str], question: str = "") -> bool | None:
    """The verdict of the exact rules alone; None where it takes algebra."""

    def no_algebra(answer: str, gold: str) -> bool:
        raise NotImplementedError

    try:
        return matches_any(answer, golds, question, no_algebra)
    except NotImplementedError:
        return None


class Comparison:
    """Compares the value of an answer with a gold's, and in turn the values within them."""

    def __init__(self, algebra: Algebra, side: Side) -> None:
        self._algebra, self.answer_side = algebra, side
        self._claims: dict[tuple[str, Side], Claim] = {}
        self._depth = 0

    def claim(self, text: str, side: Side) -> Claim:
        if (text, side) not in self._claims:
            self._claims[text, side] = settle(text, self.equal, side)
        return self._claims[text, side]

    def equal(self, answer: str, gold: str) -> bool:
        if compact(answer) == compact(gold):
            return True
        if answer.isdecimal() and gold.isdecimal():
            return int(answer) == int(gold)
        if self._depth == _DEEPEST:
            return False
        self._depth += 1
        gold_claim = self.claim(gold, GOLD)
        answer_claim = in_golds_letters(self.claim(answer, self.answer_side), gold_claim)
        is_equal = self._same_claim(answer_claim, gold_claim)
        self._depth -= 1
        return is_equal

    def _same_claim(self, answer: Claim, gold: Claim) -> bool:
        if not domains_agree(answer.statement, answer.clause, gold.statement, gold.clause):
            return False
        has_golds_name = bool(answer.name) and answer.name == gold.name
        if not has_golds_name:
            if self._same_statement(answer.statement, gold.statement):
                return True
            names_differ = answer.name and gold.name
            if names_differ or not (answer.value or gold.value):
                return False
            if answer.is_option and is_option_letter(gold.stated):
                return False  # only the answer's letter may match a letter, whatever its words come to
        if any(self.equal(answer.stated, form) for form in (gold.stated, *gold.links)):
            return True
        return bool(answer.rounded) and is_long_decimal(gold.stated) and self.equal(answer.rounded, gold.stated)

    def _same_statement(self, answer: str, gold: str) -> bool:
        if compact(answer) == compact(gold):
            return True
        pairs = product(readings(answer, self.answer_side), readings(gold, GOLD))
        return any(self._same_value(answer_value, gold_value) for answer_value, gold_value in pairs)

    def _same_value(self, answer: Value | Interval | str, gold: Value | Interval | str) -> bool:
        match answer, gold:
            case Token(), Token():
                return answer.kind == gold.kind and bool(answer.meanings & gold.meanings)
            case Quantity(), Quantity():
                return self._same_quantity(answer, gold)
            case Interval(), Interval():
                is_alike = answer.brackets == gold.brackets and len({answer.variable, gold.variable} - {""}) < 2
                return is_alike and self.equal(answer.low, gold.low) and self.equal(answer.high, gold.high)
            case Items(), Items() if (answer.kind, answer.signs) == (gold.kind, gold.signs):
                return self._same_items(answer, gold) or (len(answer.signs) == 1 and self._same_relation(answer, gold))
            case str(), str():
                return self.equal(answer, gold)
        return False

    def _same_quantity(self, answer: Quantity, gold: Quantity) -> bool:
        answer_formula, gold_formula = answer.formula, gold.formula
        if answer.is_in_degrees and gold.is_in_radians:
            answer_formula = answer.formula_in_radians
        elif gold.is_in_degrees and answer.is_in_radians:
            gold_formula = gold.formula_in_radians
        elif answer.conflicts_with(gold):
            return False
        if (error := printing_error(gold)) and self._is_within(answer, gold, error):
            return True
        if answer.number is not None and gold.number is not None:
            # 37% answers both "what percentage?" (37) and "what share?" (0.37).
            return answer.number == gold.number or answer.number * answer.share == gold.number * gold.share
        return compact(answer_formula) == compact(gold_formula) or self._algebra(answer_formula, gold_formula)

    def _is_within(self, answer: Quantity, gold: Quantity, error: Fraction) -> bool:
        if answer.number is not None and gold.number is not None:
            return abs(answer.number - gold.number) <= error
        if not is_constant(answer.amount):
            return False
        width = 2 * error
        offset = f"(({answer.formula}) - ({gold.formula})) \\cdot \\frac{{{width.denominator}}}{{{width.numerator}}}"
        return self._algebra(f"\\lfloor {offset} + 0.5 \\rfloor", "0")

    def _same_items(self, answer: Items, gold: Items) -> bool:
        """Whether each item has a partner of its own, which in an ordered value is the one in its place."""
        if len(answer.items) != len(gold.items):
            return False
        if answer.is_ordered:
            return all(map(self._same_value, answer.items, gold.items))
        unmatched = list(answer.items)
        for item in gold.items:
            candidates = [item] if item in unmatched else unmatched
            partner = next((candidate for candidate in candidates if self._same_value(candidate, item)), None)
            if partner is None:
                return False
            unmatched.remove(partner)
        return True

    def _same_relation(self, answer: Items, gold: Items) -> bool:
        """Whether one equation or inequality is the other rearranged."""
        has_one_letter = len(letters_of(" ".join(gold.items))) < 2
        if has_one_letter and any(re.fullmatch(VARIABLE, part) for part in gold.items):
            return False  # 3x = 21 is still the question, where the gold is x = 7
        sign = f" {answer.signs[0]} "
        return all(map(self._is_formula, answer.items)) and self._algebra(
            sign.join(answer.items), sign.join(gold.items)
        )

    def _is_formula(self, text: str) -> bool:
        return any(isinstance(value, Quantity) for value in readings(text, self.answer_side))


class Marking(Comparison):
    """A comparison that also asks how each value is written: worked out as far as the gold's, and not copied."""

    def __init__(self, algebra: Algebra, side: Side, question: str) -> None:
        super().__init__(algebra, side)
        self._question = question
        self._values = Comparison(algebra, side)
        self.objection = ""  # to the way that a value is written, for --explain

    def claim(self, text: str, side: Side) -> Claim:
        return self._values.claim(text, side)  # the links of a chain need only be equal

    def _same_claim(self, answer: Claim, gold: Claim) -> bool:
        """In a chain, one finished form is enough, as in `48 + 27 = 75`. The first form still gives the value."""
        if super()._same_claim(answer, gold):
            return True
        is_finished = any(self.equal(link, gold.stated) for link in answer.links)
        return is_finished and self._values._same_claim(answer, gold)

    def _same_statement(self, answer: str, gold: str) -> bool:
        is_equal = super()._same_statement(answer, gold)
        if is_equal and repeats_relation(answer, gold, self._question):
            return self._refuse(_COPIED)
        return is_equal

    def _same_quantity(self, answer: Quantity, gold: Quantity) -> bool:
        if not _is_worked_out(answer, gold):
            return self._refuse(_UNWORKED)
        is_equal = super()._same_quantity(answer, gold)
        if is_equal and repeats_expression(answer.amount, gold.amount, self._question, self._algebra):
            return self._refuse(_COPIED)
        return is_equal

    def _refuse(self, objection: str) -> bool:
        self.objection = objection
        return False


def _is_worked_out(answer: Quantity, gold: Quantity) -> bool:
    is_compound_fraction = answer.amount.count("\\frac") + answer.amount.count("/") > 1
    if answer.number is not None and not is_compound_fraction:
        return True
    answer_tree = parse(without_commas(answer.amount))
    is_converted = gold.is_in_degrees and answer.is_in_radians
    if gold.number is not None and not is_converted and not printing_error(gold):
        return is_closed_form(answer_tree)
    return steps_left(answer_tree) <= steps_left(parse(without_commas(gold.amount)))
