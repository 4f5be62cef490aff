"""`--preset sft`: the training loop on responses that the data gives."""

from dataclasses import replace
from statistics import fmean

from grpocli.errors import Interrupted
from grpocli.loop.training import Run
from grpocli.records import Metrics, Reason, Score
from grpocli.rollout.batch import RolloutBatch
from grpocli.rollout.labels import Label
from grpocli.trajectory import Group, TrajectoryMetadata, responses_of

_TAKEN_AS_RIGHT = Score(Reason.CORRECT, extracted=None, outcome=1.0, reward=1.0)


class SupervisedRun(Run):
    """A run whose every group is one given response. Only its evaluations are sampled."""

    def _swap_to_sampler(self, *, evaluating: bool) -> None:
        if evaluating:
            super()._swap_to_sampler(evaluating=True)
            return
        with self.phase("wake"):  # every step reports this phase, though here the sampler sleeps on
            self._sync_seconds = 0.0

    def _generate(self) -> RolloutBatch:
        self._end_if_asked_to_stop()
        first, size = self.scheduler.stream.drawn, self.config.rollout.rollout_batch_size
        with self.phase("generate"):
            groups = [self._group_at(position) for position in range(first, first + size)]
        return RolloutBatch(groups, [Label.ALL_MAX] * size, kept=groups, rounds=1, prompts_drawn=first + size)

    def _end_if_asked_to_stop(self) -> None:
        """Collective. A run that samples hears of a signal while it decodes."""
        if self.world.any(self._stop()):
            raise Interrupted

    def _group_at(self, position: int) -> Group:
        """Every rank reads every response. One of them offers its tokens to the rank that trains on it."""
        stream, problems, demonstrations = self.scheduler.stream, self.inputs.problems, self.inputs.demonstrations
        assert problems is not None and demonstrations is not None
        trajectory = demonstrations.of(problems[stream.index_at(position)], stream.at(position))
        text = self.inputs.chat_format.decode(trajectory.token_ids) if self.world.is_main else ""
        response = TrajectoryMetadata.of(trajectory, _TAKEN_AS_RIGHT, text)
        is_ours = position % self.world.size == self.world.rank
        return Group(trajectory.prompt, (response if is_ours else replace(response, trajectory=None),))

    def _rollout_metrics(self, batch: RolloutBatch, step_seconds: float) -> Metrics:
        """Nothing was graded, so there is no reward to report."""
        lengths = [each.sampled for each in responses_of(batch.groups)]
        return {"actor/response_tok_len": fmean(lengths), "actor/num_data": len(lengths)}

    def _advise(self, batch: RolloutBatch, history: list[Metrics]) -> None:
        """All the advice is about sampling. Falling entropy, for one, is just what imitation should give."""

    def _commit_rollout(self, batch: RolloutBatch, metrics: Metrics) -> None:
        """The problems' pass rates stay unknown."""
        self.scheduler.stream.drawn = batch.prompts_drawn
