"""Spread prompts over the ranks, grade while generating, and give every rank all the groups."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from grpocli.cluster.world import World
from grpocli.errors import Interrupted
from grpocli.model.metadata import Vocabulary
from grpocli.records import Group, Progress, Prompt, Response
from grpocli.reward.process import ProcessScorer
from grpocli.reward.scorer import Scorer, Submission
from grpocli.rollout.sampler import Sampler, Sampling


@dataclass(frozen=True)
class Generated:
    groups: list[Group]
    generate_seconds: float  # on the slowest rank
    verify_seconds: float  # the wait for grades after generation ended


@dataclass(frozen=True)
class Generator:
    sampler: Sampler
    scorer: Scorer
    process_scorer: ProcessScorer | None
    vocabulary: Vocabulary
    world: World
    ranks_per_replica: int
    stop: Callable[[], bool]

    def __call__(
        self, prompts: Sequence[Prompt], sampling: Sampling, progress: Progress, *, training: bool
    ) -> Generated:
        """A collective. Raises Interrupted on all ranks if any was asked to stop."""
        replica, place = divmod(self.world.rank, self.ranks_per_replica)
        replicas = self.world.size // self.ranks_per_replica
        ours, started = prompts[replica::replicas], time.perf_counter()
        submissions: dict[tuple[int, int], Submission] = {}
        for done, (index, sample, completion) in enumerate(self.sampler.generate(ours, sampling, self.stop), start=1):
            # A replica's ranks all hold the same completions, and share out the grading.
            if index % self.ranks_per_replica == place:
                text = self.vocabulary.decode(completion.token_ids)
                submission = self.scorer.submit(ours[index], completion, text, training=training)
                submissions[index * replicas + replica, sample] = submission
            progress(done, len(ours) * sampling.n)
        generate_seconds = time.perf_counter() - started
        if self.world.any(self.stop()):
            raise Interrupted
        started, order = time.perf_counter(), sorted(submissions)
        graded = dict(zip(order, self._responses([submissions[key] for key in order], training), strict=True))
        shares = self.world.gather((graded, generate_seconds, time.perf_counter() - started))
        responses = {key: response for share, _, _ in shares for key, response in share.items()}
        groups = [
            Group(prompt, tuple(responses[index, sample] for sample in range(sampling.n)))
            for index, prompt in enumerate(prompts)
        ]
        return Generated(groups, max(share[1] for share in shares), max(share[2] for share in shares))

    def rehearse(self, prompts: Sequence[Prompt], sampling: Sampling, progress: Progress) -> None:
        """Sample this rank's share only for the memory that it takes. A collective."""
        ours = prompts[self.world.rank // self.ranks_per_replica :: self.world.size // self.ranks_per_replica]
        for done, _ in enumerate(self.sampler.generate(ours, sampling, self.stop), start=1):
            progress(done, len(ours) * sampling.n)
        if self.world.any(self.stop()):
            raise Interrupted

    def _responses(self, submissions: list[Submission], training: bool) -> list[Response]:
        scores = self.scorer.scores(submissions, training=training)
        steps = (
            self.process_scorer.step_rewards(submissions) if training and self.process_scorer else [()] * len(scores)
        )
        return [
            Response(submission.completion, submission.text, score, each)
            for submission, score, each in zip(submissions, scores, steps, strict=True)
        ]
