"""Collect a step's rollout in rounds: start groups in the free slots, decode, and take the groups that are whole.

Without --partial_rollouts the staleness is 0 and a round has no length limit, which gives whole batches.
"""

import logging
import time
from collections.abc import Callable, Mapping
from functools import cache
from itertools import count
from typing import Any

from grpocli.cluster.replicas import Replicas
from grpocli.config.sections import RolloutConfig
from grpocli.prompts.history import History, Selection
from grpocli.prompts.stream import PromptStream
from grpocli.records import Arrays, Progress, Prompt
from grpocli.rollout import balance
from grpocli.rollout.batch import DynamicSamplingFilter, RolloutBatch
from grpocli.rollout.buffer import PendingGroup, RolloutBuffer
from grpocli.rollout.in_flight import InFlight
from grpocli.rollout.labels import Label
from grpocli.rollout.worker import RolloutWorker
from grpocli.solutions.hints import Hints
from grpocli.trajectory import Group

log = logging.getLogger(__name__)

# A slot idles for half a round after each response, and each round costs an exchange between the ranks.
_ROUNDS_PER_RESPONSE = 8
_SHORTEST_ROUND, _LONGEST_ROUND = 2, 256  # in tokens
# Filling a smaller share of the slots would only unbalance the replicas, and leave prefixes to compute again.
_FEWEST_FREE = 0.05
# What responses in flight were drawn under, and what their deadlines rest on.
_SETTINGS = """
    partial_rollouts max_staleness rollout_batch_size num_samples temperature top_p top_k renormalise
    generate_max_length thinking_budget stop
""".split()


