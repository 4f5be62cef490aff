"""A grading process that can be killed, from both ends of its connection.

The process imports sympy once and forks a child to do the work. The kernel kills a child that overruns its CPU
time, even inside C code, and a warm one takes its place at once. Both end when the connection closes.
"""

import os
import resource
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe

from grpocli.answers.comparison import Algebra
from grpocli.answers.equivalence import matches_any
from grpocli.cluster.signals import STOP_SIGNALS
from grpocli.errors import RunError, first_line
from grpocli.records import Reason

_MEMORY_CAP_BYTES = 2 * 2**30
_START_SECONDS = 300
_WALL_SECONDS_PER_CPU_SECOND = 15  # a process that hangs without using the CPU never meets its own limit
_LONGEST_WAIT_SECONDS = 2**31 // 1000  # poll(2) counts milliseconds in 32 bits


class Worker:
    """The run's handle on one process, which starts when it is first needed."""

    def __init__(self, cpu_seconds: float) -> None:
        self._cpu_seconds = cpu_seconds
        self.process: subprocess.Popen[bytes] | None = None

    def judge(self, answer: str, golds: Sequence[str], question: str) -> tuple[Reason, str]:
        """The reason, and what went wrong if the grader itself failed."""
        if self.process is None or self.process.poll() is not None:
            self._start()
        try:
            self._connection.send((answer, golds, question, self._cpu_seconds))
            if self._connection.poll(min(self._cpu_seconds * _WALL_SECONDS_PER_CPU_SECOND, _LONGEST_WAIT_SECONDS)):
                return self._connection.recv()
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
        command = [sys.executable, "-m", __name__]
        variables = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}
        with theirs:
            self.process = subprocess.Popen(command, stdin=theirs.fileno(), env=variables, start_new_session=True)
        with suppress(EOFError):  # it died, which is reported below
            if self._connection.poll(_START_SECONDS) and self._connection.recv() == "ready":
                return
        self.kill()
        raise RunError("The grading process did not start; its error is above. Check that math-verify imports.")


def _judge(
    algebra: Algebra, answer: str, golds: Sequence[str], question: str, cpu_seconds: float
) -> tuple[Reason, str]:
    # CPU time rather than wall time, so that a busy machine gives the same rewards as an idle one.
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        return Reason.CORRECT if matches_any(answer, golds, question, algebra) else Reason.WRONG, ""
    except (MemoryError, OverflowError, RecursionError):
        return Reason.TIMEOUT, ""
    except Exception as error:  # reported to the run, which counts errors apart from wrong answers
        return Reason.ERROR, first_line(error)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def _serve(run: Connection) -> None:
    from grpocli.answers.algebra import symbolically_equal

    # Slurm signals every process of a job, and the run still needs its graders while it stops.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    symbolically_equal("\\frac{x^2-1}{\\sqrt{4}}", "0.5(x-1)(x+1)")  # pays for the lazy imports off the clock
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_CAP_BYTES, _MEMORY_CAP_BYTES))
    run.send("ready")
    while os.fork():
        if (status := os.waitstatus_to_exitcode(os.wait()[1])) == 0:
            return
        crash = Reason.ERROR, f"the grading process ended with status {status}"
        run.send((Reason.TIMEOUT, "") if status == -signal.SIGPROF else crash)
    with suppress(EOFError, ConnectionError):  # the run is gone; any other exception is reported by the parent
        while True:
            run.send(_judge(symbolically_equal, *run.recv()))


if __name__ == "__main__":
    _serve(Connection(sys.stdin.fileno()))
