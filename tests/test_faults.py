"""Resuming compares contents, growth is bounded, and odd input gets a message."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
from families import rewrite_weights
from harness import Command, arguments, compare_with_naive, metrics_of, on_two_ranks, read_jsonl, train
from test_resume import interrupt
from tiny import REWARDS, ROOT, make_groups, write_problems

from grpocli import cli
from grpocli.answers.grader import Grader
from grpocli.config.resolve import resolve
from grpocli.errors import UserError
from grpocli.objective.surrogates import SURROGATES, Surrogate, reinforce
from grpocli.prompts import sources, textfiles
from grpocli.prompts.arrow import HubDatasets
from grpocli.prompts.columns import ColumnSpec
from grpocli.records import Reason
from grpocli.reward.process import names_a_model
from grpocli.run import open_run

PLUGIN = "def reward(completions, level, **_):\n    return [len(text) * n for text, n in zip(completions, level)]\n"


def write_rows(path, **columns):
    rows = [{"problem": f"{n}+1=", "answer": str(n + 1), "level": 1, "note": ""} | columns for n in range(8)]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def own_files(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(flags["pretrain"], "model")
    Path("template.txt").write_text("{question}")
    Path("plugin.py").write_text(PLUGIN)
    write_rows("sums.jsonl")
    files = {"pretrain": "model", "prompt_template": "template.txt", "prompt_data": "sums.jsonl"}
    return flags | files | {"reward_fn": "plugin.py:reward", "lora_rank": 2, "save_ckpt": True}


@pytest.mark.parametrize(
    ("edit", "message", "may_fork"),
    [
        (lambda: Path("template.txt").write_text("a{question}"), "text of --prompt_template", False),
        (lambda: Path("plugin.py").write_text(PLUGIN.replace("* n", "+ n")), "file in --reward_fn", True),
        (lambda: write_rows("sums.jsonl", level=2), "a column that it reads", True),
        (lambda: rewrite_weights("model", lambda state: {k: v * 2 for k, v in state.items()}), "in --pretrain", False),
    ],
)
def test_resuming_compares_contents(world, own_files, edit, message, may_fork):
    train(world, own_files, max_steps=1)
    edit()
    with pytest.raises(UserError, match=f"different experiment: .*{message}.* has changed"):
        train(world, own_files)
    fork = {"resume_dir": own_files["run_dir"], "run_dir": "fork"}
    if may_fork:
        train(world, own_files, **fork)
    else:
        with pytest.raises(UserError, match=message):
            train(world, own_files, **fork)


def test_other_spellings_and_unread_columns_are_the_same_experiment(world, own_files, tmp_path, monkeypatch):
    train(world, own_files, max_steps=1)
    write_rows("sums.jsonl", note="nobody reads this")
    monkeypatch.setenv("HOME", str(tmp_path))
    respelt = {"pretrain": "~/model", "prompt_data": "./sums.jsonl", "reward_fn": "./plugin.py:reward"}
    train(world, own_files | respelt, prompt_template=tmp_path / "template.txt")
    assert [each["step"] for each in metrics_of(own_files["run_dir"])] == [1, 2]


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


def holdings(world, flags):
    with open_run(resolve(flags), world) as run:
        run._wake_and_report()
        responses = [each for group in run._collect().rollout.groups for each in group.responses]
    return world.gather(
        (sum(each.completion.whole is not None for each in responses), any(each.text for each in responses))
    )


def test_a_rank_holds_its_own_tokens_and_only_rank_0_the_text(flags):
    assert on_two_ranks(holdings, flags) == [(8, True), (8, False)]


def test_the_plan_estimates_the_hosts_memory_and_the_disk(flags, capsys):
    words = arguments(flags | {"pretrain": "someone/model-7B", "print_plan": True, "bf16": True, "max_steps": 100})
    with pytest.raises(SystemExit, match="0"):
        cli.main([*words, "--save_steps=10", "--save_ckpt", "--max_save_num=2", "--checkpoint_minutes=0"])
    plan = capsys.readouterr().out
    assert "Host memory" in plan
    assert f"models {2 * 14e9 / 2**30:.1f}, checkpoints {3 * 84e9 / 2**30:.1f}" in plan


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


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prompt_template": "Solve: {question} " + "x" * 300}, "Put the template itself in a file"),
        ({"pretrain": "/" + "x" * 300}, "no such folder"),
        ({"epsilon": 1e308}, "--epsilon must be at most"),
        ({"lora_rank": 100_000_000}, "--lora_rank must be at most"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_outsized_flags(world, flags, changes, message):
    with pytest.raises(UserError, match=message):
        train(world, flags | changes)


def test_a_very_deep_column_drops_its_row(world, flags, capsys):
    with open(flags["prompt_data"], "a") as file:
        file.write('{"problem": "9+9=", "answer": "18", "deep": ' + '{"a": ' * 900 + "1" + "}" * 901 + "\n")
    try:
        train(world, flags, max_steps=1)
    except UserError as refusal:  # the JSON parser's own limit depends on the depth of the stack
        assert "line 9" in str(refusal)
    else:
        is_too_deep = sys.version_info < (3, 12)  # later, C code has a higher limit of its own
        assert ("row 9 (nested too deeply)" if is_too_deep else "9 used") in capsys.readouterr().out


def rows_of(path):
    spec = ColumnSpec("", None, ("problem",))
    return sources.open_source(str(path), sources.Reading(spec, spec, None, HubDatasets()))[""]


def test_a_gzip_that_is_damaged_in_the_middle(tmp_path):
    data = bytearray(gzip.compress(Path(write_problems(tmp_path / "plain.jsonl", 5000)).read_bytes()))
    data[20:60] = b"\xff" * 40
    (tmp_path / "rows.jsonl.gz").write_bytes(data)
    with pytest.raises(UserError, match="Cannot read"):
        list(rows_of(tmp_path / "rows.jsonl.gz"))


def test_a_gzip_that_expands_to_64_gib_is_refused_early(tmp_path):
    (tmp_path / "bomb.jsonl.gz").write_bytes(gzip.compress(b"\n" * 2**24) * 2**12)
    with pytest.raises(UserError, match="expands beyond"):
        list(rows_of(tmp_path / "bomb.jsonl.gz"))


def test_a_large_json_list_is_parsed_a_row_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(textfiles, "_MAX_VALUES_AT_ONCE", 1000)
    monkeypatch.setattr(textfiles, "MAX_ROW_CHARACTERS", 1000)
    monkeypatch.setattr(textfiles, "MAX_DOCUMENT_CHARACTERS", 2**21)
    rows = [{"problem": n} for n in range(50_000)]
    (path := tmp_path / "rows.json").write_text(json.dumps(rows))
    tracemalloc.start()
    assert all(row == expected for (_, row), expected in zip(rows_of(path), rows, strict=True))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * path.stat().st_size
    path.write_text(json.dumps({"train": rows}))
    with pytest.raises(UserError, match="Save it as JSON Lines"):
        rows_of(path)


def fill_the_temporary_folder():
    tempfile.TemporaryFile = lambda: open("/dev/full", "r+b")  # noqa: SIM115


def test_a_full_temporary_folder(flags, tmp_path):
    command = Command(flags, tmp_path / "log", prepare=fill_the_temporary_folder)
    assert command.wait() == 1
    assert "TMPDIR" in command.output
    assert "Traceback" not in command.output


def test_a_plugins_exception_cannot_drive_the_terminal(flags, tmp_path):
    command = Command(flags | {"reward_fn": f"{REWARDS}:raises_an_escape"}, tmp_path / "log")
    assert command.wait() == 1
    assert "\\x1b[2J" in command.output
    assert "\x1b" not in command.output


def test_the_overlap_counts_only_rows_that_are_used(world, flags, tmp_path, capsys):
    held = Path(write_problems(tmp_path / "held.jsonl", 7))
    held.write_text(held.read_text() + '{"problem": "7+0=", "answer": "\\ud800"}\n')
    train(world, flags, eval_data=held, max_steps=1, reward_fn="math")
    assert "7 of its 7 questions" in capsys.readouterr().out


@pytest.mark.slow
def test_a_killed_graders_failure_is_not_remembered_and_a_long_timeout_works():
    with Grader(cpu_seconds=1e6) as grader:
        assert grader.grade("\\boxed{a+a}", ("2a",)).correct
        (child,) = psutil.Process(grader._pool._workers[0].process.pid).children()
        child.send_signal(signal.SIGKILL)
        assert grader.grade("\\boxed{b+b}", ("2b",)).reason is Reason.ERROR
        grader.close()
        grader._pool = Grader()._pool
        assert grader.grade("\\boxed{b+b}", ("2b",)).correct


@pytest.mark.parametrize(
    ("source", "is_model"),
    [
        ("~/.pyenv/models/prm", True),
        ("org/prm.python", True),
        ("a.py:f", False),
        ("a.py", False),
        ("arithmetic", False),
    ],
)
def test_a_reward_model_is_told_from_a_plugin(source, is_model):
    assert names_a_model(source) == is_model


def test_outcomes_that_weigh_nothing_are_no_signal(world, flags, capsys):
    train(world, flags, outcome_weight=0, process_reward="arithmetic", max_steps=1, dynamic_sampling="filter")
    assert "No learning signal" in capsys.readouterr().out
    assert metrics_of(flags["run_dir"])[0]["dyn/n_kept"] == 0


def test_a_surrogates_own_metrics_are_logged(world, flags, monkeypatch):
    def with_a_metric(inputs):
        return replace(reinforce(inputs), metrics={"doubled_ratio": 2 * inputs.ratio})

    monkeypatch.setitem(SURROGATES, "reinforce", Surrogate(with_a_metric, ""))
    train(world, flags, surrogate="reinforce", max_steps=1)
    assert metrics_of(flags["run_dir"])[0]["train/doubled_ratio"] == 2


@pytest.mark.parametrize("preset", ["drgrpo", "gspo"])
def test_masked_tokens_are_only_context(world, models, preset):
    def masked(response):
        mask = np.arange(response.completion.length) % 3 != 1
        return replace(response, completion=replace(response.completion, loss_mask=mask))

    groups = [replace(group, responses=tuple(map(masked, group.responses))) for group in make_groups()]
    flags = {"preset": preset, "num_samples": 4, "num_ppo_epochs": 2, "steps_per_generation": 1, "learning_rate": 1e-5}
    assert compare_with_naive(world, groups, pretrain=models(), **flags)[0] < 1e-4


@pytest.mark.slow
def test_at_dapos_size_a_rank_holds_under_half_a_gigabyte():
    done = subprocess.run([sys.executable, ROOT / "benchmarks" / "rollout_memory.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.partition("peaks at ")[2].split()[0]) < 0.5
