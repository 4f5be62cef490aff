"""The sandbox that the trainer uses: one warm process, and a fork of it for each response."""

import resource
import sys
from collections.abc import Callable, Mapping

from grpocli.errors import RunError, UserError
from grpocli.sandbox.outcome import Outcome
from grpocli.sandbox.proof import start_proven
from grpocli.sandbox.session import Session

__all__ = ["KINDS", "Outcome", "PythonSandbox", "Session"]

KINDS = ("bubblewrap", "landlock")


class PythonSandbox:
    """A source of confined Python sessions. It exists only once its confinement has been proven on this machine."""

    def __init__(self, cpu_seconds: float, max_output_chars: int, kind: str | None = None) -> None:
        if kind not in (None, *KINDS):
            raise ValueError(f"The kind of sandbox must be one of {KINDS}, not {kind!r}.")
        if sys.platform != "linux":
            raise UserError(
                "The model's Python code can be confined only on Linux, and it never runs unconfined. "
                "Train on Linux, or without the Python tool."
            )
        # An open session takes one descriptor and a running one three, and the usual soft limit is 1024.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 14)), hard))
        self._cpu_seconds = cpu_seconds
        self._max_output_chars = max_output_chars
        failures = []
        for candidate in [kind] if kind else KINDS:
            try:
                self._warm = start_proven(candidate)
            except (RunError, OSError) as error:
                failures.append(f"  {candidate}: {error}\n")
            else:
                self.kind = candidate
                return
        raise UserError(
            f"No sandbox holds on this machine, and the model's Python code never runs unconfined.\n{''.join(failures)}"
            "Install bubblewrap and allow user namespaces, or use Linux 5.13 or newer with Landlock enabled "
            "(a container must allow the landlock system calls). Otherwise train without the Python tool."
        )

    def session(self, seed: int, functions: Mapping[str, Callable[..., object]] = {}) -> Session:
        """A session whose code can call `functions` by name. It has no process until its first call."""
        return Session(self._warm, self._cpu_seconds, self._max_output_chars, seed, functions)

    def close(self) -> None:
        """Ends the warm process and every session, and deletes their folders."""
        self._warm.close()
