"""A real vLLM engine beside real ZeRO. Each run has its own process, since vLLM keeps global state."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from statistics import median

import pytest
import torch
from families import FAMILIES, write_family
from harness import Command, arguments, assert_same_run, metrics_of, read_jsonl, train
from reciters import write_babbler
from safetensors.torch import load_file
from sweep import sampled
from tiny import ROOT, write_problems

from grpocli.inference.vllm_sampler import VllmSampler
from grpocli.learner.frozen_base import FrozenBase
from grpocli.model.weights import Weights
from grpocli.rollout import balance
from grpocli.rollout.worker import RolloutWorker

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
    load = VllmSampler._load

    def load_once(self, weights):
        load(self, weights)
        self._load = lambda _: None

    VllmSampler._load = load_once


def keep_the_prefix_cache():
    import vllm

    vllm.LLM.reset_prefix_cache = lambda *_: True


def assert_agreement(run_dir):
    for metrics in metrics_of(run_dir):
        if metrics["step"]:
            assert metrics["train/sampler_learner_logprob_gap_max"] < 1e-4


@pytest.mark.parametrize("changes", [{"swap_optimizer": True}, {"lora_rank": 2}], ids=["tied", "lora"])
def test_logprobs_agree_after_updates_though_sleep_spoils_the_weights(flags, tmp_path, changes):
    (command := Command(flags | changes, tmp_path / "log", prepare=spoil_during_sleep)).succeed()
    assert_agreement(flags["run_dir"])
    assert "merged weights" not in command.output
    assert "raw prompt" not in command.output


def spoil_whichever_copy_is_away():
    """As on one card, where vLLM's weights are gone while it sleeps and the learner's while it is awake."""
    spoil_during_sleep()
    offload = FrozenBase.offload

    def spoiling(self):
        left_behind = [each.data for each in self._parameters if not self._is_offloaded]
        offload(self)
        for each in left_behind:
            each.fill_(torch.nan)
        print("The frozen weights have left.", flush=True)

    FrozenBase.offload = spoiling


def test_with_loras_frozen_weights_in_one_place_at_a_time_a_run_agrees_and_resumes(flags, tmp_path):
    flags |= {"lora_rank": 2, "beta": 0.1, "save_ckpt": True, "max_steps": 4, "eval_steps": 1, "save_best": "held"}
    flags |= {"eval_data": write_problems(tmp_path / "held.jsonl", 2)}
    Command(flags | {"run_dir": tmp_path / "unswapped"}, tmp_path / "log").succeed()
    for steps in (2, 4):
        swapped = flags | {"ref_offload": True, "max_steps": steps}
        (command := Command(swapped, tmp_path / "log", prepare=spoil_whichever_copy_is_away)).succeed()
        assert command.output.count("The frozen weights have left.") >= 3
    assert_agreement(flags["run_dir"])
    assert_same_run(tmp_path / "unswapped", flags["run_dir"])
    best, unswapped_best = (
        load_file(next(Path(folder).glob("best_model/*.safetensors")))
        for folder in (flags["run_dir"], tmp_path / "unswapped")
    )
    assert all(torch.equal(best[name], unswapped_best[name]) for name in unswapped_best)


FAMILIES_AND_RANKS = [(family, rank) for family in FAMILIES for rank in (0, 2) if family != "gpt_oss"]


@pytest.mark.parametrize("case", sampled(FAMILIES_AND_RANKS, ("mixtral", 2)), ids=str)
def test_each_family_agrees_with_the_learner(flags, tmp_path, case):
    family, rank = case
    flags |= {"pretrain": write_family(tmp_path / "start", family), "prompt_template": "no", "max_steps": 2}
    flags |= {"lora_rank": rank, "target_modules": "all-linear"} if rank else {}
    needs_bf16 = family.startswith("qwen3_5")  # for its linear attention on a CPU
    Command(
        flags | {"rollout_batch_size": 2, "bf16": needs_bf16}, tmp_path / "log", prepare=spoil_during_sleep
    ).succeed()
    if needs_bf16:
        assert max(each["train/sampler_learner_logprob_gap"] for each in metrics_of(flags["run_dir"])) < 0.03
    else:
        assert_agreement(flags["run_dir"])


@pytest.mark.sweep
def test_a_family_that_vllm_cannot_reload_is_refused(flags, tmp_path):
    command = Command(flags | {"pretrain": write_family(tmp_path / "start", "gpt_oss")}, tmp_path / "log")
    assert command.wait() == 1
    assert re.search("vLLM missed some weights.*--sampler torch", command.output)


def never_merge():
    tensors = Weights.checkpoint_tensors
    Weights.checkpoint_tensors = lambda self, **_: tensors(self, merged=False)


def test_half_precision_with_an_adapter_a_float32_head_and_further_arguments(flags, tmp_path):
    """Here merging adds nothing, so only the adapter itself can carry the updates to vLLM."""
    flags |= {"bf16": True, "lora_rank": 2, "fp32_head": True, "vllm_args": '{"max-num-seqs": 5}'}
    Command(flags, tmp_path / "log", prepare=never_merge).succeed()
    assert max(each["train/sampler_learner_logprob_gap"] for each in metrics_of(flags["run_dir"])) < 0.02


@pytest.mark.sweep
def test_evaluating_an_adapter_or_with_idle_lora_flags(world, flags, tmp_path):
    train(world, flags, sampler="torch", lora_rank=2, max_steps=1)
    saved = Path(flags["run_dir"]) / "saved_models" / "step_00001"
    flags |= {"eval_only": True, "eval_data": write_problems(tmp_path / "held.jsonl", 6), "lora_rank": 2}
    results = []
    for name, model in {"adapter": saved / "adapter", "merged": saved}.items():
        Command(flags | {"pretrain": model, "run_dir": tmp_path / name}, tmp_path / "log").succeed()
        rows = json.loads((tmp_path / name / "eval_results" / "0_held.json").read_text())
        results.append([row["output"] for row in rows])
    assert results[0] == results[1]


def withhold_a_weight():
    os.environ["VLLM_LOGGING_LEVEL"] = "ERROR"
    tensors = Weights.checkpoint_tensors
    Weights.checkpoint_tensors = lambda *args, **options: (
        each for each in tensors(*args, **options) if each[0] != "model.norm.weight"
    )


def test_a_weight_that_vllm_did_not_load_is_an_error(flags, tmp_path):
    command = Command(flags, tmp_path / "log", prepare=withhold_a_weight)
    assert command.wait() == 1
    assert re.search("vLLM missed some weights.*model.norm.weight", command.output)


def test_a_misspelt_engine_argument_is_refused_before_loading(flags, tmp_path):
    command = Command(flags | {"vllm_args": '{"max_num_seq": 5}'}, tmp_path / "log")
    assert command.wait() == 2
    assert "Did you mean max_num_seqs?" in command.output


def test_a_dry_run_generates_at_full_size(flags, tmp_path):
    flags |= {"dry_run": True, "dry_run_prompt_len": 20, "dry_run_response_len": 30}
    Command(flags, tmp_path / "log", prepare=insist_on_30_tokens).succeed()


def insist_on_30_tokens():
    close = RolloutWorker.close

    def checked(worker):
        assert [each.length for each in worker.pause()] == [30] * 32
        close(worker)

    RolloutWorker.close = checked


ABORTS_AT_EXIT = """
import atexit, os, signal

