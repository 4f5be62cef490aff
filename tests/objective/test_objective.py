"""Properties of advantages, schedules, the layout and packing."""

import statistics
from dataclasses import replace

import naive
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import make_prompt, make_response, to_pack

from grpocli.config.sections import ObjectiveConfig, OptimiserConfig
from grpocli.learner.advantages import outcome_advantages
from grpocli.learner.packing import plan_packs
from grpocli.learner.schedule import learning_rate_factor
from grpocli.model.layout import lay_out
from grpocli.objective.advantages import ADVANTAGES, GROUP_ADVANTAGES, AdvantageResult, generalised_advantages
from grpocli.objective.corrections import CORRECTIONS, CorrectionInputs
from grpocli.objective.losses import Targets, policy_loss, token_weights
from grpocli.records import Reason
from grpocli.rollout.evaluation import pass_at_k
from grpocli.trajectory import Group

rewards = st.floats(-10, 10).map(lambda value: round(value, 3))
token_lists = st.lists(st.sampled_from([0, 1, 256]), min_size=1, max_size=12).map(lambda ids: np.array(ids, np.int32))


def advantages_of(groups, kind, k=None, correct=None):
    """None is a response that no function scored."""

    def response(reward):
        is_correct = reward is not None and (correct or (lambda value: value > 5))(reward)
        made = make_response(reward or 0.0, reason=Reason.CORRECT if is_correct else Reason.WRONG)
        return replace(made, score=replace(made.score, is_scored=reward is not None))

    made = [Group(make_prompt(key), tuple(map(response, group))) for key, group in enumerate(groups)]
    return outcome_advantages(made, ObjectiveConfig(advantage=kind, pass_k=k)).advantages.tolist()


@given(st.lists(rewards | st.none(), min_size=1, max_size=16), st.sampled_from(list(GROUP_ADVANTAGES)))
def test_group_advantages_follow_their_formulas(group, kind):
    assert advantages_of([group], kind)[0] == pytest.approx(naive.group_advantages(group, kind), abs=1e-8)


@given(st.lists(st.lists(rewards.map(abs) | st.none(), min_size=4, max_size=4), min_size=1, max_size=3))
def test_the_other_advantages_leave_out_unscored_responses(groups):
    centred = [naive.group_advantages(group, "centred") for group in groups]
    scored = [a for pair in zip(groups, centred, strict=True) for r, a in zip(*pair, strict=True) if r is not None]
    spread = statistics.stdev(scored) if len(scored) > 1 else 0
    passed = [[None if reward is None else reward > 5 for reward in group] for group in groups]
    expected = {
        "batch_standardised": np.array(centred) / (spread + 1e-6),
        "maxrl": [naive.group_advantages(group, "maxrl") for group in groups],
        "pass_at_k": [naive.group_advantages(group, "pass_at_k", 2) for group in passed],
    }
    for kind, values in expected.items():
        assert np.allclose(advantages_of(groups, kind, k=2), values, atol=1e-8), kind


@given(rewards, st.integers(2, 64), st.sampled_from(list(GROUP_ADVANTAGES)))
def test_constant_fractional_rewards_give_exactly_zero(reward, size, kind):
    assert not any(advantages_of([[None, *[reward] * size]], kind)[0])


def test_pass_at_k_follows_correctness_and_not_the_summed_reward():
    (advantages,) = advantages_of([[2, 1, 1, 1]], "pass_at_k", k=2, correct=lambda reward: reward == 2)
    assert advantages == pytest.approx([1, -1 / 3, -1 / 3, -1 / 3], abs=1e-5)


def test_a_plugin_advantage_that_ignores_scored_still_finds_the_baseline(monkeypatch):
    def shifted(inputs):
        return AdvantageResult(inputs.rewards - inputs.rewards.mean(dim=-1, keepdim=True) + 1)

    monkeypatch.setitem(ADVANTAGES, "mine", shifted)
    assert advantages_of([[None, 1, 1, 4]], "mine") == [[0, 0, 0, 3]]


@given(st.integers(1, 300), st.floats(0, 1), st.floats(0, 1))
def test_gae_follows_its_formula(length, gamma, lam):
    token_rewards, values = np.random.default_rng(length).normal(size=(2, length))
    ours = generalised_advantages(torch.tensor(token_rewards), torch.tensor(values), gamma, lam)
    assert ours.tolist() == pytest.approx(naive.gae(token_rewards.tolist(), values.tolist(), gamma, lam), abs=1e-8)


def test_gspo_weighs_short_and_long_responses_alike():
    lengths, logprobs = torch.tensor([2, 20]), torch.zeros(22, requires_grad=True)
    weights = token_weights("sequence", lengths, 99).repeat_interleave(lengths)
    targets = Targets(lengths, weights, torch.ones(22), torch.zeros(22), torch.zeros(22), None)
    policy_loss(logprobs, targets, ObjectiveConfig(importance_sampling_level="sequence", beta=0)).total.backward()
    assert logprobs.grad[:2].sum() == pytest.approx(logprobs.grad[2:].sum().item())


