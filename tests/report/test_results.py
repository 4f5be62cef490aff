"""What a run reports as its result, and what a comparison takes its difference on."""

import json
import re
import shutil

import pytest
from harness import metrics_of, train
from reciters import write_reciter

from grpocli.commands.compare import compare
from grpocli.config.resolve import resolve
from grpocli.report.charts import Reading, chart

MODEL = {"pretrain": "m", "prompt_data": "d"}


@pytest.fixture(scope="module")
def runs(world, tmp_path_factory):
    """A model that always boxes 7, trained on sums of which none or all are 7, and evaluated on other such files."""
    folder = tmp_path_factory.mktemp("results")
    write_reciter(folder / "model", ["\\boxed{7}", "<|endoftext|>"])
    files = {"eights": [8] * 6, "sevens": [7] * 6, "half": [7, 8], "all": [7, 7], "other/half": [8, 8]}
    for at, (name, sums) in enumerate(files.items()):
        rows = [{"problem": f"{at}.{n}?", "answer": each} for n, each in enumerate(sums)]
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {"pretrain": "model", "device": "cpu", "rollout_batch_size": 2, "generate_max_length": 4, "beta": 0}
    common |= {"max_steps": 1, "val_size": 2}
    unlike = common | {"prompt_data": "sevens.jsonl", "eval_data": "other/half.jsonl", "run_dir": "unlike"}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train(world, common, prompt_data="eights.jsonl", eval_data="half.jsonl", run_dir="first")
        train(world, common, prompt_data="sevens.jsonl", eval_data="half.jsonl,all.jsonl", run_dir="shared")
        train(world, unlike)
        train(world, unlike, max_steps=2, eval_steps=-1)
    return folder


def comparison(runs, capsys, *names):
    """Its warnings, and the last row's difference."""
    compare(resolve({"compare": ",".join(str(runs / name) for name in names), "compare_out": runs / "compare.html"}))
    *lines, last_row, _ = capsys.readouterr().out.splitlines()
    return " ".join(line for line in lines if line.startswith("Warning")), re.split(r"  +", last_row)[-1]


def test_the_average_is_of_the_benchmarks_and_not_of_validation(runs):
    last = metrics_of(runs / "shared")[-1]
    assert [last[f"eval/{name}/accuracy"] for name in ("half", "all", "validation", "average")] == [0.5, 1, 1, 0.75]


def test_the_best_model_on_validation_is_kept_unless_the_user_says_otherwise(runs):
    assert json.loads((runs / "first/best_model/best.json").read_text())["metric"] == "eval/validation/accuracy"
    for flags in ({"save_best": "None"}, {"eval_steps": -1}, {"eval_only": True}, {"val_size": None}):
        assert resolve(MODEL | {"val_size": 2} | flags).output.save_best is None


def test_runs_on_other_data_differ_on_the_benchmarks_that_they_share(runs, capsys):
    warning, difference = comparison(runs, capsys, "first", "shared")
    assert (difference, "only on half" in warning) == ("+0.0 on half", True)


def test_a_run_that_went_on_without_evaluating_is_still_known_to_have_had_other_problems(runs, capsys):
    shutil.copytree(runs / "unlike", runs / "pruned", ignore=shutil.ignore_patterns("eval_results"))
    for name in ("unlike", "pruned"):
        warning, difference = comparison(runs, capsys, "first", name)
        assert (difference, "has no difference" in warning) == ("-", True)


@pytest.mark.parametrize("values", [(1.5e-6, 1.6e-6), (-1.2345e-5, -1.2e-5), (1.00001, 1.00002), (0, 123456)])
def test_axis_labels_are_whole_and_distinct(values):
    drawn = chart("Gap", {"run": [Reading(10**5 * step, each, each, each) for step, each in enumerate(values)]})
    labels, (left, width) = [label for _, label in drawn.y_ticks], drawn.view
    assert len(set(labels)) == len(labels) > 1
    assert all(left <= 50 - 8.3 * len(label) for label in labels)  # DejaVu Sans, among the widest, at 13 px
    assert all(at + 8.3 * len(label) / 2 <= left + width for at, label in drawn.x_ticks)


@pytest.mark.parametrize(
    ("flags", "rate"),
    [
        ({"preset": "drgrpo", "lora_rank": 8}, 1e-5),
        ({"preset": "scalerl", "lora_rank": 8}, 5e-6),
        ({"preset": "drgrpo", "lora_rank": 8, "learning_rate": 1e-6}, 1e-6),
        ({"preset": "drgrpo"}, 1e-6),
        ({"lora_rank": 8}, 5e-7),
    ],
)
def test_a_presets_rate_is_ten_times_higher_for_adapters(flags, rate):
    assert resolve(MODEL | flags).optimiser.learning_rate == rate
