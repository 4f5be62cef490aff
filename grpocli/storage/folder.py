"""Claim a run folder, and find the checkpoint to continue from."""

import json
import logging
import os
import secrets
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import IO, Any

from grpocli import __version__
from grpocli.cluster.world import Mapper
from grpocli.config.config import FLAGS, Config
from grpocli.config.runs import RESULTS, StoredRun
from grpocli.errors import AlreadyFinished, UserError
from grpocli.redaction import redact, redacted_flags
from grpocli.storage import naming
from grpocli.storage.attempts import SUMMARIES, set_aside_after
from grpocli.storage.checkpoint import Checkpoint, map_here, newest_checkpoint
from grpocli.storage.files import step_folders, write_text
from grpocli.storage.lock import try_lock
from grpocli.storage.resume import Experiment, check_compatible, compare, named_checkpoint, same_path

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_PACKAGES = ("torch", "transformers", "deepspeed", "vllm", "datasets", "peft", "math-verify")

Record = dict[str, Any]  # the contents of config.json


@dataclass(frozen=True)
class ClaimedFolder:
    """What every rank needs to know of the run folder."""

    path: Path
    record: Record
    checkpoint: Checkpoint | None


class RunFolder:
    """Rank 0's hold on the folder."""

    def __init__(self) -> None:
        self._lock_file: IO[str] | None = None

    def claim(self, experiment: Experiment, total_steps: int, mapper: Mapper = map_here) -> ClaimedFolder:
        """Every refusal comes before any change to the folder."""
        config, output = experiment.config, experiment.config.output
        elsewhere = named_checkpoint(output, mapper) if output.resume_dir and not output.run_dir else None
        try:
            path = self._lock_a_folder(experiment, total_steps)
        except OSError as error:
            raise UserError(f"Cannot use the run folder ({error}). Choose another --run_dir or --save_path.") from error
        stored = _stored_record(path)
        checkpoint = _starting_checkpoint(config, path, elsewhere, mapper)
        origin = stored or (checkpoint.manifest["run"] if checkpoint else None)
        if config.optimiser.rnd_seed:
            config = config.with_values(seed=origin["seed"] if origin else secrets.randbits(31))
        experiment = replace(experiment, config=config)
        if stored:
            _check_own_history(experiment, path, stored, checkpoint, total_steps)
        is_own = checkpoint is not None and same_path(checkpoint.path.parent, path / "checkpoints")
        if checkpoint and not is_own:
            check_compatible(checkpoint.manifest["run"], experiment, checkpoint.path, fork=True)
        if checkpoint and checkpoint.step > total_steps:
            raise UserError(f"{checkpoint.path} is past this run's last step, {total_steps}. Raise --max_steps.")

        set_aside_after(path, checkpoint.step if checkpoint and is_own else -1)
        # Going back to a tag branches off, and wandb cannot take the same steps twice.
        same_history = stored or not output.resume_tag
        record = _new_record(experiment, total_steps, origin["wandb_id"] if origin and same_history else None)
        write_record(path, record)
        return ClaimedFolder(path, record, checkpoint)

    def close(self) -> None:
        if self._lock_file is not None:
            self._lock_file.close()

    def _lock_a_folder(self, experiment: Experiment, total_steps: int) -> Path:
        config = experiment.config
        if config.output.run_dir:
            path = Path(config.output.run_dir).expanduser()
            self._insist_on(path)
            return path
        for path in naming.job_folders(config) or [naming.make_dated_folder(config)]:
            stored = _stored_record(path)
            if stored is None and self._try(path):
                _point_to_unfinished_twin(experiment)
                break
            if stored is not None and _is_for(experiment, total_steps, stored, path):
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


def write_record(path: Path, record: Record) -> None:
    write_text(path / "config.json", json.dumps(record, indent=1) + "\n")


