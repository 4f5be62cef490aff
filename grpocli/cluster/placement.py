"""Where this process stands among the ranks, as told by the flags, torchrun or Slurm."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from grpocli.config.sections import ClusterConfig
from grpocli.errors import UserError

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Placement:
    """This process's place among the ranks, and where they meet."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = LOOPBACK
    port: int = 0  # 0 asks for a free one
    # Who serves the rendezvous: rank 0, the process that spawned the ranks, or torchrun.
    host: Literal["rank_0", "launcher", "torchrun"] = "rank_0"

    @property
    def on_loopback(self) -> bool:
        return self.size == self.local_size or self.address == "localhost" or self.address.startswith("127.")


def resolve_device(config: ClusterConfig, visible_gpus: int) -> str:
    if config.device == "cuda" and not visible_gpus:
        raise UserError("--device cuda, but torch sees no GPU. Check the driver, or use --device cpu.")
    if config.device == "auto" and not visible_gpus and (config.gpus or 1) > 1:
        raise UserError(f"--gpus {config.gpus}, but torch sees no GPU. Add --device cpu to run ranks on the CPU.")
    return "cuda" if visible_gpus and config.device != "cpu" else "cpu"


def place(config: ClusterConfig, visible_gpus: int, environ: Mapping[str, str]) -> Placement:
    """This process's placement; if its host is "launcher", that of the first rank that it must spawn."""
    gpus = visible_gpus if resolve_device(config, visible_gpus) == "cuda" else 0
    if "RANK" in environ and "WORLD_SIZE" in environ and "MASTER_ADDR" in environ:
        return _checked(config, _under_torchrun(environ))
    in_srun = "SLURM_STEP_NUM_TASKS" in environ
    nodes, node = config.num_groups, config.group_rank
    address, port = config.master_addr, config.master_port
    if in_srun and int(environ["SLURM_STEP_NUM_TASKS"]) > 1:
        nodes = int(environ["SLURM_STEP_NUM_NODES"])
        node = int(environ["SLURM_NODEID"])
        address = address or (LOOPBACK if nodes == 1 else first_host(environ["SLURM_STEP_NODELIST"]))
        # Below the range of ephemeral ports, and different for jobs that share a node.
        port = port or 15000 + (int(environ["SLURM_JOB_ID"]) * 7 + int(environ.get("SLURM_STEP_ID", 0))) % 15000
        tasks = int(environ["SLURM_STEP_NUM_TASKS"])
        if tasks > nodes:
            rank = int(environ["SLURM_PROCID"])
            local_rank = int(environ["SLURM_LOCALID"])
            return _checked(config, Placement(rank, tasks, local_rank, -(-tasks // nodes), address, port))
    if nodes > 1 and not (address and port):
        raise UserError(f"--num_groups {nodes} needs --master_addr and --master_port, the same on every node.")
    local = config.gpus or gpus or 1
    if gpus and local > gpus:
        raise UserError(f"--gpus {local}, but only {gpus} GPU(s) are visible. Lower --gpus, or use --device cpu.")
    if nodes * local == 1:
        return Placement()
    address = address if nodes > 1 and address else LOOPBACK
    return Placement(node * local, nodes * local, 0, local, address, port or 0, "launcher")


def first_host(node_list: str) -> str:
    """The first name in a Slurm list such as `gpu[03-05,09],big1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", node_list).split(",")[0]


def _under_torchrun(environ: Mapping[str, str]) -> Placement:
    size = int(environ["WORLD_SIZE"])
    local_rank = int(environ.get("LOCAL_RANK", 0))
    local_size = int(environ.get("LOCAL_WORLD_SIZE", 1))
    address = environ["MASTER_ADDR"]
    port = int(environ.get("MASTER_PORT", 0))
    return Placement(int(environ["RANK"]), size, local_rank, local_size, address, port, "torchrun")


def _checked(config: ClusterConfig, placement: Placement) -> Placement:
    if config.gpus not in (None, placement.local_size):
        raise UserError(
            f"--gpus {config.gpus}, but the launcher started {placement.local_size} rank(s) on this node."
            " Make them agree, or pass --gpus None."
        )
    return placement
