"""Intervals, the paired test, votes, the validation split, the best model, and evaluating or repeating a run."""

import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from harness import final_weights, largest_difference, metrics_of, read_jsonl, train
from safetensors.torch import load_file
from sweep import sampled
from tiny import REWARDS, ROOT, write_problems

from grpocli.config.resolve import resolve
from grpocli.errors import UserError
from grpocli.records import Reason, Score
from grpocli.report.paired import paired_tests
from grpocli.rollout.evaluation import majority_score
from grpocli.uncertainty import accuracy_interval, mean_interval, paired_p_value


def pass_rates(rng, shape, spread):
    """With a mean of 0.3. A small `spread` makes most problems always or never solved."""
    return rng.beta(0.3 * spread, 0.7 * spread, shape)


@pytest.mark.parametrize("problems", sampled([30, 500], 30))
@pytest.mark.parametrize(("samples", "spread"), [(1, 1), (4, 0.3), (8, 1), (16, 4), (8, 1000)])
def test_the_interval_covers_the_truth_95_times_in_100(problems, samples, spread):
    rng = np.random.default_rng(0)
    trials = rng.binomial(samples, pass_rates(rng, (3000, problems), spread))
    covered = np.mean([low <= 0.3 <= high for low, high in (accuracy_interval(each, samples) for each in trials)])
    assert 0.93 <= covered <= 0.97


def test_the_interval_of_an_average_covers_too():
    trials = np.random.default_rng(0).random((3000, 530)) < 0.3

    def interval(row):
        bounds = [(accuracy_interval(part, 1), part.mean()) for part in (row[:30], row[30:])]
        return mean_interval([(low, mean, high) for (low, high), mean in bounds])

    assert 0.93 <= np.mean([low <= 0.3 <= high for low, high in map(interval, trials)]) <= 0.97


@pytest.mark.parametrize(("correct", "samples"), [([0] * 30, 1), ([8] * 30, 8), ([4] * 30, 8), ([1], 1)])
def test_the_interval_never_has_zero_width(correct, samples):
    low, high = accuracy_interval(correct, samples)
    assert 0 <= low <= np.mean(correct) / samples <= high <= 1
    assert high - low > 0.1


@pytest.mark.parametrize(("problems", "samples"), [(30, 1), (500, 1), (30, 8), (200, 4)])
def test_the_paired_test_seldom_rejects_a_true_null_and_finds_a_real_change(problems, samples):
    rng = np.random.default_rng(0)
    rates = pass_rates(rng, (1500, problems), 1)

    def rejected(after):
        changes = rng.binomial(samples, after) - rng.binomial(samples, rates[: len(after)])
        return np.mean([paired_p_value(each.tolist()) <= 0.05 for each in changes])

    assert rejected(rates) <= 0.06
    assert rejected(0.6 + 0.4 * rates[:100]) > 0.8


def test_six_better_and_two_worse_is_within_chance(tmp_path):
    (tmp_path / "eval_results").mkdir()
    for step, right in ((0, range(2)), (9, range(2, 8))):
        rows = [{"input": str(n), "reasons": ["correct" if n in right else "wrong"]} for n in range(96)]
        (tmp_path / "eval_results" / f"{step}_a.json").write_text(json.dumps(rows))
    history = [{"step": step, "eval/a/accuracy": 0, "eval/average/accuracy": 0} for step in (0, 9)]
    assert paired_tests(tmp_path, history) == {"a": "6 better, 2 worse; p = 0.29, within chance"}
    assert paired_p_value([1] * 6 + [-1] * 2) == 2 * sum(math.comb(8, k) for k in range(3)) / 2**8


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["0.5", r"\frac12", "3", "3", "1/2"], 1),
        (["0.5", "0.5", "3", "3.0", r"\frac62"], 0),
        (["0.5", "3"], 0.5),
        (["0.5", None, None], 1),
        ([None], 0),
    ],
)
def test_votes_are_merged_by_the_graders_equivalence(grader, answers, expected):
    verdicts = [grader.grade(f"\\boxed{{{each}}}" if each else "", ("1/2",)) for each in answers]
    assert majority_score([Score(each.reason, each.extracted, 0, 0) for each in verdicts], grader.same) == expected
    assert (verdicts[0].reason is Reason.CORRECT) == (answers[0] == "0.5")


def evaluated(run_dir, name):
    return json.loads((Path(run_dir) / "eval_results" / name).read_text())


def test_validation_is_the_same_for_every_seed_and_order_and_leaves_no_repeat(world, flags, tmp_path):
    lines = Path(write_problems(tmp_path / "train.jsonl", 12)).read_text().splitlines(keepends=True)
    held = []
    for seed, rows, size in ((1, lines * 2, 3), (2, lines[::-1], 0.25)):
        Path(flags["prompt_data"]).write_text("".join(rows))
        train(world, flags, val_size=size, seed=seed, max_steps=5, run_dir=(folder := tmp_path / str(seed)))
        results = evaluated(folder, "0_validation.json")
        held.append(sorted(row["problem_id"] for row in results))
        trained = {row["problem_id"] for path in folder.glob("rollouts/*") for row in read_jsonl(path)}
        assert (len(trained), trained & set(held[-1]), len(results[0]["extracted"])) == (9, set(), 1)
    assert held[0] == held[1]


