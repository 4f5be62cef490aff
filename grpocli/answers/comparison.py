"""Compare values: settle what an answer and a gold claim, then compare their readings of one type."""

import re
from collections.abc import Callable
from fractions import Fraction
from itertools import product

from grpocli.answers.claims import Claim, settle
from grpocli.answers.clauses import domains_agree
from grpocli.answers.names import is_constant
from grpocli.answers.normalise import compact, unwrap_text
from grpocli.answers.reading import Items, Value, readings
from grpocli.answers.reals import Interval
from grpocli.answers.renaming import in_golds_letters
from grpocli.answers.rounding import has_figures_of_its_own, is_long_decimal, printing_error, single_precision
from grpocli.answers.sides import GOLD, Side
from grpocli.answers.syntax import VARIABLE, letters_of
from grpocli.answers.tokens import Token, is_option_letter
from grpocli.answers.units import Quantity
from grpocli.answers.vocabulary import words_of

Algebra = Callable[[str, str], bool]  # (answer, gold), both normalised

_DEEPEST = 12  # values within values
_FEWEST_WORDS_IN_A_SENTENCE = 3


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
        if _is_same_sentence(answer, gold):
            return True
        if answer.isdecimal() and gold.isdecimal():
            return int(answer) == int(gold)
        if self._depth == _DEEPEST:
            return False
        self._depth += 1
        gold_claim = self.claim(gold, GOLD)
        answer_claim = in_golds_letters(self.claim(answer, self.answer_side), gold_claim)
        is_equal = self.same_claim(answer_claim, gold_claim)
        self._depth -= 1
        return is_equal

    def same_claim(self, answer: Claim, gold: Claim) -> bool:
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
        if gold.number and (error := printing_error(gold)) and self._is_within(answer, gold.number, error):
            return True
        single = None if has_figures_of_its_own(answer) else single_precision(gold)
        if single and self._is_within(answer, single.value, single.error):
            return True
        if answer.number is not None and gold.number is not None:
            # 37% answers both "what percentage?" (37) and "what share?" (0.37).
            return answer.number == gold.number or answer.number * answer.share == gold.number * gold.share
        return compact(answer_formula) == compact(gold_formula) or self._algebra(answer_formula, gold_formula)

    def _is_within(self, answer: Quantity, value: Fraction, error: Fraction) -> bool:
        if answer.number is not None:
            return abs(answer.number - value) <= error
        if not is_constant(answer.amount):
            return False
        width = 2 * error
        centre = f"\\frac{{{value.numerator}}}{{{value.denominator}}}"
        offset = f"(({answer.formula}) - ({centre})) \\cdot \\frac{{{width.denominator}}}{{{width.numerator}}}"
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


def _is_same_sentence(answer: str, gold: str) -> bool:
    """Whether they are the same words, and differ only in what is set as text and in a full stop."""
    sentence = unwrap_text(gold)
    is_sentence = len(words_of(sentence)) >= _FEWEST_WORDS_IN_A_SENTENCE
    return is_sentence and compact(unwrap_text(answer)).rstrip(".") == compact(sentence).rstrip(".")
