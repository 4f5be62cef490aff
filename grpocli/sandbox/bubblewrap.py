"""The command that starts a program under bubblewrap, with the namespaces that this machine allows."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from grpocli.errors import RunError
from grpocli.sandbox.readable import Readable, interpreter, last_line, python_environment

MOUNT_POINT = "/grpo-sandbox-folder"

# Clusters switch these off one by one. They are a second line of defence: seccomp denies all that they would hide.
_OPTIONAL_NAMESPACES = ("net", "ipc", "uts", "pid", "cgroup")
_ABOUT_NAMESPACES = re.compile("namespace|uid map|not permitted")


def command(readable: Readable) -> list[str]:
    if not _failure(whole := _command(readable, _OPTIONAL_NAMESPACES)):
        return whole
    if failure := _failure(_command(readable, ())):
        advice = (
            " Allow user and mount namespaces: see the sysctls user.max_user_namespaces and"
            " kernel.apparmor_restrict_unprivileged_userns, or the container's profile."
        )
        raise RunError(failure + advice if _ABOUT_NAMESPACES.search(failure) else failure)
    return _command(readable, [name for name in _OPTIONAL_NAMESPACES if not _failure(_command(readable, [name]))])


def _command(readable: Readable, namespaces: Sequence[str]) -> list[str]:
    program = shutil.which("bwrap")
    if program is None:
        raise RunError("The program bwrap is not installed. Install bubblewrap.")
    shown = [("ro-bind", path, path) for path in readable.paths]
    hidden = [("tmpfs", path) for path in readable.hidden]
    options = [
        ("unshare-user-try",),
        *((f"unshare-{name}",) for name in namespaces),
        *([("as-pid-1",)] if "pid" in namespaces else []),
        ("cap-drop", "ALL"),
        ("cap-add", "CAP_SYS_ADMIN"),  # A session mounts its own folder with this, and then gives it up.
        *sorted([*shown, *hidden], key=lambda option: Path(option[-1])),  # Outer folders come first.
        ("dev-bind", os.devnull, os.devnull),
        ("dir", MOUNT_POINT),
        *(("remount-ro", path) for path in (*readable.hidden, "/")),
    ]
    return [program, *(word for name, *values in options for word in (f"--{name}", *values))]


def _failure(wrapper: list[str]) -> str | None:
    """Why Python does not start under this command, if it does not."""
    done = subprocess.run([*wrapper, interpreter(), "-V"], env=python_environment(), capture_output=True, text=True)
    return last_line(done.stderr, done.returncode) if done.returncode else None
