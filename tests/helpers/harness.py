"""Ways to drive the product: a learner whose gradients can be read, a run in this process, and real processes."""

import itertools
import json
import multiprocessing
import os
import re
import shutil
import signal
import socket
import sys
import time
from array import array
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import naive
import numpy as np
import psutil
import pytest
import torch
import warm  # noqa: F401
from device import PLAIN, skip_several_ranks
from safetensors.torch import load_file

from grpocli import cli
from grpocli.cluster.placement import Placement
from grpocli.cluster.world import join, serve_rendezvous
from grpocli.config.hardware import settle
from grpocli.config.resolve import resolve
from grpocli.errors import Interrupted
from grpocli.learner.batches import split_into_updates
from grpocli.learner.learner import Learner
from grpocli.learner.models import Models
from grpocli.model.loading import ModelLoader
from grpocli.run import open_run
from grpocli.startup.preflight import preflight
from grpocli.trajectory import Trajectory

# Forks of a server that has paid for the imports start in a fraction of a second.
FORKS = multiprocessing.get_context("forkserver")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))
FORKS.set_forkserver_preload(["harness", "hypothesis.strategies", "results", "warm_forks"])


def make_learner(world, **flags):
    """With Adam's first decay at 0 and no clipping, its first moment is the update's gradient."""
    defaults = {
        "prompt_data": "unused",
        "adam_beta_1": 0,
        "max_norm": 0,
        "lr_scheduler": "constant",
        "temperature": 0.7,
    }
    sizes = {"rollout_batch_size": 4, "num_samples": 4, "generate_max_length": 16, "max_logprob_gap": 10}
    sizes["max_tokens_per_device"] = 1024
    config = settle(resolve(PLAIN | defaults | sizes | flags), world.device.type, world.size)
    loader = ModelLoader(config.model, getattr(torch, config.dtype_name), world.device, longest=64)
    return config, Learner(config, Models(config, loader, world), world, total_steps=1)


def read_state(engine, role, kind):
    prefix = kind + "/"
    state = engine.state_tensors()
    return {
        f"{role}/{name.removeprefix(prefix)}": each.cpu().clone() for name, each in state if name.startswith(prefix)
    }


def record_updates(learner):
    """Lists that fill, for each update, with the weights before it and with its gradient."""
    snapshots, gradients, step = [], [], learner._step

    def state(kind):
        return {
            k: v for role, engine in learner.models.engines.items() for k, v in read_state(engine, role, kind).items()
        }

    def recording_step(factor):
        snapshots.append(state("weight"))
        norm = step(factor)
        gradients.append(state("exp_avg"))
        return norm

    learner._step = recording_step
    return snapshots, gradients


def watch_rollouts(run):
    """A list that fills with the groups that each step trains on."""
    rollouts, learn = [], run.learner.train
    run.learner.train = lambda groups, *rest, **named: rollouts.append(groups) or learn(groups, *rest, **named)
    return rollouts


def with_sampler_logprobs(groups, pretrain, temperature):
    """As from a sampler that is a little off, so that the correction and its cap both act."""
    model, rng = naive.shared(pretrain), np.random.default_rng(0)

    def filled(response, exact):
        noisy = (exact.numpy() + rng.normal(0, 0.5, len(exact))).astype(np.float32)
        return replace(response, trajectory=replace(response.trajectory, logprobs=array("f", noisy)))

    @torch.no_grad()
    def responses(group):
        return tuple(map(filled, group.responses, naive.logprobs_of_each(model, naive.pairs_of(group), temperature)))

    return [replace(group, responses=responses(group)) for group in groups]


def relative_error(ours, expected, role="policy"):
    names = [name for name in expected if name.startswith(role)]
    error = torch.cat([(ours[name] - expected[name]).flatten() for name in names]).norm()
    return (error / torch.cat([expected[name].flatten() for name in names]).norm().clamp(min=1e-12)).item()


