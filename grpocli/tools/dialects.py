"""Find the calls in a turn's text, in each family's own notation.

A call is read from left to right by its own grammar, so a marker within an argument is only that argument's text.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

Schemas = Mapping[str, Any]  # each function's JSON schema, by its name

FENCE = "```"
PYTHON = "python"

_OPENING_TAG, _CLOSING_TAG = "<tool_call>", "</tool_call>"
_END_OF_TAGGED = re.compile(rf"\s*(?:{_CLOSING_TAG}|(?={_OPENING_TAG})|\Z)")
_BETWEEN_OBJECTS = re.compile(r"[\s;]*")  # Llama separates its calls by semicolons
_OPENING_OF_BARE = re.compile(r'\s*\{\s*"(?:name|type)"')
_XML_FUNCTION = re.compile(
    rf"""\s*<function=(?P<name>[^>\n]*)>
    (?P<parameters>(?:(?!{_OPENING_TAG}\s*<function=).)*?)  # A call that is abandoned does not swallow the next.
    </function>{_END_OF_TAGGED.pattern}""",
    re.DOTALL | re.VERBOSE,
)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL)
# As in <|start|>assistant<|channel|>commentary to=functions.add json<|message|>
_ADDRESSED_HEADER = re.compile(
    r"""(?:\A|<\|start\|>) (?:(?!<\|(?:start|message)\|>).){0,200}? to=(?:functions\.)?(?P<name>[\w.-]++)
    (?:(?!<\|start\|>).){0,200}? <\|message\|>""",
    re.DOTALL | re.VERBOSE,
)
_CLOSING_BLOCK = re.compile(
    r"""```(?:python|py)[ \t]*\r?\n
    (?P<code>(?:(?!^[ \t]*```|```(?:python|py)[ \t]*\r?\n).)*?)
    [ \t]*```\s*\Z""",
    re.DOTALL | re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
# Models put line breaks inside strings. Decimal reads an integer of any length, which `int` refuses to.
_DECODER = json.JSONDecoder(strict=False, parse_int=lambda digits: int(Decimal(digits)))
_JSON_TYPES = {bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}, type(None): {"null"}}
_JSON_TYPES |= {list: {"array"}, tuple: {"array"}, dict: {"object"}}


class Call(NamedTuple):
    """A call that the model wrote. One that cannot be read has a `problem`, which the model is told."""

    name: str
    arguments: dict[str, Any]
    problem: str = ""


class Written(NamedTuple):
    """Calls, and the part of the text that they take."""

    calls: list[Call]
    start: int
    end: int


class Dialect(NamedTuple):
    """One notation for calls."""

    find: Callable[[str, Schemas], Iterator[Written]]
    ends: tuple[str, ...] = ()  # tokens that end a turn with a call, besides those that end any turn

    def read(self, text: str, schemas: Schemas) -> list[Call]:
        return [call for written in self.find(text, schemas) for call in written.calls]


def literal(text: str) -> Any:
    """The value that `text` spells in JSON or in Python. Raises ValueError if it spells none."""
    with suppress(ValueError, RecursionError):
        return _DECODER.decode(text)
    try:
        return ast.literal_eval(text.strip())
    except (SyntaxError, TypeError, MemoryError, RecursionError) as error:
        raise ValueError(text) from error


def _unreadable(reason: str, name: str = "") -> Call:
    return Call(name, {}, f"The call cannot be read: {reason}.")


def _checked(name: Any, arguments: Any) -> Call:
    if not isinstance(name, str):
        return _unreadable('it has no "name"')
    if isinstance(arguments, str):  # as OpenAI's API has them
        return _with_json_arguments(name, arguments)
    return Call(name, arguments) if isinstance(arguments, dict) else _unreadable("its arguments are no object", name)


def _with_json_arguments(name: str, text: str) -> Call:
    try:
        arguments = _DECODER.decode(text.strip() or "{}")
    except (ValueError, RecursionError):
        return _unreadable("its arguments are not valid JSON", name)
    return _checked(name, None if isinstance(arguments, str) else arguments)


def _json_calls(text: str, at: int) -> tuple[list[Call], int]:
    """The objects in a row from that place on, and the place after them."""
    calls: list[Call] = []
    while True:
        at = _end_of(_BETWEEN_OBJECTS, text, at)
        try:
            value, at = _DECODER.raw_decode(text, at)
        except (ValueError, RecursionError):
            return calls, at
        fields = value if isinstance(value, dict) else {}
        calls.append(_checked(fields.get("name"), fields.get("arguments", fields.get("parameters", {}))))


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    found = pattern.search(text, at)
    assert found is not None, "these patterns match at the end of any text"
    return found.end()


def _tagged_json(text: str, _schemas: Schemas) -> Iterator[Written]:
    end = 0
    while (start := text.find(_OPENING_TAG, end)) >= 0:
        calls, at = _json_calls(text, start + len(_OPENING_TAG))
        if not _END_OF_TAGGED.match(text, at):
            calls.append(_unreadable("it is not valid JSON"))
        end = _end_of(_END_OF_TAGGED, text, at)
        yield Written(calls or [_unreadable("it is empty")], start, end)


def _tagged_xml(text: str, schemas: Schemas) -> Iterator[Written]:
    end = 0
    while (start := text.find(_OPENING_TAG, end)) >= 0:
        if function := _XML_FUNCTION.match(text, start + len(_OPENING_TAG)):
            declared = schemas.get(function["name"], {}).get("parameters", {}).get("properties", {})
            pairs = _XML_PARAMETER.findall(function["parameters"])
            arguments = {name: _typed(value, declared.get(name, {"type": "string"})) for name, value in pairs}
            call, end = Call(function["name"], arguments), function.end()
        else:
            call = _unreadable("it lacks <function=NAME> or </function>")
            end = _end_of(_END_OF_TAGGED, text, start + len(_OPENING_TAG))
        yield Written([call], start, end)


def _typed(text: str, declared: Mapping[str, Any]) -> Any:
    """This notation quotes nothing, so only the schema tells the text 7 from the number."""
    allowed = _types_in(declared)
    if allowed == {"string"}:
        return text
    try:
        value = literal(text)
    except ValueError:
        return text
    types = _JSON_TYPES.get(type(value), set())
    return value if types & allowed or (types and allowed <= {"null"}) else text


def _types_in(schema: Mapping[str, Any]) -> set[str]:
    """Empty for a schema that allows anything."""
    named = schema.get("type", [])
    members = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    types = {*([named] if isinstance(named, str) else named), *(["null"] if schema.get("nullable") else [])}
    return types.union(*map(_types_in, members))


def _bare_json(text: str, _schemas: Schemas) -> Iterator[Written]:
    start = at = 0
    if not _OPENING_OF_BARE.match(text):
        before, tag, _ = text.partition("<|python_tag|>")
        if not tag:
            return
        start, at = len(before), len(before + tag)
    if _OPENING_OF_BARE.match(text, at):
        calls, end = _json_calls(text, at)
        yield Written(calls if end == len(text) else [*calls, _unreadable("it is not valid JSON")], start, len(text))
    else:  # Llama writes code for its own interpreter after the tag.
        yield Written([Call(PYTHON, {"code": text[at:].strip()})], start, len(text))


def _harmony(text: str, _schemas: Schemas) -> Iterator[Written]:
    """A call is the message that ends the turn."""
    for header in _ADDRESSED_HEADER.finditer(text):
        name, body = header["name"], text[header.end() :]
        is_bare_code = name == PYTHON and not body.lstrip().startswith("{")  # as its own Python tool takes it
        call = Call(PYTHON, {"code": body}) if is_bare_code else _with_json_arguments(name, body)
        is_followed = "<|end|><|start|>" in body and (is_bare_code or call.problem)
        if not is_followed:
            yield Written([call], header.start(), len(text))
            return


def _fenced(text: str, _schemas: Schemas) -> Iterator[Written]:
    if text.rstrip().endswith(FENCE) and (block := _CLOSING_BLOCK.search(text)):
        last_line = block["code"].rpartition("\n")[2]
        is_within_string = last_line.count('"') % 2 or last_line.count("'") % 2
        if not is_within_string:
            yield Written([Call(PYTHON, {"code": block["code"]})], block.start(), len(text))


NATIVE = (
    Dialect(_tagged_json),  # Qwen2.5, Qwen3
    Dialect(_tagged_xml),  # Qwen3.5
    Dialect(_bare_json, ("<|eom_id|>",)),  # Llama 3
    Dialect(_harmony, ("<|call|>",)),  # gpt-oss
)
FENCED = Dialect(_fenced)
