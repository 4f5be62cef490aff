"""From a checked Config to an exit status: start or join the ranks, run, and end them all together."""

import atexit
import errno
import multiprocessing
import os
import sys
import threading
import time
import traceback
from functools import partial
from typing import TYPE_CHECKING

from grpocli.cluster.placement import Placement, place, resolve_device
from grpocli.cluster.signals import StopRequest
from grpocli.cluster.streams import survive_closed_output
from grpocli.config.config import Config
from grpocli.errors import AlreadyFinished, Interrupted, Stop, first_line, printable
from grpocli.redaction import remember_secrets

if TYPE_CHECKING:
    from grpocli.cluster.world import World

_KEYBOARD_STATUS = 130
_SECONDS_TO_EXIT = 15


def launch(config: Config) -> int:
    stop = StopRequest()
    stop.listen()  # before the slow imports, during which a signal can come too
    survive_closed_output()
    import torch

    from grpocli.cluster.devices import check_driver

    visible_gpus = torch.cuda.device_count()
    device = resolve_device(config.cluster, visible_gpus)
    placement = place(config.cluster, visible_gpus, os.environ)
    if device == "cuda":
        check_driver()
    try:
        if placement.host != "launcher":
            return run_rank(config, device, placement, stop)
        from grpocli.cluster.spawn import spawn_ranks

        return spawn_ranks(partial(_run_spawned_rank, config, device), placement, stop)
    except KeyboardInterrupt:
        return _KEYBOARD_STATUS


def final_status(status: int) -> int:
    """For a process that is about to exit with `status`, which nothing left behind may then change or hold up."""
    if sampler_module := sys.modules.get("grpocli.inference.vllm_sampler"):
        sampler_module.exit_if_vllm_sleeps(status)

    def exit_anyway() -> None:
        threading.main_thread().join()
        time.sleep(_SECONDS_TO_EXIT)  # Python waits for every thread and process that a plug-in has left running
        os._exit(status)

    threading.Thread(target=exit_anyway, daemon=True).start()
    return status


def _run_spawned_rank(config: Config, device: str, placement: Placement, stop: StopRequest) -> int:
    survive_closed_output()
    status = run_rank(config, device, placement, stop)
    for child in multiprocessing.active_children():  # a plug-in's, which multiprocessing would wait for
        child.terminate()
    return final_status(status)


def run_rank(config: Config, device: str, placement: Placement, stop: StopRequest) -> int:
    from grpocli.cluster.failure import PeerWatch, fail
    from grpocli.cluster.watchdog import Watchdog
    from grpocli.cluster.world import PeerFailed, join, leave

    remember_secrets(config.values())  # a spawned rank has not read the flags itself
    try:
        world = join(placement, device)
    except (Stop, OSError) as failure:
        print(_message(failure, placement.rank), file=sys.stderr)
        return _status(failure)
    watch = PeerWatch(world)
    watchdog = Watchdog(world, stop, config.cluster.stall_timeout)
    status = 0
    try:
        status = _execute(config, world, stop)
    except (AlreadyFinished, Interrupted) as ending:
        status = ending.exit_status
        if world.is_main:
            print(printable(str(ending)), flush=True)
    except PeerFailed as failure:
        fail(world, None, failure.exit_status)
    except Exception as failure:
        fail(world, _message(failure, world.rank), _status(failure))
    watch.part()
    if sampler_module := sys.modules.get("grpocli.inference.vllm_sampler"):
        sampler_module.shut_down_vllm()
    watchdog.close()
    if world.size > 1:
        leave()
    else:
        atexit.register(leave)  # DeepSpeed holds on to the process group, and a program may launch again
    return status


def _execute(config: Config, world: "World", stop: StopRequest) -> int:
    # Imported after join, which sets what these libraries read on import.
    from grpocli.checkup.command import check_cluster
    from grpocli.run import open_run

    if config.mode.check_cluster:
        return check_cluster(config, world, stop)
    with open_run(config, world, stop) as run:
        run.execute()
    return 0


def _message(failure: Exception, rank: int) -> str:
    return printable(_describe(failure, rank))


def _describe(failure: Exception, rank: int) -> str:
    if isinstance(failure, Stop):
        return f"Error: {failure}"
    is_full = isinstance(failure, OSError) and failure.errno in (errno.ENOSPC, errno.EDQUOT)
    if is_full or "No usable temporary directory" in str(failure):
        advice = "Free some space, or set TMPDIR to a folder that has some."
        return "\n".join(
            [f"Error: a disk is full ({first_line(failure)}). {advice}", *getattr(failure, "__notes__", ())]
        )
    return f"Rank {rank} failed:\n{''.join(traceback.format_exception(failure))}"


def _status(failure: Exception) -> int:
    return failure.exit_status if isinstance(failure, Stop) else 1
