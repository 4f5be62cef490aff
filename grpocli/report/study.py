"""Group runs that differ only in seed, and sum each group up."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from grpocli.config.config import FLAGS
from grpocli.config.presets import Values
from grpocli.config.runs import PLACE_FLAGS, StoredRun
from grpocli.records import Metrics
from grpocli.report.charts import Chart, Reading, chart
from grpocli.report.console import accuracies, duration

_IGNORED = {"seed", "rnd_seed", *PLACE_FLAGS, *(name for name, flag in FLAGS.items() if flag.section == "output")}
_TIME, _REWARD = "misc/elapse", "actor/rewards"


@dataclass(frozen=True)
class Result:
    run: StoredRun
    by_step: dict[int, Metrics]

    @property
    def settings(self) -> Values:
        flags = {name: value for name, value in self.run.flags.items() if name not in _IGNORED}
        return flags | {"data": self.run.record.get("data_fingerprint")}


@dataclass(frozen=True)
class Arm:
    label: str
    results: list[Result]

    def steps_with(self, key: str) -> list[int]:
        """Those at which all of its runs have that metric, so that a mean is always over the same runs."""
        each = ({step for step, metrics in result.by_step.items() if key in metrics} for result in self.results)
        return sorted(set.intersection(*each))

    def values(self, key: str, step: int) -> list[float]:
        return [result.by_step[step][key] for result in self.results]


def arms_of(results: Sequence[Result]) -> list[Arm]:
    groups: dict[str, list[Result]] = defaultdict(list)
    for result in results:
        groups[json.dumps(result.settings, sort_keys=True)].append(result)
    settings = [members[0].settings for members in groups.values()]
    differing = [name for name in settings[0] if any(each[name] != settings[0][name] for each in settings)]
    # What follows from a preset, or from another flag, needs no mention if the rest tells the groups apart.
    given = set().union(*(result.run.given for result in results))
    labels = [_label(each, [name for name in differing if name in given]) for each in settings]
    if len(set(labels)) < len(labels):
        labels = [_label(each, differing) for each in settings]
    return [Arm(label, members) for label, members in zip(labels, groups.values(), strict=True)]


def _label(settings: Values, names: Sequence[str]) -> str:
    return " ".join(_flag_text(name, settings[name]) for name in names) or "all"


def _flag_text(name: str, value: Any) -> str:
    if name == "data":
        return f"(data {value})"
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name} {','.join(value) or None if isinstance(value, list) else value}"


def _accuracy_keys(arms: Sequence[Arm]) -> dict[str, str]:
    rows = (metrics for arm in arms for result in arm.results for metrics in result.by_step.values())
    return {name: f"eval/{name}/accuracy" for metrics in rows for name in accuracies(metrics)}


def summary_table(arms: Sequence[Arm]) -> list[list[str]]:
    """With its header. Each row is at the last step that all of its runs have evaluated, or else reached."""
    benchmarks = _accuracy_keys(arms)
    rows = [["Flags", "Seeds", "Step", *benchmarks, "Reward", "Time"]]
    for arm in arms:
        steps = arm.steps_with("eval/average/accuracy") or arm.steps_with("step")
        step = steps[-1] if steps else None
        seeds = ", ".join(str(seed) for seed in sorted(result.run.record["seed"] for result in arm.results))
        is_finished = all(result.run.record["finished"] for result in arm.results)

        def found(key: str, arm: Arm = arm, step: int | None = step) -> list[float]:
            return arm.values(key, step) if step is not None and step in arm.steps_with(key) else []

        rows.append(
            [
                arm.label,
                seeds,
                ("-" if step is None else str(step)) + ("" if is_finished else " (unfinished)"),
                *(_spread([100 * value for value in found(key)], ".1f", "%") for key in benchmarks.values()),
                _spread(found(_REWARD), ".3f"),
                duration(fmean(found(_TIME))) if found(_TIME) else "-",
            ]
        )
    return rows


def _spread(values: Sequence[float], form: str, unit: str = "") -> str:
    if not values:
        return "-"
    return f"{fmean(values):{form}}{unit}" + (f" ± {stdev(values):{form}}" if len(values) > 1 else "")


def curves(arms: Sequence[Arm]) -> list[Chart]:
    keys = {f"Accuracy on {name}": key for name, key in _accuracy_keys(arms).items()}
    keys |= {"Reward": _REWARD, "Response length": "actor/response_tok_len", "Entropy": "train/entropy"}
    charts = [
        chart(f"{title}, by {axis}", {arm.label: _readings(arm, key, x_key) for arm in arms})
        for title, key in keys.items()
        for axis, x_key in (("step", "step"), ("time in seconds", _TIME))
    ]
    return [each for each in charts if each]


def _readings(arm: Arm, key: str, x_key: str) -> list[Reading]:
    readings = []
    for step in sorted({*arm.steps_with(key)} & {*arm.steps_with(x_key)}):
        values = arm.values(key, step)
        readings.append(Reading(fmean(arm.values(x_key, step)), fmean(values), min(values), max(values)))
    return readings
