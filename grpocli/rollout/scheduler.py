"""Collect a step's rollout in rounds: start groups in the free slots, decode, and take the groups that are whole.

Without --partial_rollouts the staleness is 0 and a round has no length limit, which gives whole batches.
"""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

from grpocli.config.sections import RolloutConfig
from grpocli.errors import Interrupted
from grpocli.prompts.history import History, Selection
from grpocli.prompts.stream import PromptStream
from grpocli.records import Arrays, Group, Progress
from grpocli.rollout import balance
from grpocli.rollout.backlog import Backlog, Ticket
from grpocli.rollout.balance import Load
from grpocli.rollout.collection import Intake, Rollout
from grpocli.rollout.generation import Replicas, ResponseGenerator
from grpocli.rollout.in_flight import InFlight
from grpocli.rollout.labels import Label
from grpocli.rollout.loans import Loans
from grpocli.rollout.sampler import Sampling
from grpocli.rollout.share import Share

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


@dataclass(frozen=True)
class Collected:
    rollout: Rollout
    in_flight: InFlight
    prompts_drawn: int


class Scheduler:
    """`collect` changes no state, so a run that ends during a step can still save the step before."""

    def __init__(
        self,
        config: RolloutConfig,
        stream: PromptStream,
        history: History,
        label: Callable[[Group], Label],
        replicas: Replicas,
    ) -> None:
        self.config, self.stream, self.history, self.label = config, stream, history, label
        self.in_flight = InFlight()
        self._replicas = replicas
        self._settings = {name: getattr(config, name) for name in _SETTINGS}
        self._stored_settings = self._settings
        self.slots: int | None = None  # of each replica
        if config.partial_rollouts:
            self.slots = balance.slots_per_replica(config.rollout_batch_size, config.num_samples, replicas.count)

    def collect(self, generator: ResponseGenerator, sampling: Sampling, step: int, progress: Progress) -> Collected:
        """A collective. Raises Interrupted on all ranks if any was asked to stop."""
        with closing(Share(generator, sampling, self.slots)) as share:
            return _Rounds(self, self._replicas, share, step, progress).run()

    def commit(self, collected: Collected) -> None:
        """Call once the rollout is trained on."""
        self.in_flight = collected.in_flight
        self.stream.drawn = collected.prompts_drawn
        for group, label in zip(collected.rollout.groups, collected.rollout.labels, strict=True):
            self.history.record(group, is_useful=label.informative)

    def state_dict(self) -> dict[str, Any]:
        return {"in_flight_settings": self._settings}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stored_settings = state.get("in_flight_settings", self._settings)

    def state_arrays(self) -> Arrays:
        return self.in_flight.to_arrays(self._replicas)

    def load_state_arrays(self, arrays: Arrays) -> None:
        self.in_flight = InFlight.from_arrays(arrays, self._replicas, self.slots)
        changed = [name for name, value in self._settings.items() if self._stored_settings[name] != value]
        if changed and self.in_flight.tickets:
            log.info(
                f"The {len(self.in_flight.tickets)} groups in flight are dropped, since --{changed[0]} has changed."
            )
            self.in_flight = InFlight()


