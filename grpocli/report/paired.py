"""Whether the change between a run's first and last evaluation is more than chance, problem by problem."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpocli.records import Metrics, Reason
from grpocli.report.console import accuracies
from grpocli.report.logs import read_evaluation
from grpocli.rollout.evaluation import in_average
from grpocli.uncertainty import paired_p_value

_FINEST_WEIGHT = 4  # whole numbers stand in for the average's weights


def paired_tests(folder: Path, history: Sequence[Metrics], held_out: str | None = None) -> dict[str, str]:
    """In words, by benchmark. One whose problems or samples have changed in between has no test.

    `held_out` names the benchmark that --val_size makes.
    """
    evaluated = [metrics for metrics in history if accuracies(metrics)]
    if len(evaluated) < 2:
        return {}
    benchmarks = [name for name in accuracies(evaluated[-1]) if name != "average"]
    changes = {}
    for name in benchmarks:
        before, after = (read_evaluation(folder, int(each["step"]), name) for each in (evaluated[0], evaluated[-1]))
        if before and _asked(before) == _asked(after):
            changes[name] = [_correct(new) - _correct(old) for old, new in zip(before, after, strict=True)]
    if len(changes) == len(benchmarks) > 1:
        averaged = [changes[name] for name in in_average(benchmarks, held_out)]
        largest = max(map(len, averaged))
        weighted = ([round(_FINEST_WEIGHT * largest / len(each)) * change for change in each] for each in averaged)
        changes["average"] = [change for each in weighted for change in each]
    return {name: _in_words(each) for name, each in changes.items()}


def _asked(rows: Sequence[dict[str, Any]]) -> list[tuple[str, int]]:
    return [(row["input"], len(row["reasons"])) for row in rows]


def _correct(row: dict[str, Any]) -> int:
    return row["reasons"].count(Reason.CORRECT)


def _in_words(changes: Sequence[int]) -> str:
    p = paired_p_value(changes)
    better, worse = sum(each > 0 for each in changes), sum(each < 0 for each in changes)
    verdict = "p < 0.001" if p < 0.001 else f"p = {p:.2g}" + (", within chance" if p > 0.05 else "")
    return f"{better} better, {worse} worse; {verdict}"
