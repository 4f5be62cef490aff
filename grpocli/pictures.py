"""Pictures: checked and put in one form for every reader, and kept on disk until one is needed."""

import hashlib
import io
import math
import tempfile
import warnings
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from grpocli.errors import RunError, first_line
from grpocli.records import Picture

MARK = "<image>"  # where a picture stands in a question
PICTURE_FOLDER = "images"  # of a run, for the pictures that have no file of their own
MOST_PIXELS = 50_000_000
MOST_ELONGATION = 100  # the longer side over the shorter
_PALE = 224  # of 255, in every channel
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow reads some others by running a program


class UnusablePicture(ValueError):
    """No model can be shown this picture; the message says why."""


def decoded(data: bytes) -> Image.Image:
    """In RGB, turned upright and with no clear parts."""
    if data.startswith(b"version https://git-lfs"):
        raise UnusablePicture("a Git LFS pointer in place of the picture; run git lfs pull")
    with warnings.catch_warnings(action="ignore"):  # of sizes and of odd metadata, which are judged here
        try:
            image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
            _check_size(*image.size)
            image = ImageOps.exif_transpose(image)
        except Image.UnidentifiedImageError:
            raise UnusablePicture(f"a picture that is none of {', '.join(_FORMATS)}") from None
        except Image.DecompressionBombError:
            raise UnusablePicture(f"a picture of over {MOST_PIXELS:,} pixels") from None
        except UnusablePicture:
            raise
        except Exception as error:  # each decoder has errors of its own
            raise UnusablePicture(f"a damaged picture: {first_line(error)}") from error
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    opaque = _on_a_background(image.convert("RGBA")) if image.has_transparency_data else image.convert("RGB")
    opaque.info.clear()  # so that no later reader turns it again
    return opaque


def _in_eight_bits(grey: Image.Image) -> Image.Image:
    """Converting would clip its levels. A scan may use 12 of its 16 bits, and floats may end at 1."""
    levels = np.nan_to_num(np.asarray(grey, np.float32), posinf=0).clip(min=0)
    top = float(levels.max())
    white = 1 if grey.mode == "F" and top <= 1 else 2 ** max(8, math.ceil(top).bit_length()) - 1
    return Image.fromarray((levels * (255 / white)).round().astype(np.uint8))


def _on_a_background(image: Image.Image) -> Image.Image:
    """White, or black for a drawing that white would hide. Dropping the alpha would hide a black one."""

    def on(colour: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")

    on_white = on("white")
    return on_white if np.asarray(on_white).min() < _PALE else on("black")


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise UnusablePicture(f"a picture of {width} × {height}, which is over {MOST_PIXELS:,} pixels")
    if max(width, height) > MOST_ELONGATION * min(width, height):
        raise UnusablePicture(f"a picture of {width} × {height}, which is over {MOST_ELONGATION} times as long as wide")


def digest_of(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


class _Stored(NamedTuple):
    """A picture, and the way to its bytes."""

    picture: Picture
    read: Callable[[], bytes]
    path: Path | None


class PictureStore:
    """The pictures of one process's data. Those that have no file of their own go into a temporary one."""

    def __init__(self) -> None:
        self._stored: dict[str, _Stored] = {}

    def add(self, source: bytes | Path) -> Picture:
        """Raises UnusablePicture, or OSError for a file that cannot be read."""
        data = source.read_bytes() if isinstance(source, Path) else source
        if (digest := digest_of(data)) not in self._stored:
            picture = Picture(digest, *decoded(data).size)
            if isinstance(source, Path):
                self._stored[digest] = _Stored(picture, source.read_bytes, source.absolute())
            else:
                self._stored[digest] = _Stored(picture, self._spooled(data), None)
        return self._stored[digest].picture

    def open(self, picture: Picture) -> Image.Image:
        return decoded(self.read(picture))

    def paths(self, pictures: Sequence[Picture], folder: Path) -> list[str]:
        """Their own files. One that has none gets a file in `folder`."""
        return [str(self._path(each, folder)) for each in pictures]

    def _path(self, picture: Picture, folder: Path) -> Path:
        if own := self._stored[picture.digest].path:
            return own
        data = self.read(picture)
        kind = Image.open(io.BytesIO(data), formats=_FORMATS).format
        path = folder.absolute() / f"{picture.digest}.{str(kind).lower()}"
        if not (path.exists() and path.stat().st_size == len(data)):
            folder.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return path

    def read(self, picture: Picture) -> bytes:
        _, read, path = self._stored[picture.digest]
        try:
            data = read()
        except OSError as error:
            raise RunError(f"Cannot read the picture {path} any more ({first_line(error)}). Restore it.") from error
        if digest_of(data) != picture.digest:
            raise RunError(f"The picture {path} has changed since the run began. Restore it, or start a new run.")
        return data

    def _spooled(self, data: bytes) -> Callable[[], bytes]:
        offset = self._spool.seek(0, io.SEEK_END)
        self._spool.write(data)
        self._spool.flush()
        return partial(_read_part, self._spool, offset, len(data))

    @cached_property
    def _spool(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file


def _read_part(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)
