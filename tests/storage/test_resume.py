"""Checkpoints: exact resumption, damage, changed flags, and the stored format."""

import errno
import json
import os
import random
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
from harness import (
    Command,
    assert_same_run,
    final_weights,
    interrupt,
    kill_at,
    largest_difference,
    metrics_of,
    read_jsonl,
    train,
)
from sweep import sampled
from tiny import REWARDS, write_problems

from grpocli.config.resolve import resolve
from grpocli.errors import AlreadyFinished, RunError, UserError

VARIANTS = {
    "plain": {},
    "dynamic": {"dynamic_sampling": "refill", "reward_fn": f"{REWARDS}:has_seven"},
    "in_flight": {
        "fast": True,
        "prompt_selection": "history",
        "dynamic_sampling": "refill",
        "generate_max_length": 40,
        "reward_fn": f"{REWARDS}:has_seven",
    },
    "reference": {"beta": 0.1, "ref_update_steps": 3},
    "ppo": {"preset": "ppo", "critic_learning_rate": 1e-3},
}
MORE_VARIANTS = {
    "lora": {"lora_rank": 2, "lora_dropout": 0.2},
    "thinking": {"partial_rollouts": True, "thinking_budget": 6, "generate_max_length": 40, "entropy_coef": 0.1},
    "bf16": {"bf16": True, "l2": 0.1},
    "fp16": {"fp16": True},
    "stage_1_bf16": {"zero_stage": 1, "bf16": True, "l2": 0.1},
    "stage_3": {"zero_stage": 3, "l2": 0.1},
    "stage_3_reference": {"zero_stage": 3, "beta": 0.1, "ref_update_steps": 3, "lora_rank": 2},
    "offload": {"adam_offload": True},
    "swap": {"swap_optimizer": True},
}


@pytest.fixture
def flags(flags, tmp_path):
    """Five steps over epochs of two, with a schedule, evaluation and several updates per step."""
    held = write_problems(tmp_path / "held.jsonl", 2, start=50)
    steps = {"max_steps": 5, "save_steps": 1, "save_ckpt": True, "eval_steps": 2, "steps_per_generation": 2}
    return flags | steps | {"eval_data": held, "lr_scheduler": "cosine_with_min_lr", "learning_rate": 1e-3}


@pytest.mark.parametrize(
    "variant",
    [
        *(name if name in ("plain", "in_flight") else pytest.param(name, marks=pytest.mark.slow) for name in VARIANTS),
        *sampled(MORE_VARIANTS, "thinking", "bf16", "stage_3_reference", marks=[pytest.mark.slow]),
    ],
)
def test_a_stopped_run_resumes_exactly(world, flags, tmp_path, variant):
    flags |= (VARIANTS | MORE_VARIANTS)[variant] | {"save_ckpt": False, "save_steps": -1}
    train(world, flags, run_dir=tmp_path / "unbroken")
    for step in (0, 2, 3, 5):
        interrupt(world, flags, step)
    train(world, flags)
    assert_same_run(tmp_path / "unbroken", flags["run_dir"])


@pytest.mark.slow
@pytest.mark.parametrize("variant", sampled(VARIANTS, "in_flight"))
def test_kill_9_at_ten_seeded_moments(flags, tmp_path, variant):
    flags |= VARIANTS[variant] | {"max_save_num": 2}
    Command(flags | {"run_dir": tmp_path / "unbroken"}, tmp_path / "log").succeed()
    during_a_save = 0
    for moment in random.Random(variant).sample(range(180), 10):
        shutil.rmtree(flags["run_dir"], ignore_errors=True)
        assert Command(flags, tmp_path / "log", prepare=partial(kill_at, moment)).wait() == -signal.SIGKILL
        during_a_save += any(
            (Path(flags["run_dir"]) / name / ".partial").exists() for name in ("checkpoints", "saved_models")
        )
        Command(flags, tmp_path / "log").succeed()
        assert_same_run(tmp_path / "unbroken", flags["run_dir"])
    assert during_a_save >= 2


