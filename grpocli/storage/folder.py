"""Claim a run folder, and find the checkpoint to continue from."""

import logging
import os
import secrets
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from grpocli.cluster.world import Mapper
from grpocli.config.config import Config
from grpocli.config.identity import Identity, same_path
from grpocli.config.migration import Record
from grpocli.config.runs import namesakes, quoted, require_run
from grpocli.errors import AlreadyFinished, UserError
from grpocli.storage import naming, upgrade
from grpocli.storage.attempts import read_metrics, set_aside_after
from grpocli.storage.best import retire_if_measured_otherwise
from grpocli.storage.checkpoint import Checkpoint, newest_checkpoint
from grpocli.storage.files import step_folders
from grpocli.storage.lock import try_lock
from grpocli.storage.record import read_record, write_record
from grpocli.storage.resume import changes_the_data, check_compatible, compare, named_checkpoint, warn_if_no_repeat

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClaimedFolder:
    """What every rank needs to know of the run folder."""

    path: Path
    record: Record
    checkpoint: Checkpoint | None
    has_new_data: bool = False  # compared with that checkpoint
    has_same_prompts: bool = True  # as far as that checkpoint cannot tell by itself


class RunFolder:
    """Rank 0's hold on the folder."""

    def __init__(self) -> None:
        self._lock_file: IO[str] | None = None

    def claim(
        self, config: Config, record: Record, mapper: Mapper = map, held_out: Collection[int] = ()
    ) -> ClaimedFolder:
        """`record` describes the run as if it were new. Every refusal comes before any change to the folder."""
        output = config.output
        elsewhere = named_checkpoint(output, mapper) if output.resume_dir and not output.run_dir else None
        try:
            path = self._lock_a_folder(config, record)
        except OSError as error:
            raise UserError(f"Cannot use the run folder ({error}). Choose another --run_dir or --save_path.") from error
        stored = read_record(path)
        checkpoint = _starting_checkpoint(config, path, elsewhere, mapper)
        is_own = checkpoint is not None and same_path(checkpoint.path.parent, path / "checkpoints")
        record = _continuing(record, stored, checkpoint)
        earlier = stored or (checkpoint.manifest["run"] if checkpoint else None)
        if earlier and checkpoint and not changes_the_data(earlier, record):
            record = _with_steps_of(earlier, record, config)
        kept_step = checkpoint.step if checkpoint and is_own else -1
        if stored and config.mode.eval_run:
            kept_step = _last_step_evaluated(config.mode.eval_run, path, stored, record)
        elif stored:
            _check_own_history(config, path, stored, record, checkpoint)
        elif config.mode.flags_from and not (
            checkpoint and same_path(checkpoint.path.parents[1], config.mode.flags_from)
        ):
            warn_if_no_repeat(require_run("flags_from", config.mode.flags_from), record)
        has_new_data = False
        if checkpoint and not is_own:
            check_compatible(checkpoint.manifest["run"], record, checkpoint.path, fork=True)
            if has_new_data := changes_the_data(checkpoint.manifest["run"], record):
                record = _onto_new_data(config, record, checkpoint, held_out)
        if checkpoint and checkpoint.step > record["total_steps"]:
            raise UserError(
                f"{checkpoint.path} is past this run's last step, {record['total_steps']}. Raise --max_steps."
            )

        is_upgrade = earlier is not None and upgrade.is_upgrade(earlier, record)
        if earlier and is_upgrade:
            upgrade.announce(earlier, record)
            record = record | {"upgraded_at": checkpoint.step if checkpoint else None}
        evaluates_again = config.evaluates and not config.evaluation.debug
        set_aside_after(path, kept_step, with_its_evaluation=is_upgrade and is_own and evaluates_again)
        if stored:
            retire_if_measured_otherwise(path, stored, record)
        write_record(path, record)
        return ClaimedFolder(path, record, checkpoint, has_new_data)

    def close(self) -> None:
        if self._lock_file is not None:
            self._lock_file.close()

    def _lock_a_folder(self, config: Config, record: Record) -> Path:
        if config.output.run_dir:
            path = Path(config.output.run_dir).expanduser()
            self._insist_on(path)
            return path
        for path in naming.job_folders(config) or [naming.make_dated_folder(config)]:
            stored = read_record(path)
            if stored is None and self._try(path):
                _point_to_unfinished_twin(config, record)
                break
            if stored is not None and _is_for(record, stored, path):
                self._insist_on(path)
                break
        return path

    def _insist_on(self, path: Path) -> None:
        if not self._try(path):
            raise UserError(f"Another run is using {path}. Wait for it, or choose another --run_dir.")

    def _try(self, path: Path) -> bool:
        path.mkdir(parents=True, exist_ok=True)
        self._lock_file = try_lock(path)
        return self._lock_file is not None


def _continuing(record: Record, stored: Record | None, checkpoint: Checkpoint | None) -> Record:
    """With what the run keeps of the one that it resumes or forks from: a drawn seed, the origin and the wandb id."""
    flags, earlier = record["flags"], stored or (checkpoint.manifest["run"] if checkpoint else None)
    if flags["rnd_seed"]:
        seed = earlier["seed"] if earlier else secrets.randbits(31)
        record = record | {"seed": seed, "flags": flags | {"seed": seed}}
    if stored:
        kept = {name: stored[name] for name in ("origin", "wandb_id", "upgraded_at")}
        return record | kept | {"benchmarks": stored["benchmarks"] | record["benchmarks"]}
    if not (checkpoint and earlier):
        return record
    place, experiment = str(checkpoint.path.absolute()), Identity.of(earlier).digest
    # Going back to a tag branches off, and wandb cannot take the same steps twice.
    wandb_id = (record if flags["resume_tag"] else earlier)["wandb_id"]
    return record | {
        "origin": {"checkpoint": place, "step": checkpoint.step, "experiment": experiment},
        "wandb_id": wandb_id,
    }


