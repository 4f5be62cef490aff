"""One live run to a folder. The lock goes with the process, however that ends."""

import errno
import fcntl
import logging
import os
import weakref
from pathlib import Path
from typing import IO

log = logging.getLogger(__name__)

_held: weakref.WeakSet[IO[str]] = weakref.WeakSet()


def try_lock(folder: Path) -> IO[str] | None:
    """The file that holds the lock until it is closed; None if another run has it."""
    file = (folder / ".lock").open("a")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        log.warning(f"The file system under {folder} has no locks, so nothing keeps a second run out of it.")
    _held.add(file)
    return file


def _close_inherited() -> None:
    """Or a reward's worker that outlived the run would keep the folder locked."""
    for file in list(_held):
        file.close()


os.register_at_fork(after_in_child=_close_inherited)
