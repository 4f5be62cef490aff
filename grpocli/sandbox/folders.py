"""The folders that sessions have on the host under Landlock: made, measured and deleted whatever code did in them."""

import contextlib
import fcntl
import os
import socket
import tempfile
from pathlib import Path
from typing import NamedTuple

from grpocli.sandbox import limits


class Usage(NamedTuple):
    """What a session keeps in its folder."""

    bytes: int = 0
    files: int = 0


class Root:
    """The folder in TMPDIR that holds those of one sandbox's sessions. It is locked for as long as it is in use."""

    def __init__(self) -> None:
        while True:
            self.path = os.path.realpath(tempfile.mkdtemp(prefix=_prefix()))
            # Until it is locked, a run that starts at the same moment may take it for abandoned and delete it.
            with contextlib.suppress(FileNotFoundError):
                self._lock = os.open(self.path, os.O_RDONLY)
                with contextlib.suppress(OSError):  # Where the file system has no locks, no run deletes it either.
                    fcntl.flock(self._lock, fcntl.LOCK_EX)
                if os.path.exists(self.path):
                    return
                os.close(self._lock)

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # The warm process deletes it, unless that was killed.
            remove_tree(self.path)
        os.close(self._lock)


def remove_abandoned() -> None:
    """Deletes the roots of this user's runs on this host that were killed with all their processes."""
    for path in Path(tempfile.gettempdir()).glob(f"{_prefix()}*"):
        # An error means that the folder is in use, is another user's, or has just been deleted.
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            if os.fstat(descriptor).st_uid == os.getuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove_tree(str(path))


def _prefix() -> str:
    """It names the host, since a lock on a shared file system may not be seen from other hosts."""
    return f"grpo-sandbox-{socket.gethostname()}@"


def remove_tree(path: str) -> None:
    """Unlike `shutil.rmtree`, this needs neither stack nor descriptors for each level, and code chooses the depth."""
    flags = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
    here, names = os.open(path, flags), list[str]()
    try:
        while True:
            subfolder = _remove_files(here)
            if subfolder is None and not names:
                break
            left, here = here, os.open(subfolder or "..", flags, dir_fd=here)
            os.close(left)
            if subfolder:
                names.append(subfolder)
            else:
                os.rmdir(names.pop(), dir_fd=here)
    finally:
        os.close(here)
    os.rmdir(path)


def _remove_files(folder: int) -> str | None:
    """Stops at the first subfolder, and returns its name."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                return entry.name
            os.unlink(entry.name, dir_fd=folder)
    return None


def measure(folder: str, pid: int) -> Usage:
    """The folder's contents, and the files that the process holds open although they have no name any more."""
    size = count = 0
    waiting = [folder]
    while waiting and count <= limits.FOLDER_FILES:
        try:
            with os.scandir(waiting.pop()) as entries:
                for entry in entries:
                    count += 1
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(entry.path)
                    else:
                        size += entry.stat().st_size
        except (FileNotFoundError, NotADirectoryError):
            continue  # The code is deleting it.
        except OSError:  # Its path is too long to look into.
            return Usage(size, limits.FOLDER_FILES + 1)
    return Usage(size + _unnamed_bytes(folder, pid), count)


def _unnamed_bytes(folder: str, pid: int) -> int:
    sizes = {}
    # An error means that the code has closed the file, or that its process has ended.
    with contextlib.suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                if os.readlink(descriptor).startswith(folder) and (status := descriptor.stat()).st_nlink == 0:
                    sizes[status.st_ino] = status.st_size
    return sum(sizes.values())
