"""The CPU time that one rank of 256 spends on scheduling a step, beside that step's time by the model of cost.

python benchmarks/planning.py
"""

import gc
import pickle
import threading
import time
from dataclasses import replace
from functools import partial
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest import mock

from replay import Problems, Rank, Work, replay
from schedule_model import alternating, base_length

from grpocli.config.sections import RolloutConfig
from grpocli.prompts.history import History
from grpocli.prompts.stream import PromptStream
from grpocli.records import no_progress
from grpocli.rollout import scheduler
from grpocli.rollout.labels import Labeller
from grpocli.rollout.sampler import Sampling
from grpocli.rollout.share import Carried, Report, Share

RANKS = 256
STEPS = 6
DAPO = RolloutConfig(rollout_batch_size=512, num_samples=16, generate_max_length=20_000, partial_rollouts=True)
WORK = Work(base_length, alternating)


class AllShares:
    """One share does the sampling and grading of all ranks, off the clock. Each report is cut into one per rank."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def __call__(self, *arguments: Any) -> "AllShares":
        self.untimed(lambda: setattr(self, "_share", Share(*arguments)))
        return self

    def __getattr__(self, name: str) -> Any:
        member = self.untimed(getattr, self._share, name)  # a property works on all ranks' drafts too
        return (lambda *arguments: self.untimed(member, *arguments)) if callable(member) else member

    def gather(self, value: Any) -> list[Any]:
        return [pickle.loads(each) for each in self.untimed(_pickled_parts, value)]

    def untimed(self, function: Any, *arguments: Any) -> Any:
        started = time.perf_counter()
        result = function(*arguments)
        self.seconds += time.perf_counter() - started
        return result


def _pickled_parts(value: Any) -> list[bytes]:
    if len(value) == 2:  # the load that was carried over
        return [pickle.dumps(tuple(total // RANKS for total in value))] * RANKS
    if len(value) != len(Report._fields):
        return [pickle.dumps(value)] * RANKS
    responses, tokens, finished, _ = value
    parts = [((responses + at) // RANKS, tokens // RANKS, finished[at::RANKS], False) for at in range(RANKS)]
    return [pickle.dumps(part) for part in parts]


def planning_seconds() -> float:
    shares = AllShares()
    rank: Any = Rank(0, threading.Barrier(1), [None], WORK)
    rank.history = History(DAPO, WORK.problems)
    replicas: Any = SimpleNamespace(world=shares, count=RANKS, ranks_each=1, ours=mock.ANY, gather=shares.gather)
    stream = PromptStream(Problems(WORK.problems), seed=0)
    planner = scheduler.Scheduler(DAPO, stream, rank.history, Labeller(1.0, None), replicas)
    seconds, kept = [], []  # freeing all ranks' tokens is not this one's work either
    untimed_load = property(partial(shares.untimed, Carried.load.fget))
    with mock.patch.object(scheduler, "Share", shares), mock.patch.object(Carried, "load", untimed_load):
        for step in range(1, STEPS + 1):
            shares.seconds = 0.0
            started = time.perf_counter()
            sampling = Sampling(DAPO.num_samples, DAPO.generate_max_length, weights_step=step - 1)
            kept.append(planner.collect(rank, sampling, step, no_progress))
            planner.commit(kept[-1])
            seconds.append(time.perf_counter() - started - shares.seconds)
    return median(seconds)


def modelled_seconds() -> Any:
    """Of the 1.5B and the 7B, from 8 ranks with the same load on each."""
    eighth = replace(DAPO, rollout_batch_size=DAPO.rollout_batch_size * 8 // RANKS)
    return sum(replay(eighth, WORK, 8, 4 * STEPS, lambda *_: None).seconds) / (4 * STEPS)


if __name__ == "__main__":
    gc.disable()  # it would walk the tokens of all 256 ranks
    planned = planning_seconds()
    for name, step in zip(("1.5B", "7B"), modelled_seconds(), strict=True):
        print(f"{name}: {1000 * planned:.0f} ms of a modelled {step:.1f} s, {planned / step:.2%}")
