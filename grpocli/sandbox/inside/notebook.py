"""A session's own process: runs each piece of code as a notebook runs a cell, or one as a whole program."""

import ast
import atexit
import builtins
import contextlib
import gc
import io
import os
import signal
import socket
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from grpocli.sandbox import limits, wire
from grpocli.sandbox.inside import libraries


class Output(io.FileIO):
    """Standard output that drops what the trainer would not keep, so that endless printing does not keep it busy."""

    room = 0

    def write(self, data: Any) -> int:
        kept = bytes(data)[: Output.room]
        Output.room -= len(kept)
        while kept:
            kept = kept[os.write(self.fileno(), kept) :]
        return len(data)


class Notebook:
    """The variables of one session, and its line to the trainer."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._lines = channel.makefile("rb")
        self._module = types.ModuleType("__main__")

    def serve(self) -> None:
        request = self._next_request()
        self._prepare(request["seed"], request["functions"])
        while True:
            try:
                status, ending = self._run(request["code"], request["is_program"])
                # JSON spends up to 12 bytes on a character.
                ending = ending[: min(limits.output_bytes(request["max_chars"]), limits.MESSAGE_BYTES // 16)]
            except MemoryError:
                self._channel.sendall(b'{"status": "memory"}\n')
                return
            self._send({"status": status, "ending": ending})
            request = self._next_request()

    def _prepare(self, seed: int, functions: list[str]) -> None:
        libraries.seed(seed)
        sys.set_int_max_str_digits(0)
        sys.modules["__main__"] = self._module
        vars(builtins).update(exit=sys.exit, quit=sys.exit)
        vars(self._module).update({name: self._relay(name) for name in functions})
        gc.collect()  # When the next collection comes must not depend on what the warm process has done.

    def _next_request(self) -> dict[str, Any]:
        _, (output, *inputs), _, _ = socket.recv_fds(self._channel, 1, 2)
        request = wire.decode(self._lines.readline())
        self._message_bytes = limits.message_bytes(request["is_program"])
        os.dup2(output, 1)
        if not request["is_program"]:  # A program's output is compared, and its diagnostics are no part of that.
            os.dup2(output, 2)
        for descriptor in inputs:
            os.dup2(descriptor, 0)
        for descriptor in {output, *inputs} - {0, 1, 2}:
            os.close(descriptor)
        Output.room = limits.output_bytes(request["max_chars"])
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(Output(number, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
            for number in (1, 2)
        )
        if request["is_program"]:
            sys.stdin = os.fdopen(0, encoding="utf-8", closefd=False)
            sys.stderr = os.fdopen(2, "w", errors="backslashreplace", closefd=False)
            vars(sys).update(__stdin__=sys.stdin, __stdout__=sys.stdout, __stderr__=sys.stderr)
        return request

    def _run(self, code: str, is_program: bool) -> tuple[str, str]:
        """The status, and the line that follows what was printed."""
        try:
            return "ok", self._run_program(code) if is_program else self._run_cell(code)
        except MemoryError:
            raise
        except SystemExit as error:
            given = "" if error.code is None else repr(error.code)
            if is_program:
                return ("error", f"The code called exit({given}).") if error.code else ("ok", "")
            return "error" if error.code else "ok", f"The code called exit({given}). Its variables were kept."
        except BaseException as error:
            # The indented lines show where a syntax error is.
            line = next(line for line in traceback.format_exception_only(error) if not line.startswith(" "))
            return "error", " ".join(part.strip() for part in line.strip().splitlines())
        finally:
            signal.alarm(0)

    def _run_cell(self, code: str) -> str:
        """Returns the value of a closing expression."""
        tree = ast.parse(code, "<code>")
        last = tree.body[-1] if tree.body else None
        if isinstance(last, ast.Expr):
            tree.body.pop()
        exec(compile(tree, "<code>", "exec"), vars(self._module))
        if not isinstance(last, ast.Expr):
            return ""
        value = eval(compile(ast.Expression(last.value), "<code>", "eval"), vars(self._module))
        return "" if value is None else repr(value)

    def _run_program(self, code: str) -> str:
        """Programs that buffer their output rely on the interpreter's exit to write it, so this does the same."""
        atexit._clear()
        try:
            exec(compile(code, "<code>", "exec"), vars(self._module))
        finally:
            atexit._run_exitfuncs()
            for stream in (sys.stdout, *vars(self._module).values()):
                if isinstance(stream, io.IOBase):
                    with contextlib.suppress(OSError, ValueError):  # The program has closed it.
                        stream.flush()
        return ""

    def _relay(self, name: str) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            self._send({"function": name, "args": args, "kwargs": kwargs})
            reply = wire.decode(self._lines.readline())
            if "result" in reply:
                return reply["result"]
            members = {"__module__": "builtins", "__init__": lambda *_: None, "__str__": lambda _: reply["message"]}
            raise type(reply["error"], (getattr(builtins, reply["base"]),), members)(reply["message"])

        call.__name__ = call.__qualname__ = name
        return call

    def _send(self, message: dict[str, Any]) -> None:
        line = f"{wire.encode(message)}\n".encode()
        if len(line) > self._message_bytes:
            raise ValueError(f"A tool's arguments may take at most {self._message_bytes} bytes.")
        self._channel.sendall(line)
