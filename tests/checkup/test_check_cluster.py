"""`--check_cluster` as tests. With `-m gpu` they check this machine's GPUs; each has processes of its own."""

import re
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from harness import Command, Job, arguments

from grpocli.checkup import command, machine
from grpocli.model import attention
from grpocli.model.weights import Weights

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]
needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")
TITLES = [title for check in command.CHECKS for title in check.titles]
NEEDS_A_GPU = {"Driver", "Gradients, flash", "Freed by sleep", "Memory estimate"}


def check(tmp_path, prepare=None, **flags):
    """The exit status, and the titles under each verdict."""
    flags |= {"check_cluster": True, "save_path": tmp_path / "runs"}
    if flags["device"] == "cuda":
        done = subprocess.run([sys.executable, "-m", "grpocli", *arguments(flags)], stdout=subprocess.PIPE, text=True)
        status, output = done.returncode, done.stdout
    else:
        run = Command(flags, tmp_path / "log", prepare=prepare)
        status, output = run.wait(seconds=900), run.output
    print(output)
    rows = re.findall(r"^(pass|FAIL|skipped) +(.+?)  +\S", output, re.MULTILINE)
    assert [title for _, title in rows] == TITLES
    assert not list((tmp_path / "runs").iterdir())
    return status, *({title for each, title in rows if each == verdict} for verdict in ("FAIL", "skipped"))


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param({"sampler": "torch"}, marks=needs_gpu),
        pytest.param({"sampler": "torch", "zero_stage": 3, "fp32_head": True}, marks=needs_gpu),
        pytest.param({"sampler": "torch", "fp16": True}, marks=needs_gpu),
        pytest.param({"sampler": "vllm", "swap_optimizer": True}, marks=[*needs_gpu, needs_vllm]),
    ],
    ids=str,
)
def test_every_gpu_passes(tmp_path, flags):
    status, failed, skipped = check(tmp_path, device="cuda", **flags)
    assert (status, failed) == (0, set())
    assert skipped <= {"Collectives", "Gradients, flash"} | (
        {"Freed by sleep"} if flags["sampler"] == "torch" else set()
    )


@pytest.mark.slow
@pytest.mark.sweep
def test_two_cpu_ranks_pass(tmp_path):
    assert check(tmp_path, device="cpu", gpus=2) == (0, set(), NEEDS_A_GPU)


@pytest.mark.slow
def test_ranks_that_srun_placed_pass(tmp_path):
    job = Job({"check_cluster": True, "device": "cpu", "compile": False, "save_path": tmp_path / "runs"}, tmp_path, 2)
    assert job.wait() == [0, 0], job.output
    assert "Checks: 8 passed, 0 failed, 5 skipped" in job.output


@pytest.mark.vllm
@pytest.mark.sweep
def test_real_vllm_passes_in_half_precision(tmp_path):
    skipped = NEEDS_A_GPU | {"Collectives", "Gradients, compiled"}
    assert check(tmp_path, device="cpu", sampler="vllm", bf16=True, compile=False) == (0, set(), skipped)


def break_three_things():
    """A window too long to show at start-up, a sampler that gets no updates, and an exception."""
    causal_mask = attention.causal_mask
    attention.causal_mask = lambda positions, keys, window, dtype: causal_mask(positions, keys, None, dtype)
    Weights.copy_into = lambda *_: None
    machine.package_versions = lambda: 1 / 0


@pytest.mark.slow
def test_each_fault_fails_its_check_and_the_rest_still_run(tmp_path):
    status, failed, _ = check(tmp_path, break_three_things, device="cpu", compile=False, zero_stage=3)
    assert (status, failed) == (1, {"Versions", "Gradients, plain", "Save and resume", "Sampler agreement"})
