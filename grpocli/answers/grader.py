"""The built-in grader: extract, compare exactly where possible, and leave algebra to the workers."""

from collections import OrderedDict
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass

from grpocli.answers.claims import canonical
from grpocli.answers.equivalence import MAX_ANSWER_LENGTH, Comparison, matches_any
from grpocli.answers.extraction import extract_answer
from grpocli.answers.pool import Judgement, WorkerPool
from grpocli.answers.prose import Token
from grpocli.answers.reading import describe
from grpocli.answers.syntax import SIGNS, split
from grpocli.answers.units import Quantity
from grpocli.answers.vocabulary import words_of
from grpocli.records import Reason

_CACHE_SIZE = 2**16
_CHAIN_SIGNS = ({"="}, {"\\approx"}, {"=", "\\approx"})


@dataclass(frozen=True)
class Verdict:
    """How one response was graded."""

    reason: Reason
    extracted: str | None
    detail: str = ""

    @property
    def correct(self) -> bool:
        return self.reason is Reason.CORRECT


@dataclass(frozen=True)
class PendingVerdict:
    """A verdict that a worker may still be reaching."""

    extracted: str | None
    judgement: Judgement | Future[Judgement]

    def result(self) -> Verdict:
        reason, detail = self.judgement.result() if isinstance(self.judgement, Future) else self.judgement
        return Verdict(reason, self.extracted, detail)


class _NeedsAlgebra(Exception):
    """The exact rules cannot decide."""


def _defer(answer: str, gold: str) -> bool:
    raise _NeedsAlgebra


def exact_match(answer: str, golds: tuple[str, ...]) -> bool | None:
    """The verdict of the exact rules alone; None where they cannot tell."""
    try:
        return matches_any(answer, golds, _defer)
    except _NeedsAlgebra:
        return None


def _has_failed(judgement: Judgement | Future[Judgement]) -> bool:
    """A worker that was killed or frozen says nothing about the answer, so that is never remembered."""
    if not isinstance(judgement, Future) or not judgement.done():
        return False
    return judgement.exception() is not None or bool(judgement.result()[1])


class Grader(AbstractContextManager["Grader"]):
    """Grades responses against golds, and remembers recent verdicts."""

    def __init__(self, answer_format: str = "boxed", workers: int = 1, cpu_seconds: float = 2.0) -> None:
        self.answer_format = answer_format
        self._pool = WorkerPool(workers, cpu_seconds)
        self._cache: OrderedDict[tuple[str, tuple[str, ...]], Judgement | Future[Judgement]] = OrderedDict()

    def submit(self, response: str, golds: tuple[str, ...]) -> PendingVerdict:
        """Start grading and return at once, so that generation can go on meanwhile."""
        answer = extract_answer(response, self.answer_format)
        return PendingVerdict(answer, (Reason.NO_ANSWER, "") if answer is None else self._judge(answer, golds))

    def grade(self, response: str, golds: tuple[str, ...]) -> Verdict:
        return self.submit(response, golds).result()

    def same(self, answer: str, other: str) -> bool:
        return PendingVerdict(answer, self._judge(answer, (other,))).result().correct

    def explain(self, answer: str, gold: str) -> str:
        """Why two answers that differ do."""
        if len(answer) > MAX_ANSWER_LENGTH:
            return f"the answer has over {MAX_ANSWER_LENGTH:,} characters"
        answer, gold = canonical(answer), canonical(gold)
        comparison = Comparison(self.same, answer, gold)
        claims = {False: comparison.settle(answer, False), True: comparison.settle(gold, True)}
        ours, theirs = (comparison.read(claim.value or claim.statement, is_gold) for is_gold, claim in claims.items())
        if not claims[False].value and {*split(answer, SIGNS)[1]} in _CHAIN_SIGNS and not split(gold, SIGNS)[1]:
            return "the answer is an equation yet to be solved, or a link in its chain does not hold"
        if comparison.is_unworked(answer, gold):
            return "the answer is arithmetic that is yet to be worked out"
        if any(isinstance(each, Quantity) for each in theirs):  # the gold is not in another base
            ours = [each for each in ours if not (isinstance(each, Token) and each.kind == "numeral")]
        if not ours and (words := set(words_of(answer)) - set(words_of(gold))):
            return f"the answer has words that may change its value, among: {', '.join(sorted(words))}"
        if not (ours and theirs):
            return f"the {'gold' if ours else 'answer'} cannot be read as a value, and the texts differ"
        alike = ((a, b) for a in ours[::-1] for b in theirs[::-1] if type(a) is type(b))
        mine, yours = next(alike, (ours[-1], theirs[-1]))
        if describe(mine) == describe(yours):
            return f"each is {describe(mine)}, and they differ"
        return f"the answer is {describe(mine)}, and the gold {describe(yours)}"

    def close(self) -> None:
        self._pool.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _judge(self, answer: str, golds: tuple[str, ...]) -> Judgement | Future[Judgement]:
        judgement = self._cache.pop((answer, golds), None)
        if judgement is None or _has_failed(judgement):
            judgement = self._judge_afresh(answer, golds)
        self._cache[answer, golds] = judgement
        if len(self._cache) > _CACHE_SIZE:
            self._cache.popitem(last=False)
        return judgement

    def _judge_afresh(self, answer: str, golds: tuple[str, ...]) -> Judgement | Future[Judgement]:
        correct = exact_match(answer, golds)
        if correct is None:
            return self._pool.submit(answer, golds)
        return Reason.CORRECT if correct else Reason.WRONG, ""
