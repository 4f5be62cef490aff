"""Hold an answer to the form of its gold, as well as to its value."""

import re

from grpocli.answers.claims import Claim, answer_side
from grpocli.answers.comparison import Algebra, Comparison
from grpocli.answers.copies import repeats_expression, repeats_relation
from grpocli.answers.expressions import parse
from grpocli.answers.question import order_asked_in
from grpocli.answers.rounding import printing_error, single_precision
from grpocli.answers.sides import Side
from grpocli.answers.syntax import SIGNS, enclosed, items_of, split, without_commas
from grpocli.answers.units import Quantity, split_unit
from grpocli.answers.working import is_closed_form, steps_left

_UNWORKED = "the answer is yet to be worked out as far as the gold"
_COPIED = "the answer repeats the question, where the gold is in another form"
_OUT_OF_ORDER = "the list is not in the order that the question asks for"
_OPENING_NAME = re.compile(r"^([A-Za-z]) ?= ?")  # the x = of x = 1
_NAME_OR_DOUBLE_SIGN = re.compile(rf"{SIGNS}|:|\\pm|\\mp")  # x = 1, Mean: 4 or \pm 3


class Marking(Comparison):
    """A comparison that also asks how each value is written: worked out as far as the gold's, and not copied."""

    def __init__(self, algebra: Algebra, gold: str, question: str) -> None:
        super().__init__(algebra, answer_side(gold, question))
        self._question = question
        self._values = Comparison(algebra, self.answer_side)
        self.objection = ""  # to the way that a value is written, for --explain

    def claim(self, text: str, side: Side) -> Claim:
        return self._values.claim(text, side)  # the links of a chain need only be equal

    def settle_answer(self, answer: str) -> Claim:
        return self.claim(answer, self.answer_side)

    def same_claim(self, answer: Claim, gold: Claim) -> bool:
        """In a chain, one finished form is enough, as in `48 + 27 = 75`. The first form still gives the value."""
        if super().same_claim(answer, gold):
            return True
        is_finished = any(self.equal(link, gold.stated) for link in answer.links)
        return is_finished and self._values.same_claim(answer, gold)

    def _same_statement(self, answer: str, gold: str) -> bool:
        is_equal = super()._same_statement(answer, gold)
        if (order := order_asked_in(self._question)) and (wanted := _plain_list(gold)):
            return self._same_sequence(answer, wanted, order, is_equal=is_equal)
        if is_equal and repeats_relation(answer, gold, self._question, self._algebra):
            return self._refuse(_COPIED)
        return is_equal

    def _same_sequence(self, answer: str, wanted: list[str], order: str, *, is_equal: bool) -> bool:
        """Where the question asks for an order, a list must have the gold's, and may be written as `2 < 5 < 9`."""
        terms, signs = split(answer, SIGNS)
        if set(signs) == {order}:
            return len(terms) == len(wanted) and all(map(self.equal, terms, wanted))
        stated = _plain_list(enclosed(answer).inside)
        if is_equal and stated and not all(map(self.equal, stated, wanted)):
            return self._refuse(_OUT_OF_ORDER)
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


def _plain_list(text: str) -> list[str]:
    """The items of a list that only their places tell apart. It is empty for `x = 1, y = 2` or any other text."""
    items = items_of(text)
    if len({named[1] for named in map(_OPENING_NAME.match, items) if named}) == 1:  # x = 1, x = 2
        items = [_OPENING_NAME.sub("", item) for item in items]
    is_plain = len(items) > 1 and not any(map(_NAME_OR_DOUBLE_SIGN.search, items))
    has_own_units = len({split_unit(item).units for item in items}) > 1  # 3 \text{ cats}, 4 \text{ dogs}
    return items if is_plain and not has_own_units and split_unit(text).number is None else []


def _is_worked_out(answer: Quantity, gold: Quantity) -> bool:
    is_compound_fraction = answer.amount.count("\\frac") + answer.amount.count("/") > 1
    if answer.number is not None and not is_compound_fraction:
        return True
    answer_tree = parse(without_commas(answer.amount))
    is_converted = gold.is_in_degrees and answer.is_in_radians
    if gold.number is not None and not is_converted and not (printing_error(gold) or single_precision(gold)):
        return is_closed_form(answer_tree)
    return steps_left(answer_tree) <= steps_left(parse(without_commas(gold.amount)))
