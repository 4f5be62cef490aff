"""best_model/, and the record in it of why it is the best."""

import json
from itertools import count
from pathlib import Path
from typing import NamedTuple

BEST_MODEL = "best_model"
RECORD = "best.json"


class Best(NamedTuple):
    step: int
    metric: str
    value: float


def read_best(folder: Path) -> Best | None:
    path = folder / BEST_MODEL / RECORD
    return Best(**json.loads(path.read_text())) if path.is_file() else None


def is_new_best(folder: Path, candidate: Best) -> bool:
    """The earlier of two equals stays. A model that was the best by another metric is moved aside."""
    best = read_best(folder)
    if best and best.metric != candidate.metric:
        places = (folder / f"{BEST_MODEL}_{number}" for number in count(1))
        (folder / BEST_MODEL).rename(next(place for place in places if not place.exists()))
        return True
    return best is None or candidate.value > best.value
