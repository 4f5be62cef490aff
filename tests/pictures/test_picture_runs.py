"""Whole runs with pictures: both samplers, resuming, and what a run writes."""

import base64
import json
import re
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from families import load_original_class
from flash_kernels import flash_forward, varlen_2_11
from harness import (
    Command,
    assert_a_kill_changes_nothing,
    claim,
    metrics_of,
    on_two_ranks,
    read_jsonl,
    sample_all,
    train,
    train_each,
)
from PIL import Image
from seeing import SEEING, encoded, inputs_of, noise, own_inputs, own_processor
from torch.nn.attention import varlen
from transformers import pipeline

from grpocli.config.memory.footprint import Footprint
from grpocli.config.memory.sizes import GIB, PictureSizes
from grpocli.config.resolve import resolve
from grpocli.errors import RunError, UserError
from grpocli.inference.sampler import SamplingParams
from grpocli.inference.torch_sampler import TorchSampler
from grpocli.model.weights import Weights
from grpocli.startup import wiring
from grpocli.startup.memory import shape_of

FAST = {"fast": True, "rollouts_in_flight": 32, "max_steps": 4}
VLLM = {"sampler": "vllm", "sampler_cache_gib": 0.05, "vllm_sleep": True, "enable_prefix_caching": True}
TURNS = """
class Game:
    def reset(self, seed=None):
        return "", {}

    def step(self, action):
        return "Again.", len(action) % 3 / 3, False, False, {}
"""


def assert_agreement(run_dir, steps=2):
    gaps = [each["train/sampler_learner_logprob_gap_fresh"] for each in metrics_of(run_dir) if each["step"]]
    assert len(gaps) >= steps and max(gaps) < 2e-5


def with_turns(flags, tmp_path):
    """Any letter or digit ends a turn, so that a random model takes several."""
    (tmp_path / "game.py").write_text(TURNS)
    stops = json.dumps(list("abcdefghijklmnopqrstuvwxyz0123456789"))
    return flags | {"env": f"{tmp_path}/game.py:Game", "max_turns": 3, "stop": stops, "generate_max_length": 200}


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=() if each == "qwen3_vl" else pytest.mark.sweep) for each in SEEING]
)
def test_the_torch_sampler_agrees_with_the_learner_over_several_turns(world, flags, seeing, tmp_path, family):
    train(world, with_turns(flags, tmp_path), pretrain=seeing(family))
    assert_agreement(flags["run_dir"])
    assert metrics_of(flags["run_dir"])[-1]["actor/turns"] > 1.3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_so_it_does_with_carried_responses_lora_and_a_critic(world, flags, seeing, family):
    variants = {"fast": FAST, "lora": {"lora_rank": 2, "beta": 0.1}, "ppo": {"preset": "ppo"}}
    train_each(world, flags | {"pretrain": seeing(family)}, variants)
    for name in variants:
        assert_agreement(f"{flags['run_dir']}-{name}")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_the_flash_path_samples_what_the_plain_one_scores(world, flags, seeing, monkeypatch, family):
    monkeypatch.setattr(varlen, "varlen_attn", varlen_2_11)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_forward)
    inputs = inputs_of(flags | {"pretrain": seeing(family), "device": "cpu", "bf16": False})
    policy = wiring.model_loader(inputs.config, inputs, world).frozen(seeing(family), "model")
    plain, policy.path = policy.path, replace(policy.path, flash=True)
    sampler, sampling = TorchSampler(inputs.chat_format, cache_bytes=1e8), SamplingParams(2, 6)
    sampler.wake(Weights(policy, nullcontext))
    finished = sample_all(sampler.open_batch(sampling), [inputs.problems.prompt(at, at) for at in range(4)], sampling)
    sampler.sleep()
    policy.path = plain
    for trajectory in finished.values():
        assert policy([trajectory], 1.0)[0].tolist() == pytest.approx(trajectory.logprobs.tolist(), abs=1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("family", SEEING)
def test_the_guard_lets_half_precision_pass(world, flags, seeing, family):
    train(world, flags, pretrain=seeing(family), bf16=True, beta=0.1, ref_offload=True)
    assert max(each["train/sampler_learner_logprob_gap"] for each in metrics_of(flags["run_dir"])) < 0.02


@pytest.mark.slow
def test_and_on_two_ranks_with_an_evaluation_and_a_reference_of_its_own(flags, seeing):
    flags |= {"eval_data": flags["prompt_data"], "beta": 0.1, "ref_pretrain": seeing(seed=1)}
    variants = {"2": FAST, "3": {"zero_stage": 3}}
    on_two_ranks(train_each, flags, variants)
    for name in variants:
        assert_agreement(f"{flags['run_dir']}-{name}")
        assert metrics_of(f"{flags['run_dir']}-{name}")[1]["train/kl3"] > 0.01


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_vl", FAST),
        pytest.param("idefics3", {"lora_rank": 2}, marks=pytest.mark.sweep),
        *(pytest.param(each, {}, marks=pytest.mark.sweep) for each in ("qwen2_5_vl", "llava", "mistral3")),
    ],
)
def test_vllm_agrees_with_the_learner_though_pictures_recur(flags, seeing, tmp_path, family, changes):
    flags |= VLLM | {"pretrain": seeing(family), "max_steps": 3, "eval_data": flags["prompt_data"]} | changes
    Command(with_turns(flags, tmp_path), tmp_path / "log").succeed()
    assert_agreement(flags["run_dir"], steps=3)