@pytest.fixture
def unbroken(finished, flags):
    return finished(flags)


def test_torn_checkpoints_are_passed_over(world, flags, unbroken, capsys):
    interrupt(world, flags, 4)
    cut, flipped, without_manifest = (Path(flags["run_dir"], "checkpoints", f"step_{n:05d}") for n in (4, 3, 2))
    for folder, ending in ((cut, b""), (flipped, b"corrupted")):
        shard = folder / "shard_00000.safetensors"
        shard.write_bytes(shard.read_bytes()[:-9] + ending)
    (without_manifest / "checkpoint.json").unlink()
    with (Path(flags["run_dir"]) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "act')
    train(world, flags)
    output = capsys.readouterr().out
    assert all(f"torn checkpoint {folder}" in output for folder in (cut, flipped, without_manifest))
    assert_same_run(unbroken, flags["run_dir"])


def test_a_full_disk_keeps_the_previous_checkpoint(world, flags, unbroken, monkeypatch):
    interrupt(world, flags | {"max_save_num": 1}, 2)

    def full(path, data):
        path.write_text("part")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        with pytest.raises(RunError, match="No space left"):
            train(world, flags, max_save_num=1)
    assert os.listdir(Path(flags["run_dir"]) / "checkpoints") == ["step_00002"]
    train(world, flags)
    assert_same_run(unbroken, flags["run_dir"])


@pytest.mark.parametrize(
    ("changes", "kept"),
    [({"max_save_num": 2}, [4, 5]), ({"max_save_mem": 1e-9}, [5]), ({"save_steps": 2, "save_from": 3}, [4, 5])],
)
def test_what_is_kept(world, flags, changes, kept):
    train(world, flags, **changes, eval_data=None)
    for name in ("checkpoints", "saved_models"):
        assert sorted(os.listdir(Path(flags["run_dir"]) / name)) == [f"step_{step:05d}" for step in kept]


def test_by_default_every_model_stays_and_a_finished_run_can_go_on(world, flags, tmp_path):
    flags |= {"save_ckpt": False, "lr_scheduler": "constant", "eval_data": None}
    train(world, flags, max_steps=7, run_dir=tmp_path / "unbroken")
    train(world, flags, max_steps=6)
    train(world, flags, max_steps=7)
    assert_same_run(tmp_path / "unbroken", flags["run_dir"])
    assert len(os.listdir(Path(flags["run_dir"]) / "saved_models")) == 7
    assert os.listdir(Path(flags["run_dir"]) / "checkpoints") == ["step_00007"]


def test_changed_flags_and_data(world, flags, tmp_path, capsys):
    flags |= {"lr_scheduler": "constant", "rnd_seed": True}
    train(world, flags, max_steps=2)
    files = {path: path.read_bytes() for path in Path(flags["run_dir"]).rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=r"different experiment: --learning_rate 0.001 -> 0.5"):
        train(world, flags, learning_rate=0.5)
    write_problems(Path(flags["prompt_data"]), 8, start=1)
    with pytest.raises(UserError, match="data has changed"):
        train(world, flags)
    write_problems(Path(flags["prompt_data"]), 8)
    with pytest.raises(UserError, match="would overwrite later steps"):
        train(world, flags, resume_tag="step_00001")
    with pytest.raises(AlreadyFinished):
        train(world, flags, max_steps=2)
    assert all(path.read_bytes() == data for path, data in files.items())
    train(world, flags, max_steps=4)
    assert "--max_steps 2 -> 4" in capsys.readouterr().out
    assert [each["step"] for each in metrics_of(flags["run_dir"])] == [0, 1, 2, 3, 4]


def test_resume_dir_continues_in_a_new_folder(world, flags, unbroken, tmp_path):
    source = {"resume_dir": unbroken / "checkpoints", "resume_tag": "step_00002"}
    train(world, flags, **source, run_dir=tmp_path / "same")
    assert largest_difference(final_weights(unbroken), final_weights(tmp_path / "same")) == 0
    train(world, flags, **source, run_dir=tmp_path / "branch", learning_rate=1e-4)
    assert largest_difference(final_weights(unbroken), final_weights(tmp_path / "branch")) > 0
    with pytest.raises(UserError, match="--lora_rank 0 -> 2"):
        train(world, flags, **source, run_dir=tmp_path / "other", lora_rank=2)


def test_folders_that_must_not_be_overwritten(world, flags):
    with pytest.raises(UserError, match="no run folder of ours"):
        train(world, flags, run_dir=shutil.copytree(flags["pretrain"], flags["run_dir"] + "-model"))
    train(world, flags, save_ckpt=False, checkpoint_minutes=0, max_steps=1)
    with pytest.raises(UserError, match="finished without a checkpoint"):
        train(world, flags)


def test_corrected_flags_may_follow_a_start_that_failed(world, flags):
    flags |= {"eval_data": None, "max_steps": 1}
    with pytest.raises(RunError):
        train(world, flags, reward_fn=f"{REWARDS}:raises")
    train(world, flags)
    assert len(metrics_of(flags["run_dir"])) == 1


def test_the_default_folder_is_safe_and_new(world, flags, tmp_path, monkeypatch):
    flags |= {"run_dir": None, "save_path": tmp_path / "runs", "wb_run_name": "../a b/$(c)", "max_steps": 1}
    monkeypatch.setattr("time.strftime", lambda *_: "NOW")
    train(world, flags)
    train(world, flags)
    assert sorted(os.listdir(tmp_path / "runs")) == ["a_b_c_NOW", "a_b_c_NOW_2"]


def test_a_newer_format_is_refused(world, flags):
    interrupt(world, flags, 1)
    manifest = Path(flags["run_dir"]) / "checkpoints" / "step_00001" / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="newer grpo-train"):
        train(world, flags)


