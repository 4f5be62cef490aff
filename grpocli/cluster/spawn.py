"""Start this node's ranks through torch's launcher, pass signals on to them, and never leave one behind."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from multiprocessing import resource_tracker
from multiprocessing.connection import wait

import torch.multiprocessing

from grpocli.cluster.placement import Placement
from grpocli.cluster.signals import STOP_SIGNALS, StopRequest, die_with_parent
from grpocli.cluster.world import serve_rendezvous
from grpocli.errors import Interrupted

RankMain = Callable[[Placement, StopRequest], int]

_ORDERLY_STATUSES = (None, 0, Interrupted.exit_status)


def spawn_ranks(rank_main: RankMain, first: Placement, stop: StopRequest) -> int:
    """Run `rank_main` in one process per local rank and return the job's exit status."""
    server = serve_rendezvous(first) if first.rank == 0 else None
    first = replace(first, port=server.port) if server else first
    # Children inherit the mask, so a signal waits until they can handle it. The tracker's start would lift it.
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    arguments = (rank_main, first, os.getpid())
    ranks = torch.multiprocessing.start_processes(_enter, arguments, first.local_size, join=False).processes
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        forwarded = False
        while running := [rank for rank in ranks if rank.is_alive()]:
            wait([rank.sentinel for rank in running], timeout=0.2)
            if stop() and not forwarded:
                forwarded = True
                for rank in running:
                    rank.terminate()
                    os.kill(rank.pid, signal.SIGCONT)  # a stopped rank could neither save nor end
            if any(rank.exitcode not in _ORDERLY_STATUSES for rank in ranks):
                break
        return _job_status([rank.exitcode for rank in ranks], first.rank)
    finally:
        for rank in ranks:
            rank.kill()
            rank.join()


def _job_status(statuses: list[int | None], first_rank: int) -> int:
    for rank, status in enumerate(statuses, start=first_rank):
        if status is not None and status < 0:
            print(f"Error: rank {rank} was killed by {signal.Signals(-status).name}.", file=sys.stderr)
            return 1
    return max((status for status in statuses if status not in _ORDERLY_STATUSES), default=statuses[0]) or 0


def _enter(local_rank: int, rank_main: RankMain, first: Placement, launcher: int) -> None:
    die_with_parent()
    if os.getppid() != launcher:
        sys.exit(1)
    # Having been spawned makes that this process's default, and a plug-in's pool should work as it does on one rank.
    multiprocessing.set_start_method(None, force=True)
    stop = StopRequest()
    stop.listen(keyboard=False)
    sys.exit(rank_main(replace(first, rank=first.rank + local_rank, local_rank=local_rank), stop))
