"""One response's Python session: runs its calls, and relays their calls of the user's functions.

A session is the list of its cells, and its process is only a cache of what they did. The pool may end that process at
any pause. A new one then replays the cells, with the results that the user's functions gave the first time.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from grpocli.errors import Stop
from grpocli.redaction import redact_data, redact_exception
from grpocli.sandbox import limits, wire
from grpocli.sandbox.outcome import Outcome, Status, compose
from grpocli.sandbox.pool import Lease, Pool
from grpocli.sandbox.process import MALFORMED, Lost, SessionProcess, Stopped
from grpocli.sandbox.warm import WarmProcess

Functions = Mapping[str, Callable[..., object]]

_REPLAY_ALLOWANCE = 4  # times the limits on time, so that a cell which just met them once does so again


@dataclass
class _Cell:
    """One piece of code, with the results of the functions that it has called so far."""

    code: str
    stdin: str | None = None  # given for a whole program, which is not run as a notebook's cell
    results: list[str] = field(default_factory=list)


class _FunctionCall(NamedTuple):
    """A cell's call of a user's function, to which there is no result yet."""

    cell: _Cell
    name: str
    args: list[Any]
    kwargs: dict[str, Any]


class Session:
    """The variables and files of one response. One thread at a time may run code in it."""

    def __init__(
        self,
        warm: WarmProcess,
        pool: Pool[SessionProcess],
        cpu_seconds: float,
        max_output_chars: int,
        seed: int,
        functions: Functions,
    ) -> None:
        self._warm, self._pool = warm, pool
        self._cpu_seconds, self._max_chars = cpu_seconds, max_output_chars
        self._functions = dict(functions)
        self._settings = {"seed": int(seed), "functions": list(functions), "max_chars": max_output_chars}
        self._cells: list[_Cell] = []  # since the variables were last lost
        # How far the process has come: the cells that it has finished, and the results that the next one has been
        # given, or None if that one has not begun.
        self._finished = 0
        self._answered: int | None = None
        self._is_closed = False

    def run(self, code: str, stdin: str | None = None) -> Outcome:
        """Runs `code` as a notebook would, or as a program if it has `stdin`. A failing sandbox is a `RunError`."""
        self._cells.append(_Cell(code, stdin))
        while True:
            with self._pool.lease(self) as lease:
                step = self._advance(lease)
            if self._is_closed:
                self._pool.discard(self)
            if isinstance(step, Outcome):
                return step
            # The process is suspended meanwhile, so a slow function keeps no other session from running.
            result = _result_of(self._functions[step.name], step.args, step.kwargs)
            # The model reads what a cell prints. A program's output goes to a reward, whose test data must stay whole.
            step.cell.results.append(redact_data(result) if step.cell.stdin is None else result)

    def recall(self, code: str, status: str, function_results: Sequence[str]) -> None:
        """Takes on a call that another session made, which is replayed once a later call needs its variables."""
        self._cells.append(_Cell(code, results=list(function_results)))
        if status == "timeout":
            self._cells.clear()

    def close(self) -> None:
        """Kills the session's process and deletes its folder. Any thread may call this."""
        self._is_closed = True
        self._pool.discard(self)

    def _advance(self, lease: Lease[SessionProcess]) -> Outcome | _FunctionCall:
        """Runs cells until the last has ended, or one needs a function's result."""
        while True:
            if lease.interpreter is None:
                lease.interpreter = SessionProcess(self._warm, limits.output_bytes(self._max_chars))
                self._finished, self._answered = 0, None
            process, cell = lease.interpreter, self._cells[self._finished]
            is_replay = cell is not self._cells[-1]
            try:
                step = self._play(process, cell, _REPLAY_ALLOWANCE if is_replay else 1)
            except Lost as lost:
                lease.interpreter = None
                process.end()
                self._warm.check()
                del self._cells[: self._finished + 1]
                step = f"{lost} All variables and files were lost." if cell.stdin is None else str(lost), lost.status
                if isinstance(lost, Stopped):
                    process.printed.clear()
            if isinstance(step, _FunctionCall):
                return step
            if not is_replay:
                text = compose(process.printed.decode(errors="replace"), step[0], process.folder, self._max_chars)
                return Outcome(text, step[1], tuple(cell.results))

    def _play(self, process: SessionProcess, cell: _Cell, allowance: int) -> tuple[str, Status] | _FunctionCall:
        """Takes one cell as far as its results reach. At its end, this returns its last line and its status."""
        while True:
            if self._answered is None:
                request = self._settings | {"code": cell.code, "is_program": cell.stdin is not None}
                seconds = allowance * self._cpu_seconds, allowance * limits.BLOCKED_SECONDS
                message, self._answered = process.begin(request, *seconds, cell.stdin or ""), 0
            else:
                message = process.answer(cell.results[self._answered])
                self._answered += 1
            match message:
                case {"status": "ok" | "error" as status, "ending": str(ending)}:
                    process.finish()
                    self._finished, self._answered = self._finished + 1, None
                    return ending, status
                case {"status": "memory"}:
                    raise Lost("The code ran out of memory.")
                case {"function": str(name), "args": list(args), "kwargs": dict(kwargs)} if name in self._functions:
                    most_calls = limits.FUNCTION_CALLS if cell.stdin is None else limits.PROGRAM_FUNCTION_CALLS
                    if self._answered == most_calls:
                        raise Lost(f"The code was stopped for calling tools more than {most_calls} times.")
                    if self._answered == len(cell.results):
                        return _FunctionCall(cell, name, args, kwargs)
                case _:
                    raise Lost(MALFORMED)


def _result_of(function: Callable[..., object], args: list[Any], kwargs: dict[str, Any]) -> str:
    """The message with the function's value or its exception, in which secrets are hidden."""
    try:
        value = function(*args, **kwargs)
        try:
            return wire.encode({"result": value})
        except (TypeError, RecursionError):
            return wire.encode({"result": str(value)})
    except Stop:
        raise
    except Exception as error:
        bases = (base for base in type(error).__mro__ if base.__module__ == "builtins")
        base = next(base for base in bases if issubclass(base, Exception) and not issubclass(base, ExceptionGroup))
        message = redact_exception(str(error))
        return wire.encode({"error": type(error).__name__, "base": base.__name__, "message": message})
