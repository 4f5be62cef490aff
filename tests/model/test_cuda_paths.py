"""What only a GPU would run, as far as it can be checked without one."""

import os
import socket
from contextlib import nullcontext
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from fake_cuda import Device, random_group, storageless_policy
from flash_kernels import flash_forward, varlen_2_11, varlen_2_13
from harness import compare_with_naive, make_learner, sample_all
from tiny import make_groups, make_prompt, make_tokenizer
from torch.nn.attention import varlen

from grpocli.checkup.bench import TINY
from grpocli.cluster import devices, network
from grpocli.cluster import world as world_module
from grpocli.cluster.placement import Placement
from grpocli.commands.launch import launch
from grpocli.config.hardware import settle
from grpocli.config.memory.sizes import GIB
from grpocli.config.memory.vllm import EngineLimits, sleep_level
from grpocli.config.resolve import resolve
from grpocli.errors import UserError
from grpocli.inference.decoding import flash_cache
from grpocli.inference.decoding.kv_cache import KVCache, prefill
from grpocli.inference.sampler import SamplingParams
from grpocli.inference.torch_sampler import TorchSampler
from grpocli.inference.vllm_inputs import EngineSize, engine_arguments
from grpocli.inference.vllm_sampler import check_vllm
from grpocli.learner.engine import deepspeed_config, import_deepspeed
from grpocli.learner.models import recompute_layers
from grpocli.model import attention, compiler
from grpocli.model.fusion import fuse
from grpocli.model.head import use_float32_logits
from grpocli.model.loading import set_training
from grpocli.model.weights import Weights
from grpocli.objective.losses import Targets, policy_loss
from grpocli.prompts.chat_format import ChatFormat
from grpocli.report.console import Console
from grpocli.report.phases import Phases

ON_A_GPU = {"pretrain": "model", "prompt_data": "data", "print_plan": True, "sampler": "vllm", "beta": 0}
SHAPE = TINY | {"vocab_size": 40_000}


def on_a_gpu(ranks=8, **flags):
    return settle(resolve(ON_A_GPU | flags), "cuda", ranks)


def train_one_pack(policy, samples, preset="gspo"):
    logprobs, _ = policy(samples, 0.7)
    lengths = torch.tensor([each.length for each in samples], device="meta")
    weights, advantages, old, sampled, reference = (torch.ones_like(logprobs) for _ in range(5))
    targets = Targets(lengths, weights, advantages, old, sampled, reference)
    loss = policy_loss(logprobs, targets, on_a_gpu(preset=preset, beta=0.1).objective).total
    assert (logprobs.dtype, loss.dtype) == (torch.float32, torch.float32)
    loss.backward()
    assert all(each.grad.dtype == each.dtype and each.grad.is_meta for each in policy.parameters())


def fuse_eagerly(policy, monkeypatch):
    monkeypatch.setattr(compiler, "compiled", lambda function: function)
    monkeypatch.setattr(compiler, "_trial_problem", lambda *_: None)
    policy.compiler = compiler.Compiler()
    fuse(policy.backbone, policy.compiler)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fused", [False, True])
def test_a_training_pass_meets_each_kernel_with_the_right_tensors(dtype, fused, monkeypatch):
    policy = storageless_policy(SHAPE, dtype)
    recompute_layers(policy)
    set_training(policy, True)
    if fused:
        fuse_eagerly(policy, monkeypatch)
    with Device() as device:
        train_one_pack(policy, random_group(30, [2500, 2470], 40_000))
    assert (device.calls["torch_attn._varlen_attn"], device.calls["torch_attn._varlen_attn_backward"]) == (4, 2)
    widths = {second[1] for _, second, _ in device.products}
    assert max(widths) < 40_000, "the head is chunked"
    assert all(width % 8 == 0 for width in widths)
    assert {result for *_, result in device.products} == {dtype}


