"""Check a machine's GPUs: `bash shell/test.sh -m gpu`. Each check has a process of its own."""

import os
from importlib.util import find_spec

import pytest
import torch
from harness import Command, compare_with_naive, make_learner, metrics_of
from tiny import make_groups

from grpocli.cluster.placement import Placement
from grpocli.cluster.world import join
from grpocli.rollout.vllm_sampler import VllmSampler

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]
needs_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")


def flash_gradient_error(pretrain):
    world = join(Placement(), "cuda")
    assert make_learner(world, pretrain=pretrain, beta=0)[1].models.policy.path.flash
    return compare_with_naive(world, make_groups(), pretrain=pretrain, beta=0, max_tokens_per_device=64)[0]


@pytest.mark.parametrize("kind", ["llama", "qwen3", "sliding"])
def test_bf16_gradients_on_the_flash_path(models, kind):
    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(flash_gradient_error, (models(kind),)) < 0.06


@pytest.mark.parametrize("sampler", ["torch", pytest.param("vllm", marks=needs_vllm)])
def test_sampler_and_learner_agree_on_every_gpu(flags, tmp_path, sampler):
    swap = {"vllm_sleep": True, "swap_optimizer": True, "beta": 0.1, "ref_offload": True}
    Command(
        flags | swap | {"device": "cuda", "sampler": sampler, "temperature": 0.7, "max_steps": 4}, tmp_path / "log"
    ).succeed()
    assert max(each["train/sampler_learner_logprob_gap"] for each in metrics_of(flags["run_dir"])) < 0.05


def report_freed_memory():
    sleep = VllmSampler.sleep

    def measuring(self):
        free, total = torch.cuda.mem_get_info()
        sleep(self)
        os.write(1, f"\nfreed {(torch.cuda.mem_get_info()[0] - free) / total}\n".encode())

    VllmSampler.sleep = measuring


@needs_vllm
def test_sleep_really_frees_memory(flags, tmp_path):
    flags |= {"device": "cuda", "gpus": 1, "sampler": "vllm", "vllm_sleep": True, "vllm_gpu_ratio": 0.3}
    (command := Command(flags, tmp_path / "log", prepare=report_freed_memory)).succeed()
    freed = [float(line.split()[1]) for line in command.output.splitlines() if line.startswith("freed ")]
    assert min(freed[:2]) > 0.15
