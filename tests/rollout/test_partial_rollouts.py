"""Carrying responses over and choosing prompts, with the real sampler and learner."""

import json
import math
from pathlib import Path
from statistics import fmean
from unittest import mock

import naive
import numpy as np
import pytest
from harness import (
    assert_same_run,
    final_weights,
    largest_difference,
    metrics_of,
    on_two_ranks,
    read_jsonl,
    record_updates,
    relative_error,
    train,
    watch_rollouts,
)
from sweep import sampled
from tiny import REWARDS, RL_PRESETS, TOKENS, write_problems

from grpocli.config.hardware import settle
from grpocli.config.resolve import resolve
from grpocli.errors import RunError, UserError
from grpocli.model.weights import Weights
from grpocli.rollout import balance
from grpocli.run import open_run


@pytest.fixture
def flags(flags):
    """The tiny model ends a response at about one token in 16."""
    carrying = {"partial_rollouts": True, "max_staleness": 8}
    return flags | carrying | {"generate_max_length": 64, "max_steps": 4, "learning_rate": 1e-3}


def rows_of(run_dir):
    return [row for path in sorted(Path(run_dir).glob("rollouts/*.jsonl")) for row in read_jsonl(path)]


@pytest.mark.parametrize("changes", [{}, {"preset": "gspo", "steps_per_generation": 1}])
def test_each_token_keeps_its_own_q_and_the_gradient_is_the_naive_one(world, flags, changes):
    config = resolve(flags | changes | {"adam_beta_1": 0, "max_norm": 0, "learning_rate": 1e-2, "temperature": 0.8})
    with open_run(config, world) as run:
        rollouts = watch_rollouts(run)
        snapshots, gradients = record_updates(run.learner)
        run.execute()
    model = naive.load(flags["pretrain"])
    responses = [(group.prompt, each.trajectory) for group in rollouts[-1] for each in group.responses]
    assert any(len(set(trajectory.policy_versions)) > 1 for _, trajectory in responses)
    for step, snapshot in enumerate(snapshots):
        for name, parameter in model.named_parameters():
            parameter.data = snapshot[f"policy/model.{name}"]
        for prompt, trajectory in responses:
            expected = naive.logprobs(model, prompt.token_ids.tolist(), trajectory.token_ids.tolist(), 0.8).detach()
            drawn_then = np.array(trajectory.policy_versions) == step
            assert np.array(trajectory.logprobs)[drawn_then] == pytest.approx(expected.numpy()[drawn_then], abs=1e-4)
    ((expected, _),) = naive.gradients(config.values(), rollouts[-1], [range(16)], snapshots[-1:])
    assert relative_error(gradients[-1], expected) < 1e-4
    ((uncorrected, _),) = naive.gradients(config.values() | {"tis_c": None}, rollouts[-1], [range(16)], snapshots[-1:])
    assert relative_error(gradients[-1], uncorrected) > 0.05


@pytest.mark.slow
def test_with_frozen_weights_the_same_lengths_and_rewards_are_trained_on(world, flags, tmp_path):
    flags |= {"learning_rate": 0, "rollout_batch_size": 8, "num_samples": 8, "max_steps": 24, "max_staleness": 3}
    train(world, flags)
    train(world, flags, partial_rollouts=False, run_dir=tmp_path / "plain", seed=1)
    carried, plain = rows_of(flags["run_dir"]), rows_of(tmp_path / "plain")
    assert len(carried) == len(plain) == 24 * 64
    for column in ("tokens", "reward"):
        ours, theirs = (np.sort([row[column] for row in rows]) for rows in (carried, plain))
        assert abs(fmean(ours) - fmean(theirs)) < 3 * theirs.std() * math.sqrt(2 / len(ours))
        gap = np.abs(np.searchsorted(ours, theirs, "right") - np.searchsorted(theirs, theirs, "right")).max()
        assert gap / len(ours) < 1.63 * math.sqrt(2 / len(ours))  # Kolmogorov and Smirnov's 1% level
    steps = metrics_of(flags["run_dir"])
    assert fmean(each.get("perf/sampler_occupancy", 0) for each in steps) > 0.65
    assert max(each["rollout/max_staleness"] for each in steps) == 3
    assert max(each["train/sampler_learner_logprob_gap_max"] for each in steps) < 1e-4
    assert {each["rollout/frac_stale_tokens"] for each in metrics_of(tmp_path / "plain")} == {0}


