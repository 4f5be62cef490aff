"""Where a run goes when no --run_dir says so, and the command that continues it there."""

import os
import time
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from grpocli.config.config import Config
from grpocli.config.runs import command_line, folder_stem, quoted


def _numbered(first: str) -> Iterator[Path]:
    for number in count(1):
        yield Path(first if number == 1 else f"{first}_{number}")


def _tagged_stem(config: Config) -> str:
    """The runs of a study differ in these. A name that the user chose stays as it is."""
    if config.output.wb_run_name:
        return str(folder_stem(config.values()))
    tags: list[str] = [config.objective.preset] if config.objective.preset else []
    if "seed" in config.given and not config.optimiser.rnd_seed:
        tags.append(f"seed{config.optimiser.seed}")
    return "_".join([str(folder_stem(config.values())), *tags])


def job_folders(config: Config) -> Iterator[Path] | None:
    """Under Slurm, the folders to try in turn. A requeued job keeps its id, and so finds its own again."""
    job = os.environ.get("SLURM_JOB_ID")
    if not job:
        return None
    return _numbered(f"{_tagged_stem(config)}_{job}")


def make_dated_folder(config: Config) -> Path:
    for path in _numbered(f"{_tagged_stem(config)}_{time.strftime('%Y%m%d-%H%M%S')}"):
        try:
            path.mkdir(parents=True)
        except FileExistsError:
            if not path.exists():
                raise
        else:
            break
    return path


def resume_command(config: Config, folder: Path) -> str:
    given = {name: value for name, value in config.values().items() if name in config.given - {"run_dir", "save_path"}}
    return f"{command_line(given)} --run_dir {quoted(folder)}"
