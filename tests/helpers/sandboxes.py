"""What the sandbox's tests share."""

import shutil
import subprocess
import sys
import time

import psutil

from grpocli.sandbox.python import Outcome

MAX_CHARS = 400
LOST = "All variables and files were lost."


def machine_has(kind):
    """Asked of the machine and not of the sandbox, so that a broken sandbox fails rather than skips."""
    if sys.platform != "linux":
        return False
    if kind == "landlock":
        import landlockpy

        return landlockpy.supported()
    command = ["bwrap", "--unshare-all", "--cap-add", "CAP_SYS_ADMIN", "--ro-bind", "/", "/", "unshare", "-m", "true"]
    return bool(shutil.which("bwrap")) and subprocess.run(command, capture_output=True).returncode == 0


def family(sandbox):
    first = psutil.Process(sandbox._warm.pid)
    return [first, *first.children(recursive=True)]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_denied(session, code):
    attempt = f"import fcntl, os, resource, socket\ntry:\n    {code}\nexcept OSError:\n    print('denied')"
    assert session.run(attempt) == Outcome("denied\n", "ok"), code
