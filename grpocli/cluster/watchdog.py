"""Notice when no rank makes progress, say which one is stuck and where, and see that the run still ends."""

import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from types import FrameType
from typing import NoReturn

import torch.distributed as dist

from grpocli.cluster.heartbeat import DOWNLOADING, STARTING, Abandoned, can_abandon
from grpocli.cluster.signals import StopRequest
from grpocli.cluster.world import World
from grpocli.errors import Interrupted, RunError, printable

# All in seconds.
_TICK = 0.25
_WARN_AFTER = 300
_ROLL_CALL = 2  # for every rank to say where it is
_TO_UNWIND = 10  # for users' code to let go once it is abandoned
_SUSPENDED_AFTER = 10  # a longer gap between ticks means that Ctrl-Z or Slurm held the job, which is no stall
_LONGEST_TIMER = 1e8
# After a signal, how long nothing may move.
_GRACE_WHILE_GRADING = 2  # then the rollout is abandoned
_GRACE = 20  # where waiting cannot help
_LONG_GRACE = 300  # one pack or one shard can take minutes, and quitting there loses work

_NUDGE = signal.SIGURG  # harmless if it reaches anything else
_STACK_DEPTH = 8
_BEFORE_STEPS = (STARTING, "load")


class Watchdog:
    """Ends a run that has stalled. One thread talks to the other ranks and may block, so another watches the clock."""

    def __init__(self, world: World, stop: StopRequest, stall_timeout: float) -> None:
        self._world, self._heartbeat, self._stop = world, world.heartbeat, stop
        self._timeout = stall_timeout or float("inf")
        self._moved_at = self._heard_at = time.monotonic()
        self._signalled_at: float | None = None
        self._progress = 0  # the job's count, which also numbers its stalls
        self._roll: dict[int, str] | None = None  # by rank, during a stall
        self._is_reporter = self._has_warned = False
        self._reason: Exception | None = None
        self._closing = threading.Event()
        signal.signal(_NUDGE, self._abandon)
        faulthandler.register(signal.SIGVTALRM, file=2, chain=True)
        self._backstop_seconds = self._timeout + _TO_UNWIND + world.cores
        self._arm_backstop(self._backstop_seconds)  # now, since the threads below may never get a turn
        for work in (self._talk, self._watch):
            threading.Thread(target=work, daemon=True, name="watchdog").start()

    def close(self) -> None:
        self._closing.set()

    def _talk(self) -> None:
        mark = None
        try:
            store = self._world.store.clone() if self._world.size > 1 else self._world.store
            while not self._closing.wait(_TICK):
                previous = mark
                mark = self._mark()
                has_moved = mark != previous or self._heartbeat.phase == DOWNLOADING
                self._note_progress(store.add("grpocli/progress", int(has_moved)))
                if store.add("grpocli/signalled", int(self._stop() and self._signalled_at is None)):
                    self._signalled_at = self._signalled_at or time.monotonic()
                if self._quiet_seconds() > min(self._timeout / 2, _GRACE / 2 if self._signalled_at else _WARN_AFTER):
                    self._call_the_roll(store)
        except dist.DistError:
            return  # the store went with its host, and PeerWatch ends the job

    def _mark(self) -> object:
        """Changes as this rank makes progress. Importing and loading count nothing, so there any moving code does."""
        frame = _main_frame()
        if frame is None or self._heartbeat.phase not in _BEFORE_STEPS:
            return self._heartbeat.beats
        return self._heartbeat.beats, id(frame), frame.f_lasti

    def _note_progress(self, progress: int) -> None:
        self._heard_at = time.monotonic()
        if progress != self._progress:
            self._progress, self._moved_at = progress, self._heard_at
            self._roll, self._reason, self._has_warned = None, None, False

    def _call_the_roll(self, store: dist.Store) -> None:
        """Again at each tick, since a rank that was busy inside C code may answer late."""
        stall = f"grpocli/stall/{self._progress}"
        if self._roll is None:
            store.set(f"{stall}/{self._world.rank}", self._whereabouts())
            self._is_reporter = store.add(stall, 1) == 1
            if self._world.size > 1:
                self._closing.wait(_ROLL_CALL)
        roll = dict(self._roll or {})
        for rank in range(self._world.size):
            if rank not in roll and store.check([f"{stall}/{rank}"]):
                roll[rank] = store.get(f"{stall}/{rank}").decode()
        self._roll = roll

    def _watch(self) -> None:
        signalled_at = None
        ticked_at = time.monotonic()
        while not self._closing.wait(_TICK):
            if time.monotonic() - ticked_at > _SUSPENDED_AFTER:
                self._moved_at = self._heard_at = time.monotonic()
            ticked_at = time.monotonic()
            self._arm_backstop(self._backstop_seconds)
            if self._stop.poll() or self._signalled_at:
                signalled_at = signalled_at or ticked_at
                self._hurry(min(self._quiet_seconds(), ticked_at - signalled_at))
            self._check_for_stall(self._quiet_seconds())
        self._arm_backstop(0)

    @staticmethod
    def _arm_backstop(cpu_seconds: float) -> None:
        """C code that keeps the GIL stops these threads too. This timer then prints every stack and kills us."""
        signal.setitimer(signal.ITIMER_VIRTUAL, cpu_seconds if cpu_seconds < _LONGEST_TIMER else 0)

    def _hurry(self, quiet: float) -> None:
        """After a signal."""
        if quiet > _GRACE_WHILE_GRADING:
            self._nudge(Interrupted())
        is_starting = self._heartbeat.phase in _BEFORE_STEPS
        is_hopeless = is_starting or self._frozen_ranks() or can_abandon(_main_frame())
        if quiet <= (_GRACE if is_hopeless else _LONG_GRACE):
            return
        if is_starting:
            self._quit("Stopped by a signal before the first step.", Interrupted.exit_status)
        self._quit(f"Error: a signal came, but the run cannot reach a point where it can save.\n{self._report()}", 1)

    def _check_for_stall(self, quiet: float) -> None:
        if quiet > self._timeout + _ROLL_CALL * (self._roll is None):
            message = f"No rank has made progress for {self._timeout:g} s (--stall_timeout).\n{self._report()}"
            is_worth_waiting = quiet < self._timeout + _TO_UNWIND and not self._frozen_ranks()
            if not is_worth_waiting:
                self._quit(f"Error: {message}", 1)
            self._nudge(RunError(message))
        elif self._roll is not None and self._is_reporter and not self._has_warned and not self._signalled_at:
            self._has_warned = True
            ending = f" --stall_timeout ends the run at {self._timeout:g} s." if self._timeout < float("inf") else ""
            _say(f"Warning: no rank has made progress for {quiet:.0f} s.{ending}\n{self._report()}")

    def _quiet_seconds(self) -> float:
        return time.monotonic() - self._moved_at

    def _whereabouts(self) -> str:
        """Empty for a rank that only waits for the others."""
        if self._heartbeat.is_waiting:
            return ""
        stack = "".join(traceback.format_stack(_main_frame(), _STACK_DEPTH)).rstrip()
        return f"is in the {self._heartbeat.phase} phase, at:\n{stack}"

    def _frozen_ranks(self) -> list[int]:
        roll = self._roll  # the other thread may clear it
        if roll is not None:
            return [rank for rank in range(self._world.size) if rank not in roll]
        is_store_silent = time.monotonic() - self._heard_at > 2 * _ROLL_CALL
        return [0] if is_store_silent and not self._world.is_main else []

    def _report(self) -> str:
        """Each frozen rank, and each distinct place where a rank is busy."""
        seen_from = f"Rank {self._world.rank} is in the {self._heartbeat.phase} phase."
        lines = [f"Rank {rank} does not answer: it is stopped or frozen. {seen_from}" for rank in self._frozen_ranks()]
        ranks_by_place: dict[str, list[str]] = {}
        for rank, place in (self._roll or {self._world.rank: self._whereabouts()}).items():
            ranks_by_place.setdefault(place, []).append(str(rank))
        lines += [f"Rank {', '.join(ranks)} {place}" for place, ranks in ranks_by_place.items() if place]
        return "\n".join(lines)

    def _nudge(self, reason: Exception) -> None:
        """If the main thread is grading, raise there. The run can then save its last whole step."""
        if can_abandon(_main_frame()):
            self._reason = self._reason or reason
            signal.pthread_kill(threading.main_thread().ident or 0, _NUDGE)

    def _abandon(self, _number: int, frame: FrameType | None) -> None:
        if self._reason is not None and can_abandon(frame):
            raise Abandoned(self._reason)

    def _quit(self, message: str, status: int) -> NoReturn:
        if self._is_reporter or self._roll is None:
            _say(message)
        else:
            time.sleep(_ROLL_CALL)  # the first exit ends the job, so let the reporter speak
        os._exit(status)


def _main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def _say(text: str) -> None:
    """Past rich's live display, whose lock the main thread may hold."""
    with suppress(OSError):
        os.write(2, f"{printable(text)}\n".encode(errors="backslashreplace"))
