"""Bring a stored run's record up to today's format. Nothing else knows what an earlier release wrote.

A run keeps its flags' values and then goes on under today's code. The folder changes only when the run is resumed.
"""

import re
from pathlib import Path
from typing import Any

from grpocli.config import oat
from grpocli.config.config import FLAGS

Record = dict[str, Any]  # the contents of a run's config.json

FORMAT_VERSION = 2

# What release 0.1 did not record, as it held there.
_UNRECORDED: Record = {
    "date": None,
    "revisions": {},
    "data_start": 0,
    "batches_in_flight": 1,
    "prompts": None,
    "benchmarks": {},
    "contents": {},
}
_DEFAULTS_OF_RELEASE_0_1 = {"prompt_template": "qwen_math", "eval_generate_max_length": 512}


def release_of(record: Record) -> str:
    """The one under which the run last went on."""
    return record["versions"]["grpo-train"]


def migrated(record: Record) -> Record:
    return _from_format_1(record) if record["format_version"] == 1 else record


def _from_format_1(record: Record) -> Record:
    """Releases 0.1 and 0.2 wrote this format. 0.2 marked the runs that began under it with `prompt_rules` 2."""
    flags, began_under_0_1 = record["flags"], record.get("prompt_rules", 1) == 1
    given = oat.our_names(record["given"]) if "given" in record else _given_in_command(record)
    settled = ["answer_format", "save_best"]
    if began_under_0_1:
        settled += ["prompt_template", "rnd_seed"]
        settled += ["eval_generate_max_length"] if flags.get("eval_data") or flags.get("val_size") else []
    changes = {
        "format_version": FORMAT_VERSION,
        "given": sorted(given & FLAGS.keys()),
        "origin": record["origin"] if "origin" in record else _origin(flags),
        "settled": settled,
        "prompting": [],
        "upgraded_at": None,
        "epoch_prompts": record.get("prompts"),
    }
    return _UNRECORDED | {name: value for name, value in record.items() if name != "prompt_rules"} | changes


def _given_in_command(record: Record) -> set[str]:
    """A program may have started the run without a command line. Then those count that differ from their default."""
    words = (re.match(r"--(?:no[-_])?([\w-]+)", word) for word in record.get("command", []))
    named = oat.our_names(word[1].replace("-", "_") for word in words if word)
    if {"pretrain", "demo"} & named:
        return named | {name for name, flag in FLAGS.items() if flag.alias in named}
    defaults = {name: flag.default for name, flag in FLAGS.items()} | _DEFAULTS_OF_RELEASE_0_1
    return {name for name, value in record["flags"].items() if value not in (defaults.get(name), [], None)}


def _origin(flags: Record) -> Record | None:
    folder, own = flags.get("resume_dir"), flags.get("run_dir")
    if not folder or (own and Path(folder).is_relative_to(own)):
        return None
    return {"experiment": str(Path(folder, flags.get("resume_tag") or ""))}
