"""The training loop, and the swap of memory between sampling and training."""

from collections.abc import Callable
from types import SimpleNamespace

import torch

from grpocli.cluster.resources import return_free_memory
from grpocli.cluster.world import World
from grpocli.config.flag import is_plugin
from grpocli.learner.guard import check_for_nan
from grpocli.learner.learner import TrainResult
from grpocli.loop.clock import Clock
from grpocli.loop.endings import end_early
from grpocli.loop.session import Session, counters
from grpocli.prompts.loading import source_names
from grpocli.records import HoldsArrays, Metrics, Progress, Stateful
from grpocli.report.advice import Advisor
from grpocli.report.card import ModelCards
from grpocli.report.console import Console
from grpocli.report.problems_file import ProblemsFile
from grpocli.rollout.collection import Rollout
from grpocli.rollout.dry_run import made_up_groups
from grpocli.rollout.evaluation import best_metric
from grpocli.rollout.in_flight import InFlight
from grpocli.rollout.scheduler import Collected
from grpocli.startup import wiring
from grpocli.startup.preflight import Setup
from grpocli.storage.best import BEST_MODEL, read_best
from grpocli.storage.store import RunStore


class Run(Session):
    def __init__(self, checked: Setup, world: World, console: Console, stop: Callable[[], bool]) -> None:
        config, problems = checked.config, checked.inputs.problems
        self.clock = Clock()
        self._labeller = wiring.group_labeller(config, checked.inputs)
        self.scheduler = wiring.build_scheduler(config, problems, self._labeller, world) if problems else None
        self.stream = self.scheduler.stream if self.scheduler else None
        super().__init__(checked, world, console, stop)
        self._advisor = Advisor(config.rollout, config.objective)
        self._source_names = source_names(problems.sources if problems else [])
        if self.reporter and self.scheduler and problems:
            self.reporter.add_sink("problems.jsonl", ProblemsFile(self.claim.path, problems, self.scheduler.history))
            cards = ModelCards(self.claim, self.plan, self.inputs.prompt_format, self.inputs.chat_format.stop_strings)
            self.reporter.add_sink("the model card", cards)
        self._weights_step: int | None = None  # where the sampler's weights come from
        self._sync_seconds = 0.0
        self.clock.start()
        if self.claim.checkpoint:
            console.line(f"Resumed from {self.claim.checkpoint.path}.")

    def _load_models(self) -> None:
        self.learner = wiring.build_learner(self.config, self.inputs, self.world)
        self.weights = self.learner.models.weights
        parts: list[Stateful] = [self.clock, self.watchdog]
        large_parts: list[HoldsArrays] = []
        if scheduler := self.scheduler:
            parts += [scheduler.stream, scheduler]
            large_parts += [scheduler.history, scheduler]
        config = self.config
        self.saver = RunStore(
            config.output,
            self.claim,
            self.learner,
            parts,
            self.inputs.chat_format,
            self.world,
            large_parts,
            prunes_models="max_save_num" in config.given,
        )
        self.saver.restore()

    @property
    def state(self) -> SimpleNamespace:
        """The parts' state at the last whole step: `step`, `metrics` and the rest."""
        return SimpleNamespace(**self.saver.state)

    def execute(self) -> None:
        try:
            self._complete_resumed_step()
            self._wake_and_report()
            while not self._is_last_step:
                self._take_step()
            self._finish()
        except Exception as error:
            end_early(error, self.world, None if self.config.mode.dry_run else self.saver, self._prepare_to_save)

    def _take_step(self) -> None:
        """Its rollout is freed when it returns, before the next is sampled."""
        collected = self._collect()
        rollout = collected.rollout
        self._sleep()
        self._train(collected)
        self._save_if_due()
        self._wake_and_report()  # one wake serves both the evaluation and the next rollout
        if self.watchdog.silent_steps:
            self.world.on_main(lambda: self.watchdog.check_signal(rollout.groups, self.watchdog.silent_steps))

    @property
    def _is_last_step(self) -> bool:
        return self.clock.step == self.inputs.total_steps

    def _wake(self, *, evaluating: bool) -> None:
        """Learner out, sampler in: release the learner's memory, then hand the sampler the new weights."""
        step = self.clock.step
        syncs = evaluating or self._weights_step is None or step % self.config.sampler.sync_params_every == 0
        with self.phase("wake"):
            if self.config.engine.swap_optimizer:
                self.learner.models.offload_optimisers()
            torch.cuda.empty_cache()
            self._sync_seconds = self.sampler.wake(self.weights if syncs else None)
        if syncs:
            self._weights_step = step

    def _sleep(self) -> None:
        """Sampler out, learner in."""
        with self.phase("sleep"):
            with self.phase.unmapping():
                self.sampler.sleep()
            return_free_memory()
            self.learner.models.reload_optimisers()

    def _prepare_to_save(self) -> None:
        """From wherever an ending found this rank."""
        for engine in self.learner.models.engines.values():
            engine.release_gathered()
        self._sleep()

    def _collect(self) -> Collected:
        step = self.clock.step + 1
        with self.phase("generate") as progress:
            if self.scheduler is None:
                return Collected(self._made_up_rollout(progress), InFlight(), prompts_drawn=0)
            sampling = wiring.training_sampling(self.config, self.inputs, step, self._weights_step)
            collected = self.scheduler.collect(self.generator, sampling, step, progress)
        self.watchdog.check_grading(collected.rollout.groups)
        return collected

    def _made_up_rollout(self, progress: Progress) -> Rollout:
        config = self.config
        positions = range(config.rollout.rollout_batch_size)
        groups = made_up_groups(positions, config.rollout.num_samples, self.inputs.vocabulary_size, config.mode).groups
        self.generator.rehearse([group.prompt for group in groups], wiring.dry_sampling(config), progress)
        return Rollout(groups, [self._labeller(group) for group in groups], groups, rounds=1)

    def _train(self, collected: Collected) -> None:
        rollout, step = collected.rollout, self.clock.step + 1
        objective = self.config.objective
        sampler_health = {} if self.config.mode.dry_run else check_for_nan(rollout.groups)
        with self.phase("train") as progress:
            result = self.learner.train(rollout.kept, step, progress=progress) if rollout.kept else self._audit(rollout)
            if objective.ref_update_steps and step % objective.ref_update_steps == 0:
                self.learner.models.update_reference()
        timings = self.phase.take_step(rollout.sampled_tokens, self._sync_seconds)
        sampled = rollout.metrics() | rollout.reward_metrics(self._source_names)
        schedule = rollout.schedule_metrics(self.clock.step, timings["perf/step_time"])
        self._advance(collected, sampled | sampler_health | result.metrics | timings | schedule)
        if self.reporter:
            self.reporter.trained(self.clock.metrics, rollout, result.advantages)
            self._advisor.observe(rollout, [*self.reporter.metrics.history, self.clock.metrics])

    def _audit(self, rollout: Rollout) -> TrainResult:
        """The last group is the likeliest to hold fresh tokens, which alone can fail the guard."""
        metrics = self.learner.audit(rollout.groups[-1], sampler_is_fresh=True, weights_step=self.clock.step)
        return TrainResult(metrics, advantages=[])

    def _advance(self, collected: Collected, metrics: Metrics) -> None:
        """Move every part to the step just trained."""
        self.clock.tick()
        if self.scheduler:
            self.scheduler.commit(collected)
        self.watchdog.count(has_signal=self._has_signal(collected.rollout, metrics))
        self.clock.metrics = self._counters() | metrics
        self.saver.mark_whole_step()

    def _has_signal(self, rollout: Rollout, metrics: Metrics) -> bool:
        objective = self.config.objective
        if objective.teacher or objective.advantage == "pass_at_k" or is_plugin(objective.advantage):
            # Whether the rewards vary says little of these advantages.
            return bool(metrics.get("train/adv_min") or metrics.get("train/adv_max"))
        return self._labeller.finds_signal(rollout.kept, with_critic=objective.has_critic)

    def _counters(self) -> Metrics:
        epoch = self.stream.epoch if self.stream else 0
        return counters(self.clock.step, self.learner.counts.applied, epoch, self.clock.elapsed)

    def _save_if_due(self) -> None:
        saver, last = self.saver, self._is_last_step
        if self.config.mode.dry_run:
            with self.phase("save"):
                saver.rehearse()
            return
        if last or saver.is_due(self.clock.step):
            with self.phase("save"):
                saver.save_as_asked(last=last)
        if not last and saver.rolling_is_due():
            with self.phase("save"):
                saver.save_rolling_checkpoint()

    def _complete_resumed_step(self) -> None:
        """The ending that wrote this step's checkpoint may have come before its model was saved."""
        is_ours = self.world.on_main(self.saver.checkpoint_path(self.clock.step).exists)
        if self._is_last_step or (is_ours and self.saver.is_due(self.clock.step)):
            self._sleep()
            with self.phase("save"):
                self.saver.save_as_asked(last=self._is_last_step)

    def _wake_and_report(self) -> None:
        step = self.clock.step
        self._tell_rewards_the_progress()
        evaluating = self._evaluation_is_due()
        if evaluating or not self._is_last_step:
            self._wake(evaluating=evaluating)
        is_reported = self.reporter is not None and self.reporter.has_reported(step, with_evaluation=evaluating)
        if not self.world.any(is_reported) and (evaluating or step):
            self._report(self._counters() | self.clock.metrics, evaluating=evaluating)

    def _tell_rewards_the_progress(self) -> None:
        state = self.inputs.scorer.trainer_state
        state.global_step = self.clock.step
        state.epoch = self.stream.drawn / len(self.stream) if self.stream else 0.0

    def _evaluated(self, metrics: Metrics) -> None:
        if name := self.config.output.save_best:
            metric = best_metric(name, self.inputs.benchmarks, self.config.evaluation.eval_n)
            with self.world.pulse.during("save"):
                self.saver.save_if_best(metric, metrics[metric])

    def _evaluation_is_due(self) -> bool:
        step, evaluation = self.clock.step, self.config.evaluation
        if not self.config.evaluates or (step == 0 and evaluation.debug):
            return False
        return self._is_last_step or step % evaluation.eval_steps == 0

    def _finish(self) -> None:
        if self.config.mode.dry_run:
            peak = self.clock.metrics["perf/peak_memory_gib"]
            self._announce_finish([("Dry run", f"fits, with a peak of {peak:.1f} GiB")])
            return
        self._sleep()
        outcome = [("Model", str(self.saver.model_path(self.clock.step)))]
        if best := self.world.on_main(lambda: read_best(self.claim.path / BEST_MODEL)):
            outcome.append(
                ("Best model", f"{self.claim.path / BEST_MODEL} (step {best.step}, {best.metric} {best.value:.4g})")
            )
        self._announce_finish(outcome)
        self.saver.drop_rolling_checkpoints()
