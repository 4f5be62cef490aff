"""How much of this host one rank's tools may take at once. Results never depend on it, only the time that they take."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from grpocli.cluster.resources import cores_per_rank
from grpocli.sandbox import limits

_RUNNING_PER_CORE = 8  # more than one, since code may sleep
_RUNNING_MEMORY_SHARE = 1 / 4
_SUSPENDED_MEMORY_SHARE, _MOST_SUSPENDED_BYTES = 1 / 16, 1 << 30
_MOST_CALLS = 256
_WANTED_DESCRIPTORS = 1 << 14
_DESCRIPTORS_PER_INTERPRETER = 4


@dataclass(frozen=True)
class Capacity:
    """One rank's bounds."""

    running: int  # interpreters that compute, each of which may take its whole limit of memory
    interpreters: int  # those that exist, running or suspended
    suspended_bytes: int  # the summed memory and files of those that are suspended
    calls: int  # responses whose tools or environment are at work, with up to two threads each
    hung_calls: int  # threads that a user's function has kept after its time was up


@dataclass(frozen=True)
class Host:
    """One rank's part of the machine, or of the job or container that it runs in."""

    cores: int
    memory_bytes: int
    tasks: int  # processes and threads
    descriptors: int

    @classmethod
    def measure(cls, local_ranks: int) -> "Host":
        """Also raises the soft limit on descriptors, which is usually 1,024."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        descriptors = max(soft, min(hard, _WANTED_DESCRIPTORS))
        with suppress(ValueError):  # macOS has a lower limit than it reports.
            resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, hard))
        memory = min(psutil.virtual_memory().total, *cgroup_limits("memory.max", "memory.limit_in_bytes"), 1 << 62)
        own_tasks = resource.getrlimit(resource.RLIMIT_NPROC)[0]
        tasks = min(1 << 15, own_tasks if own_tasks > 0 else 1 << 15, *cgroup_limits("pids.max"))
        free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - psutil.Process().num_fds()
        return cls(cores_per_rank(local_ranks), memory // local_ranks, tasks // local_ranks, free)

    def capacity(self) -> Capacity:
        """Half of the descriptors and a quarter of the tasks are left to the trainer."""
        interpreters = max(1, min(self.descriptors // 2 // _DESCRIPTORS_PER_INTERPRETER, self.tasks // 4))
        fit_in_memory = int(_RUNNING_MEMORY_SHARE * self.memory_bytes) // limits.MEMORY_BYTES
        return Capacity(
            running=max(1, min(_RUNNING_PER_CORE * self.cores, fit_in_memory, interpreters)),
            interpreters=interpreters,
            suspended_bytes=min(_MOST_SUSPENDED_BYTES, int(_SUSPENDED_MEMORY_SHARE * self.memory_bytes)),
            calls=max(1, min(_MOST_CALLS, self.tasks // 8)),
            hung_calls=max(1, self.tasks // 4),
        )


def cgroup_limits(*names: str, root: Path = Path("/")) -> Iterator[int]:
    """The numbers in the files of these names, in this process's control groups and those above them."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controller, group = line.split(":", 2)  # Version 2 names no controller.
        for level in (Path(group), *Path(group).parents):
            for name in names:
                file = root / "sys/fs/cgroup" / controller / level.relative_to("/") / name
                with suppress(OSError, ValueError):  # The level has no such file, or it says "max".
                    yield int(file.read_text())