def compare_with_naive(world, groups, **flags):
    """The largest relative error over all updates, the tokens clipped, and the learner's metrics."""
    config, learner = make_learner(world, **flags)
    groups = with_sampler_logprobs(groups, config.model.pretrain, config.rollout.temperature)
    snapshots, gradients = record_updates(learner)
    metrics = learner.train(groups, step=1)[0]
    rng = np.random.default_rng([config.optimiser.seed, 1])
    updates = split_into_updates(groups, config.optimiser.train_batch_size, rng) * config.optimiser.num_ppo_epochs
    expected = naive.gradients(config.values(), groups, updates, snapshots)
    errors = [
        relative_error(ours, theirs, role)
        for ours, (theirs, _) in zip(gradients, expected, strict=True)
        for role in learner.models.engines
    ]
    return max(errors), sum(clipped for _, clipped in expected), metrics


def train(world, flags, **changes):
    with open_run(resolve(flags | changes), world) as run:
        run.execute()


def claim(world, flags, **changes):
    """Start a run as far as its checks and its folder, and load no model."""
    with preflight(resolve(flags | changes), world) as setup:
        return setup.claim


def sample_all(batch, prompts, sampling, stop=lambda: False):
    """Each finished trajectory, by its key."""
    limits = [(prompt, sampling.limit_for(prompt)) for prompt in prompts]
    batch.add([Trajectory(prompt, at, turn_limit=limit) for prompt, limit in limits for at in range(sampling.n)])
    return {each.key: each for each in batch.advance(stop)}


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def metrics_of(run_dir):
    return read_jsonl(Path(run_dir) / "metrics.jsonl")


def final_weights(run_dir):
    return load_file(max((Path(run_dir) / "saved_models").glob("step_*")) / "model.safetensors")


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


def assert_same_run(first, second):
    def results(folder):
        return [
            {k: v for k, v in each.items() if not any(w in k for w in ("perf/", "time", "elapse"))}
            for each in metrics_of(folder)
        ]

    assert largest_difference(final_weights(first), final_weights(second)) == 0
    assert results(first) == results(second)


def arguments(flags):
    def word(name, value):
        return f"--{name}" if value is True else f"--no_{name}" if value is False else f"--{name}={value}"

    values = {name: value if isinstance(value, list) else [value] for name, value in flags.items()}
    return [word(name, each) for name, repeated in values.items() for each in repeated]


def _command_main(argv, log, environment, prepare):
    for name, value in environment.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if not os.environ.get("COLD_RANKS"):  # the launcher's ranks would each spend ten seconds or more on imports
        torch.multiprocessing.start_processes = partial(torch.multiprocessing.start_processes, start_method="fork")
    if prepare:
        prepare()
    cli.main(argv)


class Command:
    """`grpo-train` in a process of its own. `prepare` runs there first."""

    def __init__(self, flags, log, environment=(), prepare=None):
        if flags.get("gpus", 1) > 1:
            skip_several_ranks()
        self._log = Path(log)
        self.process = FORKS.Process(target=_command_main, args=(arguments(flags), log, dict(environment), prepare))
        self.process.start()

    @property
    def output(self):
        return self._log.read_text()

    def wait(self, seconds=240):
        self.process.join(seconds)
        if self.process.is_alive():
            self.process.kill()
            raise AssertionError(f"still running:\n{self.output}")
        return self.process.exitcode

    def succeed(self):
        assert self.wait() == 0, self.output

    def wait_for_step(self, step):
        def has_printed():
            return self._log.exists() and re.search(rf"^step +{step}/", self.output, re.MULTILINE)

        wait_until(lambda: has_printed() or not self.process.is_alive())
        assert self.process.is_alive(), self.output

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def assert_a_kill_changes_nothing(flags, folder, after_step):
    """A run that gets SIGKILL and is started again ends as an unbroken one does."""
    Command(flags, folder / "whole.log").succeed()
    shutil.move(flags["run_dir"], folder / "whole")
    killed = Command(flags, folder / "killed.log")
    killed.wait_for_step(after_step)
    killed.process.kill()
    assert killed.wait() == -9
    (resumed := Command(flags, folder / "resumed.log")).succeed()
    assert "Resumed from" in resumed.output
    assert_same_run(flags["run_dir"], folder / "whole")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Job:
    """A `Command` for each rank, placed as srun would place them. `prepare` is by rank."""

    def __init__(self, flags, folder, ranks, prepare=()):
        if ranks > 1:
            skip_several_ranks()
        srun = {
            "SLURM_JOB_ID": "1",
            "SLURM_STEP_NUM_TASKS": str(ranks),
            "SLURM_STEP_NUM_NODES": "1",
            "SLURM_NODEID": "0",
        }
        flags = flags | {"master_port": free_port()}
        self.ranks = []
        for rank in range(ranks):
            place = srun | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank), "JOB_FOLDER": str(folder)}
            self.ranks.append(Command(flags, Path(folder) / f"rank{rank}.log", place, dict(prepare).get(rank)))

    @property
    def output(self):
        return "".join(rank.output for rank in self.ranks)

    def wait(self, seconds=240):
        try:
            return [rank.wait(seconds) for rank in self.ranks]
        finally:
            for rank in self.ranks:
                rank.process.kill()


