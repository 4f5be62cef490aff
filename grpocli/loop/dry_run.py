"""`--dry_run`: the training loop on made-up sequences, to see whether it fits in memory."""

from dataclasses import replace

from grpocli.loop.training import Run
from grpocli.rollout.batch import RolloutBatch
from grpocli.rollout.dry_run import made_up_groups
from grpocli.startup import wiring


class DryRun(Run):
    """A run that samples and trains at the full lengths, and saves nothing."""

    _store_if_saving = None

    def _generate(self) -> RolloutBatch:
        """What is sampled only takes up memory. The learner gets made-up responses, which are the worst case."""
        sampling = wiring.training_sampling(self.config, self.clock.step + 1, self.clock.step)
        sampling = replace(sampling, max_tokens=self.config.mode.dry_run_response_len, ignore_stops=True)
        groups = made_up_groups(self.config, self.inputs.vocabulary_size, self.world, self.clock.step)
        with self.phase("generate") as progress, self._worker(sampling, training=True) as worker:
            worker.sample_to_the_end([group.prompt for group in groups], progress, grades=False)
        return RolloutBatch(groups, [self._labeller(group) for group in groups], groups, rounds=1)

    def _save_if_due(self) -> None:
        with self.phase("save"):
            self.store.rehearse()

    def _finish(self) -> None:
        peak = self.clock.metrics["perf/peak_memory_gib"]
        self._announce_finish([("Dry run", f"fits, with a peak of {peak:.1f} GiB")])
