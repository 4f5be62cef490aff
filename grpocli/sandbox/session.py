"""One response's Python session: runs its calls, and relays their calls of the user's functions."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

from grpocli.errors import RunError
from grpocli.sandbox import limits
from grpocli.sandbox.outcome import Outcome, Status, compose
from grpocli.sandbox.process import MALFORMED, Lost, SessionProcess, Stopped
from grpocli.sandbox.warm import WarmProcess


class Session:
    """The variables and files of one response. One thread at a time may use it."""

    def __init__(
        self,
        warm: WarmProcess,
        cpu_seconds: float,
        max_output_chars: int,
        seed: int,
        functions: Mapping[str, Callable[..., object]],
    ) -> None:
        self._warm = warm
        self._cpu_seconds = cpu_seconds
        self._max_chars = max_output_chars
        self._functions = dict(functions)
        self._settings = {"seed": int(seed), "functions": list(functions), "max_chars": max_output_chars}
        self._process: SessionProcess | None = None

    def run(self, code: str) -> Outcome:
        """Runs `code` as a notebook would. Raises `RunError` if the sandbox itself has failed."""
        if self._process is None:
            self._process = SessionProcess(self._warm, self._cpu_seconds, limits.output_bytes(self._max_chars))
        process = self._process
        try:
            with process.call(self._settings | {"code": code}):
                ending, status = self._converse(process)
        except Lost as lost:
            self._process = None
            process.end()
            ending, status = f"{lost} All variables and files were lost.", lost.status
            if isinstance(lost, Stopped):
                process.printed.clear()
        except BaseException:
            self.close()
            raise
        printed = process.printed.decode(errors="replace")
        return Outcome(compose(printed, ending, process.folder, self._max_chars), status)

    def close(self) -> None:
        """Kills the session's process and deletes its folder."""
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(RunError):  # A sandbox that has ended took its sessions with it.
                process.end()

    def _converse(self, process: SessionProcess) -> tuple[str, Status]:
        for _ in range(limits.FUNCTION_CALLS + 1):
            match process.receive():
                case {"status": "ok" | "error" as status, "ending": str(ending)}:
                    return ending, status
                case {"status": "memory"}:
                    raise Lost("The code ran out of memory.")
                case {"function": str(name), "args": list(args), "kwargs": dict(kwargs)} if name in self._functions:
                    process.send(_answer(self._functions[name], args, kwargs))
                case _:
                    raise Lost(MALFORMED)
        raise Lost(f"The code was stopped for calling tools more than {limits.FUNCTION_CALLS} times.")


def _answer(function: Callable[..., object], args: list[Any], kwargs: dict[str, Any]) -> str:
    """The function's result or exception, as JSON."""
    try:
        result = function(*args, **kwargs)
        try:
            return json.dumps({"result": result})
        except (TypeError, ValueError):
            return json.dumps({"result": str(result)})
    except Exception as error:
        bases = (base for base in type(error).__mro__ if base.__module__ == "builtins")
        base = next(base for base in bases if issubclass(base, Exception) and not issubclass(base, ExceptionGroup))
        return json.dumps({"error": type(error).__name__, "base": base.__name__, "message": str(error)})