def test_a_float32_head_sums_half_precision_products_in_float32():
    policy = storageless_policy(SHAPE)
    policy.float32_head = True
    use_float32_logits(head := policy.model.get_output_embeddings())
    with Device() as device:
        train_one_pack(policy, random_group(5, [9, 7], 40_000), "grpo")
        with torch.no_grad():
            assert head(torch.empty(3, 1, 128, dtype=torch.bfloat16, device="meta")).shape == (3, 1, 40_000)
    assert {result for _, second, result in device.products if second[1] == 40_000} == {torch.float32}


def test_masked_attention_gets_what_the_memory_efficient_kernel_needs(monkeypatch):
    calls, stock = [], F.scaled_dot_product_attention

    def door(query, key, value, mask, *, scale, enable_gqa=False):
        calls.append(query.shape)
        assert not enable_gqa
        assert query.shape[1] == key.shape[1] == value.shape[1]
        assert query.dtype == key.dtype == value.dtype == mask.dtype
        return stock(query, key, value, mask, scale=scale)

    monkeypatch.setattr(F, "scaled_dot_product_attention", door)
    policy = storageless_policy(SHAPE, flash=False)
    with Device():
        train_one_pack(policy, random_group(5, [9, 7], 40_000))
        with torch.no_grad():
            (prompt,) = prefill(policy, [random_group(5, [1], 40_000)[0].prompt.input])
            cache = KVCache(policy, prompt, rows=3, width=40)
            cache.load(slice(0, 3), prompt)
            cache.move([2], [0], 5)
            assert cache.decode(np.array([[7, 8], [5, 5]])).shape == (2, 128)
    assert len(calls) == 2 * (2 + 2 + 1 + 1), "training attends again in backward, since most keys are copies"


@pytest.mark.parametrize("kernel", [varlen_2_11, varlen_2_13])
@pytest.mark.parametrize("kind", ["qwen2", "sliding"])
def test_the_flash_layout_gives_the_naive_gradient(world, models, monkeypatch, kind, kernel):
    start = attention.SegmentAttention.__init__
    monkeypatch.setattr(attention.SegmentAttention, "__init__", lambda *args, flash: start(*args, flash=True))
    monkeypatch.setattr(varlen, "varlen_attn", kernel)
    assert make_learner(world, pretrain=models(kind), beta=0)[1].models.policy.path.packed
    assert compare_with_naive(world, make_groups(), pretrain=models(kind), beta=0)[0] < 1e-4


@pytest.mark.parametrize("kind", ["qwen2", "sliding"])
def test_decoding_by_flash_attention_gives_the_same_samples(world, models, monkeypatch, kind):
    def sample():
        sampler = TorchSampler(ChatFormat(make_tokenizer(), frozenset({1})), cache_bytes=1e9)
        sampler.wake(Weights(policy, nullcontext))
        prompts = [make_prompt(key, list(range(5, 5 + length))) for key, length in enumerate([2, 9, 20])]
        return sample_all(sampler.open_batch(sampling := SamplingParams(6, 24)), prompts, sampling)

    policy = make_learner(world, pretrain=models(kind), beta=0)[1].models.policy
    plain = sample()
    policy.path = replace(policy.path, flash=True)
    monkeypatch.setattr(varlen, "varlen_attn", varlen_2_11)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_forward)
    monkeypatch.setattr(flash_cache, "_MOST_SEQUENCES", 34)  # so that rows wait, and are padded as they thin out
    finished = sample()
    assert len(finished) == len(plain)
    for key, trajectory in finished.items():
        assert trajectory.token_ids == plain[key].token_ids
        assert trajectory.logprobs.tolist() == pytest.approx(plain[key].logprobs.tolist(), abs=1e-4)


def test_a_long_prompts_keys_are_not_kept_once_for_each_response():
    policy = storageless_policy(SHAPE)
    set_training(policy, True)
    kept = []
    for responses in ([4] * 2, [4] * 64):
        with Device() as device:
            hidden = policy.hidden_states(random_group(4000, responses, 40_000))[0]
            kept.append(device.live)
            hidden.sum().backward()
    assert kept[1] < 1.5 * kept[0]


