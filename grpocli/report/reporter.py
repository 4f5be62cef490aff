"""Send each step's results to the console, the run folder and the sinks. Only rank 0 has one.

Nothing that fails in here ends a run: it gets a warning, and the next step tries again.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

from grpocli.config.sections import OutputConfig
from grpocli.errors import RunError, first_line
from grpocli.pictures import PICTURE_FOLDER, PictureStore
from grpocli.prompts.validation import held_out_name
from grpocli.records import Metrics
from grpocli.report.console import Console, accuracies, is_logging_step
from grpocli.report.logs import MetricsLog, prune_rollouts, rollout_rows, write_evaluation, write_rollout
from grpocli.report.page import PageSink
from grpocli.report.paired import paired_tests
from grpocli.report.plan import Plan
from grpocli.report.samples import sample_groups
from grpocli.report.tensorboard_log import TensorBoardLog
from grpocli.report.wandb_log import WandbLog
from grpocli.rollout.batch import RolloutBatch
from grpocli.storage.folder import ClaimedFolder
from grpocli.storage.record import write_record
from grpocli.trajectory import Group

log = logging.getLogger(__name__)

_STEPS_FOR_PACE = 100


class Sink(Protocol):
    """Somewhere that a run's figures go, once a step and its evaluation are done."""

    def log(self, metrics: Metrics, samples: Sequence[dict[str, Any]]) -> None:
        """`metrics` are those of a step that no sink has had yet. `samples` are a few rows of the latest rollout."""

    def close(self) -> None: ...


class Reporter:
    """Passes each step's metrics and responses to everything that shows or stores them."""

    def __init__(
        self, output: OutputConfig, claim: ClaimedFolder, console: Console, plan: Plan, pictures: PictureStore
    ) -> None:
        self.picture_paths = partial(pictures.paths, folder=claim.path / PICTURE_FOLDER)
        self._folder, self._console, self._output = claim.path, console, output
        self.model_name = claim.record["flags"]["pretrain"]
        self._record, self._total_steps = claim.record, claim.record["total_steps"]
        self._samples: list[dict[str, Any]] = []
        self._failing: set[str] = set()
        self.metrics = MetricsLog(claim.path)
        self.sinks: dict[str, Sink] = {
            "metrics.jsonl": self.metrics,
            "report.html": PageSink(claim.path, plan, self.metrics.history),
        }
        if output.use_tb:
            self.sinks["TensorBoard's events"] = TensorBoardLog(claim.path / "tensorboard", self.metrics.history)
        if output.use_wb:
            self.sinks["wandb"] = WandbLog(output, claim)

    def has_reported(self, step: int, *, with_evaluation: bool) -> bool:
        reported = self._reported_of(step)
        return bool(accuracies(reported) if with_evaluation else reported)

    def _reported_of(self, step: int) -> Metrics:
        return next((metrics for metrics in self.metrics.history[-1:] if metrics["step"] == step), {})

    def trained(self, metrics: Metrics, rollout: RolloutBatch, advantages: Sequence[float]) -> None:
        step = int(metrics["step"])
        with self._only_warning("rollouts"):
            rows = list(rollout_rows(rollout, advantages, self.picture_paths))
            self._samples = sample_groups(rows)
            if self._output.keep_rollouts != 0:
                write_rollout(self._folder, step, rows)
            if self._output.keep_rollouts:
                prune_rollouts(self._folder, step - self._output.keep_rollouts + 1)
        if is_logging_step(self._output, step, self._total_steps):
            self._console.step(metrics, self._total_steps, self._seconds_left(metrics))

    def _seconds_left(self, metrics: Metrics) -> float:
        """At the pace of the latest steps, with their evaluating and saving."""
        earlier = self.metrics.history[-_STEPS_FOR_PACE:]
        if earlier and 0 < earlier[0]["step"] < metrics["step"]:
            pace = (metrics["misc/elapse"] - earlier[0]["misc/elapse"]) / (metrics["step"] - earlier[0]["step"])
        else:
            pace = metrics["misc/elapse"] / metrics["step"]
        return pace * (self._total_steps - metrics["step"])

    def step(self, metrics: Metrics, results: Mapping[str, Sequence[Group]]) -> None:
        """Record a step whose evaluation, if it has one, is done."""
        if results:
            with self._only_warning("eval_results"):
                write_evaluation(self._folder, int(metrics["step"]), results, self.model_name, self.picture_paths)
        reported = self._reported_of(int(metrics["step"]))  # a resumed step may only gain its evaluation
        new = {name: value for name, value in metrics.items() if name == "step" or name not in reported}
        for name, sink in self.sinks.items():
            with self._only_warning(name):
                sink.log(new, self._samples)
        if results:
            self._console.evaluation(metrics)

    def finish(self, outcome: Sequence[tuple[str, str]]) -> None:
        write_record(self._folder, self._record | {"finished": True})
        tests = {}
        with self._only_warning("the paired test"):
            tests = paired_tests(self._folder, self.metrics.history, held_out_name(self._record["flags"]["val_size"]))
        self._console.before_and_after(self.metrics.history, tests)
        for topic, text in (*outcome, ("Report", self._folder / "report.html")):
            self._console.line(f"{topic}: {text}")

    def close(self) -> None:
        for name, sink in self.sinks.items():
            with self._only_warning(name):
                sink.close()

    @contextmanager
    def _only_warning(self, output: str) -> Iterator[None]:
        """Once, until that output has worked again."""
        try:
            yield
        except Exception as error:
            if output not in self._failing:
                cause = error.__cause__ if isinstance(error, RunError) and error.__cause__ else error
                log.warning(f"Cannot write {output} ({first_line(cause)}). The run goes on without it.")
            self._failing.add(output)
        else:
            self._failing.discard(output)
