"""What a command keeps of the stored run that it resumes, forks, repeats or evaluates.

Defaults and presets change between releases. A run that goes on must not change with them.
"""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from grpocli.config import oat
from grpocli.config.config import FLAGS, Pins
from grpocli.config.flag import OnResume
from grpocli.config.identity import same_path
from grpocli.config.migration import migrated
from grpocli.config.presets import Values, expand
from grpocli.config.runs import StoredRun, namesakes, run_that_saved, stored_run

# These follow from other flags, which a fork may change.
_DERIVED = {"train_batch_size", "overlong_buffer", "top_k", "pass_k", "answer_format", "seed"}
_METHOD = {
    name
    for name, flag in FLAGS.items()
    if flag.section in ("rollout", "reward", "objective", "optimiser") and flag.on_resume is not OnResume.FREE
}


@dataclass(frozen=True)
class Kept:
    """The values that replace today's defaults, those of them that count as given, and the run's pins."""

    values: Values = field(default_factory=dict)
    given: frozenset[str] = frozenset()
    pins: Pins = Pins()
    continued: Path | None = None  # the run that is resumed or forked from


def kept_from_stored_run(values: Values, given: Values) -> Kept:
    """`values` are the flags with today's defaults, and `given` those that the user set."""
    if run := next(_continued_runs(values, given), None):
        return _as_it_began(run, values, given)
    if values["eval_run"] and (run := stored_run(values["eval_run"])):
        return _as_it_was_prompted(run, given, run.pins)
    if values["flags_from"] and (run := stored_run(values["flags_from"])):
        return Kept(_method(run, values, given), pins=replace(_pins(run, values), settled=(), data_start=0))
    run = run_that_saved(values["pretrain"]) if values["eval_only"] else None
    if run and given.get("prompt_template") in (None, run.flags["prompt_template"]):
        return _as_it_was_prompted(run, given, Pins())
    return Kept()


def _as_it_was_prompted(run: StoredRun, given: Values, pins: Pins) -> Kept:
    settled = [name for name in run.pins.settled if name in ("prompt_template", "answer_format") and name not in given]
    kept = {name: run.flags[name] for name in settled}
    return Kept(kept, pins=replace(pins, settled=settled, prompting=run.pins.prompting))


def _continued_runs(values: Values, given: Values) -> Iterator[StoredRun]:
    """The folder's own run first, and then the one that it forks from."""
    if values["run_dir"]:
        own = [stored_run(values["run_dir"])]
    else:
        own = [run for run in map(stored_run, _job_folders(values)) if run and _has_flags(run, given)]
    yield from (run for run in own if run and run.has_results)
    if values["resume_dir"]:
        folder = Path(values["resume_dir"]).expanduser().absolute()  # a run, its checkpoints, or one of them
        checkpoints = [folder / (values["resume_tag"] or ""), *sorted(folder.glob("step_*"), reverse=True)]
        yield from filter(None, [stored_run(folder), *map(_run_in_checkpoint, checkpoints)])


def _run_in_checkpoint(folder: Path) -> StoredRun | None:
    """A checkpoint holds a copy of its run's record, so it may be moved on its own."""
    try:
        return StoredRun(folder, migrated(json.loads((folder / "checkpoint.json").read_bytes())["run"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None  # claiming the folder reports a torn checkpoint


def _job_folders(values: Values) -> list[Path]:
    """Those that this Slurm job has made under this name, before it was requeued."""
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return []
    return [path for path in sorted(namesakes(values)) if re.search(rf"_{re.escape(job)}(_\d+)?$", path.name)]


def _has_flags(run: StoredRun, given: Values) -> bool:
    """One job may make many runs."""
    stored = run.flags
    names = given.keys() & (_METHOD - _DERIVED | {"pretrain", "prompt_data"})
    return all(FLAGS[name].parse(stored[name]) == given[name] for name in names)


def _as_it_began(run: StoredRun, values: Values, given: Values) -> Kept:
    stored, pins = run.flags, _pins(run, values)
    # The recipes say "auto" to leave the template open.
    chosen = {name: value for name, value in given.items() if value != "auto"}
    settled = {name for name in pins.settled if chosen.get(name, stored[name]) == stored[name]}
    settled -= run.given - given.keys() - {"prompt_template"}  # given then and left out now, so they have changed
    if "prompt_data" in given and not same_path(given["prompt_data"] or "", stored["prompt_data"] or ""):
        settled.discard("answer_format")  # it follows from the data
    kept = _method(run, values, given) | {name: stored[name] for name in settled}
    return Kept(kept, frozenset(run.given & settled), replace(pins, settled=sorted(settled)), run.path)


def _method(run: StoredRun, values: Values, given: Values) -> Values:
    """The stored value of each flag that was left to its default or its preset, both then and now."""
    stored = run.flags
    if any(stored[name] != values[name] for name in ("preset", "demo", "demo_task", "fast")):
        return {}
    yielding = oat.our_names(default.partition("=")[0].replace("-", "_") for default in values["default"])
    chosen_then = expand({name: stored[name] for name in run.given - yielding})
    names = _METHOD - _DERIVED - {*chosen_then, *expand(given)}
    if stored["partial_rollouts"] != given.get("partial_rollouts", stored["partial_rollouts"]):
        names -= {"sampler_correction", "tis_c"}  # their defaults follow from it
    return {name: FLAGS[name].parse(stored[name]) for name in names}


def _pins(run: StoredRun, values: Values) -> Pins:
    """Another --revision replaces the commit that was recorded for the model."""
    pins = run.pins
    if values["revision"] in (None, run.flags["revision"]):
        return pins
    return replace(pins, revisions={name: each for name, each in pins.revisions.items() if name != values["pretrain"]})
