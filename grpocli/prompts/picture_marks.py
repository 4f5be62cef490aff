"""Find a row's pictures, and give each one mark in its question."""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from grpocli.errors import UserError, first_line
from grpocli.model.vision.processor import PictureProcessor
from grpocli.pictures import MARK, UnusablePicture
from grpocli.prompts.columns import ColumnPath, ColumnSpec, Row, cell, fold, folders_of
from grpocli.prompts.picture_cells import MissingPicture, bytes_or_file, is_filled, is_url, listed, looks_like_a_picture
from grpocli.prompts.picture_folders import PictureFolders
from grpocli.prompts.turns import Question, UnusableQuestion, as_messages, question_text
from grpocli.records import Picture

log = logging.getLogger(__name__)

_COLUMN = re.compile(
    r"""(?:decoded_|question_)?(?:image|img|picture)s?  # images, decoded_image
    (?:_?(?:(?P<number>\d+)|url|path|file|bytes)s?)?  # image_1, img_path""",
    re.VERBOSE,
)
# These may as well hold text, or name the page that a question came from. The hub's folders of images use file_name.
_POSSIBLE_COLUMN = re.compile(
    r"""(?:(?:image|img|picture|fig|figure|diagram|chart|photo|screenshot)s?_?)?  # figure, charts
    (?:file_?)?(?:name|path)?s?  # file_name, imgname, diagram_path""",
    re.VERBOSE,
)
_PREFERRED = ("decoded_image", "images", "image")  # beside one of these, another column names the same picture again
_PART_TYPES = ("image", "image_url", "input_image")
_ANY_MARK = re.compile(
    r"""<image(?:[\ _]?(?P<number>\d{1,3}))?>  # <image>, <image1>, <image 1>
    |(?:<\|vision_start\|>)?<\|image_pad\|>(?:<\|vision_end\|>)?|<start_of_image>  # as Qwen and Gemma write one
    |<IMG_CONTEXT>|<ImageHere>  # as XTuner and MiniGPT-4 do
    |<img>(?P<file>[^<>\n]+\.(?i:png|jpe?g|webp|gif|bmp|tiff?))</img>  # as ms-swift may, with its path""",
    re.VERBOSE,
)


