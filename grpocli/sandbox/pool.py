"""Keeps the sessions' interpreters within the host's capacity, by making calls wait and by ending suspended ones."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from grpocli.sandbox.capacity import Capacity


class Suspended(Protocol):
    """What the pool needs of an interpreter."""

    def held_bytes(self) -> int: ...

    def seconds_to_replay(self) -> float: ...

    def end(self) -> None: ...


Interpreter = TypeVar("Interpreter", bound=Suspended)


@dataclass
class Lease(Generic[Interpreter]):
    """A session's leave to compute. Whatever interpreter it holds at the end is kept for that session."""

    interpreter: Interpreter | None  # None at first if the session had none, or the pool has ended it


@dataclass(frozen=True)
class _Kept(Generic[Interpreter]):
    interpreter: Interpreter
    bytes: int
    worth: float  # the seconds of replay that each of its bytes saves


class Pool(Generic[Interpreter]):
    """Holds the suspended interpreters. Their memory and that of the running ones never exceed the capacity's sum."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._slots = threading.Semaphore(min(capacity.running, capacity.interpreters))
        self._lock = threading.Lock()
        self._kept: dict[object, _Kept[Interpreter]] = {}
        self._kept_bytes = self._running = 0

    @contextlib.contextmanager
    def lease(self, session: object) -> Iterator[Lease[Interpreter]]:
        """Waits until the session may compute, and makes room for it."""
        with self._slots:
            with self._lock:
                lease = Lease(self._take(session))
                self._make_room()
                self._running += 1
            kept = None
            try:
                yield lease
                if interpreter := lease.interpreter:
                    size = interpreter.held_bytes()
                    kept = _Kept(interpreter, size, interpreter.seconds_to_replay() / max(1, size))
            finally:
                if lease.interpreter and not kept:
                    lease.interpreter.end()
                with self._lock:
                    self._running -= 1
                    if kept:
                        self._kept[session] = kept
                        self._kept_bytes += kept.bytes

    def discard(self, session: object) -> None:
        with self._lock:
            if interpreter := self._take(session):
                interpreter.end()

    def close(self) -> None:
        for session in list(self._kept):
            self.discard(session)

    def _take(self, session: object) -> Interpreter | None:
        kept = self._kept.pop(session, None)
        self._kept_bytes -= kept.bytes if kept else 0
        return kept.interpreter if kept else None

    def _make_room(self) -> None:
        """Ends those that are quickest to bring back. Responses take turns, so the longest idle is the next in use."""
        most, most_bytes = self._capacity.interpreters, self._capacity.suspended_bytes
        while len(self._kept) + self._running >= most or self._kept_bytes > most_bytes:
            interpreter = self._take(min(self._kept, key=lambda session: self._kept[session].worth))
            assert interpreter is not None
            interpreter.end()
