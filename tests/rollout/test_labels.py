"""Group labels and dynamic sampling."""

import itertools

import numpy as np
import pytest
from tiny import (
    make_prompt,
    make_response,
)

from grpocli.config.sections import RolloutConfig
from grpocli.rollout.batch import DynamicSamplingFilter
from grpocli.rollout.labels import Label, Labeller
from grpocli.trajectory import Group


def group(outcomes, process=None, shaping=None):
    steps = [[(0, each)] for each in process] if process else [()] * len(outcomes)
    totals = np.add(outcomes, shaping or 0).tolist()
    rows = zip(totals, outcomes, steps, strict=True)
    return Group(
        make_prompt(0, answers=("4",)),
        tuple(make_response(total, outcome=outcome, steps=each) for total, outcome, each in rows),
    )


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
    assert Labeller(weight)(made) is label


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
    intake, positions = DynamicSamplingFilter(config, Labeller(None)), itertools.count(10)
    while wanted := intake.wanted:
        intake.add([group([0, position in varied]) for position in itertools.islice(positions, wanted)])
    metrics = intake.finish().metrics()
    assert tuple(metrics[f"dyn/{name}"] for name in ("n_groups", "n_kept", "resample", "cap_exhausted")) == expected
    assert sum(name.startswith("dyn/") for name in metrics) == 8
    assert ("update is skipped" in caplog.text) == (expected[1] == 0)
