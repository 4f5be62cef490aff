"""The memory planner: what it chooses, that given flags are obeyed, and that no choice changes a result."""

from dataclasses import replace

import pytest
import torch
from harness import (
    TOLERANCE,
    arguments,
    assert_same_run,
    compare_with_naive,
    final_weights,
    interrupt,
    largest_difference,
    make_learner,
    on_two_ranks,
    train,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import make_groups

from grpocli import cli
from grpocli.config.config import Recompute
from grpocli.config.hardware import settle
from grpocli.config.memory import GIB, Footprint, ModelShape
from grpocli.config.planner import PLANNED, flags_that_would_fit, plan_memory, shortfalls
from grpocli.config.resolve import resolve
from grpocli.errors import UserError
from grpocli.learner.learner import Learner
from grpocli.learner.models import Models
from grpocli.loop import training
from grpocli.model.loading import set_training
from grpocli.startup import memory as startup_memory
from grpocli.startup.memory import confirm_plan

SHAPES = {
    "1.5B": ModelShape(1.78e9, 28, 1536, 8960, 151_936, 256, heads=12, kv_heads=2),
    "8B": ModelShape(8.19e9, 36, 4096, 12_288, 151_936, 1024, heads=32, kv_heads=8),
    "30B-A3B": ModelShape(30.5e9, 48, 2048, 8 * 768, 151_936, 512, routed_experts=8, heads=32, kv_heads=4),
}


def asked(**flags):
    run = {"pretrain": "m", "prompt_data": "d", "print_plan": True, "sampler": "vllm", "preset": "drgrpo", "gpus": 8}
    return settle(resolve(run | {"generate_max_length": 4096} | flags), "cuda", 8)


def cards(model, gib=80):
    return Footprint(SHAPES[model], 8, gib * GIB)


@pytest.mark.parametrize("length", [4096, 32_768])
@pytest.mark.parametrize("model", SHAPES)
def test_with_no_memory_flag_a_plan_fits_or_says_what_would(model, length):
    config, footprint = asked(generate_max_length=length), cards(model)
    assert bool(shortfalls(plan_memory(config, footprint), footprint)) == (model == "30B-A3B")
    if model == "30B-A3B":
        flags = flags_that_would_fit(config, footprint)
        assert flags.keys() <= {"zero_stage", "num_gpus_per_actor"}
        assert not shortfalls(plan_memory(asked(generate_max_length=length, **flags), footprint), footprint)


def test_the_card_is_used():
    small, large = (plan_memory(asked(), cards(model)) for model in ("1.5B", "8B"))
    assert not small.model.gradient_checkpointing
    assert small.engine.max_tokens_per_device >= 8192
    assert cards("1.5B").cached_tokens(small) >= 128 * 4096
    assert cards("8B").cached_tokens(large) >= 200_000
    assert large.sampler.vllm_sleep
    assert 0 < large.recompute.layer_share < 1


def test_the_optimiser_is_offloaded_only_where_nothing_else_fits():
    assert [plan_memory(asked(), cards("8B", gib)).engine.adam_offload for gib in (80, 40)] == [False, True]


def test_packs_are_summed_on_each_rank_unless_a_stage_is_given():
    assert plan_memory(asked(), cards("1.5B")).engine.zero_stage == 1
    assert plan_memory(asked(zero_stage=2), cards("1.5B")).engine.zero_stage == 2


def test_more_is_in_flight_only_where_the_cache_holds_it():
    chosen = [plan_memory(asked(fast=True), cards(model)).responses_in_flight(8) for model in ("1.5B", "8B")]
    assert chosen == [2048, 1024]
    assert plan_memory(asked(partial_rollouts=True, rollouts_in_flight=200), cards("8B")).responses_in_flight(8) == 1600


def test_stage_3_keeps_its_gradients_and_shards_its_reference():
    footprint = Footprint(ModelShape(32e9, 64, 5120, 27_648, 152_064, 1024), 8, 80 * GIB)
    parts = footprint.by_phase(asked(zero_stage=3, beta=0.1))["generate"]
    assert (round(parts["gradients"], -10), parts["reference"]) == (2e10, 8e9)
    assert footprint.by_phase(asked(lora_rank=8, beta=0.1))["train"]["reference"] == 0


def test_a_split_that_vllm_would_refuse_is_refused_and_never_advised():
    with pytest.raises(UserError, match=r"12 attention heads .* one of: 1, 2, 4\.$"):
        plan_memory(asked(num_gpus_per_actor=8), cards("1.5B"))
    odd = Footprint(replace(SHAPES["30B-A3B"], heads=15, kv_heads=5), 8, 80 * GIB)
    assert "num_gpus_per_actor" not in (flags_that_would_fit(asked(), odd) or {})
    assert [each for each in range(1, 13) if SHAPES["1.5B"].splits_over(each)] == [1, 2, 4, 6, 12]
    assert not replace(SHAPES["1.5B"], kv_heads=4).splits_over(6)


def test_a_key_head_is_never_split_between_gpus():
    sizes = [cards("30B-A3B").cache_bytes_per_token(asked(num_gpus_per_actor=each)) for each in (1, 2, 4, 8)]
    assert sizes == [98_304, 49_152, 24_576, 24_576]


MEMORY_FLAGS = st.fixed_dictionaries(
    {},
    optional={
        "vllm_gpu_ratio": st.sampled_from([0.1, 0.35, 0.9]),
        "max_tokens_per_device": st.sampled_from([2000, 300_000]),
        "zero_stage": st.sampled_from([2, 3]),
        "num_gpus_per_actor": st.sampled_from([1, 4]),
        **dict.fromkeys(["vllm_sleep", "gradient_checkpointing", "adam_offload", "ref_offload"], st.booleans()),
    },
)


@settings(max_examples=40)
@given(MEMORY_FLAGS, st.sampled_from(list(SHAPES)), st.sampled_from([24, 80, 140]), st.sampled_from([0, 0.1]))
def test_given_flags_are_obeyed_and_the_advice_fits(flags, model, gib, beta):
    config, footprint = asked(**flags, beta=beta), cards(model, gib)
    planned = plan_memory(config, footprint)
    assert flags.items() <= planned.values().items()
    assert {name for name, value in planned.values().items() if value != config.values()[name]} <= {
        *PLANNED,
        "zero_stage",
    }
    if shortfalls(planned, footprint) and (advice := flags_that_would_fit(config, footprint)):
        larger = replace(footprint, ranks=8 * advice.get("num_groups", 1))
        assert not shortfalls(plan_memory(asked(**flags | advice, beta=beta), larger), larger)


def test_a_strict_plan_that_does_not_fit_exits_2_with_one_way_out(flags, capsys):
    words = arguments(flags | {"print_plan": True, "strict": True, "max_tokens_per_device": 10**9})
    with pytest.raises(SystemExit, match="2"):
        cli.main(words)
    plan = capsys.readouterr().out
    assert plan.count("Will not fit") == plan.count("It would fit with: --max_tokens_per_device=") == 1


def error_at_each_choice(world, pretrain):
    stock, errors = Models.set_recompute, []
    for recompute in (Recompute(0.5), Recompute(0, keeps_logits=True)):
        Models.set_recompute = lambda self, *_, chosen=recompute: stock(self, chosen.layer_share > 0, chosen)
        try:
            errors.append(compare_with_naive(world, make_groups(), pretrain=pretrain, max_tokens_per_device=40)[0])
        finally:
            Models.set_recompute = stock
    return max(errors)


def test_gradients_match_the_naive_ones_at_each_choice(world, models, monkeypatch):
    monkeypatch.setattr("grpocli.model.head.KEPT_EXPONENTIALS", 0)
    assert error_at_each_choice(world, models()) < TOLERANCE
    assert on_two_ranks(error_at_each_choice, models()) < TOLERANCE


def test_only_the_planned_layers_are_recomputed(world, models):
    learner = make_learner(world, pretrain=models(), beta=0)[1]
    learner.follow(100, True, Recompute(0.5))
    set_training(policy := learner.models.policy, True)
    assert [layer.training and layer.gradient_checkpointing for layer in policy.backbone.layers] == [True, False]


@pytest.mark.parametrize("changes", [{}, {"preset": "ppo", "swap_optimizer": True}, {"fp16": True}], ids=str)
def test_rehearsing_the_largest_pack_changes_no_result(world, flags, changes, monkeypatch):
    flags |= changes
    train(world, flags, run_dir=flags["run_dir"] + "-plain")
    build = training.wiring.build_learner

    def rehearsed(*parts):
        (learner := build(*parts)).rehearse(100, 30)
        return learner

    monkeypatch.setattr(training.wiring, "build_learner", rehearsed)
    interrupt(world, flags, 1)
    train(world, flags)
    assert_same_run(flags["run_dir"], flags["run_dir"] + "-plain")


@pytest.mark.parametrize(("excess", "is_kept"), [(0.9, True), (3, False)])
def test_activations_that_exceed_the_estimate_are_planned_for(world, monkeypatch, excess, is_kept):
    config, footprint, packs = asked(), cards("1.5B"), []
    planned = plan_memory(config, footprint)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    per_token = excess * footprint.activation_bytes(planned)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 9 * GIB + packs[-1] * per_token)
    monkeypatch.setattr(Learner, "rehearse", lambda _, tokens, longest: packs.append(tokens))
    monkeypatch.setattr(Learner, "follow", lambda *_: None)
    confirmed = confirm_plan(config, planned, footprint, Learner.__new__(Learner), world)
    assert (confirmed == planned, confirmed.sampler, packs[-1]) == (
        is_kept,
        planned.sampler,
        confirmed.engine.max_tokens_per_device,
    )
    assert not shortfalls(confirmed, replace(footprint, activation_factor=excess))


def test_a_checkpoint_moves_to_another_size_of_device(world, flags, monkeypatch):
    flags["learning_rate"] = 1e-4
    train(world, flags, run_dir=flags["run_dir"] + "-plain")
    interrupt(world, flags, 1)
    measure = startup_memory.measure_footprint
    monkeypatch.setattr(startup_memory, "measure_footprint", lambda *parts: replace(measure(*parts), capacity=2 * GIB))
    train(world, flags)
    assert largest_difference(final_weights(flags["run_dir"]), final_weights(flags["run_dir"] + "-plain")) < 1e-5
