"""A grading process: receives `(answer, golds)` and sends `(reason, detail)` on the connection that is its input.

The parent imports sympy once and forks a child to do the work. The kernel kills a child that overruns its CPU
time, even inside C code, and a warm one takes its place at once. Both end when their input closes.
"""

import os
import resource
import signal
import sys
from contextlib import suppress
from multiprocessing.connection import Connection

from grpocli.answers.algebra import symbolically_equal
from grpocli.answers.equivalence import matches_any
from grpocli.cluster.signals import STOP_SIGNALS
from grpocli.errors import first_line

MEMORY_CAP_BYTES = 2 * 2**30


def _serve(run: Connection, cpu_seconds: float) -> None:
    while True:
        answer, golds = run.recv()
        # CPU time rather than wall time, so that a busy machine gives the same rewards as an idle one.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            verdict = ("correct" if matches_any(answer, golds, symbolically_equal) else "wrong", "")
        except (MemoryError, OverflowError, RecursionError):
            verdict = ("timeout", "")
        except Exception as error:  # reported to the run, which counts errors apart from wrong answers
            verdict = ("error", first_line(error))
        signal.setitimer(signal.ITIMER_PROF, 0)
        run.send(verdict)


def main(run: Connection, cpu_seconds: float) -> None:
    # Slurm signals every process of a job, and the run still needs its graders while it stops.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    symbolically_equal("\\frac{x^2-1}{\\sqrt{4}}", "0.5(x-1)(x+1)")  # pays for the lazy imports off the clock
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP_BYTES, MEMORY_CAP_BYTES))
    run.send("ready")
    while True:
        if os.fork() == 0:
            with suppress(EOFError):
                _serve(run, cpu_seconds)  # any other exception ends the child with status 1, which the parent reports
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.wait()[1])
        if status == 0:
            return
        crash = ("error", f"the grading process ended with status {status}")
        run.send(("timeout", "") if status == -signal.SIGPROF else crash)


if __name__ == "__main__":
    main(Connection(sys.stdin.fileno()), float(sys.argv[1]))
