"""Turn the signals that ask a job to end into a flag that the run reads at safe points."""

import os
import signal
import sys
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


class StopRequest:
    def __init__(self) -> None:
        self.requested = False
        self._interrupts = 0

    def listen(self, *, keyboard: bool = True) -> None:
        """Ranks under our launcher leave Ctrl-C to it, since the terminal sends it to every process."""
        for number in STOP_SIGNALS:
            signal.signal(number, self._handle if keyboard or number != signal.SIGINT else signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def __call__(self) -> bool:
        return self.requested

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        self.requested = True
        if number == signal.SIGINT:
            self._interrupts += 1
            if self._interrupts > 1:
                raise KeyboardInterrupt
            # Not print: the handler may have interrupted one.
            os.write(sys.stderr.fileno(), b"\nSaving a checkpoint; press Ctrl-C again to quit without one.\n")
