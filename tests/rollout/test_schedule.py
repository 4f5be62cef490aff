"""The scheduler's invariants, on simulated ranks with replayed lengths."""

from dataclasses import replace
from statistics import fmean
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from replay import PLAIN, Work, alternating, base_length, figures, replay, useful_share
from tiny import SHARED_DATA

from grpocli.config.sections import RolloutConfig
from grpocli.rollout import balance

CONFIGS = st.builds(
    RolloutConfig,
    rollout_batch_size=st.integers(1, 5),
    num_samples=st.integers(2, 3),
    generate_max_length=st.integers(1, 150),
    dynamic_sampling=st.sampled_from(["off", "filter", "refill"]),
    resample_cap=st.integers(0, 2),
    partial_rollouts=st.booleans(),
    max_staleness=st.integers(0, 3),
    prompt_selection=st.sampled_from(["uniform", "history"]),
)


def uneven_work(seed, problems=7):
    def length(prompt, sample):
        return 1 + int(4 * np.random.default_rng([seed, prompt.key, sample]).pareto(1.0))

    return Work(length, lambda prompt, sample, _: (seed + prompt.key) % 3 == 0 and sample == 0, problems)


def run(config, work, ranks=1, steps=6):
    return replay(config, work, ranks, steps, lambda _, batch: batch).steps


def keys(groups):
    return [group.prompt.key for group in groups]


@given(CONFIGS, st.integers(0, 99))
def test_every_started_group_is_taken_whole_once_and_in_time(config, seed):
    work, taken, skipped = uneven_work(seed), [], 0
    size = config.rollout_batch_size
    for step, batch in enumerate(run(config, work), start=1):
        pending = batch.in_flight.groups
        taken += keys(batch.groups)
        skipped += batch.prompts_skipped
        started = [*taken, *(group.key for group in pending)]
        assert len(set(started)) == len(started) == batch.prompts_drawn - skipped
        assert all(step < group.first_step + config.staleness_limit for group in pending)
        assert len(batch.kept) <= size <= len(batch.groups) <= size * (1 + config.resample_cap)
        assert batch.cap_exhausted or len(batch.kept) == size or config.dynamic_sampling == "filter"
        for group in batch.groups:
            lengths = [min(config.generate_max_length, work.length(group.prompt, n)) for n in range(config.num_samples)]
            assert [each.length for each in group.responses] == lengths
            assert min(min(each.tokens_by_version) for each in group.responses) >= step - 1 - config.staleness_limit


@given(CONFIGS, st.integers(0, 99), st.integers(2, 4), st.sampled_from([0, balance.WORTH_MOVING]))
@settings(max_examples=60)
def test_the_schedule_is_the_same_on_any_number_of_ranks(config, seed, ranks, worth_moving):
    def schedule(count):
        return [
            (group.prompt.key, [each.tokens_by_version for each in group.responses])
            for batch in run(config, uneven_work(seed), count, steps=4)
            for group in batch.groups
        ]

    short_prompt = np.zeros(2, np.int32)  # only responses longer than that move singly
    with mock.patch.object(balance, "WORTH_MOVING", worth_moving), mock.patch("replay.PROMPT", short_prompt):
        assert schedule(ranks) == schedule(1)


def test_plain_refill_draws_whole_batches_and_carried_refill_wastes_no_useful_group():
    plain = RolloutConfig(rollout_batch_size=8, num_samples=2, dynamic_sampling="refill", resample_cap=9)
    work = uneven_work(seed=0, problems=1000)

    def wasted(batch):
        return sum(label.informative for label in batch.labels) - len(batch.kept)

    dense = replace(work, is_right=lambda prompt, sample, _: prompt.key % 5 > 1 and sample == 0)
    batches = run(plain, dense)
    assert [key for each in batches for key in keys(each.groups)] == list(range(sum(8 * r.rounds for r in batches)))
    assert sum(map(wasted, batches)) > 0
    carried = run(replace(plain, partial_rollouts=True), dense)
    assert [(len(each.kept), wasted(each)) for each in carried] == [(8, 0)] * 6


def test_by_the_model_of_cost_carrying_fills_the_sampler_and_halves_a_step():
    plain = replace(PLAIN, generate_max_length=3000)
    work = Work(base_length, alternating)
    before, after = (replay(each, work, 8, 6, figures) for each in (plain, replace(plain, partial_rollouts=True)))
    assert fmean(each["perf/sampler_occupancy"] for each in before.steps) < 0.25
    assert fmean(each["perf/sampler_occupancy"] for each in after.steps) > 0.85
    assert sum(before.seconds)[0] > 2 * sum(after.seconds)[0]


def test_slots_that_free_just_before_the_length_limit_start_nothing_to_carry():
    config = RolloutConfig(rollout_batch_size=8, num_samples=4, generate_max_length=400, partial_rollouts=True)
    nearly_all_cut_off = Work(lambda prompt, sample: 330 if prompt.key % 8 == 0 else 1000, alternating)
    assert [len(each.in_flight.groups) for each in run(config, nearly_all_cut_off)] == [0] * 6


def test_no_prompt_is_lost_for_good_and_a_useful_visit_restores_it():
    config = RolloutConfig(rollout_batch_size=2, prompt_selection="history")
    # Problem 0 becomes solvable at its tenth visit; the others always vary.
    work = Work(
        lambda *_: 1, lambda prompt, sample, visits: sample == 0 and (prompt.problem_id != "0" or visits > 8), 2
    )
    steps = run(config, work, steps=400)
    epochs = [group.prompt.key // 2 for each in steps for group in each.groups if group.prompt.problem_id == "0"]
    assert epochs[9] > 100
    assert np.diff(epochs[10:]).tolist() == [1] * (len(epochs) - 11) != []


@pytest.mark.parametrize(("solved", "is_sampled_again"), [(2, False), (7, True)])
def test_solved_problems_retire_unless_too_few_would_remain(caplog, solved, is_sampled_again):
    work = Work(lambda *_: 1, lambda prompt, sample, _: sample == 0 or int(prompt.problem_id) < solved, problems=8)
    steps = run(RolloutConfig(rollout_batch_size=2, retire_above=0.9), work, steps=12)
    later = {int(group.prompt.problem_id) for each in steps[4:] for group in each.groups}
    assert later == set(range(0 if is_sampled_again else solved, 8))
    assert caplog.text.count("retired problems return") == is_sampled_again


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DATA.exists(), reason="needs a real run's pass counts")
def test_on_a_real_runs_history_most_sampled_groups_become_useful():
    path = SHARED_DATA / "traces" / "pass_history.jsonl"
    assert useful_share(path) == pytest.approx(0.51, abs=0.02)
    assert useful_share(path, prompt_selection="history") >= 0.72
