"""Whole runs with tools and environments: gradients, repeating, resuming, and the sampler's cache."""

import json
import os
import re
from concurrent.futures import Future
from pathlib import Path

import naive
import psutil
import pytest
from harness import (
    Command,
    all_gone,
    assert_same_run,
    interrupt,
    metrics_of,
    on_two_ranks,
    read_jsonl,
    record_updates,
    relative_error,
    train,
    wait_until,
    watch_rollouts,
)
from reciters import real_template, write_babbler, write_reciter
from sweep import sampled
from tiny import REWARDS, RL_PRESETS, write_problems

from grpocli.config.resolve import resolve
from grpocli.errors import RunError, UserError
from grpocli.inference.decoding import batches
from grpocli.rollout.conversation import Conversation
from grpocli.run import open_run
from grpocli.startup.inputs import load_inputs

TOOLS = REWARDS.with_name("tools.py")
COUNTING = "```python\nn = globals().get('n', 0) + 1\nprint(n, nap())\n```"
WORDS = [COUNTING, "```python\n1 / 0\n```", "7", "a", "b", "c"]


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    return write_babbler(tmp_path_factory.mktemp("babbler"), WORDS)


@pytest.fixture
def flags(flags, babbler):
    return flags | {"pretrain": babbler, "tool": f"{TOOLS}:nap", "generate_max_length": 160, "learning_rate": 1e-3}


def rows_of(run_dir):
    return [row for path in sorted(Path(run_dir, "rollouts").iterdir()) for row in read_jsonl(path)]


def gradient_error(world, flags):
    config = resolve(flags | {"adam_beta_1": 0, "max_norm": 0})
    with open_run(config, world) as run:
        rollouts = watch_rollouts(run)
        snapshots, gradients = record_updates(run.learner)
        run.execute()
    held = [[each.trajectory for each in group.responses] for group in rollouts[-1]]
    for group, *copies in zip(rollouts[-1], *world.gather(held), strict=True):
        for response, *trajectories in zip(group.responses, *copies, strict=True):
            object.__setattr__(response, "trajectory", next(filter(None, trajectories)))
    assert any(each.counts.calls > 1 for group in rollouts[-1] for each in group.responses)
    ((expected, _),) = naive.gradients(run.config.values(), rollouts[-1], [range(16)], snapshots[-1:])
    return relative_error(gradients[-1], expected)


@pytest.mark.parametrize(("ranks", "carries"), [(1, False), pytest.param(2, True, marks=pytest.mark.slow)])
def test_the_gradient_is_the_naive_masked_one(world, flags, ranks, carries):
    flags["partial_rollouts"] = carries
    assert (gradient_error(world, flags) if ranks == 1 else on_two_ranks(gradient_error, flags)) < 1e-4


@pytest.mark.slow
def test_variables_last_through_one_response_also_across_steps_and_no_further(world, flags):
    train(world, flags, partial_rollouts=True, max_steps=4)
    counted = [
        [int(turn["text"].split()[0]) for turn in row["turns"] if re.fullmatch(r"\d+ z\s*", turn["text"])]
        for row in rows_of(flags["run_dir"])
    ]
    assert all(each == list(range(1, len(each) + 1)) for each in counted)
    assert max(map(len, counted)) > 2
    assert max(each["rollout/max_staleness"] for each in metrics_of(flags["run_dir"])) > 0


def test_a_waiting_response_keeps_its_cache(world, flags, monkeypatch):
    prefilled, prefill = [], batches.prefill
    monkeypatch.setattr(batches, "prefill", lambda policy, ids: prefilled.extend(ids) or prefill(policy, ids))
    train(world, flags, max_steps=1)
    (metrics,) = metrics_of(flags["run_dir"])
    assert max(len(each.token_ids) for each in prefilled) < 8
    assert (metrics["tool/calls"] > 1, metrics["train/sampler_learner_logprob_gap_max"] < 1e-4) == (True, True)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"env": f"{TOOLS}:Counting"}], ids=["tools", "tools and env"])
def test_kill_9_during_a_call_resumes_exactly_and_leaves_no_process(world, flags, tmp_path, changes):
    """The tool sleeps for random times, so this also shows that the schedule never reads the clock."""
    flags |= changes | {"partial_rollouts": True, "max_steps": 4, "save_steps": 2, "save_ckpt": True}
    train(world, flags, run_dir=tmp_path / "whole")
    checkpoint = Path(flags["run_dir"], "checkpoints", "step_00002")
    command, seen = Command(flags, tmp_path / "log", {"KILL_AFTER": str(checkpoint)}), set()

    def has_died():
        try:
            seen.update(command.descendants())
        except psutil.NoSuchProcess:
            return True
        return not command.process.is_alive()

    wait_until(has_died)
    assert (command.wait(), bool(seen)) == (-9, True)
    wait_until(lambda: all_gone(seen))
    train(world, flags)
    assert_same_run(flags["run_dir"], tmp_path / "whole")
    assert rows_of(flags["run_dir"]) == rows_of(tmp_path / "whole")


@pytest.mark.parametrize("preset", sampled(RL_PRESETS, "ppo"))
def test_each_preset_trains_with_lora_and_evaluates(world, flags, babbler, preset):
    flags |= {"preset": preset, "steps_per_generation": 1, "lora_rank": 2, "max_steps": 1, "max_eval": 2}
    train(world, flags, eval_data=flags["prompt_data"], teacher=babbler if preset == "distill" else None)
    results = json.loads(Path(flags["run_dir"], "eval_results", "1_train.json").read_text())
    assert results[0]["turns"][0][0]["role"] == "assistant"
    assert metrics_of(flags["run_dir"])[-1]["train/sampler_learner_logprob_gap_max"] < 1e-4
    assert "nap" in Path(flags["run_dir"], "saved_models", "step_00001", "README.md").read_text()