def test_a_masked_token_cannot_overflow_the_loss():
    logprobs = torch.tensor([-1.0, 0.0], requires_grad=True)
    far = torch.tensor([-1.0, -500.0])
    targets = Targets(torch.tensor([1, 1]), torch.tensor([1.0, 0.0]), -torch.ones(2), far, far, torch.zeros(2))
    policy_loss(logprobs, targets, ObjectiveConfig(kl_estimator="k3_ratio")).total.backward()
    assert logprobs.grad.isfinite().all()


@pytest.mark.parametrize(("name", "middle"), [("cosine_with_min_lr", 0.868), ("polynomial", 0.775)])
def test_schedules_warm_up_and_end_at_a_tenth(name, middle):
    config = OptimiserConfig(lr_scheduler=name, lr_warmup_ratio=0.035)
    factors = [learning_rate_factor(config, update, 101) for update in (0, 3, 28, 100)]
    assert factors == pytest.approx([0.25, 1, middle, 0.1], abs=1e-3)


def test_pass_at_k():
    assert [pass_at_k(4, 1, k) for k in (1, 2, 4)] == [0.25, 0.5, 1]
    assert pass_at_k(4, 0, 4) == 0


@given(st.lists(token_lists, min_size=1, max_size=10))
def test_a_layout_holds_every_sequence_and_each_prefix_once(sequences):
    layout = lay_out(sequences)
    for sequence, path in zip(sequences, layout.paths, strict=True):
        assert layout.token_ids[path].tolist() == sequence.tolist()
        assert layout.positions[path].tolist() == list(range(len(sequence)))
    prefixes = {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}
    own_slots = np.concatenate([segment.path[-segment.length :] for segment in layout.segments])
    assert own_slots.tolist() == list(range(len(prefixes)))


@given(
    st.lists(st.tuples(token_lists, st.lists(token_lists, min_size=1, max_size=5)), min_size=1, max_size=6),
    st.integers(1, 80),
    st.integers(1, 4),
    st.booleans(),
)
def test_packs_hold_each_sample_once_within_the_budget(groups, budget, ranks, shared):
    samples = dict(enumerate(to_pack(prompt, response) for prompt, responses in groups for response in responses))
    plan = plan_packs(samples, budget, ranks, shared=shared)
    assert len(plan) == ranks
    assert len({len(packs) for packs in plan}) == 1
    assert sorted(key for packs in plan for pack in packs for key in pack) == list(samples)
    for inputs in (
        [samples[key][1].trajectory.context[:-1] for key in pack] for packs in plan for pack in packs if pack
    ):
        longest = max(map(len, inputs))
        assert (len(lay_out(inputs).token_ids) if shared else longest * len(inputs)) <= max(budget, longest)


def test_long_responses_are_balanced_over_ranks():
    rng = np.random.default_rng(0)
    prompts = rng.integers(1000, size=(16, 90), dtype=np.int32)
    responses = [rng.integers(1000, size=rng.integers(200, 4096), dtype=np.int32) for _ in range(128)]
    samples = {key: to_pack(prompts[key // 8], response) for key, response in enumerate(responses)}
    plan = plan_packs(samples, 8192, 8, shared=True)
    loads = np.array([[sum(len(responses[key]) for key in pack) for pack in packs] for packs in plan])
    assert loads.max(axis=0).sum() < 1.1 * loads.sum() / 8


@pytest.mark.parametrize(("name", "bias"), [("token_truncate", 0.05), ("sequence_truncate", 0.0)])
def test_only_a_correction_by_sequence_stops_slow_responses_from_gaining_on_newer_weights(name, bias):
    """Half of the responses dawdle, to no purpose, and so answer a step later: 60% right in place of 40%."""
    dawdles, is_right = torch.tensor([[0, 0, 1, 1], [0, 1, 0, 1]]).bool()
    now = torch.where(is_right, 0.6, 0.4)
    drawn = torch.where(dawdles, now, 1 - now)
    log_u = torch.stack([torch.zeros(4), (now / drawn).log()], dim=1).flatten()  # the choice, then the answer
    inputs = CorrectionInputs(log_u, torch.full((4,), 2), torch.ones(8, dtype=torch.bool), cap=2.0, low=0, high=9)
    factors = CORRECTIONS[name](inputs).factors[::2]
    push_to_dawdle = (0.5 * drawn * factors * is_right * (dawdles.float() - 0.5)).sum()
    assert push_to_dawdle.item() == pytest.approx(bias, abs=1e-6)
