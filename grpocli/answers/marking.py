"""Hold an answer to the form of its gold, as well as to its value."""

from grpocli.answers.claims import Claim, answer_side
from grpocli.answers.comparison import Algebra, Comparison
from grpocli.answers.copies import repeats_expression, repeats_relation
from grpocli.answers.expressions import parse
from grpocli.answers.rounding import printing_error
from grpocli.answers.sides import Side
from grpocli.answers.syntax import without_commas
from grpocli.answers.units import Quantity
from grpocli.answers.working import is_closed_form, steps_left

_UNWORKED = "the answer is yet to be worked out as far as the gold"
_COPIED = "the answer repeats the question, where the gold is in another form"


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
        if is_equal and repeats_relation(answer, gold, self._question, self._algebra):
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
