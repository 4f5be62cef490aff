"""`--eval_only`: one evaluation of a model that is not trained."""

from grpocli.loop.endings import end_early
from grpocli.loop.session import Session, counters
from grpocli.startup import wiring


class Evaluation(Session):
    def _load_models(self) -> None:
        self.weights = wiring.untrained_weights(self.config, self.inputs, self.world)

    def execute(self) -> None:
        try:
            with self.phase("wake"):
                self.sampler.wake(self.weights)
            self._report(counters(), evaluating=True)
            self._announce_finish([])
        except Exception as error:
            end_early(error, self.world, None, self.sampler.sleep)