@pytest.mark.parametrize("has_rows", [True, False])
def test_an_environments_rewards_are_summed_and_logged_by_name(world, flags, has_rows):
    flags = {name: value for name, value in flags.items() if name != "tool" and (has_rows or name != "prompt_data")}
    flags |= {"env": f"{TOOLS}:Counting", "reward_fn": f"{TOOLS}:count_turns@0", "max_train": 8, "max_eval": 2}
    train(world, flags, max_steps=1)
    rows = rows_of(flags["run_dir"])
    for row in rows:
        totals = [int(turn["text"]) for turn in row["turns"] if turn["role"] == "user"]
        assert row["reward"] == row["rewards"]["Counting"] == sum(total % 3 / 2 for total in totals)
        assert row["truncated"] == (not totals or totals[-1] % 4 != 3)
        assert row["rewards"]["count_turns"] == len(row["turns"])
    assert any(not row["prompt"].startswith("0+") for row in rows) == has_rows
    metrics = metrics_of(flags["run_dir"])[-1]
    assert ("reward/Counting/mean" in metrics, "eval/held_out/score" in metrics) == (True, not has_rows)


def test_a_turn_that_is_cut_off_bears_its_penalty_and_earns_nothing(world, flags):
    flags |= {
        "tool": [],
        "reward_fn": [],
        "env": f"{TOOLS}:Strict",
        "generate_max_length": 3,
        "max_steps": 1,
        "num_samples": 16,
    }
    train(world, flags)
    outcomes = {(row["truncated"], "7" in row["response"], row["reward"]) for row in rows_of(flags["run_dir"])}
    assert outcomes == {(False, True, 1), (False, False, -0.1), (True, True, 0), (True, False, -0.1)}


def test_a_call_whose_result_leaves_no_room_bears_the_penalty_too(world, flags):
    flags |= {"reward_fn": [], "env": f"{TOOLS}:Strict", "generate_max_length": 4, "max_steps": 1, "num_samples": 16}
    train(world, flags)
    rows = [row for row in rows_of(flags["run_dir"]) if "7" not in row["turns"][0]["text"]]
    assert any(row["turns"][-1]["role"] == "tool" for row in rows)
    assert {row["reward"] for row in rows} == {-0.1}


def test_the_default_prompt_leaves_the_format_to_an_environment(world, flags, tmp_path):
    model = write_reciter(tmp_path / "model", ["7", "<|im_end|>"], real_template("qwen2_5"), "qwen2")
    flags = {"pretrain": model, "env": f"{TOOLS}:Strict", "eval_only": True, "max_eval": 1, "save_path": tmp_path}
    rows = write_problems(tmp_path / "rows.jsonl", 2)
    for rewards in ([], ["math"]):
        inputs = load_inputs(resolve(flags | {"reward_fn": rewards, "eval_data": rows}), 1, world)
        inputs.close()
        assert ("boxed" in inputs.encoder.template_text) == bool(rewards)


@pytest.mark.parametrize(("name", "message"), [("Unseeded", "two questions for one seed"), ("Broken", "from step")])
def test_a_faulty_environment_ends_the_run_by_name(world, flags, name, message):
    with pytest.raises(RunError, match=f"{name} .*{message}"):
        train(world, flags, env=f"{TOOLS}:{name}", rollout_batch_size=2)


def test_an_edited_tool_is_another_experiment(world, flags, tmp_path):
    (file := tmp_path / "own_tools.py").write_text(TOOLS.read_text())
    flags |= {"rollout_batch_size": 1, "num_samples": 2}
    interrupt(world, flags | {"tool": f"{file}:nap"}, 1)
    file.write_text(TOOLS.read_text().replace('"z"', '"y"'))
    with pytest.raises(UserError, match="a file in --tool has changed"):
        train(world, flags, tool=f"{file}:nap")


@pytest.mark.slow
def test_fast_calls_a_tool_once_for_each_call_and_survives_two_kills(world, flags, tmp_path, monkeypatch):
    counting = COUNTING.replace("nap", "tally")
    flags |= {"pretrain": write_babbler(tmp_path / "model", [counting, *WORDS[1:]]), "tool": f"{TOOLS}:tally"}
    flags |= {"fast": True, "max_steps": 6, "save_steps": 2, "save_ckpt": True}
    written, step = set(), Conversation.step

    def noting(self, trajectory, room):
        following = step(self, trajectory, room)
        if isinstance(following, Future) and counting in self._format.chat_format.decode(trajectory.turns()[-1]):
            written.add((trajectory.key, trajectory.length))
        return following

    monkeypatch.setattr(Conversation, "step", noting)
    monkeypatch.setenv("TALLY", str(tmp_path / "tally"))
    train(world, flags, run_dir=tmp_path / "whole")
    assert len((tmp_path / "tally").read_text()) == len(written) > 50
    assert max(each["rollout/max_staleness"] for each in metrics_of(tmp_path / "whole")) > 0
    for checkpoint in ("step_00002", "step_00004"):
        variables = {"KILL_AFTER": str(Path(flags["run_dir"], "checkpoints", checkpoint)), "TALLY": os.devnull}
        assert Command(flags, tmp_path / "log", variables).wait() == -9
    train(world, flags)
    assert_same_run(flags["run_dir"], tmp_path / "whole")
    assert rows_of(flags["run_dir"]) == rows_of(tmp_path / "whole")
