"""Checks that are whole short runs: sampling, sleeping, saving and resuming."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from grpocli.checkup.bench import TINY, Bench, Finding
from grpocli.config.memory.sizes import GIB
from grpocli.model.loading import load_weights
from grpocli.run import Run, open_run

_GAP_LIMITS = {"float32": 2e-3, "float16": 0.02, "bfloat16": 0.05}  # well under what stale weights give here
_LEAST_FREED = 0.5  # of vLLM's share


def sampling(bench: Bench) -> Iterator[Finding]:
    """Agreement after updates, then the memory that sleep frees. One run serves both: a process has one vLLM."""
    sampler = bench.config.sampler
    config = bench.flags(
        **_short_run(bench, "sampling"),
        sampler=sampler.sampler,
        num_gpus_per_actor=sampler.num_gpus_per_actor,
        vllm_sleep=True,
        temperature=0.7,
        max_steps=8 if bench.dtype == torch.float16 else 3,  # whose first updates only search for a loss scale
    )
    with open_run(config, bench.world) as run:
        run.execute()
    gap, limit = run.clock.metrics["train/sampler_learner_logprob_gap"], _GAP_LIMITS[config.dtype_name]
    updates = run.learner.counts.applied
    yield Finding.of(
        gap <= limit and updates > 1,
        f"{sampler.sampler}'s log-probs differ by {gap:.1e} (limit {limit:g}) after {updates - 1} updates",
    )
    if not bench.on_gpu or sampler.sampler != "vllm":
        yield Finding.skipped("needs vLLM on a GPU")
        return
    share = run.config.sampler.vllm_gpu_ratio * torch.cuda.get_device_properties(bench.world.device).total_memory
    freed = min(bench.world.gather(run.phase.unmapped_bytes))
    yield Finding.of(freed >= _LEAST_FREED * share, f"{freed / GIB:.1f} GiB of vLLM's {share / GIB:.1f}")


def save_and_resume(bench: Bench) -> Finding:
    flags = _short_run(bench, "resuming") | {"save_ckpt": True}
    with open_run(bench.flags(**flags, max_steps=2), bench.world) as run:
        run.execute()
        saved = _state(run)
    with open_run(bench.flags(**flags, max_steps=3), bench.world) as run:
        restored = _state(run)
        run.execute()
    load_weights(AutoModelForCausalLM, str(run.store.model_path(3)), bench.dtype, torch.device("cpu"))
    same = sum(torch.equal(tensor, restored[name]) for name, tensor in saved.items())
    same = min(bench.world.gather(same))
    return Finding.of(same == len(saved), f"{same} of {len(saved)} tensors came back bit for bit")


def _short_run(bench: Bench, name: str) -> dict[str, Any]:
    return {"pretrain": bench.model("tiny", TINY), "run_dir": str(bench.folder / name)}


def _state(run: Run) -> dict[str, torch.Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in run.learner.models.state_tensors()}