class Scheduler:
    """Chooses each step's prompts, and keeps what is in flight from one step to the next.

    Only `commit` changes its state, so a run that ends during a step can still save the step before.
    """

    def __init__(
        self,
        config: RolloutConfig,
        stream: PromptStream,
        history: History,
        label: Callable[[Group], Label],
        replicas: Replicas,
        responses_in_flight: int | None = None,
        hints: Hints | None = None,
    ) -> None:
        self.config, self.stream, self.history, self.label = config, stream, history, label
        self.hints = hints
        self.in_flight = InFlight()
        self._replicas = replicas
        self._settings = {name: getattr(config, name) for name in _SETTINGS}
        self._stored_settings = self._settings
        self.groups_in_flight = (responses_in_flight or 0) // config.num_samples or config.rollout_batch_size
        self.slots: int | None = None  # of each replica
        if config.partial_rollouts:
            self.slots = balance.slots_per_replica(self.groups_in_flight, config.num_samples, replicas.count)

    def collect(self, worker: RolloutWorker, step: int, progress: Progress) -> RolloutBatch:
        """Collective: raises Interrupted on all ranks if any was asked to stop."""
        return _Rounds(self, worker, step, progress).run()

    def prompt_of(self, group: PendingGroup) -> Prompt:
        prompt = self.stream.at(group.key)
        return self.hints.added_to(prompt, group.hint_share) if self.hints else prompt

    def commit(self, batch: RolloutBatch) -> None:
        """Call once the batch is trained on."""
        self.in_flight, self.stream.drawn = batch.in_flight, batch.prompts_drawn
        for group, label in zip(batch.groups, batch.labels, strict=True):
            self.history.record(group, is_useful=label.informative)
        if self.hints:
            self.hints.observe(batch.groups)

    def state_dict(self) -> dict[str, Any]:
        return {"in_flight_settings": self._settings} | (self.hints.state_dict() if self.hints else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stored_settings = state.get("in_flight_settings", self._settings)
        if self.hints:
            self.hints.load_state_dict(state)

    def state_arrays(self) -> Arrays:
        return self.in_flight.to_arrays(self._replicas, self.prompt_of)

    def load_state_arrays(self, arrays: Arrays) -> None:
        self.in_flight = InFlight.from_arrays(arrays, self._replicas, self.prompt_of)
        changed = [name for name, value in self._settings.items() if self._stored_settings[name] != value]
        if changed and self.in_flight.groups:
            log.info(
                f"The {len(self.in_flight.groups)} groups in flight are dropped, since --{changed[0]} has changed."
            )
            self.in_flight = InFlight()


class _Rounds:
    """Runs one training step's decoding rounds, until enough groups have finished."""

    def __init__(self, scheduler: Scheduler, worker: RolloutWorker, step: int, progress: Progress) -> None:
        config = self._config = scheduler.config
        self._worker, self._replicas, self._progress = worker, worker.replicas, progress
        self._prompt_of, self._slots, self._carried = cache(scheduler.prompt_of), scheduler.slots, scheduler.in_flight
        self._hint_share = scheduler.hints.share if scheduler.hints else 0.0
        sizes = config.rollout_batch_size, config.num_samples, config.staleness_limit
        self._buffer = RolloutBuffer(self._carried.groups, step, *sizes)
        self._filter = DynamicSamplingFilter(config, scheduler.label)
        self._selection = Selection(scheduler.stream, scheduler.history)
        self._most_groups = scheduler.groups_in_flight
        self._finishes = count()
        self._grading_seconds = 0.0

    def run(self) -> RolloutBatch:
        started = time.perf_counter()
        self._show_progress()
        if groups := self._carried.groups:
            trajectories = balance.rebalance(self._carried.trajectories, self._replicas, self._slots)
            self._worker.resume(trajectories, [each.key for each in groups if each.replica == self._replicas.ours])
        self._exchange_reports()
        while wanted := self._filter.wanted:
            if keys := self._worth_grading(wanted):
                self._grade(keys)
            else:
                self._start(min(self._free_groups, self._buffer.headroom(wanted)))
                self._worker.advance(self._round_tokens(), self._show_progress)
                self._exchange_reports()
        return self._finish(time.perf_counter() - started)

    @property
    def _free_groups(self) -> int:
        """Free slots count for less as the open responses near the length limit, which soon frees them all."""
        most, size = self._most_groups, self._config.num_samples
        free = (most * size - self._open_responses) // size
        share_to_go = 1 - self._mean_open_length / self._config.generate_max_length
        return free if free > 0 and free * share_to_go >= _FEWEST_FREE * most else 0

    def _worth_grading(self, wanted: int) -> list[int]:
        """The sampler waits for grades, so they are asked for only when they may end the step or free a slot."""
        needs_room = self._filter.replaces_each and self._buffer.headroom(wanted) < self._free_groups
        if len(self._buffer.whole) < wanted and not needs_room:
            return []
        keys = self._buffer.takeable(wanted)
        return keys if needs_room or len(keys) == wanted else []

    def _grade(self, keys: list[int]) -> None:
        started = time.perf_counter()
        prompts = [self._prompt_of(self._buffer.groups[key]) for key in keys]
        self._filter.add(self._worker.grade(prompts, self._buffer.take(keys)))
        self._grading_seconds += time.perf_counter() - started

    def _start(self, groups: int) -> None:
        ours, new = [], [(self._config.num_samples, 0)] * groups
        for replica in balance.assign(new, self._loads, self._mean_open_length, self._slots):
            group = self._buffer.start(self._selection.next_key(), replica, self._hint_share)
            if replica == self._replicas.ours:
                ours.append(self._prompt_of(group))
        self._worker.start(ours)

    def _round_tokens(self) -> int:
        """It grows with the responses in flight, so it needs no guess at their lengths."""
        config = self._config
        if not config.partial_rollouts:
            return config.generate_max_length
        return min(_LONGEST_ROUND, max(_SHORTEST_ROUND, self._mean_open_length // _ROUNDS_PER_RESPONSE))

    def _exchange_reports(self) -> None:
        self._loads, finished = self._worker.exchange_reports()
        self._open_responses, tokens = map(sum, zip(*self._loads, strict=True))
        self._mean_open_length = tokens // max(1, self._open_responses)
        self._buffer.count_finished(finished)

    def _show_progress(self) -> None:
        """Counts this replica's responses. A step that replaces groups can need more than were expected."""
        done = next(self._finishes)
        expected = self._config.num_samples * -(-self._config.rollout_batch_size // self._replicas.count)
        self._progress(done, max(done, expected))

    def _finish(self, seconds: float) -> RolloutBatch:
        worker, batch = self._worker, self._filter.finish()
        batch.in_flight = InFlight(tuple(self._buffer.groups.values()), worker.pause())
        sampled = worker.sampled_tokens
        tokens, usages, ran_ahead = zip(
            *self._replicas.gather((sampled, worker.batch.usage, worker.ran_ahead)), strict=True
        )
        if steps := max(usage.steps for usage in usages):
            batch.occupancy = sum(tokens) / (steps * sum(usage.slots for usage in usages))
        batch.tool_wait_seconds = max(self._replicas.gather(worker.wait_seconds))
        batch.sampler_is_too_small = any(ran_ahead)
        batch.generate_seconds, batch.verify_seconds = seconds - self._grading_seconds, self._grading_seconds
        batch.prompts_drawn, batch.prompts_skipped = self._selection.position, self._selection.skipped
        return batch
