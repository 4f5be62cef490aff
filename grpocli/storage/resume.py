"""Decide whether today's flags and data may continue a stored experiment."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from grpocli.cluster.world import Mapper
from grpocli.config.config import FLAGS
from grpocli.config.flag import OnResume
from grpocli.config.identity import Difference, Identity
from grpocli.config.migration import Record
from grpocli.config.runs import StoredRun, quoted
from grpocli.config.sections import OutputConfig
from grpocli.errors import UserError
from grpocli.storage.checkpoint import Checkpoint, TornCheckpoint, newest_checkpoint, open_checkpoint
from grpocli.storage.upgrade import may_be_ours

log = logging.getLogger(__name__)


def named_checkpoint(output: OutputConfig, mapper: Mapper = map) -> Checkpoint:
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


@dataclass
class Changes:
    """How a run differs from a stored one, sorted by whether it may then continue that one."""

    allowed: list[str] = field(default_factory=list)
    refused_flags: list[str] = field(default_factory=list)
    refused_contents: list[str] = field(default_factory=list)

    @property
    def refused(self) -> list[str]:
        return self.refused_flags + self.refused_contents


def _differences(stored: Record, record: Record) -> list[Difference]:
    found = Identity.of(stored).differences(Identity.of(record))
    return [each for each in found if not may_be_ours(each, stored, record)]


def compare(stored: Record, record: Record, *, fork: bool = False) -> Changes:
    """A `fork` continues in a new folder, so it may change whatever leaves the checkpoint meaningful."""
    flags, changes = record["flags"], Changes()
    allowed = {OnResume.FREE, OnResume.FORK} if fork else {OnResume.FREE}
    for each in _differences(stored, record):
        # A continued run takes its origin and a drawn seed from the stored one.
        if each.name not in FLAGS or (each.name == "seed" and flags["rnd_seed"]):
            continue
        flag = FLAGS[each.name]
        if each.is_respelt or (flag.on_resume in allowed and not (flags["eval_only"] and flag.section == "evaluation")):
            changes.allowed.append(each.text)
        else:
            (changes.refused_contents if each.in_contents else changes.refused_flags).append(each.text)
    return changes


def changes_the_data(stored: Record, record: Record) -> bool:
    """Whether the stream of prompts is another, so that a position in the stored one means nothing."""
    found = (each for each in _differences(stored, record) if each.name in FLAGS)
    flags = (FLAGS[each.name] for each in found if not each.is_respelt)
    return any(flag.section == "data" and flag.on_resume is OnResume.FORK for flag in flags)


def warn_if_no_repeat(model: StoredRun, record: Record) -> None:
    """--flags_from takes a run's flags, but the files that they name may have changed since."""
    found = Identity.of(model.record).beyond_the_seed(Identity.of(record))
    if changes := [each.text for each in found if each.in_contents or each.name not in FLAGS]:
        log.warning(f"This is another experiment than {model.path}, whatever the flags: {'; '.join(changes)}.")


def check_compatible(stored: Record, record: Record, where: Path, *, fork: bool) -> None:
    """List what has changed, and refuse what the experiment in `where` cannot take."""
    differences = compare(stored, record, fork=fork)
    if differences.refused:
        fix = "start afresh with --resume_dir None" if fork else "choose another --run_dir"
        if not fork and (where / "checkpoints").is_dir() and not compare(stored, record, fork=True).refused:
            fix += f", with --resume_dir {quoted(where)} to continue from its checkpoint"
        raise UserError(
            f"{where} holds a different experiment: {'; '.join(differences.refused)}. Restore that, or {fix}."
        )
    if differences.allowed:
        log.info(f"Changed since {where} was written: {'; '.join(differences.allowed)}.")
