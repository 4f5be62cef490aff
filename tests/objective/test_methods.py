"""The stability options, the newer presets, and users' own advantages and surrogates."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import naive
import numpy as np
import pytest
import torch
from harness import (
    assert_same_run,
    compare_with_naive,
    make_learner,
    metrics_of,
    on_two_ranks,
    record_updates,
    relative_error,
    train,
    watch_rollouts,
)
from sweep import sampled
from tiny import REWARDS, make_groups, make_tokenizer, with_loss_masks
from torch.utils._python_dispatch import TorchDispatchMode

from grpocli.config.hardware import settle
from grpocli.config.notes import notes
from grpocli.config.resolve import resolve
from grpocli.config.sections import OptimiserConfig
from grpocli.errors import RunError, UserError
from grpocli.learner.schedule import learning_rate_factor
from grpocli.model import head
from grpocli.objective.surrogates import SURROGATES, Surrogate, reinforce
from grpocli.run import Run, open_run

OFF_POLICY = {"steps_per_generation": 2, "num_ppo_epochs": 2, "learning_rate": 3e-3}
# Each with the metric that shows it acting.
OPTIONS = {
    "token_mask": ({"sampler_correction": "token_mask", "correction_band": "0.9,1.2"}, "frac_correction_masked"),
    "sequence_truncate": ({"sampler_correction": "sequence_truncate", "tis_c": 1.05}, "frac_correction_capped"),
    "sequence_mask": ({"sampler_correction": "sequence_mask", "tis_c": 1.05}, "frac_correction_masked"),
    "geometric_mask": (
        {"sampler_correction": "geometric_mask", "correction_band": "0.8,1.2"},
        "frac_correction_masked",
    ),
    "entropy": ({"entropy_coef": 0.3}, "entropy"),
    "dual_clip": ({"dual_clip": 1.05}, "dual_clipfrac"),
    "sapo": ({"preset": "sapo"}, "sapo_gate"),
    "dppo": ({"surrogate": "dppo", "epsilon": 0.01, "epsilon_high": 0.02}, "pg_clipfrac"),
    "batch_standardised": ({"advantage": "batch_standardised"}, "adv_batch_std"),
    "maxrl": ({"preset": "maxrl"}, "adv_max"),
    "pass_at_k": ({"advantage": "pass_at_k", "pass_k": 2}, "pass_at_k"),
    "prompt": ({"loss_aggregation": "prompt"}, "adv_max"),
    "scalerl": ({"preset": "scalerl", "lr_warmup_steps": 0, "dynamic_sampling": "off", "adam_eps": 1e-8}, "adv_max"),
    "teacher": ({"teacher": True, "distill_coef": 0.5}, "teacher_kl"),
    "distill": ({"preset": "distill", "teacher": True}, "teacher_kl"),
    "thinking": ({"thinking_budget": 3, "critic_type": "grpo", "importance_sampling_level": "sequence"}, "adv_max"),
    "thinking_ppo": ({"thinking_budget": 3, "preset": "ppo", "kl_penalty_coef": 0.1, "gamma": 0.9}, "critic_loss"),
    "renormalise": ({"renormalise": True, "top_k": 12, "top_p": 0.8, "entropy_coef": 0.1, "teacher": True}, "entropy"),
}


def option(name, models):
    flags = {"pretrain": models(), "ref_pretrain": models(seed=1), "beta": 0} | OPTIONS[name][0]
    return flags | ({"teacher": models("qwen3")} if "teacher" in flags else {})


def groups_for(flags):
    """Under a thinking budget, the longer responses hold inserted tokens."""
    if "thinking_budget" not in flags:
        return make_groups()
    return with_loss_masks(make_groups(), lambda places: (places < 3) | (places >= 6) | (len(places) <= 6))


def errors(world, variants):
    return {name: compare_with_naive(world, groups_for(flags), **flags)[0] for name, flags in variants.items()}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_has_the_naive_gradient_on_and_off_policy(world, models, name):
    flags = option(name, models) | OFF_POLICY
    error, _, metrics = compare_with_naive(world, groups_for(flags), **flags, max_tokens_per_device=30)
    assert error < 1e-4
    assert metrics[f"train/{OPTIONS[name][1]}"] != 0


@pytest.mark.slow
def test_each_option_at_another_budget_on_two_ranks_and_off_the_fast_path(world, models):
    variants = {name: option(name, models) | OFF_POLICY | {"max_tokens_per_device": 4096} for name in OPTIONS}
    variants["sharded"] = variants["renormalise"] | {"zero_stage": 3, "ref_offload": True}
    variants["stock"] = variants["renormalise"] | {"pretrain": models("softcapped"), "beta": 0.1}
    assert {name: error for name, error in on_two_ranks(errors, variants).items() if not error < 1e-4} == {}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_with_responses_carried_over(world, flags, models, name):
    sizes = {"partial_rollouts": True, "generate_max_length": 30, "max_steps": 3, "steps_per_generation": 1}
    flags |= option(name, models) | sizes | {"adam_beta_1": 0, "max_norm": 0, "learning_rate": 3e-3}
    config = resolve(flags | {"reward_fn": f"{REWARDS}:has_seven", "incorrect_reward": 0, "accuracy_from": "has_seven"})
    with open_run(config, world) as run:
        rollouts = watch_rollouts(run)
        snapshots, gradients = record_updates(run.learner)
        run.execute()
    assert metrics_of(flags["run_dir"])[-1]["rollout/frac_stale_tokens"] > 0
    ((expected, _),) = naive.gradients(config.values(), rollouts[-1], [range(16)], snapshots[-1:])
    assert relative_error(gradients[-1], expected) < 1e-4


def test_the_entropy_bonus_and_kept_tokens_never_hold_the_full_logits(world, models, monkeypatch):
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 1)
    flags = option("renormalise", models)
    assert compare_with_naive(world, make_groups(), **flags)[0] < 1e-4
    widths = []

    class Widths(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            widths.extend(result.shape[1:] if isinstance(result, torch.Tensor) and result.shape[:1] == (50,) else ())
            return result

    hidden, layer = torch.randn(50, 4, requires_grad=True), torch.nn.Linear(4, 1000)
    with Widths():
        head.target_logprobs(hidden, layer, torch.arange(50), 0.7, trains_entropy=True)[1].sum().backward()
    assert max(widths) == 8
    assert hidden.grad.any()


@pytest.mark.parametrize("preset", sampled(["scalerl", "sapo", "maxrl"], "scalerl"))
def test_each_new_preset_raises_the_reward(world, flags, preset):
    changes = {"num_samples": 8, "max_steps": 10, "learning_rate": 3e-3, "lr_warmup_steps": 4}
    train(world, flags | changes, preset=preset, reward_fn=f"{REWARDS}:has_seven")
    rewards = [each["actor/rewards"] for each in metrics_of(flags["run_dir"])]
    assert fmean(rewards[-3:]) > rewards[0] + 0.3


@pytest.mark.slow
def test_distilling_needs_no_golds_and_one_sample_and_passes_on_what_the_teacher_learned(world, flags, tmp_path):
    train(world, flags, max_steps=8, num_samples=8, learning_rate=3e-3, run_dir=tmp_path / "teacher")
    Path(flags["prompt_data"]).write_text("".join(f'{{"problem": "{n}+{n % 7}="}}\n' for n in range(16)))
    del flags["num_samples"]
    flags |= {"preset": "distill", "teacher": tmp_path / "teacher" / "saved_models" / "step_00008"}
    flags |= {"max_steps": 12, "rollout_batch_size": 16, "learning_rate": 3e-3}
    train(world, flags)
    first, *_, last = metrics_of(flags["run_dir"])
    assert first["actor/num_data"] == 16
    assert last["train/teacher_kl"] < first["train/teacher_kl"] / 2
    assert last["actor/rewards"] > first["actor/rewards"] + 0.15
    del flags["reward_fn"]
    train(world, flags, max_steps=1, run_dir=tmp_path / "unrewarded")
    assert metrics_of(tmp_path / "unrewarded")[0]["train/policy_grad_norm"] > 0


def test_a_teacher_with_another_tokenizer_is_refused(world, flags, models, tmp_path, monkeypatch):
    naive.load(models()).save_pretrained(tmp_path / "teacher")
    monkeypatch.setattr("tiny.TOKENS", ["<s>", "</s>", "<unk>", *"9876543210+"])
    make_tokenizer().save_pretrained(tmp_path / "teacher")
    with pytest.raises(UserError, match="tokenizer of --teacher differs"):
        train(world, flags, teacher=tmp_path / "teacher")


def test_a_renormalising_learner_agrees_with_the_sampler(world, flags):
    train(world, flags, renormalise=True, top_p=0.5)
    assert all(each["train/sampler_learner_logprob_gap_max"] < 1e-4 for each in metrics_of(flags["run_dir"]))
    assert metrics_of(flags["run_dir"])[0]["train/entropy"] < np.log(16)


def test_warm_up_steps_apply_to_a_constant_rate_and_adam_gets_its_epsilon(world, models):
    config = OptimiserConfig(lr_scheduler="constant", lr_warmup_steps=4)
    assert [learning_rate_factor(config, update, 100) for update in (0, 1, 3, 99)] == [0.25, 0.5, 1, 1]
    _, learner = make_learner(world, pretrain=models(), beta=0, adam_eps=1e-15)
    assert {group["eps"] for group in learner.models.engine._adam.param_groups} == {1e-15}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"preset": "distill"}, "Pass --teacher"),
        ({"teacher": "t", "dynamic_sampling": "filter"}, "teaches on every group"),
        ({"advantage": "maxrl", "incorrect_reward": -1}, "--incorrect_reward can make negative"),
        ({"advantage": "pass_at_k", "pass_k": 4}, "every advantage is 0"),
        ({"advantage": "pass_at_k", "overlong_buffer": 2}, "would be lost"),
        ({"surrogate": "cispo", "dual_clip": 3}, "is a log-prob"),
        ({"surrogate": "dppo", "sampler_correction": "token_mask"}, "Remove --sampler_correction"),
        ({"surrogate": "dppo", "preset": "gspo"}, "one ratio for each token"),
        ({"tis_c": None, "sampler_correction": "token_mask"}, "turns the correction off"),
        ({"correction_band": "2,3"}, "around 1"),
        ({"thinking_budget": 8}, "no room to answer"),
        ({"surrogate": "dppo", "top_k": 9, "sampler": "vllm", "print_plan": True}, "Add --renormalise"),
        ({"surrogate": "mine"}, "dppo, file.py:name"),
    ],
    ids=str,
)
def test_contradictions_are_refused(flags, changes, message):
    with pytest.raises(UserError, match=message):
        settle(resolve(flags | changes), "cpu", 1)


def test_idle_options_are_named(flags):
    idle = {"correction_band": "0.5,2", "pass_k": 2, "distill_coef": 2, "renormalise": True, "epsilon": 0.1}
    text = "\n".join(notes(resolve(flags | idle | {"surrogate": "sapo", "dual_clip": 3})))
    assert [name for name in (*idle, "dual_clip") if f"--{name}" not in text] == []


def test_maxrl_stops_at_a_plugins_negative_reward(world, flags):
    with pytest.raises(RunError, match="maxrl divides by the mean reward"):
        train(world, flags, advantage="maxrl", reward_fn=f"{REWARDS}:sevens@-1")


PLUGINS = """
import torch
from grpocli.objective.advantages import AdvantageResult
from grpocli.objective.surrogates import SurrogateResult

