"""The copies of the sampler, each of which takes one rank or a few consecutive ones."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import TypeVar

from grpocli.cluster.world import World

T = TypeVar("T")


@dataclass(frozen=True)
class Replicas:
    """The ranks, grouped by the copy of the sampler that they run. A replica's ranks all hold the same trajectories."""

    world: World
    ranks_each: int

    @property
    def count(self) -> int:
        return self.world.size // self.ranks_each

    @property
    def ours(self) -> int:
        return self.world.rank // self.ranks_each

    def gather(self, value: T) -> list[T]:
        """Collective: returns each replica's value."""
        return self.world.gather(value)[:: self.ranks_each]

    def send(self, items: Iterable[T], replica_for: Callable[[T], int]) -> list[T]:
        """Collective: sends each item to its replica, and returns those that came to this one."""
        parcels: list[list[T]] = [[] for _ in range(self.world.size)]
        for item in items:
            parcels[replica_for(item) * self.ranks_each + self.world.rank % self.ranks_each].append(item)
        return list(chain.from_iterable(self.world.exchange(parcels)))
