"""No silent hang: stuck rewards, frozen ranks, and rewards that make processes of their own."""

import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest
from harness import Command, Job, all_gone, metrics_of, train, wait_until
from tiny import REWARDS

from grpocli.cluster import watchdog


def hurry():
    watchdog._GRACE, watchdog._TO_UNWIND, watchdog._ROLL_CALL = 4, 3, 1


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_stuck_reward_is_named_and_the_last_step_is_saved(flags, tmp_path, ranks):
    job = Job(
        flags | {"reward_fn": f"{REWARDS}:hangs_at_step_2", "stall_timeout": 6 if ranks > 1 else 3}, tmp_path, ranks
    )
    assert job.wait() == [1] * ranks
    place = rf"Rank {ranks - 1} is in the generate phase, at:[\s\S]*in hangs_at_step_2"
    assert re.search(rf"Warning: no rank has made progress.*\n{place}", job.output)
    assert re.search(
        rf"Error: No rank has made progress.*--stall_timeout.*\n{place}[\s\S]*Saved .*step_00001", job.output
    )


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_signal_ends_a_stuck_reward(flags, tmp_path, ranks):
    job = Job(flags | {"reward_fn": f"{REWARDS}:hangs_at_step_2"}, tmp_path, ranks)
    wait_until((tmp_path / "hanging").exists)
    os.kill(job.ranks[0].process.pid, signal.SIGTERM)
    assert job.wait() == [75] * ranks
    assert os.listdir(Path(flags["run_dir"]) / "checkpoints") == ["step_00001"]


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [0, 1])
@pytest.mark.parametrize("ending", ["timeout", "signal"])
def test_a_frozen_rank_is_named_and_the_job_ends(flags, tmp_path, frozen, ending):
    flags |= {"max_steps": 400, "reward_fn": f"{REWARDS}:slow", "stall_timeout": 6 if ending == "timeout" else 0}
    job = Job(flags, tmp_path, 2, dict.fromkeys(range(2), hurry))
    job.ranks[0].wait_for_step(1)
    stopped, other = job.ranks[frozen], job.ranks[1 - frozen]
    os.kill(stopped.process.pid, signal.SIGSTOP)
    try:
        if ending == "signal":
            os.kill(other.process.pid, signal.SIGTERM)
        assert other.wait() == 1
    finally:
        stopped.process.kill()
    assert f"Rank {frozen} does not answer" in other.output


@pytest.mark.slow
def test_a_reward_that_keeps_the_interpreters_lock_still_ends(flags, tmp_path):
    command = Command(
        flags | {"reward_fn": f"{REWARDS}:keeps_the_gil", "stall_timeout": 3}, tmp_path / "log", prepare=hurry
    )
    assert command.wait() == -signal.SIGVTALRM
    assert "in keeps_the_gil" in command.output


def take_short_gaps_for_suspension():
    hurry()
    watchdog._SUSPENDED_AFTER = 2


@pytest.mark.slow
def test_a_suspended_job_has_not_stalled(flags, tmp_path):
    flags |= {"reward_fn": f"{REWARDS}:slow", "stall_timeout": 3, "max_steps": 10, "learning_rate": 1e-5}
    command = Command(flags, tmp_path / "log", prepare=take_short_gaps_for_suspension)
    command.wait_for_step(1)
    os.kill(command.process.pid, signal.SIGSTOP)
    time.sleep(7)
    os.kill(command.process.pid, signal.SIGCONT)
    command.succeed()


POOLS = """
import multiprocessing, os, time

def length(text):
    return len(text)

def reward(completions, **_):
    sleeper = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
    sleeper.start()
    sleeper.terminate()
    sleeper.join()
    with multiprocessing.get_context(os.environ["METHOD"] or None).Pool(2) as pool:
        return pool.map(length, completions)
"""


@pytest.mark.parametrize(
    ("gpus", "method"),
    [(1, "fork"), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(1, "spawn"), (2, "")])],
)
def test_a_reward_may_use_pools_and_end_its_processes(flags, tmp_path, gpus, method):
    (tmp_path / "pools.py").write_text(POOLS)
    flags |= {"reward_fn": f"{tmp_path / 'pools.py'}:reward", "gpus": gpus, "max_steps": 1}
    Command(flags, tmp_path / "log", {"METHOD": method, "COLD_RANKS": "1"}).succeed()
    assert metrics_of(flags["run_dir"])[0]["actor/rewards"] > 1


def test_a_rewards_orphan_keeps_no_lock(world, flags, tmp_path):
    command = Command(
        flags | {"reward_fn": f"{REWARDS}:leaves_an_orphan"}, tmp_path / "log", {"ORPHAN": str(tmp_path / "pid")}
    )
    wait_until(lambda: command.process.exitcode == -signal.SIGKILL)
    orphan = psutil.Process(int((tmp_path / "pid").read_text()))
    try:
        assert not all_gone([orphan])
        train(world, flags)
    finally:
        orphan.kill()
