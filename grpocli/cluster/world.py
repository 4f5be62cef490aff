"""The ranks of a run: joining them, and the few collectives that they share."""

import os
import pickle
import socket
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from grpocli.cluster.devices import claim_device
from grpocli.cluster.heartbeat import Heartbeat
from grpocli.cluster.network import interface_with, own_address
from grpocli.cluster.placement import LOOPBACK, Placement
from grpocli.cluster.resources import cores_per_rank
from grpocli.errors import RunError, Stop, UserError, first_line

T = TypeVar("T")
# Like `map`, but it may run anywhere: the function and the items must pickle.
Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]

# Ranks wait for the slowest one's generation. A dead rank is noticed by other means, in seconds.
_COLLECTIVE_TIMEOUT = timedelta(hours=6)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=15)


class PeerFailed(Stop):
    """Other ranks have ended their part of the run."""

    def __init__(self, causes: dict[int, Stop]) -> None:
        rank, cause = min(causes.items())
        super().__init__(f"Rank {rank} stopped: {cause}")
        self.causes = causes
        self.exit_status = min(each.exit_status for each in causes.values())  # a failure outranks a signal


@dataclass(frozen=True)
class _Failure:
    """What a failed rank sends in place of its value in a gather."""

    cause: Stop


@dataclass(frozen=True)
class World:
    """The ranks of a run, as this one sees them."""

    rank: int
    size: int
    device: torch.device
    cores: int
    store: Any
    _cpu_group: Any  # for Python objects, which then need no GPU memory
    heartbeat: Heartbeat = field(default_factory=Heartbeat)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank. This is also where a rank hears that another has failed."""
        values = self._gather(value)
        if causes := _causes(values):
            self.heartbeat.has_shared_failure = True
            raise PeerFailed(causes)
        return values

    def share_failure(self, error: Exception, seconds: float | None) -> dict[int, Stop] | None:
        """Answer the other ranks' next `gather` with `error`. Gives every rank's cause, or None if none asks."""
        cause = error if isinstance(error, Stop) else RunError(first_line(error))
        values = self._gather_within(_Failure(cause), seconds)
        self.heartbeat.has_shared_failure = values is not None
        return None if values is None else _causes(values)

    def wait_for_all(self, seconds: float) -> None:
        self._gather_within(None, seconds)

    def exchange(self, parcels: Sequence[T]) -> list[T]:
        """Send each rank its parcel, and return the one that each sent here."""
        if self.size == 1:
            return list(parcels)
        blobs = [pickle.dumps(parcel) for parcel in parcels]
        sent_sizes = [len(blob) for blob in blobs]
        sizes = [theirs[self.rank] for theirs in self.gather(sent_sizes)]
        sent = torch.frombuffer(bytearray().join(blobs), dtype=torch.uint8)
        received = torch.empty(sum(sizes), dtype=torch.uint8)
        dist.all_to_all_single(received, sent, sizes, sent_sizes, group=self._cpu_group)
        return [pickle.loads(part.numpy().data) for part in received.split(sizes)]

    def _gather(self, value: Any) -> list[Any]:
        values = [value] * self.size
        with self.heartbeat.waiting():
            if self.size > 1:
                dist.all_gather_object(values, value, group=self._cpu_group)
        return values

    def _gather_within(self, value: Any, seconds: float | None) -> list[Any] | None:
        found: list[list[Any]] = []

        def attempt() -> None:
            with suppress(RuntimeError):  # a rank has died, which PeerWatch reports
                found.append(self._gather(value))

        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        thread.join(seconds)
        return found[0] if found else None

    def any(self, condition: bool) -> bool:
        return any(self.gather(condition))

    def on_each(self, action: Callable[[], T]) -> list[T]:
        """Run `action` on every rank and give all ranks all the results, or the first failure."""
        outcomes = self.gather(_outcome(action))
        for outcome in outcomes:
            if isinstance(outcome, Stop):
                raise outcome
        return outcomes

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 and give all ranks its result, or its failure."""
        return self._on_leader(0, action)

    def ranks_on_this_node(self) -> int:
        return self.gather(socket.gethostname()).count(socket.gethostname())

    def on_each_node(self, action: Callable[[], T]) -> T:
        """The same, with the first rank of each node acting for that node."""
        hosts = self.gather(socket.gethostname())
        return self._on_leader(hosts.index(hosts[self.rank]), action)

    def once_per_cache(self, fetch: Callable[[T | None], T], is_here: Callable[[T], bool]) -> T:
        """Download on rank 0, and on one rank of each node that cannot see the result, which `fetch` is then given.

        The hub limits calls per address, so the other ranks must not ask it.
        """
        first = self.on_main(lambda: fetch(None))
        return self.on_each_node(lambda: first if is_here(first) else fetch(first))

    def on_main_with_help(self, action: Callable[[Mapper], T]) -> T:
        """As `on_main`, but `action` is given a `map` whose work all the ranks share."""

        def shared_map(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
            self.gather((function, items))
            return self._map(function, items)

        def lead() -> T:
            try:
                return action(shared_map)
            finally:
                self.gather(None)

        while not self.is_main and (job := self.gather(None)[0]):
            self._map(*job)
        return self.on_main(lead)

    def _map(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        shares = self.gather([function(item) for item in items[self.rank :: self.size]])
        return [shares[index % self.size][index // self.size] for index in range(len(items))]

    def _on_leader(self, leader: int, action: Callable[[], Any]) -> Any:
        return self.on_each(action if self.rank == leader else lambda: None)[leader]


def _causes(values: list[Any]) -> dict[int, Stop]:
    return {rank: value.cause for rank, value in enumerate(values) if isinstance(value, _Failure)}


def _outcome(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except PeerFailed:
        raise
    except Stop as stop:
        return stop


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
    device = claim_device(placement, device_type)
    _prepare_environment(device, cores)
    store = _connect(placement)
    _choose_interface(placement, store)
    # DeepSpeed and vLLM make groups of their own, which take these defaults and not the world's timeout.
    dist.distributed_c10d.default_pg_timeout = _COLLECTIVE_TIMEOUT
    dist.distributed_c10d.default_pg_nccl_timeout = _COLLECTIVE_TIMEOUT
    if not dist.is_initialized():
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, world_size=placement.size, rank=placement.rank, store=store)
    cpu_group = dist.new_group(backend="gloo") if placement.size > 1 else None
    return World(placement.rank, placement.size, device, cores, store, cpu_group)


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _prepare_environment(device: torch.device, cores: int) -> None:
    """What DeepSpeed, vLLM and the compilers read. Choices that a user made stay."""
    os.environ["LOCAL_RANK"] = str(device.index or 0)
    os.environ["DS_ACCELERATOR"] = device.type
    if device.type == "cpu":  # beside a GPU, vLLM would keep that many threads spinning
        os.environ.setdefault("OMP_NUM_THREADS", str(cores))
    torch.set_num_threads(int(os.environ.get("OMP_NUM_THREADS", str(cores)).split(",")[0]))
    # Compile caches in a shared home folder make ranks on different nodes corrupt each other's files.
    caches = os.path.join(tempfile.gettempdir(), f"grpo-train-{os.getuid()}")
    for name in ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ.setdefault(name, os.path.join(caches, name.lower()))
    # vLLM files its graphs by rank, but they hold the device's index (vllm 38962).
    os.environ.setdefault("VLLM_CACHE_ROOT", os.path.join(caches, f"vllm_device_{device.index or 0}"))


def _choose_interface(placement: Placement, store: Any) -> None:
    """Left alone, gloo binds to whatever the host's name resolves to, which is often 127.0.1.1."""
    address = LOOPBACK if placement.on_loopback else own_address(placement, store)
    os.environ.setdefault("VLLM_HOST_IP", address)
    if interface := interface_with(address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if placement.on_loopback:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)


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
