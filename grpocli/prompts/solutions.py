"""Find each row's worked solution: in a column of text or messages, or in the conversation that asks the question."""

import json
import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from grpocli.config.config import Config
from grpocli.prompts.columns import ColumnPath, ColumnSpec, Row, cell, fold
from grpocli.prompts.spellings import in_one_spelling
from grpocli.prompts.turns import UnusableQuestion, is_turn, with_role_and_content

Message = dict[str, Any]  # a role and a content of text, and for the assistant `thinking`, `calls` and `is_trained`

# In order of preference.
SOLUTION_NAMES = (
    *("solution", "worked_solution", "completion", "response", "output", "generation", "rationale"),
    *("messages", "conversations", "conversation", "extra_info.solution"),
)
_ANSWER_NAMES = ("answer", "extra_info.answer")  # GSM8K keeps its solutions here, and most data sets a bare answer
THINKING_NAMES = ("reasoning_content", "reasoning", "thinking")
TURNS_AS_JSON = re.compile(r'\s*\[\s*\{.*"(?:role|from)"', re.DOTALL)
_MARKED_ANSWER = re.compile(r"####|\\boxed")
# The fields with which OpenAI, LLaMA-Factory, ms-swift, Axolotl and slime keep a turn out of the loss.
_WEIGHT_NAMES = ("weight", "loss_weight", "loss", "train", "training", "step_loss_mask")


class Use(Enum):
    """What a run does with the solutions of its training rows."""

    NONE = auto()
    HINTS = auto()
    HINTS_WITH_TOOLS = auto()
    IMITATION = auto()

    @classmethod
    def of(cls, config: Config) -> "Use":
        if config.objective.imitates:
            return cls.IMITATION
        if config.rollout.hints:
            return cls.HINTS_WITH_TOOLS if config.tools.tool else cls.HINTS
        return cls.NONE

    @property
    def takes_tools(self) -> bool:
        """Whether a row may declare tools: the model is shown either those or the run's own."""
        return self in (Use.HINTS_WITH_TOOLS, Use.IMITATION)


class Solution(NamedTuple):
    """A row's solution, as its cells have it. Only a run that uses it takes it apart, with `read_turns`."""

    turns: Sequence[Any]  # all that follows the question, from the assistant's first turn on
    history: Sequence[Any] = ()  # the turns before those, where one conversation holds both
    tools: Any = None  # the schemas that the row declares
    is_text: bool = False  # it came as plain text, and not as messages


class SolutionReader:
    """Reads one source's solutions. `examples` are its first rows, and `given` is --solution_key."""

    def __init__(
        self, given: str | None, examples: Sequence[Row], source: str, question: ColumnPath, answer: ColumnPath | None
    ) -> None:
        def find(*names: str) -> list[ColumnPath]:
            paths = (ColumnSpec(advice="", given=None, usual=(name,)).find(examples, source) for name in names)
            return [path for path in paths if path]

        # Of several sources, some may lack the column. Their rows then have no solution.
        self._paths = find(fold(given)) if given else [question, *find(*SOLUTION_NAMES)]
        self._answers = [] if given else find(*_ANSWER_NAMES)
        self._question, self._answer = question, answer

    def read(self, row: Row) -> Solution | None:
        # A column named solution may hold only the gold. Any other solution is then the better one.
        is_bare = self._answer in self._paths and not _is_worked(_as_text(cell(row, self._answer or ())))
        for path in sorted(self._paths, key=lambda each: is_bare and each == self._answer):
            turns = _as_turns(value := cell(row, path))
            if turns is None and path != self._question and (text := _as_text(value)):
                return _from_text(text, row)
            if turns and (solution := self._from_turns(turns, row, is_question=path == self._question)):
                return solution
        worked = (text for path in self._answers if _is_worked(text := _as_text(cell(row, path))))
        return next((_from_text(text, row) for text in worked), None)

    def _from_turns(self, turns: list[Any], row: Row, *, is_question: bool) -> Solution | None:
        question = cell(row, self._question)
        asked = None if is_question else _as_turns(question)
        if is_question:
            start = _start_of_solution(turns)
        elif turns[0]["role"] == "assistant":  # as in a column of completions
            start = 0
        else:
            start = _start_of_solution(turns, _last_words(asked) if asked else _as_text(question))
        # A question of several messages has a history of its own.
        history = turns[:start] if asked is None or len(asked) == 1 else ()
        return Solution(turns[start:], history, _tools_of(row)) if start < len(turns) else None


def _tools_of(row: Row) -> Any:
    return row.get("tools") or row.get("functions")


def _from_text(text: str, row: Row) -> Solution:
    return Solution([{"role": "assistant", "content": text}], tools=_tools_of(row), is_text=True)


