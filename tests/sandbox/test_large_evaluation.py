"""A whole evaluation in which every response calls Python, measured from outside."""

import json
import time
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest
from harness import Command
from reciters import write_reciter
from sweep import sampled
from tiny import write_problems

from grpocli.sandbox.capacity import Host

BLOCK = "```python\nimport random\nx = [*globals().get('x', []), random.randrange(10**6)]\nprint(*x)\n```"


def bound_to_eight_interpreters():
    capacity = Host.capacity
    Host.capacity = lambda host: replace(capacity(host), interpreters=8)


def peak_use(command):
    """The most interpreters, and the most bytes beyond those just before the first. Shared pages count once."""
    before, counts, sizes = 0, [], []
    while command.process.is_alive():
        size, stopped, started = 0, 0, time.process_time()
        with suppress(psutil.NoSuchProcess):
            for process in [psutil.Process(command.process.pid), *command.descendants()]:
                with suppress(psutil.Error):
                    size += process.memory_full_info().pss
                    stopped += process.status() == psutil.STATUS_STOPPED
        before = before if stopped or counts else size
        if stopped:
            counts.append(stopped)
            sizes.append(size)
        time.sleep(0.2 + 5 * (time.process_time() - started))
    return max(counts), max(sizes) - before


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("size", sampled([(200, 2), (5000, 1)], (200, 2), marks=[pytest.mark.slow]), ids=str)
def test_it_fits_in_2_gib_and_gives_the_samples_of_8_interpreters(tmp_path, size):
    responses, calls = size
    flags = {"pretrain": write_reciter(tmp_path / "model", [BLOCK]), "tool": "python", "prompt_template": "no"}
    flags |= {"eval_only": True, "eval_data": write_problems(tmp_path / "rows.jsonl", responses // 8), "eval_n": 8}
    flags |= {"eval_temperature": 1, "eval_generate_max_length": 80, "max_turns": calls + 1, "device": "cpu"}
    results, peaks = {}, {}
    for name, prepare in {"host": None, "eight": bound_to_eight_interpreters}.items():
        command = Command(flags | {"run_dir": tmp_path / name}, tmp_path / "log", prepare=prepare)
        peaks[name] = peak_use(command)
        command.succeed()
        print(f"{name}: {peaks[name][0]} interpreters and {peaks[name][1] >> 20} MiB")
        (file,) = (tmp_path / name / "eval_results").glob("*.json")
        results[name] = [turns for row in json.loads(file.read_text()) for turns in row["turns"]]
    assert results["host"] == results["eight"]
    printed = [[turn["text"].split() for turn in turns if turn["role"] == "tool"] for turns in results["host"]]
    assert [(each[-1][:1] == each[0], len(each[-1])) for each in printed] == [(True, calls)] * responses
    assert (peaks["host"][1] < 2 << 30, peaks["eight"][0] <= 8 < peaks["host"][0]) == (True, True)
