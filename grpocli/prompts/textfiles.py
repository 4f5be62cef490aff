"""Rows from JSON, JSON Lines, CSV and TSV files, however they were saved, with no value retyped."""

import codecs
import csv
import gzip
import io
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from grpocli.errors import UserError, first_line
from grpocli.prompts.columns import ColumnSpec, Row, fold

log = logging.getLogger(__name__)

NumberedRows = Iterator[tuple[int, Row]]  # each row with its line, or its place in a list

UNREADABLE = (OSError, ValueError, EOFError, zlib.error)

MAX_FILE_BYTES = 16 * 2**30
MAX_ROW_CHARACTERS = 4 * 2**20
MAX_DOCUMENT_CHARACTERS = 256 * 2**20  # a JSON document is parsed whole; the other formats stream
_MAX_VALUES_AT_ONCE = 2**23  # each takes about 200 bytes once parsed
_BYTES_TO_JUDGE_EXPANSION = 64 * 2**20
_HEADER_SEARCH_LINES = 50
_DELIMITERS = ",\t;|"
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_DECIMAL_COMMA = re.compile(r"-?(?:0,\d+|\d+,(?:\d{1,2}|\d{4,})|\d{1,3}(?:\.\d{3})+,\d+)")


class _Literal(float):
    """A JSON number that prints as it was written, so that long decimals survive."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


_DECODER = json.JSONDecoder(parse_float=_Literal, strict=False)


class _BoundedGzip(gzip.GzipFile):
    """Refuses a file as soon as it is plain that it expands beyond the limit."""

    def read(self, size: int | None = -1) -> bytes:
        return self._checked(super().read(size))

    def read1(self, size: int = -1) -> bytes:
        return self._checked(super().read1(size))

    def _checked(self, data: bytes) -> bytes:
        expanded = self.tell()
        if expanded > _BYTES_TO_JUDGE_EXPANSION:
            share_read = os.lseek(self.fileno(), 0, os.SEEK_CUR) / os.fstat(self.fileno()).st_size
            if expanded > MAX_FILE_BYTES or expanded / share_read > 2 * MAX_FILE_BYTES:
                raise UserError(f"{self.name} expands beyond the limit of 16 GiB for one file. Split it.")
        return data


def _open(path: Path, mode: str, encoding: str | None = None) -> IO[Any]:
    file: Any = _BoundedGzip(path) if path.suffix.lower() == ".gz" else path.open("rb")
    return file if mode == "rb" else io.TextIOWrapper(file, encoding)


def _encoding(path: Path) -> str:
    with _open(path, "rb") as file:
        block = file.read(2**20)
        for mark, encoding in _BYTE_ORDER_MARKS.items():
            if block.startswith(mark):
                return encoding
        if 0 in block[:2]:
            return "utf-16-le" if block[0] else "utf-16-be"
        decoder = codecs.getincrementaldecoder("utf-8")()
        try:
            while block:
                decoder.decode(block)
                block = file.read(2**20)
        except UnicodeDecodeError:
            # Western text has isolated accents; runs of high bytes mean another script, or UTF-8 mixed in.
            if re.search(rb"[\x80-\xff]{3}|[\xc2\xc3][\x80-\xbf]|[\x00\x81\x8d\x8f\x90\x9d]", block):
                raise UserError(f"{path} is neither UTF-8, UTF-16 nor Windows-1252. Save it as UTF-8.") from None
            log.warning(f"{path} is not UTF-8, so it is read as Windows-1252. Save it as UTF-8 if that is wrong.")
            return "cp1252"
    return "utf-8-sig"


def read_text(path: Path) -> str:
    try:
        return _read_document(path, _encoding(path))
    except UNREADABLE as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Check that it is whole.") from error


def _read_document(path: Path, encoding: str) -> str:
    with _open(path, "rt", encoding) as file:
        text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise UserError(f"{path} is one document of over 256 MiB. Save it as JSON Lines or parquet.")
    return text


def _lines(path: Path, encoding: str) -> Iterator[str]:
    with _open(path, "rt", encoding) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise UserError(f"{path}, line {number}: a row may hold at most 4 MiB. Shorten or remove it.")
            yield line.lstrip("\ufeff").rstrip("\x1a")


def json_splits(path: Path) -> dict[str, NumberedRows]:
    """The lists of rows in a JSON or JSON Lines file, by name; the name is empty if there is just one."""
    encoding = _encoding(path)
    with _open(path, "rt", encoding) as file:
        start = file.read(MAX_ROW_CHARACTERS + 2).lstrip()
    first, _, rest = start.partition("\n")
    is_document = start.startswith("[") or first.strip() == "{" or (start.startswith("{") and not rest.strip())
    if not is_document or (len(first) > MAX_ROW_CHARACTERS and ".jsonl" in path.suffixes):
        return {"": _json_lines(path, encoding)}
    text = _read_document(path, encoding)
    if text.count(",") > _MAX_VALUES_AT_ONCE:
        if not start.startswith("["):
            raise UserError(f"{path} is one object with too many values to parse at once. Save it as JSON Lines.")
        return {"": _objects(path, enumerate(_list_items(path, text), start=1))}
    values = list(_json_values(path, text))
    splits = _row_lists(values[0]) if len(values) == 1 else {"": values}
    return {name: _objects(path, enumerate(rows, start=1)) for name, rows in splits.items()}


def _json_lines(path: Path, encoding: str) -> NumberedRows:
    def values() -> Iterator[tuple[int, Any]]:
        in_title = True
        for number, line in enumerate(_lines(path, encoding), start=1):
            text = line.strip().removesuffix(",")
            if not text or text.startswith(("#", "//")):
                continue
            if in_title and "{" not in text and number <= _HEADER_SEARCH_LINES:
                continue
            in_title = False
            try:
                yield number, _DECODER.decode(text)
            except (ValueError, RecursionError) as error:
                raise _bad_json(path, number, error) from None

    return _objects(path, values())


def _list_items(path: Path, text: str) -> Iterator[Any]:
    """One at a time, from a document that is one list."""
    end = text.rfind("]")
    if end < 0 or text[end + 1 :].strip(" \t\r\n\x1a"):
        raise _bad_json(path, text.count("\n") + 1, ValueError())
    return _json_values(path, text, text.index("[") + 1, end)


def _json_values(path: Path, text: str, position: int = 0, end: int = MAX_DOCUMENT_CHARACTERS) -> Iterator[Any]:
    content = re.compile(r"[^\s,\x1a]")
    while start := content.search(text, position, end):
        try:
            value, position = _DECODER.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise _bad_json(path, getattr(error, "lineno", 1), error) from None
        yield value


def _bad_json(path: Path, line: int, error: Exception) -> UserError:
    reason = getattr(error, "msg", type(error).__name__)
    return UserError(f"{path}, line {line}: not valid JSON ({reason}). Fix it; LaTeX needs its backslashes doubled.")


def _row_lists(document: Any) -> dict[str, list[Any]]:
    if not isinstance(document, dict):
        return {"": document if isinstance(document, list) else [document]}
    tables = {
        name: value
        for name, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict) and "role" not in value[0]
    }
    if tables:
        return tables if len(tables) > 1 else {"": next(iter(tables.values()))}
    # pandas and datasets save a table column by column.
    columns = [
        list(column.values()) if isinstance(column, dict) and all(map(str.isdecimal, column)) else column
        for column in document.values()
    ]
    if all(isinstance(column, list) for column in columns) and len(set(map(len, columns))) == 1:
        return {"": [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]}
    return {"": [document]}


def _objects(path: Path, values: Iterator[tuple[int, Any]]) -> NumberedRows:
    for number, value in values:
        if not isinstance(value, dict):
            raise UserError(f'{path}, row {number}: expected an object such as {{"problem": ..., "answer": ...}}.')
        if value:
            yield number, value


def table_rows(path: Path, question: ColumnSpec, answer: ColumnSpec) -> NumberedRows:
    lines = _lines(path, _encoding(path))
    top = list(islice(lines, _HEADER_SEARCH_LINES))
    header_index, delimiter = _find_header(top, question, answer)
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    reader = csv.reader(chain(top[header_index:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = [cell.strip() for cell in next(reader, [])]
        names = [fold(name) for name in header if name]
        for name in {*question.names, *answer.names}:
            if names.count(name) > 1:
                raise UserError(f"{path} has two columns named {name!r}. Rename or remove one.")
        answer_column = answer.pick(header)
        for raw in reader:
            number = header_index + reader.line_num
            cells = [cell.strip() for cell in raw]
            if not any(cells) or cells == header:
                continue
            if any(cells[len(header) :]):
                raise UserError(
                    f"{path}, line {number}: {len(cells)} cells under {len(header)} headings."
                    f" Put double quotes around cells that hold {delimiter!r}."
                )
            row = dict(zip(header, cells, strict=False))
            if delimiter == ";" and _DECIMAL_COMMA.fullmatch(cell := row.get(answer_column or "", "")):
                raise UserError(
                    f"{path}, line {number}: {cell!r} could be a decimal or a list."
                    " Write decimals with a point (0.5) and lists with a space (0, 5)."
                )
            yield number, row
    except csv.Error as error:
        raise UserError(
            f"{path}, line {header_index + reader.line_num}: {error}."
            ' Close each quoted cell, and double the quotes inside one ("").'
        ) from None


def _find_header(lines: list[str], question: ColumnSpec, answer: ColumnSpec) -> tuple[int, str]:
    """The line and delimiter that best name the wanted columns; titles above it are passed over."""

    def merit(candidate: tuple[int, str]) -> tuple[int, bool]:
        cells = [cell.strip(' "\n') for cell in lines[candidate[0]].split(candidate[1])]
        return sum(wanted.pick(cells) is not None for wanted in (question, answer)), sum(map(bool, cells)) > 1

    return max(((index, mark) for index in range(len(lines)) for mark in _DELIMITERS), key=merit, default=(0, ","))
