"""`--eval_only`: evaluate a model that is not trained, or each one that a run has saved."""

import logging
import os
from collections.abc import Iterator
from functools import cached_property

from grpocli.config.runs import require_run
from grpocli.errors import UserError
from grpocli.loop.endings import end_early
from grpocli.loop.session import Session, counters
from grpocli.model.weights import Weights
from grpocli.records import Metrics
from grpocli.report.sft_file import SftFile
from grpocli.startup import wiring
from grpocli.startup.models import as_evaluated
from grpocli.trajectory import Group

log = logging.getLogger(__name__)


class Evaluation(Session):
    """A run that only evaluates."""

    def _load_models(self) -> None:
        self.weights: Weights | None = wiring.untrained_weights(self.config, self.inputs, self.world)

    def execute(self) -> None:
        try:
            for step in self._load_each_step():
                with self.phase("wake"):
                    self.sampler.wake(self.weights)
                self._report(counters(step), evaluating=True)
            self._announce_finish([])
        except Exception as error:
            end_early(error, self.world, None, self.sampler.sleep)

    def _evaluated(self, metrics: Metrics, groups: list[Group]) -> None:
        if self.config.mode.export_sft:
            self.world.on_main(lambda: self._sft_file.add(groups))

    @cached_property
    def _sft_file(self) -> SftFile:
        return SftFile(self.config.mode.export_sft or "", self.inputs.chat_format, self.inputs.pictures.store)

    def _load_each_step(self) -> Iterator[int]:
        """Yields each step that this folder has not evaluated, with its model loaded. The run may still be training."""
        if self.config.mode.eval_run is None:
            yield 0
            return
        for step in self.world.on_main(self._new_steps):
            if self._load_step(step):
                yield step
            else:
                log.warning(f"Step {step} is passed over: its model was deleted meanwhile.")

    def _new_steps(self) -> list[int]:
        history = self.reporter.metrics.history if self.reporter else []
        return [step for step in self._saved_models() if not history or step > history[-1]["step"]]

    def _saved_models(self) -> dict[int, str]:
        saved = require_run("eval_run", self.config.mode.eval_run or "").saved_models()
        return {step: str(path) for step, path in saved.items()}

    def _load_step(self, step: int) -> bool:
        """Whether the step's model is still there."""
        if not (model := self.world.on_main(self._saved_models).get(step)):
            return False
        config = as_evaluated(self.config.with_values(pretrain=model), self.world)
        if config.model.pretrain != self.config.model.pretrain:
            with self.phase("load"):
                self.sampler.sleep()
                self.config, self.weights = config, None  # so that two are never held
                try:
                    self.world.on_each(self._load_models)
                except UserError:
                    if self.world.on_main(lambda: os.path.isdir(model)):
                        raise
                    return False
        if self.reporter:
            self.reporter.model_name = model
        return True
