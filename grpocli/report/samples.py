"""A bounded sample of a run's responses, for people to read."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from grpocli.records import Metrics
from grpocli.report.console import accuracies
from grpocli.report.logs import read_evaluation
from grpocli.rollout.labels import Label
from grpocli.storage.files import step_name

Row = dict[str, Any]

_GROUPS, _RESPONSES_PER_GROUP = 3, 8
_STEPS = 16  # and up to as many again, until they are thinned
_ROWS_PER_STEP = 12
_EVALUATION_ROWS = 120
_ROWS_TO_READ_BACK = 256
_PICTURES = 4  # for one question
# In characters. At six bytes for each, the largest page's text stays under 5 MB.
_RESPONSE, _QUESTION, _ANSWER = 900, 400, 60


@dataclass(frozen=True)
class Shown:
    """One response as the report shows it."""

    step: int
    origin: str  # "train", or a benchmark
    question: str
    response: str
    answer: str
    extracted: str
    reason: str
    reward: float
    advantage: float | None
    images: tuple[str, ...] = ()  # paths

    @classmethod
    def of(cls, step: int, origin: str, row: Row) -> "Shown":
        if turns := row.get("turns"):
            row = row | {"response": "\n".join(f"[{turn['role']}]\n{turn['text']}" for turn in turns)}
        row = {"question": row.get("prompt")} | row  # an older dump holds only the prompt
        texts = {"question": _QUESTION, "response": _RESPONSE, "answer": _ANSWER, "extracted": _ANSWER}
        question, response, answer, extracted = (_clipped(str(row[name] or ""), size) for name, size in texts.items())
        verdict = row["reason"], row["reward"], row.get("advantage")
        return cls(
            step, origin, question, response, answer, extracted, *verdict, tuple(row.get("images", ())[:_PICTURES])
        )


def _clipped(text: str, size: int) -> str:
    """The end matters most: it holds the question, or the answer."""
    start = size // 3
    return text if len(text) <= size else f"{text[:start]} […] {text[start - size :]}"


def sample_groups(rows: Iterable[Row]) -> list[Row]:
    """The first few groups of a rollout's rows, those with a signal first."""
    groups = [list(members) for _, members in groupby(rows, key=lambda row: row["group"])]
    groups.sort(key=lambda members: not Label(members[0]["label"]).informative)
    return [row for members in groups[:_GROUPS] for row in members[:_RESPONSES_PER_GROUP]]


class SampleBook:
    """The responses that the report shows: those of evenly spaced steps, and of the first and last evaluation."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._training: dict[int, list[Shown]] = {}
        self._evaluations: dict[int, list[Shown]] = {}

    def add(self, step: int, rows: Sequence[Row]) -> None:
        if rows:
            self._training[step] = [Shown.of(step, "train", row) for row in _thinned(rows)]
        self._training = {each: shown for each, shown in self._training.items() if each in _spaced(step)}

    def shown(self, history: Sequence[Metrics]) -> list[Shown]:
        """What an earlier process of this run saw is read back from its files."""
        for step in _spaced(int(history[-1]["step"])) - self._training.keys() if history else ():
            self._training[step] = [Shown.of(step, "train", row) for row in _thinned(self._read_back(step))]
        evaluated = [metrics for metrics in history if accuracies(metrics)]
        ends = {int(metrics["step"]): metrics for metrics in evaluated[:1] + evaluated[-1:]}
        self._evaluations = {
            step: self._evaluations.get(step) or list(self._evaluation(step, metrics)) for step, metrics in ends.items()
        }
        everything = [each for part in (self._training, self._evaluations) for rows in part.values() for each in rows]
        return sorted(everything, key=lambda each: -each.step)

    def _read_back(self, step: int) -> list[Row]:
        path = self._folder / "rollouts" / f"{step_name(step)}.jsonl"
        if not path.is_file():
            return []
        with path.open("rb") as file:
            return sample_groups(map(json.loads, islice(file, _ROWS_TO_READ_BACK)))

    def _evaluation(self, step: int, metrics: Metrics) -> Iterator[Shown]:
        benchmarks = [name for name in accuracies(metrics) if name != "average"]
        for name in benchmarks[: _EVALUATION_ROWS // 2]:
            for row in read_evaluation(self._folder, step, name)[: max(1, _EVALUATION_ROWS // 2 // len(benchmarks))]:
                first = {"response": row["output"][0], "reason": row["reasons"][0], "reward": row["scores"][0]}
                texts = {
                    "question": row["input"],
                    "images": row.get("images", ()),
                    "answer": row["reference"],
                    "extracted": row.get("extracted", [""])[0],
                }
                yield Shown.of(step, name, first | texts | {"turns": row.get("turns", [None])[0]})


def _spaced(latest: int) -> set[int]:
    """A power of two apart, so that a step is dropped as the run grows but never wanted again."""
    gap = 1 << max(0, (latest // _STEPS).bit_length() - 1)
    return {1, *range(gap, latest + 1, gap), latest} - {0} if latest else set()


def _thinned(rows: Sequence[Row]) -> Sequence[Row]:
    return rows[:: -(-len(rows) // _ROWS_PER_STEP) or 1]
