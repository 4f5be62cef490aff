"""Time a step of grpo-train beside one of TRL's GRPOTrainer, on the same work.

pip install ".[benchmark]" && python benchmarks/step_time.py
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import slow_tool
import workload

from grpocli.cluster.resources import available_cores

HERE = Path(__file__).resolve().parent
Job = dict[str, Any]
Result = dict[str, float]


def run(command: list[str]) -> str:
    environment = os.environ | {"OMP_NUM_THREADS": str(available_cores())}
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(f"{command[:2]} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")
    return done.stdout


def time_trl(job: Job) -> Result:
    result = json.loads(run([str(HERE / "trl_runs.py"), json.dumps(job)]).splitlines()[-1])
    show(f"TRL, micro-batch {job['micro_batch']}", result)
    return result


def time_ours(job: Job, reward: str = "hashed", label: str = "grpo-train") -> Result:
    """The second of two steps, from the command's own metrics."""
    with tempfile.TemporaryDirectory(dir=job["folder"]) as folder:
        flags = {
            "pretrain": job["model"],
            "prompt_data": job["data"],
            "reward_fn": f"{HERE / 'workload.py'}:{reward}",
            "preset": "drgrpo",
            "prompt_template": "qwen_math",
            "device": job["device"],
            "gpus": 1,
            "sampler": "vllm" if job["vllm"] else "torch",
            "rollout_batch_size": job["prompts"],
            "num_samples": job["samples"],
            "generate_max_length": job["tokens"],
            "steps_per_generation": 1,
            "num_prompt_epoch": 2,
            "seed": job["seed"],
            "run_dir": folder,
        } | job.get("flags", {})
        if job.get("tool"):
            flags |= {"prompt_template": "chat", "tool": f"{HERE / 'slow_tool.py'}:look_up", "max_turns": 3}
        if job.get("pictures"):
            flags |= {"prompt_template": "chat", "max_image_tokens": 64, "num_prompt_epoch": 1}
        run(["-m", "grpocli", *(f"--{name}={value}" for name, value in flags.items()), *job.get("switches", [])])
        metrics = json.loads((Path(folder) / "metrics.jsonl").read_text().splitlines()[-1])
    result = {
        "step": metrics["perf/step_time"],
        "generate": metrics["perf/wake_time"] + metrics["perf/generate_time"],
        "tokens": metrics["actor/response_tok_len"] * metrics["actor/num_data"],
        "memory": metrics["perf/peak_memory_gib"],
    }
    show(label, result)
    if job.get("tool"):
        idle = metrics["tool/wait_time"] / metrics["perf/generate_time"]
        print(f"    {metrics['tool/calls']:.2f} calls a response; decoding stood idle for {idle:.1%} of generation")
    return result


def show(label: str, result: Result) -> None:
    print(
        f"  {label:<30}{result['step']:6.1f} s = {result['generate']:5.1f} generating"
        f" + {result['step'] - result['generate']:5.1f} training  {result['tokens']:6.0f} tokens"
        f"  {result['tokens'] / result['step']:6.1f} tokens/s  {result['memory']:5.2f} GiB",
        flush=True,
    )


def machine_limit(job: Job, response_tokens: float) -> tuple[float, float]:
    """Seconds for 8 FLOPs per parameter per distinct token, and the best matrix-product rate that they assume."""
    import torch

    from grpocli.model import kernels, metadata
    from grpocli.model.tokenizer import load_tokenizer
    from grpocli.prompts.templates import TEMPLATES

    dtype = torch.bfloat16 if job["device"] == "cuda" else torch.float32
    size = 8192 if job["device"] == "cuda" else 2048
    matrix, best = torch.randn(size, size, device=job["device"], dtype=dtype), float("inf")
    for product in (torch.nn.functional.linear, kernels.linear) * 6:
        started = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    tokenizer, rate = load_tokenizer("model", job["model"]), 2 * size**3 / best
    rows = map(json.loads, Path(job["data"]).read_text().splitlines())
    prompts = [TEMPLATES["qwen_math"].replace("{question}", row["problem"]) for row in rows]
    tokens = response_tokens + sum(map(len, tokenizer(prompts).input_ids))
    parameters = metadata.skeleton("model", metadata.load_config("model", job["model"])).num_parameters()
    return 8 * parameters * tokens / rate, rate


