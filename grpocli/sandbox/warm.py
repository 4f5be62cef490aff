"""The trainer's end of the warm process: starts it, and asks it to fork and end sessions."""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import threading
from dataclasses import asdict
from typing import Any

from grpocli.errors import RunError
from grpocli.sandbox import bubblewrap, folders
from grpocli.sandbox.readable import Readable, last_line, python_command, python_environment


class WarmProcess:
    """A confined process with numpy and sympy imported, which any thread may ask for a fork.

    It runs none of the model's code. When its socket closes, as it does however the trainer ends, it kills the
    sessions, deletes their folders and exits.
    """

    def __init__(self, kind: str, readable: Readable) -> None:
        if kind == "landlock":
            _check_landlock()
        wrapper = bubblewrap.command(readable) if kind == "bubblewrap" else []
        # Under bubblewrap each session mounts a folder in memory. Under Landlock their folders lie in this one.
        self.root = folders.Root() if kind == "landlock" else None
        folder = self.root.path if self.root else bubblewrap.MOUNT_POINT
        command = wrapper + python_command({"do": "serve", "kind": kind, "folder": folder, **asdict(readable)})
        self._lock = threading.Lock()
        self._is_closed = False
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.settimeout(None)
        # A fork of the trainer that kept this socket open would keep the sandbox alive.
        os.register_at_fork(after_in_child=self._control.close)
        with tempfile.TemporaryFile() as log:
            with theirs:
                # In a session of its own, it gets none of the signals sent to the trainer's process group.
                self._process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    env=python_environment(),
                    start_new_session=True,
                )
            try:
                self.check()
            except RunError:
                self.close()
                log.seek(0)
                raise RunError(last_line(log.read().decode(errors="replace"), self._process.returncode)) from None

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

    def check(self) -> None:
        """Raises `RunError` if the warm process has ended."""
        self._ask({"do": "nothing"})

    def close(self) -> None:
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
            self._control.close()
        self._process.wait()
        if self.root and not was_closed:
            self.root.remove()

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


def _check_landlock() -> None:
    import landlockpy  # which is installed only on Linux

    if not landlockpy.supported():
        raise RunError("This kernel has no Landlock. Use Linux 5.13 or newer with it enabled, also for a container.")
    if not os.path.exists("/proc/self/io"):
        raise RunError("This kernel does not count what a process writes. Use one with CONFIG_TASK_IO_ACCOUNTING.")
