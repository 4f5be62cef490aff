"""Decide whether today's flags and data may continue a stored experiment."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from grpocli.cluster.world import Mapper
from grpocli.config.config import FLAGS, Config
from grpocli.config.flag import OnResume
from grpocli.config.sections import OutputConfig
from grpocli.errors import UserError
from grpocli.storage.checkpoint import Checkpoint, TornCheckpoint, map_here, newest_checkpoint, open_checkpoint

log = logging.getLogger(__name__)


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


def check_compatible(stored: Mapping[str, Any], config: Config, fingerprint: str, where: Path, *, fork: bool) -> None:
    """List the changed flags, and refuse those that the experiment in `where` cannot take.

    A `fork` continues in a new folder, so it may change whatever leaves the checkpoint meaningful.
    """
    allowed = {OnResume.FREE, OnResume.FORK} if fork else {OnResume.FREE}
    changes, refused = [], []
    for name, value in json.loads(json.dumps(config.values())).items():
        flag = FLAGS[name]
        before = stored["flags"].get(name, json.loads(json.dumps(flag.default)))
        if value != before:
            changes.append(change := f"--{name} {before} -> {value}")
            if flag.on_resume not in allowed or (config.mode.eval_only and flag.section == "evaluation"):
                refused.append(change)
    if not refused and stored["data_fingerprint"] != fingerprint:
        refused.append("the training data has changed")
    if refused:
        fix = (
            "Restore that, or start afresh without --resume_dir"
            if fork
            else "Restore that, or choose another --run_dir"
        )
        raise UserError(f"{where} holds a different experiment: {'; '.join(refused)}. {fix}.")
    if changes:
        log.info(f"Changed since {where} was written: {'; '.join(changes)}.")
