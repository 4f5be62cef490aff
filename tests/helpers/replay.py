"""The real scheduler on simulated ranks, with a sampler that replays given lengths and charges a roofline's costs."""

import json
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from statistics import NormalDist, fmean
from typing import Any

import numpy as np

from grpocli.cluster.heartbeat import Heartbeat
from grpocli.cluster.replicas import Replicas
from grpocli.config.sections import RolloutConfig
from grpocli.inference.sampler import SamplingParams, Usage
from grpocli.prompts.history import History
from grpocli.prompts.stream import PromptStream
from grpocli.records import Metrics, ModelInput, Prompt, Reason, Score, no_progress
from grpocli.reward.pending import PendingScore
from grpocli.rollout.environments import Environment
from grpocli.rollout.labels import Labeller
from grpocli.rollout.scheduler import Scheduler
from grpocli.rollout.worker import RolloutWorker
from grpocli.trajectory import Status, Trajectory, responses_of

BYTES_PER_SECOND = 2.6e12
FLOPS = 400e12
SECONDS_PER_DECODING_STEP = 1e-3
SECONDS_PER_EXCHANGE = 1e-3
SECONDS_PER_SENT_TOKEN = 12 / 1e9  # 12 bytes at 1 GB/s
SHARE_TRAINED = 0.5  # the other tokens have no advantage
PROMPT = np.zeros(150, np.int32)
# Every cost is a pair: for Qwen2.5's 1.5B and its 7B.
PARAMETERS = np.array([1.54e9, 7.6e9])
CACHE_BYTES_PER_TOKEN = np.array([28_672, 57_344])


@dataclass(frozen=True)
class Work:
    length: Callable[[Prompt, int], int]  # of that sample
    is_right: Callable[[Prompt, int, int], bool]  # given the sample and the problem's earlier visits
    problems: int = 50_000


class Problems:
    def __init__(self, count: int) -> None:
        self.ids = range(count)

    def __len__(self) -> int:
        return len(self.ids)

    def prompt(self, index: int, key: int) -> Prompt:
        return Prompt(key, "", "", ModelInput(PROMPT), (), problem_id=f"{index:x}")


class Rank:
    """Stands for the world, the scorer, the sampler and its batch. Each is a thread with a clock of its own."""

    def __init__(self, rank, barrier, board, work):
        self.rank, self.size, self.heartbeat = rank, barrier.parties, Heartbeat()
        self._barrier, self._board, self._work = barrier, board, work
        self.history = None
        self.clock = np.zeros(2)

    def gather(self, value):
        self._board[self.rank] = self.clock, value
        self._barrier.wait()
        clocks, values = zip(*self._board, strict=True)
        self._barrier.wait()
        self.clock = np.concatenate(clocks).reshape(-1, 2).max(axis=0) + SECONDS_PER_EXCHANGE
        return list(values)

    def exchange(self, parcels):
        sent = (each for parcel in parcels for each in parcel if isinstance(each, Trajectory))
        self.clock += SECONDS_PER_SENT_TOKEN * sum(each.length for each in sent)
        return [theirs[self.rank] for theirs in self.gather(parcels)]

    def submit(self, trajectory, *, training):
        return PendingScore(trajectory, "", "", None)

    def start_group(self, group):
        """No reward here is slow."""

    def scores(self, responses, *, training):
        def score(trajectory):
            visits = self.history[int(trajectory.prompt.problem_id, 16)].visits
            is_right = self._work.is_right(trajectory.prompt, trajectory.sample, visits)
            return Score(Reason.CORRECT if is_right else Reason.WRONG, None, is_right, is_right)

        return [score(each.trajectory) for each in responses]

    def open_batch(self, sampling, slots):
        self.usage, self._policy_version, self._lengths = Usage(), sampling.policy_version, {}
        return self

    def add(self, trajectories):
        self._lengths |= {each: self._work.length(each.prompt, each.sample) for each in trajectories}
        prefilled = len(PROMPT) * len({each.prompt for each in trajectories}) + sum(
            each.length for each in trajectories
        )
        self.clock += 2 * PARAMETERS * prefilled / FLOPS

    def advance(self, stop):
        contexts, gains = [], []
        for each, length in self._lengths.items():
            gains.append(gain := min(length, each.turn_limit, each.quota) - each.sampled)
            contexts.append(len(PROMPT) + each.length)
            for values, value in (
                (each.token_ids, 0),
                (each.logprobs, 0),
                (each.loss_mask, 1),
                (each.policy_versions, self._policy_version),
            ):
                values.extend(array(values.typecode, [value]) * gain)
            each.sampled += gain
            each.stopped = each.sampled == length
            each.status = Status.WAITING if each.stopped or each.sampled == each.turn_limit else Status.RUNNING
        self._charge_decoding(np.array(contexts, int), np.array(gains, int))
        ended = [each for each in self._lengths if each.status is Status.WAITING]
        for each in ended:
            del self._lengths[each]
        return ended

    def _charge_decoding(self, contexts: np.ndarray, gains: np.ndarray) -> None:
        steps = np.arange(gains.max(initial=0))
        is_live = steps < gains[:, None]
        rows = is_live.sum(axis=0)[:, None]
        cached = (contexts @ is_live)[:, None] + rows * steps[:, None]
        reading = (2 * PARAMETERS + cached * CACHE_BYTES_PER_TOKEN) / BYTES_PER_SECOND
        computing = 2 * PARAMETERS * rows / FLOPS
        self.clock += (SECONDS_PER_DECODING_STEP + np.maximum(reading, computing)).sum(axis=0)
        self.usage.steps += len(steps)
        self.usage.slots = max(self.usage.slots, len(gains))

    def close(self) -> None:
        self._lengths = {}

    def train(self, batch):
        tokens = sum(each.length for each in responses_of(batch.kept))
        self.clock += 6 * PARAMETERS * SHARE_TRAINED * tokens / (self.size * FLOPS)


