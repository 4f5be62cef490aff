"""`--preset sft`: make each problem's solution into a finished response, behind the prompt that RL would give it."""

import json
import re
from dataclasses import replace
from functools import lru_cache
from typing import Any

from grpocli.answers.extraction import FORMATS
from grpocli.config.config import Config
from grpocli.model.vision.processor import PictureProcessor
from grpocli.pictures import MARK
from grpocli.prompts.chat_format import ChatFormat
from grpocli.prompts.encoder import PromptEncoder
from grpocli.prompts.instructions import formats_asked_for
from grpocli.prompts.picture_marks import with_parts_as_text
from grpocli.prompts.problem import Problem
from grpocli.prompts.solutions import Message, from_json, read_turns, without_nulls
from grpocli.prompts.turns import Question, UnusableQuestion, as_messages, question_text
from grpocli.records import Prompt
from grpocli.solutions.writing import Writer
from grpocli.tools.turn_format import TurnFormat, choose_turn_format
from grpocli.trajectory import Status, Trajectory

_CLOSING_HASHES = re.compile(r"^#### *(?P<answer>.+)\Z", re.MULTILINE)  # the last line of GSM8K's solutions


class Demonstrations:
    """Makes the response that the data gives for a problem. Raises UnusableQuestion where it cannot.

    `run_format` is that of the run's own tools or environment. Without one, each row's tools are those it declares.
    """

    def __init__(
        self, config: Config, chat_format: ChatFormat, run_format: TurnFormat | None, pictures: PictureProcessor
    ) -> None:
        self._pictures = pictures
        self._config, self.chat_format, self._run_format = config, chat_format, run_format
        self._notation = lru_cache(64)(self._make_notation)

    def of(self, problem: Problem, prompt: Prompt) -> Trajectory:
        if problem.solution is None:
            raise UnusableQuestion("no solution")
        question, messages = _split_at_first_turn(problem)
        declared = [] if self._run_format else _declared_tools(problem.solution.tools)
        called = [] if self._run_format or declared else _called_tools(messages)
        writer, encoder = self._notation(json.dumps(declared or called), bool(declared))
        is_one_question = question is problem.question  # the answer of a longer conversation is not in its first turn
        if declared or not is_one_question:
            is_asked = is_one_question and problem.takes_instruction and problem.task.relies_on_grader
            if not isinstance(question, str):
                question = [{"role": each["role"], "content": each["content"]} for each in question]
            if question_text(question).count(MARK) != len(problem.pictures):
                raise UnusableQuestion("a picture after the assistant's first turn")
            answer_format = problem.task.answer_format if is_asked else None
            text, _ = encoder.render(question, answer_format, has_pictures=bool(problem.pictures))
            prompt = replace(prompt, text=text, input=encoder.encode(text, problem.pictures))
        if problem.solution.is_text:
            messages = [messages[0] | {"content": _restated(messages[0]["content"], prompt)}]
        spans = writer.spans(messages, prompt.text)
        first = next(at for at, span in enumerate(spans) if span.is_trained)
        if context := [token for span in spans[:first] for token in span.token_ids]:
            prompt = self._continued(prompt, context)
        trajectory = Trajectory(prompt, status=Status.DONE, stopped=True, is_given=True)
        for span in spans[first:]:
            (trajectory.give if span.is_trained else trajectory.insert)(span.token_ids)
        return trajectory

    def _continued(self, prompt: Prompt, token_ids: list[int]) -> Prompt:
        """A response begins with a token that carries loss, so any turns before that join the prompt."""
        text = prompt.text + self.chat_format.spell(token_ids)
        return replace(prompt, text=text, input=prompt.input.followed_by(token_ids))

    def _make_notation(self, schemas_as_json: str, are_shown: bool) -> tuple[Writer, PromptEncoder]:
        schemas = {schema["name"]: schema for schema in json.loads(schemas_as_json)}
        turn_format = self._run_format or choose_turn_format(self._config, self.chat_format, schemas)
        chat_format = turn_format.chat_format if are_shown else self.chat_format
        return Writer(turn_format), PromptEncoder(self._config, chat_format, self._pictures)


def _split_at_first_turn(problem: Problem) -> tuple[Question, list[Message]]:
    """Of one whole conversation, every turn of the assistant's is trained on, so the prompt ends before the first."""
    assert problem.solution is not None
    earlier = problem.solution.history
    history = read_turns([with_parts_as_text(each) for each in earlier] if problem.pictures else earlier)
    messages = read_turns(problem.solution.turns)
    asked = as_messages(problem.question)  # it may have gained a system message, or options
    # A question in a column of its own may show less than its conversation. With a gold it stays as RL would ask it.
    lacks_context = _count_of_turns(history) > 1 or (_has_system(history) and not _has_system(asked))
    if _count_of_turns(asked) == 1 and lacks_context and not problem.gold_is_value:
        history = asked = _in_its_conversation(asked, history)
    elif _count_of_turns(asked) == 1:
        return problem.question, messages
    roles = [each["role"] for each in history]
    after_user = roles.index("user") if "user" in roles else len(roles)  # a greeting before that belongs to the prompt
    if "assistant" not in roles[after_user:]:
        return asked, messages
    first = roles.index("assistant", after_user)
    turns = [at for at, each in enumerate(asked) if each["role"] == "assistant"]
    return asked[: turns[roles[:first].count("assistant")]], [*history[first:-1], asked[-1], *messages]


def _count_of_turns(messages: list[Message]) -> int:
    return sum(each["role"] in ("user", "assistant") for each in messages)


def _has_system(messages: list[Message]) -> bool:
    return any(each["role"] == "system" for each in messages)


def _in_its_conversation(asked: list[Message], history: list[Message]) -> list[Message]:
    """What flags have added to the question stays: a system message, or an instruction."""
    earlier = [each for each in history[:-1] if each["role"] != "system" or not _has_system(asked)]
    is_the_question = history[-1]["content"].strip() in asked[-1]["content"]
    return [*asked[:-1], *earlier, asked[-1] if is_the_question else history[-1]]


def _declared_tools(cell: Any) -> list[dict[str, Any]]:
    tools = without_nulls(from_json(cell)) or []
    entries = [from_json(each) for each in tools] if isinstance(tools, list) else [None]
    schemas = [each.get("function", each) if isinstance(each, dict) else None for each in entries]
    if not all(isinstance(each, dict) and isinstance(each.get("name"), str) for each in schemas):
        raise UnusableQuestion("tools that are no list of JSON schemas")
    return [_completed(each) for each in schemas if each]


def _called_tools(messages: list[Message]) -> list[dict[str, Any]]:
    """The prompt does not show these. They only choose the notation for calls."""
    return [_completed({"name": call["name"]}) for each in messages for call in each.get("calls", ())]


def _completed(schema: dict[str, Any]) -> dict[str, Any]:
    parameters = schema.get("parameters", {"type": "object"})
    if not isinstance(parameters, dict):
        raise UnusableQuestion("a tool whose parameters are no JSON schema")
    complete = parameters | {"properties": parameters.get("properties", {})}
    return schema | {"description": schema.get("description", ""), "parameters": complete}


def _restated(solution: str, prompt: Prompt) -> str:
    """A closing `#### 72` in the answer format that the prompt asks for, since RL would reward no other."""
    answer_format, closing = prompt.task.answer_format, _CLOSING_HASHES.search(solution)
    if not closing or answer_format == "hashes" or answer_format not in formats_asked_for(prompt.text):
        return solution
    if FORMATS[answer_format].read(solution) is not None:
        return solution
    return solution[: closing.start()] + FORMATS[answer_format].template % closing["answer"]
