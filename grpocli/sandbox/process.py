"""The trainer's end of one session's process. Whatever that process sends is untrusted."""

import contextlib
import json
import os
import select
import socket
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from grpocli.errors import RunError
from grpocli.sandbox import limits
from grpocli.sandbox.outcome import Status
from grpocli.sandbox.warm import WarmProcess

MALFORMED = "The code sent the sandbox a message that it could not read."

_CRASHED = "The Python process crashed or exited."
_CHECK_SECONDS = 0.05
_CREDENTIALS = struct.Struct("iII")


class Lost(Exception):
    """The end of a session's process, with the sentence that tells the model why."""

    def __init__(self, sentence: str, status: Status = "error") -> None:
        super().__init__(sentence)
        self.status = status


class Stopped(Lost):
    """An end at a limit that is checked by the clock, so that how much was printed until then is chance."""


class SessionProcess:
    """A fork of the warm process. Its time is measured from outside, and it is suspended between calls."""

    def __init__(self, warm: WarmProcess, cpu_seconds: float, output_bytes: int) -> None:
        self._warm = warm
        self._cpu_seconds = cpu_seconds
        self._output_bytes = output_bytes
        self.printed = bytearray()
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(None)
        self._channel.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        with theirs:
            self._pid, self.folder = warm.fork(theirs)
        try:
            self._process = self._greet()
        except BaseException:
            self.end()
            raise
        self._channel.settimeout(limits.BLOCKED_SECONDS)

    @contextlib.contextmanager
    def call(self, request: dict[str, Any]) -> Iterator[None]:
        """Lets the process work on `request`, and gathers its output in `printed`."""
        self.printed = bytearray()
        self._received = bytearray()
        self._blocked_seconds = 0.0
        self._next_check = time.monotonic() + _CHECK_SECONDS
        # A pipe for each call leaves an idle session with one descriptor in the trainer.
        self._output, theirs = os.pipe()
        os.set_blocking(self._output, False)
        try:
            self._cpu_limit = self._cpu_used() + self._cpu_seconds
            self._process.resume()
            socket.send_fds(self._channel, [b"\n"], [theirs])
            self.send(json.dumps(request))
            yield
            self._process.suspend()
            self._check_limits()
        except (psutil.NoSuchProcess, ConnectionError):
            raise Lost(_CRASHED) from None
        except TimeoutError:
            raise Lost(MALFORMED) from None
        finally:
            while len(self.printed) < self._output_bytes and self._read_output():
                pass
            os.close(self._output)
            os.close(theirs)

    def send(self, line: str) -> None:
        self._channel.sendall(f"{line}\n".encode())

    def receive(self) -> object:
        """Waits for the next message, and raises `Lost` if the process ends or passes a limit first."""
        poll = select.poll()
        poll.register(self._channel, select.POLLIN)
        poll.register(self._output, select.POLLIN)
        while b"\n" not in self._received:
            ready = dict(poll.poll(1000 * _CHECK_SECONDS))
            if time.monotonic() >= self._next_check:
                self._next_check = time.monotonic() + _CHECK_SECONDS
                # Only sleep counts, so a busy machine cannot make a computation time out.
                self._blocked_seconds += _CHECK_SECONDS * (self._process.status() == psutil.STATUS_SLEEPING)
                self._check_limits()
            if self._output in ready:
                self._read_output()
            if self._channel.fileno() in ready:
                if not (data := self._channel.recv(1 << 16)):
                    raise Lost(_CRASHED)
                self._received += data
                if len(self._received) > limits.MESSAGE_BYTES:
                    raise Lost(MALFORMED)
        line, _, self._received = self._received.partition(b"\n")
        try:
            return json.loads(line)
        except (ValueError, RecursionError):
            raise Lost(MALFORMED) from None

    def end(self) -> None:
        """Kills the process and deletes its folder. Raises if the warm process has died."""
        with self._channel:
            self._warm.end(self._pid)

    def _greet(self) -> psutil.Process:
        """Reads the first message, which precedes all of the model's code. The kernel adds the sender's process id."""
        greeting, extras, _, _ = self._channel.recvmsg(1 << 12, socket.CMSG_SPACE(_CREDENTIALS.size))
        if greeting != b"confined":
            raise RunError(f"A Python session could not be confined: {greeting.decode() or 'its process ended'}.")
        pid = _CREDENTIALS.unpack(extras[0][2])[0] if extras else 0
        if os.getpgid(pid) != self._warm.pid:
            raise RunError("This kernel does not say which process runs a Python session.")
        # Where the kernel offers this, a machine that runs out of memory kills a session before the trainer.
        with contextlib.suppress(OSError):
            Path(f"/proc/{pid}/oom_score_adj").write_text("1000")
        return psutil.Process(pid)

    def _cpu_used(self) -> float:
        times = self._process.cpu_times()
        return times.user + times.system

    def _check_limits(self) -> None:
        if self._cpu_used() > self._cpu_limit:
            raise Stopped(f"The code was stopped after {self._cpu_seconds:g} s of CPU time.", "timeout")
        if self._blocked_seconds > limits.BLOCKED_SECONDS:
            raise Stopped(f"The code was stopped after waiting for {limits.BLOCKED_SECONDS:g} s.", "timeout")
        if self._warm.overflows(self._pid):
            raise Stopped("The code was stopped because it wrote too much to files.")

    def _read_output(self) -> bool:
        try:
            data = os.read(self._output, 1 << 16)
        except BlockingIOError:
            return False
        self.printed += data[: self._output_bytes - len(self.printed)]
        return True
