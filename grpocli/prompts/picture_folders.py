"""Find the folder from which a data file's relative paths lead to its pictures."""

import logging
from collections.abc import Iterator
from pathlib import Path

from grpocli.errors import UserError
from grpocli.prompts.picture_cells import is_within, relative_path

log = logging.getLogger(__name__)

Folders = tuple[Path, ...]

_USUAL_NAMES = ("images", "image", "imgs", "img", "pictures", "figures", "png", "jpg")


class PictureFolders:
    """Other trainers take that folder as a flag, so published paths often start one folder up or down.

    It is settled once for each data file. So a missing picture is never replaced by another folder's of that name.
    """

    def __init__(self, source: str) -> None:
        self._source = source
        self._settled: dict[Folders, Folders] = {}

    def notice(self, own: Folders, picture: str | bytes) -> None:
        """A file's `own` folders are kept to once they prove to hold one of its pictures."""
        if own not in self._settled and (name := relative_path(picture)) and any(is_within(each, name) for each in own):
            self._settled[own] = own

    def of(self, own: Folders, picture: str | bytes) -> Folders:
        self.notice(own, picture)
        if own not in self._settled and (name := relative_path(picture)):
            found = list(dict.fromkeys(each.resolve() for each in _near(own) if is_within(each, name)))
            if len({(each / name).resolve() for each in found}) > 1:
                raise UserError(
                    f"{self._source}: the picture {name!r} is in both {found[0]} and {found[1]}. Write the paths"
                    " relative to the data file."
                )
            if found:
                log.info(f"{self._source}: the paths of its pictures are taken as relative to {found[0]}.")
                self._settled[own] = (found[0],)
        return self._settled.get(own) or own or (Path.cwd(),)


def _near(own: Folders) -> Iterator[Path]:
    for folder in own:
        above = folder / ".."
        yield above
        yield from (place / name for place in (folder, above) for name in _USUAL_NAMES)
    yield Path.cwd()
