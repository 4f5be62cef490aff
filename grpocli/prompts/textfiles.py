"""Rows from JSON, JSON Lines, CSV and TSV files, however they were saved, with no value retyped."""

import csv
import json
import logging
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from grpocli.errors import UserError, first_line
from grpocli.prompts.columns import QUESTION_NAMES, ColumnSpec, Row, fold
from grpocli.prompts.text import UNREADABLE, TextFile
from grpocli.prompts.turns import is_turn

log = logging.getLogger(__name__)

NumberedRows = Iterator[tuple[int, Row]]  # each row with its line, or its place in a list

MAX_ROW_CHARACTERS = 4 * 2**20
MAX_DOCUMENT_CHARACTERS = 256 * 2**20  # a JSON document is parsed whole; the other formats stream
_MAX_VALUES_AT_ONCE = 2**23  # each takes about 200 bytes once parsed
_BROKEN_LINES_TO_NAME = 10
_HEADER_SEARCH_LINES = 50
_DELIMITERS = ",\t;|"
_PART_OF_A_ROW = re.compile(r'[{}]|^\[|"\s*:')
_DECIMAL_COMMA = re.compile(r"-?(?:0,\d+|\d+,(?:\d{1,2}|\d{4,})|\d{1,3}(?:\.\d{3})+,\d+)")


class JsonNumber(float):
    """A JSON number that prints as it was written, so that long decimals survive."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


_DECODER = json.JSONDecoder(parse_float=JsonNumber, strict=False)


def exact_json(value: Any) -> str:
    """As json.dumps, but a number keeps all the digits that it was read with."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(str(name))}: {exact_json(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(exact_json, value)) + "]"
    return str(value) if isinstance(value, JsonNumber) else json.dumps(value, default=str)


def read_exact_json(line: bytes) -> Any:
    return _DECODER.decode(line.decode())


def read_text(path: Path, encoding: str | None) -> str:
    try:
        return _read_document(TextFile(path, encoding))
    except UNREADABLE as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Check that it is whole.") from error


def _read_document(source: TextFile) -> str:
    with source.open() as file:
        text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise UserError(f"{source.path} is one document of over 256 MiB. Save it as JSON Lines or parquet.")
    return text


def _lines(source: TextFile) -> Iterator[str]:
    with source.open() as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise UserError(f"{source.path}, line {number}: a row may hold at most 4 MiB. Shorten or remove it.")
            yield line.lstrip("\ufeff").rstrip("\x1a")


def json_splits(source: TextFile) -> dict[str, NumberedRows]:
    """The lists of rows in a JSON or JSON Lines file, by name; the name is empty if there is just one."""
    path = source.path
    with source.open() as file:
        start = file.read(MAX_ROW_CHARACTERS + 2).lstrip()
    first, _, rest = start.partition("\n")
    is_document = start.startswith("[") or first.strip() == "{" or (start.startswith("{") and not rest.strip())
    if not is_document or (len(first) > MAX_ROW_CHARACTERS and ".jsonl" in path.suffixes):
        return {"": _objects(path, _json_lines(source))}
    text = _read_document(source)
    if text.count(",") > _MAX_VALUES_AT_ONCE:
        if not start.startswith("["):
            raise UserError(f"{path} is one object with too many values to parse at once. Save it as JSON Lines.")
        return {"": _objects(path, enumerate(_list_items(path, text), start=1))}
    values = list(_json_values(path, text))
    splits = _row_lists(values[0]) if len(values) == 1 else {"": values}
    return {name: _objects(path, enumerate(rows, start=1)) for name, rows in splits.items()}


def _json_lines(source: TextFile) -> Iterator[tuple[int, Any]]:
    lines = _lines_below_title(source)
    for number, text in lines:
        try:
            yield number, _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            later = islice((at for at, line in lines if not _is_object(line)), _BROKEN_LINES_TO_NAME)
            also = "".join(f" Line {at} is broken too." for at in later)
            raise UserError(f"{_bad_json(source.path, number, error)}{also}") from None


def _lines_below_title(source: TextFile) -> Iterator[tuple[int, str]]:
    in_title = True
    for number, line in enumerate(_lines(source), start=1):
        text = line.strip().removesuffix(",")
        if not text or text.startswith(("#", "//")):
            continue
        in_title = in_title and number <= _HEADER_SEARCH_LINES and not _PART_OF_A_ROW.search(text)
        if in_title:
            log.info(f"{source.path}, line {number}: {text[:40]!r} is passed over as a title.")
        else:
            yield number, text


