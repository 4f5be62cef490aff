"""Run a user's function with a time limit that starts when the function does."""

import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from typing import Any

from grpocli.alarms import NeedsMainThread, call_without_signals
from grpocli.errors import RunError
from grpocli.reward import event_loop
from grpocli.tools.main_thread import MainThread


class _Overdue(BaseException):
    """Raised within a function whose time is up. No `except Exception` in it catches this."""


class TimedCalls:
    """Each plain call has a thread of its own, so none waits for another, not even for one that hangs."""

    def __init__(self, seconds: float, most_hung: int, main_thread: MainThread) -> None:
        self._seconds, self._most_hung, self._main_thread = seconds, most_hung, main_thread
        self._use_signals: set[str] = set()  # these functions run on the main thread
        self._hung: set[threading.Thread] = set()
        self._on_the_loop: set[Future[Any]] = set()

    def call(self, name: str, function: Callable[[], Any]) -> Any:
        """Raises what the function raises, or TimeoutError."""
        try:
            returned = function() if inspect.iscoroutinefunction(function) else self._call_plain(name, function)
            return self._await(returned) if inspect.isawaitable(returned) else returned
        except _Overdue:
            raise self._timeout(name) from None

    def _timeout(self, name: str) -> TimeoutError:
        return TimeoutError(f"{name} gave no result within {self._seconds:g} seconds.")

    def _call_plain(self, name: str, function: Callable[[], Any]) -> Any:
        if name not in self._use_signals:
            try:
                return self._on_own_thread(name, function)
            except NeedsMainThread:
                self._use_signals.add(name)
        return self._main_thread.call(lambda: self._on_this_thread(name, function))

    def _on_own_thread(self, name: str, function: Callable[[], Any]) -> Any:
        run, result = _Interruptible(lambda: call_without_signals(function)), Future[Any]()

        def work() -> None:
            try:
                result.set_result(run())
            except BaseException as error:
                result.set_exception(error)
            finally:
                self._hung.discard(thread)

        if len(self._hung) >= self._most_hung:
            raise RunError(
                f"{len(self._hung):,} calls of tools such as {name} have never returned, and this host has no threads"
                " for more. Give the tool's own waits a timeout."
            )
        thread = threading.Thread(target=work, name=f"tool {name}", daemon=True)
        thread.start()
        if wait([result], self._seconds).not_done:
            self._hung.add(thread)
            run.interrupt()
            if result.done():
                self._hung.discard(thread)
            raise _Overdue
        return result.result()

    def _on_this_thread(self, name: str, function: Callable[[], Any]) -> Any:
        run = _Interruptible(function)
        timer = threading.Timer(self._seconds, run.interrupt)
        timer.start()
        try:
            return run()
        except _Overdue:
            raise self._timeout(name) from None
        finally:
            timer.cancel()

    def _await(self, awaitable: Awaitable[Any]) -> Any:
        """An async function that blocks holds up the loop, and the time that others wait for that is not theirs."""
        has_started, result = threading.Event(), Future[Any]()

        async def call() -> None:
            has_started.set()
            try:
                result.set_result(await awaitable)
            except BaseException as error:
                result.set_exception(error)

        task = event_loop.start(call())
        self._on_the_loop.add(task)
        has_started.wait(min(threading.TIMEOUT_MAX, self._seconds * len(self._on_the_loop)))
        is_overdue = wait([result], self._seconds).not_done
        self._on_the_loop.discard(task)
        if is_overdue:
            task.cancel()
            raise _Overdue
        return result.result()


class _Interruptible:
    """A call that another thread can end, as soon as it next runs Python code.

    A function that computes for ever would otherwise keep taking the interpreter from the trainer and from other calls.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self._function, self._lock = function, threading.Lock()
        self._thread: ctypes.c_ulong | None = None

    def __call__(self) -> Any:
        thread = self._thread = ctypes.c_ulong(threading.get_ident())
        try:
            return self._function()
        finally:
            with self._lock:
                self._thread = None
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, None)  # One that is pending must not strike later.

    def interrupt(self) -> None:
        with self._lock:
            if self._thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(self._thread, ctypes.py_object(_Overdue))