def wait_until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, processes))


def _rank_main(function, placement, results):
    result = function(join(placement, "cpu"))
    if placement.rank == 0:
        results.send(result)
    torch.distributed.barrier()
    sys.stdout.flush()
    os._exit(0)


def on_two_ranks(function, *args, expected_status=None, **kwargs):
    """Rank 0's result of `function(world, ...)`; None if it is to exit with `expected_status` instead."""
    skip_several_ranks()
    server = serve_rendezvous(Placement())
    receiver, sender = FORKS.Pipe(duplex=False)
    work = partial(_call, function, args, kwargs)
    placements = [Placement(rank, 2, rank, 2, port=server.port, host="launcher") for rank in range(2)]
    ranks = [FORKS.Process(target=_rank_main, args=(work, placement, sender)) for placement in placements]
    for rank in ranks:
        rank.start()
    try:
        wait_until(lambda: receiver.poll() or any(rank.exitcode for rank in ranks), seconds=300)
        if expected_status is not None:
            ranks[0].join(5)
            assert ranks[0].exitcode == expected_status
            return None
        assert receiver.poll(), "a rank failed; its traceback is in the captured output"
        return receiver.recv()
    finally:
        for rank in ranks:
            rank.join(5)
            rank.kill()


def in_a_process(function, *args, **kwargs):
    """Its result, from a process whose global state it may change."""
    with ProcessPoolExecutor(1, mp_context=FORKS) as pool:
        return pool.submit(function, *args, **kwargs).result()


def _call(function, args, kwargs, world):
    return function(world, *args, **kwargs)


TOLERANCE = 1e-4


OFF_POLICY = {"steps_per_generation": 2, "num_ppo_epochs": 2, "learning_rate": 3e-3, "critic_learning_rate": 1e-2}


def gradient(world, groups, **flags):
    _, learner = make_learner(world, **flags)
    _, gradients = record_updates(learner)
    return learner.train(groups, step=1)[0], gradients


def compare_each(world, groups, variants):
    return {str(flags): compare_with_naive(world, groups, **flags)[:2] for flags in variants}


def train_each(world, flags, variants):
    for name, changes in variants.items():
        train(world, flags, **changes, run_dir=f"{flags['run_dir']}-{name}")


def interrupt(world, flags, step):
    """Ask a run to stop as soon as it has trained `step`."""
    with (
        pytest.raises(Interrupted, match=f"step_{step:05d}"),
        open_run(resolve(flags), world, stop=lambda: run.store.step >= step) as run,
    ):
        run.execute()


def kill_at(moment):
    """Send this process SIGKILL at its `moment`-th opening, renaming or removal of a file in the run folder."""
    events = itertools.count()

    def hook(event, details):
        touches = event in ("open", "os.rename", "os.mkdir", "shutil.rmtree") and "/run/" in str(details[0])
        if touches and next(events) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)
