"""The run folder's JSON files: metrics, rollouts and evaluation results."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from grpocli.records import Metrics, PicturePaths
from grpocli.rollout.batch import RolloutBatch
from grpocli.storage.attempts import read_metrics, write_metrics
from grpocli.storage.files import reporting_failure, step_name, write_text
from grpocli.trajectory import Group


class MetricsLog:
    """metrics.jsonl, which holds each step once however often the run restarts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / "metrics.jsonl"
        self.history, _ = read_metrics(folder)
        self._is_whole = False  # whether the file is just the history, so that a line can be added to it

    def log(self, metrics: Metrics, samples: Sequence[dict[str, Any]]) -> None:
        if self.history and self.history[-1]["step"] == metrics["step"]:  # it has gained an evaluation
            metrics = self.history.pop() | metrics
            self._is_whole = False
        # JSON has no NaN.
        self.history.append({key: value for key, value in metrics.items() if math.isfinite(value)})
        if not self._is_whole:
            self._rewrite()
            return
        self._is_whole = False
        with reporting_failure(self._path), self._path.open("a") as file:
            file.write(json.dumps(self.history[-1]) + "\n")
        self._is_whole = True

    def close(self) -> None:
        if not self._is_whole:
            self._rewrite()

    def _rewrite(self) -> None:
        write_metrics(self._folder, self.history)
        self._is_whole = True


def _reference(group: Group) -> str | list[str]:
    answers = group.prompt.answers
    return answers[0] if len(answers) == 1 else list(answers)


def _images(group: Group, paths: PicturePaths) -> dict[str, Any]:
    return {"images": paths(group.prompt.pictures)} if group.prompt.pictures else {}


def _extras(group: Group) -> dict[str, Any]:
    extras = [response.score.extras for response in group.responses]
    return {"extras": extras} if any(extras) else {}


def rollout_rows(rollout: RolloutBatch, advantages: Sequence[float], paths: PicturePaths) -> Iterator[dict[str, Any]]:
    """One per response; `advantages` are those of the kept groups' responses."""
    kept = [response for group in rollout.kept for response in group.responses]
    trained = dict(zip(kept, advantages, strict=True))
    for index, (group, label) in enumerate(zip(rollout.groups, rollout.labels, strict=True)):
        images = _images(group, paths)
        for response in group.responses:
            yield {
                "group": index,
                "question": group.prompt.question,
                "prompt": group.prompt.text,
                **images,
                "response": response.text,
                "answer": _reference(group),
                "extracted": response.score.extracted,
                "reason": response.score.reason.value,
                "reward": response.score.reward,
                "advantage": trained.get(response, 0.0),
                "tokens": response.sampled,
                "hint_tokens": len(group.prompt.hint_ids),
                "truncated": response.truncated,
                **({"turns": list(response.turns)} if response.turns else {}),
                "label": label.value,
                "kept": response in trained,
                "problem_id": group.prompt.problem_id,
                "source": group.prompt.source,
                "rewards": dict(response.score.rewards),
                **({"step_rewards": [step.reward for step in response.score.steps]} if response.score.steps else {}),
                **({"extras": response.score.extras} if response.score.extras else {}),
                **({"error": response.score.detail} if response.score.detail else {}),
            }


def write_rollout(folder: Path, step: int, rows: Sequence[dict[str, Any]]) -> None:
    text = "".join(json.dumps(row) + "\n" for row in rows)
    write_text(folder / "rollouts" / f"{step_name(step)}.jsonl", text)


def prune_rollouts(folder: Path, first_kept: int) -> None:
    for path in (folder / "rollouts").glob("step_*.jsonl"):
        step = path.stem.removeprefix("step_")
        if step.isdecimal() and int(step) < first_kept:
            path.unlink()


def read_evaluation(folder: Path, step: int, benchmark: str) -> list[dict[str, Any]]:
    """Empty if the file is gone."""
    path = folder / "eval_results" / f"{step}_{benchmark}.json"
    return json.loads(path.read_bytes()) if path.is_file() else []


def write_evaluation(
    folder: Path, step: int, results: Mapping[str, Sequence[Group]], generator: str, paths: PicturePaths
) -> None:
    """In oat's layout, plus our own fields."""
    for name, groups in results.items():
        rows = [
            {
                "input": group.prompt.question,
                "output": [response.text for response in group.responses],
                "scores": [response.score.reward for response in group.responses],
                "format_input": group.prompt.text,
                **_images(group, paths),
                "reference": _reference(group),
                "generator": generator,
                "reasons": [response.score.reason.value for response in group.responses],
                "extracted": [response.score.extracted for response in group.responses],
                "rewards": [dict(response.score.rewards) for response in group.responses],
                "problem_id": group.prompt.problem_id,
                "truncated": [response.truncated for response in group.responses],
                "hint_tokens": len(group.prompt.hint_ids),
                **({"turns": [each.turns for each in group.responses]} if group.responses[0].turns else {}),
                **_extras(group),
            }
            for group in groups
        ]
        write_text(folder / "eval_results" / f"{step}_{name}.json", json.dumps(rows, indent=1))