def test_a_stop_string_spans_a_pause(world, flags):
    stops = [f"{first}{second}" for first in "0123456789" for second in "abc"]
    with open_run(resolve(flags | {"stop": json.dumps(stops), "max_steps": 16, "learning_rate": 0}), world) as run:
        rollouts = watch_rollouts(run)
        run.execute()
    responses = [each for groups in rollouts for group in groups for each in group.responses]
    responses = [each for each in responses if max(each.trajectory.token_ids) < len(TOKENS)]  # others have no text
    assert not any(stop in each.text[:-1] for each in responses for stop in stops)
    stopped = [each.trajectory for each in responses if each.text.endswith(tuple(stops))]
    assert any(each.policy_versions[-1] != each.policy_versions[-2] and not each.truncated for each in stopped)


@pytest.mark.slow
@pytest.mark.parametrize("preset", sampled(RL_PRESETS, "dapo", "gspo", "ppo"))
def test_every_preset_trains_with_evaluation_in_between(world, flags, tmp_path, preset):
    held = write_problems(tmp_path / "held.jsonl", 2, start=50)
    flags |= {"preset": preset, "eval_data": held, "eval_steps": 1, "max_steps": 3, "rollout_batch_size": 8}
    flags |= {"teacher": flags["pretrain"] if preset == "distill" else None}
    train(world, flags)
    train(world, flags, eval_steps=-1, run_dir=tmp_path / "unevaluated")
    assert largest_difference(final_weights(flags["run_dir"]), final_weights(tmp_path / "unevaluated")) == 0
    assert metrics_of(flags["run_dir"])[-1]["rollout/frac_stale_tokens"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "cache"), [("llama", 1e-4), ("hybrid", None)])
def test_a_sampler_that_cannot_hold_every_response_says_so_and_resumes_exactly(
    world, flags, models, tmp_path, capsys, kind, cache
):
    flags |= {"pretrain": models(kind), "sampler_cache_gib": cache, "save_ckpt": True}
    train(world, flags, run_dir=tmp_path / "unbroken")
    assert capsys.readouterr().out.count("cannot hold every response in flight") == 1
    train(world, flags, max_steps=2)
    train(world, flags)
    assert_same_run(tmp_path / "unbroken", flags["run_dir"])


def train_and_count_moves(world, flags, **changes):
    """Responses move whenever the ranks' caches differ."""
    rebalance, moved = balance.rebalance, []

    def counted(trajectories, *arguments):
        held = rebalance(trajectories, *arguments)
        moved.extend({each.key for each in held} - {each.key for each in trajectories})
        return held

    with mock.patch.object(balance, "WORTH_MOVING", 0), mock.patch.object(balance, "rebalance", counted):
        train(world, flags, **changes)
    return sum(world.gather(len(moved)))


@pytest.mark.slow
def test_a_checkpoint_with_responses_in_flight_moves_between_one_and_two_ranks(world, flags, tmp_path):
    flags |= {"save_ckpt": True, "prompt_selection": "history", "reward_fn": f"{REWARDS}:has_seven"}
    train(world, flags, max_steps=6, run_dir=tmp_path / "unbroken")
    train(world, flags, max_steps=2)
    assert on_two_ranks(train_and_count_moves, flags, max_steps=4) > 0
    train(world, flags, max_steps=6)
    assert all(each["rollout/groups_in_flight"] for each in metrics_of(flags["run_dir"]))
    assert rows_of(flags["run_dir"]) == rows_of(tmp_path / "unbroken")
    assert largest_difference(final_weights(flags["run_dir"]), final_weights(tmp_path / "unbroken")) < 1e-4


