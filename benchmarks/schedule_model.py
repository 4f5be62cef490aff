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


def occupancy(run: Replayed) -> float:
    """Over all decoding, so a long wait counts for more than a short step, and a step of spare groups for nothing."""
    shares = [each.get("perf/sampler_occupancy", 0.0) for each in run.steps[_WARM_UP:]]
    return fmean(shares, weights=run.decoding_steps[_WARM_UP:])


def compare(name: str, length: Length, limit: int, steps: int, max_staleness: int = 8) -> None:
    plain = replace(PLAIN, generate_max_length=limit, max_staleness=max_staleness)
    configs = (plain, replace(plain, partial_rollouts=True))
    runs = [replay(each, Work(length, alternating), 8, _WARM_UP + steps, figures) for each in configs]
    small, large = sum(runs[0].seconds[_WARM_UP:]) / sum(runs[1].seconds[_WARM_UP:])
    before, after = map(occupancy, runs)
    oldest = max(each["rollout/max_staleness"] for each in runs[1].steps)
    print(f"| {name} | {before:.2f} | {after:.2f} | {small:.3g}× | {large:.3g}× | {oldest} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--thinking", type=Path, help="rows of {lengths}, one per model and problem")
    parser.add_argument("--passes", type=Path, help="rows of {correct_of_8}: one count per visit")
    parser.add_argument("--steps", type=int, default=48, help="several times the staleness, which makes steps uneven")
    options = parser.parse_args()
    print("| Lengths | Occupancy, plain | Occupancy, carried | Step, 1.5B | Step, 7B | Most stale |")
    compare("Base model, limit 3k", base_length, 3000, options.steps)
    compare("Base model, limit 20k", base_length, 20_000, options.steps)
    compare("The same, --max_staleness 32", base_length, 20_000, options.steps, max_staleness=32)
    if options.thinking:
        length = thinking_length(options.thinking)
        compare("Thinking model, limit 32k", length, 32_000, options.steps)
        compare("Thinking model, limit 4k", length, 4000, options.steps)
    compare("Every response 1k", lambda *_: 1000, 1000, options.steps)
    if options.passes:
        for flags in ({}, {"prompt_selection": "history"}, {"retire_above": 0.9}):
            print(f"Useful groups with {flags or 'no option'}: {useful_share(options.passes, **flags):.0%}")


if __name__ == "__main__":
    main()
