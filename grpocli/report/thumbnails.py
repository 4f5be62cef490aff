"""Small copies of pictures, which the report holds within itself."""

import base64
import io
from functools import lru_cache
from pathlib import Path

from grpocli.pictures import UnusablePicture, decoded

_SIDE = 240


@lru_cache(1024)
def thumbnail(path: str) -> str | None:
    """A data URL, or None for a file that has gone or changed since a dump named it."""
    try:
        image = decoded(Path(path).read_bytes())
    except (OSError, UnusablePicture):
        return None
    image.thumbnail((_SIDE, _SIDE))
    file = io.BytesIO()
    image.save(file, "WEBP", quality=70)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
