"""Read the flags of a stored run, to repeat it or to evaluate its models."""

import glob
import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from grpocli.config.config import FLAGS, Pins
from grpocli.config.migration import Record, migrated
from grpocli.config.presets import Values
from grpocli.errors import UserError
from grpocli.redaction import redact

# They say where a run was, and not what it did.
PLACE_FLAGS = frozenset(
    "run_dir resume_dir resume_tag wb_run_name master_addr master_port group_rank flags_from default export_sft".split()
)
RESULTS = ("rollouts", "eval_results", "saved_models", "checkpoints")
_PROMPTING = """
    prompt_template system_prompt chat_template_kwargs stop thinking_budget
    tool tool_format max_turns tool_timeout max_tool_output
""".split()
_READING_AND_GRADING = """
    system_key instruction_key continue_final_message trust_remote_code max_model_len encoding
    env reward_fn reward_inputs accuracy_from correct_reward incorrect_reward reward_scale
""".split()
_VALIDATION = """
    val_size prompt_data train_split input_key output_key max_train dedup drop_unreliable_golds prompt_max_length
    generate_max_length
""".split()


@dataclass(frozen=True)
class StoredRun:
    """A run folder, and the contents of its config.json."""

    path: Path
    record: Record

    @cached_property
    def flags(self) -> Values:
        """As resolved; a flag that is newer than the run has its default."""
        defaults = json.loads(json.dumps({name: flag.default for name, flag in FLAGS.items()}))
        return defaults | {name: value for name, value in self.record["flags"].items() if name in FLAGS}

    @property
    def given(self) -> set[str]:
        return self.record["given"] & FLAGS.keys()

    @property
    def changed(self) -> set[str]:
        """The flags that differ from their default, other than those whose default was another when the run began."""
        names = {name for name, value in self.flags.items() if value not in (FLAGS[name].default, [])}
        return names.difference(self.pins.settled)

    @property
    def pins(self) -> Pins:
        return Pins(**{each.name: self.record[each.name] for each in fields(Pins)})

    @property
    def origin(self) -> dict[str, Any] | None:
        """For a fork: the `checkpoint` that it began from, with its `step` and a name for its `experiment`."""
        return self.record["origin"]

    @property
    def evaluates(self) -> bool:
        return bool(self.flags["eval_data"] or self.flags["val_size"])

    @property
    def has_results(self) -> bool:
        """False after a start that failed, which leaves nothing to protect or to continue."""
        metrics = self.path / "metrics.jsonl"
        return any((self.path / name).exists() for name in RESULTS) or (metrics.exists() and metrics.stat().st_size > 0)

    def model_folders(self) -> Iterator[tuple[int, Path]]:
        """Each with its step."""
        if (best := self.path / "best_model" / "best.json").is_file():
            yield json.loads(best.read_text())["step"], best.parent
        for path in self.path.glob("saved_models/step_*"):
            if re.fullmatch(r"step_\d+", path.name):
                yield int(path.name.removeprefix("step_")), path

    def saved_models(self) -> dict[int, Path]:
        """One for each step, the oldest first."""
        return dict(sorted(self.model_folders()))


def stored_run(folder: str | Path) -> StoredRun | None:
    """None for anything else, such as a model's folder, which has a config.json too."""
    try:
        path = Path(folder).expanduser()
        record = json.loads((path / "config.json").read_bytes())
    except (OSError, ValueError, RuntimeError):
        return None
    is_ours = isinstance(record, dict) and "format_version" in record and isinstance(record.get("flags"), dict)
    return StoredRun(path, migrated(record)) if is_ours else None


def run_that_saved(model: str) -> StoredRun | None:
    """The run in whose folder this model or adapter lies."""
    path = Path(model).expanduser().absolute()
    parent = (path.parent if path.name == "adapter" else path).parent
    return stored_run(parent.parent if parent.name == "saved_models" else parent) if os.path.isdir(path) else None


