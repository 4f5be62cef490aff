"""Plug-ins for the tests."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import time
import zlib
from pathlib import Path


def sevens(completions, **_):
    """Learnable by a tiny model; the hash keeps every group varied."""
    return [text.count("7") / 8 + zlib.crc32(text.encode()) % 100 / 1e4 for text in completions]


def has_seven(completions, **_):
    return [float("7" in text) for text in completions]


def first_problem_only(completions, problem, **_):
    return [reward if text.startswith("0+") else 0.0 for reward, text in zip(sevens(completions), problem, strict=True)]


def constant(completions):
    return [0.5] * len(completions)


def slow(completions, **_):
    time.sleep(0.2)
    return sevens(completions)


def raises(completions, **_):
    raise KeyError("no such thing")


def raises_on_rank_one(completions, **_):
    import torch.distributed as dist

    return raises(completions) if dist.get_rank() == 1 else sevens(completions)


def records_ports(completions, **_):
    import psutil

    processes = [psutil.Process(), psutil.Process().parent()]
    addresses = [
        each.laddr.ip for process in processes for each in process.net_connections() if each.status == "LISTEN"
    ]
    with Path(os.environ["PORTS_FILE"]).open("a") as file:
        file.write(" ".join(addresses) + "\n")
    return sevens(completions)


def not_a_number(completions, **_):
    return [float("nan")] * len(completions)


def too_few(completions, **_):
    return [1.0]


def never_applies(completions, **_):
    return [None] * len(completions)


def huge(completions, **_):
    return [1e300 * (index % 2) for index in range(len(completions))]


def answer_length(prompts, completions, answer, **_):
    return [len(each) for each in answer]


def step_lengths(steps, **_):
    return [[len(step) / 10 for step in each] for each in steps]


def faulty(completions, **_):
    fault = os.environ.get("REWARD_FAULT")
    if fault == "exit":
        sys.exit()
    print("A plug-in's own output")
    return raises(completions) if fault == "raise" else sevens(completions)


def raises_an_escape(completions, **_):
    raise ValueError("\x1b[2J")


_calls = itertools.count(1)


def hangs_at_step_2(completions, **_):
    """On the last rank, and deaf to ordinary exceptions, as a loop of retries is."""
    is_last_rank = int(os.environ["SLURM_PROCID"]) == int(os.environ["SLURM_STEP_NUM_TASKS"]) - 1
    if next(_calls) == 2 and is_last_rank:
        Path(os.environ["JOB_FOLDER"], "hanging").touch()
        while True:
            with contextlib.suppress(Exception):
                time.sleep(600)
    return sevens(completions)


def keeps_the_gil(completions, **_):
    return [sum(range(10**12))]


def leaves_an_orphan(completions, **_):
    """From a thread, whose children the kernel does not end with the run."""

    def fork():
        if child := os.fork():
            Path(os.environ["ORPHAN"]).write_text(str(child))
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60)
        os._exit(0)

    threading.Thread(target=fork).start()
    time.sleep(60)