def test_a_fork_onto_new_data_keeps_the_optimiser_and_begins_its_own_epochs(world, flags, tmp_path):
    flags |= {"partial_rollouts": True, "num_prompt_epoch": 1, "max_steps": None, "save_steps": 1, "save_ckpt": True}
    train(world, flags)
    harder = write_problems(tmp_path / "harder.jsonl", 12, start=100)
    with pytest.raises(UserError, match="--resume_dir"):
        train(world, flags, prompt_data=harder)
    fork = flags | {"prompt_data": harder, "resume_dir": flags["run_dir"]}
    train(world, fork, run_dir=tmp_path / "whole")
    interrupt(world, fork | {"run_dir": tmp_path / "broken"}, 3)
    train(world, fork, run_dir=tmp_path / "broken")
    assert_same_run(tmp_path / "whole", tmp_path / "broken")
    rows = [row for path in (tmp_path / "whole" / "rollouts").iterdir() for row in read_jsonl(path)]
    assert all(int(row["question"].partition("+")[0]) >= 100 for row in rows)
    manifest = json.loads((tmp_path / "whole" / "checkpoints" / "step_00005" / "checkpoint.json").read_text())
    assert manifest["optimisers"]["policy"]["adam_steps"] == 5 * resolve(flags).updates_per_step


def test_a_fork_does_not_validate_on_problems_that_were_trained_on(world, flags, tmp_path):
    flags |= {"val_size": 2, "rollout_batch_size": 2, "max_steps": 3}
    train(world, flags)
    held_out = {row["problem"] for row in read_jsonl(Path(flags["run_dir"], "validation.jsonl"))}
    rows = [json.dumps(row) for row in read_jsonl(flags["prompt_data"]) if row["problem"] not in held_out]
    (tmp_path / "again.jsonl").write_text("\n".join(rows))
    with pytest.raises(UserError, match="would hold out 2 problems"):
        train(
            world,
            flags,
            prompt_data=tmp_path / "again.jsonl",
            resume_dir=flags["run_dir"],
            run_dir=tmp_path / "fork",
            max_steps=5,
        )
