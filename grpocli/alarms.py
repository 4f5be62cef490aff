"""Notice that a function on a worker thread uses signals, which work only on the main thread.

Waiting for Python's own ValueError is not enough. Graders such as verl's wrapper of math-verify catch it and return 0,
and `signal.alarm` raises nothing: it interrupts the main thread later. So the functions that set a handler or an alarm
are wrapped. Outside `call_without_signals` they work as ever, and no other call costs any more.
"""

import _signal
import signal
import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

_watched = threading.local()  # has `used_signals` while this thread is inside call_without_signals


class NeedsMainThread(BaseException):
    """Ends a call at its first use of signals. No `except Exception` in a plug-in catches it."""


@cache
def watch_signals() -> None:
    """Call before a plug-in is imported, since it may bind these functions to names of its own."""
    for module, name in ((_signal, "signal"), (signal, "alarm"), (signal, "setitimer")):
        setattr(module, name, _refused_on_workers(getattr(module, name)))


def _refused_on_workers(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def watched(*arguments: Any) -> Any:
        # In a process that the plug-in forks, this thread has become the main one.
        if hasattr(_watched, "used_signals") and threading.current_thread() is not threading.main_thread():
            _watched.used_signals = True
            raise NeedsMainThread
        return function(*arguments)

    return watched


def call_without_signals(function: Callable[..., Any], *arguments: Any) -> Any:
    """Raises NeedsMainThread if the function sets a handler or an alarm, whatever it returns or raises after that."""
    _watched.used_signals = False
    try:
        return function(*arguments)
    finally:
        if vars(_watched).pop("used_signals"):
            raise NeedsMainThread