def _as_text(value: Any) -> str:
    """Of a list of solutions, the first."""
    value = value[0] if isinstance(value, list) and value else value
    return value.replace("\r\n", "\n").strip() if isinstance(value, str) else ""


def _is_worked(text: str) -> bool:
    found = _MARKED_ANSWER.search(text)
    return found is not None and any(character.isalnum() for character in text[: found.start()])


def _as_turns(value: Any) -> list[Any] | None:
    if isinstance(value, str) and TURNS_AS_JSON.match(value):
        try:
            value = json.loads(value)
        except ValueError:
            return None  # it only looks like messages, and so is text
    value = [value] if is_turn(value) else value
    if isinstance(value, list) and value and all(map(is_turn, value)):
        return in_one_spelling([with_role_and_content(turn) for turn in value])
    return None


def _start_of_solution(turns: Sequence[Any], question: str = "") -> int:
    """After the user's turn that asks the question, or else the last."""
    roles = [turn["role"] for turn in turns]
    users = [at for at, role in enumerate(roles) if role == "user"]
    wanted = " ".join(question.split())
    said = {at: _last_words([turns[at]]) for at in users if wanted}
    asking = [at for at in said if said[at] == wanted] or [at for at in said if wanted in said[at]]
    after_user = asking[0] + 1 if asking else users[-1] + 1 if users else 0
    return roles.index("assistant", after_user) if "assistant" in roles[after_user:] else len(turns)


def _last_words(turns: Sequence[Any]) -> str:
    """The text of the user's last turn, with single spaces."""
    content = next((turn.get("content") for turn in reversed(turns) if turn["role"] == "user"), None)
    parts = content if isinstance(content, list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return " ".join(word for text in texts if isinstance(text, str) for word in text.split())


def without_tool_use(turns: Any, use: Use) -> Any:
    """The question's cell, less the calls and results that are part of what this run takes as the solution."""
    if use is Use.NONE or not (isinstance(turns, list) and turns and all(map(is_turn, turns))):
        return turns
    turns = in_one_spelling(turns)
    start = 0 if use is Use.IMITATION else _start_of_solution(turns)
    rest = [turn for turn in turns[start:] if turn["role"] != "tool"]
    return turns[:start] + [turn | {"content": turn.get("content") or "", "tool_calls": None} for turn in rest]


def states_an_answer(text: Any) -> bool:
    """Whether a closing turn marks a final answer. Any other, such as a greeting, is no gold."""
    return not isinstance(text, str) or _MARKED_ANSWER.search(text) is not None


def read_turns(turns: Sequence[Any]) -> list[Message]:
    """In one spelling. Raises UnusableQuestion for what no model can be given."""
    messages = []
    for turn in turns:
        message = {"role": turn["role"], "content": _content(turn.get("content"))}
        if turn["role"] == "assistant":
            message["thinking"] = next(
                (turn[name] for name in THINKING_NAMES if isinstance(turn.get(name), str) and turn[name]), ""
            )
            message["calls"] = _calls(turn.get("tool_calls"))
            message["is_trained"] = _is_trained(turn)
        messages.append(message)
    return messages


def from_json(value: Any) -> Any:
    """Tables hold nested cells as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.strip() or "null")
    except ValueError:
        raise UnusableQuestion("tools or calls that are not valid JSON") from None


def without_nulls(value: Any) -> Any:
    """Arrow and Parquet give each object the keys of all the others in its column, with null values."""
    if isinstance(value, dict):
        return {key: without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [without_nulls(each) for each in value] if isinstance(value, list) else value


def _content(content: Any) -> str:
    if isinstance(content, list):
        parts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if not all(isinstance(part, str) for part in parts):
            raise UnusableQuestion("a message with a part that is not text")
        return "\n".join(map(str, parts))
    return "" if content is None else content if isinstance(content, str) else json.dumps(content)


def _is_trained(turn: Message) -> bool:
    weights = [turn[name] for name in _WEIGHT_NAMES if turn.get(name) is not None]
    if any(weight not in (0, 1) for weight in weights):
        raise UnusableQuestion("a turn whose weight in the loss is neither 0 nor 1")
    return all(weights)


def _calls(value: Any) -> list[dict[str, Any]]:
    """One call or a list of them, either of which may be JSON text."""
    value = from_json(value) or []
    return [call for each in value for call in _calls(each)] if isinstance(value, list) else [_call(value)]


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UnusableQuestion("a call without a name")
    given = function.get("arguments") or function.get("parameters") or function.get("input")
    arguments = from_json(without_nulls(given)) or {}
    if not isinstance(arguments, dict):
        raise UnusableQuestion("a call whose arguments are no object")
    return {"name": function["name"], "arguments": arguments}
