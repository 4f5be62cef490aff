"""The compiled kernels: the same gradient, no compiling after start-up, and a note where they cannot be used."""

import numpy as np
import pytest
import torch
from families import FAMILIES, write_family
from harness import (
    OFF_POLICY,
    TOLERANCE,
    compare_each,
    compare_with_naive,
    gradient,
    make_learner,
    metrics_of,
    on_two_ranks,
    train,
)
from sweep import sampled
from tiny import make_groups

from grpocli.inference.decoding.kv_cache import KVCache, prefill
from grpocli.model import compiler, fusion, head
from grpocli.records import ModelInput

EVERY_KERNEL = {"norm", "rotary_embedding", "gated_activation", "head_sums", "head_gradient"}


def kernels_of(learner):
    return {function.__name__ for function, *_ in learner.models.policy.compiler.passed}


@pytest.fixture
def eagerly(monkeypatch):
    """Everything but the compiler itself, which takes most of the time."""
    monkeypatch.setattr(compiler, "compiled", lambda function: function)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{}, {"gradient_checkpointing": True}, {"zero_stage": 3}, {"entropy_coef": 0.3}], ids=str
)
def test_the_compiled_gradient_equals_the_naive_one(world, models, changes, caplog):
    caplog.set_level("INFO", "grpocli")
    flags = {"pretrain": models(), "ref_pretrain": models(seed=1), "compile": True, "max_tokens_per_device": 40}
    assert compare_with_naive(world, make_groups(), **flags, **OFF_POLICY, **changes)[0] < TOLERANCE
    assert "uncompiled" not in caplog.text


@pytest.mark.slow
def test_compiled_kernels_on_two_sharded_ranks(models):
    flags = {"pretrain": models(), "compile": True, "zero_stage": 3, "gradient_checkpointing": True}
    ((error, _),) = on_two_ranks(compare_each, make_groups(), [flags | {"max_tokens_per_device": 30}]).values()
    assert error < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("family", sampled(["llama", "qwen3_moe", "gemma3_text", "phi3"], "llama"))
def test_nothing_compiles_again_as_pack_sizes_change(world, tmp_path, family):
    flags = {"pretrain": write_family(tmp_path, family), "compile": True, "gradient_checkpointing": True}
    _, learner = make_learner(world, **flags, **OFF_POLICY, max_tokens_per_device=64)
    assert kernels_of(learner) == EVERY_KERNEL
    with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        for seed in range(3):
            learner.train(make_groups(seed=seed), step=1)
    names = {event.name for event in profile.events()}
    assert "_CompiledBackward" in names
    assert not names & {"aten::rsqrt", "aten::silu", "aten::gelu", "aten::addcmul"}


@pytest.mark.slow
def test_compiled_half_precision_rounds_alike_with_and_without_gradients(world, models):
    flags = {"preset": "gspo", "learning_rate": 0, "num_ppo_epochs": 2, "epsilon": 0, "epsilon_high": 0}
    metrics, _ = gradient(world, make_groups(), pretrain=models(), bf16=True, compile=True, **flags)
    assert (metrics["train/pg_clipfrac"], metrics["train/pass_2/ratio"]) == (0, 1)


@pytest.mark.parametrize("kind", ["llama", "wide", "qwen3", "gpt2", "hybrid", "softcapped"])
def test_the_fused_wiring_gives_the_naive_gradient(world, models, eagerly, monkeypatch, kind):
    monkeypatch.setitem(head._COMPILED_WIDTH, "cpu", 24)
    assert compare_with_naive(world, make_groups(), pretrain=models(kind), compile=True, beta=0)[0] < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("family", sampled(FAMILIES, "qwen3_moe", "qwen3_5", "gemma3_text", "phi3"))
def test_every_family_can_be_fused(world, flags, tmp_path, eagerly, capsys, family):
    flags |= {"pretrain": write_family(tmp_path / "start", family), "max_steps": 1}
    train(world, flags, run_dir=tmp_path / "plain")
    train(world, flags, compile=True)
    assert "uncompiled" not in capsys.readouterr().out
    plain, fused = (metrics_of(each)[0]["train/policy_grad_norm"] for each in (tmp_path / "plain", flags["run_dir"]))
    assert fused == pytest.approx(plain, rel=1e-4)


