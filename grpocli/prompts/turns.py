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


def with_suffix(question: Question, suffix: str) -> Question:
    """With `suffix` at the end of what the user asks last."""
    if isinstance(question, str):
        return question + suffix
    last = max((at for at, message in enumerate(question) if message["role"] == "user"), default=0)
    return [each | {"content": each["content"] + suffix} if at == last else each for at, each in enumerate(question)]


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def with_role_and_content(turn: Any) -> Any:
    """A ShareGPT turn under the usual names. Anything else comes back as it is."""
    if not is_turn(turn) or turn.get("role"):
        return turn
    role = _role(str(turn.get("from")))
    return turn | {"role": role, "content": turn.get("value") or turn.get("content") or ""}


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
