"""How this model calls a tool, and the tokens that stand between its turns.

The history is never rendered again, since templates rewrite it. What follows a turn is cut out of a made-up
conversation, from just after the token that ends the turn.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from grpocli.answers.extraction import after_thinking
from grpocli.config.config import Config
from grpocli.errors import UserError
from grpocli.prompts.chat_format import ChatFormat
from grpocli.prompts.chat_template import ChatTemplate
from grpocli.prompts.templates import SLOT, Template
from grpocli.tools.dialects import FENCE, FENCED, NATIVE, PYTHON, Call, Dialect, Schemas

_ASKING = {"role": "user", "content": "Qxqx"}
_ANSWER, _RESULT = "Axax", "Rxrx"  # words that no template holds
_SEAM = "\ue000"  # a private character; the text on either side of it is tokenised apart
_FENCED_NOTE = (
    f"You can run Python: write the code in a {FENCE}python block, and what it prints comes back in a {FENCE}output"
    " block. Variables are kept between blocks."
)


@dataclass(frozen=True)
class TurnFormat:
    """Reads the calls in a turn, and writes the results or the observation that follow it."""

    chat_format: ChatFormat
    schemas: Schemas
    dialect: Dialect | None  # None without tools

    @property
    def pauses(self) -> tuple[str, ...]:
        """Where sampling must stop though the model has not, or it would make up the output itself."""
        return (FENCE,) * (self.dialect is FENCED)

    def calls_in(self, text: str) -> list[Call]:
        """A model's own calls count only once it has finished thinking."""
        if self.dialect not in (None, FENCED):
            text = after_thinking(text, self.chat_format.thinking.ends)
        return self.dialect.read(text, self.schemas) if self.dialect else []

    def after_calls(self, text: str, calls: Sequence[Call], results: Sequence[str]) -> list[int]:
        """`text` is the turn's."""
        results = [self._as_text(result) for result in results]
        if self.dialect is FENCED:
            opening = "" if text.endswith("\n") else "\n"
            return self._encode(f"{opening}{FENCE}output\n{results[0].rstrip()}\n{FENCE}\n")
        name = calls[0].name if re.fullmatch(r"[\w.-]{1,64}", calls[0].name) else "unknown"
        return self._encode(self._after_turn(_conversation(name, results)))

    def after_action(self, observation: str) -> list[int]:
        """An environment speaks as the user."""
        chat_format, text = self.chat_format, self._as_text(observation)
        has_turns = chat_format.template.text is None or chat_format.controls.found_in(chat_format.template.text)
        turns = [_ASKING, {"role": "assistant", "content": _ANSWER}, {"role": "user", "content": text}]
        following = self._after_turn(turns) if has_turns else ""
        return self._encode(following or "\n\n" + (chat_format.template.text or SLOT).replace(SLOT, text))

    def renders_results(self) -> bool:
        return _RESULT in self._after_turn(_conversation(next(iter(self.schemas)), [_RESULT]))

    def _after_turn(self, messages: list[dict[str, Any]]) -> str:
        """Empty where the template refuses the conversation or drops the assistant's turn."""
        chat_format = self.chat_format
        rest = chat_format.chat.try_render(messages).partition(_ANSWER)[2] if chat_format.chat else ""
        ends = (each for each in chat_format.controls.found_in(rest) if self._is_stop(each))
        return rest.partition(end)[2] if (end := next(ends, None)) else ""

    def _is_stop(self, token: str) -> bool:
        return self.chat_format.controls.ids[token] in self.chat_format.stop_ids

    def _as_text(self, text: str) -> str:
        """A result that spells a control token must not become one."""
        text = text.replace(_SEAM, "").encode(errors="replace").decode()
        for token in dict.fromkeys(self.chat_format.controls.found_in(text)):
            text = text.replace(token, token[0] + _SEAM + token[1:])
        return text

    def _encode(self, text: str) -> list[int]:
        """After a control token, since some tokenizers put a space before the start of a text."""
        anchor = next(iter(self.chat_format.controls.ids), "")
        return [each for part in text.split(_SEAM) for each in self.chat_format.encode(anchor + part)[bool(anchor) :]]


def _conversation(name: str, results: Sequence[str]) -> list[dict[str, Any]]:
    """One call stands for them all, since some templates refuse a second."""
    call = {"type": "function", "id": "call00001", "function": {"name": name, "arguments": {"text": _ANSWER}}}
    answers = [{"role": "tool", "name": name, "tool_call_id": "call00001", "content": each} for each in results]
    return [_ASKING, {"role": "assistant", "content": "", "tool_calls": [call]}, *answers]


def choose_turn_format(config: Config, chat_format: ChatFormat, schemas: Schemas) -> TurnFormat:
    """Its chat format tells the model what it can call."""
    if not schemas:
        return TurnFormat(chat_format, schemas, None)
    wanted, name = config.tools.tool_format, config.data.prompt_template
    if wanted != "fenced":
        native = _native(chat_format, schemas) if name in ("auto", "chat") else None
        if native:
            return native
        if wanted == "native":
            reason = "this model's chat template has no calls in a notation that is known here"
            reason = reason if name in ("auto", "chat") else f"--prompt_template {name} is not the model's own"
            raise UserError(f"--tool_format native is refused: {reason}. Use --tool_format fenced.")
    functions = [_described(schema) for function, schema in schemas.items() if function != PYTHON]
    note = "\n".join([_FENCED_NOTE + " These functions are defined:" * bool(functions), *functions])
    return TurnFormat(replace(chat_format, tool_note=note), schemas, FENCED)


def _native(chat_format: ChatFormat, schemas: Schemas) -> TurnFormat | None:
    """The template must show the tools, write a call that a dialect reads back, and show its result."""
    if chat_format.chat is None:
        return None
    tools = [{"type": "function", "function": schema} for schema in schemas.values()]
    chat: ChatTemplate = replace(chat_format.chat, variables=chat_format.chat.variables | {"tools": tools})
    first, prompt = next(iter(schemas)), chat.try_render([_ASKING])
    if prompt.count(first) <= chat_format.chat.try_render([_ASKING]).count(first):
        return None
    after_question = chat.try_render(_conversation(first, [_RESULT])).rpartition(_ASKING["content"])[2]
    turn = after_question.removeprefix(prompt.rpartition(_ASKING["content"])[2])
    for dialect in NATIVE:
        ids = chat_format.controls.ids
        stop_ids = chat_format.stop_ids | {ids[token] for token in dialect.ends if token in ids}
        ends = [re.escape(token) for token, index in ids.items() if index in stop_ids]
        written = re.split(rf"{_ANSWER}(.*?)(?:{'|'.join(ends)})", turn, maxsplit=1, flags=re.DOTALL)
        told = replace(chat_format, chat=chat, template=Template("chat", None, True), stop_ids=stop_ids)
        candidate = TurnFormat(told, schemas, dialect)
        is_read = candidate.calls_in(_ANSWER.join(written[:2])) == [Call(first, {"text": _ANSWER})]
        if is_read and candidate.renders_results():
            return candidate
    return None


def _described(schema: dict[str, Any]) -> str:
    parameters = schema["parameters"]["properties"]
    meanings = "".join(f" {name}: {each.get('description', '')}" for name, each in parameters.items())
    return f"{schema['name']}({', '.join(parameters)}): {schema['description']}{meanings}"
