"""A run: the main loop, and the swap of memory between sampling and training."""

import logging
import time
from collections.abc import Callable
from contextlib import ExitStack

import torch

from grpocli import wiring
from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.hardware import settle
from grpocli.config.notes import notes
from grpocli.config.plan import plan_lines
from grpocli.errors import Interrupted, RunError
from grpocli.evaluation import evaluate, evaluation_metrics
from grpocli.inputs import load_inputs
from grpocli.learner.learner import Lesson
from grpocli.prompts.stream import PromptStream
from grpocli.records import Metrics, Progress
from grpocli.report.console import Console
from grpocli.report.phases import Phases
from grpocli.report.reporter import Reporter
from grpocli.reward.watchdog import Watchdog
from grpocli.rollout.collection import Rollout, collect
from grpocli.rollout.dry_run import made_up_groups
from grpocli.rollout.generation import Generated
from grpocli.rollout.labels import Labeller
from grpocli.storage.folder import RunFolder, write_record
from grpocli.storage.saver import RunState, Saver

log = logging.getLogger(__name__)


class Run:
    """Every rank makes one and calls the same methods in the same order. `stop` says whether a signal came."""

    def __init__(self, config: Config, world: World, stop: Callable[[], bool] = lambda: False) -> None:
        self.config, self.world, self._stop = settle(config, world.device.type, world.size), world, stop
        self.console = Console(enabled=world.is_main)
        self.phase = Phases(self.console, world)
        self._loaded = False

    def execute(self) -> None:
        with self.console, ExitStack() as self._cleanup:
            self._open()
            if self.claim.already_finished:
                self.console.line(f"The run in {self.claim.path} is already finished.")
                return
            with self.phase("load"):
                self._load()
            self._loaded = True
            try:
                self._loop()
            except Interrupted:
                raise self._suspend() from None
            self._finish()

    def close(self) -> None:
        """Call last: vLLM takes the process groups down with it."""
        if self._loaded:
            self.sampler.close()

    def _loop(self) -> None:
        self._wake()
        self._evaluate_and_report()
        while self.state.step < self.inputs.total_steps:
            rollout = self._collect()
            self._sleep()
            self._train(rollout)
            self._save_if_due()
            self._wake()  # serves both the evaluation and the next rollout
            self._evaluate_and_report()
            self._check_signal(rollout)

    def _wake(self) -> None:
        """Learner out, sampler in: release the learner's memory, then hand the sampler the new weights."""
        state, evaluating = self.state, self._evaluation_is_due()
        if state.step == self.inputs.total_steps and not evaluating:
            return
        with self.phase("wake"):
            if self.config.engine.swap_optimizer and not self.config.mode.eval_only:
                self.learner.models.offload_optimisers()
            torch.cuda.empty_cache()
            in_sync = state.step % self.config.sampler.sync_params_every == 0
            self._sampler_is_fresh = in_sync or evaluating or state.step == self._first_step
            self._sync_seconds = self.sampler.wake(self.weights if self._sampler_is_fresh else None)

    def _sleep(self) -> None:
        """Sampler out, learner in."""
        with self.phase("sleep"):
            self.sampler.sleep()
            torch.cuda.empty_cache()
            self.learner.models.reload_optimisers()

    def _collect(self) -> Rollout:
        with self.phase("generate") as progress:
            rollout = collect(
                lambda positions: self._draw(positions, progress),
                self.labeller,
                self.config.rollout,
                self.state.prompts_drawn,
            )
        self.watchdog.check_grading(rollout.groups)
        return rollout

    def _draw(self, positions: range, progress: Progress) -> Generated:
        config = self.config
        if self.stream is None:
            return made_up_groups(positions, config.rollout.num_samples, self.inputs.vocabulary_size, config.mode)
        sampling = wiring.training_sampling(config, self.inputs, self.state.step + 1)
        return self.generator([self.stream.at(position) for position in positions], sampling, progress, training=True)

    def _train(self, rollout: Rollout) -> None:
        step, objective, fresh = self.state.step + 1, self.config.objective, self._sampler_is_fresh
        with self.phase("train") as progress:
            if rollout.kept:
                lesson = self.learner.train(rollout.kept, step, sampler_is_fresh=fresh, progress=progress)
            else:
                lesson = Lesson(self.learner.audit(rollout.groups[0], sampler_is_fresh=fresh), advantages=[])
            if objective.ref_update_steps and step % objective.ref_update_steps == 0:
                self.learner.models.update_reference()
        self.state = RunState(
            step,
            prompts_drawn=self.state.prompts_drawn + len(rollout.groups),
            silent_steps=0 if rollout.has_signal(with_critic=objective.has_critic) else self.state.silent_steps + 1,
            elapsed=time.monotonic() - self._started,
        )
        self.state.metrics = self._counters() | rollout.metrics() | lesson.metrics | self._timings(rollout)
        if self.reporter:
            self.reporter.rollout(step, rollout, lesson.advantages)
            self.reporter.trained(self.state.metrics)

    def _save_if_due(self) -> None:
        last = self.state.step == self.inputs.total_steps
        if (last or self.saver.is_due(self.state.step)) and not self.config.mode.dry_run:
            with self.phase("save"):
                self.saver.save(self.state, last=last)

    def _evaluation_is_due(self) -> bool:
        step, config = self.state.step, self.config
        if not config.evaluates or (step == 0 and config.evaluation.debug and not config.mode.eval_only):
            return False
        return step == self.inputs.total_steps or step % config.evaluation.eval_steps == 0

    def _evaluate_and_report(self) -> None:
        step, due, results = self.state.step, self._evaluation_is_due(), {}
        reported = self.world.any(self.reporter is not None and self.reporter.has_reported(step, with_evaluation=due))
        if reported or not (due or step):
            return
        metrics = self._counters() | self.state.metrics
        if due:
            with self.phase("evaluate") as progress:
                sampling = wiring.evaluation_sampling(self.config, self.inputs, step)
                results = evaluate(self.inputs.benchmarks, self.generator, sampling, progress)
            self.watchdog.check_grading([group for groups in results.values() for group in groups])
            metrics |= evaluation_metrics(results)
        metrics |= self.phase.take("load", "save", "evaluate")
        if self.reporter:
            self.reporter.step(metrics, results)

    def _check_signal(self, rollout: Rollout) -> None:
        try:
            self.watchdog.check_signal(rollout.groups, self.state.silent_steps)
        except RunError as silence:
            self._sleep()
            self.saver.save(self.state, last=True)
            self._write_final_page()
            raise RunError(f"{silence}\nThe model is saved in {self.saver.model_path(self.state.step)}.") from None

    def _counters(self) -> Metrics:
        state = self.state
        return {
            "step": state.step,
            "misc/global_step": state.step,
            "misc/policy_sgd_step": 0 if self.config.mode.eval_only else self.learner.counts.applied,
            "misc/prompt_epoch": max(0, state.prompts_drawn - 1) // len(self.stream) if self.stream else 0,
            "misc/elapse": state.elapsed,
        }

    def _timings(self, rollout: Rollout) -> Metrics:
        names = ("wake", "generate", "sleep", "train")
        phases = self.phase.take(*names)
        seconds = sum(phases[f"perf/{name}_time"] for name in names)
        tokens = sum(len(each.completion.token_ids) for group in rollout.groups for each in group.responses)
        return phases | {
            "perf/step_time": seconds,
            "perf/tokens_per_s": tokens / seconds,
            "perf/peak_memory_gib": max(phases[f"perf/{name}_peak_memory_gib"] for name in names),
            "train/total_time": phases["perf/train_time"],
            "misc/vllm_go_sleep_time": phases["perf/sleep_time"],
            "misc/vllm_wake_up_time": phases["perf/wake_time"] - self._sync_seconds,
            "misc/weight_sync_elapse": self._sync_seconds,
        }

    def _open(self) -> None:
        """Everything that can refuse the run, before any weights load."""
        for note in notes(self.config, self.world.size):
            log.info(note)
        self.inputs = inputs = load_inputs(self.config, grader_workers=min(self.world.cores, 8))
        self._cleanup.callback(inputs.scorer.grader.close)
        folder, fingerprint = RunFolder(), inputs.problems.fingerprint if inputs.problems else ""
        self._cleanup.callback(folder.release)
        self.claim = self.world.on_main(lambda: folder.claim(self.config, fingerprint, inputs.total_steps))
        self.config = self.config.with_values(seed=self.claim.record["seed"])

    def _load(self) -> None:
        config, inputs, world = self.config, self.inputs, self.world
        self.stream = PromptStream(inputs.problems, config.optimiser.seed) if inputs.problems else None
        plan = list(plan_lines(config, world.size, len(self.stream) if self.stream else None))
        self.console.table([*plan, ("Run folder", str(self.claim.path))])
        if config.mode.eval_only:
            self.weights, self.state = wiring.untrained_weights(config, inputs, world), RunState()
        else:
            self.learner = wiring.build_learner(config, inputs, world)
            self.saver = Saver(config.output, self.claim, self.learner, inputs.vocabulary.tokenizer, world)
            self.weights, self.state = self.learner.models.weights, self.saver.restore()
        if self.claim.checkpoint:
            self.console.line(f"Resumed from {self.claim.checkpoint.path}.")
        self.generator = wiring.build_generator(config, inputs, world, self._stop)
        self.sampler = self.generator.sampler
        process_weight = config.objective.process_reward_weight if config.reward.process_reward else None
        self.labeller, self.watchdog = Labeller(inputs.scorer.highest_outcome, process_weight), Watchdog(config.reward)
        self.reporter = Reporter(config, self.claim, self.console, plan) if world.is_main else None
        if self.reporter:
            self._cleanup.callback(self.reporter.close)
        self._first_step, self._started = self.state.step, time.monotonic() - self.state.elapsed

    def _suspend(self) -> Interrupted:
        """The abandoned generation changed no state, so what is saved is the last whole step."""
        if self.config.mode.eval_only or self.config.mode.dry_run:
            return Interrupted("Stopped by a signal.")
        self._sleep()
        self.saver.checkpoint(self.state)
        self._write_final_page()
        return Interrupted(
            f"Stopped by a signal, and saved {self.saver.checkpoint_path(self.state.step)}."
            f" To continue, run the same command with --run_dir {self.claim.path}"
        )

    def _finish(self) -> None:
        mode = self.config.mode
        if not mode.eval_only:
            self._sleep()
            self._save_if_due()  # only a run that resumed at its last step has anything left to save
        self._write_final_page()
        if self.reporter:
            write_record(self.claim.path, self.claim.record | {"finished": True})
            self.console.before_and_after(self.reporter.metrics.history)
        if mode.dry_run:
            self.console.line(f"The dry run fits: peak memory {self.state.metrics['perf/peak_memory_gib']:.1f} GiB.")
        elif not mode.eval_only:
            self.console.line(f"Model:  {self.saver.model_path(self.state.step)}")
        self.console.line(f"Report: {self.claim.path / 'report.html'}")

    def _write_final_page(self) -> None:
        if self.reporter:
            self.reporter.write_page(live=False)
