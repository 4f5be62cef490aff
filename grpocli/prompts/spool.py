"""Problems in a temporary file, so that memory does not grow with their text."""

import pickle
import tempfile
import weakref
from contextlib import suppress
from typing import IO

from grpocli.prompts.problem import Problem


class Spool:
    """Problems are all written first, and then read by the offset that writing gave."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)

    def write(self, problem: Problem) -> int:
        data, offset = pickle.dumps(problem), self._file.tell()
        self._file.write(data)
        return offset

    def flush(self) -> None:
        """A full disk shows now, and not in the middle of a run."""
        self._file.flush()

    def read(self, offset: int) -> Problem:
        self._file.seek(offset)
        # An unnamed file that only this object writes, so unpickling it is safe.
        return pickle.load(self._file)


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # closing flushes, which a full disk refuses a second time
        file.close()
