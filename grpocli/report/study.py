"""Group runs that differ only in seed, and sum each group up."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from statistics import fmean, stdev

from grpocli.config.identity import ORIGIN, RELEASE, Identity
from grpocli.config.runs import StoredRun
from grpocli.prompts.validation import held_out_name
from grpocli.records import Metrics
from grpocli.report.charts import Chart, Reading, chart
from grpocli.report.console import accuracies, duration
from grpocli.report.logs import read_evaluation
from grpocli.rollout.evaluation import in_average
from grpocli.uncertainty import difference_interval

_TIME, _REWARD = "misc/elapse", "actor/rewards"
_LONGEST_LABEL = 120
_CURVES = {"Reward": _REWARD, "Response length": "actor/response_tok_len", "Entropy": "train/entropy"}
_SHOWN = re.compile("|".join(["step", _TIME, *_CURVES.values(), "eval/.+/accuracy"]))


@dataclass(frozen=True)
class Result:
    """A run, with those of its metrics that a comparison shows."""

    run: StoredRun
    by_step: dict[int, Metrics]

    @classmethod
    def of(cls, run: StoredRun, history: Sequence[Metrics]) -> "Result":
        keys = [key for key in dict.fromkeys(key for each in history for key in each) if _SHOWN.fullmatch(key)]
        return cls(run, {int(each["step"]): {key: each[key] for key in keys if key in each} for each in history})

    @cached_property
    def identity(self) -> Identity:
        return Identity.of(self.run.record)

    def problems_digest(self, step: int, benchmark: str) -> str | None:
        """Of the problems in that very evaluation, whatever the run's flags have been since. None if it is deleted."""
        rows = read_evaluation(self.run.path, step, benchmark)
        problems = sorted({row.get("problem_id") or json.dumps([row["input"], row["reference"]]) for row in rows})
        return hashlib.blake2b("\n".join(problems).encode(), digest_size=8).hexdigest() if rows else None


@dataclass(frozen=True)
class Arm:
    """The seeds of one experiment."""

    flags: str  # those that set it apart
    label: str  # the same, or its first run's folder where they are too many to read
    results: list[Result]

    @cached_property
    def benchmarks(self) -> dict[str, list[tuple[str | None, str | None]]]:
        """Those of its last evaluation, with two digests for each run: that evaluation's, and the run's own record."""
        step = self.last_step or 0
        return {
            name: [
                (result.problems_digest(step, name), result.run.record["benchmarks"].get(name))
                for result in self.results
            ]
            for name, key in _accuracy_keys([self]).items()
            if name != "average" and self.last_values(key)
        }

    def shared_benchmarks(self, other: "Arm") -> list[str]:
        """Those on which both were last evaluated with the same problems."""
        shared = []
        for name in (name for name in self.benchmarks if name in other.benchmarks):
            evaluated, recorded = zip(*self.benchmarks[name], *other.benchmarks[name], strict=True)
            if len(set(evaluated if all(evaluated) else recorded) - {None}) <= 1:
                shared.append(name)
        return shared

    def averaged_with(self, other: "Arm") -> list[str]:
        """The shared benchmarks that the difference between them is taken on."""
        sizes = [arm.results[0].run.flags["val_size"] for arm in (self, other)]
        return in_average(self.shared_benchmarks(other), held_out_name(sizes[0] or sizes[1]))

    def mean_accuracies(self, benchmarks: Sequence[str]) -> list[float]:
        """For each run."""
        by_benchmark = (self.last_values(f"eval/{name}/accuracy") for name in benchmarks)
        return [fmean(each) for each in zip(*by_benchmark, strict=True)]

    def steps_with(self, key: str) -> list[int]:
        """Those at which all of its runs have that metric, so that a mean is always over the same runs."""
        each = ({step for step, metrics in result.by_step.items() if key in metrics} for result in self.results)
        return sorted(set.intersection(*each))

    @property
    def last_step(self) -> int | None:
        """The last that all of its runs have evaluated, or else reached."""
        return max(self.steps_with("eval/average/accuracy") or self.steps_with("step"), default=None)

    def last_values(self, key: str) -> list[float]:
        return self.values(key, self.last_step) if self.last_step in self.steps_with(key) else []

    @property
    def seeds(self) -> str:
        return ", ".join(map(str, sorted(result.run.record["seed"] for result in self.results)))

    def values(self, key: str, step: int) -> list[float]:
        return [result.by_step[step][key] for result in self.results]