def test_the_best_model_is_kept_while_its_step_is_pruned(world, flags, tmp_path):
    flags |= {"val_size": 2, "eval_steps": 1, "eval_temperature": 1, "save_steps": 1, "max_steps": 6, "save_ckpt": True}
    train(world, flags, max_save_num=9, run_dir=tmp_path / "all")
    flags |= {"save_best": "validation/score", "max_save_num": 1, "reward_fn": f"{REWARDS}:sevens"}
    train(world, flags, max_steps=3)
    train(world, flags)
    best = max(metrics_of(flags["run_dir"]), key=lambda each: each["eval/validation/score"])
    folder = Path(flags["run_dir"]) / "best_model"
    assert json.loads((folder / "best.json").read_text())["step"] == best["step"] > 0
    expected = load_file(tmp_path / "all" / "saved_models" / f"step_{best['step']:05d}" / "model.safetensors")
    assert largest_difference(load_file(folder / "model.safetensors"), expected) == 0
    assert f"At step {best['step']}" in (folder / "README.md").read_text()


def test_evaluating_a_run_folder_repeats_its_own_evaluations(world, flags, tmp_path):
    (template := tmp_path / "template.txt").write_text("abc {question}")
    flags |= {"val_size": 3, "eval_steps": 2, "save_steps": 2, "max_steps": 4, "answer_format": "last_number"}
    train(world, flags, prompt_template=template, stop="7", save_best=None)
    train(world, {"eval_only": True, "pretrain": flags["run_dir"], "run_dir": tmp_path / "again", "device": "cpu"})
    assert [each["step"] for each in metrics_of(tmp_path / "again")] == [2, 4]
    for name in ("2_validation.json", "4_validation.json"):
        ours, theirs = (
            [row | {"generator": 0} for row in evaluated(each, name)] for each in (tmp_path / "again", flags["run_dir"])
        )
        assert ours == theirs
    assert evaluated(tmp_path / "again", "4_validation.json")[0]["generator"].endswith("step_00004")


def test_one_saved_model_is_evaluated_under_the_prompt_that_it_was_trained_with(world, flags, tmp_path):
    (template := tmp_path / "template.txt").write_text("abc {question}")
    train(world, flags, prompt_template=template, stop="7", answer_format="last_number", max_steps=1)
    model = Path(flags["run_dir"], "saved_models", "step_00001")
    evaluation = {"eval_only": True, "pretrain": model, "eval_data": flags["prompt_data"]}
    trained = {"prompt_template": str(template), "stop": "7", "answer_format": "last_number"}
    assert (trained | {"reward_fn": ()}).items() <= resolve(evaluation).values().items()
    assert resolve(evaluation | {"answer_format": "hashes"}).reward.answer_format == "hashes"
    assert resolve(evaluation | {"prompt_template": "plain"}).rollout.stop is None


def test_flags_from_repeats_a_run_with_its_drawn_seed(world, flags, tmp_path):
    train(world, flags, rnd_seed=True, critic_type="grpo", train_batch_size=8)
    train(world, {"flags_from": flags["run_dir"], "run_dir": tmp_path / "again"})
    assert largest_difference(final_weights(flags["run_dir"]), final_weights(tmp_path / "again")) == 0
    values = resolve({"flags_from": flags["run_dir"], "preset": "gspo", "seed": 5, "max_steps": 9}).values()
    expected = {"steps_per_generation": 4, "seed": 5, "rnd_seed": False, "max_steps": 9, "run_dir": None}
    assert expected.items() <= values.items()


def test_flags_from_reads_the_first_releases_record():
    folder = ROOT / "tests" / "format_v1" / "run"
    stored = json.loads((folder / "config.json").read_text())["flags"]
    values = json.loads(json.dumps(resolve({"flags_from": folder}).values()))
    worked_out = {"run_dir", "sampler", "bf16", "device", "eval_generate_max_length"}
    assert {name for name in stored.keys() & values if stored[name] != values[name]} <= worked_out


def test_each_source_gets_its_share_of_every_batch_and_its_own_reward(world, flags, tmp_path):
    sources = f"{write_problems(tmp_path / 'small.jsonl', 3)},{write_problems(tmp_path / 'large.jsonl', 40, start=3)}"
    train(world, flags, prompt_data=sources, data_weights="3,1", rollout_batch_size=12, num_samples=2, max_steps=5)
    small = Counter()
    for metrics, path in zip(
        metrics_of(flags["run_dir"]), sorted(Path(flags["run_dir"]).glob("rollouts/*")), strict=True
    ):
        rows = [row for row in read_jsonl(path) if row["source"].endswith("small.jsonl")]
        assert 16 <= len(rows) <= 20
        assert metrics["source/small/rewards"] == pytest.approx(np.mean([row["reward"] for row in rows]))
        small.update(row["problem_id"] for row in rows[::2])
    assert max(small.values()) - min(small.values()) <= 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"val_size": 8}, "leaves none"),
        ({"val_size": 2.5}, "neither a count nor a share"),
        ({"save_best": "accuracy"}, "this run has none"),
        ({"save_best": "aime", "val_size": 2}, "one of validation, average"),
        ({"data_weights": "1,2"}, "each of the 1 sources"),
        ({"accuracy_from": "judge"}, "choose among math, sevens"),
        ({"flags_from": "nothing"}, "no run folder"),
    ],
    ids=str,
)
def test_refusals(world, flags, changes, message):
    with pytest.raises(UserError, match=message):
        train(world, flags | changes)
    assert not list(Path(flags["run_dir"]).glob("[!.]*"))