def reward(completions, **_):
    atexit.register(os.abort)
    os.kill(os.getpid(), signal.SIGUSR1)
    return list(range(len(completions)))
"""


def test_the_exit_status_survives_an_abort_in_teardown(flags, tmp_path):
    (tmp_path / "aborts.py").write_text(ABORTS_AT_EXIT)
    flags |= {"reward_fn": f"{tmp_path / 'aborts.py'}:reward"}
    done = subprocess.run([sys.executable, "-m", "grpocli", *arguments(flags)], capture_output=True, text=True)
    assert done.returncode == 75, done.stdout + done.stderr
    assert "Stopped by a signal, and saved" in done.stdout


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
    segments = set(Path("/dev/shm").glob("*cpushm*"))
    Command(flags | {"gpus": 2, "num_gpus_per_actor": 2, "zero_stage": 3, "lora_rank": 2}, tmp_path / "log").succeed()
    assert_agreement(flags["run_dir"])
    assert set(Path("/dev/shm").glob("*cpushm*")) <= segments, "one left behind would stop the next run"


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
    Command(flags | {"max_steps": 1, "enable_prefix_caching": False}, tmp_path / "log").succeed()
    assert metrics_of(flags["run_dir"])[-1]["train/sampler_learner_logprob_gap"] < 1e-4


@pytest.mark.parametrize("changes", [{}, {"gpus": 2, "num_gpus_per_actor": 2}], ids=["one", "tensor_parallel"])
def test_carried_responses_agree_with_the_learner_and_stop_across_a_pause(flags, tmp_path, changes):
    stops = [f"{first}{second}" for first in "0123456789" for second in "abc"]
    flags |= {"partial_rollouts": True, "generate_max_length": 64, "stop": json.dumps(stops), "learning_rate": 0}
    flags |= {"eval_data": write_problems(tmp_path / "held.jsonl", 2), "eval_steps": 4, "max_steps": 10}
    Command(flags | changes, tmp_path / "log", prepare=spoil_during_sleep).succeed()
    assert_agreement(flags["run_dir"])
    assert metrics_of(flags["run_dir"])[-1]["rollout/frac_stale_tokens"] > 0.2
    texts = [row["response"] for path in Path(flags["run_dir"]).glob("rollouts/*") for row in read_jsonl(path)]
    assert not any(stop in text[:-1] for text in texts for stop in stops)


def test_carried_responses_resume_exactly_and_a_missing_sync_trips_the_guard(flags, tmp_path):
    flags |= {"partial_rollouts": True, "generate_max_length": 64, "save_ckpt": True, "max_steps": 4}
    Command(flags | {"run_dir": tmp_path / "unbroken"}, tmp_path / "log").succeed()
    for steps in (2, 4):
        Command(flags | {"max_steps": steps}, tmp_path / "log").succeed()
    assert_same_run(tmp_path / "unbroken", flags["run_dir"])
    command = Command(
        flags | {"run_dir": tmp_path / "stale", "vllm_sleep": False}, tmp_path / "log", prepare=skip_the_sync
    )
    assert command.wait() == 1
    assert "stale or spoiled" in command.output


def move_whenever_caches_differ():
    rebalance = balance.rebalance

    def announced(trajectories, *args):
        held = rebalance(trajectories, *args)
        if {each.key for each in held} != {each.key for each in trajectories}:
            print("Responses have moved.", flush=True)
        return held

    balance.WORTH_MOVING, balance.rebalance = 0, announced


@pytest.mark.sweep
@pytest.mark.parametrize("ranks_each", [1, 2])
def test_moving_between_replicas_changes_no_response_or_reward(flags, tmp_path, ranks_each):
    flags |= {"gpus": 2 * ranks_each, "num_gpus_per_actor": ranks_each, "partial_rollouts": True}
    flags |= {"prompt_template": "no", "generate_max_length": 64, "learning_rate": 1e-3, "max_steps": 5}
    (command := Command(flags, tmp_path / "log", prepare=move_whenever_caches_differ)).succeed()
    assert "Responses have moved." in command.output
    assert max(each["train/sampler_learner_logprob_gap_fresh"] for each in metrics_of(flags["run_dir"])[1:]) < 1e-4
    Command(flags | {"run_dir": tmp_path / "unmoved"}, tmp_path / "log").succeed()
    moved, unmoved = (
        [read_jsonl(path) for path in sorted(Path(folder).glob("rollouts/*"))]
        for folder in (flags["run_dir"], tmp_path / "unmoved")
    )
    assert len(moved) == 5
    assert moved == unmoved


def test_renormalised_log_probs_agree_and_thinking_is_closed_across_pauses(flags, tmp_path):
    flags |= {"renormalise": True, "top_p": 0.8, "top_k": 12, "partial_rollouts": True, "learning_rate": 0}
    Command(flags | {"thinking_budget": 5, "generate_max_length": 30}, tmp_path / "log").succeed()
    assert_agreement(flags["run_dir"])
    rows = [row for path in Path(flags["run_dir"]).glob("rollouts/*") for row in read_jsonl(path)]
    assert {(row["tokens"] > 5, "<unk> <unk>" in row["response"]) for row in rows} == {(True, True), (False, False)}


def count_cached_tokens():
    from grpocli.inference.vllm_batch import VllmBatch

    record = VllmBatch._record

    def counting(self, step):
        for prefill in (each.prefill_stats for each in step.outputs):
            if prefill and prefill.num_prompt_tokens > 600:
                print("computed", prefill.num_computed_tokens, flush=True)
        return record(self, step)

    VllmBatch._record = counting


@pytest.mark.parametrize("carries", [False, True])
def test_a_response_that_waits_for_a_tool_keeps_its_cache_and_agrees_with_the_learner(flags, tmp_path, carries):
    model = write_babbler(tmp_path / "model", ["```python\nprint('x' * 200)\n```", "7", "a"])
    flags |= {"pretrain": model, "tool": "python", "generate_max_length": 1200, "rollout_batch_size": 2}
    flags |= {"partial_rollouts": carries, "learning_rate": 1e-4, "sampler_cache_gib": 0.2, "max_steps": 2}
    (command := Command(flags, tmp_path / "log", prepare=count_cached_tokens)).succeed()
    assert all(each["train/sampler_learner_logprob_gap_fresh"] < 1e-4 for each in metrics_of(flags["run_dir"]))
    computed = median(map(int, re.findall(r"computed (\d+)", command.output)))
    assert computed < 220 + 128, "no more than the result, and the last block of the cache"
