"""Line charts laid out for inline SVG, and the templates that draw them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import jinja2

_MAX_POINTS = 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 390, 10, 170  # the plotting area, in the chart's own units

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
    bands: dict[str, Points] = field(default_factory=dict)  # outlines, by their line's name


def chart(title: str, series: Mapping[str, Sequence[Reading]]) -> Chart | None:
    """None if there is nothing to draw."""
    thinned = {name: each[:: -math.ceil(len(each) / _MAX_POINTS)][::-1] for name, each in series.items() if each}
    readings = [reading for each in thinned.values() for reading in each]
    if not readings:
        return None
    xs = _ticks(0, max(4, *(each.x for each in readings)))
    ys = _ticks(min(0, *(each.low for each in readings)), max(0, *(each.high for each in readings)))

    def x(value: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * value / xs[-1], 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    lines = {name: [(x(point.x), y(point.y)) for point in each] for name, each in thinned.items()}
    bands = {
        name: [(x(point.x), y(point.low)) for point in each] + [(x(point.x), y(point.high)) for point in each[::-1]]
        for name, each in thinned.items()
        if any(point.low < point.high for point in each)
    }
    return Chart(title, lines, [(x(tick), f"{tick:g}") for tick in xs], [(y(tick), f"{tick:g}") for tick in ys], bands)


def _ticks(low: float, high: float) -> list[float]:
    """Round values that cover the range."""
    rough = (high - low or 1) / 4
    decade = 10 ** math.floor(math.log10(rough))
    gap = next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= rough)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(first + 1, math.ceil(high / gap)) + 1)]


@cache
def templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("grpocli.report", "")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals["area"] = (_LEFT, _RIGHT, _BOTTOM)
    return environment
