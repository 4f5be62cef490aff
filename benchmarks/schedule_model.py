"""A model of cost, not a measurement: what --partial_rollouts and --prompt_selection would give on 8 H100s.

python benchmarks/schedule_model.py [--thinking LENGTHS.jsonl] [--passes HISTORY.jsonl]
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from grpocli.records import Prompt

sys.path.append(str(Path(__file__).parents[1] / "tests" / "helpers"))  # the tests drive the same simulation
from replay import PLAIN, Replayed, Work, alternating, base_length, figures, replay, useful_share

_WARM_UP = 4  # steps, in which the sampler fills from nothing

Length = Callable[[Prompt, int], int]


def thinking_length(path: Path) -> Length:
    rows = [row["lengths"] for row in map(json.loads, path.read_text().splitlines())]

    def length(prompt: Prompt, sample: int) -> int:
        return int(np.random.default_rng(prompt.key).permutation(rows[int(prompt.problem_id, 16) % len(rows)])[sample])

    return length


def reference_length(prompt: Prompt, sample: int) -> int:
    return 1 + int(np.random.default_rng([prompt.key, sample]).lognormal(8.05, 0.75))


def occupancy(run: Replayed) -> float:
    """Over all decoding, so a long wait counts for more than a short step, and a step of spare groups for nothing."""
    shares = [each.get("perf/sampler_occupancy", 0.0) for each in run.steps[_WARM_UP:]]
    return fmean(shares, weights=run.decoding_steps[_WARM_UP:])


def compare(name: str, length: Length, limit: int, steps: int) -> None:
    plain = replace(PLAIN, generate_max_length=limit)
    carried, work = replace(plain, partial_rollouts=True), Work(length, alternating)
    ways = [(plain, None), (carried, None), (carried, 2 * plain.rollout_batch_size * plain.num_samples)]
    runs = [replay(config, work, 8, _WARM_UP + steps, figures, in_flight) for config, in_flight in ways]
    seconds = np.array([sum(run.seconds[_WARM_UP:]) / steps for run in runs])  # [ways, models]
    cells = [" / ".join(f"{each:.1f}" for each in model) for model in seconds.T]
    print(f"| {name} | {occupancy(runs[0]):.2f} | {occupancy(runs[1]):.2f} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--thinking", type=Path, help="rows of {lengths}, one per model and problem")
    parser.add_argument("--passes", type=Path, help="rows of {correct_of_8}: one count per visit")
    parser.add_argument("--steps", type=int, default=48, help="several times the staleness, which makes steps uneven")
    options = parser.parse_args()
    print("Seconds a step are: plain / carried / carried with two batches in flight.")
    print("| Lengths | Occupancy, plain | Occupancy, carried | 1.5B | 7B |")
    compare("Base model, limit 3k", base_length, 3000, options.steps)
    compare("Base model, limit 20k", base_length, 20_000, options.steps)
    if options.thinking:
        length = thinking_length(options.thinking)
        compare("Thinking model, limit 32k", length, 32_000, options.steps)
        compare("Thinking model, limit 4k", length, 4000, options.steps)
    compare("The reference run: mean 2.9k, 36% cut off at 4k", reference_length, 4096, options.steps)
    compare("Every response 1k", lambda *_: 1000, 1000, options.steps)
    if options.passes:
        for flags in ({}, {"prompt_selection": "history"}, {"retire_above": 0.9}):
            print(f"Useful groups with {flags or 'no option'}: {useful_share(options.passes, **flags):.0%}")


if __name__ == "__main__":
    main()
