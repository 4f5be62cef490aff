"""The learner under a realistic load: its speed against the device's, and its memory against the plan's."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from grpocli.checkup.bench import QWEN_1_5B, Bench, Finding
from grpocli.checkup.machine import fastest_seconds
from grpocli.config.config import Config
from grpocli.config.memory.learner import LearnerMemory
from grpocli.config.memory.sizes import GIB, ModelShape
from grpocli.config.views import LearnerConfig
from grpocli.learner.learner import Learner
from grpocli.model import kernels
from grpocli.rollout.dry_run import made_up_groups
from grpocli.startup.memory import shape_of
from grpocli.trajectory import Group

_CPU_SHAPE = QWEN_1_5B | {"vocab_size": 8192, "hidden_size": 384, "intermediate_size": 2048, "num_hidden_layers": 4}
_SAMPLES, _GROUPS_PER_RANK = 8, 2  # the reference run's update on 8 GPUs
_LEAST_SHARE = 0.05  # anything lower is a fault, not a slow card
_PEAK_RANGE = (0.5, 1.25)  # times the estimate


def learner_under_load(bench: Bench) -> Iterator[Finding]:
    """Speed, then memory."""
    world = bench.world
    capacity = torch.cuda.get_device_properties(world.device).total_memory if bench.on_gpu else 0
    config = _flags(bench, capacity)
    shape = shape_of("pretrain", config.model.pretrain, trusted=False)
    groups = made_up_groups(config, shape.vocabulary, world)
    rate = min(world.gather(_matrix_product_rate(bench)))
    held_before = torch.cuda.memory_allocated() if bench.on_gpu else 0  # by earlier checks, or a sleeping vLLM
    learner = Learner(
        config.view(LearnerConfig), bench.models(config, config.engine.max_tokens_per_device), world, total_steps=2
    )
    learner.train(groups, step=1)  # creates Adam's state
    if bench.on_gpu:
        torch.cuda.reset_peak_memory_stats()
    started = time.perf_counter()
    learner.train(groups, step=2)  # ends by reading its metrics off the device
    achieved = _flops(shape, groups) / world.size / max(world.gather(time.perf_counter() - started))
    yield Finding.of(
        achieved / rate >= _LEAST_SHARE or not bench.on_gpu,
        f"{achieved / rate:.0%} of the {rate / 1e12:.3g} TFLOP/s of a large matrix product,"
        f" on {shape.parameters / 1e9:.2g}B parameters",
    )
    if not bench.on_gpu:
        yield Finding.skipped("needs a GPU")
        return
    peak = max(world.gather(torch.cuda.max_memory_allocated() - held_before))
    planned = sum(LearnerMemory(shape, config, world.size).while_training().values())
    is_near = _PEAK_RANGE[0] <= peak / planned <= _PEAK_RANGE[1]
    yield Finding.of(is_near, f"training peaks at {peak / GIB:.1f} GiB, and the plan says {planned / GIB:.1f}")


def _flags(bench: Bench, capacity: int) -> Config:
    shape: dict[str, Any] = _CPU_SHAPE
    prompt, response = 16, 64
    if capacity > 60 * GIB:
        shape, prompt, response = QWEN_1_5B, 128, 2032
    elif capacity:
        shape = QWEN_1_5B | {"num_hidden_layers": 4, "vocab_size": 32_768}
        prompt = 128
        response = 496
    config = bench.flags(
        pretrain=bench.model("large", shape),
        rollout_batch_size=_GROUPS_PER_RANK * bench.world.size,
        num_samples=_SAMPLES,
        generate_max_length=response,
        max_tokens_per_device=_SAMPLES * (prompt + response),
        gradient_checkpointing=True,
        learning_rate=1e-6,
    )
    return replace(config, mode=replace(config.mode, dry_run_prompt_len=prompt, dry_run_response_len=response))


def _flops(shape: ModelShape, groups: list[Group]) -> float:
    """Forward, again for checkpointing, and twice for backward: 8 per weight and token. Attention is not counted."""
    responses = sum(each.length for group in groups for each in group.responses)
    prompts = sum(len(group.prompt.token_ids) for group in groups)
    head = shape.vocabulary * shape.hidden  # tied to the embedding
    return 8 * ((shape.parameters - head) * (prompts + responses) + head * responses)


def _matrix_product_rate(bench: Bench) -> float:
    size = 8192 if bench.on_gpu else 1024 if bench.dtype == torch.float32 else 256
    matrix = torch.randn(size, size, device=bench.world.device, dtype=bench.dtype)
    return 2 * size**3 / fastest_seconds(lambda: kernels.linear(matrix, matrix), bench.world.device)
