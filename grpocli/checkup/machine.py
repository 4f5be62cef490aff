"""Checks of the machines themselves: versions, the shared folder and the collectives."""

import socket
import time
from collections.abc import Callable
from contextlib import closing

import torch
import torch.distributed as dist

from grpocli.checkup.bench import Bench, Finding
from grpocli.cluster.devices import driver_version
from grpocli.errors import UserError
from grpocli.sandbox.python import PythonSandbox
from grpocli.storage.record import package_versions

_SHOWN_PACKAGES = ("python", "torch", "transformers", "deepspeed", "vllm")
_REDUCED_FLOATS = {"cpu": 2**22, "cuda": 2**26}
_FOLDER_PATIENCE_SECONDS = 70  # NFS may take a minute to show another node's new folder


def fastest_seconds(action: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    """The first call, which pays for setting up, does not count."""
    times = []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times[1:])


def versions(bench: Bench) -> Finding:
    """Every rank must run the same software."""
    ours = {name: version for name, version in package_versions().items() if name in _SHOWN_PACKAGES}
    ranks = bench.world.gather(ours)
    for rank, theirs in enumerate(ranks):
        for name in _SHOWN_PACKAGES:
            if theirs.get(name) != ranks[0].get(name):
                return Finding.of(False, f"rank {rank} has {name} {theirs.get(name)}, rank 0 has {ranks[0].get(name)}")
    return Finding.of(True, ", ".join(f"{name} {version}" for name, version in ours.items()))


def driver(bench: Bench) -> Finding:
    if not bench.on_gpu:
        return Finding.skipped("needs a GPU")
    card = torch.cuda.get_device_properties(bench.world.device)
    ours = f"{card.name} with {card.total_memory / 2**30:.0f} GiB, driver {driver_version()}"
    works = torch.ones(8, device=bench.world.device).sum().item() == 8  # fails where torch has no kernels for the card
    cards = sorted(set(bench.world.gather(ours)))
    return Finding.of(not bench.world.any(not works), f"{'; '.join(cards)}; CUDA {torch.version.cuda}")


def shared_folder(bench: Bench) -> Finding:
    deadline = time.monotonic() + _FOLDER_PATIENCE_SECONDS
    while not bench.folder.is_dir() and time.monotonic() < deadline:
        time.sleep(1)
    nodes = dict(bench.world.gather((socket.gethostname(), bench.folder.is_dir())))
    if blind := [node for node, sees_it in nodes.items() if not sees_it]:
        return Finding.of(
            False, f"{blind[0]} cannot see {bench.folder.parent}: choose a --save_path that all nodes share"
        )
    return Finding.of(True, f"{len(nodes)} node(s) see {bench.folder.parent}")


def collectives(bench: Bench) -> Finding:
    world = bench.world
    if world.size == 1:
        return Finding.skipped("needs two ranks")
    values = torch.full((_REDUCED_FLOATS[world.device.type],), world.rank + 1.0, device=world.device)
    dist.all_reduce(values)
    is_wrong = world.any(bool((values != world.size * (world.size + 1) / 2).any()))
    values.zero_()
    seconds = max(world.gather(fastest_seconds(lambda: dist.all_reduce(values), world.device)))
    # As NCCL's own tests have it, so that the figure does not depend on the number of ranks.
    bandwidth = values.nbytes * 2 * (world.size - 1) / world.size / seconds
    sums = "wrong sums" if is_wrong else "right sums"
    return Finding.of(not is_wrong, f"{sums}, {bandwidth / 1e9:.1f} GB/s bus bandwidth over {dist.get_backend()}")


def sandbox(bench: Bench) -> Finding:
    """Its start proves the confinement, on a file and a loopback port of its own. Only a run with tools needs it."""
    try:
        with closing(PythonSandbox(cpu_seconds=5, max_output_chars=100)) as started:
            kind, problem = started.kind, ""
    except UserError as refusal:
        kind, problem = "", " ".join(str(refusal).split())
    kinds, problems = zip(*bench.world.gather((kind, problem)), strict=True)
    if any(problems):
        return Finding.of(False, max(problems)) if bench.config.tools.tool else Finding.skipped(max(problems))
    return Finding.of(True, f"{', '.join(sorted(set(kinds)))} keeps code from files, variables and the network")
