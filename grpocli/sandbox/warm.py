"""The trainer's end of the warm process: starts it, and asks it to fork and end sessions."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

from grpocli.errors import RunError
from grpocli.sandbox.readable import interpreter, package_files, readable_paths

_MOUNT_POINT = "/grpo-sandbox-folder"
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",
    "PYTHONUTF8": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}


class WarmProcess:
    """A confined process with numpy and sympy imported, which any thread may ask for a fork.

    It runs none of the model's code. When its socket closes, as it does however the trainer ends, it kills the
    sessions, deletes their folders and exits.
    """

    def __init__(self, kind: str) -> None:
        readable = readable_paths()
        command = [interpreter(), "-S", "-P", "-B", str(Path(__file__).resolve().parent / "inside" / "start.py")]
        if kind == "bubblewrap":
            command = _bubblewrap(readable) + command
        settings = {"kind": kind, "readable": readable, "packages": package_files()}
        settings["folder"] = _MOUNT_POINT if kind == "bubblewrap" else os.path.realpath(tempfile.gettempdir())
        loader = {name: value for name, value in os.environ.items() if name == "LD_LIBRARY_PATH"}
        self._lock = threading.Lock()
        self._root: str | None = None
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.settimeout(None)
        # A fork of the trainer that kept this socket open would keep the sandbox alive.
        os.register_at_fork(after_in_child=self._control.close)
        with tempfile.TemporaryFile() as log:
            with theirs:
                # In a session of its own, it gets none of the signals sent to the trainer's process group.
                self._process = subprocess.Popen(
                    [*command, json.dumps(settings)],
                    stdin=theirs.fileno(),
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    env=_ENVIRONMENT | loader,
                    start_new_session=True,
                )
            try:
                self._root = self._ask({"do": "start"})["root"]
            except RunError:
                self.close()
                log.seek(0)
                lines = log.read().decode(errors="replace").strip().splitlines()
                raise RunError(lines[-1] if lines else f"It ended with status {self._process.returncode}.") from None

    @property
    def pid(self) -> int:
        """The process that the trainer started, which leads the process group of the whole sandbox."""
        return self._process.pid

    def fork(self, channel: socket.socket) -> tuple[int, str]:
        """Starts a session that talks on `channel`. Returns its process id inside the sandbox, and its folder."""
        reply = self._ask({"do": "fork"}, channel.fileno())
        return reply["pid"], reply["folder"]

    def end(self, pid: int) -> None:
        """Kills a session and deletes its folder."""
        self._ask({"do": "end", "pid": pid})

    def overflows(self, pid: int) -> bool:
        """Whether a session keeps more in its folder than it may."""
        return self._ask({"do": "measure", "pid": pid})["overflows"]

    def close(self) -> None:
        with self._lock:
            self._control.close()
        self._process.wait()
        if self._root:  # It is still there only if the warm process was killed.
            shutil.rmtree(self._root, ignore_errors=True)

    def _ask(self, request: dict[str, Any], *descriptors: int) -> dict[str, Any]:
        reply = b""
        with self._lock:
            try:
                with contextlib.suppress(OSError):  # The missing reply is reported below.
                    socket.send_fds(self._control, [json.dumps(request).encode()], descriptors)
                    reply = self._control.recv(1 << 16)
            finally:
                if not reply:  # After an interruption, the next request would get this one's reply.
                    self._control.close()
        if not reply:
            raise RunError(
                "The Python sandbox has ended, perhaps because the machine ran out of memory, processes or disk. "
                "Run the same command again to continue."
            )
        return json.loads(reply)


def _bubblewrap(readable: list[str]) -> list[str]:
    program = shutil.which("bwrap")
    if program is None:
        raise RunError("The program bwrap is not installed.")
    options = [
        ("unshare-all",),
        ("as-pid-1",),
        ("cap-drop", "ALL"),
        ("cap-add", "CAP_SYS_ADMIN"),  # A session mounts its own folder with this, and then gives it up.
        *(("ro-bind", path, path) for path in readable),
        ("dev-bind", os.devnull, os.devnull),
        ("dir", _MOUNT_POINT),
        ("remount-ro", "/"),
    ]
    return [program, *(word for name, *values in options for word in (f"--{name}", *values))]
