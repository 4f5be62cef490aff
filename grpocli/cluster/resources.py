"""What this process may use of the machine, and how much it has used."""

import ctypes
import os
import platform
import resource
import sys

_ON_GLIBC = platform.libc_ver()[0] == "glibc"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_per_rank(local_ranks: int) -> int:
    """More threads than cores is many times slower than too few."""
    if granted := os.environ.get("SLURM_CPUS_PER_TASK"):
        tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) // int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
        return max(1, min(available_cores(), int(granted) * max(1, tasks) // local_ranks))
    return max(1, available_cores() // local_ranks)


def avoid_page_faults() -> None:
    """By default every large CPU tensor is fresh memory from the kernel, which costs a tenth of a step."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch reads this when it first allocates
    if _ON_GLIBC:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def return_free_memory() -> None:
    """The holes that tensors leave in the heap seldom fit the next ones, so without this the process keeps growing."""
    if _ON_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
