"""A session's own process: runs each piece of code as a notebook runs a cell."""

import ast
import builtins
import gc
import io
import json
import operator
import os
import signal
import socket
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from grpocli.sandbox import limits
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
                status, ending = self._run(request["code"])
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
        _, (output,), _, _ = socket.recv_fds(self._channel, 1, 1)
        os.dup2(output, 1)
        os.dup2(output, 2)
        if output > 2:
            os.close(output)
        request = json.loads(self._lines.readline())
        Output.room = limits.output_bytes(request["max_chars"])
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(Output(number, "w", closefd=False), "utf-8", "backslashreplace", write_through=True)
            for number in (1, 2)
        )
        return request

    def _run(self, code: str) -> tuple[str, str]:
        variables = vars(self._module)
        try:
            tree = ast.parse(code, "<code>")
            last = tree.body[-1] if tree.body else None
            if isinstance(last, ast.Expr):
                tree.body.pop()
            exec(compile(tree, "<code>", "exec"), variables)
            if isinstance(last, ast.Expr):
                value = eval(compile(ast.Expression(last.value), "<code>", "eval"), variables)
                return "ok", "" if value is None else repr(value)
            return "ok", ""
        except MemoryError:
            raise
        except SystemExit as error:
            given = "" if error.code is None else repr(error.code)
            return "error" if error.code else "ok", f"The code called exit({given}). Its variables were kept."
        except BaseException as error:
            # The indented lines show where a syntax error is.
            line = next(line for line in traceback.format_exception_only(error) if not line.startswith(" "))
            return "error", " ".join(part.strip() for part in line.strip().splitlines())
        finally:
            signal.alarm(0)

    def _relay(self, name: str) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            self._send({"function": name, "args": args, "kwargs": kwargs})
            reply = json.loads(self._lines.readline())
            if "result" in reply:
                return reply["result"]
            members = {"__module__": "builtins", "__init__": lambda *_: None, "__str__": lambda _: reply["message"]}
            raise type(reply["error"], (getattr(builtins, reply["base"]),), members)(reply["message"])

        call.__name__ = call.__qualname__ = name
        return call

    def _send(self, message: dict[str, Any]) -> None:
        line = f"{json.dumps(message, default=_plain)}\n".encode()
        if len(line) > limits.MESSAGE_BYTES:
            raise ValueError(f"A tool's arguments may take at most {limits.MESSAGE_BYTES} bytes.")
        self._channel.sendall(line)


def _plain(value: Any) -> object:
    """numpy's arrays and numbers and sympy's integers, as JSON can hold them."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__index__"):
        return operator.index(value)
    raise TypeError(f"A tool takes numbers, strings, lists and dictionaries, not a {type(value).__name__}.")
