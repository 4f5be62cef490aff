"""When and where a reward function runs, so that one that waits does so while generation goes on.

An async function runs on one event loop. A plain one that takes lists runs on the main thread, once for a rank's
share, where it may fork and set alarms. A plain one for single responses moves to threads once it is seen to wait.
"""

import asyncio
import copy
import inspect
import signal
import threading
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from grpocli.records import Completion, Prompt
from grpocli.reward.plugins import Arguments, Plugin, TrainerState

_THREADS = 128
_WAIT_WORTH_A_THREAD = 0.02  # seconds in one call


class Pending(NamedTuple):
    values: Future[list[Any]]
    place: int  # the response's among them


class Gradable(Protocol):
    @property
    def prompt(self) -> Prompt: ...

    @property
    def completion(self) -> Completion: ...

    @property
    def text(self) -> str: ...

    @property
    def pending(self) -> dict[str, Pending]: ...


class Background:
    """One loop for the whole run, since clients that a plug-in keeps are bound to theirs. It starts when needed."""

    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix="reward")

    def start(self, coroutine: Coroutine[Any, Any, list[Any]]) -> Future[list[Any]]:
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            self._loop.set_default_executor(self._threads)
            threading.Thread(target=self._loop.run_forever, daemon=True, name="rewards").start()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(_wind_down, self._loop)
        self._threads.shutdown(wait=False, cancel_futures=True)


def _wind_down(loop: asyncio.AbstractEventLoop) -> None:
    tasks = asyncio.all_tasks(loop)
    for task in tasks:
        task.cancel()
    asyncio.gather(*tasks, return_exceptions=True).add_done_callback(lambda _: loop.stop())


class Caller:
    def __init__(self, name: str, plugin: Plugin, background: Background, state: TrainerState) -> None:
        self.plugin = plugin
        self._name, self._background, self._state = name, background, state
        self._overlaps = plugin.is_async
        self._sets_signals = False  # as math-verify's time limit does, which fails on any other thread

    def start_response(self, submission: Gradable) -> None:
        if self._overlaps and self.plugin.is_per_response:
            self._start([submission])

    def start_group(self, submissions: Sequence[Gradable]) -> None:
        if self._overlaps and not self.plugin.is_per_response:
            self._start(submissions)

    def start_the_rest(self, submissions: Sequence[Gradable]) -> None:
        waiting = [each for each in submissions if self._name not in each.pending]
        for _, members in groupby(waiting, key=lambda each: each.prompt):
            group = list(members)
            self.start_group(group)
            for submission in group:
                self.start_response(submission)

    def values(self, submissions: Sequence[Gradable]) -> list[float | None]:
        if self.plugin.is_per_response:
            for submission in (each for each in submissions if self._name not in each.pending):
                self.start_response(submission)
                if not self._overlaps:
                    self._run_here([submission], self._watching)
        elif submissions and not self._overlaps:
            self._run_here(submissions, self.plugin.call)
        values = [
            pending.values.result()[pending.place] for pending in (each.pending[self._name] for each in submissions)
        ]
        return [None if value is None else self.plugin.number(value) for value in values]

    def _arguments(self, submissions: Sequence[Gradable]) -> Arguments:
        if self.plugin.is_per_response:
            return self.plugin.response_arguments(submissions[0].prompt, submissions[0].text)
        extras = {
            "completion_ids": [each.completion.token_ids.tolist() for each in submissions],
            "trainer_state": copy.copy(self._state),
        }
        prompts = [each.prompt for each in submissions]
        return self.plugin.batch_arguments(prompts, [each.text for each in submissions], extras)

    def _start(self, submissions: Sequence[Gradable]) -> None:
        plugin, arguments = self.plugin, self._arguments(submissions)

        async def run() -> list[Any]:
            returned = plugin.call(arguments) if plugin.is_async else await asyncio.to_thread(plugin.call, arguments)
            return await self._settled(returned, len(submissions))

        self._enter(submissions, self._background.start(run()))

    def _run_here(self, submissions: Sequence[Gradable], call: Callable[[Arguments], Any]) -> None:
        returned = call(self._arguments(submissions))
        if inspect.isawaitable(returned):  # a plain function that hands back a coroutine
            values = self._background.start(self._settled(returned, len(submissions)))
        else:
            values = Future()
            values.set_result(self.plugin.as_list(returned, len(submissions)))
        self._enter(submissions, values)

    async def _settled(self, returned: Any, count: int) -> list[Any]:
        if inspect.isawaitable(returned):
            returned = await self.plugin.awaited(returned)
        return self.plugin.as_list(returned, count)

    def _enter(self, submissions: Sequence[Gradable], values: Future[list[Any]]) -> None:
        for place, submission in enumerate(submissions):
            submission.pending[self._name] = Pending(values, place)

    def _watching(self, arguments: Arguments) -> Any:
        """Call it here, and see whether threads would help and are safe."""
        started, computed = time.perf_counter(), time.thread_time()
        set_handler = signal.signal

        def noting(*details: Any) -> Any:
            self._sets_signals = True
            return set_handler(*details)

        signal.signal = noting  # type: ignore[assignment]
        try:
            returned = self.plugin.call(arguments)
        finally:
            signal.signal = set_handler
        computing = time.thread_time() - computed
        waiting = time.perf_counter() - started - computing
        self._overlaps = not self._sets_signals and waiting > max(_WAIT_WORTH_A_THREAD, 10 * computing)
        return returned
