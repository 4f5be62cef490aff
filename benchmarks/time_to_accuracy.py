"""Held-out accuracy against training time: Dr. GRPO plain, with --fast or --hints, and in TRL, each at its best rate.

pip install ".[benchmark]" && python benchmarks/time_to_accuracy.py --folder DIR

Each run has one core, and is charged its CPU time without start-up and evaluation, so other work on the machine counts
for little. Its curve is kept in the folder, so the command goes on where it was stopped.
"""

import argparse
import json
import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from functools import cache
from itertools import accumulate, pairwise, product
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple
from unittest import mock

import running_sums

WORK = {"prompts": 16, "samples": 8, "epochs": 3, "eval_steps": 6}
TRAINING, HELD_OUT = 384, 256
ARMS: dict[str, dict[str, Any] | None] = {
    "plain": {},
    "--fast": {"fast": True},
    "--hints": {"hints": True},
    "--fast --hints": {"fast": True, "hints": True},
    "TRL": None,
}

Curve = list[tuple[float, float]]  # seconds of training so far, and the accuracy then


class Job(NamedTuple):
    folder: Path
    task: str
    pool: str
    arm: str
    flags: dict[str, Any] | None  # None for TRL
    learning_rate: float
    seed: int

    @property
    def run_dir(self) -> Path:
        arm = self.arm.replace("--", "").replace(" ", "_")
        return self.folder / self.task / self.pool / f"{arm}_{self.learning_rate:g}_{self.seed}"

    @property
    def model(self) -> Path:
        return self.folder / "tasks" / self.task

    @property
    def problems(self) -> Path:
        return self.folder / "tasks" / self.pool


@cache
def one_rank() -> Any:
    from grpocli.cluster.placement import Placement
    from grpocli.cluster.world import join

    return join(Placement(), "cpu")


def our_curve(job: Job) -> Curve:
    from grpocli.config.resolve import resolve
    from grpocli.run import open_run

    flags = {
        "pretrain": job.model,
        "prompt_data": job.problems / "train.jsonl",
        "eval_data": job.problems / "held_out.jsonl",
        "prompt_template": "no",
        "preset": "drgrpo",
        "rollout_batch_size": WORK["prompts"],
        "num_samples": WORK["samples"],
        "generate_max_length": running_sums.LIMIT,
        "learning_rate": job.learning_rate,
        "num_prompt_epoch": WORK["epochs"],
        "eval_steps": WORK["eval_steps"],
        "max_silent_steps": 0,
        "seed": job.seed,
        "run_dir": job.run_dir,
    }
    config = resolve(flags | (job.flags or {}))
    with mock.patch("time.perf_counter", time.process_time), open_run(config, one_rank()) as run:
        run.execute()
    steps = run.reporter.metrics.history
    seconds = accumulate(each.get("perf/step_time", 0.0) for each in steps)
    accuracies = (each.get("eval/average/accuracy") for each in steps)
    return [point for point in zip(seconds, accuracies, strict=True) if point[1] is not None]


def trl_curve(job: Job) -> Curve:
    from trl_runs import learning_curve

    places = {"problems": job.problems, "model": str(job.model), "folder": str(job.run_dir)}
    return learning_curve(WORK | places | {"seed": job.seed, "learning_rate": job.learning_rate})


def curve(job: Job) -> Curve:
    kept = Path(f"{job.run_dir}.json")
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{job.run_dir}.log", "w") as log, redirect_stdout(log):
            kept.write_text(json.dumps(trl_curve(job) if job.flags is None else our_curve(job)))
    return json.loads(kept.read_text())


def mean_curve(curves: list[Curve]) -> Curve:
    return [(fmean(at for at, _ in points), fmean(y for _, y in points)) for points in zip(*curves, strict=True)]


def seconds_to(points: Curve, accuracy: float) -> float:
    """Between two evaluations, accuracy is taken to rise evenly."""
    for (start, before), (end, after) in pairwise(points):
        if after >= accuracy:
            return start + (end - start) * max(0.0, accuracy - before) / max(1e-9, after - before)
    return float("inf")


def summarise(results: dict[tuple[str, float], list[Curve]]) -> dict[str, list[Curve]]:
    """Prints every row. Returns each arm's curves at its best rate, which is the one that ends highest."""
    finals = {key: [points[-1][1] for points in curves] for key, curves in results.items()}
    best = {arm: results[arm, rate] for arm, rate in sorted(results, key=lambda key: fmean(finals[key]))}
    (_, first), *_, (_, last) = mean_curve(best["plain"])
    goal = first + 0.9 * (last - first)
    goals = f"Reaches {goal:.1%}, nine tenths of plain's gain | Reaches plain's final {last:.1%}"
    print(f"| Run | Learning rate | Final accuracy | Whole run | {goals} |")
    for (arm, rate), curves in results.items():
        ends, mean = finals[arm, rate], mean_curve(curves)
        final = f"{fmean(ends):.1%} ± {100 * stdev(ends) if len(ends) > 1 else 0:.1f}"
        times = " | ".join(f"{seconds_to(mean, each):.1f} s" for each in (goal, last))
        print(f"| {arm} | {rate:g} | {final} | {mean[-1][0]:.0f} s | {times} |")
    return {arm: best[arm] for arm, _ in results}


def plot(results: dict[str, list[Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes: Any = figure.subplots()
    for arm, curves in results.items():
        label = arm if arm == "TRL" else f"grpo-train {arm.replace('plain', '')}"
        (line,) = axes.plot(*zip(*mean_curve(curves), strict=True), linewidth=2.2, label=label)
        for points in curves:
            axes.plot(*zip(*points, strict=True), linewidth=0.6, alpha=0.35, color=line.get_color())
    axes.set(xlabel="Seconds of training on one CPU core", ylabel="Held-out accuracy", xlim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--task", choices=running_sums.TASKS, default="misread")
    parser.add_argument("--pool", choices=running_sums.POOLS, default="mixed")
    parser.add_argument("--arms", type=json.loads, default=ARMS, help="each one's flags by name, as JSON, with plain")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 3e-4, 1e-3])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--jobs", type=int, default=2, help="runs at once")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    running_sums.write_tasks(options.folder / "tasks", TRAINING, HELD_OUT)
    # The arms take turns, so that a slow spell of the machine meets them all.
    turns = product(range(options.seeds), options.arms.items(), options.rates)
    jobs = [
        Job(options.folder, options.task, options.pool, arm, flags, rate, seed) for seed, (arm, flags), rate in turns
    ]
    os.environ["OMP_NUM_THREADS"] = "1"
    results: dict[tuple[str, float], list[Curve]] = {}
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        for job, points in zip(jobs, pool.map(curve, jobs), strict=True):
            results.setdefault((job.arm, job.learning_rate), []).append(points)
    best = summarise(results)
    if options.plot:
        plot(best, options.plot)


if __name__ == "__main__":
    main()
