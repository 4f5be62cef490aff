"""Where the time goes in training and in the torch sampler's decoding, on responses of uneven length.

python benchmarks/profile_step.py --device cuda --train '{}' '{"compile": false}' --decode 128 512
"""

import argparse
import gc
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.autograd import DeviceType

from grpocli.checkup.bench import QWEN_1_5B, TINY, Bench
from grpocli.cluster.placement import Placement
from grpocli.cluster.world import join
from grpocli.config.hardware import settle
from grpocli.config.resolve import resolve
from grpocli.config.views import LearnerConfig
from grpocli.inference.sampler import SamplingParams
from grpocli.inference.torch_sampler import TorchSampler
from grpocli.learner.learner import Learner
from grpocli.model.loading import ModelLoader
from grpocli.model.tokenizer import load_tokenizer
from grpocli.model.weights import Weights
from grpocli.prompts.chat_format import ChatFormat
from grpocli.rollout.dry_run import made_up_groups
from grpocli.trajectory import Group, Trajectory, TrajectoryMetadata

SHAPES = {"1.5b": QWEN_1_5B, "tiny": TINY}
SAMPLES, PROMPT_TOKENS = 8, 128
DECODED = 16  # tokens in each timed round


def uneven_groups(bench: Bench, options: argparse.Namespace, count: int) -> list[Group]:
    """Random tokens, with lengths that are exponential up to four times their mean."""
    longest = 4 * options.mean_length
    sizes = {"rollout_batch_size": count, "num_samples": SAMPLES}
    config = bench.config.with_values(dry_run_prompt_len=PROMPT_TOKENS, dry_run_response_len=longest, **sizes)
    rng = np.random.default_rng(0)

    def shortened(response: Any) -> TrajectoryMetadata:
        response.trajectory.rewind(2 + int(rng.exponential(options.mean_length)))
        return TrajectoryMetadata.of(response.trajectory, response.score)

    groups = made_up_groups(config, SHAPES[options.shape]["vocab_size"], bench.world)
    return [replace(group, responses=tuple(map(shortened, group.responses))) for group in groups]


def seconds_of(action: Callable[[], object], device: torch.device) -> float:
    started = time.perf_counter()
    action()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def measure(action: Callable[[], object], bench: Bench, lines: int) -> float:
    """The median of three timings after a warm-up. A fifth call is profiled."""
    device = bench.world.device
    seconds = median([seconds_of(action, device) for _ in range(4)][1:])
    activity = torch.profiler.ProfilerActivity.CUDA if bench.on_gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[activity]) as profile:
        seconds_of(action, device)
    kind = DeviceType.CUDA if bench.on_gpu else DeviceType.CPU
    events = [each for each in profile.key_averages() if each.device_type == kind]
    costs = [(each.self_device_time_total or each.self_cpu_time_total, each.count, each.key) for each in events]
    print(f"  {sum(count for _, count, _ in costs):,} calls fill {sum(cost for cost, *_ in costs) / 1e6 / seconds:.0%}")
    for microseconds, count, name in sorted(costs, reverse=True)[:lines]:
        print(f"  {microseconds / 1e6 / seconds:6.1%} {count:6} {name[:150]}")
    return seconds


def profile_training(bench: Bench, options: argparse.Namespace, changes: dict[str, Any]) -> None:
    print(f"Training with {json.dumps(changes)}")
    groups = uneven_groups(bench, options, options.prompts)
    flags = {
        "pretrain": bench.model("model", SHAPES[options.shape]),
        "rollout_batch_size": options.prompts,
        "num_samples": SAMPLES,
        "generate_max_length": 4 * options.mean_length,
        "max_tokens_per_device": 16 * options.mean_length,
        "gradient_checkpointing": True,
        "learning_rate": 1e-6,
    }
    config = bench.flags(**flags | changes)
    held_before = torch.cuda.memory_allocated() if bench.on_gpu else 0  # an earlier profile's engine may live on
    models = bench.models(config, longest=PROMPT_TOKENS + 4 * options.mean_length)
    learner = Learner(config.view(LearnerConfig), models, bench.world, total_steps=1)
    if bench.on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = measure(lambda: learner.train(groups, step=1), bench, options.lines)
    tokens = sum(each.length for group in groups for each in group.responses)
    peak = f", peak {(torch.cuda.max_memory_allocated() - held_before) / 2**30:.1f} GiB" if bench.on_gpu else ""
    print(f"= {seconds:.3f} s for {tokens:,} response tokens: {tokens / seconds:,.0f} a second{peak}", flush=True)


def awake_sampler(bench: Bench, options: argparse.Namespace) -> TorchSampler:
    model = bench.model("model", SHAPES[options.shape])
    context = 2 * (PROMPT_TOKENS + 4 * options.mean_length)
    policy = ModelLoader(bench.config.model, bench.dtype, bench.world.device, context).frozen(model, "model")
    chat_format = ChatFormat(load_tokenizer("model", model), frozenset())
    sampler = TorchSampler(chat_format, options.cache_gib * 2**30, graphs=bool(bench.config.model.compile))
    sampler.wake(Weights(policy, nullcontext))
    return sampler


def profile_decoding(bench: Bench, options: argparse.Namespace, sampler: TorchSampler, rows: int) -> None:
    print(f"Decoding {rows} responses")
    sampling = SamplingParams(SAMPLES, 4 * options.mean_length + 5 * DECODED, ignore_stops=True)
    trajectories: list[Trajectory] = []
    for group in uneven_groups(bench, options, rows // SAMPLES):
        for sample, response in enumerate(group.responses):
            trajectory = replace(response.trajectory, prompt=group.prompt, sample=sample, quota=response.length)
            trajectory.begin_turn(sampling.max_tokens)
            trajectories.append(trajectory)

    def decode_a_round() -> None:
        for trajectory in trajectories:
            trajectory.quota += DECODED
        list(batch.advance(lambda: False))

    with closing(sampler.open_batch(sampling)) as batch:
        batch.add(trajectories)
        seconds = measure(decode_a_round, bench, options.lines) / DECODED
    slots = batch.usage.slots
    print(f"= {1000 * seconds:.1f} ms a token of {slots} responses: {slots / seconds:,.0f} a second", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--shape", choices=SHAPES, default="1.5b", help="of the model, whose weights are random")
    parser.add_argument("--train", nargs="*", type=json.loads, default=[{}], help="flags for each profile, as JSON")
    parser.add_argument("--decode", nargs="*", type=int, default=[128], help="responses at once, for each profile")
    parser.add_argument("--prompts", type=int, default=8, help="to train on, with 8 responses each")
    parser.add_argument("--mean-length", type=int, default=1024)
    parser.add_argument("--cache-gib", type=float, default=64)
    parser.add_argument("--lines", type=int, default=12, help="the costliest kernels to show")
    options = parser.parse_args()
    world = join(Placement(), options.device)
    config = settle(resolve({"check_cluster": True, "sampler": "torch"}), options.device, ranks=1)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(config, world, Path(folder))
        if options.decode:
            sampler = awake_sampler(bench, options)
            for rows in options.decode:
                profile_decoding(bench, options, sampler, rows)
            del sampler
        for changes in options.train:
            gc.collect()
            torch.cuda.empty_cache()
            profile_training(bench, options, changes)


if __name__ == "__main__":
    main()
