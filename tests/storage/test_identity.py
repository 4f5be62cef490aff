"""Results of different experiments, attempts and evaluations are never mixed up."""

import json
import re
import shlex
import shutil
import tracemalloc
from pathlib import Path

import pytest
from families import rewrite_weights
from harness import (
    claim,
    final_weights,
    largest_difference,
    metrics_of,
    read_jsonl,
    train,
)
from tiny import write_problems

from grpocli import cli
from grpocli.config.resolve import resolve
from grpocli.errors import AlreadyFinished, Interrupted, UserError
from grpocli.run import open_run

REWARD = "def reward(completions):\n    return [text.count('7') + len(text) / %d for text in completions]\n"


@pytest.fixture
def flags(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("reward.py").write_text(REWARD % 100)
    return flags | {"reward_fn": "reward.py:reward", "run_dir": Path(flags["run_dir"])}


def best_of(folder):
    return json.loads((folder / "best.json").read_text())


def test_an_abandoned_attempts_best_model_moves_aside_with_it(world, flags):
    flags |= {"val_size": 2, "eval_steps": 1, "eval_temperature": 1, "save_best": "score", "checkpoint_minutes": 0}
    train(world, flags, max_steps=5)
    folder, first = flags["run_dir"], best_of(flags["run_dir"] / "best_model")
    record = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(record | {"finished": False}))
    train(world, flags, max_steps=1)
    assert best_of(folder / "best_model")["step"] <= 1 < first["step"]
    assert best_of(folder / "attempts" / "001" / "best_model") == first


@pytest.mark.parametrize(
    ("metric", "changes", "begins_again"),
    [
        ("accuracy", {"eval_data": "a.jsonl,b.jsonl"}, True),
        ("a", {"eval_data": "a.jsonl,b.jsonl"}, False),
        ("a", {"eval_generate_max_length": 4}, True),
        ("a", {"max_eval": 1}, True),
        ("accuracy", {"eval_data": "./a.jsonl", "eval_steps": 2}, False),
    ],
    ids=str,
)
def test_only_like_evaluations_compete_for_best(world, flags, finished, tmp_path, metric, changes, begins_again):
    for name in "ab":
        write_problems(tmp_path / f"{name}.jsonl", 2, start=ord(name))
    flags |= {"eval_data": "a.jsonl", "save_best": metric}
    shutil.copytree(finished(flags | {"max_steps": 1}), flags["run_dir"])
    claim(world, flags | changes)
    assert (flags["run_dir"] / "best_model").exists() != begins_again
    assert (flags["run_dir"] / "best_model_1").exists() == begins_again


def evaluate_again(world, flags, **changes):
    train(world, {"eval_only": True, "pretrain": flags["run_dir"], "run_dir": "again", "device": "cpu"} | changes)
    return [metrics["step"] for metrics in metrics_of("again")]


def validation_rows(folder):
    rows = json.loads(max(Path(folder).glob("eval_results/*_validation.json")).read_text())
    return [(row["problem_id"], row["format_input"], row["reference"]) for row in rows]


@pytest.mark.parametrize("is_stored", [True, False], ids=["stored", "release 0.1"])
def test_validation_is_what_the_run_held_out_though_its_data_has_changed(world, flags, is_stored):
    train(world, flags, val_size=3, max_steps=1)
    write_problems(Path(flags["prompt_data"]), 60)
    Path(flags["prompt_data"] if is_stored else flags["run_dir"] / "validation.jsonl").unlink()
    evaluate_again(world, flags)
    assert validation_rows("again") == validation_rows(flags["run_dir"])
    with pytest.raises(UserError, match="Remove --val_size 5"):
        evaluate_again(world, flags, val_size=5, run_dir="more")


def test_validation_after_a_teacher_holds_no_trained_problem(world, flags, models):
    """A teacher trains on rows without a gold, which evaluating alone would drop before it held any out."""
    rows = [{"problem": f"{number}+1=", "answer": str(number + 1) if number % 2 else ""} for number in range(24)]
    Path(flags["prompt_data"]).write_text(json.dumps(rows))
    del flags["reward_fn"]
    train(world, flags, teacher=models(seed=1), val_size=8, max_steps=4)
    evaluate_again(world, flags)
    trained = {row["problem_id"] for path in flags["run_dir"].glob("rollouts/*") for row in read_jsonl(path)}
    assert trained.isdisjoint(problem for problem, *_ in validation_rows("again"))
    assert validation_rows("again") == validation_rows(flags["run_dir"])


def test_evaluating_into_the_same_folder_adds_the_new_steps(world, flags):
    flags |= {"eval_data": flags["prompt_data"], "max_eval": 2, "save_steps": 1}
    train(world, flags)
    assert evaluate_again(world, flags) == [1, 2]
    with pytest.raises(AlreadyFinished):
        evaluate_again(world, flags)
    train(world, flags, max_steps=5, max_save_num=4)
    with open_run(resolve({"eval_run": flags["run_dir"], "run_dir": "again", "device": "cpu"}), world) as run:
        report = run._report

        def report_and_prune(*arguments, **named):
            shutil.rmtree(flags["run_dir"] / "saved_models" / "step_00004", ignore_errors=True)
            report(*arguments, **named)

        run._report = report_and_prune
        run.execute()
    assert [metrics["step"] for metrics in metrics_of("again")] == [1, 2, 3, 5]
    assert not Path("again", "attempts").exists()


