"""Say why an answer differs from a gold, for --explain."""

from grpocli.answers.claims import canonical
from grpocli.answers.denial import DENIED
from grpocli.answers.equivalence import MAX_ANSWER_LENGTH, Algebra, Comparison
from grpocli.answers.syntax import SIGNS, split
from grpocli.answers.vocabulary import words_of


def explain(answer: str, gold: str, algebra: Algebra) -> str:
    if len(answer) > MAX_ANSWER_LENGTH:
        return f"the answer has over {MAX_ANSWER_LENGTH:,} characters"
    if DENIED in answer:
        return "the text beside the value denies it, works on it or offers another"
    answer, gold = canonical(answer), canonical(gold)
    comparison = Comparison(algebra, answer, gold)
    claims = {False: comparison.settle(answer, False), True: comparison.settle(gold, True)}
    ours, theirs = (comparison.read(claim.value or claim.statement, is_gold) for is_gold, claim in claims.items())
    signs = set(split(answer, SIGNS)[1])
    if signs and signs <= {"=", "\\approx"} and not claims[False].value and not split(gold, SIGNS)[1]:
        return "the answer is an equation yet to be solved, or a link in its chain does not hold"
    if comparison.is_unworked():
        return "the answer is arithmetic that is yet to be worked out"
    if theirs and theirs[-1].kind != "a numeral":  # the gold is not in another base
        ours = [each for each in ours if each.kind != "a numeral"]
    if not ours and (words := set(words_of(answer)) - set(words_of(gold))):
        return f"the answer has words that may change its value, among: {', '.join(sorted(words))}"
    if not (ours and theirs):
        return f"the {'gold' if ours else 'answer'} cannot be read as a value, and the texts differ"
    alike = ((a.kind, b.kind) for a in ours[::-1] for b in theirs[::-1] if type(a) is type(b))
    mine, yours = next(alike, (ours[-1].kind, theirs[-1].kind))
    return f"each is {mine}, and they differ" if mine == yours else f"the answer is {mine}, and the gold {yours}"
