"""The ways a run ends early. Each is shown as a message, without a traceback."""

import re

from grpocli.redaction import redact, redact_error

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Stop(Exception):
    """An expected end of the run, with the exit status that reports it."""

    exit_status: int


class UserError(Stop):
    """Bad flags or data. The message names the cause and the fix."""

    exit_status = 2


class Unavailable(UserError):
    """A model or data source that is not at hand, which --print_plan can do without."""


class RunError(Stop):
    """A diagnosed failure while running."""

    exit_status = 1


class Interrupted(Stop):
    """A signal asked the run to stop; running the same command continues it."""

    exit_status = 75


class AlreadyFinished(Stop):
    """The run folder holds this very run, complete."""

    exit_status = 0


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote inside one of our messages."""
    lines = redact_error(str(error)).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def printable(text: str) -> str:
    """Users' and models' text must not drive the terminal, and no secret may reach it."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], redact(text))
