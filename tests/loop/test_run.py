"""Whole runs in this process."""

import itertools
import json
import shutil
import statistics
from pathlib import Path

import psutil
import pytest
import torch
from harness import final_weights, largest_difference, metrics_of, read_jsonl, train
from peft import PeftModel
from sweep import sampled
from tiny import FIRST_PRESETS, REWARDS, SHARED_DATA, write_problems
from transformers import AutoModelForCausalLM, AutoTokenizer

from grpocli.errors import RunError
from grpocli.learner.learner import Learner
from grpocli.model.weights import Weights
from grpocli.prompts.chat_format import ChatFormat
from grpocli.report.console import printable
from grpocli.rollout.worker import RolloutWorker
from grpocli.trajectory import Trajectory

PROMISED_METRICS = {
    "actor": "rewards formatted response_tok_len no_eos_count num_data generate_time verify_time",
    "train": "pg_loss entropy pg_clipfrac policy_grad_norm kl3 adv_mean adv_min adv_max all_zero_rewards_count"
    " all_one_rewards_count kl_sample_train_v1 sampler_learner_prob_diff_max total_time",
    "eval/held": "accuracy score response_tok_len eval_count pass@1 pass@3",
    "eval/average": "accuracy",
    "misc": "global_step policy_sgd_step prompt_epoch lr elapse weight_sync_elapse"
    " vllm_go_sleep_time vllm_wake_up_time",
    "reward": "frac_correct frac_wrong frac_no_answer frac_truncated frac_timeout frac_error",
    "perf": "step_time tokens_per_s peak_memory_gib",
}


def test_the_run_folder_and_the_console(world, flags, tmp_path, capsys):
    held = write_problems(tmp_path / "held.jsonl", 3, start=7)
    train(world, flags, eval_data=held, eval_n=3, eval_temperature=1, max_steps=3, eval_steps=2, train_batch_size=8)
    folder, metrics = Path(flags["run_dir"]), metrics_of(flags["run_dir"])
    assert [each["step"] for each in metrics] == [0, 1, 2, 3]
    assert {f"{topic}/{name}" for topic, names in PROMISED_METRICS.items() for name in names.split()} <= metrics[
        3
    ].keys()
    assert (metrics[3]["misc/policy_sgd_step"], metrics[3]["misc/prompt_epoch"]) == (6, 1)
    assert sorted(path.name for path in (folder / "eval_results").iterdir()) == [f"{n}_held.json" for n in (0, 2, 3)]
    result = json.loads((folder / "eval_results" / "3_held.json").read_text())[0]
    assert (result["input"], result["reference"], len(result["output"]), len(result["scores"])) == ("7+0=", "7", 3, 3)
    rows = read_jsonl(folder / "rollouts" / "step_00003.jsonl")
    assert statistics.mean(row["reward"] for row in rows) == pytest.approx(metrics[3]["actor/rewards"])
    assert rows[0]["advantage"] == pytest.approx(rows[0]["reward"] - statistics.mean(row["reward"] for row in rows[:4]))
    assert json.loads((folder / "config.json").read_text())["flags"]["train_batch_size"] == 8
    saved = folder / "saved_models" / "step_00003"
    model = AutoModelForCausalLM.from_pretrained(saved)
    assert model.generate(
        **AutoTokenizer.from_pretrained(saved)("1+", return_tensors="pt"), max_new_tokens=1
    ).shape == (1, 4)
    assert model.config._attn_implementation == "sdpa"
    console = capsys.readouterr().out
    assert all(text in console for text in ("step 3/3  reward", "1 of its 3 questions are in both", "points"))
    assert "\x1b" not in console


@pytest.mark.parametrize("preset", sampled(FIRST_PRESETS, "drgrpo", "ppo"))
def test_each_preset_raises_the_reward(world, flags, preset):
    del flags["beta"]
    changes = {"num_samples": 8, "max_steps": 12, "learning_rate": 3e-3, "critic_learning_rate": 1e-3}
    train(world, flags, preset=preset, **changes, reward_fn=f"{REWARDS}:has_seven", overlong_buffer=0)
    rewards = [each["actor/rewards"] for each in metrics_of(flags["run_dir"])]
    assert statistics.mean(rewards[-3:]) > rewards[0] + 0.3


