"""A file's text, decompressed and decoded."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

from grpocli.errors import UserError

UNREADABLE = (OSError, ValueError, EOFError, zlib.error)

MAX_FILE_BYTES = 16 * 2**30
_MAX_EXPANSION = 200  # text shrinks about 5 times; only endless repetition nears gzip's 1,000
_BYTES_TO_JUDGE_EXPANSION = 64 * 2**20
_BLOCK = 2**20
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class TextFile:
    """A file in UTF-8, in the encoding that its byte-order mark names, or else in `encoding`."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self._zipped = path.suffix.lower() == ".gz"
        if self._zipped:
            self._check_expansion()
        with self._bytes() as file:
            self._encoding: str = json.detect_encoding(file.read(4))  # it reads the byte-order mark of any text
        # A run's other files, such as its benchmarks, may well be UTF-8.
        if encoding and self._encoding == "utf-8" and self._first_bad_line():
            self._encoding = encoding

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        try:
            with io.TextIOWrapper(self._bytes(), self._encoding) as file:
                yield file
        except UnicodeDecodeError as error:
            raise UserError(
                f"{self.path}, line {self._first_bad_line()}: the byte {error.object[error.start]:#04x} is not"
                f" {self._encoding} text. Mend that line, save the file as UTF-8, or name its encoding, as in"
                " --encoding cp1252."
            ) from None

    def _first_bad_line(self) -> int | None:
        lines_before = 0
        with io.TextIOWrapper(self._bytes(), self._encoding, errors="surrogateescape") as file:
            for block in iter(partial(file.read, _BLOCK), ""):
                if found := _UNDECODED_BYTE.search(block):
                    return lines_before + block.count("\n", 0, found.start()) + 1
                lines_before += block.count("\n")
        return None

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
