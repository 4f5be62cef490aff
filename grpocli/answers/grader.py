"""The built-in grader: extract, compare exactly where possible, and leave algebra to the workers."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass

from cachetools import LRUCache

from grpocli.answers.equivalence import exact_match
from grpocli.answers.extraction import extract_answer
from grpocli.answers.worker import Worker
from grpocli.records import Reason


@dataclass(frozen=True)
class Verdict:
    """How one response was graded."""

    reason: Reason
    extracted: str | None
    detail: str = ""  # what went wrong, when the grader itself failed

    @property
    def correct(self) -> bool:
        return self.reason is Reason.CORRECT


def reached(verdict: Verdict) -> Future[Verdict]:
    future: Future[Verdict] = Future()
    future.set_result(verdict)
    return future


class Grader(AbstractContextManager["Grader"]):
    """Grades responses against golds, and remembers recent verdicts."""

    def __init__(self, answer_format: str = "boxed", workers: int = 1, cpu_seconds: float = 2.0) -> None:
        self.answer_format = answer_format
        self._workers = [Worker(cpu_seconds) for _ in range(workers)]
        # Last in, first out: a light load keeps reusing one warm worker and never starts the others.
        self._idle = list(self._workers)
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="grader")
        self._verdicts: LRUCache[tuple[str, tuple[str, ...], str], Future[Verdict]] = LRUCache(2**14)

    def submit(self, response: str, golds: tuple[str, ...], question: str = "") -> Future[Verdict]:
        """Start grading and return at once, so that generation can go on meanwhile.

        `question` is the problem's own text, without a template. Without it, a copy of the question may be rewarded.
        """
        answer = extract_answer(response, self.answer_format)
        return reached(Verdict(Reason.NO_ANSWER, None)) if answer is None else self._compare(answer, golds, question)

    def grade(self, response: str, golds: tuple[str, ...], question: str = "") -> Verdict:
        return self.submit(response, golds, question).result()

    def same(self, answer: str, other: str) -> bool:
        return self._compare(answer, (other,), question="").result().correct

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.kill()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _compare(self, answer: str, golds: tuple[str, ...], question: str) -> Future[Verdict]:
        verdict = self._verdicts.get((answer, golds, question))
        # A worker that was killed or frozen says nothing about the answer, so that is asked again.
        if verdict is None or (verdict.done() and (verdict.exception() or verdict.result().detail)):
            if (is_correct := exact_match(answer, golds, question)) is None:
                verdict = self._threads.submit(self._ask_a_worker, answer, golds, question)
            else:
                verdict = reached(Verdict(Reason.CORRECT if is_correct else Reason.WRONG, answer))
            self._verdicts[answer, golds, question] = verdict
        return verdict

    def _ask_a_worker(self, answer: str, golds: tuple[str, ...], question: str) -> Verdict:
        worker = self._idle.pop()  # there are as many workers as threads
        try:
            reason, detail = worker.judge(answer, golds, question)
        finally:
            self._idle.append(worker)
        return Verdict(reason, answer, detail)
