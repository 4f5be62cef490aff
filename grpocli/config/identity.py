"""The one definition of which experiment a run is: its flags, what the files that they name hold, and its origin.

Resuming, `--compare`, `--flags_from` and the best model all ask `Identity.differences`. They differ only in which
differences they let pass.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from grpocli.config.config import FLAGS
from grpocli.config.migration import Record, release_of
from grpocli.config.runs import PLACE_FLAGS, StoredRun
from grpocli.redaction import redacted_flags

ORIGIN, RELEASE = "origin", "release"  # the parts of an identity that are no flags
# The seeds of one experiment may differ in these.
_INCIDENTAL = {"seed", "rnd_seed", *PLACE_FLAGS, *(name for name, flag in FLAGS.items() if flag.section == "output")}
# Where a run's saved steps are evaluated, these follow from whichever step comes first.
_OF_THE_FIRST_STEP = ("pretrain", "tokenizer", "lora_rank", "lora_alpha", "ref_pretrain")
_CONTENTS = {
    "prompt_data": "the training data",
    "eval_data": "a benchmark",
    "solution_key": "a worked solution",
    "prompt_template": "the text of --prompt_template",
    "advantage": "the file in --advantage",
    "surrogate": "the file in --surrogate",
    "tokenizer": "the tokenizer",
    "tool": "a file in --tool",
    "env": "the file in --env",
    "reward_fn": "a file in --reward_fn, or a column that it reads,",
    "process_reward": "--process_reward, or a column that it reads,",
}


class Difference(NamedTuple):
    """One way in which two runs differ."""

    name: str  # a flag's, ORIGIN or RELEASE
    text: str
    in_contents: bool = False  # the flag is the same, but what it names has changed
    is_respelt: bool = False  # the flag names the same thing by another path


@dataclass(frozen=True)
class Identity:
    """All that makes a run the experiment that it is."""

    settings: Mapping[str, Any]  # the flags as they are stored, with ORIGIN and RELEASE
    contents: Mapping[str, str]  # by flag, a digest of what it names, where the run has recorded one

    @classmethod
    def of(cls, record: Record) -> "Identity":
        run = StoredRun(Path(), record)
        origin = run.origin and f"step {run.origin.get('step', '?')} of {run.origin['experiment']}"
        settings = redacted_flags(run.flags) | {ORIGIN: origin, RELEASE: release_of(record)}
        contents = record["contents"] | {"prompt_data": record.get("data_fingerprint")}
        if settings["eval_run"]:
            settings |= dict.fromkeys(_OF_THE_FIRST_STEP) | {"pretrain": settings["eval_run"]}
            contents |= dict.fromkeys(_OF_THE_FIRST_STEP)
        return cls(settings, {name: digest for name, digest in contents.items() if digest})

    def differences(self, later: "Identity") -> list[Difference]:
        found = []
        for name, before in self.settings.items():
            value = later.settings[name]
            digests = {each.contents.get(name) for each in (self, later)}
            if value != before:
                is_respelt = _is_same_path(before, value) if None in digests else len(digests) == 1
                is_respelt &= _function_named(before) == _function_named(value) or name not in (
                    "advantage",
                    "surrogate",
                )
                label = f"--{name}" if name in FLAGS else name.replace("_", " ")
                found.append(Difference(name, f"{label} {before} -> {value}", is_respelt=is_respelt))
            elif None not in digests and len(digests) > 1:
                changed = _CONTENTS.get(name, f"the model in --{name}")
                found.append(Difference(name, f"{changed} has changed", in_contents=True))
        return found

    def beyond_the_seed(self, other: "Identity") -> list[Difference]:
        """The differences that make the two runs separate experiments, and not two seeds of one."""
        return [each for each in self.differences(other) if each.name not in _INCIDENTAL and not each.is_respelt]

    @property
    def digest(self) -> str:
        """A short name that the seeds of one experiment share."""
        parts = {name: self.contents.get(name, value) for name, value in self.settings.items()}
        shaping = {name: value for name, value in parts.items() if name not in _INCIDENTAL}
        return hashlib.blake2b(json.dumps(shaping, sort_keys=True).encode(), digest_size=4).hexdigest()


def same_path(first: str | Path, second: str | Path) -> bool:
    return os.path.realpath(os.path.expanduser(first)) == os.path.realpath(os.path.expanduser(second))


def _is_same_path(before: Any, value: Any) -> bool:
    """As `./model` is for `model`."""
    is_path = isinstance(before, str) and isinstance(value, str) and os.path.exists(os.path.expanduser(value))
    return is_path and same_path(before, value)


def _function_named(spec: Any) -> str:
    return str(spec).rpartition(":")[2]