def compare(job: Job, options: argparse.Namespace) -> None:
    trials = {size: time_trl(job | {"micro_batch": size}) for size in options.micro_batches}
    best = min(trials, key=lambda size: trials[size]["step"] / trials[size]["tokens"])
    pairs = []
    for seed in range(options.runs):
        paired = job | {"micro_batch": best, "seed": seed}
        pairs.append((time_ours(paired), time_trl(paired) if seed else trials[best]))
    ours = {key: median(result[key] for result, _ in pairs) for key in ("step", "tokens", "memory")}
    ratios = [theirs["step"] / result["step"] for result, theirs in pairs]
    per_token = [
        ratio * result["tokens"] / theirs["tokens"] for ratio, (result, theirs) in zip(ratios, pairs, strict=True)
    ]
    print(f"  Speed-up: {median(ratios):.2f}× (median of {', '.join(f'{ratio:.2f}' for ratio in ratios)})")
    print(f"  Per response token: {median(per_token):.2f}×")
    print(f"  Peak memory: {ours['memory']:.2f} GiB against {median(theirs['memory'] for _, theirs in pairs):.2f} GiB")
    if job.get("tool") or job.get("pictures"):
        return
    limit, rate = machine_limit(job, ours["tokens"])
    print(f"  Machine limit: {limit:.1f} s at {rate / 1e9:.0f} GFLOP/s; a step takes {ours['step'] / limit:.2f}× that")
    skipping = time_ours(job, "half_silent", "half the groups silent")
    print(f"  Gain from skipping those: {pairs[0][0]['step'] / skipping['step']:.2f}×")


def alone(job: Job, options: argparse.Namespace) -> None:
    ours = time_ours(job | {"switches": options.switch})
    limit, rate = machine_limit(job, ours["tokens"])
    print(f"  Machine limit: {limit:.1f} s at {rate / 1e9:.0f} GFLOP/s; a step takes {ours['step'] / limit:.2f}× that")


def scale(job: Job, options: argparse.Namespace) -> None:
    job = job | {"flags": {"sampler_cache_gib": 0.25}}  # so that any growth in memory is the learner's
    small, large_job = time_ours(job), job | {"prompts": 10 * job["prompts"]}
    workload.write_prompts(Path(job["data"]), workload.questions(large_job["prompts"], options.data))
    large = time_ours(large_job, label="ten times the responses")
    print(f"  Time grows {large['step'] / small['step']:.1f}×, peak memory {large['memory'] / small['memory']:.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=workload.CASES, default=list(workload.CASES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help=f"or {workload.RANDOM_MODEL}")
    parser.add_argument("--data", help="a source of questions, such as main@openai/gsm8k; generated if unset")
    parser.add_argument("--runs", type=int, default=3, help="paired runs")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[2, 4, 8, 16], help="sizes to try for TRL")
    parser.add_argument("--scaling", action="store_true", help="instead, time grpo-train at ten times the responses")
    parser.add_argument("--alone", action="store_true", help="instead, time grpo-train against the machine limit")
    parser.add_argument("--switch", action="append", default=[], help="for --alone, as in --switch=--compile")
    parser.add_argument("--prompts", type=int, help="prompts per step, in place of the case's")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, data = options.model, Path(folder) / "prompts.jsonl"
        if model == workload.RANDOM_MODEL:
            workload.write_random_model(model := Path(folder) / "model")
        vllm = options.device == "cuda" and find_spec("vllm") is not None
        common = {"model": str(model), "data": str(data), "folder": folder, "device": options.device, "vllm": vllm}
        for name in options.cases:
            job = common | workload.CASES[name] | {"seed": 0}
            job["prompts"] = options.prompts or job["prompts"]
            print(f"{name}: {job['prompts']} prompts × {job['samples']} samples × up to {job['tokens']} tokens")
            questions = workload.questions(job["prompts"], options.data)
            if job.get("tool"):
                slow_tool.write_model(job["model"], taught := Path(folder) / "taught")
                job["model"], questions = str(taught), [slow_tool.question(10 + n) for n in range(job["prompts"])]
            workload.write_prompts(data, questions)
            if name == "pictures":
                job["pictures"] = True
                workload.write_picture_prompts(data, 2 * job["prompts"])
            (scale if options.scaling else alone if options.alone else compare)(job, options)


if __name__ == "__main__":
    main()
