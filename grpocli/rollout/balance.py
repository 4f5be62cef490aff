"""Which replica decodes what. A round lasts as long as the fullest cache takes to read, so tokens count."""

import heapq
import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from grpocli.cluster.replicas import Replicas
from grpocli.trajectory import Key, Status, Trajectory

# Reading this many cached tokens of a 1.5B model adds about a quarter to a short decoding step.
WORTH_MOVING = 50_000
# A response counts for what it holds, and for the share of the mean length that it will soon add.
_GROWTH = 0.3

Load = tuple[int, int]  # a number of open responses, and the tokens that they have so far


def slots_per_replica(groups: int, size: int, replicas: int) -> int:
    """A new group goes to one replica whole, so a replica may hold one more than its part."""
    return size * (math.ceil(groups / replicas) + 1)


def assign(bundles: Iterable[Load], loads: Sequence[Load], mean_length: int, slots: int | None) -> list[int]:
    """For each bundle of responses in turn, the least loaded replica of those with room for it, or else of all."""
    growth = 1 + int(_GROWTH * mean_length)
    held = [responses for responses, _ in loads]
    heap = sorted((tokens + growth * responses, replica) for replica, (responses, tokens) in enumerate(loads))
    chosen = []
    for responses, tokens in bundles:
        full = []
        while heap and slots and held[heap[0][1]] + responses > slots:
            full.append(heapq.heappop(heap))
        cost, replica = heapq.heappop(heap) if heap else full.pop(0)
        for entry in (*full, (cost + tokens + growth * responses, replica)):
            heapq.heappush(heap, entry)
        held[replica] += responses
        chosen.append(replica)
    return chosen


def rebalance(trajectories: list[Trajectory], replicas: Replicas, slots: int | None) -> list[Trajectory]:
    """Collective: returns the paused trajectories that this replica is to resume. They move if the loads are uneven.

    Their prefixes are computed again under the new weights anyway, so moving them costs only the sending.
    """
    running = [each for each in trajectories if each.status is not Status.DONE]
    loads = replicas.gather((len(running), sum(each.length for each in running)))
    held, cached = zip(*loads, strict=True)
    if max(held) <= (slots or math.inf) and max(cached) - fmean(cached) <= WORTH_MOVING:
        return trajectories
    bundles: dict[Key, Load] = {}
    for part in replicas.gather([(_bundle_of(each), each.length) for each in running]):
        for bundle, length in part:
            responses, tokens = bundles.get(bundle, (0, 0))
            bundles[bundle] = responses + 1, tokens + length
    order = sorted(bundles, key=lambda bundle: (-bundles[bundle][1], bundle))  # small ones come last, to level the rest
    chosen = assign(map(bundles.__getitem__, order), [(0, 0)] * replicas.count, sum(cached) // sum(held), slots)
    places = dict(zip(order, chosen, strict=True))
    finished = [each for each in trajectories if each.status is Status.DONE]
    return finished + replicas.send(running, lambda each: places[_bundle_of(each)])


def _bundle_of(trajectory: Trajectory) -> Key:
    """Responses that are shorter than their prompt stay together, since they gain more by sharing its cache."""
    return trajectory.key if trajectory.length >= len(trajectory.prompt.token_ids) else (trajectory.prompt.key, -1)
