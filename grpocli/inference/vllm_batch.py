"""Step a vLLM engine in rounds. Its requests stay alive between them, so nothing is prefilled again.

Only ids and log-probs are needed, so they are read from the engine's core. Its output processor, which would build
records and text for every token, never runs.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from grpocli.errors import RunError
from grpocli.inference.sampler import Usage
from grpocli.prompts.chat_format import ChatFormat
from grpocli.trajectory import Status, Trajectory

_STEPS_BETWEEN_STOP_CHECKS = 16
_SAMPLED_COLUMN = 0  # of a table of log-probs; any others are the likeliest tokens'


class VllmBatch:
    """The trajectories in a vLLM engine. Each turn is one request, whose prompt is all the earlier tokens.

    `request` hands one to the engine and returns its id there. `agrees` makes a replica's ranks stop together.
    """

    def __init__(
        self,
        engine: Any,
        request: Callable[[Trajectory], str],
        agrees: Callable[[bool], bool],
        policy_version: int,
        stops: ChatFormat,
    ) -> None:
        self.usage = Usage()
        self._engine, self._request, self._agrees = engine, request, agrees
        self._policy_version, self._stops = policy_version, stops
        self._running: dict[str, Trajectory] = {}

    def add(self, trajectories: Sequence[Trajectory]) -> None:
        for trajectory in trajectories:
            self._running[self._request(trajectory)] = trajectory

    def advance(self, stop: Callable[[], bool]) -> Iterator[Trajectory]:
        while any(each.sampled < each.quota for each in reversed(self._running.values())):
            if self.usage.steps % _STEPS_BETWEEN_STOP_CHECKS == 0 and self._agrees(stop()):
                return
            step = self._engine.engine_core.get_output()
            self.usage.count(len(step.outputs))
            yield from self._release(self._record(step))

    def close(self) -> None:
        self._release(list(self._running))
        # Where vLLM schedules ahead, a batch is still under way, and it holds cache blocks that a wake must reset.
        while self._engine.engine_core.engine_core.batch_queue:
            self._engine.engine_core.get_output()

    def _record(self, step: Any) -> list[str]:
        """Appends one step's tokens to their trajectories, and returns the requests whose turn has ended."""
        may_end_stop_string, ended = self._stops.may_end_stop_string, []
        for output, (logprobs, first_row) in zip(step.outputs, _logprobs_by_output(step), strict=True):
            trajectory = self._running[output.request_id]
            for row, token in enumerate(output.new_token_ids, first_row):  # several where a draft was accepted
                trajectory.append(token, logprobs.logprobs.item(row, _SAMPLED_COLUMN), self._policy_version)
                if token in may_end_stop_string and self._ends_in_stop_string(trajectory):
                    trajectory.stop()
                    ended.append(output.request_id)
                    break
            else:
                if output.finish_reason is not None:
                    _end_turn(trajectory, str(output.finish_reason))
                    ended.append(output.request_id)
        return ended

    def _ends_in_stop_string(self, trajectory: Trajectory) -> bool:
        return self._stops.ends_in_stop_string(trajectory.end_of_turn(self._stops.stop_reach))

    def _release(self, request_ids: list[str]) -> list[Trajectory]:
        """Aborting ends those that the core still decodes, and makes the output processor forget all of them."""
        if request_ids:
            self._engine.abort_request(request_ids, internal=True)
        return [self._running.pop(each) for each in request_ids]


def _logprobs_by_output(step: Any) -> list[tuple[Any, int]]:
    """A table of log-probs and the output's first row in it. vLLM 0.32 has one for each output, and 0.36 one in all."""
    if (packed := getattr(step, "packed_logprobs", None)) is not None:
        return [(packed, row) for row in packed.cu_num_generated_tokens]
    return [(each.new_logprobs if each.new_token_ids else None, 0) for each in step.outputs]


def _end_turn(trajectory: Trajectory, reason: str) -> None:
    if reason == "stop":
        trajectory.stop()
    elif reason == "length":
        trajectory.status = Status.WAITING
    else:
        raise RunError(f"vLLM ended a response with {reason!r}. Its log above says why.")
