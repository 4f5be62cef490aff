"""The messages between the trainer and a session: one line of JSON each, with integers of any size."""

import json
import operator
from typing import Any

# Python refuses to convert long integers to or from decimal, which takes quadratic time. Hexadecimal does not.
_HEXADECIMAL = "\0integer"
_MOST_DECIMAL_BITS = 1024


def encode(message: Any) -> str:
    """Raises TypeError for a value that JSON cannot hold."""
    return json.dumps(_plain(message))


def decode(line: str | bytes | bytearray) -> Any:
    """Raises ValueError or RecursionError for a line that is no message."""
    return json.loads(line, object_hook=_with_integer)


def _with_integer(fields: dict[str, Any]) -> Any:
    return int(str(fields[_HEXADECIMAL]), 16) if _HEXADECIMAL in fields else fields


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, str | bool | float):
        return value
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if hasattr(value, "tolist"):  # numpy's arrays and numbers
        return _plain(value.tolist())
    if hasattr(value, "__index__"):  # Python's and sympy's integers
        number = operator.index(value)
        return number if number.bit_length() <= _MOST_DECIMAL_BITS else {_HEXADECIMAL: hex(number)}
    raise TypeError(f"A tool takes numbers, strings, lists and dictionaries, not a {type(value).__name__}.")
