"""Scores, plug-ins and step rewards."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from harness import Command, metrics_of, train
from scoring import score_all
from tiny import (
    REWARDS,
    make_prompt,
    make_tokenizer,
    make_trajectory,
)
from transformers import AutoModelForTokenClassification

from grpocli.errors import RunError, UserError
from grpocli.model.reward_model import RewardModel
from grpocli.prompts.chat_format import ChatFormat
from grpocli.records import StepReward
from grpocli.reward.arithmetic import arithmetic_reward
from grpocli.reward.process import ProcessScorer, arithmetic_source, function_source, last_tokens, names_a_model
from grpocli.reward.scorer import PendingScore

PROMPT = replace(make_prompt(0, answers=("4",)), columns={"answer": "four"})


def score(text="\\boxed{4}", length=2, truncated=False, training=True, count=1, **flags):
    trajectory = make_trajectory([5] * length, PROMPT, truncated=truncated)
    return score_all([trajectory] * count, training=training, decode=lambda _: text, **flags)[0]


@pytest.mark.parametrize(
    ("case", "reason", "reward"),
    [
        ({}, "correct", 1),
        ({"text": "\\boxed{5}", "incorrect_reward": -1, "reward_scale": 2}, "wrong", -2),
        ({"text": "4"}, "no_answer", 0),
        ({"truncated": True}, "truncated", 0),
        ({"truncated": True, "training": False, "non_stop_penalty": 1}, "correct", 1),
        ({"truncated": True, "non_stop_fixed_reward": 0.5, "non_stop_penalty": 0.125}, "truncated", 0.375),
        ({"length": 6, "overlong_buffer": 4}, "correct", 1),
        ({"length": 9, "overlong_buffer": 4}, "correct", 0.25),
        ({"reward_fn": (f"{REWARDS}:constant",)}, "correct", 0.5),
        ({"reward_fn": (f"{REWARDS}:constant",), "truncated": True}, "truncated", 0.5),
        ({"reward_fn": ("math@2", f"{REWARDS}:answer_length@0.25", f"{REWARDS}:never_applies")}, "correct", 3),
        ({"reward_fn": (f"{REWARDS}:never_applies",)}, "error", 0),
    ],
    ids=str,
)
def test_scores(case, reason, reward):
    assert (score(**case).reason, score(**case).reward) == (reason, reward)


@pytest.mark.parametrize(
    ("name", "message"), [("raises", "KeyError"), ("not_a_number", "nan"), ("too_few", "1 values for 2")]
)
def test_a_faulty_plugin_is_an_error_that_names_it(name, message):
    with pytest.raises(RunError, match=f"rewards.py:{name} .*{message}"):
        score(count=2, reward_fn=(f"{REWARDS}:{name}",))


@pytest.mark.parametrize(
    ("spec", "message"), [("gone.py:f", "no file"), (f"{REWARDS}:typo", "sevens"), ("f", "file.py:")]
)
def test_a_missing_plugin_is_bad_input(spec, message):
    with pytest.raises(UserError, match=message):
        score(reward_fn=(spec,))


@pytest.mark.parametrize(
    ("step", "reward"),
    [
        ("So 7 * 8 = 56.", 1),
        ("$7 \\times 8 = 54$", -1),
        ("(1,000 + 500) / 3 = 1500 / 3 = 500 apples", 1),
        ("2 + 2 = 4. Then 4 - 1 = 2.", -1),
        ("10 / 3 = 3.33", 1),
        ("1 / 0 = 0", -1),
        ("5 = 5", 0),
        ("2x + 3 - 1 = 7", 0),
        ("3 + 3 = 2x", 0),
        ("9**9**9 = 1", 0),
    ],
)
def test_the_arithmetic_checker(step, reward):
    assert arithmetic_reward(step) == reward


def step_rewards(source, text="1+1=2\n\n2*3=7\nabc"):
    chat_format = ChatFormat(make_tokenizer(), frozenset({1}))
    ids = [*chat_format.tokenizer(text, add_special_tokens=False).input_ids, 1]
    submission = PendingScore(make_trajectory(ids, PROMPT), text, text, None)
    return ProcessScorer(source, "\\n", chat_format.decode).step_rewards([submission])[0]


def test_steps_end_at_the_sampled_tokens():
    assert step_rewards(arithmetic_source) == (StepReward(5, 1), StepReward(12, -1), StepReward(16, 0))
    assert step_rewards(arithmetic_source, text="") == ()
    assert [step.reward for step in step_rewards(function_source(f"{REWARDS}:step_lengths"))] == [0.5, 0.5, 0.3]
    with pytest.raises(RunError, match="for 3 steps"):
        step_rewards(function_source(f"{REWARDS}:constant"))


def test_a_character_split_over_tokens_ends_at_its_last_byte():
    ids = np.array(list("ééééé。aé。b".encode()))
    assert last_tokens(ids, [6, 9, 10], lambda part: bytes(part.tolist()).decode(errors="replace")) == [12, 18, 19]


def test_a_reward_model_scores_each_step_at_its_last_token(models, tmp_path):
    model, tokenizer = AutoModelForTokenClassification.from_pretrained(models(), num_labels=2).eval(), make_tokenizer()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    rewards = step_rewards(RewardModel(str(tmp_path), "\n", torch.float32, torch.device("cpu")), "12\n3")
    expected = model(**tokenizer("12\n3\n", return_tensors="pt")).logits[0, [3, 5]].softmax(-1)[:, 1]
    assert [step.reward for step in rewards] == pytest.approx(expected.tolist(), abs=1e-6)


def test_a_plugins_exception_cannot_drive_the_terminal(flags, tmp_path):
    command = Command(flags | {"reward_fn": f"{REWARDS}:raises_an_escape"}, tmp_path / "log")
    assert command.wait() == 1
    assert "\\x1b[2J" in command.output
    assert "\x1b" not in command.output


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