def compared(capsys):
    """Each arm's label and seeds."""
    capsys.readouterr()
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--compare", "runs/*"])
    lines = capsys.readouterr().out.splitlines()
    return [tuple(re.split(r"  +", line)[:2]) for line in lines[1:-1]]


def test_seeds_are_pooled_by_contents_and_origin(world, flags, capsys):
    train(world, flags, seed=1, run_dir="runs/a", save_ckpt=True, save_steps=1)
    train(world, flags, seed=2, run_dir="runs/b", reward_fn="./reward.py:reward")
    train(world, flags, seed=1, run_dir="runs/c", resume_dir="runs/a", resume_tag="step_00001")
    Path("reward.py").write_text(REWARD % 50)
    train(world, {"flags_from": "runs/a", "seed": 3, "run_dir": "runs/d"})
    assert "another experiment than runs/a, whatever the flags: a file in --reward_fn" in capsys.readouterr().out
    (fresh, seeds), (fork, _), (edited, _) = compared(capsys)
    assert seeds == "1, 2"
    assert "forked from step 1" in fork
    assert len({fresh, fork, edited}) == 3


def test_flags_from_repeats_a_fork_from_its_checkpoint(world, flags):
    train(world, flags, max_steps=1)
    train(world, flags, resume_dir=flags["run_dir"], run_dir="fork", learning_rate=1e-4)
    train(world, flags, run_dir="fork", learning_rate=1e-4, max_steps=3)
    train(world, {"flags_from": "fork", "run_dir": "again"})
    assert largest_difference(final_weights("fork"), final_weights("again")) == 0


def test_another_function_in_the_same_file_is_another_experiment(world, flags):
    Path("mine.py").write_text("".join(f"def {name}(groups):\n    return groups.rewards\n" for name in "fg"))
    train(world, flags, advantage="mine.py:f", max_steps=1)
    with pytest.raises(UserError, match="different experiment: --advantage"):
        train(world, flags, advantage="mine.py:g")


@pytest.mark.slow
def test_a_large_study_shows_every_arm_and_keeps_only_what_it_plots(world, flags, capsys):
    train(world, flags, max_steps=1)
    record = json.loads((flags["run_dir"] / "config.json").read_text())
    (metrics,) = metrics_of(flags["run_dir"])
    history = "".join(json.dumps(metrics | {"step": step}) + "\n" for step in range(1, 101))
    for arm in range(14):
        (folder := Path("runs", str(arm))).mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(record | {"flags": record["flags"] | {"beta": arm + 0.5}}))
        (folder / "metrics.jsonl").write_text(history)
    compared(capsys)
    tracemalloc.start()
    try:
        arms = compared(capsys)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    first_legend = re.search(r'<div class="legend">.*?</div>', Path("compare.html").read_text())[0]
    assert [label for label, _ in arms if label in first_legend] == [label for label, _ in arms]
    assert len(arms) == 14
    assert peak < 14 * len(history) * 2  # every metric of every run takes about four times their text


def test_the_printed_command_quotes_its_folder(world, flags):
    folder = Path("my $(runs)")
    with pytest.raises(Interrupted) as stop, open_run(resolve(flags | {"run_dir": folder}), world, lambda: True) as run:
        run.execute()
    assert shlex.split(str(stop.value).rpartition("--run_dir")[2]) == [str(folder)]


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
def test_resuming_compares_contents(world, own_files, finished, edit, message, may_fork):
    shutil.copytree(finished(own_files | {"max_steps": 1}), own_files["run_dir"])
    edit()
    with pytest.raises(UserError, match=f"different experiment: .*{message}.* has changed"):
        train(world, own_files)
    fork = {"resume_dir": own_files["run_dir"], "run_dir": "fork"}
    if may_fork:
        assert claim(world, own_files, **fork).checkpoint.step == 1
    else:
        with pytest.raises(UserError, match=message):
            train(world, own_files, **fork)


def test_other_spellings_and_unread_columns_are_the_same_experiment(world, own_files, finished, tmp_path, monkeypatch):
    shutil.copytree(finished(own_files | {"max_steps": 1}), own_files["run_dir"])
    write_rows("sums.jsonl", note="nobody reads this")
    monkeypatch.setenv("HOME", str(tmp_path))
    respelt = {"pretrain": "~/model", "prompt_data": "./sums.jsonl", "reward_fn": "./plugin.py:reward"}
    train(world, own_files | respelt, prompt_template=tmp_path / "template.txt")
    assert [each["step"] for each in metrics_of(own_files["run_dir"])] == [1, 2]
