"""Choose and lock the run folder, and find the checkpoint to continue from."""

import errno
import fcntl
import json
import logging
import os
import re
import secrets
import sys
import time
from dataclasses import dataclass
from importlib import metadata
from itertools import count
from pathlib import Path
from typing import IO, Any

from grpocli import __version__
from grpocli.cluster.world import Mapper
from grpocli.config.config import Config
from grpocli.errors import AlreadyFinished, UserError
from grpocli.storage.checkpoint import Checkpoint, map_here, newest_checkpoint
from grpocli.storage.files import write_text
from grpocli.storage.resume import check_compatible, named_checkpoint

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RESULTS = ("rollouts", "eval_results", "saved_models", "checkpoints")
_OUTPUTS = ("config.json", "metrics.jsonl", "report.html", *_RESULTS)
_PACKAGES = ("torch", "transformers", "deepspeed", "vllm", "datasets", "peft", "math-verify")


@dataclass(frozen=True)
class Claim:
    """What every rank needs to know of the run folder."""

    path: Path
    record: dict[str, Any]  # the contents of config.json
    checkpoint: Checkpoint | None


class RunFolder:
    """Rank 0's hold on the folder. The lock goes with the process, however that ends."""

    def __init__(self) -> None:
        self._lock_file: IO[str] | None = None

    def claim(self, config: Config, fingerprint: str, total_steps: int, mapper: Mapper = map_here) -> Claim:
        output = config.output
        elsewhere = named_checkpoint(output, mapper) if output.resume_dir and not output.run_dir else None
        try:
            path = _make_folder(config)
            self._lock(path)
        except OSError as error:
            raise UserError(f"Cannot use the run folder ({error}). Choose another --run_dir or --save_path.") from error
        stored = _stored_record(path)
        checkpoint = _starting_checkpoint(config, path, elsewhere, mapper)
        origin = stored or (checkpoint.manifest["run"] if checkpoint else None)
        if config.optimiser.rnd_seed:
            config = config.with_values(seed=origin["seed"] if origin else secrets.randbits(31))
        if origin:
            where = path if stored or not checkpoint else checkpoint.path
            check_compatible(origin, config, fingerprint, where, fork=stored is None)
        if stored and stored["finished"] and stored["total_steps"] == total_steps:
            raise AlreadyFinished(f"The run in {path} is already finished.")
        _check_continuable(path, stored, checkpoint, total_steps)
        # Going back to a tag branches off, and wandb cannot take the same steps twice.
        same_history = origin and (stored or not config.output.resume_tag)
        record = {
            "format_version": FORMAT_VERSION,
            "command": sys.argv,
            "seed": config.optimiser.seed,
            "total_steps": total_steps,
            "finished": False,
            "data_fingerprint": fingerprint,
            "wandb_id": origin["wandb_id"] if origin and same_history else secrets.token_hex(6),
            "versions": package_versions(),
            "flags": config.values(),
        }
        write_record(path, record)
        return Claim(path, record, checkpoint)

    def close(self) -> None:
        if self._lock_file is not None:
            self._lock_file.close()

    def _lock(self, path: Path) -> None:
        self._lock_file = (path / ".lock").open("a")
        try:
            fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another run is using {path}. Wait for it, or choose another --run_dir.") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            log.warning(f"The file system under {path} has no locks, so nothing keeps a second run out of it.")


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_text(path / "config.json", json.dumps(record, indent=1) + "\n")


def _make_folder(config: Config) -> Path:
    output = config.output
    name = output.wb_run_name or ("demo" if config.mode.demo else Path(config.model.pretrain).name)
    base = Path(output.save_path).expanduser() / (
        re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip("._-")[:120] or "run"
    )
    job = os.environ.get("SLURM_JOB_ID")
    if output.run_dir or job:
        # A requeued job keeps its id, and so finds its folder again.
        path = Path(output.run_dir).expanduser() if output.run_dir else Path(f"{base}_{job}")
        path.mkdir(parents=True, exist_ok=True)
        return path
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in count(1):
        path = Path(f"{base}_{stamp}" + (f"_{attempt}" if attempt > 1 else ""))
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            if not path.exists():
                raise
        else:
            break
    return path


def _stored_record(path: Path) -> dict[str, Any] | None:
    if not (present := [name for name in _OUTPUTS if (path / name).exists()]):
        return None
    try:
        record = json.loads((path / "config.json").read_text())
        version, _ = record["format_version"], record["flags"]
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(f"{path} holds {present[0]} but is no run folder of ours. Choose another --run_dir.") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, from a newer grpo-train. Upgrade to continue it.")
    # A start that failed before any result leaves nothing to protect, so corrected flags may take its place.
    metrics = path / "metrics.jsonl"
    return record if set(present) & set(_RESULTS) or (metrics.exists() and metrics.stat().st_size) else None


def _starting_checkpoint(config: Config, path: Path, named: Checkpoint | None, mapper: Mapper) -> Checkpoint | None:
    """The folder's own newest one wins, so that a requeued command with --resume_dir makes progress."""
    own = newest_checkpoint(path / "checkpoints", mapper)
    output = config.output
    if own and not output.resume_tag:
        return own
    named = named or (named_checkpoint(output, mapper) if output.resume_dir or output.resume_tag else None)
    if own and named and named.path.resolve().parent == own.path.resolve().parent and named.step < own.step:
        raise UserError(
            f"Going back to {output.resume_tag} would overwrite later steps in {path}."
            f" Pass --resume_dir {path} with a new --run_dir."
        )
    return own or named


def _check_continuable(
    path: Path, stored: dict[str, Any] | None, checkpoint: Checkpoint | None, total_steps: int
) -> None:
    if checkpoint and checkpoint.step > total_steps:
        raise UserError(f"{checkpoint.path} is past this run's last step, {total_steps}. Raise --max_steps.")
    if stored and not checkpoint:
        if stored["finished"]:
            raise UserError(
                f"The run in {path} finished without a checkpoint, so it cannot go on (--save_ckpt writes one)."
                " Choose another --run_dir, with its saved model as --pretrain if you like."
            )
        log.warning(f"{path} holds no whole checkpoint, so the run starts again from step 0.")


def package_versions() -> dict[str, str]:
    installed = {each.name.lower(): each.version for each in metadata.distributions() if each.name}
    ours = {"grpo-train": __version__, "python": sys.version.split()[0]}
    return ours | {name: installed[name] for name in _PACKAGES if name in installed}
