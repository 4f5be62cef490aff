"""The learner's gradient against naive.py, through the real engine."""

import pytest
import torch
from harness import (
    OFF_POLICY,
    TOLERANCE,
    compare_with_naive,
    gradient,
    make_learner,
    read_state,
    record_updates,
    relative_error,
)
from tiny import FIRST_PRESETS, make_groups, make_prompt, make_response, with_loss_masks

from grpocli.errors import RunError
from grpocli.learner.batches import MicroBatch
from grpocli.learner.guard import Guard
from grpocli.model import head, kernels
from grpocli.trajectory import Group

PACKED = ["llama", "wide", "in_place", "qwen2", "qwen3", "gpt2", "sliding"]
FALLBACK = ["hybrid", "softcapped", "scaled"]


@pytest.mark.parametrize("kind", PACKED + FALLBACK)
@pytest.mark.parametrize(
    ("critic_type", "beta", "budget"),
    [
        pytest.param("drgrpo", 0, 1, marks=pytest.mark.slow),
        ("drgrpo", 0.1, 40),
        pytest.param("grpo", 0, 25, marks=pytest.mark.slow),
        pytest.param("grpo", 0.1, 4096, marks=pytest.mark.slow),
    ],
)
def test_packed_gradient_equals_the_padded_one(world, models, kind, critic_type, beta, budget):
    flags = {"critic_type": critic_type, "beta": beta, "max_tokens_per_device": budget}
    error, _, _ = compare_with_naive(world, make_groups(), pretrain=models(kind), ref_pretrain=models(kind, 1), **flags)
    assert error < TOLERANCE


@pytest.mark.parametrize("kind", PACKED + FALLBACK)
def test_only_unsupported_models_fall_back_and_say_so(world, models, kind, caplog):
    caplog.set_level("INFO", "grpocli")
    path = make_learner(world, pretrain=models(kind), beta=0)[1].models.policy.path
    assert path.packed == (kind in PACKED)
    assert path.chunked_head == (kind not in ("softcapped", "scaled"))
    assert ("falls back" in caplog.text) == (kind in FALLBACK)


def test_recomputing_keeps_loras_dropout(world, models):
    flags = {"pretrain": models("wide"), "beta": 0, "lora_rank": 2, "lora_dropout": 0.3}
    _, (recomputed,) = gradient(world, make_groups(), **flags, gradient_checkpointing=True)
    _, (kept,) = gradient(world, make_groups(), **flags)
    assert relative_error(recomputed, kept) < 1e-6


def test_the_probe_catches_what_the_config_does_not_name(world, models, monkeypatch):
    monkeypatch.setattr("grpocli.model.attention.causal_mask", lambda at, keys, *_: torch.zeros(len(at), keys))
    assert not make_learner(world, pretrain=models(), beta=0)[1].models.policy.path.packed


@pytest.mark.parametrize("preset", FIRST_PRESETS)
def test_each_preset_on_and_off_policy(world, models, preset):
    flags = {"pretrain": models(), "ref_pretrain": models(seed=1), "preset": preset, "max_tokens_per_device": 50}
    error, clipped, metrics = compare_with_naive(world, make_groups(), **flags, **OFF_POLICY)
    assert error < TOLERANCE
    assert clipped > 0
    assert (metrics["train/pass_2/clipfrac"] > 0) == (preset != "rloo")


@pytest.mark.parametrize(
    "flags",
    [
        {"kl_estimator": "k3_ratio"},
        {"tis_c": None},
        {"tis_c": None, "preset": "gspo"},
        {"kl_penalty_coef": 0.05, "beta": 0, "critic_type": "grpo"},
        {"ignore_no_eos": True, "loss_aggregation": "token"},
        {"ignore_no_eos": True, "beta": 0},
        {"critic_type": "grpo", "remove_std_bias": True},
        {"critic_type": "grpo", "remove_len_bias": True, "reinforce_update": True},
        {"preset": "ppo", "gamma": 0.9, "lam": 0.8, "kl_penalty_coef": 0.05, "whiten_adv": True, "vf_coef": 0.5},
        {"preset": "ppo", "cliprange_value": 0.01},
        {"process_reward": "arithmetic", "process_reward_weight": 0.5, "beta": 0},
        {"process_reward": "arithmetic", "outcome_weight": 0},
        {"gradient_checkpointing": True},
        {"adam_offload": True, "max_tokens_per_device": 20},
    ],
    ids=str,
)
def test_each_underlying_flag(world, models, flags):
    groups = make_groups(with_steps="process_reward" in flags)
    error, _, _ = compare_with_naive(
        world, groups, pretrain=models(), ref_pretrain=models(seed=1), **OFF_POLICY, **flags
    )
    assert error < TOLERANCE