class PictureReader:
    """Reads one source's pictures. `examples` are its first rows, and `given` is --image_key."""

    def __init__(self, processor: PictureProcessor, given: str | None, examples: Sequence[Row], source: str) -> None:
        self._processor, self._source = processor, source
        self._folders = PictureFolders(source)
        self._given = tuple(given.split(".")) if given else ()
        # Of several sources, some may lack the column. Theirs is then detected.
        self._path = ColumnSpec("", None, (fold(given),)).find(examples, source) if given else None
        self.has_given_column = self._path is not None
        self._first_missing: MissingPicture | None = None
        self._found_any = False
        if not any(any(map(self.is_column, row)) for row in examples):
            self._path = self._other_column(examples)
        self._notice_folders(examples, self._in_columns)

    def is_column(self, name: str) -> bool:
        return name in (self._path or self._given)[:1] or name in _usual_columns((name,))

    def require_any_found(self) -> None:
        """Where every file is missing, the paths are wrong, and not some rows."""
        if self._first_missing and not self._found_any:
            raise UserError(
                f"{self._source}: none of its pictures was found: there is {self._first_missing}. Download or unpack"
                " them, and put or link them where the paths lead from the data file."
            )

    def _notice_folders(self, examples: Sequence[Row], pictures_of: Callable[[Row], list[str | bytes]]) -> None:
        for row in examples:
            with suppress(UnusablePicture, RecursionError):  # reading the row in its turn reports that
                for picture in pictures_of(row):
                    self._folders.notice(folders_of(row), picture)

    def _other_column(self, examples: Sequence[Row]) -> ColumnPath | None:
        """The one under a less certain name, if it proves to hold pictures and the model takes them."""
        names = dict.fromkeys(name for row in examples for name in row)
        possible = [name for name in names if self._processor.takes_pictures and _POSSIBLE_COLUMN.fullmatch(fold(name))]
        self._notice_folders(examples, lambda row: [each for name in possible for each in _likely(row.get(name))])
        proven = [name for name in possible if any(self._holds_a_picture(row, name) for row in examples)]
        if len(proven) > 1:
            raise UserError(
                f"{self._source}: both {proven[0]!r} and {proven[1]!r} hold pictures. Name the question's with"
                " --image_key."
            )
        if proven:
            return (proven[0],)
        for name in names:
            if any(looks_like_a_picture(row.get(name)) for row in examples):
                log.warning(
                    f"{self._source}: the pictures in the column {name!r} are left out. --image_key {name} shows them."
                )
        return None

    def _holds_a_picture(self, row: Row, name: str) -> bool:
        try:
            return any(self._stored(each, row, self._source) for each in _likely(row.get(name)))
        except (UnusablePicture, RecursionError):
            return False

    def with_parts_marked(self, turns: Any) -> tuple[Any, list[Any]]:
        """The question's cell with a mark for each content part that is a picture, and those parts."""
        if not isinstance(turns, list):
            return turns, []
        parts = [part for turn in turns for part in _parts(turn) if _is_picture(part)]
        return ([with_parts_as_text(turn) for turn in turns] if parts else turns), parts

    def attach(
        self, number: int, row: Row, question: Question, parts: list[Any]
    ) -> tuple[Question, tuple[Picture, ...]]:
        """The question with one plain mark for each picture, and the pictures in the order of those marks."""
        try:
            in_columns, in_parts = self._in_columns(row), list(map(listed, parts))
            marks = list(_ANY_MARK.finditer(question_text(question)))
            if not (in_columns or parts or marks):
                return question, ()
            in_columns = in_columns or [each["file"] for each in marks if each["file"]]
            where = f"{self._source}, row {number}"
            self._processor.require_support(where)
            if not (in_columns or any(in_parts)):
                raise self._without_pictures(row, where)
            pictures = [self._read(each, row, where) for each in in_columns]
            if parts:
                own = [self._read(each[0], row, where) if each else None for each in in_parts]
                pictures = _filled(own, [each for each in pictures if each not in own])
        except UnusablePicture as error:
            raise UnusableQuestion(str(error)) from error
        question, order = with_plain_marks(question, len(pictures))
        return question, tuple(pictures[index] for index in order)

    def _in_columns(self, row: Row) -> list[str | bytes]:
        if self._path:
            cells = [cell(row, self._path)]
        elif self._given and (named := cell(row, self._given)) is not None:  # the first rows lacked it
            cells, self.has_given_column = [named], True
        elif names := _usual_columns(tuple(row)):
            numbered = sorted((number, name) for name, number in names.items() if number is not None)
            cells = [*(row[name] for name in names if names[name] is None), [row[name] for _, name in numbered]]
        else:
            return []
        if not (found := next(filter(None, map(listed, cells)), [])) and any(map(is_filled, cells)):
            raise UnusablePicture("a picture that is no bytes, path or data URL")
        return found

    def _read(self, picture: str | bytes, row: Row, where: str) -> Picture:
        try:
            stored = self._stored(picture, row, where)
        except MissingPicture as error:
            self._first_missing = self._first_missing or error
            raise
        self._found_any = True
        return stored

    def _stored(self, picture: str | bytes, row: Row, where: str) -> Picture:
        try:
            return self._processor.store.add(bytes_or_file(picture, self._folders.of(folders_of(row), picture), where))
        except OSError as error:
            if isinstance(picture, bytes):  # the temporary folder is full
                raise UserError(
                    f"Cannot keep the pictures ({first_line(error)}). Set TMPDIR to a larger disk."
                ) from error
            raise UnusablePicture(f"cannot read {picture[:80]!r}: {first_line(error)}") from error

    def _without_pictures(self, row: Row, where: str) -> Exception:
        if self._path or _usual_columns(tuple(row)):
            return UnusablePicture("the mark of a picture, and no picture")
        return UserError(
            f"{where}: the question has the mark of a picture, and no column holds one. Name the column with"
            " --image_key, or remove the marks if the questions do not need them."
        )


def _likely(value: Any) -> list[str | bytes]:
    """Those of a cell's entries that begin or are named as pictures are, and need no fetching."""
    entries = (each for each in listed(value) if not is_url(each))
    return [each for each in entries if looks_like_a_picture(each.split()[-1] if isinstance(each, str) else each)]


