"""The forms with fewer calls that the torch sampler runs on a CPU."""

import pytest
import torch
from fake_cuda import random_group
from families import FAMILIES, write_family
from sweep import sampled
from tiny import VOCABULARY
from transformers.models.cohere import modeling_cohere

from grpocli.config.resolve import resolve
from grpocli.inference.decoding import shortcuts
from grpocli.inference.decoding.shortcuts import taking_shortcuts
from grpocli.model import kernels
from grpocli.model.loading import ModelLoader


@pytest.fixture(autouse=True)
def tiny_layers_are_tuned(monkeypatch):
    monkeypatch.setattr(kernels, "_MIN_WEIGHTS", 0)


def changed_policy(folder, **flags):
    """Norms start as ones, and biases and adapters as zeros, which would hide a mistake in any of them."""
    config = resolve({"pretrain": folder, "prompt_data": "unused", **flags})
    policy = ModelLoader(config.model, torch.float32, torch.device("cpu"), 64).policy()[0]
    torch.manual_seed(0)
    for each in policy.parameters():
        each.data += 0.05 * torch.randn_like(each)
    return policy


@torch.no_grad()
def hidden_states_and_calls(policy):
    with torch.profiler.profile() as profile:
        hidden, _ = policy.hidden_states(random_group(5, [4, 3], VOCABULARY))
    return hidden, [each.name for each in profile.events() if each.cpu_parent is None]


@pytest.mark.parametrize("family", sampled(list(FAMILIES), "gemma3", "mixtral"))
def test_they_change_no_familys_output(tmp_path, family):
    policy = changed_policy(write_family(tmp_path, family))
    plain, _ = hidden_states_and_calls(policy)
    with taking_shortcuts(policy):
        torch.testing.assert_close(hidden_states_and_calls(policy)[0], plain, atol=1e-4, rtol=1e-4)
    assert torch.equal(hidden_states_and_calls(policy)[0], plain)


@pytest.mark.skipif(not kernels.onednn_works(), reason="needs oneDNN on x86")
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_layer_takes_four_products_and_fewer_calls(models, lora_rank):
    policy = changed_policy(models("qwen2"), lora_rank=lora_rank)
    plain, plain_calls = hidden_states_and_calls(policy)
    with taking_shortcuts(policy):
        hidden, calls = hidden_states_and_calls(policy)
    torch.testing.assert_close(hidden, plain, atol=1e-4, rtol=1e-4)
    products_in_a_layer = calls.count("mkldnn::_linear_pointwise") / len(policy.backbone.layers)
    assert products_in_a_layer == (4 + 2 * 7 if lora_rank else 4)
    assert len(calls) < 0.8 * len(plain_calls)


def test_a_rotation_of_neighbours_keeps_its_own_code():
    assert not shortcuts._rotates_halves(modeling_cohere.apply_rotary_pos_emb)
