"""What training and evaluating alone both stand on: the console, the timed phases, the sampler and the reports."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from grpocli.cluster.heartbeat import REPORTING
from grpocli.cluster.replicas import Replicas
from grpocli.cluster.world import World
from grpocli.inference.sampler import SamplingParams
from grpocli.prompts.validation import held_out_name
from grpocli.records import Metrics
from grpocli.report.console import Console
from grpocli.report.memory_plan import choices_line
from grpocli.report.phases import Phases
from grpocli.report.plan import plan_lines
from grpocli.report.reporter import Reporter
from grpocli.report.zero_signal import ZeroSignalMonitor
from grpocli.rollout.evaluation import evaluate, evaluation_metrics
from grpocli.rollout.worker import RolloutWorker
from grpocli.startup import wiring
from grpocli.startup.environment import build_environment
from grpocli.startup.grading_plan import grading_lines
from grpocli.startup.preflight import Setup
from grpocli.trajectory import Group


class Session(ABC):
    """A run with its models loaded. Every rank makes one, and calls the same methods in the same order."""

    def __init__(self, setup: Setup, world: World, console: Console, stop: Callable[[], bool]) -> None:
        self.config, self.inputs, self.claim = setup.config, setup.inputs, setup.claim
        self.footprint = setup.footprint
        self.world, self.console, self._stop = world, console, stop
        self.phase = Phases(console, world)
        self.monitor = ZeroSignalMonitor(self.config.reward)
        prompts = len(self.inputs.problems) if self.inputs.problems else None
        memory = choices_line(self.config, self.footprint)
        self.plan = [*plan_lines(self.config, world.size, prompts), memory, *grading_lines(self.config, self.inputs)]
        console.table([*self.plan, ("Run folder", str(self.claim.path))])
        with self.phase("load"):
            self._load_models()  # first, so that vLLM sizes its cache beside them
            self.scorer = wiring.build_scorer(self.config, self.inputs, world)
            self.sampler = wiring.build_sampler(self.config, self.inputs, self.footprint, world)
        inputs = self.inputs
        self.environment = build_environment(self.config, inputs.chat_format, inputs.partners, inputs.sandbox)
        world.heartbeat.phase = REPORTING
        pictures = inputs.pictures.store
        self.reporter = (
            Reporter(self.config.output, self.claim, console, self.plan, pictures) if world.is_main else None
        )

    @abstractmethod
    def _load_models(self) -> None: ...

    @abstractmethod
    def execute(self) -> None: ...

    def close(self) -> None:
        if self.reporter:
            self.reporter.close()
        self.scorer.close()
        self.environment.close()

    def _worker(self, sampling: SamplingParams, *, training: bool, slots: int | None = None) -> closing[RolloutWorker]:
        environment, replicas = self.environment, Replicas(self.world, self.config.sampler.num_gpus_per_actor)
        sampling = replace(
            sampling,
            context=self.inputs.context,
            max_inserted=environment.max_inserted,
            has_turns=bool(environment.delay),
        )
        parts = self.sampler, environment, self.scorer, replicas, self._stop
        return closing(RolloutWorker(*parts, sampling, training=training, slots=slots))

    def _report(self, metrics: Metrics, *, evaluating: bool) -> None:
        """Record a step, after evaluating it if asked. The sampler is awake."""
        results = {}
        if evaluating:
            with self.phase("evaluate") as progress:
                sampling = wiring.evaluation_sampling(self.config, self.inputs, int(metrics["step"]))
                with self._worker(sampling, training=False) as worker:
                    results = evaluate(self.inputs.data.benchmarks, worker, progress)
                held_out = held_out_name(self.config.data.val_size)
                metrics = metrics | self.world.on_main(
                    lambda: evaluation_metrics(results, self._same_answer, sampling.n, held_out)
                )
            groups = [group for each in results.values() for group in each]
            self.monitor.check_grading(groups)
            self._evaluated(metrics, groups)
        metrics = metrics | self.phase.take("load", "save", "evaluate")
        if self.reporter:
            self.reporter.step(metrics, results)

    def _same_answer(self, answer: str, other: str) -> bool:
        self.world.heartbeat.beat()
        return self.scorer.same_answer(answer, other)

    def _evaluated(self, metrics: Metrics, groups: list[Group]) -> None:  # noqa: B027
        """A collective, before the evaluation is recorded."""

    def _announce_finish(self, outcome: list[tuple[str, str]]) -> None:
        self.world.on_main(lambda: self.reporter.finish(outcome) if self.reporter else None)


def counters(step: int = 0, updates: int = 0, epoch: int = 0, elapsed: float = 0.0) -> Metrics:
    return {
        "step": step,
        "misc/global_step": step,
        "misc/policy_sgd_step": updates,
        "misc/prompt_epoch": epoch,
        "misc/elapse": elapsed,
    }