def _is_object(text: str) -> bool:
    try:
        return isinstance(_DECODER.decode(text), dict)
    except (ValueError, RecursionError):
        return False


def _list_items(path: Path, text: str) -> Iterator[Any]:
    """One at a time, from a document that is one list."""
    end = text.rfind("]")
    if end < 0 or text[end + 1 :].strip(" \t\r\n\x1a"):
        error = json.JSONDecodeError("the list does not end here", text, end + 1 if end >= 0 else len(text))
        raise _bad_json(path, error.lineno, error)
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
    if not isinstance(error, json.JSONDecodeError):
        return UserError(f"{path}, line {line}: not valid JSON ({first_line(error)}). Shorten or remove it.")
    return UserError(f"{path}, line {line}: not valid JSON ({error.msg}). {_json_hint(error)}")


def _json_hint(error: json.JSONDecodeError) -> str:
    before = error.doc[max(0, error.pos - 200) : error.pos].rstrip()
    after = error.doc[error.pos : error.pos + 200].lstrip()
    if "escape" in error.msg:
        return "LaTeX needs its backslashes doubled."
    if after.startswith("```"):
        return "Remove the Markdown fence (```)."
    if "trailing comma" in error.msg or (before.endswith(",") and after.startswith(("]", "}"))):
        return "Remove the comma before the closing bracket."
    if after.startswith(("'", "\u201c", "\u2018")):
        return 'Text needs straight double quotes (").'
    if error.doc in ("[", "{"):
        return "JSON spread over several lines must start the file. Remove any title, comment or fence around it."
    if not after or error.msg.startswith("Unterminated"):
        return "It is cut off. Complete or remove the row."
    return f"Mend it near {after[:30]!r}."


def _row_lists(document: Any) -> dict[str, list[Any]]:
    if not isinstance(document, dict):
        return {"": document if isinstance(document, list) and not _is_conversation(document) else [document]}
    if any(map(_is_conversation, document.values())):  # one row, whose other lists, such as its tools, are no splits
        return {"": [document]}
    tables = {
        name: value
        for name, value in document.items()
        if isinstance(value, list)
        and value
        and isinstance(value[0], dict)
        and not is_turn(value[0])
        and fold(name) not in ("choices", "options")
    }
    if tables:
        return tables if len(tables) > 1 else {"": next(iter(tables.values()))}
    # pandas and datasets save a table column by column.
    columns = [
        list(column.values()) if isinstance(column, dict) and all(map(str.isdecimal, column)) else column
        for column in document.values()
    ]
    are_columns = all(isinstance(column, list) and not _is_conversation(column) for column in columns)
    if are_columns and len(set(map(len, columns))) == 1:
        return {"": [dict(zip(document, cells, strict=True)) for cells in zip(*columns, strict=True)]}
    return {"": list(document.values()) if _is_keyed_by_id(document) else [document]}


def _is_keyed_by_id(document: Row) -> bool:
    """As MathVista and ScienceQA are: each value is a row, and they have columns in common."""
    rows = list(document.values())
    if len(rows) < 2 or not all(isinstance(row, dict) for row in rows):
        return False
    return len(set(rows[0]).intersection(*rows)) > 1 and not any(fold(name) in QUESTION_NAMES for name in document)


def _is_conversation(value: Any) -> bool:
    """Whether it is one row's turns. A list of rows may have a column named role too."""
    return (
        isinstance(value, list) and bool(value) and is_turn(value[0]) and not {"content", "value"}.isdisjoint(value[0])
    )


def _objects(path: Path, values: Iterator[tuple[int, Any]]) -> NumberedRows:
    for number, value in values:
        if _is_conversation(value):
            value = {"messages": value}
        if not isinstance(value, dict):
            raise UserError(f'{path}, row {number}: expected an object such as {{"problem": ..., "answer": ...}}.')
        if value:
            yield number, value


def table_rows(source: TextFile, question: ColumnSpec, answer: ColumnSpec) -> NumberedRows:
    path, lines = source.path, _lines(source)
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
