"""best_model/, and the record in it of why it is the best."""

import json
import logging
from itertools import count
from pathlib import Path
from typing import NamedTuple

from grpocli.config.config import FLAGS
from grpocli.config.identity import Identity
from grpocli.config.migration import Record
from grpocli.storage.upgrade import is_upgrade

log = logging.getLogger(__name__)

BEST_MODEL = "best_model"
RECORD = "best.json"

_CHOOSING_BENCHMARKS = {"eval_data", "test_split", "max_eval", "eval_input_key", "eval_output_key"}
_MEASURING = {name for name, flag in FLAGS.items() if flag.section == "evaluation"}
_MEASURING -= {"eval_steps", "debug"}


class Best(NamedTuple):
    """The step that did best, the metric that chose it, and its value."""

    step: int
    metric: str
    value: float


def read_best(model: Path) -> Best | None:
    path = model / RECORD
    return Best(**json.loads(path.read_text())) if path.is_file() else None


def is_new_best(folder: Path, candidate: Best) -> bool:
    """The earlier of two equals stays."""
    best = read_best(folder / BEST_MODEL)
    if best and best.metric != candidate.metric:
        _retire(folder, f"it was chosen by {best.metric}")
        return True
    return best is None or candidate.value > best.value


def retire_if_measured_otherwise(folder: Path, before: Record, now: Record) -> None:
    """Only like is compared with like, so a change to the evaluation begins the choice again."""
    if not (best := read_best(folder / BEST_MODEL)) or not now["flags"]["save_best"]:
        return
    if is_upgrade(before, now):
        _retire(folder, "another release measured it")
        return
    benchmark = best.metric.split("/")[1]
    digests = [record["benchmarks"].get(benchmark) for record in (before, now)]
    relevant = _MEASURING - _CHOOSING_BENCHMARKS if digests[0] and digests[0] == digests[1] else _MEASURING
    if changes := [
        each.text for each in Identity.of(before).beyond_the_seed(Identity.of(now)) if each.name in relevant
    ]:
        _retire(folder, f"the evaluation differs ({'; '.join(changes)})")


def _retire(folder: Path, reason: str) -> None:
    places = (folder / f"{BEST_MODEL}_{number}" for number in count(1))
    place = (folder / BEST_MODEL).rename(next(place for place in places if not place.exists()))
    log.info(f"The best model so far moves to {place}, since {reason}.")