def test_step_rewards_alone_can_drive_a_run(world, flags):
    source = {"process_reward": f"{REWARDS}:step_lengths", "process_separator": "+"}
    train(world, flags, **source, reward_fn=f"{REWARDS}:constant", dynamic_sampling="filter")
    metrics = metrics_of(flags["run_dir"])[0]
    assert metrics["dyn/frac_process_only"] > 0
    assert metrics["train/policy_grad_norm"] > 0


def test_the_reference_follows_the_policy(world, flags):
    train(world, flags, beta=0.1, ref_update_steps=2, max_steps=3)
    first, second, third = (each["train/kl3"] for each in metrics_of(flags["run_dir"]))
    assert max(first, third) < 1e-9 < 1e-3 < second


def test_lora_is_saved_merged_and_as_an_adapter(world, flags):
    train(world, flags, lora_rank=2, lora_dropout=0.1, gradient_checkpointing=True)
    saved, ids = Path(flags["run_dir"]) / "saved_models" / "step_00002", torch.tensor([[0, 5, 6, 7]])
    base = AutoModelForCausalLM.from_pretrained(flags["pretrain"])
    before, merged = base(ids).logits, AutoModelForCausalLM.from_pretrained(saved)(ids).logits
    assert torch.allclose(PeftModel.from_pretrained(base, saved / "adapter")(ids).logits, merged, atol=1e-5)
    assert not torch.allclose(before, merged, atol=1e-2)


def test_an_inconsistent_generation_config_still_saves(world, flags, tmp_path):
    model = shutil.copytree(flags["pretrain"], tmp_path / "model")
    (model / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.6, "eos_token_id": 1}')
    train(world, flags, pretrain=model, max_steps=1)
    saved = Path(flags["run_dir"]) / "saved_models" / "step_00001" / "generation_config.json"
    assert json.loads(saved.read_text())["temperature"] == 0.6


def test_the_seed_decides_the_run(world, flags, tmp_path):
    for name, changes in {"a": {}, "b": {"seed": 1}, "c": {"rnd_seed": True}}.items():
        train(world, flags, **changes, run_dir=tmp_path / name)
    train(world, flags, seed=json.loads((tmp_path / "c" / "config.json").read_text())["seed"])
    assert largest_difference(final_weights(tmp_path / "a"), final_weights(tmp_path / "b")) > 0
    assert largest_difference(final_weights(tmp_path / "c"), final_weights(flags["run_dir"])) == 0


def test_a_model_that_never_boxes_is_diagnosed_at_step_1_and_stopped_at_step_10(world, flags, capsys):
    with pytest.raises(RunError, match=r"10 steps in a row[\s\S]*model is saved"):
        train(world, flags, reward_fn="math", max_steps=50, generate_max_length=2)
    console = capsys.readouterr().out
    assert console.index("step  1/") < console.index("cut off: raise --generate_max_length") < console.index("step  2/")
    assert len(metrics_of(flags["run_dir"])) == 10
    assert final_weights(flags["run_dir"])


def test_an_exhausted_cap_skips_the_update(world, flags):
    train(world, flags, reward_fn=f"{REWARDS}:constant", dynamic_sampling="refill", resample_cap=1)
    last = metrics_of(flags["run_dir"])[-1]
    assert (last["dyn/cap_exhausted"], last["dyn/n_groups"], last["misc/policy_sgd_step"]) == (1, 8, 0)


def test_grading_errors_stop_the_run_when_they_dominate(world, flags):
    with pytest.raises(RunError, match="Grading failed for 16 of 16"):
        train(world, flags, reward_fn=f"{REWARDS}:never_applies")


def test_the_guard_stops_a_stale_sampler_but_not_bf16_noise(world, flags, tmp_path, monkeypatch):
    train(world, flags, bf16=True, temperature=0.6, max_steps=4, run_dir=tmp_path / "noise")
    assert max(each["train/sampler_learner_logprob_gap"] for each in metrics_of(tmp_path / "noise")) < 0.05
    monkeypatch.setattr(Weights, "copy_into", lambda *_: None)
    with pytest.raises(RunError, match="stale or spoiled"):
        train(world, flags, zero_stage=3)
    assert len(metrics_of(flags["run_dir"])) == 1


