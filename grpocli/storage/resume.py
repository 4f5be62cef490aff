"""Decide whether today's flags and data may continue a stored experiment."""

import json
import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from grpocli.cluster.world import Mapper
from grpocli.config.config import FLAGS, Config
from grpocli.config.flag import OnResume
from grpocli.config.sections import OutputConfig
from grpocli.errors import UserError
from grpocli.redaction import redacted_flags
from grpocli.storage.checkpoint import Checkpoint, TornCheckpoint, map_here, newest_checkpoint, open_checkpoint

log = logging.getLogger(__name__)

_CONTENTS = {
    "prompt_data": "the training data",
    "prompt_template": "the text of --prompt_template",
    "advantage": "the file in --advantage",
    "surrogate": "the file in --surrogate",
    "tokenizer": "the tokenizer",
    "reward_fn": "a file in --reward_fn, or a column that it reads,",
    "process_reward": "--process_reward, or a column that it reads,",
}


def named_checkpoint(output: OutputConfig, mapper: Mapper = map_here) -> Checkpoint:
    """The one that --resume_dir and --resume_tag point to."""
    folder = Path(output.resume_dir or output.run_dir or "").expanduser()
    if (folder / "checkpoints").is_dir():
        folder /= "checkpoints"
    if output.resume_tag or folder.name.startswith("step_"):
        path = folder / (output.resume_tag or "")
        try:
            return open_checkpoint(path, mapper)
        except TornCheckpoint as damage:
            raise UserError(f"{path} is not a whole checkpoint ({damage}). Check --resume_tag.") from None
    if (checkpoint := newest_checkpoint(folder, mapper)) is None:
        raise UserError(f"{folder} holds no whole checkpoint. Check --resume_dir; --save_ckpt writes them.")
    return checkpoint


@dataclass(frozen=True)
class Experiment:
    """A run's flags, with what start-up found in the files that they name."""

    config: Config
    fingerprint: str  # of the training data
    contents: Mapping[str, str]  # by flag, a digest of the files that it names
    chat_format: Mapping[str, Any]  # for people: the template, the stops and the markers that were worked out


@dataclass
class Differences:
    allowed: list[str] = field(default_factory=list)
    refused_flags: list[str] = field(default_factory=list)
    refused_contents: list[str] = field(default_factory=list)

    @property
    def refused(self) -> list[str]:
        return self.refused_flags + self.refused_contents


def same_path(first: str | Path, second: str | Path) -> bool:
    return os.path.realpath(os.path.expanduser(first)) == os.path.realpath(os.path.expanduser(second))


def compare(stored: Mapping[str, Any], experiment: Experiment, *, fork: bool = False) -> Differences:
    """A `fork` continues in a new folder, so it may change whatever leaves the checkpoint meaningful."""
    config = experiment.config
    differences = Differences()
    allowed = {OnResume.FREE, OnResume.FORK} if fork else {OnResume.FREE}
    # A run from before contents were recorded has only its data's fingerprint.
    old = stored.get("contents", {}) | {"prompt_data": stored["data_fingerprint"]}
    new = {**experiment.contents, "prompt_data": experiment.fingerprint}
    stored_flags = redacted_flags(stored["flags"])
    for name, value in json.loads(json.dumps(redacted_flags(config.values()))).items():
        flag = FLAGS[name]
        before = stored_flags.get(name, json.loads(json.dumps(flag.default)))
        may_change = flag.on_resume in allowed and not (config.mode.eval_only and flag.section == "evaluation")
        is_recorded = bool(old.get(name) and new.get(name))
        if name == "seed" and config.optimiser.rnd_seed:
            continue  # it is drawn once, and then comes from the stored run
        if value != before:
            is_the_same = old[name] == new[name] if is_recorded else _is_respelt(before, value)
            kind = differences.allowed if may_change or is_the_same else differences.refused_flags
            kind.append(f"--{name} {before} -> {value}")
        elif is_recorded and old[name] != new[name]:
            kind = differences.allowed if may_change else differences.refused_contents
            kind.append(f"{_CONTENTS.get(name, f'the model in --{name}')} has changed")
    return differences


def _is_respelt(before: Any, value: Any) -> bool:
    """As `./model` is for `model`."""
    is_path = isinstance(before, str) and isinstance(value, str) and os.path.exists(os.path.expanduser(value))
    return is_path and same_path(before, value)


def check_compatible(stored: Mapping[str, Any], experiment: Experiment, where: Path, *, fork: bool) -> None:
    """List what has changed, and refuse what the experiment in `where` cannot take."""
    differences = compare(stored, experiment, fork=fork)
    if differences.refused:
        fix = "start afresh without --resume_dir" if fork else "choose another --run_dir"
        if not fork and (where / "checkpoints").is_dir() and not compare(stored, experiment, fork=True).refused:
            fix += f", with --resume_dir {where} to continue from its checkpoint"
        raise UserError(
            f"{where} holds a different experiment: {'; '.join(differences.refused)}. Restore that, or {fix}."
        )
    if differences.allowed:
        log.info(f"Changed since {where} was written: {'; '.join(differences.allowed)}.")