@dataclass
class Replayed:
    """By step, as rank 0 saw it."""

    steps: list = field(default_factory=list)
    seconds: list = field(default_factory=list)  # by the model of cost
    decoding_steps: list = field(default_factory=list)  # of the busiest rank


def replay(config, work, ranks, steps, keep, responses_in_flight=None):
    """`keep` takes from each step's number and batch what the caller needs."""
    barrier, board = threading.Barrier(ranks), [None] * ranks

    def run(number):
        rank = Rank(number, barrier, board, work)
        rank.history, replicas = History(config, work.problems), Replicas(rank, 1)
        stream = PromptStream(Problems(work.problems), seed=0)
        scheduler = Scheduler(config, stream, rank.history, Labeller(None), replicas, responses_in_flight)
        replayed = Replayed()
        for step in range(1, steps + 1):
            rank.clock = np.zeros(2)
            sampling = SamplingParams(config.num_samples, config.generate_max_length, policy_version=step - 1)
            with closing(RolloutWorker(rank, Environment(), rank, replicas, bool, sampling, training=True)) as worker:
                batch = scheduler.collect(worker, step, no_progress)
            scheduler.commit(batch)
            rank.train(batch)
            replayed.seconds.append(rank.clock)
            replayed.decoding_steps.append(max(rank.gather(rank.usage.steps)))
            replayed.steps.append(keep(step, batch) if number == 0 else None)
        return replayed

    def guarded(number: int) -> Replayed | None:
        try:
            return run(number)
        except threading.BrokenBarrierError:  # another rank has the cause
            return None
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(ranks) as pool:
        first, *_ = pool.map(guarded, range(ranks))
    return first


PLAIN = RolloutConfig(rollout_batch_size=128, num_samples=8)


# The first 4,608 responses of a DAPO run: the median, 90%, 99% and the longest. The lowest point gives their mean, 581.
_QUANTILES = {1e-6: 12, 0.5: 466, 0.9: 1039, 0.99: 2705, 1 - 1 / 4608: 10_112, 1 - 1e-6: 36_000}


_SCORES = [NormalDist().inv_cdf(share) for share in _QUANTILES]


_VARIANCE_FROM_PROMPT = 0.17


@lru_cache(2**14)
def _base_lengths(key: int) -> list[int]:
    prompt, *samples = np.random.default_rng(key).standard_normal(17)
    scores = _VARIANCE_FROM_PROMPT**0.5 * prompt + (1 - _VARIANCE_FROM_PROMPT) ** 0.5 * np.array(samples)
    return np.exp(np.interp(scores, _SCORES, np.log(list(_QUANTILES.values())))).astype(int).tolist()


def base_length(prompt: Prompt, sample: int) -> int:
    return _base_lengths(prompt.key)[sample]


def alternating(prompt: Prompt, sample: int, visits: int) -> bool:
    return sample % 2 == 0


def figures(step: int, batch) -> Metrics:
    return batch.schedule_metrics(step - 1, 1.0) | {"useful": batch.useful_groups / len(batch.groups)}


def useful_share(path: Path, **flags: Any) -> float:
    counts = [json.loads(line)["correct_of_8"] for line in path.read_text().splitlines()]

    def is_right(prompt: Prompt, sample: int, visits: int) -> bool:
        """The run's own result in that epoch, whether or not the earlier ones were skipped."""
        history = counts[int(prompt.problem_id, 16)]
        return sample < history[min(prompt.key // len(counts), len(history) - 1)]

    work = Work(lambda *_: 1, is_right, problems=len(counts))
    epochs = round(fmean(map(len, counts)))
    steps = replay(replace(PLAIN, **flags), work, 1, epochs * len(counts) // 128, _usefulness).steps
    return fmean(share for drawn, share in steps if drawn <= epochs * len(counts))


def _usefulness(step: int, batch) -> tuple[int, float]:
    return batch.prompts_drawn, figures(step, batch)["useful"]
