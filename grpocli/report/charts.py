"""Line charts laid out for inline SVG, and the templates that draw them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import jinja2

_MAX_POINTS = 120
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 390, 10, 170  # the plotting area, in the chart's own units
_CHARACTER, _GAP = 8.5, 6  # the width of a label's widest character, and its distance from the area

Points = list[tuple[float, float]]


class Reading(NamedTuple):
    """One point of a line, with its interval."""

    x: float
    y: float
    low: float
    high: float


@dataclass(frozen=True)
class Chart:
    """A chart's lines, bands and ticks, in the coordinates of its SVG."""

    title: str
    lines: dict[str, Points]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    view: tuple[int, int]  # the SVG's left edge and width, which leave room for the longest labels
    bands: dict[str, Points] = field(default_factory=dict)  # outlines, by their line's name
    hovers: list[tuple[float, float, str]] = field(default_factory=list)  # a strip's left edge, width and text


def chart(title: str, series: Mapping[str, Sequence[Reading]]) -> Chart | None:
    """None if there is nothing to draw."""
    thinned = {name: each[:: -math.ceil(len(each) / _MAX_POINTS)][::-1] for name, each in series.items() if each}
    readings = [reading for each in thinned.values() for reading in each]
    if not readings:
        return None
    first, last = _span([each.x for each in readings])
    lowest, highest = _span([end for each in readings for end in (each.low, each.high)])
    xs, ys = [tick for tick in _ticks(first, last) if last - first < 1 or tick % 1 == 0], _ticks(lowest, highest)

    def x(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (value - first) / (last - first), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - lowest) / (highest - lowest), 1)

    lines = {name: [(x(point.x), y(point.y)) for point in each] for name, each in thinned.items()}
    bands = {
        name: [(x(point.x), y(point.low)) for point in each] + [(x(point.x), y(point.high)) for point in each[::-1]]
        for name, each in thinned.items()
        if any(point.low < point.high for point in each)
    }
    texts = defaultdict(list)
    for name, each in thinned.items():
        for point in each:
            texts[x(point.x)].append(f"{name}: {point.y:.4g} at {point.x:g}")
    places = sorted(texts)
    edges = [_LEFT - 4, *(round(fmean(pair), 1) for pair in pairwise(places)), _RIGHT + 4]
    hovers = [(a, round(b - a, 1), "\n".join(texts[at])) for at, (a, b) in zip(places, pairwise(edges), strict=True)]
    x_ticks = list(zip(map(x, xs), _labels(xs, digits=6), strict=True))
    y_ticks = list(zip(map(y, ys), _labels(ys, digits=4), strict=True))
    left = min([0, *(math.floor(_LEFT - _GAP - _CHARACTER * len(label)) for _, label in y_ticks)])
    right = max([_RIGHT + 15, *(math.ceil(at + _CHARACTER * len(label) / 2) for at, label in x_ticks)])
    return Chart(title, lines, x_ticks, y_ticks, (left, right - left), bands, hovers)


def _labels(ticks: list[float], digits: int) -> list[str]:
    """With more digits where it takes more to tell the ticks apart."""
    spellings = ([f"{tick:.{count}g}" for tick in ticks] for count in range(digits, 18))
    return next(labels for labels in spellings if len(set(labels)) == len(set(ticks)))


def _span(values: list[float]) -> tuple[float, float]:
    """An axis ends where its data do. A single value stands in the middle of one, or at its foot if it is 0."""
    low, high = min(values), max(values)
    margin = (abs(low) or 1) * (high - low <= 1e-9 * abs(low))
    return low - margin * bool(low), high + margin


def _ticks(low: float, high: float) -> list[float]:
    """Round values within the range."""
    rough = (high - low) / 5
    decade = 10 ** math.floor(math.log10(rough))
    gap = next((factor * decade for factor in (1, 2, 5) if factor * decade >= rough), 10 * decade)
    return [gap * index for index in range(math.ceil(low / gap - 1e-9), math.floor(high / gap + 1e-9) + 1)]


@cache
def templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("grpocli.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals["area"] = (_LEFT, _RIGHT, _BOTTOM)
    return environment
