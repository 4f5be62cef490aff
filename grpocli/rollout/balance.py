"""Which replica decodes what. A round lasts as long as the fullest cache takes to read, so tokens count."""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from grpocli.rollout.generation import Key

K = TypeVar("K", int, Key)  # a group's key, or a response's

# Reading this many cached tokens of a 1.5B model adds about a quarter to a short decoding step.
WORTH_MOVING = 50_000
# A response counts for what it holds, and for the share of the mean length that it will soon add.
_GROWTH = 0.3

Load = tuple[int, int]  # the open responses of a group or a replica, and the tokens that those have so far


def slots_per_replica(groups: int, size: int, replicas: int) -> int:
    """Groups are dealt whole, so a replica may hold one more than its part."""
    return size * (math.ceil(groups / replicas) + 1)


def deal(groups: Iterable[Load], loads: Sequence[Load], mean_length: int, slots: int | None) -> list[int]:
    """For each group in turn, the least loaded replica of those with room for it, or else of all."""
    growth = 1 + int(_GROWTH * mean_length)
    held = [responses for responses, _ in loads]
    heap = sorted((tokens + growth * responses, replica) for replica, (responses, tokens) in enumerate(loads))
    chosen = []
    for responses, tokens in groups:
        full = []
        while heap and slots and held[heap[0][1]] + responses > slots:
            full.append(heapq.heappop(heap))
        cost, replica = heapq.heappop(heap) if heap else full.pop(0)
        for entry in (*full, (cost + tokens + growth * responses, replica)):
            heapq.heappush(heap, entry)
        held[replica] += responses
        chosen.append(replica)
    return chosen


def deal_afresh(responses: Iterable[tuple[int, int]], replicas: int, slots: int | None) -> dict[int, int]:
    """Each group's replica, from the group and the length of every open response."""
    counts: Counter[int] = Counter()
    tokens: Counter[int] = Counter()
    for key, length in responses:
        counts[key] += 1
        tokens[key] += length
    groups = {key: (counts[key], tokens[key]) for key in counts}
    return _deal_largest_first(groups, [(0, 0)] * replicas, slots)


def deal_singly(lengths: Mapping[Key, int], loads: Sequence[Load], slots: int | None) -> dict[Key, int]:
    """Each response's replica, from its length and what the replicas hold besides."""
    return _deal_largest_first({key: (1, length) for key, length in lengths.items()}, loads, slots)


def _deal_largest_first(sizes: Mapping[K, Load], loads: Sequence[Load], slots: int | None) -> dict[K, int]:
    """The small ones come last, to level the rest."""
    keys = sorted(sizes, key=lambda key: (-sizes[key][1], key))
    responses = sum(count for count, _ in sizes.values())
    mean_length = sum(tokens for _, tokens in sizes.values()) // max(1, responses)
    dealt = deal((sizes[key] for key in keys), loads, mean_length, slots)
    return dict(zip(keys, dealt, strict=True))


def is_uneven(loads: Sequence[Load], slots: int | None) -> bool:
    held, cached = zip(*loads, strict=True)
    overflows = slots is not None and max(held) > slots  # as a replica can once its loans are back
    return overflows or max(cached) - fmean(cached) > WORTH_MOVING
