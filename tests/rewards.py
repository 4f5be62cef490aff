"""Plug-ins for the tests."""

import os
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
