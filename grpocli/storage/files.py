"""Writes that a crash or a full disk cannot leave half done: write, sync, rename, and only then prune."""

import logging
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors import SafetensorError

from grpocli.errors import RunError, first_line

log = logging.getLogger(__name__)


def step_name(step: int) -> str:
    return f"step_{step:05d}"


def step_folders(parent: Path) -> dict[int, Path]:
    """Oldest first."""
    found = [path for path in parent.glob("step_*") if re.fullmatch(r"step_\d+", path.name)]
    return dict(sorted((int(path.name.removeprefix("step_")), path) for path in found))


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)  # what a link points to is the user's
    elif path.name == ".deleting":
        shutil.rmtree(path)
    else:
        # Renamed first, so that a half-deleted folder never passes for a whole one.
        doomed = path.with_name(".deleting")
        _remove(doomed)
        _remove(path.rename(doomed))


def remove(path: Path) -> None:
    """For what is only surplus, so a failure gets a warning."""
    try:
        _remove(path)
    except OSError as error:
        log.warning(f"Cannot delete {path} ({first_line(error)}).")


@contextmanager
def reporting_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Cannot write {path} ({first_line(error)}). What was saved before is intact."
            " Free some space and run the same command again."
        ) from error


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a draft path, for a file or a folder, which becomes `path` once it is whole."""
    draft = path.with_name(".partial")
    with reporting_failure(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove(draft)
        try:
            yield draft
            for written in draft.rglob("*"):
                _give_usual_mode(written, like=draft)
                sync(written)
            sync(draft)
            doomed = path.with_name(".deleting")
            if draft.is_dir() and os.path.lexists(path):  # deleted only once its successor is in place
                _remove(doomed)
                path.rename(doomed)
            draft.replace(path)
            sync(path.parent)
            _remove(doomed)
        finally:
            _remove(draft)


def _give_usual_mode(path: Path, like: Path) -> None:
    """safetensors makes its files private, whatever the umask, which the folder's own mode shows."""
    if path.is_file():
        with suppress(PermissionError):  # some file systems have no modes
            path.chmod(like.stat().st_mode & 0o666)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


def prune(parent: Path, newest: int, max_count: int | None, max_gigabytes: float | None) -> None:
    """Delete the oldest step folders beyond the limits. Step `newest` always stays."""
    folders = [path for step, path in reversed(step_folders(parent).items()) if step <= newest]
    used = 0
    for age, folder in enumerate(folders):
        used += sum(file.lstat().st_size for file in folder.rglob("*"))
        if age and (age >= (max_count or math.inf) or used > (max_gigabytes or math.inf) * 1e9):
            remove(folder)
