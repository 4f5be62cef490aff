"""Scores, plug-ins, step rewards, group labels, dynamic sampling and the watchdog."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import REWARDS, make_prompt, make_response, make_tokenizer
from transformers import AutoModelForTokenClassification

from grpocli.config.sections import RewardConfig, RolloutConfig
from grpocli.errors import RunError, UserError
from grpocli.model.reward_model import RewardModel
from grpocli.prompts.chat_format import ChatFormat
from grpocli.records import Group, Reason, StepReward
from grpocli.reward.arithmetic import arithmetic_reward
from grpocli.reward.process import ProcessScorer, arithmetic_source, function_source, last_tokens
from grpocli.reward.scorer import Scorer, Submission
from grpocli.reward.watchdog import Watchdog
from grpocli.rollout.collection import Intake
from grpocli.rollout.labels import Label, Labeller

PROMPT = replace(make_prompt(0, answers=("4",)), columns={"answer": "four"})


def score(text="\\boxed{4}", length=2, truncated=False, training=True, count=1, **flags):
    scorer = Scorer(RewardConfig(**flags), length_limit=10, workers=1)
    completion = make_response(0, [5] * length, truncated=truncated).completion
    return scorer.scores([scorer.submit(PROMPT, completion, text, training=training)] * count, training=training)[0]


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
    submission = Submission(PROMPT, make_response(0, ids).completion, text, text, None)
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


def group(outcomes, process=None, shaping=None):
    steps = [[(0, each)] for each in process] if process else [()] * len(outcomes)
    totals = np.add(outcomes, shaping or 0).tolist()
    rows = zip(totals, outcomes, steps, strict=True)
    return Group(PROMPT, tuple(make_response(total, outcome=outcome, steps=each) for total, outcome, each in rows))


@pytest.mark.parametrize(
    ("made", "weight", "label"),
    [
        (group([1, 1]), None, Label.ALL_MAX),
        (group([1, 1], shaping=[0, -0.5]), None, Label.ALL_MAX),
        (group([0, 1e-9]), None, Label.SILENT),
        (group([]), None, Label.SILENT),
        (group([0, 1]), None, Label.OUTCOME_VARIATION),
        (group([1, 1], [1, 1]), 0.5, Label.ALL_MAX),
        (group([1, 1], [0, 0]), 0.5, Label.SILENT),
        (group([1, 0], [0, 1]), 1.0, Label.SILENT),
        (group([0, 0], [0, 1]), 0.5, Label.PROCESS_ONLY_VARIATION),
        (group([0, 1], [0, 1]), 0.5, Label.OUTCOME_VARIATION),
        (group([0, 0], [1, 1], shaping=[0, -0.5]), 0.5, Label.OUTCOME_VARIATION),
    ],
)
def test_group_labels(made, weight, label):
    assert Labeller(1.0, weight)(made) is label


@pytest.mark.parametrize(
    ("mode", "varied", "expected"),
    [
        ("off", set(), (4, 4, 0, 0)),
        ("filter", {11}, (4, 1, 0, 0)),
        ("filter", {15}, (8, 1, 1, 0)),
        ("filter", set(), (12, 0, 2, 1)),
        ("refill", {10, 11, 12, 14, 15}, (8, 4, 1, 0)),
        ("refill", {10, 21}, (12, 2, 2, 1)),
    ],
)
def test_dynamic_sampling(mode, varied, expected, caplog):
    config = RolloutConfig(rollout_batch_size=4, dynamic_sampling=mode, resample_cap=2)
    intake, positions = Intake(config, Labeller(1.0, None)), itertools.count(10)
    while wanted := intake.wanted:
        intake.add([group([0, position in varied]) for position in itertools.islice(positions, wanted)])
    metrics = intake.finish().metrics()
    assert tuple(metrics[f"dyn/{name}"] for name in ("n_groups", "n_kept", "resample", "cap_exhausted")) == expected
    assert sum(name.startswith("dyn/") for name in metrics) == 8
    assert ("update is skipped" in caplog.text) == (expected[1] == 0)


@pytest.mark.parametrize(
    ("responses", "message"),
    [
        ([("1+", Reason.TRUNCATED)] * 15 + [("", Reason.WRONG)], "94% were cut off: raise --generate_max_length"),
        (
            [("It is 4.", Reason.NO_ANSWER)] * 3 + [("5", Reason.NO_ANSWER)] * 2,
            "60% hold the right number outside a box",
        ),
        ([("#### 4", Reason.NO_ANSWER)], "--answer_format hashes"),
        ([("hm", Reason.NO_ANSWER)], "state no answer in a box"),
        ([("\\boxed{4}", Reason.CORRECT)], "all correct: the data is too easy"),
    ],
)
def test_the_watchdog_names_the_dominant_cause(responses, message):
    silent = Group(PROMPT, tuple(make_response(0, text=text, reason=reason) for text, reason in responses))
    diagnosis = Watchdog(RewardConfig()).diagnose([silent])
    assert message in diagnosis
    assert f"Example: {responses[0][0]!r}" in diagnosis
