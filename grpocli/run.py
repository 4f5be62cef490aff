"""A run: the main loop, and the swap of memory between sampling and training."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import torch

from grpocli import wiring
from grpocli.cluster.resources import return_free_memory
from grpocli.cluster.world import World
from grpocli.config.config import Config
from grpocli.config.plan import plan_lines
from grpocli.errors import Interrupted, RunError
from grpocli.evaluation import evaluate, evaluation_metrics
from grpocli.learner.guard import check_for_nan
from grpocli.learner.learner import Lesson
from grpocli.preflight import Checked, preflight
from grpocli.prompts.stream import PromptStream
from grpocli.records import Metrics, Progress
from grpocli.report.console import Console
from grpocli.report.phases import Phases
from grpocli.report.reporter import Reporter
from grpocli.reward.watchdog import Watchdog
from grpocli.rollout.collection import Rollout, collect
from grpocli.rollout.dry_run import made_up_groups
from grpocli.rollout.generation import Generated
from grpocli.storage.saver import RunState, Saver


@contextmanager
def open_run(config: Config, world: World, stop: Callable[[], bool] = lambda: False) -> Iterator["Run"]:
    """Check the inputs, claim the folder and load the models. `stop` says whether a signal has come."""
    with (
        Console(enabled=world.is_main) as console,
        preflight(config, world) as checked,
        closing(Run(checked, world, console, stop)) as run,
    ):
        yield run


class Run:
    """Every rank makes one and calls the same methods in the same order."""

    def __init__(self, checked: Checked, world: World, console: Console, stop: Callable[[], bool]) -> None:
        config, inputs, claim = checked.config, checked.inputs, checked.claim
        self.config, self.inputs, self.claim, self.world, self.console = config, inputs, claim, world, console
        self.stream = PromptStream(inputs.problems, config.optimiser.seed) if inputs.problems else None
        self.phase, self.watchdog = Phases(console, world), Watchdog(config.reward)
        plan = list(plan_lines(config, world.size, len(self.stream) if self.stream else None))
        console.table([*plan, ("Run folder", str(claim.path))])
        self.state = RunState()
        with self.phase("load"):
            if config.mode.eval_only:
                self.weights = wiring.untrained_weights(config, inputs, world)
            else:
                self.learner = wiring.build_learner(config, inputs, world)
                self.saver = Saver(config.output, claim, self.learner, inputs.vocabulary.tokenizer, world)
                self.weights, self.state = self.learner.models.weights, self.saver.restore()
            self.generator = wiring.build_generator(config, inputs, world, stop)
        if claim.checkpoint:
            console.line(f"Resumed from {claim.checkpoint.path}.")
        self.sampler = self.generator.sampler
        self.reporter = Reporter(config, claim, console, plan) if world.is_main else None
        self._first_step, self._started = self.state.step, time.monotonic() - self.state.elapsed
        self._sampler_is_fresh, self._sync_seconds = True, 0.0

    def execute(self) -> None:
        try:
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
        except Interrupted:
            raise self._suspend() from None
        self._finish()

    def close(self) -> None:
        if self.reporter:
            self.reporter.close()

    def _wake(self) -> None:
        """Learner out, sampler in: release the learner's memory, then hand the sampler the new weights."""
        step, evaluating = self.state.step, self._evaluation_is_due()
        if step == self.inputs.total_steps and not evaluating:
            return
        in_sync = step % self.config.sampler.sync_params_every == 0
        self._sampler_is_fresh = in_sync or evaluating or step == self._first_step
        with self.phase("wake"):
            if self.config.engine.swap_optimizer and not self.config.mode.eval_only:
                self.learner.models.offload_optimisers()
            torch.cuda.empty_cache()
            self._sync_seconds = self.sampler.wake(self.weights if self._sampler_is_fresh else None)

    def _sleep(self) -> None:
        """Sampler out, learner in."""
        with self.phase("sleep"):
            with self.phase.unmapping():
                self.sampler.sleep()
            return_free_memory()
            self.learner.models.reload_optimisers()

    def _collect(self) -> Rollout:
        label = wiring.group_labeller(self.config, self.inputs)
        with self.phase("generate") as progress:
            rollout = collect(partial(self._draw, progress), label, self.config.rollout, self.state.prompts_drawn)
        self.watchdog.check_grading(rollout.groups)
        return rollout

    def _draw(self, progress: Progress, positions: range) -> Generated:
        config = self.config
        if self.stream is None:
            made_up = made_up_groups(positions, config.rollout.num_samples, self.inputs.vocabulary_size, config.mode)
            self.generator.rehearse([group.prompt for group in made_up.groups], wiring.dry_sampling(config), progress)
            return made_up
        sampling = wiring.training_sampling(config, self.inputs, self.state.step + 1)
        return self.generator([self.stream.at(position) for position in positions], sampling, progress, training=True)

    def _train(self, rollout: Rollout) -> None:
        step, objective, fresh = self.state.step + 1, self.config.objective, self._sampler_is_fresh
        sampler_health = {} if self.config.mode.dry_run else check_for_nan(rollout.groups)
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
        timings = self.phase.take_step(rollout.sampled_tokens, self._sync_seconds)
        self.state.metrics = self._counters() | rollout.metrics() | sampler_health | lesson.metrics | timings
        if self.reporter:
            self.reporter.trained(self.state.metrics, rollout, lesson.advantages)

    def _save_if_due(self) -> None:
        last = self.state.step == self.inputs.total_steps
        if self.config.mode.dry_run:
            with self.phase("save"):
                self.saver.rehearse()
        elif last or self.saver.is_due(self.state.step):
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

    def _suspend(self) -> Interrupted:
        """The abandoned generation changed no state, so what is saved is the last whole step."""
        if self.config.mode.eval_only or self.config.mode.dry_run:
            return Interrupted("Stopped by a signal.")
        self._sleep()
        self.saver.checkpoint(self.state)
        return Interrupted(
            f"Stopped by a signal, and saved {self.saver.checkpoint_path(self.state.step)}."
            f" To continue, run the same command with --run_dir {self.claim.path}"
        )

    def _finish(self) -> None:
        mode, outcome = self.config.mode, []
        if mode.dry_run:
            outcome.append(("Dry run", f"fits, with a peak of {self.state.metrics['perf/peak_memory_gib']:.1f} GiB"))
        elif not mode.eval_only:
            self._sleep()
            self._save_if_due()  # only a run that resumed at its last step has anything left to save
            outcome.append(("Model", str(self.saver.model_path(self.state.step))))
        if self.reporter:
            self.reporter.finish(outcome)
