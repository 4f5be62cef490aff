"""A file's text, decompressed and decoded."""

import gzip
import io
import logging
import math
import zlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from grpocli.errors import UserError

log = logging.getLogger(__name__)

UNREADABLE = (OSError, ValueError, EOFError, zlib.error)

MAX_FILE_BYTES = 16 * 2**30
_MAX_EXPANSION = 200  # text shrinks about 5 times; only endless repetition nears gzip's 1,000
_BYTES_TO_JUDGE_EXPANSION = 64 * 2**20
_BLOCK = 2**20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be", "cp1252"]
_MAX_NOISE = 1 / 3  # other scripts read as Windows-1252 are a string of accents


class TextFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._zipped = path.suffix.lower() == ".gz"
        if self._zipped:
            self._check_expansion()
        self._encoding = self._read_encoding()

    def open(self) -> IO[str]:
        return io.TextIOWrapper(self._bytes(), self._encoding)

    def _bytes(self) -> Any:
        return gzip.open(self.path) if self._zipped else self.path.open("rb")

    def _check_expansion(self) -> None:
        with self.path.open("rb") as packed, gzip.open(packed) as file:
            while file.read(_BLOCK):
                if file.tell() > MAX_FILE_BYTES:
                    raise UserError(f"{self.path} expands beyond the limit of 16 GiB for one file. Split it.")
                if file.tell() > max(_BYTES_TO_JUDGE_EXPANSION, _MAX_EXPANSION * packed.tell()):
                    raise UserError(
                        f"{self.path} expands beyond {_MAX_EXPANSION} times its size. If that is meant, gunzip it."
                    )

    def _read_encoding(self) -> str:
        with self._bytes() as file:
            sample = _first_telling_block(file)
        # Formulas look like noise to the library, so none is refused for that, nor loses to Windows-1252.
        readings = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
        best = readings.best()
        if best is not None and best.encoding != "cp1252":
            return "utf_8_sig" if best.encoding == "utf_8" else best.encoding
        if any(reading.encoding == "utf_8" for reading in readings):
            return "utf_8_sig"
        if best is None or best.chaos > _MAX_NOISE:
            raise UserError(f"{self.path} is neither UTF-8, UTF-16, UTF-32 nor Windows-1252. Save it as UTF-8.")
        log.warning(f"{self.path} is not UTF-8, so it is read as Windows-1252. Save it as UTF-8 if that is wrong.")
        return best.encoding


def _first_telling_block(file: IO[bytes]) -> bytes:
    """The first that is not ASCII, if there is one. It ends between two characters."""
    blocks: Iterator[bytes] = iter(partial(file.read, _BLOCK), b"")
    first = next(blocks, b"")
    block = bytearray(next((each for each in chain([first], blocks) if not each.isascii()), first))
    while not block[-4:].isascii() and len(block) < 2 * _BLOCK and (more := file.read(4)):
        block += more
    return bytes(block)
