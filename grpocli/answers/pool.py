"""A pool of killable grading processes, each started when first needed."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import LifoQueue

from grpocli.errors import RunError
from grpocli.records import Reason

Judgement = tuple[Reason, str]  # the reason, and what went wrong if the grader itself failed

_START_SECONDS = 300
# A worker that hangs without using the CPU never meets its own limit.
_WALL_SECONDS_PER_CPU_SECOND = 15


class _Worker:
    """One grading process."""

    def __init__(self, cpu_seconds: float) -> None:
        self._cpu_seconds = cpu_seconds
        self.process: subprocess.Popen[bytes] | None = None

    def judge(self, answer: str, golds: Sequence[str]) -> Judgement:
        if self.process is None or self.process.poll() is not None:
            self._start()
        reply = self._exchange(json.dumps([answer, golds]) + "\n", self._cpu_seconds * _WALL_SECONDS_PER_CPU_SECOND)
        if not reply:
            self.kill()
            return (
                (Reason.TIMEOUT, "the grading process did not answer")
                if reply is None
                else (Reason.ERROR, "the grading process died")
            )
        reason, detail = json.loads(reply)
        return Reason(reason), detail

    def kill(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()

    def _start(self) -> None:
        self.kill()
        self.process = subprocess.Popen(
            [sys.executable, "-m", "grpocli.answers.worker", str(self._cpu_seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"},
            start_new_session=True,
        )
        if not self._exchange("", _START_SECONDS):
            self.kill()
            raise RunError("The grading process did not start; its error is above. Check that math-verify imports.")

    def _exchange(self, request: str, seconds: float) -> bytes | None:
        """The next reply: empty if the worker died, None if it did not answer in time."""
        assert self.process and self.process.stdin and self.process.stdout
        try:
            os.write(self.process.stdin.fileno(), request.encode())
        except BrokenPipeError:
            return b""
        poller = select.poll()
        poller.register(self.process.stdout, select.POLLIN)
        return self.process.stdout.readline() if poller.poll(min(seconds * 1000, 2**31 - 1)) else None


class WorkerPool:
    """Hands each comparison to an idle worker."""

    def __init__(self, size: int, cpu_seconds: float) -> None:
        self._workers = [_Worker(cpu_seconds) for _ in range(size)]
        # Last in, first out: a light load keeps reusing one warm worker and never starts the others.
        self._idle: LifoQueue[_Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(size, thread_name_prefix="grader")

    def submit(self, answer: str, golds: Sequence[str]) -> Future[Judgement]:
        return self._threads.submit(self._judge, answer, golds)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.kill()

    def _judge(self, answer: str, golds: Sequence[str]) -> Judgement:
        worker = self._idle.get()
        try:
            return worker.judge(answer, golds)
        finally:
            self._idle.put(worker)
