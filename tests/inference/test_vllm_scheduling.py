"""Our batch against vLLM's asynchronous scheduler, which is what runs on a GPU."""

from dataclasses import replace

import pytest
from harness import in_a_process
from tiny import EOS, VOCABULARY

from grpocli.inference.sampler import SamplingParams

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
