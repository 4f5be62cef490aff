"""config.json, the record of what a run is."""

import json
import secrets
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from grpocli import __version__
from grpocli.config.config import FLAGS, Config
from grpocli.config.migration import FORMAT_VERSION, Record
from grpocli.config.runs import RESULTS, stored_run
from grpocli.errors import UserError
from grpocli.redaction import redact, redacted_flags
from grpocli.storage.attempts import SUMMARIES
from grpocli.storage.files import write_text

_PACKAGES = ("torch", "transformers", "deepspeed", "vllm", "datasets", "peft", "math-verify")


def new_record(config: Config, total_steps: int, findings: Mapping[str, Any]) -> Record:
    """`findings` are what start-up found in the files that the flags name."""
    return {
        "format_version": FORMAT_VERSION,
        "command": [redact(word) for word in sys.argv],
        "seed": config.optimiser.seed,
        "total_steps": total_steps,
        "finished": False,
        "origin": None,
        "upgraded_at": None,  # the step from which it went on under another release than before
        "wandb_id": secrets.token_hex(6),
        "versions": dict(package_versions()),
        "flags": json.loads(json.dumps(redacted_flags(config.values()))),
        "given": sorted(config.given & FLAGS.keys()),
        **asdict(config.pins),
        **findings,
    }


def write_record(path: Path, record: Record) -> None:
    write_text(path / "config.json", json.dumps(record, indent=1) + "\n")


def read_record(path: Path) -> Record | None:
    """None where the folder holds nothing to protect, as after a start that failed."""
    run = stored_run(path)
    if run is None and (present := [name for name in (*SUMMARIES, *RESULTS) if (path / name).exists()]):
        raise UserError(f"{path} holds {present[0]} but is no run folder of ours. Choose another --run_dir.")
    if run and (version := run.record["format_version"]) > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}, from a newer grpo-train. Upgrade to continue it.")
    return run.record if run and run.has_results else None


@cache
def package_versions() -> dict[str, str]:
    versions = {"grpo-train": __version__, "python": sys.version.split()[0]}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions
