"""What a run folder keeps, and how its files are written."""

import os
from pathlib import Path

import pytest
from harness import interrupt, metrics_of, read_jsonl, train


@pytest.mark.parametrize(("keep", "kept"), [(2, [2, 3]), (0, [])])
def test_only_the_last_dumps_are_kept(world, flags, keep, kept):
    train(world, flags, keep_rollouts=keep, max_steps=3)
    assert sorted(Path(flags["run_dir"]).glob("rollouts/*")) == [
        Path(flags["run_dir"], "rollouts", f"step_{step:05d}.jsonl") for step in kept
    ]


def test_dumps_name_each_problem_alike_in_every_epoch_and_run(world, flags, tmp_path):
    train(world, flags, max_steps=3)
    train(world, flags, seed=1, run_dir=tmp_path / "other")
    rows = [row for path in tmp_path.glob("*/rollouts/*") for row in read_jsonl(path)]
    assert len({(row["prompt"], row["problem_id"]) for row in rows}) == len({row["problem_id"] for row in rows}) == 8
    assert {row["source"] for row in rows} == {flags["prompt_data"]}


def test_a_saved_model_that_is_a_link_is_pruned_as_a_link(world, flags, tmp_path):
    flags |= {"save_steps": 1, "max_save_num": 1, "max_steps": 3}
    interrupt(world, flags, 1)
    first = Path(flags["run_dir"]) / "saved_models" / "step_00001"
    first.symlink_to(first.rename(tmp_path / "kept"))
    train(world, flags)
    assert os.listdir(first.parent) == ["step_00003"]
    assert (tmp_path / "kept" / "model.safetensors").exists()


def test_a_torn_line_in_the_middle_of_the_metrics(world, flags, capsys):
    interrupt(world, flags | {"max_steps": 3}, 2)
    path = Path(flags["run_dir"]) / "metrics.jsonl"
    path.write_bytes(torn := b'{"step": 0, "a\xff}\n' + path.read_bytes())
    train(world, flags, max_steps=3)
    assert "1 torn line" in capsys.readouterr().out
    assert [each["step"] for each in metrics_of(flags["run_dir"])] == [1, 2, 3]
    assert (path.parent / "attempts" / "001" / "metrics.jsonl").read_bytes() == torn


def test_saved_files_follow_the_umask(world, flags):
    before = os.umask(0o027)
    try:
        train(world, flags, lora_rank=2, save_ckpt=True, max_steps=1)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in Path(flags["run_dir"]).rglob("*") if path.is_file()} == {0o640}
