"""Spell a solution as the model itself would write it, so that its ids are those that sampling would give."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from grpocli.prompts.solutions import THINKING_NAMES, Message
from grpocli.prompts.turns import UnusableQuestion
from grpocli.tools.dialects import FENCE, PYTHON
from grpocli.tools.turn_format import TurnFormat
from grpocli.tools.turn_reader import Turn

_CONTEXT = 32  # characters before a text, which is more than can change how it is tokenised
_CALL_ID = "call00001"  # some templates insist on nine letters or digits
_OUTPUT_BLOCK = re.compile(rf"(?<={FENCE})\s*{FENCE}output\n(.*?)\n?{FENCE}\n?", re.DOTALL)


class Span(NamedTuple):
    """A run of a response's tokens that has one author."""

    token_ids: list[int]
    is_trained: bool


class Writer:
    """Writes messages in one model's notation. Raises UnusableQuestion for those that it has no way to write."""

    def __init__(self, turn_format: TurnFormat) -> None:
        self._turn_format, self._reader = turn_format, turn_format.reader
        self._format, self._chat = turn_format.chat_format, turn_format.reader.chat

    def spans(self, messages: Sequence[Message], prompt: str) -> list[Span]:
        """The assistant's turns, and between them what a run with tools or an environment would insert."""
        runs = [list(run) for _, run in groupby(self._split_at_outputs(messages), key=lambda each: each["role"])]
        has_turns = any(run[0]["role"] == "assistant" for run in runs)
        while runs and not any(each.get("is_trained") for each in runs[-1]):
            runs.pop()
        spans, before, continues = list[Span](), prompt, False
        for (message, *others), replies in zip(runs[::2], [*runs[1::2], []], strict=False):
            if message["role"] != "assistant" or others:
                raise UnusableQuestion("turns that do not alternate with the assistant's")
            text = self._turn(message, before, continues=continues)
            # Sampling pauses at the end of a block of code, whose output then stands inside the same message.
            turn = self._reader.read(block := self._without_closer(text).rstrip())
            continues = turn.is_fenced and (replies[0]["role"] == "tool" if replies else bool(message["calls"]))
            if self._is_unfinished_thought(message["content"]) and not continues:
                raise UnusableQuestion("thinking that never ends")
            self._check_calls(message["calls"], turn)
            ids = self.encode(block if continues else text, after=before)
            spans.append(Span(ids, message["is_trained"]))
            if replies:
                spans.append(Span(self._reply(ids, replies), is_trained=False))
                before = self._format.spell(spans[-1].token_ids[-_CONTEXT:])
        if not spans:
            raise UnusableQuestion("no turn that carries loss" if has_turns else "no turn of the assistant's")
        return spans

    def encode(self, text: str, after: str) -> list[int]:
        """As a continuation, since some tokenizers put a space before the start of a text."""
        context = self._format.encode(after[-_CONTEXT:])
        joined = self._format.encode(after[-_CONTEXT:] + text)
        return joined[len(context) :] if joined[: len(context)] == context else self._format.encode(text)

    def tokens_within(self, ids: list[int], characters: int, after: str) -> int:
        """How many of the first `ids` spell at most that many characters."""
        context = self._format.encode(after[-_CONTEXT:])
        most = len(self._format.spell(context)) + characters
        return bisect_right(range(1, len(ids) + 1), most, key=lambda n: len(self._format.spell(context + ids[:n])))

    def markers_in(self, text: str) -> list[str]:
        """The control tokens, and the start of any call that is written out."""
        calls = self._reader.native.find(text, self._reader.schemas) if self._reader.native else ()
        return [*self._format.controls.found_in(text), *(text[each.start :] for each in calls)]

    def thought_and_answer(self, message: Message) -> tuple[str, str]:
        """Both without their markers, whether the thinking has a field of its own or opens the content."""
        content, thinking = message["content"], self._format.thinking
        for end in thinking.ends:
            thought, found, answer = content.partition(end)
            if found:
                thought = thought.removesuffix(thinking.closing.partition(end)[0])
                return self._without_opening(thought).strip(), answer.strip()
        return message["thinking"].strip(), self._without_opening(content).strip()

    def opening_of_working(self, prompt: str, *, is_thought: bool) -> str:
        """What the model writes before its working. A model that thinks does its working in its thinking."""
        if self._opens_thinking(prompt) or prompt.rstrip().endswith(self._format.thinking.ends):
            return ""
        if self._chat and self._chat.before_thought:
            return self._chat.before_thought
        return _gap_after(prompt) + (self._opening if is_thought else self._chat.before_answer if self._chat else "")

    def _turn(self, message: Message, before: str, *, continues: bool) -> str:
        """One of the assistant's turns, up to and with the token that closes it."""
        message = message | {"content": self._without_closer(message["content"])}
        if any(stop in message["content"] + message["thinking"] for stop in self._stops):
            raise UnusableQuestion("a turn that holds the model's stop token")
        if not (message["content"].strip() or message["calls"]):
            raise UnusableQuestion("an empty turn of the assistant's")
        if message["calls"] and not self._reader.native:
            blocks = _as_block(message["calls"])
            message = message | {"content": f"{message['content'].rstrip()}\n{blocks}".lstrip(), "calls": []}
        if continues:
            return self._by_hand(message, before)
        if self._is_unfinished_thought(message["content"]):
            opening = "" if self._opens_thinking(before) else self._opening
            return opening + self._without_opening(message["content"]).lstrip("\n")
        return self._by_template(message, before) or self._by_hand(message, before)

    def _is_unfinished_thought(self, content: str) -> bool:
        is_opened = content.lstrip().startswith(self._reader.openings_of_thinking)
        return is_opened and not any(end in content for end in self._format.thinking.ends)

    def _check_calls(self, calls: list[dict[str, Any]], turn: Turn) -> None:
        """A run must be able to read them back. Some templates write only the first, or lose the text beside one."""
        if calls and self._reader.native and [each.name for each in turn.calls] != [each["name"] for each in calls]:
            what = "several calls in one turn" if len(calls) > 1 else "a call beside text"
            raise UnusableQuestion(f"{what}, which this model's notation cannot write")

    def _by_template(self, message: Message, before: str) -> str:
        """Empty where the template would lose part of the turn, as many do with thinking, or opens it otherwise."""
        chat = self._chat
        if chat is None or self._opens_thinking(before) != self._opens_thinking(chat.after_question):
            return ""
        thought, answer = self.thought_and_answer(message)
        as_given = message["content"], message["thinking"]
        # gpt-oss has one place for what it writes before a call.
        all_as_thought = [("", f"{thought}\n\n{answer}")] if message["calls"] else []
        for content, thinking in [(answer, thought), as_given, *all_as_thought] if thought else [as_given]:
            rendered = chat.finished_turn(_for_template(content, thinking, message["calls"]))
            text = self._up_to_stop(rendered.removeprefix(chat.after_question))
            is_whole = all(part in text for part in (thought, answer, *(call["name"] for call in message["calls"])))
            reopens = self._opens_thinking(before) and text.lstrip().startswith(self._opening.strip())
            stays_open = self._opens_thinking(before) and not any(end in text for end in self._format.thinking.ends)
            if text and rendered.startswith(chat.after_question) and is_whole and not (reopens or stays_open):
                return text
        return ""

    def _by_hand(self, message: Message, before: str) -> str:
        text, thinking, is_open = message["content"], self._format.thinking, self._opens_thinking(before)
        if any(end in text for end in thinking.ends):
            text = self._without_opening(text).lstrip("\n") if is_open else text
        elif message["thinking"] or is_open:
            text = ("" if is_open else self._opening) + message["thinking"].strip() + thinking.closing + text
        text = _gap_after(before) + text
        return text + self._calls(message["calls"]) if message["calls"] else text + self._closer(text)

    def _calls(self, calls: list[dict[str, Any]]) -> str:
        """In the template's notation, with the token that closes their turn."""
        assert self._chat is not None
        rendered = self._chat.finished_turn(_for_template("", "", calls))
        header = self._format.controls.assistant_header(self._chat.after_question)
        _, text = self.thought_and_answer({"content": rendered.partition(header)[2], "thinking": ""})
        if not (text := self._up_to_stop(text)):
            raise UnusableQuestion("calls that the chat template refuses")
        return text

    def _reply(self, turn_ids: list[int], replies: list[Message]) -> list[int]:
        role, texts, text = replies[0]["role"], [each["content"] for each in replies], self._format.decode(turn_ids)
        if role == "user" and self._turn_format.renders_observations():
            return self._turn_format.after_action("\n\n".join(texts), ended_with=turn_ids[-1])
        if role != "tool":
            raise UnusableQuestion(f"a turn of the role {role!r} that the chat template cannot show there")
        if not (turn := self._reader.read(text)).calls:
            raise UnusableQuestion("a tool's result that follows no call")
        results = ["\n".join(texts)] if turn.is_fenced else texts
        return self._turn_format.after_calls(text, turn, results, ended_with=turn_ids[-1])

    def _split_at_outputs(self, messages: Sequence[Message]) -> Iterator[Message]:
        """A solution may hold its blocks' output in its own text. That is the tool's to write, and not the model's."""
        for message in messages:
            is_split = self._reader.runs_fences and message["role"] == "assistant"
            *earlier, last = _OUTPUT_BLOCK.split(message["content"]) if is_split else [message["content"]]
            if earlier and self._begins_in_thought(earlier[0], message["content"]):
                earlier[0] = self._opening + self._without_opening(earlier[0]).lstrip("\n")
            for text, output in zip(earlier[::2], earlier[1::2], strict=True):
                yield message | {"content": text, "calls": []}
                yield {"role": "tool", "content": output}
                message = message | {"thinking": ""}
            if not earlier or last.strip() or message["calls"]:
                yield message | {"content": last}

    def _begins_in_thought(self, first_part: str, content: str) -> bool:
        """A trace may lack the opening of its thinking, since the prompt of the model that wrote it held that."""
        return any(end in content and end not in first_part for end in self._format.thinking.ends)

    def _closer(self, text: str) -> str:
        """The token with which the model ends this turn."""
        native, controls = self._reader.native, self._format.controls
        after_call = native.ends if native and self._reader.read(text).calls else ()
        after_answer = controls.found_in(self._chat.after_answer[0]) if self._chat else []
        candidates = (*after_call, *after_answer, self._format.tokenizer.eos_token, *self._stops)
        return next((each for each in candidates if each in self._stops), "")

    def _without_closer(self, text: str) -> str:
        closer = next((stop for stop in self._stops if text.rstrip().endswith(stop)), None)
        return text.rstrip().removesuffix(closer) if closer else text

    def _up_to_stop(self, text: str) -> str:
        """Empty if it holds no stop token."""
        return text[: min((text.index(stop) + len(stop) for stop in self._stops if stop in text), default=0)]

    def _opens_thinking(self, before: str) -> bool:
        return before.rstrip().endswith(self._reader.openings_of_thinking)

    def _without_opening(self, text: str) -> str:
        openings = (each for each in self._reader.openings_of_thinking if text.lstrip().startswith(each))
        return text.lstrip().removeprefix(opening) if (opening := max(openings, key=len, default="")) else text

    @cached_property
    def _opening(self) -> str:
        """What opens the thinking."""
        return (self._chat.before_thought if self._chat else "") or f"{self._reader.openings_of_thinking[0]}\n"

    @cached_property
    def _stops(self) -> list[str]:
        return [each for each in self._format.summary()["stop_tokens"] if each]


def _gap_after(prompt: str) -> str:
    """A base model goes on from "Solution:" with a space."""
    return " " if prompt.endswith(":") else ""


def _for_template(content: str, thinking: str, calls: list[dict[str, Any]]) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": content}
    if thinking:
        message |= dict.fromkeys(THINKING_NAMES, thinking)
    if calls:
        message["tool_calls"] = [{"type": "function", "id": _CALL_ID, "function": call} for call in calls]
    return message


def _as_block(calls: list[dict[str, Any]]) -> str:
    """For a model without calls of its own, which runs Python and finds the other tools defined there."""

    def code(name: str, arguments: dict[str, Any]) -> str:
        if name == PYTHON and isinstance(arguments.get("code"), str):
            return arguments["code"].strip("\n")
        return f"print({name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())}))"

    return "\n".join([f"{FENCE}{PYTHON}", *(code(call["name"], call["arguments"]) for call in calls), FENCE])
