"""Find the calls in a turn's text, in each family's own notation."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

Schemas = Mapping[str, Any]  # each function's JSON schema, by its name

_TAGGED = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_XML_FUNCTION = re.compile(r"\s*<function=([^>\n]*)>(.*)</function>\s*", re.DOTALL)
_XML_PARAMETER = re.compile(r"<parameter=([^>\n]*)>\n?(.*?)\n?</parameter>", re.DOTALL)
_RECIPIENT = re.compile(r"to=(?:functions\.)?([\w.-]+)")
_BLOCK = re.compile(r"```(?:python|py)[ \t]*\r?\n((?:(?!```).)*)```\s*\Z", re.DOTALL | re.IGNORECASE)
_DECODER = json.JSONDecoder(strict=False)  # models put line breaks inside strings

FENCE = "```"
PYTHON = "python"


class Call(NamedTuple):
    """A call that the model wrote. One that cannot be read has a `problem`, which the model is told."""

    name: str
    arguments: dict[str, Any]
    problem: str = ""


class Dialect(NamedTuple):
    """One notation for calls."""

    read: Callable[[str, Schemas], list[Call]]
    ends: tuple[str, ...] = ()  # tokens that end a turn with a call, besides those that end any turn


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


def _json_calls(text: str) -> list[Call]:
    """Objects in a row, which Llama separates by semicolons."""
    calls: list[Call] = []
    while text := text.lstrip(" \t\r\n;"):
        try:
            value, end = _DECODER.raw_decode(text)
        except (ValueError, RecursionError):
            return [*calls, _unreadable("it is not valid JSON")]
        fields = value if isinstance(value, dict) else {}
        calls.append(_checked(fields.get("name"), fields.get("arguments", fields.get("parameters", {}))))
        text = text[end:]
    return calls or [_unreadable("it is empty")]


def _tagged_json(text: str, _schemas: Schemas) -> list[Call]:
    return [call for body in _TAGGED.findall(text) for call in _json_calls(body)]


def _tagged_xml(text: str, schemas: Schemas) -> list[Call]:
    calls = []
    for body in _TAGGED.findall(text):
        if not (function := _XML_FUNCTION.fullmatch(body)):
            calls.append(_unreadable("it lacks <function=NAME> or </function>"))
            continue
        declared = schemas.get(function[1], {}).get("parameters", {}).get("properties", {})
        pairs = _XML_PARAMETER.findall(function[2])
        calls.append(Call(function[1], {name: _typed(value, declared.get(name, {})) for name, value in pairs}))
    return calls


def _typed(text: str, declared: Mapping[str, Any]) -> Any:
    """This notation quotes nothing, so only the schema tells the text 7 from the number."""
    if declared.get("type", "string") == "string":
        return text
    try:
        return _DECODER.decode({"True": "true", "False": "false", "None": "null"}.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text


def _bare_json(text: str, _schemas: Schemas) -> list[Call]:
    _, tag, tagged = text.partition("<|python_tag|>")
    body = (tagged if tag else text).strip()
    if re.match(r'\{\s*"(?:name|type)"', body):
        return _json_calls(body)
    return [Call(PYTHON, {"code": body})] if tag else []  # Llama writes code for its own interpreter after the tag


def _harmony(text: str, _schemas: Schemas) -> list[Call]:
    header, marker, body = text.rpartition("<|start|>")[2].partition("<|message|>")
    if not (marker and (recipient := _RECIPIENT.search(header))):
        return []
    if recipient[1] == PYTHON and not body.lstrip().startswith("{"):  # its own Python tool takes bare code
        return [Call(PYTHON, {"code": body})]
    return [_with_json_arguments(recipient[1], body)]


def _fenced(text: str, _schemas: Schemas) -> list[Call]:
    return [Call(PYTHON, {"code": block[1]})] if (block := _BLOCK.search(text)) else []


NATIVE = (
    Dialect(_tagged_json),  # Qwen2.5, Qwen3
    Dialect(_tagged_xml),  # Qwen3.5
    Dialect(_bare_json, ("<|eom_id|>",)),  # Llama 3
    Dialect(_harmony, ("<|call|>",)),  # gpt-oss
)
FENCED = Dialect(_fenced)
