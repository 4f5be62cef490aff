"""A finished response of several turns, as rewards and people read it."""

from itertools import zip_longest
from typing import Any

from grpocli.reward.pending import Transcript
from grpocli.tools.turn_reader import Turn, TurnReader
from grpocli.trajectory import Trajectory


def read_turns(reader: TurnReader, trajectory: Trajectory) -> list[tuple[str, Turn]]:
    """Each of the model's turns so far, as text and taken apart."""
    turns: list[tuple[str, Turn]] = []
    for text in map(reader.chat_format.decode, trajectory.turns()):
        turns.append((text, reader.read(text, turns[-1][1] if turns else None)))
    return turns


def transcribe(reader: TurnReader, trajectory: Trajectory) -> Transcript:
    turns, messages = read_turns(reader, trajectory), list[dict[str, Any]]()
    for (text, turn), reply in zip_longest(turns, trajectory.replies):
        functions = [{"name": call.name, "arguments": call.arguments} for call in turn.calls if not call.problem]
        calls = {"tool_calls": [{"type": "function", "function": each} for each in functions]} if functions else {}
        messages.append({"role": "assistant", "content": text} | calls)
        for place, result in enumerate(reply.texts if reply else ()):
            name = {"name": turn.calls[place].name} if place < len(turn.calls) else {}
            messages.append({"role": reply.role, **name, "content": result})
    return Transcript(tuple(messages), _statements([turn for _, turn in turns]))


def _statements(turns: list[Turn]) -> tuple[str, ...]:
    """A response that ends within its thinking is graded as it is, as one of a single turn would be."""
    statements, is_before_end_of_thinking = [], False
    for turn in reversed(turns):
        # Thinking may go on through several blocks of code and their output.
        is_before_end_of_thinking &= turn.is_fenced
        is_thought = is_before_end_of_thinking or (turn.is_thought and turn is not turns[-1])
        statements.append("" if is_thought else turn.said)
        is_before_end_of_thinking |= turn.ends_thinking
    return tuple(reversed(statements))
