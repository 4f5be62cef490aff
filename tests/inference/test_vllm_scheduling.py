"""Our sampler against vLLM's engine as it is set up on a GPU, around a model that makes its tokens up.

These need no kernel, so they also run on releases of vLLM that have no CPU build.
"""

import subprocess
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from harness import in_a_process
from planned import asked
from tiny import EOS, ROOT, VOCABULARY, make_trajectory

from grpocli.inference.sampler import SamplingParams
from grpocli.model.loading import ModelLoader
from grpocli.model.weights import Weights

pytestmark = pytest.mark.vllm
LIMIT = 300


def expected(prompt, stops):
    from canned_vllm import next_token

    drawn = []
    while len(drawn) < LIMIT:
        drawn.append(next_token(tuple(prompt.token_ids.tolist()), len(prompt.token_ids) + len(drawn), VOCABULARY))
        tokens = [token for token, _ in drawn]
        if tokens[-1] in stops.stop_ids or stops.ends_in_stop_string(tokens):
            break
    return drawn


def check_every_way(model):
    from canned_vllm import canned_sampler, paper_gpu, trajectories

    sampler = canned_sampler(model, cache_bytes=2**19, context=512)
    plain = sampler._chat_format
    for stops in (plain, replace(plain, stop_ids=frozenset({EOS})), replace(plain, stop_strings=("ab", "1+"))):
        sampler._chat_format = stops
        for round_tokens in (LIMIT, 7):
            rows, batch, ended = trajectories(24, LIMIT), sampler.open_batch(SamplingParams(1, LIMIT)), []
            batch.add(rows)
            for quota in range(round_tokens, LIMIT + round_tokens, round_tokens):
                for row in rows:
                    row.quota = quota
                ended += batch.advance(bool)
                assert all(row in ended or row.sampled >= quota for row in rows)
            batch.close()
            assert sampler.llm.reset_prefix_cache()
            for row in rows:
                assert list(zip(row.token_ids, row.logprobs, strict=True)) == expected(row.prompt, stops)
                assert row.stopped or row.sampled == LIMIT
    assert not sampler.llm.llm_engine.has_unfinished_requests(), "its output processor has forgotten them all"
    assert paper_gpu.worker_of(sampler).preemptions


def test_tokens_and_logprobs_are_exact_in_whole_batches_in_rounds_and_under_preemption(models):
    in_a_process(check_every_way, models())


def sum_of_squares(tensors):
    """Joining, padding and transposing weights all leave it as it is."""
    return sum(each.double().square().sum().item() for each in set(tensors))


def check_two_wakes(model, lora_rank):
    from canned_vllm import LoadingWorker, canned_sampler, paper_gpu, trajectories

    flags = {"lora_rank": lora_rank, "lora_alpha": lora_rank or 1, "bf16": False, "compile": False}
    loader = ModelLoader(asked(pretrain=model, **flags).model, torch.float32, torch.device("cpu"), 512)
    policy, response = loader.policy()[0], [make_trajectory([5, 6, 7])]
    before = policy(response, 1.0)[0]
    sampler = canned_sampler(model, 2**22, 512, LoadingWorker, **flags)
    assert torch.equal(policy(response, 1.0)[0], before), "vLLM patches transformers' classes for some families"
    vllms = paper_gpu.worker_of(sampler).model
    for _ in range(2):
        sampler.sleep()
        for each in (*vllms.parameters(), *(each for each in policy.parameters() if each.requires_grad)):
            each.data.normal_()
        sampler.wake(Weights(policy, nullcontext))
        places = [
            each for layer in vllms.modules() for name in "ab" for each in getattr(layer, f"lora_{name}_stacked", ())
        ]
        assert sum_of_squares([*vllms.parameters(), *places]) == pytest.approx(sum_of_squares(policy.parameters()))
        batch = sampler.open_batch(SamplingParams(1, 5))
        batch.add(trajectories(2, 5))
        assert [each.sampled for each in batch.advance(bool)] == [5, 5]
        batch.close()


@pytest.mark.sweep
@pytest.mark.parametrize(("kind", "lora_rank"), [("llama", 0), ("llama", 8), ("qwen2", 0), ("qwen2", 8)])
def test_each_wake_gives_vllm_the_learners_weights(models, kind, lora_rank):
    in_a_process(check_two_wakes, models(kind), lora_rank)


@pytest.mark.sweep
def test_the_newest_vllm_passes_the_tests_that_need_no_kernel():
    done = subprocess.run(["bash", ROOT / "shell" / "test_vllm_newest.sh"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
