"""`--eval_only`: one evaluation of a model that is not trained."""

from grpocli.errors import Interrupted
from grpocli.loop.session import Session, counters
from grpocli.startup import wiring


class Evaluation(Session):
    def _load_models(self) -> None:
        self.weights = wiring.untrained_weights(self.config, self.inputs, self.world)

    def execute(self) -> None:
        with self.phase("wake"):
            self.sampler.wake(self.weights)
        try:
            self._report(counters(), evaluating=True)
        except Interrupted:
            raise Interrupted("Stopped by a signal.") from None
        self._announce_finish([])
