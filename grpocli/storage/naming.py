"""Where a run goes when no --run_dir says so, and the command that continues it there."""

import glob
import os
import re
import shlex
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from grpocli.config.config import FLAGS, Config


def _stem(config: Config) -> Path:
    name = config.output.wb_run_name or ("demo" if config.mode.demo else Path(config.model.pretrain).name)
    safe_name = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip("._-")[:120]
    return Path(config.output.save_path).expanduser() / (safe_name or "run")


def _numbered(first: str) -> Iterator[Path]:
    for number in count(1):
        yield Path(first if number == 1 else f"{first}_{number}")


def job_folders(config: Config) -> Iterator[Path] | None:
    """Under Slurm, the folders to try in turn. A requeued job keeps its id, and so finds its own again."""
    job = os.environ.get("SLURM_JOB_ID")
    return _numbered(f"{_stem(config)}_{job}") if job else None


def make_dated_folder(config: Config) -> Path:
    for path in _numbered(f"{_stem(config)}_{time.strftime('%Y%m%d-%H%M%S')}"):
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            if not path.exists():
                raise
        else:
            break
    return path


def namesakes(config: Config) -> list[Path]:
    """The default folders of runs with this name, the most recently written first."""
    stem = _stem(config)
    records = stem.parent.glob(f"{glob.escape(stem.name)}_*/config.json")
    return [record.parent for record in sorted(records, key=os.path.getmtime, reverse=True)]


def resume_command(config: Config, folder: Path) -> str:
    words = ["grpo-train"]
    for name, value in config.values().items():
        if name not in config.given or name in ("run_dir", "save_path"):
            continue
        if FLAGS[name].kind is bool:
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            words += [f"--{name}={each}" for each in (value if FLAGS[name].repeatable else [value])]
    return shlex.join([*words, "--run_dir", str(folder)])
