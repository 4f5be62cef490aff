"""When and where a reward function runs. That follows from what the function is, and never from how long it takes.

In the background, during generation: an async function, on the event loop, and a plain one for single responses, on
that loop's threads. On the main thread, afterwards: a plain one that takes lists, which may fork and set alarms, and
one for single responses that turns out to use signals.
"""

import asyncio
import inspect
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from grpocli.reward import arguments, event_loop
from grpocli.reward.alarms import NeedsMainThread, call_without_signals
from grpocli.reward.plugins import Plugin
from grpocli.reward.results import CallLog, Result, as_list
from grpocli.reward.signature import Style
from grpocli.reward.submission import Submission

Results = dict[Submission, Result]


class Caller:
    """Calls one reward function, so that each response is covered by one call."""

    def __init__(self, name: str, plugin: Plugin) -> None:
        self.plugin = plugin
        self._name = name
        self._is_per_response = plugin.signature.style is Style.VERL
        self._runs_in_background = plugin.signature.is_async or self._is_per_response

    def start_response(self, submission: Submission) -> None:
        if self._is_per_response:
            self._start([submission])

    def start_group(self, group: Sequence[Submission]) -> None:
        if not self._is_per_response:
            self._start(group)

    def start_the_rest(self, submissions: Sequence[Submission]) -> None:
        """`submissions` are whole groups, one after another."""
        waiting = [each for each in submissions if self._name not in each.pending]
        for _, group in groupby(waiting, key=lambda each: each.prompt.key):
            self.start_group(list(group))

    def results(self, submissions: Sequence[Submission]) -> list[Result]:
        """Waits for the background calls, and makes those that belong on this thread."""
        results: Results = {}
        for submission in submissions:
            if self._name in submission.pending and submission not in results:
                results |= self.plugin.wait(submission.pending[self._name])
        rest = [each for each in submissions if each not in results]
        if self._is_per_response:
            for submission in rest:
                results |= self._call_here([submission])
        elif rest:
            results |= self._call_here(rest)
        return [results[each] for each in submissions]

    def _start(self, submissions: Sequence[Submission]) -> None:
        if self._runs_in_background:
            call = event_loop.start(self._call_in_background(submissions))
            for submission in submissions:
                submission.pending[self._name] = call

    def _call_here(self, submissions: Sequence[Submission]) -> Results:
        log = CallLog(self.plugin.name)
        return self._results(submissions, self.plugin.call_and_wait(self._arguments(submissions, log)), log)

    async def _call_in_background(self, submissions: Sequence[Submission]) -> Results:
        """No results if the function has to run on the main thread after all."""
        plugin, log = self.plugin, CallLog(self.plugin.name)
        if plugin.needs_verdicts:  # waiting for them on the loop would hold up every other call
            await asyncio.to_thread(lambda: [each.rule_verdict() for each in submissions])
        given = self._arguments(submissions, log)
        try:
            if plugin.signature.is_async:
                returned = plugin.call(given)
            else:
                returned = await asyncio.to_thread(call_without_signals, plugin.call, given)
        except NeedsMainThread:
            self._runs_in_background = False
            return {}
        if inspect.isawaitable(returned):
            returned = await plugin.awaited(returned)
        return self._results(submissions, returned, log)

    def _arguments(self, submissions: Sequence[Submission], log: CallLog) -> arguments.Arguments:
        return arguments.build(self.plugin.signature, submissions, self.plugin.inputs, log.callbacks)

    def _results(self, submissions: Sequence[Submission], returned: Any, log: CallLog) -> Results:
        values = [returned] if self._is_per_response else as_list(self.plugin.name, returned, len(submissions))
        return dict(zip(submissions, log.results(values), strict=True))
