"""When and where a reward function runs. That follows from what the function is, and never from how long it takes.

There are two places. A function that is async, or takes one response, runs in the background during generation: on the
event loop that tools and environments share, or on one of its threads. A function that needs the main thread runs
there after generation: a plain one that takes lists, which may fork and set alarms, and any that turns out to use
signals.
"""

import asyncio
import inspect
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from grpocli.alarms import NeedsMainThread, call_without_signals
from grpocli.reward import arguments, event_loop
from grpocli.reward.pending import PendingScore
from grpocli.reward.plugins import Plugin
from grpocli.reward.results import CallLog, Result, as_list
from grpocli.reward.signature import Style

Results = dict[PendingScore, Result]


class Caller:
    """Calls one reward function, so that each response is covered by one call."""

    def __init__(self, name: str, plugin: Plugin) -> None:
        self.plugin = plugin
        self._name = name
        self._is_per_response = plugin.signature.style is Style.VERL
        self._runs_in_background = plugin.signature.is_async or self._is_per_response

    def start_response(self, response: PendingScore) -> None:
        if self._is_per_response:
            self._start([response])

    def start_group(self, group: Sequence[PendingScore]) -> None:
        if not self._is_per_response:
            self._start(group)

    def start_the_rest(self, responses: Sequence[PendingScore]) -> None:
        """`responses` are whole groups, one after another."""
        waiting = [each for each in responses if self._name not in each.calls]
        for _, group in groupby(waiting, key=lambda each: each.prompt.key):
            self.start_group(list(group))

    def results(self, responses: Sequence[PendingScore]) -> list[Result]:
        """Waits for the background calls, and makes those that belong on this thread."""
        results: Results = {}
        for response in responses:
            if self._name in response.calls and response not in results:
                results |= self.plugin.wait(response.calls[self._name])
        rest = [each for each in responses if each not in results]
        if self._is_per_response:
            for response in rest:
                results |= self._call_here([response])
        elif rest:
            results |= self._call_here(rest)
        return [results[each] for each in responses]

    def _start(self, responses: Sequence[PendingScore]) -> None:
        if self._runs_in_background:
            call = event_loop.start(self._call_in_background(responses))
            for response in responses:
                response.calls[self._name] = call

    def _call_here(self, responses: Sequence[PendingScore]) -> Results:
        log = CallLog(self.plugin.name)
        return self._results(responses, self.plugin.call_and_wait(self._arguments(responses, log)), log)

    async def _call_in_background(self, responses: Sequence[PendingScore]) -> Results:
        """No results if the function has to run on the main thread after all."""
        plugin, log = self.plugin, CallLog(self.plugin.name)
        if plugin.needs_verdicts:  # waiting for them on the loop would hold up every other call
            await asyncio.to_thread(lambda: [each.rule_verdict() for each in responses])
        given = self._arguments(responses, log)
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
        return self._results(responses, returned, log)

    def _arguments(self, responses: Sequence[PendingScore], log: CallLog) -> arguments.Arguments:
        return arguments.build(self.plugin.signature, responses, self.plugin.inputs, log.callbacks)

    def _results(self, responses: Sequence[PendingScore], returned: Any, log: CallLog) -> Results:
        values = [returned] if self._is_per_response else as_list(self.plugin.name, returned, len(responses))
        return dict(zip(responses, log.results(values), strict=True))
