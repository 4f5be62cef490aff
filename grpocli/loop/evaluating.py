"""`--eval_only`: evaluate a model that is not trained, or each one that a run has saved."""

from grpocli.config.runs import require_run
from grpocli.loop.endings import end_early
from grpocli.loop.session import Session, counters
from grpocli.startup import wiring
from grpocli.startup.models import as_evaluated


class Evaluation(Session):
    def _load_models(self) -> None:
        self.weights = wiring.untrained_weights(self.config, self.inputs, self.world)

    def execute(self) -> None:
        try:
            for place, (step, model) in enumerate(self.world.on_main(self._models).items()):
                if place:
                    self._change_model(model)
                with self.phase("wake"):
                    self.sampler.wake(self.weights)
                self._report(counters(step), evaluating=True)
            self._announce_finish([])
        except Exception as error:
            end_early(error, self.world, None, self.sampler.sleep)

    def _models(self) -> dict[int, str]:
        if self.config.mode.eval_run is None:
            return {0: self.config.model.pretrain}
        saved = require_run("eval_run", self.config.mode.eval_run).saved_models()
        return {step: str(path) for step, path in saved.items()}

    def _change_model(self, model: str) -> None:
        with self.phase("load"):
            self.sampler.sleep()
            del self.weights  # so that two are never held
            self.config = as_evaluated(self.config.with_values(pretrain=model), self.world)
            self._load_models()
        if self.reporter:
            self.reporter.model_name = model
