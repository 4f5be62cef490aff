"""Chat turns as data sets write them: with role and content, with from and value, or as templated text."""

import re
from typing import Any

Messages = list[dict[str, str]]
Question = str | Messages

_ROLES = {"human": "user", "inst": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
# A turn's role and text in the templates of ChatML, Llama 3, Gemma, DeepSeek and Mistral.
_TEMPLATED_TURNS = [
    re.compile(pattern, re.DOTALL)
    for pattern in (
        r"<\|im_start\|>(\w+)(?:<\|im_sep\|>)?(.*?)(?:<\|im_end\|>|\Z)",
        r"<\|start_header_id\|>(\w+)<\|end_header_id\|>(.*?)(?:<\|eot_id\|>|\Z)",
        r"<start_of_turn>(\w+)(.*?)(?:<end_of_turn>|\Z)",
        r"<｜(User|Assistant)｜>(.*?)(?=<｜|\Z)",
        r"(?:\[(INST)\]|\[/INST\])(.*?)(?=\[/?INST\]|</s>|\Z)",
    )
]
_OPENING_TOKEN = re.compile(r"\A\s*(?:<s>|<bos>|<[|｜][^\s<>]+[|｜]>)")


class UnusableQuestion(ValueError):
    """The row holds no question that can be asked; the message says why."""


def question_text(question: Question) -> str:
    return question if isinstance(question, str) else "\n\n".join(message["content"] for message in question)


def as_messages(question: Question) -> Messages:
    return [{"role": "user", "content": question}] if isinstance(question, str) else question


def user_text(question: Question) -> str:
    """What the user says, without a system message or anything that the assistant says."""
    asked = [message for message in as_messages(question) if message["role"] == "user"]
    return question_text(asked or question)


def last_user_turn(messages: Messages) -> int:
    return max((at for at, message in enumerate(messages) if message["role"] == "user"), default=0)


def last_words(question: Question) -> str:
    """What the user says last."""
    return question if isinstance(question, str) else question[last_user_turn(question)]["content"]


def with_last_words(question: Question, text: str) -> Question:
    if isinstance(question, str):
        return text
    last = last_user_turn(question)
    return [each | {"content": text} if at == last else each for at, each in enumerate(question)]


def without_opening(question: Question) -> Question:
    """Without the start of the response that --continue_final_message gives."""
    return question[:-1] if not isinstance(question, str) and question[-1]["role"] == "assistant" else question


def with_suffix(question: Question, suffix: str) -> Question:
    """With `suffix` at the end of what the user asks last."""
    return with_last_words(question, last_words(question) + suffix)


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def with_role_and_content(turn: Any) -> Any:
    """A turn of ShareGPT's or LLaMA-Factory's under the usual names. Anything else comes back as it is."""
    if not is_turn(turn):
        return turn
    if turn.get("role"):
        parts = turn.get("content")
        return turn | {"content": list(map(_named_by_type, parts))} if isinstance(parts, list) else turn
    role = _role(str(turn.get("from")))
    return turn | {"role": role, "content": turn.get("value") or turn.get("content") or ""}


def _named_by_type(part: Any) -> Any:
    """LLaMA-Factory gives every content part a `value`, where others give it a `text` or an `image_url`."""
    has_value = isinstance(part, dict) and part.get("type") in ("text", "image_url") and part.get("value") is not None
    return part | {part["type"]: part["value"]} if has_value else part


def templated_turns(text: str) -> Messages | None:
    """The turns of text that a chat template has already wrapped, up to the user's last; None for other text."""
    for pattern in _TEMPLATED_TURNS:
        found = list(pattern.finditer(text))
        turns = [{"role": _role(each[1] or "assistant"), "content": each[2].strip()} for each in found]
        while turns and turns[-1]["role"] != "user":
            turns.pop()
        if turns:
            system = _OPENING_TOKEN.sub("", text[: found[0].start()]).strip()
            return [{"role": "system", "content": system}, *turns] if system else turns
    return None


def _role(name: str) -> str:
    return _ROLES.get(name.lower(), name.lower())
