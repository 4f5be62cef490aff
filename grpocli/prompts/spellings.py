"""Bring the ways in which data sets write thinking, calls and results to one, that of OpenAI's chat API.

Nothing is refused here. What is not understood stays as it is, for the reader of the turns to name.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

ChatTurn = dict[str, Any]

_RESULT_ROLES = ("tool", "function", "ipython", "observation", "tool_response", "function_response")
_CALL_ROLES = ("function_call", "tool_call")
_THINKING_PARTS, _CALL_PARTS = ("reasoning", "thinking"), ("tool_call", "tool_use")
_TAGGED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)
_TAGGED_RESULT = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)


def in_one_spelling(turns: Sequence[ChatTurn]) -> list[ChatTurn]:
    """Results get the role `tool`, and calls and thinking go into fields of the assistant's turn."""
    spelt: list[ChatTurn] = []
    for turn in turns:
        if turn["role"] in _CALL_ROLES:
            call = _turn_of_a_call(turn)
            follows_assistant = bool(spelt) and spelt[-1]["role"] == "assistant" and not call["content"]
            spelt.append(_with_calls(spelt.pop(), call["tool_calls"]) if follows_assistant else call)
        elif turn["role"] == "assistant":
            spelt.append(_without_tagged_calls(_without_typed_parts(turn)))
        else:
            spelt.extend(_results_apart(_without_typed_parts(turn)))
    return spelt


def _turn_of_a_call(turn: ChatTurn) -> ChatTurn:
    """LLaMA-Factory and ms-swift give a call a role of its own. Its JSON may follow the assistant's thinking."""
    call, thinking = turn.get("content"), ""
    if isinstance(call, str):
        if call.lstrip().startswith("<think>"):
            thought, end, call = call.partition("</think>")
            thinking = thought + end
        call = _all_tagged(_TAGGED_CALL, call) or call
    return turn | {"role": "assistant", "content": thinking, "tool_calls": call if isinstance(call, list) else [call]}


def _without_typed_parts(turn: ChatTurn) -> ChatTurn:
    """Thinking and calls leave the content, as does the one `function_call` of OpenAI's older API."""
    if turn.get("function_call") and not turn.get("tool_calls"):
        turn = turn | {"tool_calls": [turn["function_call"]]}
    if not isinstance(turn.get("content"), list):
        return turn
    rest, thoughts, calls = [], [], []
    for part in turn["content"]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _THINKING_PARTS and (thought := _text_of(part, kind)) is not None:
            thoughts.append(thought)
        elif kind in _CALL_PARTS:
            calls.append(part.get("value") or part.get(kind) or part)
        else:
            rest.append(part | {"text": _text_of(part, kind)} if kind == "text" else part)
    turn = turn | {"content": rest} | ({"reasoning_content": "\n".join(thoughts)} if thoughts else {})
    return _with_calls(turn, calls) if calls else turn


def _text_of(part: dict[str, Any], kind: str) -> str | None:
    return next((part[key] for key in (kind, "text", "value", "content") if isinstance(part.get(key), str)), None)


def _without_tagged_calls(turn: ChatTurn) -> ChatTurn:
    """Hermes writes its calls at the end of the text, in a notation that only some models share."""
    content = turn.get("content")
    if not isinstance(content, str) or (start := content.find("<tool_call>", content.rfind("</think>") + 1)) < 0:
        return turn
    try:
        calls = [json.loads(each) for each in _all_tagged(_TAGGED_CALL, content[start:])]
    except ValueError:
        return turn  # another notation, such as Qwen3.5's, which stays text
    return _with_calls(turn | {"content": content[:start].rstrip()}, calls) if calls else turn


def _results_apart(turn: ChatTurn) -> Iterator[ChatTurn]:
    """One turn for each result. Hermes joins them in tags, and Anthropic's API as parts of a turn of the user's."""
    content = turn.get("content")
    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(part, dict) and part.get("type") == "tool_result" for part in parts):
        yield from ({"role": "tool", "content": part.get("content")} for part in parts)
    elif turn["role"] in _RESULT_ROLES:
        results: list[Any] = _all_tagged(_TAGGED_RESULT, content) if isinstance(content, str) else []
        yield from (turn | {"role": "tool", "content": each} for each in results or [content])
    else:
        yield turn


def _all_tagged(pattern: re.Pattern[str], text: str) -> list[str]:
    """What the tags hold. Empty if the text has anything else."""
    found, at = [], 0
    while match := pattern.match(text, at):
        found.append(match[1])
        at = match.end()
    return found if at == len(text) else []


def _with_calls(turn: ChatTurn, calls: list[Any]) -> ChatTurn:
    earlier = turn.get("tool_calls") or []
    return turn | {"tool_calls": [*(earlier if isinstance(earlier, list) else [earlier]), *calls]}
