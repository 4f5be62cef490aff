"""Held-out accuracy against time on the clock: plain Dr. GRPO, the scheduler's options, and TRL.

pip install ".[benchmark]" && python benchmarks/time_to_accuracy.py --folder /tmp/time_to_accuracy

Each run's curve is kept in the folder, so the command goes on where it was stopped.
"""

import argparse
import json
from itertools import accumulate
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import running_sums
from step_time import HERE, run

WORK = {"prompts": 16, "samples": 8, "learning_rate": 1e-4, "epochs": 3, "eval_steps": 4}
TRAINING, HELD_OUT = 384, 256
BOTH = ["--partial_rollouts", "--prompt_selection=history"]
ARMS: dict[str, list[str]] = {
    "plain": [],
    "both options": BOTH,
    "all options": [*BOTH, "--dynamic_sampling=refill", "--retire_above=0.9"],  # as in shell/fast.sh
    "history": ["--prompt_selection=history"],
    "partial": ["--partial_rollouts"],
    "partial by sequence": ["--partial_rollouts", "--sampler_correction=sequence_truncate"],
    "both by sequence": [*BOTH, "--sampler_correction=sequence_truncate"],
}
PLOTTED = ("plain", "both options", "TRL")

Curve = list[tuple[float, float]]  # seconds of training so far, without evaluating, and the accuracy then


def our_curve(task: Path, run_dir: Path, seed: int, options: list[str]) -> Curve:
    flags = {
        "pretrain": task / "model",
        "prompt_data": task / "train.jsonl",
        "eval_data": task / "held_out.jsonl",
        "prompt_template": "no",
        "preset": "drgrpo",
        "device": "cpu",
        "rollout_batch_size": WORK["prompts"],
        "num_samples": WORK["samples"],
        "generate_max_length": running_sums.LIMIT,
        "eval_generate_max_length": running_sums.LIMIT,
        "learning_rate": WORK["learning_rate"],
        "num_prompt_epoch": WORK["epochs"],
        "eval_steps": WORK["eval_steps"],
        "max_tokens_per_device": 8192,
        "max_silent_steps": 0,
        "seed": seed,
        "run_dir": run_dir,
    }
    run(["-m", "grpocli", *(f"--{name}={value}" for name, value in flags.items()), *options])
    steps = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    seconds = accumulate(each.get("perf/step_time", 0.0) for each in steps)
    accuracies = (each.get("eval/average/accuracy") for each in steps)
    return [point for point in zip(seconds, accuracies, strict=True) if point[1] is not None]


def trl_curve(task: Path, run_dir: Path, seed: int) -> Curve:
    job = WORK | {"task": str(task), "folder": str(run_dir), "seed": seed}
    return json.loads(run([str(HERE / "trl_runs.py"), "curve", json.dumps(job)]).splitlines()[-1])


def curve(folder: Path, arm: str, seed: int) -> Curve:
    run_dir = folder / f"{arm.replace(' ', '_')}_{seed}"
    kept = run_dir.with_suffix(".json")
    if not kept.exists():
        task = folder / "task"
        points = trl_curve(task, run_dir, seed) if arm == "TRL" else our_curve(task, run_dir, seed, ARMS[arm])
        kept.write_text(json.dumps(points))
    return json.loads(kept.read_text())


def mean_curve(curves: list[Curve]) -> Curve:
    return [(fmean(at for at, _ in points), fmean(y for _, y in points)) for points in zip(*curves, strict=True)]


def seconds_to(points: Curve, accuracy: float) -> float:
    return next((seconds for seconds, reached in points if reached >= accuracy - 1e-9), float("inf"))


def summarise(results: dict[str, list[Curve]]) -> None:
    plain = results["plain"]
    goal = mean_curve(plain)[-1][1]
    print(f"| Run | Final accuracy | Whole run | Mean curve reaches {goal:.1%} | Reaches 90%, by seed | Mean at 99% |")
    for arm, curves in results.items():
        finals = [points[-1][1] for points in curves]
        spread = stdev(finals) if len(finals) > 1 else 0.0
        mean = mean_curve(curves)
        by_seed = sorted(seconds_to(points, 0.9) for points in curves)
        print(
            f"| {arm} | {fmean(finals):.1%} ± {100 * spread:.1f} | {mean[-1][0]:.0f} s | {seconds_to(mean, goal):.0f} s"
            f" | {median(by_seed):.0f} s ({by_seed[0]:.0f} to {by_seed[-1]:.0f}) | {seconds_to(mean, 0.99):.0f} s |"
        )


def plot(results: dict[str, list[Curve]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.4), layout="constrained")
    axes: Any = figure.subplots()
    for arm, curves in results.items():
        label = arm if arm == "TRL" else f"grpo-train, {arm}"
        (line,) = axes.plot(*zip(*mean_curve(curves), strict=True), linewidth=2.2, label=label)
        for points in curves:
            axes.plot(*zip(*points, strict=True), linewidth=0.6, alpha=0.35, color=line.get_color())
    axes.set(xlabel="Seconds of training on 2 CPU cores", ylabel="Held-out accuracy", xlim=(0, None), ylim=(None, 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--trl-seeds", type=int, default=5)
    parser.add_argument("--plot", type=Path, default=HERE.parent / "docs" / "time_to_accuracy.png")
    parser.add_argument("--ablation", action="store_true", help="instead, other sets of options, with no TRL or plot")
    options = parser.parse_args()
    if not (options.folder / "task" / "model").exists():
        running_sums.write_task(options.folder / "task", TRAINING, HELD_OUT)
    results: dict[str, list[Curve]] = {}
    for seed in range(options.seeds):  # the arms take turns, so that a slow spell of the machine meets them all
        for arm in ARMS if options.ablation else PLOTTED:
            if arm != "TRL" or seed < options.trl_seeds:
                results.setdefault(arm, []).append(curve(options.folder, arm, seed))
    summarise(results)
    if not options.ablation:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
