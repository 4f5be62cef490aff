"""The one way from prompts to graded groups, for training, evaluation and the dry run."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import count
from operator import attrgetter

from grpocli.cluster.heartbeat import Abandoned, abandonable
from grpocli.cluster.replicas import Replicas
from grpocli.errors import Interrupted
from grpocli.inference.sampler import Sampler, SamplingParams
from grpocli.records import Progress, Prompt
from grpocli.reward.pending import PendingScore
from grpocli.reward.scorer import Scorer
from grpocli.rollout.balance import Load
from grpocli.rollout.environments import Environment, NextTurn
from grpocli.trajectory import Group, Key, Status, Trajectory, TrajectoryMetadata

# Tokens drawn past the quotas depend on the hardware, so they are dropped unless that costs more than this share.
_MOST_DROPPED = 0.2
_STRIDES_PER_DELAY = 4
_SECONDS_BETWEEN_STOP_CHECKS = 0.2
_BY_KEY = attrgetter("key")


class RolloutWorker:
    """Samples one replica's trajectories under one set of weights, and starts to grade each as it ends.

    After each turn it asks the environment what follows. A group is graded by the replica that started it.
    """

    def __init__(
        self,
        sampler: Sampler,
        environment: Environment,
        scorer: Scorer,
        replicas: Replicas,
        stop: Callable[[], bool],
        sampling: SamplingParams,
        *,
        training: bool,
        slots: int | None = None,
    ) -> None:
        self.batch, self.replicas = sampler.open_batch(sampling, slots), replicas
        self._environment, self._scorer, self._stop = environment, scorer, stop
        self._sampling, self._training = sampling, training
        self._open: list[Trajectory] = []  # one that has ended past its quota counts as open until the quota is there
        self._finished: dict[Key, Trajectory] = {}
        self._unreported: list[int] = []  # the group of each trajectory that has finished since the last report
        self._graded_here: set[int] = set()  # groups that this very rank grades
        self._pending: dict[Key, PendingScore] = {}
        self._sampled = 0  # tokens, less those of the open trajectories
        self._decoded = 0  # the length of all rounds so far
        self._replies: dict[Trajectory, tuple[int, Future[NextTurn]]] = {}  # each with the `_decoded` at which it joins
        self._on_finish: Callable[[], None] = lambda: None
        self.ran_ahead, self.wait_seconds = False, 0.0

    def start(self, prompts: Sequence[Prompt]) -> None:
        self._take_charge(prompt.key for prompt in prompts)
        self._add([Trajectory(prompt, sample) for prompt in prompts for sample in range(self._sampling.n)])

    def resume(self, trajectories: Iterable[Trajectory], our_groups: Iterable[int]) -> None:
        """Continues what an earlier step paused. It works on copies, so that step can still be saved."""
        self._take_charge(our_groups)
        prompts: dict[int, Prompt] = {}  # a sampler shares a prompt's cache among trajectories with the same object
        copies = [
            each.copy(prompts.setdefault(each.prompt.key, each.prompt)) for each in sorted(trajectories, key=_BY_KEY)
        ]
        self._sampled -= sum(each.sampled for each in copies)
        self._finish([each for each in copies if each.status is Status.DONE])
        self._add([each for each in copies if each.status is not Status.DONE])

    def advance(self, tokens: int, on_finish: Callable[[], None]) -> None:
        """Runs one round of decoding, in which every open trajectory gains that many tokens, ends or waits for a reply.

        A reply joins a fixed number of tokens after its call, however soon it comes, so the clock decides nothing.
        """
        self._on_finish, delay = on_finish, self._environment.delay
        stride = max(1, delay // _STRIDES_PER_DELAY) if delay else tokens
        for done in range(0, tokens, stride):
            if self._open and not self._stop():
                self._decode(min(stride, tokens - done))
                self._join_replies(due_by=self._decoded, stop=self._stop)
            self._finish([each for each in self._open if each.status is Status.DONE and each.sampled <= each.quota])
            self._open = [each for each in self._open if each.key not in self._finished]

    def _decode(self, tokens: int) -> None:
        self._decoded += tokens
        for trajectory in self._open:
            trajectory.quota += tokens * (trajectory not in self._replies)
        for trajectory in self.batch.advance(self._should_stop):
            if not self._environment.delay:
                self._ask_environment(trajectory)
        # A call has effects, so a turn that a sampler has run ahead to end is not answered before its quota is there.
        for trajectory in self._open if self._environment.delay else ():
            is_unanswered = trajectory.status is Status.WAITING and trajectory not in self._replies
            if is_unanswered and trajectory.sampled <= trajectory.quota:
                trajectory.quota = trajectory.sampled
                self._ask_environment(trajectory)

    def _ask_environment(self, trajectory: Trajectory) -> None:
        following = self._environment.step(trajectory, self._room(trajectory))
        if isinstance(following, Future):
            self._replies[trajectory] = self._decoded + self._environment.delay, following
        else:
            self._go_on(trajectory, following)

    def _join_replies(self, due_by: float, stop: Callable[[], bool]) -> None:
        for trajectory, (due, future) in list(self._replies.items()):
            started = time.perf_counter()
            while due <= due_by and not stop() and not self._environment.wait(future, _SECONDS_BETWEEN_STOP_CHECKS):
                pass
            self.wait_seconds += time.perf_counter() - started
            if due <= due_by and future.done():
                self.replicas.world.heartbeat.beat()  # Thousands of calls may be queued, and each is progress.
                self._go_on(trajectory, self._replies.pop(trajectory)[1].result())

    def _go_on(self, trajectory: Trajectory, following: NextTurn) -> None:
        """All turns share one budget. Where what follows would leave no room for another, the response is cut off."""
        trajectory.replies += (following.reply,) if following.reply else ()
        inserted = following.token_ids
        if inserted is not None and self._room(trajectory, len(inserted)) > 0:
            trajectory.insert(inserted)
            self._begin_turns([trajectory])
            return
        trajectory.status = Status.DONE
        trajectory.stopped &= inserted is None and not following.is_cut_off
        self._environment.forget(trajectory)
        self._start_grading(trajectory)
        self._on_finish()

    def _room(self, trajectory: Trajectory, to_insert: int = 0) -> int:
        """The tokens that it may still sample."""
        beyond_allowance = trajectory.length - trajectory.sampled + to_insert - self._sampling.max_inserted
        return self._sampling.limit_for(trajectory.prompt) - trajectory.sampled - max(0, beyond_allowance)

    def exchange_reports(self) -> tuple[list[Load], list[int]]:
        """Collective: returns each replica's load, and the group of every trajectory that has newly finished.

        Raises Interrupted on all ranks if any was asked to stop.
        """
        load = len(self._open), sum(each.quota for each in self._open)
        reports, self._unreported = self.replicas.world.gather((load, self._unreported, self._stop())), []
        if any(is_asked_to_stop for *_, is_asked_to_stop in reports):
            raise Interrupted
        reports = reports[:: self.replicas.ranks_each]
        return [load for load, *_ in reports], [key for _, keys, _ in reports for key in keys]

    def sample_to_the_end(self, prompts: Sequence[Prompt], progress: Progress, *, grades: bool = True) -> None:
        """Collective: samples every response to these prompts, which the replicas take in turn."""
        ours, done = prompts[self.replicas.ours :: self.replicas.count], count(1)
        progress(0, total := len(ours) * self._sampling.n)
        self.start(ours)
        if not grades:
            self._graded_here.clear()
        while self._open and not self._stop():
            self.advance(self._sampling.max_tokens, lambda: progress(next(done), total))
        self.exchange_reports()

    def grade(self, prompts: Sequence[Prompt], grading_replica: Mapping[int, int]) -> list[Group]:
        """Collective: grades these finished groups, which then leave the workers."""
        leaving = [self._finished.pop(key) for key in list(self._finished) if key[0] in grading_replica]
        away = [each for each in leaving if grading_replica[each.prompt.key] != self.replicas.ours]
        here = [each for each in leaving if grading_replica[each.prompt.key] == self.replicas.ours]
        here += self.replicas.send(away, lambda each: grading_replica[each.prompt.key])
        ours = sorted((each for each in here if each.prompt.key in self._graded_here), key=_BY_KEY)
        pending = [self._pending.pop(each.key) if each.key in self._pending else self._submit(each) for each in ours]
        try:
            graded = self._collect_scores(pending)
        except Abandoned as abandoned:
            raise abandoned.reason from None
        responses, samples = self._share(graded), range(self._sampling.n)
        return [Group(prompt, tuple(responses[prompt.key, sample] for sample in samples)) for prompt in prompts]

    @property
    def sampled_tokens(self) -> int:
        return self._sampled + sum(each.sampled for each in self._open)

    def pause(self) -> list[Trajectory]:
        """All that has not been graded, for a later step to resume."""
        self.ran_ahead = sum(each.sampled - each.quota for each in self._open) > _MOST_DROPPED * self.sampled_tokens
        for trajectory in self._open:
            if not self.ran_ahead:
                trajectory.rewind(trajectory.quota)
            if trajectory.status is Status.WAITING and trajectory not in self._replies:
                self._ask_environment(trajectory)
        self._join_replies(due_by=math.inf, stop=bool)  # so that a checkpoint holds results, and no calls
        return [*self._finished.values(), *self._open]

    def close(self) -> None:
        self.batch.close()
        for trajectory in self._open:
            self._environment.forget(trajectory)
        for pending in self._pending.values():  # a later step grades these afresh, as a resumed run would
            pending.cancel()

    def _take_charge(self, groups: Iterable[int]) -> None:
        """The ranks of a replica share out its groups."""
        count, ranks = self.replicas.count, self.replicas.ranks_each
        self._graded_here.update(key for key in groups if key // count % ranks == self.replicas.world.rank % ranks)

    def _add(self, trajectories: list[Trajectory]) -> None:
        for trajectory in trajectories:
            trajectory.quota = trajectory.sampled
        self._open += trajectories
        self._begin_turns(trajectories)

    def _begin_turns(self, trajectories: list[Trajectory]) -> None:
        for each in trajectories:
            each.begin_turn(min(each.sampled + self._room(each), self._environment.turn_limit(each)))
        self.batch.add(trajectories)

    def _finish(self, trajectories: list[Trajectory]) -> None:
        self._finished.update((each.key, each) for each in trajectories)
        self._unreported += [each.prompt.key for each in trajectories]
        self._sampled += sum(each.sampled for each in trajectories)

    def _should_stop(self) -> bool:
        """Samplers ask this as they decode, which shows progress long before a response ends."""
        self.replicas.world.heartbeat.beat()
        return self._stop()

    def _submit(self, trajectory: Trajectory) -> PendingScore:
        return self._scorer.submit(trajectory, training=self._training)

    def _start_grading(self, trajectory: Trajectory) -> None:
        """Once a group is whole here, with any part from an earlier step, the rewards that take groups start too."""
        if trajectory.prompt.key not in self._graded_here:
            return
        self._pending[trajectory.key] = self._submit(trajectory)
        keys = [(trajectory.prompt.key, sample) for sample in range(self._sampling.n)]
        if all(key in self._pending or key in self._finished for key in keys):
            self._pending |= {key: self._submit(self._finished[key]) for key in keys if key not in self._pending}
            self._scorer.start_group([self._pending[key] for key in keys])

    @abandonable
    def _collect_scores(self, pending: list[PendingScore]) -> dict[Key, TrajectoryMetadata]:
        scored = zip(pending, self._scorer.scores(pending, training=self._training), strict=True)
        return {
            each.trajectory.key: TrajectoryMetadata.of(each.trajectory, score, each.text, each.turns)
            for each, score in scored
        }

    def _share(self, ours: dict[Key, TrajectoryMetadata]) -> dict[Key, TrajectoryMetadata]:
        """Collective: every rank gets all the metadata, and rank 0 the texts. The tokens stay where they are."""
        world = self.replicas.world
        if world.size == 1:
            return ours
        bare = {key: replace(each, text="", turns=(), trajectory=None) for key, each in ours.items()}
        everyone = {key: each for part in world.gather(bare) for key, each in part.items()} | ours
        for texts in world.exchange(
            [{key: (each.text, each.turns) for key, each in ours.items()}] + [{}] * (world.size - 1)
        ):
            everyone |= {key: replace(everyone[key], text=text, turns=turns) for key, (text, turns) in texts.items()}
        return everyone
