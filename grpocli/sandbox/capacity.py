"""How much of this host one rank's tools may take at once. Results never depend on it, only the time that they take."""

import resource
from contextlib import suppress
from dataclasses import dataclass

import psutil

from grpocli.cluster.host_memory import granted_memory, group_limits
from grpocli.cluster.resources import cores_per_rank
from grpocli.sandbox import limits

_RUNNING_PER_CORE = 8  # more than one, since code may sleep
_RUNNING_MEMORY_SHARE = 1 / 4
_SUSPENDED_MEMORY_SHARE, _MOST_SUSPENDED_BYTES = 1 / 16, 1 << 30
_MOST_CALLS = 256
_WANTED_DESCRIPTORS = 1 << 14
_DESCRIPTORS_PER_INTERPRETER = 4
_USUAL_TASKS = 1 << 15  # the kernel's default for the whole machine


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
        own_tasks = resource.getrlimit(resource.RLIMIT_NPROC)[0]
        limited = [own_tasks] if own_tasks != resource.RLIM_INFINITY else []
        tasks = min([_USUAL_TASKS, *limited, *group_limits("pids", "pids.max", "pids.max")])
        free = resource.getrlimit(resource.RLIMIT_NOFILE)[0] - psutil.Process().num_fds()
        return cls(cores_per_rank(local_ranks), int(granted_memory()) // local_ranks, tasks // local_ranks, free)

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
