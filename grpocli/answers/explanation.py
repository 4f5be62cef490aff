"""Say why an answer differs from a gold, for --explain."""

from itertools import product

from grpocli.answers.canonical import canonical
from grpocli.answers.comparison import Algebra
from grpocli.answers.denial import DENIED
from grpocli.answers.equivalence import MAX_ANSWER_LENGTH
from grpocli.answers.marking import Marking
from grpocli.answers.reading import Value, readings
from grpocli.answers.sides import GOLD
from grpocli.answers.syntax import SIGNS, split
from grpocli.answers.tokens import NUMERAL
from grpocli.answers.vocabulary import words_of


def explain(answer: str, gold: str, question: str, algebra: Algebra) -> str:
    if len(answer) > MAX_ANSWER_LENGTH:
        return f"the answer has over {MAX_ANSWER_LENGTH:,} characters"
    if DENIED in answer:
        return "the text beside the value denies it, works on it or offers another"
    answer, gold = canonical(answer), canonical(gold)
    comparison = Marking(algebra, gold, question)
    answer_claim, gold_claim = comparison.settle_answer(answer), comparison.claim(gold, GOLD)
    signs = set(split(answer, SIGNS).separators)
    if signs and signs <= {"=", "\\approx"} and not answer_claim.value and not split(gold, SIGNS).separators:
        return "the answer is an equation yet to be solved, or a link in its chain does not hold"
    if not comparison.equal(answer, gold) and comparison.objection:
        return comparison.objection

    answer_values = readings(answer_claim.stated, comparison.answer_side)
    gold_values = readings(gold_claim.stated, GOLD)
    if gold_values and gold_values[-1].kind != NUMERAL:  # the gold is not in another base
        answer_values = [value for value in answer_values if value.kind != NUMERAL]
    if not answer_values and (words := set(words_of(answer)) - set(words_of(gold))):
        return f"the answer has words that may change its value, among: {', '.join(sorted(words))}"
    if not (answer_values and gold_values):
        return f"the {'gold' if answer_values else 'answer'} cannot be read as a value, and the texts differ"
    answer_kind, gold_kind = _kinds_to_contrast(answer_values, gold_values)
    if answer_kind == gold_kind:
        return f"each is {answer_kind}, and they differ"
    return f"the answer is {answer_kind}, and the gold {gold_kind}"


def _kinds_to_contrast(answer_values: list[Value], gold_values: list[Value]) -> tuple[str, str]:
    """The kinds of two readings of one type, if there are such. A text's later readings are its more usual ones."""
    for answer, gold in product(reversed(answer_values), reversed(gold_values)):
        if type(answer) is type(gold):
            return answer.kind, gold.kind
    return answer_values[-1].kind, gold_values[-1].kind
