"""The run folder's JSON files: metrics, rollouts and evaluation results."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from grpocli.records import Group, Metrics
from grpocli.rollout.collection import Rollout
from grpocli.storage.files import reporting_failure, step_name, write_text


class MetricsLog:
    """metrics.jsonl, which holds each step once however often the run restarts."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "metrics.jsonl"
        lines = self._path.read_text().splitlines(keepends=True) if self._path.exists() else []
        # A crash can cut the last line short.
        self.history: list[Metrics] = [
            json.loads(line) for line in lines if line.startswith("{") and line.endswith("}\n")
        ]

    def forget_from(self, step: int) -> None:
        self.history = [metrics for metrics in self.history if metrics["step"] < step]
        write_text(self._path, "".join(json.dumps(metrics) + "\n" for metrics in self.history))

    def append(self, metrics: Metrics) -> None:
        # JSON has no NaN.
        self.history.append({key: value for key, value in metrics.items() if math.isfinite(value)})
        with reporting_failure(self._path), self._path.open("a") as file:
            file.write(json.dumps(self.history[-1]) + "\n")


def _reference(group: Group) -> str | list[str]:
    answers = group.prompt.answers
    return answers[0] if len(answers) == 1 else list(answers)


def rollout_rows(rollout: Rollout, advantages: Sequence[float]) -> Iterator[dict[str, Any]]:
    """One per response; `advantages` are those of the kept groups' responses."""
    kept = [response for group in rollout.kept for response in group.responses]
    trained = dict(zip(kept, advantages, strict=True))
    for index, (group, label) in enumerate(zip(rollout.groups, rollout.labels, strict=True)):
        for response in group.responses:
            yield {
                "group": index,
                "prompt": group.prompt.text,
                "response": response.text,
                "answer": _reference(group),
                "extracted": response.score.extracted,
                "reason": response.score.reason.value,
                "reward": response.score.reward,
                "advantage": trained.get(response, 0.0),
                "tokens": len(response.completion.token_ids),
                "label": label.value,
                "kept": response in trained,
                **({"step_rewards": [step.reward for step in response.steps]} if response.steps else {}),
                **({"error": response.score.detail} if response.score.detail else {}),
            }


def write_rollout(folder: Path, step: int, rows: Sequence[dict[str, Any]]) -> None:
    write_text(folder / "rollouts" / f"{step_name(step)}.jsonl", "".join(json.dumps(row) + "\n" for row in rows))


def write_evaluation(folder: Path, step: int, results: Mapping[str, Sequence[Group]], generator: str) -> None:
    """In oat's layout, plus the reasons."""
    for name, groups in results.items():
        rows = [
            {
                "input": group.prompt.question,
                "output": [response.text for response in group.responses],
                "scores": [response.score.reward for response in group.responses],
                "format_input": group.prompt.text,
                "reference": _reference(group),
                "generator": generator,
                "reasons": [response.score.reason.value for response in group.responses],
            }
            for group in groups
        ]
        write_text(folder / "eval_results" / f"{step}_{name}.json", json.dumps(rows, indent=1))
