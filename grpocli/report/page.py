"""report.html: one file with inline charts, no scripts and no network."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from grpocli.records import Metrics, Reason
from grpocli.report.console import accuracies
from grpocli.storage.files import write_text

_MAX_POINTS = 300
_SECONDS_BETWEEN_PAGES = 10
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 390, 10, 170  # the plotting area, in the chart's own units

_CHARTS: dict[str, dict[str, str]] = {
    "Reward": {"mean reward": "actor/rewards"},
    "Accuracy": {},
    "Response length": {"tokens": "actor/response_tok_len"},
    "Entropy": {"nats per token": "train/entropy"},
    "Reward reasons": {reason.value: f"reward/frac_{reason}" for reason in Reason},
    "Group labels": {name: f"dyn/frac_{name}" for name in ("outcome_variation", "silent", "all_max", "process_only")},
    "Seconds per phase": {name: f"perf/{name}_time" for name in ("wake", "generate", "train", "evaluate", "save")},
    "Gradient norm": {"before clipping": "train/policy_grad_norm"},
}


@dataclass(frozen=True)
class Chart:
    title: str
    lines: dict[str, list[tuple[float, float]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def _ticks(low: float, high: float) -> list[float]:
    """Round values that cover the range."""
    rough = (high - low or 1) / 4
    decade = 10 ** math.floor(math.log10(rough))
    gap = next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= rough)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(first + 1, math.ceil(high / gap)) + 1)]


def _chart(title: str, keys: Mapping[str, str], history: Sequence[Metrics]) -> Chart | None:
    series = {}
    for name, key in keys.items():
        if points := [(metrics["step"], metrics[key]) for metrics in history if key in metrics]:
            series[name] = points[:: -math.ceil(len(points) / _MAX_POINTS)][::-1]
    if not series:
        return None
    values = [value for points in series.values() for _, value in points]
    xs = _ticks(0, max(4, history[-1]["step"]))
    ys = _ticks(min(0, *values), max(0, *values))

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * step / xs[-1], 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    lines = {name: [(x(step), y(value)) for step, value in points] for name, points in series.items()}
    return Chart(title, lines, [(x(tick), f"{tick:g}") for tick in xs], [(y(tick), f"{tick:g}") for tick in ys])


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("grpocli.report", "")
    return jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("page.html")


def render_page(
    title: str,
    plan: Sequence[tuple[str, str]],
    history: Sequence[Metrics],
    samples: Sequence[dict[str, Any]],
    *,
    live: bool,
) -> str:
    benchmarks = {name: f"eval/{name}/accuracy" for metrics in history for name in accuracies(metrics)}
    charts = [_chart(name, keys or benchmarks, history) for name, keys in _CHARTS.items()]
    return _template().render(
        title=title,
        plan=plan,
        step=history[-1]["step"] if history else 0,
        live=live,
        charts=[chart for chart in charts if chart],
        groups=[list(rows) for _, rows in groupby(samples, key=lambda row: row["group"])],
        area=(_LEFT, _RIGHT, _BOTTOM),
    )


class PageSink:
    """Draws the page from `history`, which the metrics log keeps current."""

    def __init__(self, folder: Path, plan: Sequence[tuple[str, str]], history: Sequence[Metrics]) -> None:
        self._folder, self._plan, self._history = folder, plan, history
        self._samples: Sequence[dict[str, Any]] = []
        self._due = 0.0

    def log(self, metrics: Metrics, samples: Sequence[dict[str, Any]]) -> None:
        self._samples = samples
        if time.monotonic() >= self._due:
            self._write(live=True)

    def close(self) -> None:
        self._write(live=False)

    def _write(self, *, live: bool) -> None:
        page = render_page(self._folder.name, self._plan, self._history, self._samples, live=live)
        write_text(self._folder / "report.html", page)
        self._due = time.monotonic() + _SECONDS_BETWEEN_PAGES
