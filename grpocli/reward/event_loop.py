"""The one event loop on which every async plug-in runs.

A plug-in's clients and semaphores are bound to the loop that first used them, and its module is imported once. So the
loop lives as long as the process, on a thread that starts with the first call.
"""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")

_THREADS = 128  # behind asyncio.to_thread

_loop_by_process: dict[int, asyncio.AbstractEventLoop] = {}  # a forked child has its parent's loop but not the thread


def start(coroutine: Coroutine[Any, Any, T]) -> Future[T]:
    loop = _loop_by_process.get(os.getpid())
    if loop is None:
        loop = _loop_by_process[os.getpid()] = asyncio.new_event_loop()
        loop.set_default_executor(ThreadPoolExecutor(_THREADS, thread_name_prefix="reward"))
        threading.Thread(target=_serve, args=(loop,), daemon=True, name="rewards").start()
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


def cancel_all() -> None:
    """Cancel every task, including those that plug-ins started themselves."""
    if loop := _loop_by_process.get(os.getpid()):
        loop.call_soon_threadsafe(_cancel_tasks)


def _cancel_tasks() -> None:
    for task in asyncio.all_tasks():
        task.cancel()


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio lets these two stop the loop. The task that raised one keeps it too, and its caller reports it.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
