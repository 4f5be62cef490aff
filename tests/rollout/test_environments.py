"""What follows a turn: the thinking budget, and any number of inserted spans."""

from pathlib import Path
from statistics import fmean

import naive
import pytest
from harness import (
    metrics_of,
    read_jsonl,
    record_updates,
    relative_error,
    train,
    watch_rollouts,
)
from tiny import REWARDS, make_tokenizer

from grpocli.config.resolve import resolve
from grpocli.rollout.environments import Environment, NextTurn
from grpocli.run import open_run


class Interrupting(Environment):
    """Inserts two tokens after every third, as a tool's results would be."""

    max_inserted = 40

    def turn_limit(self, trajectory):
        return trajectory.sampled // 3 * 3 + 3

    def step(self, trajectory, room):
        return NextTurn(None if trajectory.stopped else [20, 21])


@pytest.mark.parametrize("carries", [False, True])
def test_many_inserted_spans_stay_masked_and_the_gradient_is_the_naive_one(world, flags, monkeypatch, carries):
    monkeypatch.setattr("grpocli.startup.environment.Environment", Interrupting)
    config = resolve(flags | {"partial_rollouts": carries, "generate_max_length": 30, "adam_beta_1": 0, "max_norm": 0})
    with open_run(config, world) as run:
        rollouts = watch_rollouts(run)
        snapshots, gradients = record_updates(run.learner)
        run.execute()
    responses = [each for group in rollouts[-1] for each in group.responses]
    assert max(each.length - each.sampled for each in responses) > 4
    for each in responses:
        assert each.trajectory.loss_mask.tolist() == ([1, 1, 1, 0, 0] * 10)[: each.length]
    ((expected, _),) = naive.gradients(config.values(), rollouts[-1], [range(16)], snapshots[-1:])
    assert relative_error(gradients[-1], expected) < 1e-4


@pytest.mark.parametrize(("kind", "carries"), [("llama", False), ("llama", True), ("hybrid", False)])
def test_thinking_is_closed_at_the_budget_and_the_closing_is_only_context(world, flags, models, kind, carries):
    flags |= {"pretrain": models(kind), "thinking_budget": 4, "generate_max_length": 12, "partial_rollouts": carries}
    closing = make_tokenizer()(
        "\n\nMy time is up, so I will answer now.\n</think>\n\n", add_special_tokens=False
    ).input_ids
    with open_run(resolve(flags | {"learning_rate": 0}), world) as run:
        rollouts = watch_rollouts(run)
        run.execute()
    completions = [each.trajectory for group in rollouts[-1] for each in group.responses]
    for each in completions:
        inserted = [token for token, is_sampled in zip(each.token_ids, each.loss_mask, strict=True) if not is_sampled]
        assert inserted == (closing if each.sampled > 4 else [])
        assert each.token_ids[4:][: len(inserted)].tolist() == inserted
    metrics = metrics_of(flags["run_dir"])[-1]
    assert max(each.sampled for each in completions) == 12
    assert metrics["actor/response_tok_len"] == fmean(each.sampled for each in completions)
    assert metrics["train/sampler_learner_logprob_gap_max"] < 1e-4
    assert 0 < metrics["actor/frac_thinking_closed"] < 1


def test_a_response_that_has_closed_its_own_thinking_is_left_alone(world, flags, monkeypatch):
    monkeypatch.setattr("grpocli.prompts.chat_format.ChatFormat.decode", lambda _, ids: f"{list(ids)}</think>")
    train(world, flags, thinking_budget=2, max_steps=1)
    assert metrics_of(flags["run_dir"])[0]["actor/frac_thinking_closed"] == 0
    assert max(row["tokens"] for row in read_jsonl(Path(flags["run_dir"]) / "rollouts" / "step_00001.jsonl")) == 8


def test_the_problems_of_a_run_keep_their_seeds_as_training_data(world, flags):
    flags |= {"env": f"{REWARDS.with_name('tools.py')}:Counting", "reward_fn": [], "max_steps": 1}
    train(world, flags)
    train(world, flags, prompt_data=f"{flags['run_dir']}/problems.jsonl", run_dir=flags["run_dir"] + "-again")
    first, again = (read_jsonl(f"{flags['run_dir']}{end}/rollouts/step_00001.jsonl") for end in ("", "-again"))
    assert [(row["prompt"], row["reward"]) for row in first] == [(row["prompt"], row["reward"]) for row in again]
