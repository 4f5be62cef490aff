"""What a rank is doing, as its main thread tells the watchdog."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

STARTING = "start-up"
REPORTING = "report"  # and all else between a step's phases
DOWNLOADING = "download"  # takes as long as the network does, so it never counts as a stall

_abandonable: set[CodeType] = set()


@dataclass
class Heartbeat:
    """The phase that a rank is in, and a count that rises while it makes progress."""

    phase: str = STARTING
    beats: int = 0
    is_waiting: bool = False  # for the other ranks
    has_shared_failure: bool = False  # every rank knows of it, so all are on their way out

    def restart(self) -> None:
        """One process may open several runs."""
        self.phase, self.has_shared_failure = STARTING, False

    def beat(self) -> None:
        self.beats += 1

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """A failure leaves the phase as it is, for whoever handles it."""
        before, self.phase = self.phase, phase
        self.beat()
        yield
        self.phase = before
        self.beat()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.is_waiting = True
        try:
            yield
        finally:
            self.is_waiting = False
            self.beat()


class Abandoned(BaseException):
    """Raised into users' code that the run cannot wait for. No `except Exception` in it will catch this."""

    def __init__(self, reason: Exception) -> None:
        self.reason = reason


def abandonable(function: F) -> F:
    """Marks a function that may wait on users' code, and changes none of the run's state.

    Its caller catches `Abandoned`.
    """
    _abandonable.add(function.__code__)
    return function


def can_abandon(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_code not in _abandonable:
        frame = frame.f_back
    return frame is not None
