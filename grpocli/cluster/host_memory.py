"""How much of the host's memory this job may use."""

from pathlib import Path

import psutil

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def granted_memory() -> float:
    """The machine's, or less where Slurm or a container has set a limit on this control group or one above it."""
    return min([psutil.virtual_memory().total, *group_limits("memory", "memory.limit_in_bytes", "memory.max")])


def group_limits(controller: str, file_in_version_1: str, file_in_version_2: str) -> list[int]:
    """The limits that one controller sets on this process's control group and on those above it."""
    limits = []
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2 has one tree for all
            limits += _limits(_GROUPS, name, file_in_version_2)
        elif controller in controllers.split(","):
            limits += _limits(_GROUPS / controller, name, file_in_version_1)
    return limits


def _limits(tree: Path, name: str, file: str) -> list[int]:
    group = Path(name.lstrip("/"))
    paths = [tree / each / file for each in (group, *group.parents)]
    texts = [path.read_text().strip() for path in paths if path.is_file()]
    return [int(text) for text in texts if text != "max"]
