"""Train the demo with four presets and plot the curves: python benchmarks/presets.py [flags for every run]"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt

PRESETS = ("drgrpo", "grpo", "gspo", "dapo")
PANELS = {"actor/rewards": "Training reward", "eval/held_out/accuracy": "Held-out accuracy, greedy"}
PICTURE = Path(__file__).resolve().parent.parent / "docs" / "presets.png"


def train(preset: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "grpocli", "--demo", "--preset", preset, "--run_dir", folder, *sys.argv[1:]]
        subprocess.run(command, check=True)
        return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def main() -> None:
    histories = {preset: train(preset) for preset in PRESETS}
    figure, panels = plt.subplots(1, len(PANELS), figsize=(9, 3.2), layout="constrained")
    for panel, (key, title) in zip(panels, PANELS.items(), strict=True):
        for preset, history in histories.items():
            points = [(metrics["step"], metrics[key]) for metrics in history if key in metrics]
            panel.plot(*zip(*points, strict=True), marker=".", label=preset)
        panel.set(title=title, xlabel="step", ylim=(0, 1))
        panel.locator_params(axis="x", integer=True)
        panel.grid(alpha=0.3)
    panels[-1].legend()
    figure.savefig(PICTURE, dpi=100)
    for preset, history in histories.items():
        before, after = (history[index]["eval/held_out/accuracy"] for index in (0, -1))
        print(f"{preset}: {before:.1%} -> {after:.1%} in {sum(m.get('perf/step_time', 0) for m in history):.0f} s")


if __name__ == "__main__":
    main()
