"""Send each step's results to the console, the run folder and wandb. Only rank 0 has one."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

from grpocli.config.config import Config
from grpocli.errors import RunError
from grpocli.records import Group, Metrics
from grpocli.report.console import Console, accuracies
from grpocli.report.logs import MetricsLog, rollout_rows, write_evaluation, write_rollout
from grpocli.report.page import render_page
from grpocli.report.wandb_log import WandbLog
from grpocli.rollout.collection import Rollout
from grpocli.storage.files import write_text
from grpocli.storage.folder import Claim, write_record

log = logging.getLogger(__name__)

_SAMPLE_GROUPS, _SAMPLES_PER_GROUP = 3, 8
_SECONDS_BETWEEN_PAGES = 10


class Reporter:
    def __init__(self, config: Config, claim: Claim, console: Console, plan: Sequence[tuple[str, str]]) -> None:
        self._folder, self._console, self._plan = claim.path, console, plan
        self._output, self._model_name = config.output, config.model.pretrain
        self._record, self._total_steps = claim.record, claim.record["total_steps"]
        self._samples: list[dict[str, Any]] = []
        self._page_due = 0.0
        self.metrics = MetricsLog(claim.path)
        self.metrics.forget_from(claim.checkpoint.step + 1 if claim.checkpoint else 0)
        self._wandb = None
        if config.output.use_wb:
            self._wandb = WandbLog(config.output, claim.path, claim.record["wandb_id"], config.values())

    def has_reported(self, step: int, *, with_evaluation: bool) -> bool:
        last = self.metrics.history[-1] if self.metrics.history else {}
        return last.get("step") == step and (bool(accuracies(last)) or not with_evaluation)

    def trained(self, metrics: Metrics, rollout: Rollout, advantages: Sequence[float]) -> None:
        rows = list(rollout_rows(rollout, advantages))
        write_rollout(self._folder, int(metrics["step"]), rows)
        size = len(rollout.groups[0].responses)
        informative_first = sorted(range(len(rollout.groups)), key=lambda index: not rollout.labels[index].informative)
        starts = [index * size for index in informative_first[:_SAMPLE_GROUPS]]
        self._samples = [row for start in starts for row in rows[start : start + min(size, _SAMPLES_PER_GROUP)]]
        if self._is_logging_step(metrics):
            self._console.step(metrics, self._total_steps)

    def step(self, metrics: Metrics, results: Mapping[str, Sequence[Group]]) -> None:
        """Record a step whose evaluation, if it has one, is done."""
        step = int(metrics["step"])
        if self.has_reported(step, with_evaluation=False):
            self.metrics.forget_from(step)
        write_evaluation(self._folder, step, results, self._model_name)
        self.metrics.append(metrics)
        if results:
            self._console.evaluation(metrics)
        if self._wandb and (results or self._is_logging_step(metrics)):
            self._wandb.log(metrics, self._samples)
        if time.monotonic() >= self._page_due:
            self._write_page(live=True)

    def _write_page(self, *, live: bool) -> None:
        page = render_page(self._folder.name, self._plan, self.metrics.history, self._samples, live=live)
        write_text(self._folder / "report.html", page)
        self._page_due = time.monotonic() + _SECONDS_BETWEEN_PAGES

    def finish(self, outcome: Sequence[tuple[str, str]]) -> None:
        write_record(self._folder, self._record | {"finished": True})
        self._console.before_and_after(self.metrics.history)
        for topic, text in (*outcome, ("Report", self._folder / "report.html")):
            self._console.line(f"{topic}: {text}")

    def close(self) -> None:
        try:
            self._write_page(live=False)
        except RunError as failure:  # must not hide the error that ended the run
            log.warning(str(failure))
        if self._wandb:
            self._wandb.close()

    def _is_logging_step(self, metrics: Metrics) -> bool:
        return metrics["step"] % self._output.logging_steps == 0 or metrics["step"] == self._total_steps
