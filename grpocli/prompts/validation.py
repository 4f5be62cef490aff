"""The problems that --val_size holds out, which are stored with the run so that no later evaluation chooses others."""

import json
import logging
from collections.abc import Callable
from pathlib import Path

from grpocli.config.config import Config
from grpocli.config.identity import same_path
from grpocli.config.runs import StoredRun, run_that_saved
from grpocli.errors import UserError
from grpocli.prompts.loading import DataLoader
from grpocli.prompts.problems import Problems
from grpocli.prompts.row_source import StoredSource, as_stored
from grpocli.prompts.textfiles import exact_json, read_exact_json

log = logging.getLogger(__name__)

VALIDATION = "validation"
VALIDATION_FILE = "validation.jsonl"


def hold_out(problems: Problems, size: float) -> tuple[Problems, Problems]:
    """The problems to train on, and those held out. A question's repeats leave with it.

    The choice follows from the questions' text, and from no seed.
    """
    distinct = sorted(set(problems.keys))
    count = int(size) if size >= 1 else max(1, round(size * len(distinct)))
    if count >= len(distinct):
        raise UserError(
            f"--val_size {size:g} leaves none of the {len(distinct)} distinct problems to train on. Lower it."
        )
    chosen = set(distinct[:count])
    first_rows = {key: index for index, key in reversed(list(enumerate(problems.keys))) if key in chosen}
    training = problems.subset(index for index, key in enumerate(problems.keys) if key not in chosen)
    return training, problems.subset(sorted(first_rows.values()))


def validation_text(problems: Problems) -> str:
    return "".join(exact_json(as_stored(problems[index])) + "\n" for index in range(len(problems)))


def held_out_from_model(config: Config, loader: DataLoader, load_data: Callable[[], Problems]) -> Problems:
    """Under --eval_only: what the model's own run held out, unless --prompt_data names other data."""
    size, data = config.data.val_size or 0, config.data.prompt_data or ""
    run = run_that_saved(config.model.pretrain)
    if not (run and same_path(run.flags["prompt_data"] or "", data)):
        return hold_out(load_data(), size)[1]
    if size != run.flags["val_size"]:
        raise UserError(
            f"{run.path} held out {run.flags['val_size'] or 0:g} of {data} and trained on the rest."
            f" Remove --val_size {size:g}."
        )
    if not (path := run.path / VALIDATION_FILE).exists():
        return _those_evaluated(run, load_data())
    return loader.benchmark_of(
        StoredSource(VALIDATION, map(read_exact_json, path.read_bytes().splitlines()), loader.tasks)
    )


def _those_evaluated(run: StoredRun, problems: Problems) -> Problems:
    """Runs of release 0.1 stored no held-out problems, but their evaluations name them."""
    results: Path | None = next(run.path.glob(f"eval_results/*_{VALIDATION}.json"), None)
    ids = {int(row["problem_id"], 16) for row in json.loads(results.read_bytes())} if results else set()
    places = {problem: index for index, problem in reversed(list(enumerate(problems.ids))) if problem in ids}
    if not places:
        raise UserError(
            f"The problems that {run.path} held out are not in its results and its data."
            " Pass --val_size None with --eval_data."
        )
    if len(places) < len(ids):
        log.warning(f"Only {len(places)} of the {len(ids)} problems that {run.path} held out are still in its data.")
    return problems.subset(sorted(places.values()))