@pytest.mark.parametrize("spoiled", [1, 5])
def test_a_rare_nan_from_the_sampler_is_counted_and_many_stop_the_run(world, flags, monkeypatch, spoiled):
    append, calls = Trajectory.append, itertools.count()

    def with_nan(trajectory, token, logprob, version):
        append(trajectory, token, float("nan") if next(calls) < spoiled else logprob, version)

    monkeypatch.setattr(Trajectory, "append", with_nan)
    flags |= {"num_samples": 8, "max_steps": 1}
    if spoiled == 1:
        train(world, flags)
        assert metrics_of(flags["run_dir"])[0]["actor/nan_logprob_count"] == 1
    else:
        with pytest.raises(RunError, match=r"NaN for 2.*not trained on"):
            train(world, flags)


def test_running_out_of_memory_names_the_phase_and_the_flags(world, flags, monkeypatch):
    monkeypatch.setattr(Learner, "_backward", lambda *_: torch.empty(2**58))
    with pytest.raises(RunError, match=r"Out of memory in the train phase.*--max_tokens_per_device"):
        train(world, flags)


def test_a_dry_run_samples_and_trains_at_the_given_size_and_saves_no_model(world, flags, monkeypatch):
    sampled, close = [], RolloutWorker.close
    monkeypatch.setattr(RolloutWorker, "close", lambda worker: sampled.extend(worker.pause()) or close(worker))
    train(world, flags, dry_run=True, prompt_data=None, dry_run_prompt_len=20, dry_run_response_len=30)
    assert [each.length for each in sampled] == [30] * 32
    last = metrics_of(flags["run_dir"])[-1]
    assert (last["actor/response_tok_len"], last["train/frac_tokens_skipped"], last["misc/policy_sgd_step"]) == (
        30,
        0,
        2,
    )
    assert not (Path(flags["run_dir"]) / "saved_models").exists()


def test_eval_only(world, flags, tmp_path):
    train(world, flags, eval_only=True, prompt_data=None, eval_data=write_problems(tmp_path / "held.jsonl", 5))
    (metrics,) = metrics_of(flags["run_dir"])
    assert (metrics["step"], metrics["eval/held/eval_count"]) == (0, 5)


def test_a_correct_answer_needs_no_think_tags_under_r1_distill_qwen(world, flags, monkeypatch):
    monkeypatch.setattr(ChatFormat, "decode", lambda *_: "It is \\boxed{2}.")
    train(
        world, flags, prompt_template="r1_distill_qwen", reward_fn="math", rollout_batch_size=8, generate_max_length=99
    )
    rows = read_jsonl(Path(flags["run_dir"]) / "rollouts" / "step_00001.jsonl")
    assert {row["answer"] for row in rows if row["reward"] == 1} == {"2"}


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="oat's data sets are not beside the checkout")
def test_oats_data_sets_as_they_are(world, flags):
    data = {"prompt_data": SHARED_DATA / "train" / "gsm_8k", "eval_data": SHARED_DATA / "evaluation_suite"}
    train(world, flags, **data, max_train=8, max_eval=2, eval_input_key="input", reward_fn="math", max_steps=1)
    last = metrics_of(flags["run_dir"])[-1]
    assert [last[f"eval/{name}/eval_count"] for name in ("aime", "amc", "math", "minerva", "olympiad_bench")] == [2] * 5


def test_text_cannot_drive_the_terminal():
    assert printable("\x1b[2J[bold]a\n") == "\\x1b[2J[bold]a\n"


@pytest.mark.slow
@pytest.mark.sweep
def test_memory_and_step_time_stay_flat_over_300_steps(world, flags, monkeypatch):
    samples, learn = [], Learner.train

    def measuring(*args, **kwargs):
        process = psutil.Process()
        samples.append((process.memory_info().rss, sum(process.cpu_times()[:2])))
        return learn(*args, **kwargs)

    monkeypatch.setattr(Learner, "train", measuring)
    train(world, flags, max_steps=300, learning_rate=1e-6, save_steps=50, save_ckpt=True)
    memory, cpu_seconds = zip(*samples, strict=True)
    assert memory[299] - memory[99] < 20 * 2**20
    assert cpu_seconds[299] - cpu_seconds[199] < 1.5 * (cpu_seconds[120] - cpu_seconds[20])
