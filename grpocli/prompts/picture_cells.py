"""Read a picture from a cell as data sets publish it: bytes, a path, a data URL or base64."""

import ast
import base64
import binascii
import json
import re
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlparse

from grpocli.errors import UserError, first_line
from grpocli.pictures import UnusablePicture
from grpocli.prompts.columns import EMPTY_CELLS

_ENTRIES = ("bytes", "image", "image_url", "url", "src", "path", "base64")  # of a cell or a content part, best first
_BASE64 = re.compile(r"data:[^,]*;base64,|(?=iVBORw0KGg|/9j/|R0lGOD|UklGR)")  # how PNG, JPEG, GIF and WebP begin
_URL = re.compile(r"(?!file:)[a-z][a-z0-9+]+://", re.IGNORECASE)
_FILE_NAME = re.compile(r"\S+\.(?:png|jpe?g|webp|gif|bmp|tiff?)", re.IGNORECASE)
_LARGEST_FILE = 2**28
_UNREADABLE = (OSError, ValueError, zipfile.BadZipFile, zlib.error)
_CELL_AS_TEXT = re.compile(r"""\[\s*(?:b?["']|\{).*\]|\{\s*["'].*\}""", re.DOTALL)  # a list or a dict in a table
_QUOTED = r"""b?"(?:[^"\\]|\\.)*+"|b?'(?:[^'\\]|\\.)*+'"""
_LACKS_A_COMMA = re.compile(rf"""({_QUOTED}|\}})(\s+(?=b?["']|\{{))?""")


class MissingPicture(UnusablePicture):
    """No file has this path."""


def listed(cell: Any) -> list[str | bytes]:
    """Each picture of a cell, or of a content part, that is still to be read."""
    if isinstance(cell, dict):
        return next(filter(None, (listed(cell.get(name)) for name in _ENTRIES)), [])
    if isinstance(cell, list | tuple):
        return [picture for each in cell for picture in listed(each)]
    if isinstance(cell, bytes):
        return [cell] if cell else []
    if not isinstance(cell, str) or cell.strip().lower() in EMPTY_CELLS:
        return []
    return listed(_from_text(cell.strip())) if _CELL_AS_TEXT.fullmatch(cell.strip()) else [cell.strip()]


def _from_text(cell: str) -> Any:
    """As JSON or Python writes it, or as pandas writes an array: with no commas."""
    with suppress(ValueError):
        return json.loads(cell)
    try:
        return ast.literal_eval(_LACKS_A_COMMA.sub(lambda item: item[1] + "," * bool(item[2]), cell))
    except (SyntaxError, ValueError, TypeError, MemoryError):
        raise UnusablePicture("a list of pictures that cannot be read") from None


def is_filled(cell: Any) -> bool:
    """Whether it holds text, bytes or a list of numbers, in whatever form."""
    if isinstance(cell, dict):
        return any(map(is_filled, cell.values()))
    if isinstance(cell, list | tuple):
        return any(isinstance(each, int | float) or is_filled(each) for each in cell)
    if isinstance(cell, str) and _CELL_AS_TEXT.fullmatch(cell.strip()):
        return is_filled(_from_text(cell.strip()))
    return isinstance(cell, str | bytes) and bool(listed(cell))


def looks_like_a_picture(cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list) and cell else cell
    first = (first.get("bytes") or first.get("path")) if isinstance(first, dict) else first
    if isinstance(first, bytes):
        first = base64.b64encode(first[:9]).decode()
    return isinstance(first, str) and bool(_BASE64.match(first) or _FILE_NAME.fullmatch(first))


def bytes_or_file(picture: str | bytes, folders: Sequence[Path], where: str) -> bytes | Path:
    """A relative path is looked for in `folders`, in their order."""
    if isinstance(picture, bytes):
        return picture
    if opening := _BASE64.match(picture):
        try:
            return base64.b64decode(picture[opening.end() :])
        except (binascii.Error, ValueError):
            raise UnusablePicture("a picture that is not valid base64") from None
    if is_url(picture):
        raise UserError(
            f"{where}: the picture is at a URL, and nothing is fetched for a row. Download the pictures, and give"
            " their paths relative to the data file."
        )
    name = _path_in(picture)
    try:
        found = next(filter(None, (_within(folder, name) for folder in folders)), None)
    except _UNREADABLE as error:
        raise UnusablePicture(f"cannot read {picture[:80]!r}: {first_line(error)[:160]}") from error
    if found is None:
        place = f" in {folders[0]}" if relative_path(picture) else ""
        raise MissingPicture(f"no file {picture[:200]!r}{place}")
    return found


def is_url(picture: str | bytes) -> bool:
    return isinstance(picture, str) and bool(_URL.match(picture))


def relative_path(picture: str | bytes) -> str | None:
    """None for a picture that is given in any other way."""
    if isinstance(picture, bytes) or _BASE64.match(picture) or is_url(picture):
        return None
    return None if (name := _path_in(picture)).startswith(("/", "~/")) else name


def is_within(folder: Path, name: str) -> bool:
    try:
        return _within(folder, name) is not None
    except _UNREADABLE:  # reading its row reports that
        return False


def _path_in(picture: str) -> str:
    return unquote(urlparse(picture).path) if picture.startswith("file:") else picture.replace("\\", "/")


def _within(folder: Path, name: str) -> bytes | Path | None:
    """images/1.png may also lie in images.zip, as it does in ViRL39K."""
    path, inner = folder / (Path(name).expanduser() if name.startswith("~/") else name), PurePosixPath(name)
    if path.is_file():
        _check_size(path.stat().st_size)
        return path
    if len(inner.parts) > 1 and (packed := folder / f"{inner.parts[0]}.zip").is_file():
        archive = _archive(packed, packed.stat().st_mtime_ns)
        if entry := archive.NameToInfo.get(str(inner)) or archive.NameToInfo.get("/".join(inner.parts[1:])):
            _check_size(entry.file_size)
            return archive.read(entry)
    return None


@lru_cache(1)
def _archive(path: Path, _modified: int) -> zipfile.ZipFile:
    return zipfile.ZipFile(path)


def _check_size(size: int) -> None:
    if size > _LARGEST_FILE:
        raise ValueError(f"it is over {_LARGEST_FILE >> 20} MiB")