def without_pictures(row: Row) -> Row:
    """Without the cells that may hold them, for a file that names them by their paths."""
    return {name: value for name, value in row.items() if not _holds_pictures(name, value)}


def _holds_pictures(name: str, value: Any) -> bool:
    """Whether a column has a usual name for them, or its cell holds bytes or a content part that is a picture."""
    if _usual_columns((name,)) or isinstance(value, bytes):
        return True
    if isinstance(value, dict):
        return value.get("type") in _PART_TYPES or _holds_pictures("", list(value.values()))
    return isinstance(value, list) and any(_holds_pictures("", each) for each in value)


@lru_cache(256)
def _usual_columns(names: tuple[str, ...]) -> dict[str, int | None]:
    """Best first, each with its number if it has one, as MMMU's image_1 does."""
    found = {name: match["number"] for name in names if (match := _COLUMN.fullmatch(fold(name)))}
    ranks = {name: rank for rank, name in enumerate(_PREFERRED)}
    order = sorted(found, key=lambda name: (ranks.get(fold(name), len(ranks)), "url" in fold(name)))
    return {name: int(found[name]) if found[name] else None for name in order}


def _parts(turn: Any) -> list[Any]:
    is_asked = isinstance(turn, dict) and turn.get("role") != "assistant" and isinstance(turn.get("content"), list)
    return turn["content"] if is_asked else []


def _is_picture(part: Any) -> bool:
    return isinstance(part, dict) and (part.get("type") in _PART_TYPES or bool(not part.get("type") and listed(part)))


def with_parts_as_text(turn: Any) -> Any:
    """Only the parts say where the pictures stand, so a mark in their text is left out."""
    if not isinstance(turn, dict) or turn.get("role") == "assistant":
        return turn
    text, follows_text = "", False
    for part in _parts(turn) or [turn.get("content")]:
        words = part.get("text") if isinstance(part, dict) else part
        if _is_picture(part):
            text += MARK
        elif isinstance(words, str):
            text += "\n" * follows_text + _ANY_MARK.sub(_in_words, words)
        else:
            return turn  # It is refused as it is.
        follows_text = not _is_picture(part)
    return turn | {"content": text}


def _in_words(mark: re.Match[str]) -> str:
    return f"image {mark['number']}" if mark["number"] else ""


def _filled(own: list[Picture | None], from_columns: list[Picture]) -> list[Picture]:
    """Parts without a picture of their own take the columns' last ones, and the columns' others go first."""
    spare = len(from_columns) - own.count(None)
    if spare < 0:
        raise UnusablePicture(f"{len(own)} places for {len(own) + spare} picture(s)")
    taken = iter(from_columns[spare:])
    return from_columns[:spare] + [each or next(taken) for each in own]


def with_plain_marks(question: Question, count: int) -> tuple[Question, list[int]]:
    """Also returns which picture each mark stands for. Those that the question does not mark go first.

    A numbered mark stands for its picture the first time. If it recurs or has no picture, it becomes "image 2".
    """
    marks = list(_ANY_MARK.finditer(question_text(question)))
    numbers = [int(each["number"]) for each in marks if each["number"]]
    first_number = 0 if 0 in numbers else 1
    free = [index for index in range(count) if index + first_number not in numbers]
    unmarked = len(free) - (len(marks) - len(numbers))
    if unmarked < 0:
        raise UnusableQuestion(f"{count - unmarked} marks for {count} picture(s)")
    order, for_plain_marks = free[:unmarked], iter(free[unmarked:])

    def plain(mark: re.Match[str]) -> str:
        index = int(mark["number"]) - first_number if mark["number"] else next(for_plain_marks)
        if index in order or index >= count:
            return _in_words(mark)
        order.append(index)
        return MARK

    messages = [each | {"content": _ANY_MARK.sub(plain, each["content"])} for each in as_messages(question)]
    first = next((each for each in messages if each["role"] == "user"), messages[0])
    first["content"] = MARK * unmarked + first["content"]
    return (first["content"] if isinstance(question, str) else messages), order
