"""Notice that a function on a worker thread uses signals, which work only on the main thread.

Waiting for Python's own ValueError is not enough. Graders such as verl's wrapper of math-verify catch it and return 0,
and `signal.alarm` raises nothing: it interrupts the main thread later.
"""

import signal
import sys
import threading
from collections.abc import Callable
from typing import Any

_SIGNAL_FUNCTIONS = ("signal", "alarm", "setitimer")


class NeedsMainThread(BaseException):
    """Ends a call at its first use of signals. No `except Exception` in a plug-in catches it."""


def call_without_signals(function: Callable[..., Any], *arguments: Any) -> Any:
    """Raises NeedsMainThread if the function sets a handler or an alarm, whatever it returns or raises after that."""
    used_signals = False

    def watch(_frame: Any, event: str, called: Any) -> None:
        nonlocal used_signals
        if event == "c_call" and called.__name__ in _SIGNAL_FUNCTIONS and called.__module__ == signal.alarm.__module__:
            # In a process that the function forks, this thread has become the main one.
            used_signals = threading.current_thread() is not threading.main_thread()
            if used_signals:
                raise NeedsMainThread

    sys.setprofile(watch)  # for this thread alone
    try:
        return function(*arguments)
    finally:
        sys.setprofile(None)
        if used_signals:
            raise NeedsMainThread
