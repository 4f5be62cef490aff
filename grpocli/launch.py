"""From a checked Config to an exit status: start or join the ranks, run, and end them all together."""

import os
import sys
import traceback
from functools import partial

from grpocli.cluster.placement import Placement, place, resolve_device
from grpocli.cluster.signals import StopRequest
from grpocli.config.config import Config
from grpocli.errors import AlreadyFinished, Interrupted, Stop

_KEYBOARD_STATUS = 130


def launch(config: Config) -> int:
    stop = StopRequest()
    stop.listen()  # before the slow imports, during which a signal can come too
    import torch

    from grpocli.cluster.devices import check_driver

    visible_gpus = torch.cuda.device_count()
    device, placement = resolve_device(config.cluster, visible_gpus), place(config.cluster, visible_gpus, os.environ)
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
    """For a process that is about to exit with `status`, and may have to do so at once."""
    if sampler_module := sys.modules.get("grpocli.rollout.vllm_sampler"):
        sampler_module.exit_if_vllm_sleeps(status)
    return status


def _run_spawned_rank(config: Config, device: str, placement: Placement, stop: StopRequest) -> int:
    return final_status(run_rank(config, device, placement, stop))


def run_rank(config: Config, device: str, placement: Placement, stop: StopRequest) -> int:
    from grpocli.cluster.failure import PeerWatch, fail
    from grpocli.cluster.world import join, leave

    try:
        world = join(placement, device)
    except Stop as failure:
        print(f"Error: {failure}", file=sys.stderr)
        return failure.exit_status
    watch, status = PeerWatch(world), 0
    try:
        # Imported after join, which sets what these libraries read on import.
        from grpocli.checkup.command import check_cluster
        from grpocli.rollout.vllm_sampler import shut_down_vllm
        from grpocli.run import open_run

        if config.mode.check_cluster:
            status = check_cluster(config, world, stop)
        else:
            with open_run(config, world, stop) as run:
                run.execute()
    except (AlreadyFinished, Interrupted) as ending:
        status = ending.exit_status
        if world.is_main:
            print(ending, flush=True)
    except Stop as failure:
        fail(world, f"Error: {failure}", failure.exit_status)
    except Exception:
        fail(world, f"Rank {world.rank} failed:\n{traceback.format_exc()}", 1)
    watch.part()
    shut_down_vllm()
    leave()
    return status