@pytest.mark.slow
def test_a_killed_run_resumes_bit_for_bit(flags, tmp_path):
    flags |= FAST | {"max_steps": 10, "save_steps": 2, "save_ckpt": True}
    assert_a_kill_changes_nothing(flags, tmp_path, after_step=3)


def test_what_a_run_writes_holds_its_pictures_and_a_changed_one_is_noticed(world, flags, tmp_path):
    rows = read_jsonl(flags["prompt_data"])
    rows[1]["images"] = [f"data:image/png;base64,{base64.b64encode(encoded(noise(1))).decode()}"]
    Path(flags["prompt_data"]).write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags |= {"eval_data": flags["prompt_data"], "save_ckpt": True, "max_steps": 1}
    train(world, flags)

    run = Path(flags["run_dir"])
    (written,) = (run / "images").iterdir()
    assert written.read_bytes() == encoded(noise(1))
    expected = [[f"{tmp_path}/a.png"], [str(written)], [f"{tmp_path}/c.png", f"{tmp_path}/a.png"], None]
    evaluated = json.loads((run / "eval_results" / "1_pictures.json").read_text())
    assert [row.get("images") for row in evaluated] == expected
    assert {str(row.get("images")) for row in read_jsonl(run / "rollouts" / "step_00001.jsonl")} == {
        *map(str, expected)
    }
    sources = re.findall(r'<img src="([^"]*)"', (run / "report.html").read_text())
    assert len(set(sources)) == 3 and all(each.startswith("data:image/webp;base64,") for each in sources)
    first, again = (
        inputs_of(flags | {"prompt_data": str(each), "run_dir": None}).problems
        for each in (flags["prompt_data"], run / "problems.jsonl")
    )
    assert first.ids == again.ids
    saved = own_processor(run / "saved_models" / "step_00001")
    assert own_inputs(saved, "<image>", [noise(0, 500, 500)])["pixel_values"].shape[1] == 5  # 20 of the 24 tokens

    inputs = inputs_of(flags)
    noise(2).save(tmp_path / "a.png")
    with pytest.raises(RunError, match=r"a\.png has changed"):
        inputs.pictures.store.open(inputs.problems[0].pictures[0])
    with pytest.raises(UserError, match="the training data has changed"):
        claim(world, flags, max_steps=2)


