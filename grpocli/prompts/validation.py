"""The problems that --val_size holds out, which are stored with the run so that no later evaluation chooses others."""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from grpocli.config.config import Config
from grpocli.config.identity import same_path
from grpocli.config.runs import StoredRun, run_that_saved, stored_run
from grpocli.config.values import source_list
from grpocli.errors import UserError, first_line
from grpocli.pictures import PICTURE_FOLDER, PictureStore, UnusablePicture, digest_of
from grpocli.prompts.columns import Row
from grpocli.prompts.loading import DataLoader
from grpocli.prompts.naming import name_of_file, name_of_row
from grpocli.prompts.picture_marks import without_pictures
from grpocli.prompts.problem import Problem, RowCounts
from grpocli.prompts.problems import Problems
from grpocli.prompts.questions import Example
from grpocli.prompts.row_source import make_problem
from grpocli.prompts.textfiles import exact_json, read_exact_json
from grpocli.records import Picture, PicturePaths
from grpocli.task import SourceName

log = logging.getLogger(__name__)

VALIDATION = "validation"
VALIDATION_FILE = "validation.jsonl"
_BYTES_OF = "bytes_of_picture"  # with a digest, it stands for those bytes in a stored cell


def held_out_name(val_size: float | None) -> str | None:
    """Without --val_size, a benchmark of that name is a data set's own split."""
    return VALIDATION if val_size else None


def hold_out(problems: Problems, config: Config) -> tuple[Problems, Problems]:
    """The problems to train on, and those held out.

    A question leaves training wherever it stands, whatever its source, system message, instruction, hint or seed. The
    choice follows from the questions' text, and from no seed.
    """
    size = config.data.val_size or 0
    only_seeds_differ = problems[0].seed is not None and len(set(problems.question_keys)) <= max(1, size)

    def keys_of(index: int) -> tuple[int, ...]:
        return (problems.keys[index],) if only_seeds_differ else problems.spellings(index)

    distinct = list(_first_of_each(sorted(range(len(problems)), key=problems.keys.__getitem__), keys_of))
    count = int(size) if size >= 1 else max(1, round(size * len(distinct)))
    if count >= len(distinct):
        raise UserError(
            f"--val_size {size:g} leaves none of the {len(distinct)} distinct problems to train on. Lower it."
        )
    held_out = _as_the_run_began(config, problems, sorted(distinct[:count]))
    gone = {key for index in held_out for key in keys_of(index)}
    trained = (index for index in range(len(problems)) if gone.isdisjoint(keys_of(index)))
    return problems.subset(trained), problems.held_out(held_out)


def within_max_eval(held_out: Problems, count: int | None) -> Problems:
    """What --max_eval leaves. Each source keeps its share, where the first rows would all be the first source's."""
    places = [
        ((place + 0.5) / len(indices), index)
        for indices in held_out.by_task().values()
        for place, index in enumerate(sorted(indices))
    ]
    return held_out.subset(sorted(index for _, index in sorted(places)[:count]))


def _first_of_each(indices: Iterable[int], keys_of: Callable[[int], tuple[int, ...]]) -> Iterator[int]:
    """Those that share no key with one that was given before."""
    seen: set[int] = set()
    for index in indices:
        if seen.isdisjoint(keys := keys_of(index)):
            seen.update(keys)
            yield index


def _as_the_run_began(config: Config, problems: Problems, chosen: list[int]) -> list[int]:
    """A run that goes on keeps its held-out rows, also where this release reads the data otherwise than its own did."""
    run = stored_run(config.continued) if config.continued else None
    if not (run and _has_same_data(run, config) and (run.path / VALIDATION_FILE).exists()):
        return chosen
    stored = {exact_json([each["row"], each.get("image_digests", [])]) for each in _read_stored(run)}
    if stored == {_as_stored(problems[index]) for index in chosen}:
        return chosen
    places: dict[str, int] = {}
    for index in range(len(problems)):
        if (row := _as_stored(problems[index])) in stored:
            places.setdefault(row, index)
    return list(places.values()) or chosen


def _as_stored(problem: Problem) -> str:
    return exact_json([_stored_row(problem), [each.digest for each in problem.pictures]])


def _stored_row(problem: Problem) -> Row:
    return without_pictures(problem.columns) if problem.pictures else problem.columns


def validation_text(problems: Problems, paths: PicturePaths) -> str:
    """All that was read of each problem, as JSON lines."""
    lines = []
    for problem in map(problems.__getitem__, range(len(problems))):
        row = {"problem": problem.question, "answer": problem.gold_cell, "source": problem.source}
        if problem.pictures:
            row |= {"images": paths(problem.pictures), "image_digests": [each.digest for each in problem.pictures]}
            cells = {name: cell for name, cell in problem.columns.items() if name not in _stored_row(problem)}
            row["picture_cells"] = _without_bytes(cells)
        lines.append(exact_json(row | {"row": _stored_row(problem)}) + "\n")
    return "".join(lines)