def test_head_chunks_kept_or_recomputed(world, models, monkeypatch):
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 32 * 7)
    monkeypatch.setattr(head, "KEPT_EXPONENTIALS", 32 * 20)
    assert compare_with_naive(world, make_groups(), pretrain=models())[0] < TOLERANCE


@pytest.mark.parametrize("with_onednn", [True, False])
def test_either_library_of_products_gives_the_naive_gradient(world, models, monkeypatch, with_onednn):
    monkeypatch.setattr(kernels, "_outruns_the_blas", lambda: with_onednn)
    assert compare_with_naive(world, make_groups(), pretrain=models("wide"))[0] < TOLERANCE


@pytest.mark.parametrize(
    ("name", "instructions", "expected"),
    [("AMD EPYC", "AVX512", True), ("AMD EPYC", "AVX2", False), ("Intel Xeon 2.60GHz", "AVX512", False)],
)
def test_training_uses_onednn_only_where_mkl_leaves_avx512_unused(monkeypatch, name, instructions, expected):
    assert isinstance(torch.cpu.get_capabilities()["cpu_name"], str)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": name})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: instructions)
    assert kernels._outruns_the_blas.__wrapped__() is expected


def test_a_processor_without_onednn_gets_the_same_gradient(world, models, monkeypatch):
    def missing(*_):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(kernels, "_onednn_linear", missing)
    monkeypatch.setattr(kernels, "onednn_works", kernels.onednn_works.__wrapped__)
    assert compare_with_naive(world, make_groups(), pretrain=models("wide"))[0] < TOLERANCE


def test_gspo_equals_grpo_at_one_update(world, models):
    common = {"pretrain": models(), "steps_per_generation": 1, "beta": 0}
    (_, (gspo,)), (_, (grpo,)) = (gradient(world, make_groups(), preset=name, **common) for name in ("gspo", "grpo"))
    assert relative_error(gspo, grpo) < 1e-6


@pytest.mark.parametrize("precision", [{}, {"bf16": True}])
def test_rounding_never_looks_like_a_policy_change(world, models, precision):
    flags = {"preset": "gspo", "learning_rate": 0, "num_ppo_epochs": 2, "epsilon": 0, "epsilon_high": 0}
    metrics, _ = gradient(world, make_groups(), pretrain=models("wide"), **flags, **precision)
    assert metrics["train/pg_clipfrac"] == 0
    assert metrics["train/pass_2/ratio"] == 1


def test_bf16_sums_many_packs_in_float32(world, models):
    common = {
        "pretrain": models(),
        "beta": 0,
        "max_tokens_per_device": 1,
        "rollout_batch_size": 16,
        "critic_type": "grpo",
    }
    groups = make_groups(1) * 16
    _, (many,) = gradient(world, groups, bf16=True, **common)
    _, (few,) = gradient(world, groups[:1], bf16=True, **common | {"rollout_batch_size": 1})
    _, (exact,) = gradient(world, groups, **common)
    assert relative_error(many, few) < 2e-3
    assert relative_error(many, exact) < 0.05


def test_half_precision_leaves_rotary_frequencies_in_float32(world, models):
    policy = make_learner(world, pretrain=models(), bf16=True)[1].models.policy
    assert policy.model.model.rotary_emb.inv_freq.dtype == torch.float32


@pytest.mark.parametrize(
    ("flags", "skips"),
    [
        *(({"preset": name, "beta": 0}, name != "ppo") for name in FIRST_PRESETS),
        ({"beta": 0.1}, False),
        ({"beta": 0, "kl_penalty_coef": 0.1}, False),
        ({"beta": 0, "process_reward": "arithmetic"}, False),
    ],
    ids=str,
)
def test_zero_advantages_are_skipped_only_where_that_is_exact(world, models, flags, skips):
    metrics, _ = gradient(world, make_groups(), pretrain=models(), **flags | {"steps_per_generation": 1})
    assert (metrics["train/frac_tokens_skipped"] > 0) == skips


def test_one_update_needs_one_forward_pass_and_no_reference(world, models):
    _, learner = make_learner(world, pretrain=models(), beta=0)
    calls = []
    learner.models.policy.register_forward_hook(lambda *_: calls.append(1))
    learner.train(make_groups(), step=1)
    assert len(calls) == 1
    assert learner.models.reference is None


