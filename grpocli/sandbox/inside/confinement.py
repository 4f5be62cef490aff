"""The steps by which a process gives up its access to files, its privileges and its resources."""

import ctypes
import os
import resource
import signal
from collections.abc import Iterator
from pathlib import Path

from landlockpy import AccessFS, Ruleset

from grpocli.sandbox import limits

_LIBC = ctypes.CDLL(None, use_errno=True)
_CLONE_NEWNS = 0x20000
_MS_NOSUID_NODEV_NOEXEC = 0b1110
_PR_SET_PDEATHSIG = 1
_CAPABILITY_VERSION_3 = 0x20080522
_CAP_DAC_READ_SEARCH = 1 << 2

_READ = AccessFS.READ_FILE | AccessFS.READ_DIR
_EDIT = AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE
_ARRANGE = AccessFS.MAKE_REG | AccessFS.REMOVE_FILE | AccessFS.MAKE_DIR | AccessFS.REMOVE_DIR | AccessFS.REFER
_OWN = _READ | _EDIT | _ARRANGE


def keep_only(descriptor: int) -> None:
    """Closes every other descriptor, above all the trainer's socket to the warm process."""
    null = os.open(os.devnull, os.O_RDWR)
    for standard in range(3):
        os.dup2(null, standard)
    os.closerange(3, descriptor)
    os.closerange(descriptor + 1, limits.OPEN_FILES)


def restrict_files(readable: list[str], folder: str, removable: bool = False) -> None:
    """Has Landlock deny every file but these and the folder's. If `removable`, the folder itself can be deleted."""
    with Ruleset() as rules:
        for path in readable:
            rules.allow_path(path, _READ if os.path.isdir(path) else AccessFS.READ_FILE)
        rules.allow_path(os.devnull, _EDIT)
        rules.allow_path(folder, _OWN)
        if removable:
            rules.allow_path(os.path.dirname(folder), AccessFS.REMOVE_DIR)
        rules.restrict()


def without_hidden(paths: list[str], hidden: list[str]) -> list[str]:
    """Landlock can only allow, so a folder that holds a hidden one gives way to its other entries."""
    real = {Path(each).resolve() for each in hidden}
    holders = {parent for each in real for parent in each.parents}

    def parts(path: Path) -> Iterator[Path]:
        if path in holders:
            yield from (part for entry in path.iterdir() if not entry.is_symlink() for part in parts(entry))
        elif path not in real:
            yield path

    return [str(part) for path in {Path(each).resolve() for each in paths} for part in parts(path)]


def mount_folder(folder: str) -> None:
    """Mounts a small file system in memory, which no other process sees and which ends with this one."""
    options = f"size={limits.FOLDER_BYTES},nr_inodes={limits.FOLDER_FILES + 1},mode=700"
    _call("unshare", _CLONE_NEWNS)
    _call("mount", b"tmpfs", folder.encode(), b"tmpfs", ctypes.c_ulong(_MS_NOSUID_NODEV_NOEXEC), options.encode())


def limit_process(parent: int) -> None:
    """Sets the resource limits, drops root's privileges, and ties this process's life to its parent's."""
    for name, value in (
        (resource.RLIMIT_AS, limits.MEMORY_BYTES),
        (resource.RLIMIT_FSIZE, limits.FOLDER_BYTES),
        (resource.RLIMIT_NOFILE, limits.OPEN_FILES),
        (resource.RLIMIT_CORE, 1),  # Unlike 0, this also keeps core dumps from the system's crash reporter.
    ):
        hard = resource.getrlimit(name)[1]
        resource.setrlimit(name, 2 * (value if hard == resource.RLIM_INFINITY else min(value, hard),))
    os.umask(0o077)
    # Root's Python may lie in another user's home. Landlock and the mounts still decide what can be opened.
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    _call("capget", header, sets)
    kept = sets[0] & _CAP_DAC_READ_SEARCH
    _call("capset", header, (ctypes.c_uint32 * 6)(kept, kept))
    _call("prctl", _PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        raise ProcessLookupError("the warm process has ended")


def _call(name: str, *args: object) -> None:
    if getattr(_LIBC, name)(*args) != 0:
        raise OSError(f"{name} failed ({os.strerror(ctypes.get_errno())})")
