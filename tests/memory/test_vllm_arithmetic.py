"""The plan for vLLM, judged by vLLM's own start-up on the paper GPU."""

import multiprocessing
import random
import tempfile
from bisect import bisect_left
from dataclasses import dataclass, field, replace

import pytest
from harness import in_a_process
from planned import asked
from published import MODELS, write_config
from tiny import make_tokenizer

from grpocli.config.memory.footprint import Footprint
from grpocli.config.memory.planner import plan_memory, shortfalls
from grpocli.config.memory.sizes import GIB
from grpocli.errors import RunError
from grpocli.startup.memory import shape_of
from grpocli.startup.sampler import engine_size

pytestmark = pytest.mark.vllm
CUDA_CONTEXT = 1.5 * GIB  # with NCCL's buffers


@dataclass(frozen=True)
class Case:
    model: str
    gib: float
    flags: dict
    sizes: dict = field(default_factory=dict)
    is_tight: bool = False  # vLLM gets the least share that our plan accepts
    engine: dict = field(default_factory=dict)  # arguments that replace the plan's, behind its back


def _least_share(config, footprint):
    shares = [config.with_values(vllm_gpu_ratio=each / 1000) for each in range(1, 930)]
    return shares[bisect_left(shares[:-1], True, key=lambda each: not footprint.vllm(each).refusal())]


def _judge(case):
    """The sequences that our plan caches, then those that vLLM does or its refusal. None if our plan does not fit."""
    import paper_gpu

    with tempfile.TemporaryDirectory() as folder:
        make_tokenizer().save_pretrained(folder)
        config = asked(pretrain=write_config(folder, case.model, **case.sizes), **case.flags)
        footprint = Footprint(shape_of("pretrain", folder, trusted=False), config.cluster.gpus, case.gib * GIB)
        if not footprint.shape.splits_over(config.sampler.num_gpus_per_actor):
            return None
        config = plan_memory(_least_share(config, footprint) if case.is_tight else config, footprint)
        if shortfalls(config, footprint):
            return None
        ours, arguments = footprint.vllm(config), paper_gpu.vllm_sampler.engine_arguments
        paper_gpu.vllm_sampler.engine_arguments = lambda *parts: arguments(*parts) | case.engine
        free = footprint.capacity - sum(footprint.learner(config).while_generating().values()) - CUDA_CONTEXT
        card = {"total": footprint.capacity, "free": free, "untraced": ours.allowance}
        try:
            sampler = paper_gpu.start_on_paper(config, engine_size(config, footprint), None, **card)
        except RunError as refusal:
            return ours.concurrency, str(refusal)
        return ours.concurrency, paper_gpu.worker_of(sampler).cache_config.kv_cache_max_concurrency


def _judge_all(cases):
    import paper_gpu  # noqa: F401
    import paper_worker  # noqa: F401
    from vllm import LLM  # noqa: F401

    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:  # each starts with vLLM imported
        return pool.map(_judge, cases, chunksize=1)


def _is_kept(verdict):
    ours, vllms = verdict
    return not isinstance(vllms, str) and vllms >= ours


def random_case(rng):
    model, gpus = rng.choice(sorted(MODELS)), rng.choice([1, 2, 8])
    flags = {"gpus": gpus, "num_gpus_per_actor": rng.choice([1, 1, min(gpus, 2), gpus])}
    flags |= {"rollout_batch_size": rng.choice([8, 16, 128, 1024]), "num_samples": rng.choice([2, 8, 16])}
    flags |= {"generate_max_length": rng.choice([64, 1024, 4096, 30_000]), "lora_rank": rng.choice([0, 0, 8, 100])}
    flags |= rng.choice([{}, {"eval_data": "held", "eval_generate_max_length": rng.choice([512, 32_768])}])
    flags |= rng.choice([{}, {}, {"fast": True}, {"vllm_args": '{"kv_cache_dtype": "fp8"}'}])
    sizes = {"num_hidden_layers": rng.choice([6, 9, 14, 20]), "intermediate_size": 1024 * rng.randint(1, 24)}
    sizes |= {"vocab_size": 1024 * rng.randint(32, 256)}
    gib = rng.choice([16, 24, 40, 48, 80, 140])
    return Case(model, gib, flags, rng.choice([{}, sizes]), is_tight=rng.random() < 0.6)


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.sweep) for each in range(1, 13))])
def test_no_plan_that_fits_is_refused_or_caches_less_than_it_says(seed):
    rng = random.Random(seed)
    cases = [random_case(rng) for _ in range(24)]
    judged = [(case, verdict) for case, verdict in zip(cases, in_a_process(_judge_all, cases), strict=True) if verdict]
    assert len(judged) >= 8
    assert [each for each in judged if not _is_kept(each[1])] == []


FIRST_TRIAL = Case("Qwen2.5-7B", 80, {"rollout_batch_size": 8, "generate_max_length": 1024})
RECURRENT = Case("Qwen3.5-2B", 80, {"rollout_batch_size": 16})
ONE_CARD = Case("Qwen3-8B", 40, {"gpus": 1, "lora_rank": 32})
LONG_EVALUATION = replace(ONE_CARD, flags=ONE_CARD.flags | {"eval_data": "held", "eval_generate_max_length": 32_768})
STOCK_LIMITS = {"max_num_seqs": 1024, "max_num_batched_tokens": 16_384}


def test_first_runs_start_and_the_judge_refuses_what_should_not():
    fine = [FIRST_TRIAL, RECURRENT, ONE_CARD, LONG_EVALUATION]
    fine += [replace(ONE_CARD, model=model, gib=24) for model in ("Qwen2.5-7B", "Qwen3.5-4B")]
    wrong = {
        "No available memory": replace(FIRST_TRIAL, engine=STOCK_LIMITS | {"gpu_memory_utilization": 0.208}),
        "Mamba cache blocks": replace(RECURRENT, engine=STOCK_LIMITS | {"gpu_memory_utilization": 0.12}),
        "To serve at least one request": replace(LONG_EVALUATION, engine={"gpu_memory_utilization": 0.55}),
        "Free memory on device": replace(RECURRENT, engine={"gpu_memory_utilization": 0.98}),
    }
    verdicts = in_a_process(_judge_all, [*fine, *wrong.values()])
    assert all(map(_is_kept, verdicts[: len(fine)])), verdicts
    for words, (_, refusal) in zip(wrong, verdicts[len(fine) :], strict=True):
        assert words in str(refusal)
