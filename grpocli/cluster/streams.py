"""Standard output and error that outlive their reader: a closed pipe, a dropped terminal or a full disk."""

import io
import sys
from typing import Any


class _ForgivingFile(io.FileIO):
    """A file whose failed writes count as done."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError:  # there is nowhere left to say so, and the run folder has every result
            return len(data)


def survive_closed_output() -> None:
    """For our own lines, and for those that plug-ins and libraries print."""
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is not None and stream is getattr(sys, f"__{name}__"):  # a caller's own stream stays
            stream.flush()
            file = io.BufferedWriter(_ForgivingFile(stream.fileno(), "w", closefd=False))
            setattr(sys, name, io.TextIOWrapper(file, stream.encoding, "backslashreplace", line_buffering=True))
