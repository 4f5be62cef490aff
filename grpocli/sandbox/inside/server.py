"""The warm process: imports the libraries once, then forks and ends sessions until the trainer is gone."""

import contextlib
import gc
import json
import os
import signal
import socket
import tempfile
from typing import Any, NoReturn

from grpocli.sandbox.folders import remove_tree
from grpocli.sandbox.inside import confinement, libraries
from grpocli.sandbox.inside.notebook import Notebook
from grpocli.sandbox.inside.syscalls import session_filter


class Sessions:
    """The sessions that are alive, each with its folder."""

    def __init__(self, kind: str, readable: list[str], folder: str) -> None:
        self._readable = readable
        self._mount_point = folder
        self._filter = session_filter()
        self._folders: dict[int, str] = {}
        self.root = folder if kind == "landlock" else None

    def fork(self, descriptor: int) -> dict[str, Any]:
        folder = _new_folder(self.root) if self.root else self._mount_point
        parent = os.getpid()
        if (pid := os.fork()) == 0:
            self._become_session(socket.socket(fileno=descriptor), folder, parent)
        os.close(descriptor)
        self._folders[pid] = folder
        return {"pid": pid, "folder": folder}

    def end(self, pid: int) -> None:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        folder = self._folders.pop(pid)
        if self.root:
            remove_tree(folder)

    def close(self) -> None:
        for pid in self._folders:
            os.kill(pid, signal.SIGKILL)
        for pid in self._folders:
            os.waitpid(pid, 0)
        if self.root:
            remove_tree(self.root)

    def _become_session(self, channel: socket.socket, folder: str, parent: int) -> NoReturn:
        try:
            try:
                self._folders.clear()
                confinement.keep_only(channel.fileno())
                if self.root:
                    confinement.restrict_files(self._readable, folder)
                else:
                    confinement.mount_folder(folder)
                os.chdir(folder)
                os.environ.update(HOME=folder, TMPDIR=folder)
                tempfile.tempdir = folder
                confinement.limit_process(parent)
                self._filter.load()
            except Exception as error:
                channel.sendall(str(error).encode())
            else:
                channel.sendall(b"confined")
                Notebook(channel).serve()
        finally:
            os._exit(1)


def _new_folder(parent: str) -> str:
    """`tempfile` is seeded here, so a session could predict its names."""
    folder = os.path.join(parent, libraries.true_urandom(8).hex())
    os.mkdir(folder, 0o700)
    return folder


def serve(kind: str, readable: list[str], hidden: list[str], folder: str) -> None:
    # A scheduler may signal every process of a job, and the trainer still finishes its step.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    os.environ.pop("LD_LIBRARY_PATH", None)
    control = socket.socket(fileno=os.dup(0))
    libraries.load()
    with contextlib.closing(Sessions(kind, readable, folder)) as sessions:
        if sessions.root:
            # Sessions inherit these rules, so their own need not leave out the hidden folders again.
            confinement.restrict_files(confinement.without_hidden(readable, hidden), sessions.root, removable=True)
        gc.freeze()  # A collection in a fork would otherwise copy every page of the libraries' objects.
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, 1 << 12, 1)
            if not message:
                return
            request = json.loads(message)
            reply: dict[str, Any] = {}
            match request["do"]:
                case "fork":
                    reply = sessions.fork(descriptors[0])
                case "end":
                    sessions.end(request["pid"])
            control.send(json.dumps(reply).encode())
