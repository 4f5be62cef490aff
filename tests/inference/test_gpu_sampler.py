"""The torch sampler in half precision on a GPU: flash attention over the cache, and CUDA graphs."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from families import FAMILIES, write_family
from harness import sample_all
from tiny import make_prompt, make_tokenizer

from grpocli.config.sections import ModelConfig
from grpocli.inference.decoding.flash_cache import FlashAttention
from grpocli.inference.sampler import SamplingParams
from grpocli.inference.torch_sampler import TorchSampler
from grpocli.model.loading import ModelLoader
from grpocli.model.weights import Weights
from grpocli.prompts.chat_format import ChatFormat

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]
PROMPTS = [make_prompt(key, np.arange(length) % 20 + 5) for key, length in enumerate([3, 31, 32, 33, 50])]


@pytest.mark.parametrize("window", [None, 1, 70])
@pytest.mark.parametrize(("rows", "heads", "key_heads"), [(1, 12, 2), (3, 4, 4), (200, 12, 2), (16, 8, 1)])
def test_each_row_attends_to_its_own_keys_alone(rows, heads, key_heads, window):
    torch.manual_seed(0)
    positions = torch.randint(2048, (rows,), device="cuda")
    positions[1:3] = torch.tensor([0, 2047])[: rows - 1]
    query = torch.randn(rows, heads, 64, device="cuda").bfloat16()
    keys, values = torch.randn(2, rows, key_heads, 2048, 64, device="cuda").bfloat16()
    ours = FlashAttention(positions)(query, keys, values, 0.2, window)
    for row, last in enumerate(positions.tolist()):
        seen = slice(max(0, last + 1 - window) if window else 0, last + 1)
        own_keys, own_values = (
            each[row, :, seen].float().repeat_interleave(heads // key_heads, dim=0) for each in (keys, values)
        )
        weights = (0.2 * torch.einsum("hd,hkd->hk", query[row].float(), own_keys)).softmax(dim=-1)
        expected = torch.einsum("hk,hkd->hd", weights, own_values)
        assert (ours[row] - expected).norm() < 0.01 * expected.norm()


def sample(policy, graphs):
    sampler = TorchSampler(ChatFormat(make_tokenizer(), frozenset({1})), cache_bytes=2e6, graphs=graphs)
    sampler.wake(Weights(policy, nullcontext))
    return list(sample_all(sampler.open_batch(sampling := SamplingParams(12, 60)), PROMPTS, sampling).values())


@pytest.mark.parametrize("family", FAMILIES)
def test_graphs_change_no_sample_and_the_learner_agrees(tmp_path, monkeypatch, family):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    loader = ModelLoader(ModelConfig(), torch.bfloat16, torch.device("cuda"), 512)
    policy = loader.frozen(write_family(tmp_path, family), "model")
    plain, replayed = sample(policy, graphs=False), sample(policy, graphs=True)
    assert bool(replays) == (policy.path.flash and family != "phi3:longrope")  # whose rotary table waits for the GPU
    plain_logprobs, logprobs = (np.concatenate([each.logprobs for each in run]) for run in (plain, replayed))
    assert np.array_equal(plain_logprobs, logprobs)
    assert np.abs(policy(replayed, 1.0)[0].cpu().numpy() - logprobs).mean() < 0.02