def _new_record(experiment: Experiment, total_steps: int, wandb_id: str | None) -> Record:
    return {
        "format_version": FORMAT_VERSION,
        "command": [redact(word) for word in sys.argv],
        "seed": experiment.config.optimiser.seed,
        "total_steps": total_steps,
        "finished": False,
        "data_fingerprint": experiment.fingerprint,
        "contents": dict(experiment.contents),
        "wandb_id": wandb_id or secrets.token_hex(6),
        "versions": package_versions(),
        "flags": redacted_flags(experiment.config.values()),
        "given": sorted(experiment.config.given & FLAGS.keys()),
        **asdict(experiment.config.pins),
        "chat_format": dict(experiment.chat_format),
    }


def _stored_record(path: Path) -> Record | None:
    present = [name for name in (*SUMMARIES, *RESULTS) if (path / name).exists()]
    if not present:
        return None
    try:
        record = json.loads((path / "config.json").read_text())
        version, _ = record["format_version"], record["flags"]
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{path} holds {present[0]} but is no run folder of ours. Choose another --run_dir.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, from a newer grpo-train. Upgrade to continue it.")
    # A start that failed before any result leaves nothing to protect, so corrected flags may take its place.
    return record if StoredRun(path, record).has_results else None


def _is_for(experiment: Experiment, total_steps: int, stored: Record, path: Path) -> bool:
    """Whether a job's folder is this very run's. One job may make many runs, in a loop or under salloc."""
    mode = experiment.config.mode
    differences = compare(stored, experiment)
    if not stored["finished"]:
        return not differences.refused_flags  # an edited file is then refused, and no requeue silently starts again
    can_go_on = stored["total_steps"] == total_steps or (
        stored["total_steps"] < total_steps and step_folders(path / "checkpoints")
    )
    return bool(can_go_on) and not (differences.refused or mode.dry_run or mode.eval_only)


def _point_to_unfinished_twin(experiment: Experiment) -> None:
    for path in naming.namesakes(experiment.config):
        try:
            stored = _stored_record(path)
        except UserError:
            continue  # not a run that this release could continue
        checkpoints = step_folders(path / "checkpoints")
        if not stored or stored["finished"] or not checkpoints or compare(stored, experiment).refused:
            continue
        if os.access(path, os.W_OK) and (lock := try_lock(path)):
            lock.close()
            log.warning(
                f"This starts a new run, but {path} is the same experiment, unfinished at step {max(checkpoints)}."
                f" To continue that one:\n{naming.resume_command(experiment.config, path)}"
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
            f" Pass --resume_dir {path} with a new --run_dir."
        )
    return own or named


def _check_own_history(
    experiment: Experiment, path: Path, stored: Record, checkpoint: Checkpoint | None, total_steps: int
) -> None:
    """Refuse to continue in a folder whose results come from anything else."""
    config, source = experiment.config, experiment.config.output.resume_dir
    is_elsewhere = source and not Path(source).expanduser().resolve().is_relative_to(path.resolve())
    if source and is_elsewhere and not same_path(source, stored["flags"].get("resume_dir") or path):
        raise UserError(f"{path} holds a run that did not start from {source}. Choose a new --run_dir for this one.")
    check_compatible(stored, experiment, path, fork=False)
    if config.mode.dry_run:
        return  # each one is a new test
    if stored["finished"] and stored["total_steps"] == total_steps:
        raise AlreadyFinished(f"The run in {path} is already finished.")
    has_own = checkpoint is not None and same_path(checkpoint.path.parent, path / "checkpoints")
    if stored["finished"] and not has_own:
        raise UserError(
            f"The run in {path} finished without a checkpoint, so it cannot go on."
            " Choose another --run_dir, with its saved model as --pretrain if you like."
        )
    if checkpoint is None:
        log.warning(f"{path} holds no whole checkpoint, so the run starts again from step 0.")


def package_versions() -> dict[str, str]:
    versions = {"grpo-train": __version__, "python": sys.version.split()[0]}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