def _with_steps_of(earlier: Record, record: Record, config: Config) -> Record:
    """An epoch keeps its number of steps, also where this release keeps more or fewer rows of the same data."""
    prompts = earlier["epoch_prompts"] or record["epoch_prompts"]
    return record | {"epoch_prompts": prompts, "total_steps": config.total_steps(prompts)}


def _onto_new_data(config: Config, record: Record, checkpoint: Checkpoint, held_out: Collection[int]) -> Record:
    """The epochs of the new data begin at the checkpoint's step."""
    if trained := len({*held_out} & {*checkpoint.arrays().get("history/problems", np.zeros(0)).tolist()}):
        raise UserError(
            f"--val_size would hold out {trained} problems that {checkpoint.path} was trained on. Remove them from the"
            " new data, or evaluate on --eval_data."
        )
    total_steps = config.with_pins(data_start=checkpoint.step).total_steps(record["prompts"])
    if total_steps <= checkpoint.step:
        raise UserError(f"{checkpoint.path} is at --max_steps, which counts from the first run's start. Raise it.")
    return record | {"data_start": checkpoint.step, "total_steps": total_steps}


def _is_for(record: Record, stored: Record, path: Path) -> bool:
    """Whether a job's folder is this very run's. One job may make many runs, in a loop or under salloc."""
    differences = compare(stored, record)
    if not stored["finished"]:
        return not differences.refused_flags  # an edited file is then refused, and no requeue silently starts again
    further_steps = record["total_steps"] - stored["total_steps"]
    can_go_on = further_steps == 0 or (further_steps > 0 and bool(step_folders(path / "checkpoints")))
    return can_go_on and not (differences.refused or record["flags"]["dry_run"] or record["flags"]["eval_only"])


def _point_to_unfinished_twin(config: Config, record: Record) -> None:
    for path in namesakes(config.values()):
        try:
            stored = read_record(path)
        except UserError:
            continue  # not a run that this release could continue
        checkpoints = step_folders(path / "checkpoints")
        if not stored or stored["finished"] or not checkpoints or compare(stored, record).refused:
            continue
        if os.access(path, os.W_OK) and (lock := try_lock(path)):
            lock.close()
            log.warning(
                f"This starts a new run, but {path} is the same experiment, unfinished at step {max(checkpoints)}."
                f" To continue that one:\n{naming.resume_command(config, path)}"
            )
            return


def _starting_checkpoint(config: Config, path: Path, named: Checkpoint | None, mapper: Mapper) -> Checkpoint | None:
    """The folder's own newest one wins, so that a requeued command with --resume_dir makes progress."""
    own = newest_checkpoint(path / "checkpoints", mapper)
    output = config.output
    if own and not output.resume_tag:
        return own
    named = named or (named_checkpoint(output, mapper) if output.resume_dir or output.resume_tag else None)
    if own and named and same_path(named.path.parent, own.path.parent) and named.step < own.step:
        raise UserError(
            f"Going back to {output.resume_tag} would overwrite later steps in {path}."
            f" Pass --resume_dir {quoted(path)} with a new --run_dir."
        )
    return own or named


def _check_own_history(
    config: Config, path: Path, stored: Record, record: Record, checkpoint: Checkpoint | None
) -> None:
    """Refuse to continue in a folder whose results come from anything else."""
    source = config.output.resume_dir
    is_elsewhere = source and not Path(source).expanduser().resolve().is_relative_to(path.resolve())
    if source and is_elsewhere and not same_path(source, stored["flags"].get("resume_dir") or path):
        raise UserError(f"{path} holds a run that did not start from {source}. Choose a new --run_dir for this one.")
    check_compatible(stored, record, path, fork=False)
    if config.mode.dry_run:
        return  # each one is a new test
    if stored["finished"] and stored["total_steps"] == record["total_steps"]:
        raise AlreadyFinished(f"The run in {path} is already finished.")
    has_own = checkpoint is not None and same_path(checkpoint.path.parent, path / "checkpoints")
    if stored["finished"] and not has_own:
        raise UserError(
            f"The run in {path} finished without a checkpoint, so it cannot go on."
            " Choose another --run_dir, with its saved model as --pretrain if you like."
        )
    if checkpoint is None:
        log.warning(f"{path} holds no whole checkpoint, so the run starts again from step 0.")


def _last_step_evaluated(evaluated_run: str, path: Path, stored: Record, record: Record) -> int:
    """The step up to which this folder's evaluations of a run still hold. The run may have gained or redone steps."""
    check_compatible(stored, record, path, fork=False)
    reported = {int(metrics["step"]) for metrics in read_metrics(path)[0]}
    for step, model in require_run("eval_run", evaluated_run).saved_models().items():
        written = [file.stat().st_mtime for file in path.glob(f"eval_results/{step}_*.json")]
        if step not in reported or max(written, default=0) < (model / "config.json").stat().st_mtime:
            return max((each for each in reported if each < step), default=-1)
    if stored["finished"]:
        raise AlreadyFinished(f"The evaluation in {path} is already finished: the run has no new step.")
    return max(reported, default=-1)
