"""Say, once each, where a run wastes most of its sampler or is turning unstable, and which flag helps."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from statistics import fmean

from grpocli.config.sections import ObjectiveConfig, RolloutConfig
from grpocli.records import Metrics
from grpocli.report.symptoms import symptoms
from grpocli.rollout.collection import Rollout

log = logging.getLogger(__name__)

_STEPS_OF_EVIDENCE = 3


class Advisor:
    def __init__(self, config: RolloutConfig, objective: ObjectiveConfig) -> None:
        self._config, self._objective = config, objective
        self._idle: deque[float] = deque(maxlen=_STEPS_OF_EVIDENCE)
        self._dead: deque[float] = deque(maxlen=_STEPS_OF_EVIDENCE)
        self._said: set[str] = set()

    def observe(self, rollout: Rollout, history: Sequence[Metrics]) -> None:
        if rollout.occupancy is not None:
            self._idle.append(1 - rollout.occupancy)
        self._dead.append(fmean(not label.informative for label in rollout.labels))
        self._say_once(logging.INFO, self._advice(rollout))
        self._say_once(logging.WARNING, symptoms(history, self._config, self._objective))

    def _say_once(self, level: int, findings: Iterator[tuple[str, str]]) -> None:
        for topic, message in findings:
            if topic not in self._said:
                self._said.add(topic)
                log.log(level, message)

    def _advice(self, rollout: Rollout) -> Iterator[tuple[str, str]]:
        config = self._config
        if _is_most(self._idle) and not rollout.sampler_is_too_small:
            fix = "Raise --max_staleness" if config.partial_rollouts else "Add --partial_rollouts"
            share = fmean(self._idle)
            yield "idle", f"{share:.0%} of the sampler's slots wait for the longest responses. {fix} to fill them."
        learns_from_all = self._objective.teacher or self._objective.has_critic or config.num_samples == 1
        if _is_most(self._dead) and config.prompt_selection == "uniform" and not learns_from_all:
            yield (
                "dead",
                f"{fmean(self._dead):.0%} of the sampled groups carry no signal. Over several epochs,"
                " --prompt_selection history skips most such prompts; problems.jsonl shows which they are.",
            )
        if rollout.sampler_is_too_small:
            yield (
                "small",
                "The sampler cannot hold every response in flight, so --partial_rollouts gains little, and the run"
                " repeats only on the same devices. Raise --sampler_cache_gib, or for vLLM on a GPU --vllm_gpu_ratio.",
            )


def _is_most(shares: deque[float]) -> bool:
    return len(shares) == shares.maxlen and fmean(shares) > 0.5
