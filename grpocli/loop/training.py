"""The training loop, and the swap of memory between sampling and training."""

from collections.abc import Callable

import torch

from grpocli.cluster.resources import return_free_memory
from grpocli.cluster.world import World
from grpocli.config.flag import is_plugin
from grpocli.learner.guard import check_for_nan
from grpocli.loop.clock import Clock
from grpocli.loop.endings import end_early
from grpocli.loop.session import Session, counters
from grpocli.records import HoldsArrays, Metrics, Stateful
from grpocli.report.advice import Advisor
from grpocli.report.card import ModelCards
from grpocli.report.console import Console
from grpocli.report.problems_file import ProblemsFile
from grpocli.rollout.batch import RolloutBatch
from grpocli.rollout.evaluation import best_metric
from grpocli.startup import wiring
from grpocli.startup.preflight import Setup
from grpocli.startup.rehearsal import confirm_plan
from grpocli.startup.solutions import has_worked_solutions
from grpocli.storage.best import BEST_MODEL, read_best
from grpocli.storage.store import RunStore
from grpocli.trajectory import Group


class Run(Session):
    """A run that trains. The sampler and the learner take turns with each device's memory."""

    _policy_version: int  # the step that the sampler's weights come from

    def execute(self) -> None:
        try:
            self._complete_resumed_step()
            self._wake_and_report()
            while not self._is_last_step:
                self._take_step()
            self._finish()
        except Exception as error:
            end_early(error, self.world, self._store_if_saving, self._prepare_to_save)

    def _take_step(self) -> None:
        batch = self._generate()
        self._swap_to_learner()
        self._train(batch)
        self._save_if_due()
        self._wake_and_report()  # swaps to the sampler, once for both the evaluation and the next rollout
        if self.monitor.silent_steps:
            self.world.on_main(lambda: self.monitor.check_signal(batch.groups, could_hint=self._advisor.could_hint))

    def _swap_to_learner(self) -> None:
        with self.phase("sleep"):
            with self.phase.unmapping():
                self.sampler.sleep()  # vLLM gives back its weights and its KV cache
            return_free_memory()
            self.learner.models.reload_base()
            self.learner.models.reload_optimisers()

    def _swap_to_sampler(self, *, evaluating: bool) -> None:
        must_sync = evaluating or self._policy_version < 0
        syncs = must_sync or self.clock.step % self.config.sampler.sync_params_every == 0
        with self.phase("wake"):
            self._make_room_for_sampler()
            self._sync_seconds = self.sampler.wake(self.weights if syncs else None)
        if syncs:
            self._policy_version = self.clock.step

    def _make_room_for_sampler(self) -> None:
        if self.config.engine.swap_optimizer:
            self.learner.models.offload_optimisers()
        if self.config.swaps_base:
            self.learner.models.offload_base()  # vLLM has these weights too
        torch.cuda.empty_cache()  # the learner's activations and gradients

    def __init__(self, setup: Setup, world: World, console: Console, stop: Callable[[], bool]) -> None:
        config, problems = setup.config, setup.inputs.problems
        self.clock = Clock()
        self._labeller = wiring.group_labeller(config)
        self.scheduler = wiring.build_scheduler(config, setup.inputs, self._labeller, world)
        super().__init__(setup, world, console, stop)
        self._advisor = Advisor(config.rollout, config.objective, has_solutions=has_worked_solutions(problems))
        if self.reporter and problems:
            sinks, path, stops = self.reporter.sinks, self.claim.path, self.inputs.chat_format.stop_strings
            sinks["problems.jsonl"] = ProblemsFile(path, problems, self.scheduler.history, self.reporter.picture_paths)
            sinks["the model card"] = ModelCards(self.claim, self.plan, problems.prompt_format(0), stops)
        self._policy_version = -1
        self._sync_seconds = 0.0
        self.clock.start()
        if self.claim.checkpoint:
            console.line(f"Resumed from {self.claim.checkpoint.path}.")

    def _load_models(self) -> None:
        config, scheduler = self.config, self.scheduler
        self.learner = wiring.build_learner(config, self.inputs, self.world)
        if self.world.device.type == "cuda":
            self.config = confirm_plan(self.inputs.config, config, self.footprint, self.learner, self.world)
        self.weights = self.learner.models.weights
        parts: list[Stateful] = [self.clock, self.monitor, scheduler.stream, scheduler]
        large_parts: list[HoldsArrays] = [scheduler.history, scheduler]
        chat_format = self.inputs.chat_format
        model_files = self.inputs.pictures.saved_settings() if self.inputs.picture_sizes else {}
        self.store = RunStore(
            config, self.claim, self.learner, parts, large_parts, chat_format, model_files, self.world
        )
        self.store.restore()
        self._make_room_for_sampler()  # vLLM needs its whole share free as it starts

    @property
    def _is_last_step(self) -> bool:
        return self.clock.step == self.inputs.total_steps

    @property
    def _store_if_saving(self) -> RunStore | None:
        return self.store

    def _prepare_to_save(self) -> None:
        """An ending may find this rank anywhere in the step."""
        for engine in self.learner.models.engines.values():
            engine.release_gathered()
        self._swap_to_learner()

    def _generate(self) -> RolloutBatch:
        step = self.clock.step + 1
        sampling = wiring.training_sampling(self.config, step, self._policy_version)
        with (
            self.phase("generate") as progress,
            self._worker(sampling, training=True, slots=self.scheduler.slots) as worker,
        ):
            batch = self.scheduler.collect(worker, step, progress)
        self.monitor.check_grading(batch.groups)
        return batch

    def _train(self, batch: RolloutBatch) -> None:
        step, every = self.clock.step + 1, self.config.objective.ref_update_steps
        sampler_health = check_for_nan(batch.groups)
        with self.phase("train") as progress:
            if batch.kept:
                metrics, advantages = self.learner.train(batch.kept, step, progress)
            else:  # the last group is the likeliest to hold fresh tokens, which alone can fail the guard
                metrics, advantages = self.learner.audit(batch.groups[-1], step), []
            if every and step % every == 0:
                self.learner.models.update_reference()
        timings = self.phase.take_step(batch.sampled_tokens, self._sync_seconds)
        self._commit(
            batch, self._rollout_metrics(batch, timings["perf/step_time"]) | sampler_health | metrics | timings
        )
        if self.reporter:
            self.reporter.trained(self.clock.metrics, batch, advantages)
            self._advise(batch, history=[*self.reporter.metrics.history, self.clock.metrics])

    def _advise(self, batch: RolloutBatch, history: list[Metrics]) -> None:
        self._advisor.observe_calls(batch.groups)
        self._advisor.observe(history, sampler_is_too_small=batch.sampler_is_too_small)

    def _rollout_metrics(self, batch: RolloutBatch, step_seconds: float) -> Metrics:
        metrics = batch.metrics() | batch.reward_metrics() | batch.schedule_metrics(self.clock.step, step_seconds)
        metrics |= batch.turn_metrics() if self.config.has_turns else {}
        return metrics | (batch.hint_metrics() if self.scheduler.hints else {})

    def _commit(self, batch: RolloutBatch, metrics: Metrics) -> None:
        """Moves every part to the step just trained."""
        self.clock.tick()
        self._commit_rollout(batch, metrics)
        self.clock.metrics = self._counters() | metrics
        self.store.mark_whole_step()

    def _commit_rollout(self, batch: RolloutBatch, metrics: Metrics) -> None:
        self.scheduler.commit(batch)
        self.monitor.count(has_signal=self._has_signal(batch, metrics))

    def _has_signal(self, batch: RolloutBatch, metrics: Metrics) -> bool:
        objective = self.config.objective
        if objective.teacher or objective.advantage == "pass_at_k" or is_plugin(objective.advantage):
            # Whether the rewards vary says little of these advantages.
            return bool(metrics.get("train/adv_min") or metrics.get("train/adv_max"))
        return self._labeller.finds_signal(batch.kept, with_critic=objective.has_critic)

    def _counters(self) -> Metrics:
        return counters(self.clock.step, self.learner.counts.applied, self.scheduler.stream.epoch, self.clock.elapsed)

    def _save_if_due(self) -> None:
        if self._is_last_step or self.store.is_due(self.clock.step):
            with self.phase("save"):
                self.store.save_as_asked(last=self._is_last_step)
        if not self._is_last_step and self.store.rolling_is_due():
            with self.phase("save"):
                self.store.save_rolling_checkpoint()

    def _complete_resumed_step(self) -> None:
        """The ending that wrote this step's checkpoint may have come before its model was saved."""
        is_ours = self.world.on_main(self.store.checkpoint_path(self.clock.step).exists)
        if self._is_last_step or (is_ours and self.store.is_due(self.clock.step)):
            self._swap_to_learner()
            with self.phase("save"):
                self.store.save_as_asked(last=self._is_last_step)

    def _wake_and_report(self) -> None:
        step, evaluating = self.clock.step, self._evaluation_is_due()
        for_rewards = self.scorer.trainer_state
        for_rewards.global_step = step
        for_rewards.epoch = self.scheduler.stream.drawn / len(self.scheduler.stream)
        if evaluating or not self._is_last_step:
            self._swap_to_sampler(evaluating=evaluating)
        is_reported = self.reporter is not None and self.reporter.has_reported(step, with_evaluation=evaluating)
        if not self.world.any(is_reported) and (evaluating or step):
            self._report(self._counters() | self.clock.metrics, evaluating=evaluating)

    def _evaluated(self, metrics: Metrics, groups: list[Group]) -> None:
        if name := self.config.output.save_best:
            metric = best_metric(name, self.inputs.data.benchmarks, self.config.evaluation.eval_n)
            with self.world.heartbeat.during("save"):
                self.store.save_if_best(metric, metrics[metric])

    def _evaluation_is_due(self) -> bool:
        step, evaluation = self.clock.step, self.config.evaluation
        if not self.config.evaluates or (step == 0 and evaluation.debug):
            return False
        record = self.claim.record
        begins_anew = step in ((record["origin"] or {}).get("step"), record["upgraded_at"]) and not evaluation.debug
        return self._is_last_step or begins_anew or step % evaluation.eval_steps == 0

    def _finish(self) -> None:
        self._swap_to_learner()
        outcome = [("Model", str(self.store.model_path(self.clock.step)))]
        if best := self.world.on_main(lambda: read_best(self.claim.path / BEST_MODEL)):
            figure = f"step {best.step}, {best.metric} {best.value:.4g}"
            outcome.append(("Best model", f"{self.claim.path / BEST_MODEL} ({figure})"))
        self._announce_finish(outcome)
        self.store.drop_rolling_checkpoints()