def arms_of(results: Sequence[Result]) -> list[Arm]:
    groups: list[list[Result]] = []
    for result in results:
        alike = (group for group in groups if not group[0].identity.beyond_the_seed(result.identity))
        if group := next(alike, None):
            group.append(result)
        else:
            groups.append([result])
    identities = [group[0].identity for group in groups]
    found = {
        (each.name, each.in_contents)
        for one in identities
        for other in identities
        for each in one.beyond_the_seed(other)
    }
    differing = [
        (name, edited) for name in identities[0].settings for edited in (False, True) if (name, edited) in found
    ]
    # What follows from a preset, or from another flag, needs no mention if the rest tells the groups apart.
    given = {ORIGIN}.union(*(result.run.given for result in results))
    labels = [_label(each, [part for part in differing if part[0] in given]) for each in identities]
    if len(set(labels)) < len(labels):
        labels = [_label(each, differing) for each in identities]
    is_readable = max(map(len, labels)) <= _LONGEST_LABEL
    return [
        Arm(label, label if is_readable else str(members[0].run.path), members)
        for label, members in zip(labels, groups, strict=True)
    ]


def _label(identity: Identity, parts: Sequence[tuple[str, bool]]) -> str:
    return " ".join(_part_text(identity, name, in_contents) for name, in_contents in parts) or "all"


def _part_text(identity: Identity, name: str, in_contents: bool) -> str:
    value = identity.settings[name]
    if in_contents:
        return f"({name} {identity.contents.get(name, 'unknown')[:8]})"
    if name == ORIGIN:
        return f"(forked from {value})" if value else "(from the start)"
    if name == RELEASE:
        return f"(release {value})"
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name} {','.join(value) or None if isinstance(value, list) else value}"


def _accuracy_keys(arms: Sequence[Arm]) -> dict[str, str]:
    rows = (metrics for arm in arms for result in arm.results for metrics in result.by_step.values())
    return {name: f"eval/{name}/accuracy" for metrics in rows for name in accuracies(metrics)}


def summary_table(arms: Sequence[Arm]) -> list[list[str]]:
    """With its header. The difference from the first arm is in accuracy, or in reward if nothing was evaluated."""
    benchmarks = _accuracy_keys(arms)
    main, scale, form = ("eval/average/accuracy", 100, "+.1f") if benchmarks else (_REWARD, 1, "+.3f")
    first_column = "Flags" if arms[0].label == arms[0].flags else "First run"
    rows = [[first_column, "Seeds", "Step", *benchmarks, "Reward", "Time", "Difference from the first (95% interval)"]]
    for arm in arms:
        is_finished = all(result.run.record["finished"] for result in arm.results)
        step = ("-" if arm.last_step is None else str(arm.last_step)) + ("" if is_finished else " (unfinished)")
        scores = [_spread([100 * each for each in arm.last_values(key)], ".1f", "%") for key in benchmarks.values()]
        seconds = duration(fmean(arm.last_values(_TIME))) if arm.last_values(_TIME) else "-"
        figures = [format(scale * each, form) for each in _difference(arm, arms[0], main)]
        difference = "{} ({} to {})".format(*figures) if figures[1:] else "".join(figures) or "-"
        if figures and (averaged := arm.averaged_with(arms[0])) != arm.averaged_with(arm):
            difference += f" on {', '.join(averaged)}"
        rows.append(
            [arm.label, arm.seeds, step, *scores, _spread(arm.last_values(_REWARD), ".3f"), seconds, difference]
        )
    return rows if len(arms) > 1 else [row[:-1] for row in rows]


def _difference(arm: Arm, first: Arm, key: str) -> tuple[float, ...]:
    """With its interval, if there are seeds enough. Accuracies on different problems are not compared."""
    if key == "eval/average/accuracy":
        ours, theirs = (each.mean_accuracies(arm.averaged_with(first)) for each in (arm, first))
    elif key.startswith("eval/") and key.split("/")[1] not in arm.shared_benchmarks(first):
        return ()
    else:
        ours, theirs = arm.last_values(key), first.last_values(key)
    if arm is first or not (ours and theirs):
        return ()
    return fmean(ours) - fmean(theirs), *(difference_interval(ours, theirs) or ())


def csv_text(arms: Sequence[Arm]) -> str:
    """One row for each arm and metric. A spreadsheet would run a label that begins with a sign, so it gets a space."""
    writer = csv.writer(text := io.StringIO())
    writer.writerow(
        ["flags", "seeds", "step", "metric", "mean", "std", "difference", "difference_low", "difference_high"]
    )
    for arm, key in product(arms, [*_accuracy_keys(arms).values(), _REWARD, _TIME]):
        if values := arm.last_values(key):
            figures = (
                fmean(values),
                stdev(values) if len(values) > 1 else "",
                *_difference(arm, arms[0], key),
                "",
                "",
                "",
            )
            writer.writerow([re.sub(r"^(?=[-=+@])", " ", arm.flags), arm.seeds, arm.last_step, key, *figures[:5]])
    return text.getvalue()


def _spread(values: Sequence[float], form: str, unit: str = "") -> str:
    if not values:
        return "-"
    return f"{fmean(values):{form}}{unit}" + (f" ± {stdev(values):{form}}" if len(values) > 1 else "")


def curves(arms: Sequence[Arm]) -> list[Chart]:
    keys = {f"Accuracy on {name}": key for name, key in _accuracy_keys(arms).items()}
    keys |= _CURVES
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
