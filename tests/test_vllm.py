"""A real vLLM engine beside real ZeRO. Each run has its own process, since vLLM keeps global state."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness import Command, arguments, metrics_of, read_jsonl
from tiny import ROOT, write_problems

from grpocli.rollout.vllm_sampler import VllmSampler

pytestmark = pytest.mark.vllm


@pytest.fixture
def flags(flags, tmp_path):
    """Prompts are long enough to fill cache blocks, and every step meets the same ones."""
    template = tmp_path / "template.txt"
    template.write_text("abcdef " * 40 + "{question}")
    engine = {"sampler": "vllm", "vllm_sleep": True, "enable_prefix_caching": True, "sampler_cache_gib": 0.05}
    return flags | engine | {"prompt_template": template, "rollout_batch_size": 8, "temperature": 0.7, "max_steps": 3}


def spoil_during_sleep():
    """On a CPU sleep discards nothing, so this does what it does on a GPU."""
    sleep = VllmSampler.sleep

    def spoiling(self):
        sleep(self)
        self.llm.apply_model(lambda model: [each.data.normal_() for each in model.parameters()] and None)

    VllmSampler.sleep = spoiling


def skip_the_sync():
    VllmSampler._load = lambda *_: None


def keep_the_prefix_cache():
    import vllm

    vllm.LLM.reset_prefix_cache = lambda *_: True


def assert_agreement(run_dir):
    for metrics in metrics_of(run_dir):
        if metrics["step"]:
            assert metrics["train/sampler_learner_logprob_gap_max"] < 1e-4


@pytest.mark.parametrize("changes", [{"swap_optimizer": True}, {"lora_rank": 2}], ids=["tied", "lora"])
def test_logprobs_agree_after_updates_though_sleep_spoils_the_weights(flags, tmp_path, changes):
    Command(flags | changes, tmp_path / "log", prepare=spoil_during_sleep).succeed()
    assert_agreement(flags["run_dir"])


@pytest.mark.parametrize("fault", [skip_the_sync, keep_the_prefix_cache])
def test_stale_weights_or_a_stale_cache_trip_the_guard(flags, tmp_path, fault):
    del flags["vllm_sleep"]
    command = Command(flags, tmp_path / "log", prepare=fault)
    assert command.wait() == 1
    assert "stale or spoiled" in command.output
    assert len(metrics_of(flags["run_dir"])) == 1


def test_the_cache_is_fresh_without_sleep_and_after_resuming(flags, tmp_path):
    del flags["vllm_sleep"]
    for steps in (2, 4):
        Command(flags | {"save_ckpt": True, "max_steps": steps, "stop": "77"}, tmp_path / "log").succeed()
    assert len(metrics_of(flags["run_dir"])) == 4
    assert_agreement(flags["run_dir"])


def test_a_lagging_sampler_with_top_p_passes_the_guard(flags, tmp_path):
    Command(flags | {"sync_params_every": 2, "top_p": 0.8}, tmp_path / "log").succeed()
    fresh, stale, fresh_again = (each["train/sampler_learner_logprob_gap"] for each in metrics_of(flags["run_dir"]))
    assert max(fresh, fresh_again) < 1e-4 < 1e-2 < stale


def test_tensor_parallel_sampling_beside_zero_3(flags, tmp_path):
    Command(flags | {"gpus": 2, "num_gpus_per_actor": 2, "zero_stage": 3, "lora_rank": 2}, tmp_path / "log").succeed()
    assert_agreement(flags["run_dir"])


def test_oats_reference_flags_on_two_ranks(flags, tmp_path):
    same = tmp_path / "same.jsonl"
    same.write_text('{"problem": "1+1=", "answer": "2"}\n' * 4)
    sizes = {"rollout_batch_size": 2, "train_batch_size": 8, "num_prompt_epoch": 1, "sampler_cache_gib": 0.05}
    overrides = sizes | {"device": "cpu", "sampler": "vllm", "run_dir": flags["run_dir"]}
    variables = {"GPUS": "2", "MODEL": flags["pretrain"], "MAX_LENGTH": "16", "PROMPT_DATA": str(same)}
    variables |= {
        "EVAL_DATA": write_problems(tmp_path / "held.jsonl", 3),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    command = ["bash", ROOT / "shell" / "math_rl.sh", *arguments(overrides)]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [each["step"] for each in metrics_of(flags["run_dir"])] == [0, 1, 2]
    responses = [row["response"] for row in read_jsonl(Path(flags["run_dir"]) / "rollouts" / "step_00001.jsonl")]
    assert responses[:8] != responses[8:], "each rank had the same prompt, and must draw its own samples"


def test_prompts_that_exceed_one_batch_of_prefill(flags, tmp_path):
    del flags["enable_prefix_caching"]
    Command(flags | {"max_steps": 1}, tmp_path / "log").succeed()
    assert metrics_of(flags["run_dir"])[-1]["train/sampler_learner_logprob_gap"] < 1e-4
