"""The memory planner: what it chooses, that given flags are obeyed, and that no choice changes a result."""

import re
from dataclasses import replace

import pytest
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
from planned import asked, cards, shape
from tiny import make_groups

from grpocli import cli
from grpocli.cluster import host_memory
from grpocli.config.config import Recompute
from grpocli.config.memory.advice import how_to_fit
from grpocli.config.memory.planner import PLANNED, plan_memory, shortfalls
from grpocli.config.memory.sizes import GIB
from grpocli.errors import UserError
from grpocli.learner.models import Models
from grpocli.loop import training
from grpocli.model.loading import set_training
from grpocli.report.memory_plan import why_it_will_be_slow, why_it_will_not_fit
from grpocli.startup import memory as startup_memory

SMALL, LARGE, MIXTURE = "Qwen2.5-1.5B", "Qwen3-8B", "Qwen3-30B-A3B"


def flags_that_would_fit(config, footprint):
    advice = how_to_fit(config, footprint)
    return advice and advice.flags


@pytest.mark.parametrize("length", [4096, 32_768])
@pytest.mark.parametrize("model", [SMALL, LARGE, MIXTURE])
def test_with_no_memory_flag_a_plan_fits_or_says_what_would(model, length):
    config, footprint = asked(generate_max_length=length), cards(model)
    assert bool(shortfalls(plan_memory(config, footprint), footprint)) == (model == MIXTURE)
    if model == MIXTURE:
        flags = flags_that_would_fit(config, footprint)
        assert flags.keys() <= {"zero_stage", "num_gpus_per_actor"}
        assert not shortfalls(plan_memory(asked(generate_max_length=length, **flags), footprint), footprint)


def test_the_card_is_used():
    small, large = (plan_memory(asked(), cards(model)) for model in (SMALL, LARGE))
    assert not small.model.gradient_checkpointing
    assert small.engine.max_tokens_per_device >= 8192
    assert cards(SMALL).cached_tokens(small) >= 128 * 4096
    assert cards(LARGE).cached_tokens(large) >= 200_000
    assert large.sampler.vllm_sleep
    assert 0 < cards(LARGE).learner(large).recomputed_layers <= 6


@pytest.mark.parametrize(("model", "gib", "tokens"), [("Qwen2.5-7B", 24, 30_000), (LARGE, 40, 100_000)])
def test_lora_fits_one_card_since_the_frozen_weights_are_on_it_once(model, gib, tokens):
    footprint = cards(model, gib, gpus=1)
    planned = plan_memory(asked(gpus=1, lora_rank=32), footprint)
    assert not shortfalls(planned, footprint)
    assert (planned.swaps_base, planned.engine.adam_offload) == (True, False)
    assert footprint.cached_tokens(planned) >= tokens


def test_advice_keeps_to_the_users_cards_before_it_asks_for_more():
    assert flags_that_would_fit(asked(gpus=1), cards("Qwen2.5-7B", 24, gpus=1)) == {"lora_rank": 32}
    assert "num_groups" not in flags_that_would_fit(asked(gpus=1, lora_rank=32), cards(MIXTURE, 40, gpus=1))


def test_a_cache_of_a_few_sequences_is_named_with_a_faster_run():
    config, footprint = asked(gpus=1, lora_rank=32, generate_max_length=16_384), cards(LARGE, 40, gpus=1)
    planned = plan_memory(config, footprint)
    assert not shortfalls(planned, footprint)
    assert re.search(r"holds only \d\. .* --generate_max_length=\d+$", why_it_will_be_slow(config, planned, footprint))


def test_advice_shortens_responses_no_more_than_it_must():
    one_card = {"gpus": 1, "lora_rank": 32, "prompt_max_length": 256}
    footprint = cards(LARGE, 24, gpus=1)
    assert flags_that_would_fit(asked(**one_card), footprint) == {"generate_max_length": 3584}
    long = asked(**one_card, eval_data="held", eval_generate_max_length=32_768)
    assert flags_that_would_fit(long, footprint) == {"generate_max_length": 3584, "eval_generate_max_length": 8192}


@pytest.mark.parametrize(
    ("model", "split", "values"),
    [
        ("Moonlight-16B-A3B", 1, 27 * 5120 * (512 + 64)),
        ("Moonlight-16B-A3B", 8, 27 * 5120 * (512 + 64)),  # every GPU holds the whole latent
        ("Gemma-3-1B", 1, (4 * 5120 + 24 * 512) * 2 * 256),  # 22 layers with a window take the blocks of 24
        ("Gemma-4-26B-A4B", 1, (5 * 5120 + 25 * 1024) * 2 * 8 * 256),
    ],
)
def test_what_a_sequence_takes_of_the_cache_follows_the_kind_of_attention(model, split, values):
    vllm = cards(model).vllm(asked(num_gpus_per_actor=split))
    assert vllm.share_for(3) - vllm.share_for(2) == pytest.approx(2 * values, rel=0.05)


def test_a_plan_without_data_refuses_a_length_that_the_model_cannot_take(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments({"pretrain": flags["pretrain"], "print_plan": True, "generate_max_length": 10**6}))
    assert "leaves no room for a prompt" in capsys.readouterr().err


def test_a_small_first_trial_leaves_vllm_8_gib_beside_its_weights():
    planned = plan_memory(asked(rollout_batch_size=8, generate_max_length=1024), footprint := cards("Qwen2.5-7B"))
    assert footprint.vllm(planned).share - footprint.vllm(planned).weights >= 8 * GIB


def test_the_longest_sequence_includes_evaluations():
    flags = {"gpus": 1, "lora_rank": 32, "eval_data": "held", "eval_generate_max_length": 32_768}
    config, footprint = asked(**flags), cards(LARGE, 24, gpus=1)
    problem = why_it_will_not_fit(config, plan_memory(config, footprint), footprint)
    assert re.search("one sequence of 33,792 tokens.* --eval_generate_max_length=", problem)