def require_run(flag: str, folder: str | Path) -> StoredRun:
    run = stored_run(folder)
    if run is None:
        raise UserError(f"--{flag} {folder}: that is no run folder. Name one that holds a run's config.json.")
    return run


def flags_to_repeat(run: StoredRun) -> Values:
    """A fork is repeated from the checkpoint that it began from."""
    chosen = run.given - PLACE_FLAGS - {"rnd_seed"} | {"seed"}
    flags = {name: value for name, value in run.flags.items() if name in chosen}
    return flags | {"resume_dir": run.origin.get("checkpoint", run.origin["experiment"])} if run.origin else flags


def point_at_saved_models(given: Values) -> Values:
    """Under --eval_only, a run folder in place of a model stands for the models that it has saved."""
    if given.get("eval_only") and not given.get("eval_run"):
        if given.get("pretrain") and stored_run(given["pretrain"]):
            given = given | {"eval_run": given["pretrain"]}
        elif not given.get("pretrain") and given.get("run_dir") and _has_trained(given["run_dir"]):
            folder = given["run_dir"]
            given = given | {"eval_run": folder, "run_dir": None, "save_path": str(Path(folder, "evaluations"))}
    if not given.get("eval_run"):
        return given
    models = require_run("eval_run", given["eval_run"]).saved_models()
    if not models:
        raise UserError(
            f"The run in {given['eval_run']} has saved no model yet. Wait for one; --save_steps saves more."
        )
    return given | {"eval_only": True, "pretrain": str(models[min(models)])}


def _has_trained(folder: str) -> bool:
    run = stored_run(folder)
    return run is not None and not run.flags["eval_only"]


def evaluation_flags(folder: str) -> Values:
    """Those that the run prompted, graded and evaluated with."""
    run = require_run("eval_run", folder)
    flags = run.flags
    names = [
        *_PROMPTING,
        *_READING_AND_GRADING,
        *(name for name, flag in FLAGS.items() if flag.section == "evaluation"),
    ]
    names += _VALIDATION if flags["val_size"] else []
    chosen = set(names) & (run.given | run.changed) | {"bf16", "fp16", "answer_format"} & run.given
    inherited = {name: flags[name] for name in chosen - {"eval_steps", "debug"}}
    if "eval_generate_max_length" not in run.given:
        limit = "eval_generate_max_length" if run.evaluates else "generate_max_length"
        inherited["eval_generate_max_length"] = flags[limit]
    return inherited


def prompting_flags(model: str) -> Values:
    """Those that a saved model was trained under, if it still lies in its run's folder."""
    if (run := run_that_saved(model)) is None:
        return {}
    chosen = set(_PROMPTING) & (run.given | run.changed) | {"answer_format"} & run.given
    return {name: run.flags[name] for name in chosen}


def folder_stem(values: Mapping[str, Any]) -> Path:
    """How the path of a run begins when no --run_dir names it."""
    name = values["wb_run_name"] or ("demo" if values["demo"] else Path(values["pretrain"]).name)
    safe_name = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip("._-")[:120]
    return Path(values["save_path"]).expanduser() / (safe_name or "run")


def command_line(flags: Mapping[str, Any]) -> str:
    words = ["grpo-train"]
    for name, value in flags.items():
        if FLAGS[name].kind is bool:
            words += [] if value is None else [f"--{name}" if value else f"--no-{name}"]
        else:
            words += [f"--{name}={each}" for each in (value if FLAGS[name].repeatable else [value])]
    return shlex.join(map(redact, words))


def quoted(path: Path) -> str:
    """For a command that a message suggests."""
    return shlex.quote(str(path))


def namesakes(values: Mapping[str, Any]) -> list[Path]:
    """The default folders of runs with this name, the most recently written first."""
    stem = folder_stem(values)
    records = stem.parent.glob(f"{glob.escape(stem.name)}_*/config.json")
    return [record.parent for record in sorted(records, key=os.path.getmtime, reverse=True)]