class _Rounds:
    """One step's."""

    def __init__(self, scheduler: Scheduler, replicas: Replicas, share: Share, step: int, progress: Progress) -> None:
        config = self._config = scheduler.config
        self._replicas, self._share, self._progress = replicas, share, progress
        self._stream, self._carried = scheduler.stream, scheduler.in_flight.ours
        tickets = scheduler.in_flight.tickets
        self._backlog = Backlog(tickets, step, config.rollout_batch_size, config.num_samples, config.staleness_limit)
        self._loans = Loans(replicas, tickets)
        self._intake = Intake(config, scheduler.label)
        self._selection = Selection(scheduler.stream, scheduler.history)
        self._slots = scheduler.slots
        self._loads: list[Load] = []
        self._open_responses = self._mean_open_length = 0
        self._finishes = count()
        self._grading_seconds = 0.0

    def run(self) -> Collected:
        started = time.perf_counter()
        self._show_progress()
        held = self._loans.lend(self._carried, self._stream.at, self._slots)
        self._share.take_up(held, self._stream.at, self._loans.borrowed)
        self._exchange_reports()
        while wanted := self._intake.wanted:
            if tickets := self._worth_grading(wanted):
                self._take(tickets)
            else:
                self._start(min(self._free_groups, self._backlog.headroom(wanted)))
                self._share.advance(self._round_tokens(), self._show_progress)
                self._exchange_reports()
        return self._finish(time.perf_counter() - started)

    @property
    def _free_groups(self) -> int:
        """Free slots count for less as the open responses near the length limit, which soon frees them all."""
        batch, size = self._config.rollout_batch_size, self._config.num_samples
        free = (batch * size - self._open_responses) // size
        share_to_go = 1 - self._mean_open_length / self._config.generate_max_length
        return free if free * share_to_go >= _FEWEST_FREE * batch else 0

    def _worth_grading(self, wanted: int) -> list[Ticket]:
        """The sampler waits for grades, so they are asked for only when they may end the step or free a slot."""
        backlog = self._backlog
        needs_room = self._intake.replaces_each and backlog.headroom(wanted) < self._free_groups
        if len(backlog.whole) < wanted and not needs_room:
            return []
        tickets = backlog.takeable(wanted)
        return tickets if needs_room or len(tickets) == wanted else []

    def _take(self, tickets: list[Ticket]) -> None:
        started = time.perf_counter()
        self._share.return_finished(self._loans.send_home)
        self._intake.add(self._share.grade({ticket.key: self._stream.at(ticket.key) for ticket in tickets}))
        self._backlog.remove(tickets)
        self._grading_seconds += time.perf_counter() - started

    def _start(self, groups: int) -> None:
        if groups <= 0:
            return
        keys = [self._selection.next_key() for _ in range(groups)]
        new = [(self._config.num_samples, 0)] * groups
        tickets = self._backlog.start(keys, balance.deal(new, self._loads, self._mean_open_length, self._slots))
        self._share.start([self._stream.at(each.key) for each in tickets if each.replica == self._replicas.ours])

    def _round_tokens(self) -> int:
        """It grows with the responses in flight, so it needs no guess at their lengths."""
        config = self._config
        if not config.partial_rollouts:
            return config.generate_max_length
        return min(_LONGEST_ROUND, max(_SHORTEST_ROUND, self._mean_open_length // _ROUNDS_PER_RESPONSE))

    def _exchange_reports(self) -> None:
        reports = self._replicas.world.gather(tuple(self._share.report()))  # a plain tuple unpickles far faster
        responses, tokens, finished_parts, is_asked_to_stop = zip(*reports, strict=True)
        if any(is_asked_to_stop):
            raise Interrupted
        leaders = slice(None, None, self._replicas.ranks_each)
        self._loads = list(zip(responses[leaders], tokens[leaders], strict=True))
        self._open_responses = sum(responses[leaders])
        self._mean_open_length = sum(tokens[leaders]) // max(1, self._open_responses)
        self._backlog.count_finished(chain(*finished_parts[leaders]))

    def _show_progress(self) -> None:
        """This replica's responses, of which a step that replaces groups needs more than it knows."""
        done = next(self._finishes)
        expected = self._config.num_samples * -(-self._config.rollout_batch_size // self._replicas.count)
        self._progress(done, max(done, expected))

    def _finish(self, seconds: float) -> Collected:
        share, rollout = self._share, self._intake.finish()
        in_flight = InFlight(tuple(self._backlog.tickets.values()), self._loans.send_home(share.pause()))
        figures = self._replicas.gather((share.sampled_tokens, share.batch.usage, share.ran_ahead))
        tokens, usages, ran_ahead = zip(*figures, strict=True)
        if steps := max(usage.steps for usage in usages):
            rollout.occupancy = sum(tokens) / (steps * sum(usage.slots for usage in usages))
        rollout.sampler_is_too_small = any(ran_ahead)
        rollout.generate_seconds = seconds - self._grading_seconds
        rollout.verify_seconds = self._grading_seconds
        rollout.prompts_skipped = self._selection.skipped
        rollout.groups_in_flight = len(in_flight.tickets)
        return Collected(rollout, in_flight, self._selection.position)
