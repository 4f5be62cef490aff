"""Move aside the results that a run is about to produce again, so that none is ever overwritten."""

import json
import logging
import re
import shutil
from itertools import count
from pathlib import Path

from grpocli.config.runs import RESULTS
from grpocli.records import Metrics
from grpocli.storage.best import BEST_MODEL, read_best
from grpocli.storage.files import reporting_failure, write_text

log = logging.getLogger(__name__)

SUMMARIES = ("config.json", "metrics.jsonl", "report.html", "problems.jsonl")


def read_metrics(folder: Path) -> tuple[list[Metrics], int]:
    """The whole lines of metrics.jsonl, and the number that a crash has torn."""
    path = folder / "metrics.jsonl"
    lines = path.read_bytes().splitlines() if path.is_file() else []
    history = [metrics for metrics in map(_parsed, lines) if metrics is not None]
    return history, len(lines) - len(history)


def write_metrics(folder: Path, history: list[Metrics]) -> None:
    write_text(folder / "metrics.jsonl", "".join(json.dumps(metrics) + "\n" for metrics in history))


def _parsed(line: bytes) -> Metrics | None:
    try:
        metrics = json.loads(line)
    except ValueError:
        return None
    return metrics if isinstance(metrics, dict) and isinstance(metrics.get("step"), int) else None


def set_aside_after(folder: Path, step: int, *, with_its_evaluation: bool = False) -> None:
    """Into a new folder under `attempts/`, with copies of the files that sum the attempt up. A step of -1 moves all."""
    history, torn = read_metrics(folder)
    kept = [metrics for metrics in history if metrics["step"] <= step]
    if with_its_evaluation and kept and kept[-1]["step"] == step:
        kept[-1] = {name: value for name, value in kept[-1].items() if "eval" not in name.split("/")}
    later = [path for name in RESULTS for path in (folder / name).glob("[!.]*") if _step_of(path) > step]
    later += (path for path in folder.glob(f"{BEST_MODEL}*") if (best := read_best(path)) and best.step > step)
    if with_its_evaluation or not any(metrics["step"] == step for metrics in kept):  # its evaluation will run again
        later += (folder / "eval_results").glob(f"{step}_*")
    if not later and not torn and kept == history:
        return
    candidates = (folder / "attempts" / f"{number:03d}" for number in count(1))
    attempt = next(path for path in candidates if not path.exists())
    with reporting_failure(attempt):
        attempt.mkdir(parents=True)
        for name in SUMMARIES:
            if (folder / name).is_file():
                shutil.copyfile(folder / name, attempt / name)
        for path in later:
            place = attempt / path.relative_to(folder)
            place.parent.mkdir(exist_ok=True)
            path.rename(place)
    write_metrics(folder, kept)
    moved = "The earlier attempt is" if step < 0 else f"What an earlier attempt left beyond step {step} is"
    if with_its_evaluation:
        moved = f"What the earlier release evaluated at step {step}, and anything later, is"
    log.info(f"{moved} kept in {attempt}." + (f" Its metrics.jsonl has {torn} torn line(s)." if torn else ""))


def _step_of(result: Path) -> int:
    """Below every step for a file that is not ours."""
    found = re.fullmatch(r"step_(\d+)(?:\.jsonl)?|(\d+)_.+\.json", result.name)
    return int(found[1] or found[2]) if found else -1
