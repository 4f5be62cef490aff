"""The real scheduler on simulated ranks, with a sampler that replays given lengths and charges a roofline's costs."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from grpocli.config.sections import RolloutConfig
from grpocli.prompts.history import History
from grpocli.prompts.stream import PromptStream
from grpocli.records import Completion, Prompt, Reason, Response, Score, no_progress
from grpocli.reward.scorer import Submission
from grpocli.rollout.generation import Key, Replicas
from grpocli.rollout.labels import Labeller
from grpocli.rollout.sampler import Draft, Sampling, Usage
from grpocli.rollout.scheduler import Collected, Scheduler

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
        return Prompt(key, "", "", PROMPT, (), problem_id=f"{index:x}")


class Rank:
    """Stands for the world, the generator, the sampler and its batch. Each is a thread with a clock of its own."""

    def __init__(self, rank: int, barrier: threading.Barrier, board: list[Any], work: Work) -> None:
        self.rank, self.size = rank, barrier.parties
        self._barrier, self._board, self._work = barrier, board, work
        self.sampler = self
        self.history: Any = None
        self.clock = np.zeros(2)

    def gather(self, value: Any) -> list[Any]:
        self._board[self.rank] = self.clock, value
        self._barrier.wait()
        clocks, values = zip(*self._board, strict=True)
        self._barrier.wait()
        self.clock = np.concatenate(clocks).reshape(-1, 2).max(axis=0) + SECONDS_PER_EXCHANGE
        return list(values)

    def exchange(self, parcels: Sequence[Any]) -> list[Any]:
        sent = sum(each.length for part in parcels if part for each in (part.finished | part.unfinished).values())
        self.clock += SECONDS_PER_SENT_TOKEN * sent
        return [theirs[self.rank] for theirs in self.gather(parcels)]

    def stop(self) -> bool:
        return False

    beat_and_ask = stop

    def grades(self, key: int) -> bool:
        return True

    def submit(self, prompt: Prompt, completion: Completion, *, training: bool) -> Submission:
        return Submission(prompt, completion, "", "", None)

    def start_if_whole(self, *_: Any) -> None:
        """No reward here is slow."""

    def grade(self, submissions: dict[Key, Submission], *, training: bool) -> dict[Key, Response]:
        ours = {}
        for key, each in submissions.items():
            visits = self.history[int(each.prompt.problem_id, 16)].visits
            is_right = self._work.is_right(each.prompt, key[1], visits)
            score = Score(Reason.CORRECT if is_right else Reason.WRONG, None, is_right, is_right)
            ours[key] = Response(each.completion, "", score)
        shares = self.gather(ours)
        return {key: response for share in shares for key, response in share.items()}

    def open_batch(self, sampling: Sampling, slots: int | None) -> "Rank":
        self.usage = Usage()
        self._weights_step = sampling.weights_step
        self._lengths: dict[Draft, int] = {}
        return self

    def add(self, drafts: Sequence[Draft]) -> None:
        self._lengths |= {draft: self._work.length(draft.prompt, draft.sample) for draft in drafts}
        prefilled = len(PROMPT) * len({draft.prompt for draft in drafts}) + sum(len(each.tokens) for each in drafts)
        self.clock += 2 * PARAMETERS * prefilled / FLOPS

    def advance(self, stop: Callable[[], bool]) -> list[Draft]:
        contexts, gains = [], []
        for draft, length in self._lengths.items():
            gain = min(length, draft.limit, draft.quota) - len(draft.tokens)
            contexts.append(draft.position + 1)
            gains.append(gain)
            draft.tokens += [0] * gain
            draft.logprobs += [0.0] * gain
            draft.weight_steps += [self._weights_step] * gain
            draft.stopped = len(draft.tokens) == length
        self._charge_decoding(np.array(contexts, int), np.array(gains, int))
        done = [draft for draft in self._lengths if draft.done]
        for draft in done:
            del self._lengths[draft]
        return done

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

    def train(self, collected: Collected) -> None:
        tokens = sum(each.completion.length for group in collected.rollout.kept for each in group.responses)
        self.clock += 6 * PARAMETERS * SHARE_TRAINED * tokens / (self.size * FLOPS)


@dataclass
class Replayed:
    """By step, as rank 0 saw it."""

    steps: list[Any] = field(default_factory=list)
    seconds: list[np.ndarray] = field(default_factory=list)  # by the model of cost
    decoding_steps: list[int] = field(default_factory=list)  # of the busiest rank


def replay(
    config: RolloutConfig, work: Work, ranks: int, steps: int, keep: Callable[[int, Collected], Any]
) -> Replayed:
    """`keep` takes from each step what the caller needs."""
    barrier, board = threading.Barrier(ranks), [None] * ranks

    def run(number: int) -> Replayed:
        rank: Any = Rank(number, barrier, board, work)
        rank.history = History(config, work.problems)
        stream = PromptStream(Problems(work.problems), seed=0)
        scheduler = Scheduler(config, stream, rank.history, Labeller(1.0, None), Replicas(rank, 1))
        replayed = Replayed()
        for step in range(1, steps + 1):
            rank.clock = np.zeros(2)
            sampling = Sampling(config.num_samples, config.generate_max_length, weights_step=step - 1)
            collected = scheduler.collect(rank, sampling, step, no_progress)
            scheduler.commit(collected)
            rank.train(collected)
            replayed.seconds.append(rank.clock)
            replayed.decoding_steps.append(max(rank.gather(rank.usage.steps)))
            replayed.steps.append(keep(step, collected) if number == 0 else None)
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