def centred(inputs):
    return AdvantageResult(inputs.rewards - inputs.rewards.mean(1, keepdim=True), {"longest": inputs.lengths.max()})

def reinforce(inputs):
    return SurrogateResult(inputs.advantages * inputs.logprobs, metrics={"one": torch.ones_like(inputs.ratio)})

def declared(inputs):
    return inputs.advantages * inputs.logprobs

def wrongly_declared(inputs):
    return inputs.logprobs

declared.skips_zero_advantages = wrongly_declared.skips_zero_advantages = True

def summed(inputs):
    return inputs.ratio.sum()

def detached(inputs):
    return inputs.ratio.detach()

def across_the_pack(inputs):
    return inputs.ratio * inputs.advantages / len(inputs.ratio)

def divides(inputs):
    return inputs.rewards / inputs.rewards.std(1, keepdim=True)

def noisy(inputs):
    return torch.rand_like(inputs.rewards)

def misspelt(inputs):
    return inputs.reward
"""


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "objectives.py").write_text(PLUGINS)
    return tmp_path / "objectives.py"


def gradients_and_metrics(world, **flags):
    _, learner = make_learner(world, beta=0, **flags)
    _, gradients = record_updates(learner)
    metrics = learner.train(make_groups(), step=1)[0]
    return {name: each.numpy() for name, each in gradients[0].items()}, metrics


@pytest.mark.parametrize(
    ("name", "skips"), [pytest.param("reinforce", False, marks=pytest.mark.slow), ("declared", True)]
)
def test_plugins_give_the_built_in_gradient_with_their_metrics(world, models, plugins, name, skips):
    expected, _ = gradients_and_metrics(world, pretrain=models(), surrogate="reinforce")
    own = {"pretrain": models(), "advantage": f"{plugins}:centred", "surrogate": f"{plugins}:{name}"}
    run = (lambda function, **flags: function(world, **flags)) if skips else on_two_ranks
    gradient, metrics = run(gradients_and_metrics, **own, max_tokens_per_device=30)
    assert all(np.allclose(gradient[name], expected[name], atol=1e-7) for name in expected)
    assert (metrics["train/frac_tokens_skipped"] > 0, metrics.get("train/one")) == (skips, None if skips else 1)
    assert metrics["train/longest"] > 8


def test_plugins_resume_exactly_and_an_edit_is_noticed(world, flags, plugins, tmp_path):
    flags |= {"advantage": f"{plugins}:centred", "surrogate": f"{plugins}:reinforce", "save_ckpt": True}
    train(world, flags, run_dir=tmp_path / "unbroken")
    train(world, flags, max_steps=1)
    train(world, flags)
    assert_same_run(tmp_path / "unbroken", flags["run_dir"])
    plugins.write_text(PLUGINS + "# edited\n")
    with pytest.raises(UserError, match="the file in --advantage has changed"):
        train(world, flags, max_steps=3)


@pytest.mark.parametrize(
    ("flag", "name", "message"),
    [
        ("surrogate", "summed", r"shape \[\] for the objective"),
        ("surrogate", "detached", "has no gradient"),
        ("surrogate", "across_the_pack", "depends on the others in its pack"),
        ("surrogate", "wrongly_declared", "where the advantage is 0"),
        ("advantage", "divides", "not finite"),
        ("advantage", "noisy", "deterministic"),
        ("advantage", "misspelt", "AttributeError"),
    ],
)
def test_a_faulty_plugin_is_found_before_a_model_loads(world, flags, plugins, monkeypatch, flag, name, message):
    monkeypatch.setattr(Run, "__init__", lambda *_: pytest.fail("weights were about to load"))
    with pytest.raises(UserError, match=message):
        train(world, flags | {flag: f"{plugins}:{name}"})


def test_a_surrogates_own_metrics_are_logged(world, flags, monkeypatch):
    def with_a_metric(inputs):
        return replace(reinforce(inputs), metrics={"doubled_ratio": 2 * inputs.ratio})

    monkeypatch.setitem(SURROGATES, "reinforce", Surrogate(with_a_metric, ""))
    train(world, flags, surrogate="reinforce", max_steps=1)
    assert metrics_of(flags["run_dir"])[0]["train/doubled_ratio"] == 2
