"""Step a vLLM engine in rounds. Its requests stay alive between them, so nothing is prefilled again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from grpocli.errors import RunError
from grpocli.prompts.chat_format import ChatFormat
from grpocli.rollout.sampler import Draft, Sampling, Usage

_STEPS_BETWEEN_STOP_CHECKS = 16


@dataclass(frozen=True)
class _Request:
    draft: Draft
    inherited: int  # tokens from earlier requests, which vLLM takes for part of the prompt
    # Read from here once a round: streaming would build an output object for every token.
    state: Any

    @property
    def is_behind(self) -> bool:
        sampled = self.inherited - len(self.draft.inserted) + self.state.detokenizer.num_output_tokens()
        return sampled < self.draft.quota


class VllmBatch:
    """`request` hands a draft to the engine and gives its name. `agrees` makes a replica's ranks stop together."""

    def __init__(
        self,
        engine: Any,
        request: Callable[[Draft], str],
        agrees: Callable[[bool], bool],
        sampling: Sampling,
        chat_format: ChatFormat,
    ) -> None:
        self.usage = Usage()
        self._engine, self._request, self._agrees = engine, request, agrees
        self._sampling, self._chat_format = sampling, chat_format
        self._requests: dict[str, _Request] = {}

    def add(self, drafts: Sequence[Draft]) -> None:
        outputs = self._engine.output_processor
        for draft in drafts:
            name = self._request(draft)
            (internal_name,) = outputs.external_req_ids[name]
            self._requests[name] = _Request(draft, len(draft.tokens), outputs.request_states[internal_name])

    def advance(self, stop: Callable[[], bool]) -> Iterator[Draft]:
        scheduler = self._engine.engine_core.engine_core.scheduler
        while any(each.is_behind for each in reversed(self._requests.values())):
            if self.usage.steps % _STEPS_BETWEEN_STOP_CHECKS == 0 and self._agrees(stop()):
                return
            finished = [output for output in self._engine.step() if output.finished]
            self.usage.count(len(scheduler.running) + len(finished))
            yield from map(self._finish, finished)
        for name, request in list(self._requests.items()):
            self._copy(request, request.state.detokenizer.output_token_ids, request.state.logprobs_processor.logprobs)
            if request.draft.stopped:
                self._engine.abort_request([name])
                yield self._requests.pop(name).draft

    def close(self) -> None:
        self._engine.abort_request(list(self._requests))
        self._requests.clear()
        # Where vLLM schedules ahead, a batch is still under way, and it holds cache blocks that a wake must reset.
        while self._engine.engine_core.engine_core.batch_queue:
            self._engine.step()

    def _finish(self, request_output: Any) -> Draft:
        (output,) = request_output.outputs
        if output.finish_reason not in ("stop", "length"):
            raise RunError(f"vLLM ended a response with {output.finish_reason!r}. Its log above says why.")
        request = self._requests.pop(request_output.request_id)
        self._copy(request, output.token_ids, output.logprobs)
        request.draft.stopped |= output.finish_reason == "stop"
        return request.draft

    def _copy(self, request: _Request, tokens: Sequence[int], logprobs: Any) -> None:
        """vLLM looks for stop strings in its own tokens only, so one that began before the pause is found here."""
        draft, sampling = request.draft, self._sampling
        near_the_pause = sampling.stop_reach if request.inherited else 0
        for index in range(len(draft.tokens) - request.inherited, len(tokens)):
            draft.append(tokens[index], logprobs.logprobs[index], sampling.weights_step)
            if index < near_the_pause and sampling.ends_in_stop_string(draft.tokens, self._chat_format):
                draft.stopped = True
                return
