"""Lets the threads of tools and environments have the main thread, which alone can use signals."""

import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from grpocli.user_code import FAILURES

T = TypeVar("T")


class MainThread:
    """The thread that made it does the work of others, at the times when it would only be waiting for them."""

    def __init__(self) -> None:
        self._thread = threading.current_thread()
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._is_closed = False

    def call(self, function: Callable[[], T]) -> T:
        """Blocks until the main thread has run it. Raises CancelledError once the run has ended."""
        if threading.current_thread() is self._thread:
            return function()
        result: Future[T] = Future()
        self._jobs.put((function, result))
        if self._is_closed:
            result.cancel()
        return result.result()

    def wait(self, future: Future[Any], seconds: float) -> bool:
        """Runs what others ask for until `future` is done or the time is up, and says whether it is done."""
        deadline = time.monotonic() + seconds
        if not future.done():
            future.add_done_callback(lambda _: self._jobs.put(None))
        while not future.done() and (left := deadline - time.monotonic()) > 0:
            try:
                job = self._jobs.get(timeout=left)
            except queue.Empty:
                break
            if job:
                _run(*job)
        return future.done()

    def close(self) -> None:
        self._is_closed = True
        while not self._jobs.empty():
            if job := self._jobs.get():
                job[1].cancel()


def _run(function: Callable[[], T], result: Future[T]) -> None:
    try:
        result.set_result(function())
    except FAILURES as error:
        result.set_exception(error)
    finally:
        result.cancel()  # If the run itself is interrupted here, the caller must not wait for ever.
