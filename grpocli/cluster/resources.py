"""What this process may use of the machine, and how much it has used."""

import os
import resource
import sys


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cores_per_rank(local_ranks: int) -> int:
    """More threads than cores is many times slower than too few."""
    if granted := os.environ.get("SLURM_CPUS_PER_TASK"):
        tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) // int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
        return max(1, min(available_cores(), int(granted) * max(1, tasks) // local_ranks))
    return max(1, available_cores() // local_ranks)


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
