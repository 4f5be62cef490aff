"""What it means for a run to go on under another release than the one that wrote it."""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from grpocli.config.identity import Difference, Identity
from grpocli.config.migration import Record, release_of
from grpocli.config.values import is_example
from grpocli.prompts.problems import Problems
from grpocli.storage.checkpoint import Checkpoint

log = logging.getLogger(__name__)


def is_upgrade(stored: Record, record: Record) -> bool:
    return release_of(stored) != release_of(record)


def may_be_ours(difference: Difference, stored: Record, record: Record) -> bool:
    """Whether a digest may have changed with the release alone, since it covers what our code made of a file."""
    if not (difference.in_contents and is_upgrade(stored, record)):
        return False
    flags = record["flags"]
    reads_data_otherwise = stored["data_fingerprint"] != record["data_fingerprint"] and not record["data_is_verbatim"]
    match difference.name:
        case "prompt_data":
            return reads_data_otherwise
        case "reward_fn" | "process_reward":  # these cover the columns of the training rows too
            has_other_rows = reads_data_otherwise or stored["prompts"] not in (None, record["prompts"])
            return has_other_rows or any(map(is_example, flags["reward_fn"]))
        case "prompt_template":
            return not os.path.isfile(os.path.expanduser(flags["prompt_template"]))
        case name:
            return name == "eval_data"


def announce(stored: Record, record: Record) -> None:
    found = Identity.of(stored).differences(Identity.of(record))
    doubts = [each for each in found if may_be_ours(each, stored, record)]
    unchecked = "; ".join(each.text for each in doubts)
    log.warning(
        f"This run was written by grpo-train {release_of(stored)} and goes on under {release_of(record)}, with the"
        " values that its flags had. Prompts, rewards and accuracy may differ from here on, so any benchmarks"
        " are evaluated again at this step. CHANGELOG.md says what has changed."
        + (f" As this release reads the files, {unchecked}. Check that you did not edit them." if doubts else "")
    )


def has_same_prompts(checkpoint: Checkpoint, record: Record, problems: Problems) -> bool:
    """Whether the run's dumps show that each kind of problem has the prompt that it had.

    That is the only evidence for a checkpoint that holds no digests of its carried responses' prompts.
    """
    stored = checkpoint.manifest["run"]
    if stored["data_fingerprint"] != record["data_fingerprint"] or stored["prompts"] not in (None, len(problems)):
        return False
    places = {problem: index for index, problem in enumerate(problems.ids)}
    unseen = set(problems.by_kind())
    for row in _dumped_rows(checkpoint.path.parents[1]):
        if (index := places.get(int(row.get("problem_id", "0"), 16))) is None:
            return False
        prompt = problems.prompt(index, index)
        if prompt.text != row["prompt"]:
            return False
        unseen.discard((prompt.task, prompt.gold_is_value))
        if not unseen:
            return True
    return False


def _dumped_rows(folder: Path) -> Iterator[Record]:
    """The latest first."""
    for path in sorted(folder.glob("rollouts/step_*.jsonl"), reverse=True):
        with path.open("rb") as file:
            yield from map(json.loads, file)
