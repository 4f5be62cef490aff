"""How this model calls a tool, and the tokens that stand between its turns.

The history is never rendered again, since templates rewrite it. What follows a turn is cut out of a made-up
conversation, from just after the token that ends the turn.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from grpocli.config.config import Config
from grpocli.errors import UserError
from grpocli.prompts.chat_format import ChatFormat
from grpocli.prompts.chat_template import ChatTemplate
from grpocli.prompts.templates import SLOT, Template
from grpocli.tools.dialects import FENCE, NATIVE, PYTHON, Call, Schemas
from grpocli.tools.turn_reader import Turn, TurnReader

_ASKING = {"role": "user", "content": "Qxqx"}
_ANSWER, _RESULT = "Axax", "Rxrx"  # words that no template holds
_SEAM = "\ue000"  # a private character; the text on either side of it is tokenised apart
_FENCED_NOTE = (
    f"You can run Python: write the code in a {FENCE}python block, and what it prints comes back in a {FENCE}output"
    " block. Variables are kept between blocks."
)


@dataclass(frozen=True)
class TurnFormat:
    """Writes the results or the observation that follow a turn, whose last token is `ended_with`."""

    reader: TurnReader

    @property
    def chat_format(self) -> ChatFormat:
        return self.reader.chat_format

    def after_calls(self, text: str, turn: Turn, results: Sequence[str], ended_with: int) -> list[int]:
        """`text` is the turn's."""
        results = [self._as_text(result) for result in results]
        if turn.is_fenced:
            opening = "" if text.endswith("\n") else "\n"
            return self._encode(f"{opening}{FENCE}output\n{results[0].rstrip()}\n{FENCE}\n")
        name = turn.calls[0].name if re.fullmatch(r"[\w.-]{1,64}", turn.calls[0].name) else "unknown"
        stop, following = self._after_call(name, results)
        return self._encode(following if ended_with in self.chat_format.stop_ids else stop + following)

    def after_action(self, observation: str, ended_with: int) -> list[int]:
        """An environment speaks as the user. Without a chat template's turns, the prompt's own template is repeated."""
        text = self._as_text(observation)
        if self.reader.chat is None:
            return self._encode("\n\n" + (self.chat_format.template.text or SLOT).replace(SLOT, text))
        return self._encode(self._after_answer(text).removeprefix(self._written_by_model(ended_with)))

    def renders_results(self) -> bool:
        return _RESULT in self._after_call(next(iter(self.reader.schemas)), [_RESULT])[1]

    def renders_observations(self) -> bool:
        return self.reader.chat is None or _RESULT in self._after_answer(_RESULT)

    def _after_call(self, name: str, results: Sequence[str]) -> tuple[str, str]:
        """The token that ends a turn with a call, and what follows it. Empty where the template has no such turn."""
        rest = self._rendered_after_answer(_conversation(name, results))
        stop = next(filter(self._is_stop, self.chat_format.controls.found_in(rest)), "")
        return stop, rest.partition(stop)[2] if stop else ""

    def _after_answer(self, observation: str) -> str:
        turns = [_ASKING, {"role": "assistant", "content": _ANSWER}, {"role": "user", "content": observation}]
        return self._rendered_after_answer(turns)

    def _rendered_after_answer(self, messages: list[dict[str, Any]]) -> str:
        """Empty where the template refuses the conversation or drops the assistant's turn."""
        return self.reader.chat.try_render(messages).partition(_ANSWER)[2] if self.reader.chat else ""

    def _written_by_model(self, ended_with: int) -> str:
        """The part of the text between an answer and the user's turn that the model's own ending stands for."""
        between, controls = self._between_turns, self.chat_format.controls
        tokens = controls.found_in(between)
        if ended_with not in self.chat_format.stop_ids or not tokens:  # A stop string has ended it.
            return ""
        own = next((token for token in tokens if controls.ids[token] == ended_with), None)
        # gpt-oss ends with one token and is kept in the history with another. GLM has none: it stops at the token that
        # opens the user's turn, which must be inserted if the model has stopped at another.
        closer = next(filter(self._is_stop, tokens), tokens[0])
        closes_any_turn = self.reader.chat is not None and closer in self.reader.chat.after_question
        end = own or (closer if closes_any_turn or closer != tokens[-1] else None)
        return "".join(between.partition(end)[:2]) if end else ""

    @cached_property
    def _between_turns(self) -> str:
        return self._after_answer(_RESULT).partition(_RESULT)[0]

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
    if schemas:
        chosen = _with_tools(config, chat_format, schemas)
    else:
        chosen = TurnFormat(TurnReader(chat_format, schemas, native=None, runs_fences=False))
    if config.reward.env and not chosen.renders_observations():
        raise UserError(
            "--env needs a second turn of the user's, which this model's chat template refuses or drops. Check"
            " --chat_template_kwargs, or pass --prompt_template plain."
        )
    return chosen


def _with_tools(config: Config, chat_format: ChatFormat, schemas: Schemas) -> TurnFormat:
    wanted, name = config.tools.tool_format, config.data.prompt_template
    if wanted != "fenced":
        # Many models that have calls write Python in blocks all the same, and would then make up its output.
        runs_fences = wanted == "auto" and PYTHON in schemas
        if name in ("auto", "chat") and (native := _native(chat_format, schemas)):
            return TurnFormat(replace(native, runs_fences=runs_fences))
        if wanted == "native":
            reason = "this model's chat template has no calls in a notation that is known here"
            reason = reason if name in ("auto", "chat") else f"--prompt_template {name} is not the model's own"
            raise UserError(f"--tool_format native is refused: {reason}. Use --tool_format fenced.")
    functions = [_described(schema) for function, schema in schemas.items() if function != PYTHON]
    note = "\n".join([_FENCED_NOTE + " These functions are defined:" * bool(functions), *functions])
    return TurnFormat(TurnReader(replace(chat_format, tool_note=note), schemas, native=None, runs_fences=True))


def _native(chat_format: ChatFormat, schemas: Schemas) -> TurnReader | None:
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
        reader = TurnReader(told, schemas, native=dialect, runs_fences=False)
        is_read = reader.read(_ANSWER.join(written[:2])).calls == [Call(first, {"text": _ANSWER})]
        if is_read and TurnFormat(reader).renders_results():
            return reader
    return None


def _described(schema: dict[str, Any]) -> str:
    parameters = schema["parameters"]["properties"]
    meanings = "".join(f" {name}: {each.get('description', '')}" for name, each in parameters.items())
    return f"{schema['name']}({', '.join(parameters)}): {schema['description']}{meanings}"
