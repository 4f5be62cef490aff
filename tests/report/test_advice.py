"""The advice that a run gives."""

import pytest
from tiny import (
    make_prompt,
    make_response,
)

from grpocli.config.sections import ObjectiveConfig, RewardConfig, RolloutConfig
from grpocli.records import Reason
from grpocli.report.advice import Advisor
from grpocli.report.zero_signal import ZeroSignalMonitor
from grpocli.trajectory import Group

HEALTHY = {
    "train/entropy": 0.6,
    "reward/frac_correct": 0.3,
    "train/sampler_learner_logprob_gap_fresh": 0.01,
    "actor/no_eos_count": 5,
    "actor/num_data": 100,
}


@pytest.mark.parametrize(
    ("later", "remedy"),
    [
        ({}, None),
        ({"train/entropy": 0.05, "reward/frac_correct": 0.95}, None),
        ({"train/entropy": 0.05}, "--entropy_coef"),
        ({"train/sampler_learner_logprob_gap_fresh": 0.08}, "--fp32_head"),
        ({"actor/no_eos_count": 40}, "--generate_max_length"),
        ({"train/frac_correction_masked": 0.7}, "--correction_band"),
    ],
    ids=str,
)
def test_each_symptom_gets_one_warning_with_its_remedy(caplog, later, remedy):
    advisor, history = Advisor(RolloutConfig(), ObjectiveConfig()), [{"step": 0}]
    for metrics in [HEALTHY] * 6 + [HEALTHY | later] * 12:
        history.append(metrics)
        advisor.observe(history)
    assert [remedy in record.message for record in caplog.records] == [True] * bool(remedy)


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
def test_a_step_without_signal_names_the_dominant_cause(responses, message):
    silent = Group(
        make_prompt(0, answers=("4",)), tuple(make_response(0, text=text, reason=reason) for text, reason in responses)
    )
    diagnosis = ZeroSignalMonitor(RewardConfig()).diagnose([silent])
    assert message in diagnosis
    assert f"Example: {responses[0][0]!r}" in diagnosis
