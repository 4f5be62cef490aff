"""End the whole job within seconds of one rank's failure, showing only the first error."""

import os
import sys
import threading
import time
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from grpocli.cluster.world import World
from grpocli.errors import printable

# Long enough for the rank that failed first to print and exit, which decides the job's status.
_DEFERENCE_SECONDS = 2
_CLOSING_SECONDS = 180  # for rank 0 to finish its reports, since the first exit ends the job


def fail(world: World, message: str | None, status: int) -> NoReturn:
    """Exit at once: an orderly shutdown would wait for collectives that will never finish.

    A rank that only heard of another's failure has no `message`.
    """
    if world.heartbeat.has_shared_failure:
        world.wait_for_all(_CLOSING_SECONDS)
    try:
        first = message is not None and world.store.add("grpocli/failures", 1) == 1
    except dist.DistError:
        first = True  # the store went with its host
    if first:
        print(printable(message or ""), file=sys.stderr, flush=True)
    else:
        time.sleep(_DEFERENCE_SECONDS)
    sys.stdout.flush()
    os._exit(status)


class PeerWatch:
    """Notices a rank's death, through sockets that stay open between rank 0 and the others until they part."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=365))
        self._peers = range(1, world.size) if world.is_main else range(1)
        self._threads = [threading.Thread(target=self._await, args=(peer,), daemon=True) for peer in self._peers]
        for thread in self._threads:
            thread.start()

    def part(self) -> None:
        for peer in self._peers:
            dist.send(torch.zeros(1), peer, self._group)
        for thread in self._threads:
            thread.join()

    def _await(self, peer: int) -> None:
        try:
            dist.recv(torch.zeros(1), peer, self._group)
        except RuntimeError:
            self._world.heartbeat.has_shared_failure = False  # there is nobody to wait for
            fail(self._world, f"Error: rank {peer} died, perhaps killed for lack of memory. Ending the job.", 1)