def test_what_the_host_cannot_hold_does_not_fit():
    config, footprint = asked(), replace(cards(LARGE, 40), host_capacity=8 * GIB)
    problem = why_it_will_not_fit(config, plan_memory(config, footprint), footprint)
    assert re.search(r"of the host's memory, and the job has 64 .*--mem.* It would fit.* with", problem)


@pytest.mark.parametrize(
    ("line", "limit_file"),
    [("0::/job/step", "job/memory.max"), ("5:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_the_hosts_memory_is_what_the_job_was_granted(tmp_path, monkeypatch, line, limit_file):
    (tmp_path / "own").write_text(f"3:cpu:/other\n{line}\n")
    (tmp_path / limit_file).parent.mkdir(parents=True)
    (tmp_path / limit_file).write_text(f"{GIB}\n")
    (tmp_path / "memory.max").write_text("max\n")
    monkeypatch.setattr(host_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    assert host_memory.granted_memory() == GIB


def test_a_sleeping_vllms_graphs_are_counted():
    asleep = [
        cards(LARGE).by_phase(plan_memory(asked(vllm_args=arguments), cards(LARGE)))["train"]["sampler"]
        for arguments in ("{}", '{"enforce_eager": true}')
    ]
    assert asleep[0] > asleep[1] + GIB / 2


def test_the_optimiser_is_offloaded_only_where_nothing_else_fits():
    assert [plan_memory(asked(), cards(LARGE, gib)).engine.adam_offload for gib in (80, 40)] == [False, True]


def test_packs_are_summed_on_each_rank_unless_a_stage_is_given():
    assert plan_memory(asked(), cards(SMALL)).engine.zero_stage == 1
    assert plan_memory(asked(zero_stage=2), cards(SMALL)).engine.zero_stage == 2


def test_more_is_in_flight_only_where_the_cache_holds_it():
    chosen = [plan_memory(asked(fast=True), cards(model)).responses_in_flight(8) for model in (SMALL, LARGE)]
    assert chosen == [2048, 1024]
    assert (
        plan_memory(asked(partial_rollouts=True, rollouts_in_flight=200), cards(LARGE)).responses_in_flight(8) == 1600
    )


def test_stage_3_keeps_its_gradients_and_shards_its_reference():
    footprint, parameters = cards(LARGE), shape(LARGE).parameters
    parts = footprint.by_phase(asked(zero_stage=3, beta=0.1))["generate"]
    assert (parts["gradients"], parts["reference"]) == (4 * parameters / 8, 2 * parameters / 8)
    assert footprint.by_phase(asked(lora_rank=8, beta=0.1))["train"]["reference"] == 0


def test_a_split_that_vllm_would_refuse_is_refused_and_never_advised():
    with pytest.raises(UserError, match=r"12 attention heads .* one of: 1, 2, 4\.$"):
        plan_memory(asked(num_gpus_per_actor=8), cards(SMALL))
    odd = replace(cards(MIXTURE), shape=replace(shape(MIXTURE), heads=15, kv_heads=5))
    assert "num_gpus_per_actor" not in (flags_that_would_fit(asked(), odd) or {})
    assert [each for each in range(1, 13) if shape(SMALL).splits_over(each)] == [1, 2, 4, 6, 12]
    assert not replace(shape(SMALL), kv_heads=4).splits_over(6)


def test_a_key_head_is_never_split_between_gpus():
    engines = [cards(MIXTURE).vllm(asked(num_gpus_per_actor=each)) for each in (1, 2, 4, 8)]
    sizes = [(each.share_for(2) - each.share_for(1)) / each.context for each in engines]
    assert sizes == pytest.approx([98_304, 49_152, 24_576, 24_576])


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


@settings(max_examples=25)
@given(
    MEMORY_FLAGS, st.sampled_from([SMALL, LARGE, MIXTURE]), st.sampled_from([24, 80, 140]), st.sampled_from([0, 0.1])
)
def test_given_flags_are_obeyed_and_the_advice_fits(flags, model, gib, beta):
    config, footprint = asked(**flags, beta=beta), cards(model, gib)
    planned = plan_memory(config, footprint)
    assert flags.items() <= planned.values().items()
    assert {name for name, value in planned.values().items() if value != config.values()[name]} <= {
        *PLANNED,
        "zero_stage",
    }
    if shortfalls(planned, footprint) and (advice := flags_that_would_fit(config, footprint)):
        larger = replace(footprint, ranks=8 * (nodes := advice.get("num_groups", 1)), nodes=nodes)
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
def test_rehearsing_the_largest_pack_changes_no_result(world, flags, finished, changes, monkeypatch):
    flags |= changes
    plain = finished(flags)
    build = training.wiring.build_learner

    def rehearsed(*parts):
        (learner := build(*parts)).rehearse(100, 30)
        return learner

    monkeypatch.setattr(training.wiring, "build_learner", rehearsed)
    interrupt(world, flags, 1)
    train(world, flags)
    assert_same_run(flags["run_dir"], plain)


def test_a_checkpoint_moves_to_another_size_of_device(world, flags, monkeypatch):
    flags["learning_rate"] = 1e-4
    train(world, flags, run_dir=flags["run_dir"] + "-plain")
    interrupt(world, flags, 1)
    measure = startup_memory.measure_footprint
    monkeypatch.setattr(startup_memory, "measure_footprint", lambda *parts: replace(measure(*parts), capacity=2 * GIB))
    train(world, flags)
    assert largest_difference(final_weights(flags["run_dir"]), final_weights(flags["run_dir"] + "-plain")) < 1e-5
