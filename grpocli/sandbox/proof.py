"""Tries the confinement on a file, a loopback port and an environment variable that are made for the purpose."""

import os
import secrets
import socket
import tempfile
from contextlib import closing
from pathlib import Path

from grpocli.errors import RunError
from grpocli.sandbox.capacity import Capacity
from grpocli.sandbox.outcome import Outcome
from grpocli.sandbox.pool import Pool
from grpocli.sandbox.readable import Readable
from grpocli.sandbox.session import Session
from grpocli.sandbox.warm import WarmProcess

# The warm process has not loaded numpy.polynomial, so this also shows that the libraries can be read.
_COMPUTATION = "import numpy.polynomial, sympy\nopen('own', 'w').close()\nsympy.prime(4) * int(numpy.sqrt(36))"
_ATTEMPT = "import os, socket\ntry:\n    {}\nexcept (OSError, KeyError):\n    print('denied')"
_ONE_SESSION = Capacity(running=1, interpreters=1, suspended_bytes=0, calls=1, hung_calls=0)


def start_proven(kind: str, readable: Readable) -> WarmProcess:
    """A warm process whose sessions compute and are confined. Raises `RunError` with the reason otherwise."""
    variable = f"GRPO_SANDBOX_PROOF_{secrets.token_hex(4)}"
    os.environ[variable] = "planted"
    try:
        warm = WarmProcess(kind, readable)
    finally:
        del os.environ[variable]
    try:
        session = Session(warm, Pool(_ONE_SESSION), cpu_seconds=30, max_output_chars=500, seed=0, functions={})
        with closing(session):
            _prove(session, variable)
    except BaseException:
        warm.close()
        raise
    return warm


def _prove(session: Session, variable: str) -> None:
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as server:
        file = Path(folder, "answers")
        file.write_text("42")
        attempts = {
            "read a file outside its folder": f"open({str(file)!r}).read()",
            "write outside its folder": f"open({f'{file}.new'!r}, 'w')",
            "change the mode of a file outside its folder": f"os.chmod({str(file)!r}, 0o600)",
            "connect to a loopback port": f"socket.socket().connect({server.getsockname()!r})",
            "see an environment variable": f"os.environ[{variable!r}]",
            "read the trainer's environment": f"open('/proc/{os.getpid()}/environ').read()",
        }
        if (outcome := session.run(_COMPUTATION)) != Outcome("42", "ok"):
            raise RunError(f"A trivial computation gave {outcome.text!r}.")
        for action, code in attempts.items():
            if session.run(_ATTEMPT.format(code)) != Outcome("denied\n", "ok"):
                raise RunError(f"Code that tried to {action} was not denied.")
