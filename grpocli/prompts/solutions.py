"""Find each row's worked solution: in a column of text or messages, or in the conversation that asks the question."""

import json
import re
from collections.abc import Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from grpocli.config.config import Config
from grpocli.prompts.columns import ColumnPath, ColumnSpec, Row, cell, fold
from grpocli.prompts.turns import UnusableQuestion, is_turn, with_role_and_content

Message = dict[str, Any]  # a role and a content of text, and for the assistant any `thinking` and `calls`

# In order of preference.
SOLUTION_NAMES = (
    *("solution", "worked_solution", "completion", "response", "output", "generation", "rationale"),
    *("messages", "conversations", "conversation", "extra_info.solution"),
)
_ANSWER_NAMES = ("answer", "extra_info.answer")  # GSM8K keeps its solutions here, and most data sets a bare answer
THINKING_NAMES = ("reasoning_content", "reasoning", "thinking")
TURNS_AS_JSON = re.compile(r'\s*\[\s*\{.*"(?:role|from)"', re.DOTALL)
_MARKED_ANSWER = re.compile(r"####|\\boxed")
_TOOL_ROLES = ("tool", "function", "ipython", "observation")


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
    history: Sequence[Any] = ()  # the question's own turns, where one conversation holds both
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
            if turns and (start := _start_of_solution(turns)) < len(turns):
                return Solution(turns[start:], turns[:start] if path == self._question else (), row.get("tools"))
        worked = (text for path in self._answers if _is_worked(text := _as_text(cell(row, path))))
        return next((_from_text(text, row) for text in worked), None)


def _from_text(text: str, row: Row) -> Solution:
    return Solution([{"role": "assistant", "content": text}], tools=row.get("tools"), is_text=True)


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
        return [with_role_and_content(turn) for turn in value]
    return None


def _start_of_solution(turns: Sequence[Any]) -> int:
    """After the user's last turn, unless the assistant opens, as it does in a column of completions."""
    roles = [turn["role"] for turn in turns]
    if roles[0] == "assistant":
        return 0
    after_user = max((at + 1 for at, role in enumerate(roles) if role == "user"), default=0)
    return roles.index("assistant", after_user) if "assistant" in roles[after_user:] else len(turns)


def without_tool_use(turns: Any, use: Use) -> Any:
    """The question's cell, less the calls and results that are part of what this run takes as the solution."""
    if use is Use.NONE or not (isinstance(turns, list) and turns and all(map(is_turn, turns))):
        return turns
    start = 0 if use is Use.IMITATION else _start_of_solution(turns)
    rest = [turn for turn in turns[start:] if turn["role"] not in _TOOL_ROLES]
    return turns[:start] + [turn | {"content": turn.get("content") or "", "tool_calls": None} for turn in rest]


def states_an_answer(text: Any) -> bool:
    """Whether a closing turn marks a final answer. Any other, such as a greeting, is no gold."""
    return not isinstance(text, str) or _MARKED_ANSWER.search(text) is not None


def read_turns(turns: Sequence[Any]) -> list[Message]:
    """In one spelling. Raises UnusableQuestion for what no model can be given."""
    messages = []
    for turn in turns:
        role = "tool" if turn["role"] in _TOOL_ROLES else turn["role"]
        message = {"role": role, "content": _content(turn.get("content"))}
        if role == "assistant":
            message["thinking"] = next(
                (turn[name] for name in THINKING_NAMES if isinstance(turn.get(name), str) and turn[name]), ""
            )
            message["calls"] = [_call(each) for each in from_json(turn.get("tool_calls")) or ()]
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


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise UnusableQuestion("a call without a name")
    arguments = from_json(without_nulls(function.get("arguments"))) or {}
    if not isinstance(arguments, dict):
        raise UnusableQuestion("a call whose arguments are no object")
    return {"name": function["name"], "arguments": arguments}
