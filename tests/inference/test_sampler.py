"""The torch sampler against transformers' generate and the learner."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace

import naive
import numpy as np
import pytest
import torch
from device import DEVICE, ON_GPU
from harness import sample_all
from sweep import sampled
from tiny import BOS, END, EOS, VOCABULARY, make_prompt, make_tokenizer

from grpocli.config.sections import ModelConfig
from grpocli.inference.decoding import batches, kv_cache
from grpocli.inference.decoding.decode_attention import BagAttention, FusedAttention
from grpocli.inference.decoding.picking import Picker, pick
from grpocli.inference.sampler import SamplingParams
from grpocli.inference.torch_sampler import TorchSampler
from grpocli.model.loading import ModelLoader
from grpocli.model.metadata import load_config, named_stop_ids
from grpocli.model.weights import Weights
from grpocli.prompts.chat_format import ChatFormat

PROMPTS = [make_prompt(key, [BOS, 9, *range(5 + key, 8 + 3 * key)]) for key in range(5)]
KINDS = ["llama", "wide", "qwen2", "qwen3", "gpt2", "sliding", "hybrid", "softcapped"]


def sample(path, sampling, prompts=PROMPTS, cache_bytes=1e8, stop=lambda: False, stop_strings=()):
    policy = ModelLoader(ModelConfig(), torch.float32, torch.device(DEVICE), 64).frozen(path, "model")
    stop_ids = frozenset(named_stop_ids(path, load_config("", path), make_tokenizer()))
    sampler = TorchSampler(ChatFormat(make_tokenizer(), stop_ids, stop_strings), cache_bytes)
    sampler.wake(Weights(policy, nullcontext))
    sampling = replace(sampling, context=64)
    found = sample_all(sampler.open_batch(sampling), prompts, sampling, stop)
    sampler.sleep()
    return policy, found


def tokens(trajectorys):
    return {key: trajectory.token_ids.tolist() for key, trajectory in trajectorys.items()}


@pytest.mark.parametrize("kind", sampled(KINDS, "llama", "gpt2", "sliding", "hybrid"))
def test_greedy_output_matches_transformers(models, kind):
    _, found = sample(models(kind), SamplingParams(1, 12, temperature=0), cache_bytes=1e5)
    model = naive.load(models(kind))
    for prompt in PROMPTS:
        ids = torch.tensor(prompt.token_ids[None], dtype=torch.long)
        expected = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=12)
        assert found[prompt.key, 0].token_ids.tolist() == expected[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_logprobs_match_the_learners(models, kind):
    policy, found = sample(models(kind), SamplingParams(3, 20, temperature=0.6, top_p=0.9, top_k=20), cache_bytes=2e5)
    ours = np.concatenate([trajectory.logprobs for trajectory in found.values()])
    assert len(found) == 15
    assert np.abs(policy(list(found.values()), 0.6)[0].cpu().numpy() - ours).max() < 1e-4


@pytest.mark.parametrize("kernel", [FusedAttention] if ON_GPU else [BagAttention, FusedAttention])
@pytest.mark.parametrize("kind", ["qwen3", "sliding"])
def test_each_decoding_kernel_across_cache_blocks(models, monkeypatch, kind, kernel):
    monkeypatch.setattr(kv_cache, "kernel_for", lambda _: kernel)
    prompts = [make_prompt(key, np.arange(length) % 20 + 5) for key, length in enumerate([3, 31, 32, 33, 50])]
    policy, found = sample(models(kind), SamplingParams(4, 40), prompts, cache_bytes=3e5)
    ours = np.concatenate([trajectory.logprobs for trajectory in found.values()])
    assert np.abs(policy(list(found.values()), 1.0)[0].cpu().numpy() - ours).max() < 1e-4


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("kind", ["hybrid", "softcapped"])
def test_a_model_off_the_fast_path_decodes_from_its_own_cache_without_warnings(models, kind):
    policy, _ = sample(models(kind), SamplingParams(1, 1))
    widths = []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: widths.append(inputs[0].shape[1]))
    sampling = SamplingParams(2, 4)
    batch = batches.StockBatch(policy, Picker(sampling, ChatFormat(make_tokenizer(), frozenset())))
    sample_all(batch, PROMPTS[:1], sampling)
    assert widths == [len(PROMPTS[0].token_ids), 1, 1, 1]


def test_a_sample_does_not_depend_on_the_batch(models):
    sampling = SamplingParams(4, 20)
    together = tokens(sample(models(), sampling)[1])
    assert tokens(sample(models(), sampling, cache_bytes=1)[1]) == together
    assert tokens(sample(models(), sampling, PROMPTS[::-1], cache_bytes=1e5)[1]) == together
    assert len({tuple(ids) for ids in together.values()}) > 15
    assert tokens(sample(models(), SamplingParams(4, 20, seed=(1,)))[1]) != together


def test_each_prompt_is_prefilled_once_and_the_cache_is_bounded(models, monkeypatch):
    prefilled, sizes, prefill, cache = [], [], batches.prefill, batches.KVCache

    class Recorded(cache):
        def __init__(self, *args):
            super().__init__(*args)
            sizes.append(self)

    monkeypatch.setattr(batches, "prefill", lambda policy, ids: prefilled.extend(ids) or prefill(policy, ids))
    monkeypatch.setattr(batches, "KVCache", Recorded)
    sample(models(), SamplingParams(4, 20), cache_bytes=6e4)
    lengths = [len(each.token_ids) for each in prefilled]
    assert [length for length in lengths if length > 1] == [len(prompt.token_ids) for prompt in PROMPTS]
    assert 3e4 < sum(store.nbytes for store in sizes[0]._stores) <= 6e4


def test_every_end_token_stops_and_only_the_limit_truncates(models):
    found = sample(models(), SamplingParams(16, 10))[1].values()
    assert {each.token_ids[-1] for each in found if not each.truncated} == {EOS, END}
    assert all(len(each.token_ids) == 10 and each.token_ids[-1] not in (EOS, END) for each in found if each.truncated)
    assert not any({EOS, END} & set(each.token_ids[:-1]) for each in found)


def test_a_stop_string_that_spans_tokens(models):
    chat_format = ChatFormat(make_tokenizer(), frozenset({EOS, END}))
    free = {key: chat_format.decode(each.token_ids) for key, each in sample(models(), SamplingParams(4, 20))[1].items()}
    stop = next(text[2:4] for text in free.values() if len(text) > 8 and text[:5].isalnum())
    for key, trajectory in sample(models(), SamplingParams(4, 20), stop_strings=(stop,))[1].items():
        before, found, _ = free[key].partition(stop)
        assert chat_format.decode(trajectory.token_ids) == before + found
        assert not (found and trajectory.truncated)


def test_a_stop_request_abandons_generation(models):
    assert sample(models(), SamplingParams(4, 20), stop=lambda: True)[1] == {}


def test_ids_beyond_the_tokenizer_decode_to_nothing():
    assert ChatFormat(make_tokenizer(), frozenset({EOS})).decode([5, VOCABULARY - 1, 6, EOS]) == "12"


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (SamplingParams(1, 1), [0.05, 0.4, 0.1, 0.3, 0.15]),
        (SamplingParams(1, 1, temperature=0.5), [0.0025, 0.16, 0.01, 0.09, 0.0225]),
        (SamplingParams(1, 1, top_k=2), [0, 0.4, 0, 0.3, 0]),
        (SamplingParams(1, 1, top_p=0.75), [0, 0.4, 0, 0.3, 0.15]),
        (SamplingParams(1, 1, top_k=3, top_p=0.75), [0, 0.4, 0, 0.3, 0]),
    ],
)
def test_tokens_follow_the_distribution(sampling, expected):
    draws = 20_000
    logits = torch.tensor([0.05, 0.4, 0.1, 0.3, 0.15]).log().expand(draws, -1)
    counts = Counter(pick(logits, sampling, [np.random.default_rng(0)] * draws)[0])
    assert [counts[token] / draws for token in range(5)] == pytest.approx(np.array(expected) / sum(expected), abs=0.012)
    assert all(expected[token] for token in counts)
