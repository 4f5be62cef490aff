"""Spread prompts over the ranks, grade while generating, and tell every rank of all the groups."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from grpocli.cluster.pulse import Abandoned, abandonable
from grpocli.cluster.world import World
from grpocli.errors import Interrupted
from grpocli.prompts.chat_format import ChatFormat
from grpocli.records import Completion, Group, Progress, Prompt, Response, StepReward
from grpocli.reward.process import ProcessScorer
from grpocli.reward.scorer import Scorer, Submission
from grpocli.rollout.sampler import Finished, Sampler, Sampling

T = TypeVar("T")
Key = tuple[int, int]  # a prompt's place, and the sample's number


@dataclass(frozen=True)
class Replicas:
    """The copies of the sampler, each on consecutive ranks."""

    world: World
    ranks_each: int

    @property
    def count(self) -> int:
        return self.world.size // self.ranks_each

    @property
    def ours(self) -> int:
        return self.world.rank // self.ranks_each

    def gather(self, value: T) -> list[T]:
        """Each replica's value, on which its ranks agree."""
        return self.world.gather(value)[:: self.ranks_each]

    def exchange(self, parcels: Sequence[T]) -> list[T]:
        """Send each replica its parcel, and return the one that each sent here. Like ranks deal with one another."""
        peers = slice(self.world.rank % self.ranks_each, None, self.ranks_each)
        by_rank: list[Any] = [None] * self.world.size
        by_rank[peers] = parcels
        return self.world.exchange(by_rank)[peers]


@dataclass(frozen=True)
class Generated:
    groups: list[Group]
    generate_seconds: float  # on the slowest rank
    verify_seconds: float  # the wait for grades after generation ended


@dataclass(frozen=True)
class ResponseGenerator:
    sampler: Sampler
    scorer: Scorer
    process_scorer: ProcessScorer | None
    chat_format: ChatFormat
    world: World
    ranks_per_replica: int
    stop: Callable[[], bool]

    def __call__(
        self, prompts: Sequence[Prompt], sampling: Sampling, progress: Progress, *, training: bool
    ) -> Generated:
        """A collective. Raises Interrupted on all ranks if any was asked to stop."""
        started = time.perf_counter()
        submissions = self._sample_and_submit(prompts, sampling, progress, training)
        generate_seconds = time.perf_counter() - started
        self._stop_if_asked()
        started = time.perf_counter()
        responses = self.grade(submissions, training=training)
        seconds = self.world.gather((generate_seconds, time.perf_counter() - started))
        groups = [
            Group(prompt, tuple(responses[index, sample] for sample in range(sampling.n)))
            for index, prompt in enumerate(prompts)
        ]
        return Generated(groups, max(each[0] for each in seconds), max(each[1] for each in seconds))

    @property
    def replicas(self) -> Replicas:
        return Replicas(self.world, self.ranks_per_replica)

    def grades(self, place: int) -> bool:
        """A replica's ranks all hold the same completions, and share out the grading by group."""
        return (place // self.replicas.count) % self.ranks_per_replica == self.world.rank % self.ranks_per_replica

    def submit(self, prompt: Prompt, completion: Completion, *, training: bool) -> Submission:
        return self.scorer.submit(prompt, completion, self.chat_format.decode(completion.token_ids), training=training)

    def grade(self, submissions: Mapping[Key, Submission], *, training: bool) -> dict[Key, Response]:
        """A collective. Wait for this rank's grades, and return every rank's responses."""
        order = sorted(submissions)
        try:
            graded = dict(zip(order, self._responses([submissions[key] for key in order], training), strict=True))
        except Abandoned as abandoned:
            raise abandoned.reason from None
        return share_responses(graded, self.world)

    def rehearse(self, prompts: Sequence[Prompt], sampling: Sampling, progress: Progress) -> None:
        """Sample this rank's share only for the memory that it takes. A collective."""
        for _ in self._sample(prompts, sampling, progress):
            pass
        self._stop_if_asked()

    def _sample(self, prompts: Sequence[Prompt], sampling: Sampling, progress: Progress) -> Iterator[Finished]:
        """This replica's share, each with its prompt's place among all the prompts."""
        places = range(self.replicas.ours, len(prompts), self.replicas.count)
        ours = [prompts[place] for place in places]
        progress(0, len(ours) * sampling.n)
        for done, finished in enumerate(self.sampler.generate(ours, sampling, self.beat_and_ask), start=1):
            yield finished._replace(prompt=places[finished.prompt])
            progress(done, len(ours) * sampling.n)

    def _sample_and_submit(
        self, prompts: Sequence[Prompt], sampling: Sampling, progress: Progress, training: bool
    ) -> dict[Key, Submission]:
        submissions = {}
        for place, sample, completion in self._sample(prompts, sampling, progress):
            if self.grades(place):
                submissions[place, sample] = self.submit(prompts[place], completion, training=training)
                self.start_if_whole(submissions, place, sampling.n)
        return submissions

    def start_if_whole(self, submissions: Mapping[Key, Submission], place: int, size: int) -> None:
        if all((place, sample) in submissions for sample in range(size)):
            self.scorer.start_group([submissions[place, sample] for sample in range(size)])

    def beat_and_ask(self) -> bool:
        """Samplers ask this as they decode, which shows progress long before a response ends."""
        self.world.pulse.beat()
        return self.stop()

    def _stop_if_asked(self) -> None:
        if self.world.any(self.stop()):
            raise Interrupted

    @abandonable
    def _responses(self, submissions: list[Submission], training: bool) -> list[Response]:
        scores = self.scorer.scores(submissions, training=training)
        steps: list[tuple[StepReward, ...]] = [()] * len(scores)
        if training and self.process_scorer:
            steps = self.process_scorer.step_rewards(submissions)
        return [
            Response(submission.completion, submission.text, score, each)
            for submission, score, each in zip(submissions, scores, steps, strict=True)
        ]


def share_responses(ours: dict[Key, Response], world: World) -> dict[Key, Response]:
    """A collective. All get the scores and outlines, and rank 0 the texts. The tokens stay where they are."""
    if world.size == 1:
        return ours
    outlined = {key: replace(each, completion=each.completion.outline(), text="") for key, each in ours.items()}
    everyone = {key: response for share in world.gather(outlined) for key, response in share.items()}
    for key, response in ours.items():
        assert isinstance(response.completion, Completion)
        outline = replace(response.completion.outline(), whole=response.completion)
        everyone[key] = replace(everyone[key], completion=outline)
    texts = {key: response.text for key, response in ours.items()}
    for share in world.exchange([texts] + [{}] * (world.size - 1)):
        for key, text in share.items():
            everyone[key] = replace(everyone[key], text=text)
    return everyone