def test_fusing_one_model_leaves_others_alone(world, models, eagerly, monkeypatch):
    assert kernels_of(make_learner(world, pretrain=models(), compile=True, beta=0)[1]) == EVERY_KERNEL
    monkeypatch.setattr(compiler.Compiler, "__call__", lambda *_, **__: pytest.fail("a plain model was fused"))
    assert compare_with_naive(world, make_groups(), pretrain=models(), beta=0)[0] < TOLERANCE


def test_a_cpu_decodes_plainly(world, models, eagerly, monkeypatch):
    policy = make_learner(world, pretrain=models(), compile=True, beta=0)[1].models.policy
    with torch.no_grad():
        (prompt,) = prefill(policy, [ModelInput(np.arange(5, 9, dtype=np.int32))])
        cache = KVCache(policy, prompt, rows=2, width=8)
        cache.load(slice(0, 2), prompt)
        calls = []
        monkeypatch.setattr(compiler, "compiled", lambda function: calls.append(function) or function)
        cache.decode(np.array([[5, 6], [4, 4]]))
    assert bool(calls) == (world.device.type != "cpu")


def no_toolchain(function):
    raise RuntimeError("no C++ compiler")


def wrong_norm_gradient(function):
    def run(kernel, *inputs):
        is_spoiled = function is compiler._backward and kernel.__name__ == "norm"
        return tuple(each * (1.01 if is_spoiled else 1) for each in function(kernel, *inputs))

    return run


@pytest.mark.parametrize(
    ("compiled", "note"),
    [
        (no_toolchain, "head gradient uncompiled, which is slower: compiling raised RuntimeError: no C++ compiler"),
        (wrong_norm_gradient, "runs its norm uncompiled, which is slower: the compiled result differs"),
    ],
)
def test_a_kernel_that_fails_its_trial_runs_plainly(world, models, monkeypatch, caplog, compiled, note):
    caplog.set_level("INFO", "grpocli")
    monkeypatch.setattr(compiler, "compiled", compiled)
    assert compare_with_naive(world, make_groups(), pretrain=models(), compile=True, beta=0)[0] < TOLERANCE
    assert caplog.text.count("uncompiled") == 1
    assert note in caplog.text


def test_a_model_that_fusing_would_change_runs_plainly(world, models, eagerly, monkeypatch, caplog):
    caplog.set_level("INFO", "grpocli")
    monkeypatch.setattr(fusion._PendingGate, "__mul__", lambda self, up: self.gate * up)
    assert compare_with_naive(world, make_groups(), pretrain=models(), compile=True, beta=0)[0] < TOLERANCE
    assert "its fused output differs" in caplog.text


@pytest.mark.parametrize("tokens", [1, 7, 300, 5117, 16_384, 40_001, 10**8])
def test_the_heads_chunks_are_aligned(tokens):
    width = head.chunk_width(tokens, "cuda", compiled=False)
    assert width % 8 == 0
    assert width == 8 or 0.5 < width * tokens / head.LOGITS_PER_CHUNK["cuda"] <= 1


@pytest.mark.parametrize("kind", ["llama", "scaled"])
def test_a_float32_head_does_not_round_the_logits(world, models, kind):
    def error(**flags):
        policy = make_learner(world, pretrain=models(kind), bf16=True, beta=0, **flags)[1].models.policy
        layer = policy.model.get_output_embeddings()
        hidden = torch.linspace(-9, 9, 640).view(10, 64).to(layer.weight)
        exact = (hidden.double() @ layer.weight.double().T).log_softmax(dim=-1)
        as_sampled = layer(hidden).float().log_softmax(dim=-1)
        as_trained = policy.score(hidden, torch.arange(10, device=world.device), 1.0)
        return (as_sampled - exact).abs().max(), (as_trained[0] - exact.diagonal()).abs().max()

    assert max(error(fp32_head=True)) < 1e-5 < 1e-3 < min(error())
