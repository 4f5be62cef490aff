"""The trainer's end of one session's process. Whatever that process sends is untrusted."""

import contextlib
import os
import select
import signal
import socket
import struct
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from grpocli.errors import RunError
from grpocli.sandbox import folders, limits, wire
from grpocli.sandbox.outcome import Status
from grpocli.sandbox.warm import WarmProcess

MALFORMED = "The code sent the sandbox a message that it could not read."

_CRASHED = "The Python process crashed or exited."
_CHECK_SECONDS = 0.05
_CREDENTIALS = struct.Struct("iII")
_PIPE_BYTES = 1 << 20  # at least what a pipe holds, so that one read empties it
_KERNEL_BYTES = 1 << 19  # for a process's page tables, mounts and sockets
_FORK_SECONDS = 0.01


class Lost(Exception):
    """The end of a session's process, with the sentence that tells the model why."""

    def __init__(self, sentence: str, status: Status = "error") -> None:
        super().__init__(sentence)
        self.status = status


class Stopped(Lost):
    """An end at a limit that is checked by the clock, so that how much was printed until then is chance."""


class SessionProcess:
    """A fork of the warm process. It is measured from outside, and runs only while the trainer waits for it.

    A call is `begin`, then `answer` for each function that the code calls, then `finish`. Each may raise `Lost`.
    """

    def __init__(self, warm: WarmProcess, output_bytes: int) -> None:
        self._warm, self._output_bytes = warm, output_bytes
        self.printed = bytearray()  # by the current call
        self._pipe: tuple[int, ...] = ()  # one for each call, which leaves an idle session with one descriptor
        self._piped_bytes = self._written_bytes = 0  # so far, to those pipes and to files
        self._usage = folders.Usage()  # at the end of the last call
        self._cpu_used = self._slept = 0.0
        self._own_memory, self._measured_at = 0, (0.0, 0)
        self._message_bytes = limits.MESSAGE_BYTES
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

    def begin(self, request: dict[str, Any], cpu_seconds: float, sleep_seconds: float, stdin: str = "") -> object:
        """Starts the process on `request`, and returns its first message."""
        self.printed, self._received = bytearray(), bytearray()
        self._message_bytes = limits.message_bytes(request.get("is_program", False))
        self._cpu_seconds, self._cpu_limit = cpu_seconds, self._cpu_used + cpu_seconds
        self._sleep_seconds, self._sleep_limit = sleep_seconds, self._slept + sleep_seconds
        self._next_check = time.monotonic() + _CHECK_SECONDS
        self._pipe = os.pipe()
        os.set_blocking(self._pipe[0], False)
        with _read_only(stdin) as inputs, self._running():
            socket.send_fds(self._channel, [b"\n"], [self._pipe[1], *inputs])
            return self._exchange(wire.encode(request))

    def answer(self, result: str) -> object:
        """Gives the code a function's result, and returns its next message."""
        with self._running():
            return self._exchange(result)

    def finish(self) -> None:
        try:
            self._written_bytes, self._usage = self._check_limits()
        except psutil.Error:
            raise Lost(_CRASHED) from None
        self._close_pipe()

    def held_bytes(self) -> int:
        """Its files, and the memory that it does not share with the warm process."""
        try:
            # The kernel has to walk its pages for that, so it is asked again only once the process has done some work.
            if (progress := (self._cpu_used, self._process.memory_info().rss >> 20)) != self._measured_at:
                memory = self._process.memory_full_info()
                self._measured_at, self._own_memory = progress, memory.uss + memory.swap
            if self._warm.root is None:
                mounted = os.statvfs(f"/proc/{self._process.pid}/root{self.folder}")
                self._usage = folders.Usage((mounted.f_blocks - mounted.f_bfree) * mounted.f_frsize)
        except (psutil.Error, OSError):  # It has died, which its next call reports, or the host hides these figures.
            return limits.MEMORY_BYTES
        return self._own_memory + self._usage.bytes + _KERNEL_BYTES

    def seconds_to_replay(self) -> float:
        return _FORK_SECONDS + self._cpu_used + self._slept

    def end(self) -> None:
        """Kills the process and deletes its folder. `printed` is then complete."""
        with self._channel, contextlib.suppress(RunError):  # A sandbox that has ended took its sessions with it.
            self._warm.end(self._pid)
        self._close_pipe()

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

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        try:
            os.kill(self._process.pid, signal.SIGCONT)  # The warm process keeps this id taken until `end`.
            yield
            os.kill(self._process.pid, signal.SIGSTOP)
        except (psutil.Error, ProcessLookupError, ConnectionError):
            raise Lost(_CRASHED) from None
        except TimeoutError:
            raise Lost(MALFORMED) from None

    def _exchange(self, line: str) -> object:
        """Sends a line and waits for the next message, unless the process ends or passes a limit first."""
        self._channel.sendall(f"{line}\n".encode())
        poll = select.poll()
        poll.register(self._channel, select.POLLIN)
        poll.register(self._pipe[0], select.POLLIN)
        while b"\n" not in self._received:
            ready = dict(poll.poll(1000 * _CHECK_SECONDS))
            if time.monotonic() >= self._next_check:
                self._next_check = time.monotonic() + _CHECK_SECONDS
                # Only sleep counts, so a busy machine cannot make a computation time out.
                self._slept += _CHECK_SECONDS * (not ready and self._process.status() == psutil.STATUS_SLEEPING)
                self._check_limits()
            if self._pipe[0] in ready:
                self._read_output()
            if self._channel.fileno() in ready:
                if not (data := self._channel.recv(1 << 16)):
                    raise Lost(_CRASHED)
                self._received += data
                if len(self._received) > self._message_bytes:
                    raise Lost(MALFORMED)
        message, _, self._received = self._received.partition(b"\n")
        try:
            return wire.decode(message)
        except (ValueError, RecursionError):
            raise Lost(MALFORMED) from None

    def _check_limits(self) -> tuple[int, folders.Usage]:
        """Returns the bytes written to files so far and what the folder holds, where those have to be measured."""
        times = self._process.cpu_times()
        self._cpu_used = times.user + times.system
        if self._cpu_used > self._cpu_limit:
            raise Stopped(f"The code was stopped after {self._cpu_seconds:g} s of CPU time.", "timeout")
        if self._slept > self._sleep_limit:
            raise Stopped(f"The code was stopped after waiting for {self._sleep_seconds:g} s.", "timeout")
        if self._warm.root is None:  # A mounted folder has a size of its own.
            return 0, self._usage
        # A folder on the host is only looked at now and then. So that the verdict does not depend on when, all that
        # a call writes counts until it ends, also if it has deleted it again.
        written = self._process.io_counters().write_chars
        self._read_output()
        written -= self._piped_bytes
        has_files = written > 0 or bool(os.listdir(self.folder))
        usage = folders.measure(self.folder, self._process.pid) if has_files else folders.Usage()
        most_bytes = max(usage.bytes, self._usage.bytes + written - self._written_bytes)
        if most_bytes > limits.FOLDER_BYTES or usage.files > limits.FOLDER_FILES:
            raise Stopped("The code was stopped because it wrote too much to files.")
        return written, usage

    def _read_output(self) -> None:
        with contextlib.suppress(BlockingIOError):
            data = os.read(self._pipe[0], _PIPE_BYTES)
            self._piped_bytes += len(data)
            self.printed += data[: self._output_bytes - len(self.printed)]

    def _close_pipe(self) -> None:
        if self._pipe:
            self._read_output()
        for descriptor in self._pipe:
            os.close(descriptor)
        self._pipe = ()


@contextlib.contextmanager
def _read_only(text: str) -> Iterator[list[int]]:
    """The descriptor of a file that holds `text` and has no name, or none if there is no text."""
    if not text:
        yield []
        return
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", errors="replace", newline="") as file:
        file.write(text)
        file.flush()
        reader = os.open(file.name, os.O_RDONLY)
    try:
        yield [reader]
    finally:
        os.close(reader)
