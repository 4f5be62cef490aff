"""The sandbox that the trainer uses: one warm process, and a fork of it for each response or program."""

import sys
from contextlib import closing

from grpocli.errors import RunError, UserError
from grpocli.sandbox import folders
from grpocli.sandbox.capacity import Capacity, Host
from grpocli.sandbox.outcome import Outcome, ProgramResult
from grpocli.sandbox.pool import Pool
from grpocli.sandbox.process import SessionProcess
from grpocli.sandbox.proof import start_proven
from grpocli.sandbox.readable import find_readable
from grpocli.sandbox.session import Functions, Session

__all__ = ["KINDS", "Outcome", "PythonSandbox", "Session"]

KINDS = ("bubblewrap", "landlock")

_PROGRAM_OUTPUT_CHARS = 1 << 24
_NO_FUNCTIONS: Functions = {}


class PythonSandbox:
    """A source of confined Python sessions. It exists only once its confinement has been proven on this machine."""

    def __init__(
        self, cpu_seconds: float, max_output_chars: int, kind: str | None = None, capacity: Capacity | None = None
    ) -> None:
        """Without a `capacity`, it takes that of a rank which has the host to itself."""
        if kind not in (None, *KINDS):
            raise ValueError(f"The kind of sandbox must be one of {KINDS}, not {kind!r}.")
        if sys.platform != "linux":
            raise UserError(
                "The model's Python code can be confined only on Linux, and it never runs unconfined. "
                "Train on Linux, or without the Python tool."
            )
        self._cpu_seconds, self._max_output_chars = cpu_seconds, max_output_chars
        self._pool = Pool[SessionProcess](capacity or Host.measure(local_ranks=1).capacity())
        folders.remove_abandoned()
        readable, failures = find_readable(), []
        for candidate in [kind] if kind else KINDS:
            try:
                self._warm = start_proven(candidate, readable)
            except (RunError, OSError) as error:
                failures.append(f"  {candidate}: {error}\n")
            else:
                self.kind = candidate
                return
        raise UserError(
            f"No sandbox holds on this machine, and the model's Python code never runs unconfined.\n{''.join(failures)}"
            "Fix one of these, or train without running the model's code."
        )

    def session(self, seed: int, functions: Functions = _NO_FUNCTIONS) -> Session:
        """A session whose code can call `functions` by name. It has no process until its first call."""
        return Session(self._warm, self._pool, self._cpu_seconds, self._max_output_chars, seed, functions)

    def run_python(self, code: str, input: str = "", functions: Functions = _NO_FUNCTIONS) -> ProgramResult:
        """Runs `code` as a program of its own, which reads `input` and can call `functions` by name. Thread-safe."""
        if not (isinstance(code, str) and isinstance(input, str)):
            raise TypeError("run_python takes the code and its input as text")
        with closing(
            Session(self._warm, self._pool, self._cpu_seconds, _PROGRAM_OUTPUT_CHARS, 0, functions)
        ) as session:
            outcome = session.run(code, stdin=input)
        return ProgramResult(outcome.text, outcome.status)

    def close(self) -> None:
        """Ends the warm process and every session, and deletes their folders."""
        self._warm.close()
        self._pool.close()