def test_defaults_on_a_gpu():
    config = on_a_gpu(fp32_head=True, vllm_args='{"hf_overrides": {"a": 1}, "quantization": "fp8"}')
    arguments = engine_arguments(config, EngineSize(100, 0, EngineLimits(7, 2048)), 0)
    assert (config.model.compile, config.dtype_name, arguments["enable_prefix_caching"]) == (True, "bfloat16", True)
    assert (arguments["hf_overrides"], arguments["quantization"]) == ({"a": 1, "head_dtype": "float32"}, "fp8")
    assert (arguments["max_num_seqs"], arguments["max_num_batched_tokens"]) == (7, 2048)
    assert [sleep_level(each.sampler) for each in (config, on_a_gpu(vllm_args='{"speculative_config": {}}'))] == [2, 1]
    assert deepspeed_config(config.engine, 2, 1.0, torch.bfloat16, 10**9, "cuda")["zero_optimization"]["overlap_comm"]
    assert import_deepspeed().ops.__compatible_ops__ == {}


def test_a_gpu_without_bfloat16():
    assert settle(resolve(ON_A_GPU), "cuda", 1, native_bf16=False).dtype_name == "float16"
    assert settle(resolve(ON_A_GPU | {"bf16": False}), "cuda", 1, native_bf16=False).dtype_name == "float32"
    with pytest.raises(UserError, match="--no-bf16 --fp16"):
        settle(resolve(ON_A_GPU | {"bf16": True}), "cuda", 1, native_bf16=False)


def test_an_old_driver_is_named_with_the_way_out(monkeypatch, tmp_path):
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat Aug 19")
    monkeypatch.setattr(devices, "_DRIVER_FILE", tmp_path / "version")
    monkeypatch.setattr("grpocli.cluster.signals.StopRequest.listen", lambda _: None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(UserError, match=r"535\.104\.05.*driver 580 or newer.*--device cpu"):
        launch(resolve({"demo": True}))


def test_claiming_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    device = devices.claim_device(Placement(11, 16, 3, 8), "cuda")
    world_module._prepare_environment(device, cores=8)
    assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert os.environ["VLLM_CACHE_ROOT"].endswith("_3")
    assert "OMP_NUM_THREADS" not in os.environ


def test_tensor_parallelism_needs_its_gpus_in_sight(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(UserError, match="--gpus-per-node"):
        check_vllm(on_a_gpu(num_gpus_per_actor=2), SimpleNamespace(device=torch.device("cuda", 0)))


def test_groups_that_libraries_make_get_our_timeout(world):
    assert dist.new_group()._get_backend(torch.device("cpu")).options._timeout == timedelta(hours=6)
    assert dist.distributed_c10d._get_default_timeout(dist.Backend.NCCL) == timedelta(hours=6)


def test_the_master_learns_its_interface_from_a_peer(monkeypatch):
    store, loopback = dist.HashStore(), network.source_address("localhost")
    assert socket.if_nametoindex(network.interface_with(loopback))
    routes = [{"node0": "127.0.0.1", "192.0.2.2": "192.0.2.1"}, {"node0": "192.0.2.2"}]
    for rank in (1, 0):
        monkeypatch.setattr(network, "source_address", routes[rank].__getitem__)
        assert network.own_address(Placement(rank, 2, 0, 1, "node0"), store) == f"192.0.2.{rank + 1}"


def test_a_sleeping_vllms_memory_is_left_out_of_the_peak(world, monkeypatch):
    card = {"counted": 40 * GIB, "free": 38 * GIB}
    for name in ("reset_peak_memory_stats", "synchronize", "empty_cache"):
        monkeypatch.setattr(torch.cuda, name, lambda: None)
    for name in ("max_memory_allocated", "memory_reserved"):
        monkeypatch.setattr(torch.cuda, name, lambda: card["counted"])
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (card["free"], 80 * GIB))
    phase = Phases(Console(enabled=False), replace(world, device=torch.device("cuda")))
    with phase("sleep"), phase.unmapping():
        card.update(counted=38 * GIB, free=66 * GIB)  # 2 GiB freed as usual, and 26 unmapped
    for name in ("train", "wake"):
        with phase(name):
            pass
    peaks = phase.take("train", "wake")
    assert (peaks["perf/train_peak_memory_gib"], peaks["perf/wake_peak_memory_gib"]) == (12, 38)
