"""How far a run has come."""

import time
from collections.abc import Mapping
from typing import Any

from grpocli.records import Metrics


class Clock:
    """The steps that a run has finished, and the seconds that they took over all its restarts."""

    def __init__(self) -> None:
        self.step, self.elapsed = 0, 0.0
        self.metrics: Metrics = {}  # the step's own, which are reported after its evaluation
        self._started = time.monotonic()

    def start(self) -> None:
        self._started = time.monotonic() - self.elapsed

    def tick(self) -> None:
        self.step += 1
        self.elapsed = time.monotonic() - self._started

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.step, "elapsed": self.elapsed, "metrics": self.metrics}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.elapsed, self.metrics = state["step"], state["elapsed"], state["metrics"]