@pytest.mark.slow
def test_a_run_that_moves_responses_resumes_exactly(flags, tmp_path):
    flags |= {"save_ckpt": True, "dynamic_sampling": "refill", "reward_fn": f"{REWARDS}:has_seven"}
    moves = on_two_ranks(train_and_count_moves, flags, run_dir=tmp_path / "unbroken")
    before = on_two_ranks(train_and_count_moves, flags, max_steps=2)
    assert on_two_ranks(train_and_count_moves, flags) == moves - before > 0
    assert_same_run(tmp_path / "unbroken", flags["run_dir"])


def test_a_fork_with_other_sampling_flags_drops_what_is_in_flight(world, flags, tmp_path, capsys):
    train(world, flags, max_steps=2, save_ckpt=True)
    train(world, flags, resume_dir=flags["run_dir"], run_dir=tmp_path / "fork", num_samples=2)
    assert "in flight are dropped, since --num_samples has changed" in capsys.readouterr().out
    assert metrics_of(tmp_path / "fork")[-2]["rollout/max_staleness"] == 0


def test_leaving_out_the_weight_sync_trips_the_guard(world, flags, monkeypatch):
    monkeypatch.setattr(Weights, "copy_into", lambda *_: None)
    with pytest.raises(RunError, match="stale or spoiled"):
        train(world, flags, zero_stage=3, learning_rate=1e-2)
    assert len(metrics_of(flags["run_dir"])) == 1


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"tis_c": None}, "uncorrected"),
        ({"sync_params_every": 2}, "past --max_staleness"),
        ({"sampler": "vllm", "top_p": 0.9, "print_plan": True}, "renormalises"),
        ({"preset": "ppo", "num_samples": 1, "prompt_selection": "history"}, "skip every prompt"),
    ],
)
def test_what_cannot_be_right_is_refused(flags, changes, reason):
    with pytest.raises(UserError, match=reason):
        settle(resolve(flags | changes), "cpu", 1)


def test_waste_is_pointed_out_once_with_its_flag(world, flags, capsys):
    train(world, flags, partial_rollouts=False, max_steps=5, reward_fn=f"{REWARDS}:first_problem_only")
    output = capsys.readouterr().out
    assert (output.count("Add --fast"), output.count("--dynamic_sampling refill")) == (1, 1)


def test_problems_jsonl_holds_each_problems_record_and_can_be_trained_on(world, flags, tmp_path):
    first, second = tmp_path / "first.jsonl", tmp_path / "second.csv"
    rows = [{"question": f"{n}+1=", "label": n + 1, "source": "mine"} for n in (1, 2, 2)]
    first.write_text("".join(json.dumps(row) + "\n" for row in rows))
    second.write_text("Prompt,Target,level\n3+1=,4,easy\n4+1=,5,hard\n")
    flags |= {"prompt_data": f"{first},{second}", "reward_fn": f"{REWARDS}:has_seven", "partial_rollouts": False}
    train(world, flags, max_steps=3, accuracy_from="has_seven")
    written = read_jsonl(path := Path(flags["run_dir"]) / "problems.jsonl")
    assert [(row["source"], row.get("original_source"), row.get("level")) for row in written] == [
        *[(str(first), "mine", None)] * 2,
        (str(second), None, "easy"),
        (str(second), None, "hard"),
    ]
    for problem in written:
        rewards = [row["reward"] for row in rows_of(flags["run_dir"]) if row["problem_id"] == problem["problem_id"]]
        assert (problem["visits"], problem["pass_rate"]) == (len(rewards) / 4, pytest.approx(fmean(rewards)))
    train(world, flags, prompt_data=path, run_dir=tmp_path / "again", max_steps=1)
    assert {row["problem_id"] for row in rows_of(tmp_path / "again")} == {row["problem_id"] for row in written}
