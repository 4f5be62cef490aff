"""Turn the signals that ask a job to end into a flag that the run reads at safe points."""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress
from functools import cache
from types import FrameType

STOP_SIGNALS = (
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGUSR2,
    signal.SIGQUIT,
    signal.SIGXCPU,
)
_PR_SET_PDEATHSIG = 1


class StopRequest:
    """Remembers that a signal has asked the run to stop."""

    def __init__(self) -> None:
        self.requested = False
        self._interrupts = 0
        self._numbers: set[int] = set()
        self._arrivals: int | None = None

    def listen(self, *, keyboard: bool = True) -> None:
        """Ranks under our launcher leave Ctrl-C to it, since the terminal sends it to every process."""
        self._numbers = set(STOP_SIGNALS)
        if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
            self._numbers.remove(signal.SIGHUP)
        if not keyboard:
            self._numbers.remove(signal.SIGINT)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in self._numbers:
            signal.signal(number, self._handle)
        self._arrivals, writer = os.pipe()
        os.set_blocking(self._arrivals, False)
        os.set_blocking(writer, False)
        signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
        _release_forked_children()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def __call__(self) -> bool:
        return self.requested

    def poll(self) -> bool:
        """For another thread. Python's handlers wait for the main one, which may be stuck inside a library."""
        if self._arrivals is not None:
            with suppress(BlockingIOError):
                if self._numbers.intersection(os.read(self._arrivals, 1024)):
                    self.requested = True
        return self.requested

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self.requested = True
        if number == signal.SIGINT:
            self._interrupts += 1
            if self._interrupts > 1:
                raise KeyboardInterrupt
            with suppress(OSError):  # not print: the handler may have interrupted one
                os.write(2, b"\nSaving a checkpoint; press Ctrl-C again to quit without one.\n")


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@cache
def _release_forked_children() -> None:
    """A reward's workers would inherit our handlers, so that SIGTERM could not end them, and might outlive us."""
    ours = os.getpid()
    forking = threading.local()

    def before() -> None:
        # The kernel's parent is the forking thread, so a child is tied only to the one that lives as long as we do.
        forking.ties_child = os.getpid() == ours and threading.current_thread() is threading.main_thread()
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_child() -> None:
        signal.set_wakeup_fd(-1)
        for number in STOP_SIGNALS:  # Slurm and terminals send the others to every process of the job
            signal.signal(number, signal.SIG_DFL if number == signal.SIGTERM else signal.SIG_IGN)
        if forking.ties_child:
            die_with_parent()
        unblock()

    os.register_at_fork(before=before, after_in_parent=unblock, after_in_child=in_child)
