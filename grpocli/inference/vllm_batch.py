"""Step a vLLM engine in rounds. Its requests stay alive between them, so nothing is prefilled again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from grpocli.errors import RunError
from grpocli.inference.sampler import Usage
from grpocli.prompts.chat_format import ChatFormat
from grpocli.trajectory import Status, Trajectory

_STEPS_BETWEEN_STOP_CHECKS = 16


class _StopFinder:
    """Takes the place of vLLM's detokenizer, which would decode every token to find a stop string."""

    def __init__(self, stops: ChatFormat, trajectory: Trajectory) -> None:
        self._stops, self._earlier = stops, trajectory.end_of_turn(stops.stop_reach).tolist()
        self.output_token_ids: list[int] = []

    def num_output_tokens(self) -> int:
        return len(self.output_token_ids)

    def get_next_output_text(self, finished: bool, delta: bool) -> str:
        return ""

    def update(self, new_token_ids: list[int], stop_terminated: bool) -> str | None:
        """vLLM ends the request if this returns a text."""
        stops, tokens = self._stops, self.output_token_ids
        for token in new_token_ids:
            tokens.append(token)
            if token in stops.may_end_stop_string and stops.ends_in_stop_string(
                self._earlier + tokens[-stops.stop_reach :]
            ):
                return "stop"
        return None


@dataclass(frozen=True)
class _Request:
    """One turn of a trajectory in the engine, which takes all earlier tokens for part of the prompt."""

    trajectory: Trajectory
    sampled_before: int
    state: Any  # vLLM's own, which is read once a round: streaming would build an output object for every token

    @property
    def is_behind(self) -> bool:
        return self.sampled_before + self.state.detokenizer.num_output_tokens() < self.trajectory.quota


class VllmBatch:
    """The trajectories in a vLLM engine.

    `request` hands one to the engine and returns its name. `agrees` makes a replica's ranks stop together.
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
        self._requests: dict[str, _Request] = {}

    def add(self, trajectories: Sequence[Trajectory]) -> None:
        outputs = self._engine.output_processor
        for trajectory in trajectories:
            name = self._request(trajectory)
            (internal_name,) = outputs.external_req_ids[name]
            state = outputs.request_states[internal_name]
            if self._stops.stop_strings:
                state.detokenizer = _StopFinder(self._stops, trajectory)
            self._requests[name] = _Request(trajectory, trajectory.sampled, state)

    def advance(self, stop: Callable[[], bool]) -> Iterator[Trajectory]:
        scheduler = self._engine.engine_core.engine_core.scheduler
        while any(each.is_behind for each in reversed(self._requests.values())):
            if self.usage.steps % _STEPS_BETWEEN_STOP_CHECKS == 0 and self._agrees(stop()):
                return
            finished = [output for output in self._engine.step() if output.finished]
            self.usage.count(len(scheduler.running) + len(finished))
            yield from map(self._finish, finished)
        for request in self._requests.values():
            self._copy(request, request.state.detokenizer.output_token_ids, request.state.logprobs_processor.logprobs)

    def close(self) -> None:
        self._engine.abort_request(list(self._requests))
        self._requests.clear()
        # Where vLLM schedules ahead, a batch is still under way, and it holds cache blocks that a wake must reset.
        while self._engine.engine_core.engine_core.batch_queue:
            self._engine.step()

    def _finish(self, request_output: Any) -> Trajectory:
        (output,) = request_output.outputs
        if output.finish_reason not in ("stop", "length"):
            raise RunError(f"vLLM ended a response with {output.finish_reason!r}. Its log above says why.")
        request = self._requests.pop(request_output.request_id)
        self._copy(request, output.token_ids, output.logprobs)
        request.trajectory.status = Status.WAITING
        request.trajectory.stopped |= output.finish_reason == "stop"
        return request.trajectory

    def _copy(self, request: _Request, tokens: Sequence[int], logprobs: Any) -> None:
        trajectory = request.trajectory
        for index in range(trajectory.sampled - request.sampled_before, len(tokens)):
            trajectory.append(tokens[index], logprobs.logprobs[index], self._policy_version)
