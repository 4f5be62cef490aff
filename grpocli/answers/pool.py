"""A pool of killable grading processes, each started when first needed."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import Pipe

from grpocli.errors import RunError
from grpocli.records import Reason

Judgement = tuple[Reason, str]  # the reason, and what went wrong if the grader itself failed

_START_SECONDS = 300
# A worker that hangs without using the CPU never meets its own limit.
_WALL_SECONDS_PER_CPU_SECOND = 15
_LONGEST_WAIT_SECONDS = 2**31 // 1000  # poll(2) counts milliseconds in 32 bits


class _Worker:
    """One grading process."""

    def __init__(self, cpu_seconds: float) -> None:
        self._cpu_seconds = cpu_seconds
        self.process: subprocess.Popen[bytes] | None = None

    def judge(self, answer: str, golds: Sequence[str]) -> Judgement:
        if self.process is None or self.process.poll() is not None:
            self._start()
        try:
            self._connection.send((answer, golds))
            if self._connection.poll(min(self._cpu_seconds * _WALL_SECONDS_PER_CPU_SECOND, _LONGEST_WAIT_SECONDS)):
                reason, detail = self._connection.recv()
                return Reason(reason), detail
            failure = Reason.TIMEOUT, "the grading process did not answer"
        except (EOFError, ConnectionError):
            failure = Reason.ERROR, "the grading process died"
        self.kill()
        return failure

    def kill(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _start(self) -> None:
        self.kill()
        self._connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "grpocli.answers.worker", str(self._cpu_seconds)],
                stdin=theirs.fileno(),
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
                start_new_session=True,
            )
        with suppress(EOFError):  # it died, which is reported below
            if self._connection.poll(_START_SECONDS) and self._connection.recv() == "ready":
                return
        self.kill()
        raise RunError("The grading process did not start; its error is above. Check that math-verify imports.")


class WorkerPool:
    """Hands each comparison to an idle worker."""

    def __init__(self, size: int, cpu_seconds: float) -> None:
        self._workers = [_Worker(cpu_seconds) for _ in range(size)]
        # Last in, first out: a light load keeps reusing one warm worker and never starts the others.
        self._idle = list(self._workers)
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="grader")

    def submit(self, answer: str, golds: Sequence[str]) -> Future[Judgement]:
        return self._threads.submit(self._judge, answer, golds)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.kill()

    def _judge(self, answer: str, golds: Sequence[str]) -> Judgement:
        worker = self._idle.pop()  # there are as many workers as threads
        try:
            return worker.judge(answer, golds)
        finally:
            self._idle.append(worker)
