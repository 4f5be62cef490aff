"""The plan for the learner, judged by a trace of the real one under DeepSpeed at full size."""

from itertools import product

import pytest
from harness import in_a_process
from sweep import sampled

from grpocli.config.memory.sizes import GIB

pytestmark = pytest.mark.slow

MODELS = ("Qwen2.5-1.5B", "Qwen3-8B", "Qwen3.5-2B", "Gemma-2-2B", "Gemma-3-4B", "OLMoE-1B-7B")
CASES = list(product(MODELS, ("whole", "lora"), (1, 2)))
IN_CI = [("Qwen3-8B", "whole", 2), ("Gemma-2-2B", "lora", 2), ("OLMoE-1B-7B", "whole", 1)]
OTHER_RUNS = {
    "one card of 24": ("Qwen2.5-7B", 24, {"gpus": 1, "lora_rank": 32}),
    "one card of 40": ("Qwen3-8B", 40, {"gpus": 1, "lora_rank": 32}),
    "recurrent layers on one card": ("Qwen3.5-4B", 24, {"gpus": 1, "lora_rank": 32}),
    "long responses": ("Qwen3-8B", 80, {"generate_max_length": 32_768}),
    "a reference": ("Qwen2.5-1.5B", 80, {"beta": 0.04}),
    "not compiled": ("Qwen2.5-1.5B", 80, {"compile": False}),
    "scaled logits": ("Granite-3.3-2B", 80, {}),
    "adapted experts": ("OLMoE-1B-7B", 80, {"lora_rank": 32, "target_modules": "all-linear"}),
}


def _trace(*args, **kwargs):
    from traced_learner import trace

    return trace(*args, **kwargs)


def assert_the_plan_is_close_and_safe(model, gib, **flags):
    found = in_a_process(_trace, model, gib, **flags)
    assert 0.75 <= found.training / found.planned["train"] <= 1
    assert found.loading <= found.planned["train"]
    assert found.generating <= found.planned["generate"] + GIB / 8


@pytest.mark.parametrize("case", sampled(CASES, *IN_CI), ids=str)
def test_the_traced_peak_is_under_the_plans_and_at_least_three_quarters_of_it(case):
    model, weights, stage = case
    # Stage 1 holds the whole gradient, which for these two needs an H200.
    gib = 140 if (weights, stage) == ("whole", 1) and model in ("Qwen3-8B", "OLMoE-1B-7B") else 80
    assert_the_plan_is_close_and_safe(model, gib, zero_stage=stage, lora_rank=32 if weights == "lora" else 0)


@pytest.mark.parametrize("name", sampled(OTHER_RUNS, "one card of 24"))
def test_so_is_that_of_other_runs(name):
    model, gib, flags = OTHER_RUNS[name]
    assert_the_plan_is_close_and_safe(model, gib, **flags)


REHEARSALS = {
    "the step is the peak of small packs": ("Qwen2.5-1.5B", 40, {"gpus": 1}),
    "whole logits": ("Gemma-2-2B", 40, {}),
}


@pytest.mark.parametrize("name", sampled(REHEARSALS, "the step is the peak of small packs"))
def test_a_rehearsal_shrinks_a_plan_that_would_run_out_of_memory(name):
    model, gib, flags = REHEARSALS[name]
    with pytest.raises(RuntimeError, match="the meta device is full"):
        in_a_process(_trace, model, gib, activation_factor=0.2, **flags)
    found = in_a_process(_trace, model, gib, activation_factor=0.2, rehearses=True, **flags)
    assert 0.6 < found.training / (gib * GIB) < 0.93


@pytest.mark.sweep
def test_a_rehearsal_keeps_a_plan_that_is_right():
    plain, rehearsed = (in_a_process(_trace, "Qwen3-8B", 80, rehearses=each).config for each in (False, True))
    assert (plain.engine, plain.recompute) == (rehearsed.engine, rehearsed.recompute)