@pytest.mark.parametrize("flags", [*({"zero_stage": stage} for stage in range(4)), {"bf16": True}], ids=str)
def test_non_finite_updates_are_skipped_then_stop_the_run(world, models, flags):
    _, learner = make_learner(world, pretrain=models(), beta=0, learning_rate=1e-2, **flags)
    before = read_state(learner.models.engine, "policy", "weight")
    spoiled = [Group(make_prompt(0), (make_response(1e300, [5, 1]), make_response(0.0, [6, 1])))]
    for step in (1, 2):
        assert learner.train(spoiled, step)[0]["train/skipped_updates"] == 1
    with pytest.raises(RunError, match="non-finite"):
        learner.train(spoiled, 3)
    assert relative_error(read_state(learner.models.engine, "policy", "weight"), before) == 0
    learner.counts.non_finite_in_a_row = 0
    assert learner.train(make_groups(), 4)[0]["train/skipped_updates"] == 0


def test_an_update_with_every_response_masked_is_skipped_aloud(world, models, caplog):
    _, learner = make_learner(world, pretrain=models(), beta=0, ignore_no_eos=True)
    responses = tuple(make_response(reward, [5, 6], truncated=True) for reward in (0.0, 1.0))
    learner.train([Group(make_prompt(0), responses)], step=1)
    assert learner.counts.applied == 0
    assert "masked every response" in caplog.text


@pytest.mark.slow
def test_a_long_response_never_holds_its_full_logits():
    tokens, vocabulary = 4096, 152_064
    layer, hidden = torch.nn.Linear(8, vocabulary, bias=False), torch.randn(tokens, 8, requires_grad=True)
    with torch.profiler.profile(profile_memory=True) as profile:
        head.target_logprobs(hidden, layer, torch.zeros(tokens, dtype=torch.long), 0.7)[0].sum().backward()
    changes = sorted(
        (each.start_ns(), each.nbytes())
        for each in profile.profiler.kineto_results.events()
        if each.name() == "[memory]"
    )
    peak = torch.tensor([size for _, size in changes]).cumsum(0).max()
    assert 0 < peak < tokens * vocabulary * 4 / 4


def test_one_spoiled_response_among_many_trips_the_guard(world):
    def pack(gap, tokens):
        zeros = torch.zeros(tokens)
        every = torch.ones(tokens, dtype=torch.bool)
        return MicroBatch([0], [], torch.tensor([tokens]), every, zeros, zeros - gap, every, old_logprobs=zeros)

    healthy = [pack(0.02, 100)] * 63
    assert Guard(limit=0.3).check([*healthy, pack(4, 2)], world)["train/sampler_learner_logprob_gap"] < 0.03
    with pytest.raises(RunError, match="stale or spoiled"):
        Guard(limit=0.3).check([*healthy, pack(4, 100)], world)


def test_the_heads_entropy_across_chunks(monkeypatch):
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 700)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(8, 1000), 3 * torch.randn(10, 8)
    _, entropy = head.target_logprobs(hidden, layer, torch.zeros(10, dtype=torch.long), 0.7)
    logprobs = (layer(hidden) / 0.7).log_softmax(dim=-1)
    assert torch.allclose(entropy, -(logprobs.exp() * logprobs).sum(dim=-1), atol=1e-4)


@pytest.mark.parametrize("stage", range(4))
def test_clipping_and_weight_decay_follow_adamws_formula(world, models, stage):
    flags = {"pretrain": models(), "beta": 0, "zero_stage": stage, "learning_rate": 0.01, "l2": 0.5}
    _, (raw,) = gradient(world, make_groups(), **flags)
    norm = torch.cat([each.flatten() for each in raw.values()]).norm().item()
    _, learner = make_learner(world, **flags, max_norm=norm / 4)
    snapshots, gradients = record_updates(learner)
    assert learner.train(make_groups(), step=1)[0]["train/policy_grad_norm"] == pytest.approx(norm, rel=1e-4)
    assert relative_error(gradients[0], {name: each / 4 for name, each in raw.items()}) < 1e-4
    for name, after in read_state(learner.models.engine, "policy", "weight").items():
        before, clipped = snapshots[0][name], gradients[0][name]
        decay = 0.5 if before.ndim > 1 else 0
        # At Adam's first step the corrected moments are the gradient and its square.
        assert torch.allclose(after, before * (1 - 0.01 * decay) - 0.01 * clipped / (clipped.abs() + 1e-8), atol=1e-6)


@pytest.mark.parametrize("preset", ["drgrpo", "gspo"])
def test_masked_tokens_are_only_context(world, models, preset):
    groups = with_loss_masks(make_groups(), lambda places: places % 3 != 1)
    flags = {"preset": preset, "num_samples": 4, "num_ppo_epochs": 2, "steps_per_generation": 1, "learning_rate": 1e-5}
    assert compare_with_naive(world, groups, pretrain=models(), **flags)[0] < 1e-4