def _without_bytes(value: Any) -> Any:
    if isinstance(value, bytes):
        return {_BYTES_OF: digest_of(value)}
    if isinstance(value, dict):
        return {name: _without_bytes(each) for name, each in value.items()}
    return list(map(_without_bytes, value)) if isinstance(value, list) else value


def _with_bytes(value: Any, pictures: dict[str, bytes]) -> Any:
    """Bytes that are none of the problem's pictures were not kept, and become None."""
    if isinstance(value, dict) and _BYTES_OF in value:
        return pictures.get(value[_BYTES_OF])
    if isinstance(value, dict):
        return {name: _with_bytes(each, pictures) for name, each in value.items()}
    return [_with_bytes(each, pictures) for each in value] if isinstance(value, list) else value


def held_out_from_model(config: Config, loader: DataLoader, load_data: Callable[[], Problems]) -> Problems:
    """Under --eval_only: what the model's own run held out, unless --prompt_data names other data."""
    size, run = config.data.val_size or 0, run_that_saved(config.model.pretrain)
    if not (run and _has_same_data(run, config)):
        return hold_out(load_data(), config)[1]
    if size != run.flags["val_size"]:
        raise UserError(
            f"{run.path} held out {run.flags['val_size'] or 0:g} of {config.data.prompt_data} and trained on the rest."
            f" Remove --val_size {size:g}."
        )
    if not (run.path / VALIDATION_FILE).exists():
        return _those_evaluated(run, load_data())
    return loader.benchmark_of(_StoredSource(run, loader))


class _StoredSource:
    """The problems of a run's validation.jsonl. One without a gold stays, as it did in that run."""

    name, origin = VALIDATION, "stored with its run"

    def __init__(self, run: StoredRun, loader: DataLoader) -> None:
        stored, files = _read_stored(run), source_list(run.flags["prompt_data"])
        names = [name_of_row(each["row"], name_of_file(each["source"], files)) for each in stored]
        questions: dict[SourceName, list] = defaultdict(list)
        for name, each in zip(names, stored, strict=True):
            questions[name].append(each["problem"])
        tasks = {name: loader.tasks.for_benchmark(name, asked) for name, asked in questions.items()}
        self._problems, self._store = [], loader.encoder.pictures.store
        for name, each in zip(names, stored, strict=True):
            pictures = _stored_pictures(run, each, self._store)
            example = Example(each["problem"], each["answer"], each["answer"], pictures=pictures)
            row = each["row"] | each.get("picture_cells", {})
            self._problems.append(make_problem(row, example, tasks[name], each["source"], may_lack_gold=True))

    def scan(self, counts: RowCounts) -> Iterator[tuple[int, Problem]]:
        counts.total += len(self._problems)
        return enumerate(self._problems)

    def problem_at(self, position: int) -> Problem:
        """With its pictures' cells as the data had them, which a reward may read."""
        problem = self._problems[position]
        pictures = {each.digest: self._store.read(each) for each in problem.pictures}
        return replace(problem, columns=_with_bytes(problem.columns, pictures)) if pictures else problem


def _stored_pictures(run: StoredRun, stored: Row, store: PictureStore) -> tuple[Picture, ...]:
    pictures = []
    for name, digest in zip(stored.get("images", ()), stored.get("image_digests", ()), strict=True):
        within_run = run.path / PICTURE_FOLDER / Path(name).name  # the run may have moved
        try:
            pictures.append(store.add(within_run if within_run.is_file() else Path(name)))
        except (OSError, UnusablePicture) as error:
            raise UserError(
                f"Cannot read {name}, which {run.path} held out ({first_line(error)}). Restore it."
            ) from error
        if pictures[-1].digest != digest:
            raise UserError(f"The picture {name} has changed since {run.path} held it out. Restore it.")
    return tuple(pictures)


def _has_same_data(run: StoredRun, config: Config) -> bool:
    return same_path(run.flags["prompt_data"] or "", config.data.prompt_data or "")


def _read_stored(run: StoredRun) -> Sequence[Row]:
    return list(map(read_exact_json, (run.path / VALIDATION_FILE).read_bytes().splitlines()))


def _those_evaluated(run: StoredRun, problems: Problems) -> Problems:
    """Where a run has no validation.jsonl, its evaluations still name the problems."""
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
    return problems.held_out(sorted(places.values()))
