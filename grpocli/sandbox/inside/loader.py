"""Asks the dynamic loader which shared libraries Python and numpy need. This runs unconfined, on no code but ours."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path
from typing import Any


class _LoadedObject(ctypes.Structure):
    """The start of the C library's `dl_phdr_info`."""

    _fields_ = (("address", ctypes.c_void_p), ("name", ctypes.c_char_p))


def shared_libraries() -> list[str]:
    """Each by the path under which the loader found it, which may hold links."""
    import numpy

    # A BLAS may choose its kernels at its first use.
    numpy.linalg.solve(numpy.eye(64) @ numpy.eye(64), numpy.ones(64))
    standard = [file for entry in sys.path if entry.endswith("/lib-dynload") for file in Path(entry).glob("*.so")]
    for extension in (*standard, *Path(numpy.__file__).parent.rglob("*.so")):
        with contextlib.suppress(OSError):  # It cannot be imported outside the sandbox either.
            ctypes.CDLL(str(extension))
    names = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_LoadedObject), ctypes.c_size_t, ctypes.c_void_p)
    def collect(loaded: Any, *_: object) -> int:
        names.append(os.fsdecode(loaded.contents.name or b""))
        return 0

    ctypes.CDLL(None).dl_iterate_phdr(collect, None)
    return names