@pytest.mark.slow
def test_a_supervised_start_reads_pictures_in_parts_and_the_saved_model_answers_in_a_pipeline(world, flags, tmp_path):
    def talk(name, answer):
        asking = [{"type": "image", "image": f"{name}.png"}, {"type": "text", "text": "Which?"}]
        return {"messages": [{"role": "user", "content": asking}, {"role": "assistant", "content": answer}]}

    for name, colour in (("a", "red"), ("b", "blue")):
        Image.new("RGB", (60, 60), colour).save(tmp_path / f"{name}.png")
    (tmp_path / "talks.jsonl").write_text(f"{json.dumps(talk('a', 'X'))}\n{json.dumps(talk('b', 'Y'))}\n")
    taught = {"prompt_data": str(tmp_path / "talks.jsonl"), "preset": "sft", "rollout_batch_size": 2, "max_steps": 40}
    train(world, flags | taught, reward_fn=(), learning_rate=3e-3)
    answer = pipeline("image-text-to-text", f"{flags['run_dir']}/saved_models/step_00040")
    for name, expected in (("a", "X"), ("b", "Y")):
        question = talk(tmp_path / name, "")["messages"][:1]
        (reply,) = answer(text=question, max_new_tokens=4, return_full_text=False)
        assert reply["generated_text"].strip() == expected


@pytest.mark.slow
def test_held_out_pictures_are_evaluated_again_after_the_run_has_moved(world, flags, tmp_path):
    rows = [{"problem": "Count.", "image": encoded(noise(seed)), "answer": "7"} for seed in range(6)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    train(world, flags, prompt_data=str(tmp_path / "rows.parquet"), val_size=2, max_steps=1)
    run = shutil.move(flags["run_dir"], tmp_path / "moved")
    again = {"eval_only": True, "pretrain": str(run / "saved_models" / "step_00001"), "run_dir": tmp_path / "again"}
    again |= {name: flags[name] for name in ("device", "reward_fn", "eval_generate_max_length", "prompt_template")}
    again |= {"val_size": 2, "prompt_data": str(tmp_path / "rows.parquet")}
    train(world, again)
    first, second = (json.loads(max(each.glob("eval_results/*")).read_text()) for each in (run, tmp_path / "again"))
    assert [(row["problem_id"], row["output"]) for row in first] == [
        (row["problem_id"], row["output"]) for row in second
    ]
    assert all(Path(row["images"][0]).is_relative_to(run) for row in second)


def test_gemmas_pictures_are_refused_under_vllm_on_a_cpu(flags, seeing):
    with pytest.raises(UserError, match="two-way attention"):
        inputs_of(flags | VLLM | {"pretrain": seeing("gemma3"), "device": "cpu"})


def test_a_reference_of_another_family_is_refused(flags, seeing):
    with pytest.raises(UserError, match="--ref_pretrain does not read pictures as"):
        inputs_of(flags | {"beta": 0.1, "ref_pretrain": seeing("llava")})


def test_the_plan_counts_the_tower_in_vllm_and_whole_under_zero_3(flags):
    flags |= {"device": "cuda", "sampler": "vllm", "vllm_gpu_ratio": 0.5, "zero_stage": 3, "max_tokens_per_device": 512}
    config, shape = resolve(flags | {"bf16": True}), shape_of("pretrain", flags["pretrain"], False)
    plain, seen = (Footprint(shape, 2, 80 * GIB, pictures=each) for each in (None, PictureSizes(2, 24)))
    tower = 2 * sum(
        each.numel()
        for name, each in load_original_class(flags["pretrain"]).named_parameters()
        if "text_model" not in name and "lm_head" not in name
    )
    assert seen.vllm(config).weights - plain.vllm(config).weights == tower
    assert seen.by_phase(config)["train"]["weights"] - plain.by_phase(config)["train"]["weights"] == tower
    assert seen.cached_tokens(config) < plain.cached_tokens(config)
