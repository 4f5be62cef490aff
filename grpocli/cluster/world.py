"""The ranks of a run: joining them, and the few collectives that they share."""

import os
import socket
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from grpocli.cluster.placement import LOOPBACK, Placement
from grpocli.cluster.resources import avoid_page_faults, cores_per_rank
from grpocli.errors import RunError, Stop, UserError, first_line

T = TypeVar("T")

# Ranks wait for the slowest one's generation. A dead rank is noticed by other means, in seconds.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=15)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    cores: int
    store: Any
    _cpu_group: Any  # for Python objects, which then need no GPU memory

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._cpu_group)
        return values

    def any(self, condition: bool) -> bool:
        return any(self.gather(condition))

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 and give all ranks its result, or its failure."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = action()
            except Stop as stop:
                outcome = stop
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, Stop):
            raise outcome
        return outcome


def serve_rendezvous(placement: Placement) -> Any:
    """torch's own server listens on every interface, so it is handed a socket that is already bound."""
    try:
        listener = socket.create_server((LOOPBACK if placement.on_loopback else "", placement.port))
    except OSError as error:
        raise UserError(f"Cannot listen on port {placement.port} ({error}). Choose another --master_port.") from error
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK, port, None, True, _RENDEZVOUS_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join(placement: Placement, device_type: str) -> World:
    cores = cores_per_rank(placement.local_size)
    device = _claim_device(placement, device_type)
    _prepare_environment(placement, device, cores)
    store = _connect(placement)
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, None, _COLLECTIVE_TIMEOUT, placement.size, placement.rank, store)
    cpu_group = dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT) if placement.size > 1 else None
    return World(placement.rank, placement.size, device, cores, store, cpu_group)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _claim_device(placement: Placement, device_type: str) -> torch.device:
    if device_type == "cpu":
        avoid_page_faults()
        return torch.device("cpu")
    # With --gpus-per-task=1 each task sees only its own GPU, so its local rank is no device index.
    visible = torch.cuda.device_count()
    if visible > 1 and placement.local_rank >= visible:
        raise UserError(f"{placement.local_size} ranks share a node with {visible} GPUs. Start one rank per GPU.")
    device = torch.device("cuda", placement.local_rank if visible > 1 else 0)
    torch.cuda.set_device(device)
    return device


def _prepare_environment(placement: Placement, device: torch.device, cores: int) -> None:
    """What DeepSpeed, vLLM and the collectives read. Choices that a user made stay."""
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    os.environ["DS_ACCELERATOR"] = device.type
    threads = os.environ.setdefault("OMP_NUM_THREADS", str(cores))
    torch.set_num_threads(int(threads.split(",")[0]))
    if placement.on_loopback:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
        os.environ.setdefault("VLLM_HOST_IP", LOOPBACK)
    # Compile caches in a shared home folder make ranks on different nodes corrupt each other's files.
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT"):
        os.environ.setdefault(name, os.path.join(tempfile.gettempdir(), f"grpo-train-{os.getuid()}", name.lower()))


def _connect(placement: Placement) -> Any:
    if placement.size == 1:
        return dist.HashStore()
    try:
        if placement.host == "torchrun":
            return next(dist.rendezvous("env://", timeout=_RENDEZVOUS_TIMEOUT))[0]
        if placement.host == "rank_0" and placement.rank == 0:
            return serve_rendezvous(placement)
        return dist.TCPStore(placement.address, placement.port, timeout=_RENDEZVOUS_TIMEOUT)
    except dist.DistError as error:
        raise RunError(
            f"Rank {placement.rank} could not reach {placement.address}:{placement.port} ({first_line(error)})."
            " Check --master_addr, --master_port and the firewall."
        ) from error
