"""How the calls in a turn are read, run, replayed and shown to rewards."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scoring import score_all
from talks import chat_format_of
from tiny import REWARDS

from grpocli.tools.dialects import FENCED, NATIVE, Call
from grpocli.tools.transcript import transcribe
from grpocli.tools.turn_reader import TurnReader
from grpocli.trajectory import Reply

TOOLS = REWARDS.with_name("tools.py")
SCHEMAS = {"echo": {"parameters": {"properties": {"text": {"type": "string"}}}}}
MARKERS = [
    *"<tool_call> </tool_call> <think> </think> </parameter> </function> <|start|> <|end|> <|message|>".split(),
    *("<|python_tag|>", "<|channel|>final<|message|>", " to=functions.other", "```"),
]
PIECES = [*MARKERS, *'<function=echo>|<parameter=text>|{|}|[|"name"|:|,|7|\n|python|"'.split("|")]


def tagged(name="echo", **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def xml(text):
    return f"<tool_call>\n<function=echo>\n<parameter=text>\n{text}\n</parameter>\n</function>\n</tool_call>"


def harmony(text):
    return f"<|channel|>commentary to=functions.echo <|constrain|>json<|message|>{json.dumps({'text': text})}"


def block(code):
    return f"```python\n{code}\n```"


QWEN, GPT_OSS = chat_format_of("qwen3"), chat_format_of("gptoss")
# Each notation's reader, how it writes a call of echo, and a thought that drafts such a call.
NOTATIONS = [
    (TurnReader(QWEN, SCHEMAS, NATIVE[0], True), lambda text: tagged(text=text), "<think>{} or <tool_call></think>\n"),
    (TurnReader(QWEN, SCHEMAS, NATIVE[1], True), xml, "<think>{} or <tool_call>\n<function=echo></think>\n"),
    (
        TurnReader(QWEN, SCHEMAS, NATIVE[2], True),
        lambda text: json.dumps({"name": "echo", "parameters": {"text": text}}),
        "<think>{}</think>",
    ),
    (
        TurnReader(GPT_OSS, SCHEMAS, NATIVE[3], True),
        harmony,
        "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
    ),
]


@given(st.sampled_from(NOTATIONS), st.lists(st.sampled_from(MARKERS), max_size=4).map(" x ".join), st.booleans())
def test_markers_within_an_argument_are_its_text_and_a_drafted_call_does_not_run(notation, text, thinks):
    reader, write, thought = notation
    turn = reader.read(thought.format(write("draft")) * thinks + write(text))
    assert turn.calls == [Call("echo", {"text": text})]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_no_text_makes_a_reader_raise(text):
    for reader in (*(reader for reader, *_ in NOTATIONS), TurnReader(QWEN, SCHEMAS, None, True)):
        for call in reader.read(text).calls:
            assert (type(call.name), type(call.arguments)) == (str, dict)


@pytest.mark.parametrize("piece", ["</think>", " to=a", "<tool_call><function=echo>", "```python\n", "<tool_call>{"])
def test_a_model_that_repeats_one_marker_is_read_quickly(piece):
    started = time.process_time()
    for reader, *_ in NOTATIONS:
        reader.read(piece * 4000 + "```")
    assert time.process_time() - started < 1


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("So:\n```python\nprint(1)\n```\n", "print(1)\n"),
        ("```py\nprint(1)```", "print(1)"),
        ("```python\nprint('```", None),
        ("```python\nprint('```', '</think>')\n```", "print('```', '</think>')\n"),
        ("```python\n1\n```\nIt gives\n```", None),
        ("```python\n1\n```\n```python\n2\n```", "2\n"),
    ],
)
def test_a_block_ends_at_a_fence_outside_its_strings(text, code):
    expected = [Call("python", {"code": code})] if code else []
    assert TurnReader(QWEN, {}, None, True).read(text).calls == FENCED.read(text, {}) == expected


def test_a_model_with_calls_of_its_own_has_its_python_blocks_run_too(talk):
    talking = talk("qwen3", tool="python")
    assert talking.say(f"<think>Perhaps {block('1 + 1')}") == ""
    assert talking.say(f"</think>{block('x = 6; x + 1')}") == "\n```output\n7\n```\n"
    call = tagged("python", code='x, """```python\n```"""').replace("\\n", "\n")
    opening, fence, closing = call.rpartition("```")
    assert talking.say(opening + fence) == ""
    assert "<tool_response>\n(6, " in talking.say(closing + "<|im_end|>")


@pytest.mark.parametrize("flags", [{"tool": "python", "tool_format": "native"}, {"tool": f"{TOOLS}:add"}], ids=str)
def test_blocks_are_left_alone_if_only_native_calls_or_no_python_are_asked_for(talk, flags):
    talking = talk("qwen3", **flags)
    assert (talking.reader.pauses, talking.say(block("1") + "<|im_end|>"), talking.results) == ((), None, [])


def test_a_response_that_is_carried_over_keeps_its_variables_and_calls_no_function_again(talk):
    talking = talk("smollm2", tool=f"{TOOLS}:ticket")
    talking.say(block("first = ticket()"))
    for _ in range(3):
        talking.carry_over()
        talking.trajectory.replies = tuple(Reply(*each) for each in json.loads(json.dumps(talking.trajectory.replies)))
        talking.say(block("ticket() - first"))
    assert talking.results[1:] == ["1", "2", "3"]


def test_a_stored_response_without_recorded_results_gets_its_variables_back_too(talk):
    talking = talk("smollm2", tool=f"{TOOLS}:add")
    talking.say(block("x = add(3, 4)"))
    talking.carry_over()
    talking.trajectory.replies = tuple(Reply(*each[:5]) for each in talking.trajectory.replies)
    talking.say(block("x"))
    assert talking.results[-1] == "7"


END = "<|im_end|>"
FIVE, SEVEN = "\\boxed{5}", "\\boxed{7}"


@pytest.mark.parametrize(
    ("flags", "turns", "extracted"),
    [
        ({"env": f"{TOOLS}:Parrot"}, [FIVE + END, SEVEN + END], "7"),
        ({"env": f"{TOOLS}:Parrot"}, [SEVEN + END, f"<think>{FIVE}</think>Yes.{END}"], "7"),
        ({"env": f"{TOOLS}:Parrot"}, [f"<think>{SEVEN}{END}", f"Yes.{END}"], None),
        ({"tool": "python"}, [FIVE + tagged("python", code="1") + END, SEVEN + END], "7"),
        ({"tool": "python"}, [SEVEN + tagged("python", code=f"'{FIVE}'") + END, f"Done.{END}"], "7"),
        ({"tool": "python"}, [block(f"print(r'{SEVEN}')"), f"Done.{END}"], None),
        ({"tool": "python", "max_turns": 2}, [block("1"), block(f"r'{SEVEN}'")], None),
        (
            {"tool": "python", "tool_format": "fenced"},
            ["<think>" + block("1"), SEVEN + block("2"), f"</think>{END}"],
            None,
        ),
    ],
)
def test_the_answer_is_in_the_last_turn_that_gives_one_outside_its_thinking_and_calls(talk, flags, turns, extracted):
    talking = talk("qwen3", **flags)
    for turn in turns:
        talking.say(turn)
    assert len(talking.trajectory.turns()) == len(turns)
    parts = {"transcribe": lambda trajectory: transcribe(talking.reader, trajectory)}
    (score,) = score_all([talking.trajectory], parts=parts)
    assert (score.extracted, score.reward) == (extracted, extracted == "7")


def test_a_reward_gets_the_calls_as_trl_passes_them(talk, tmp_path):
    talking, turn = talk("qwen2_5", tool=f"{TOOLS}:add"), tagged("add", a=3, b=4) + tagged("add", a=1, b=1)
    talking.say(turn + END)
    talking.say(SEVEN + END)
    (tmp_path / "own.py").write_text("def seen(completions):\n    return [{'score': 0, 'seen': completions[0]}]")
    parts = {"transcribe": lambda trajectory: transcribe(talking.reader, trajectory)}
    flags = {"reward_fn": (f"{tmp_path}/own.py:seen",), "reward_inputs": "messages"}
    (score,) = score_all([talking.trajectory], parts=parts, **flags)
    calls = [
        {"type": "function", "function": {"name": "add", "arguments": {"a": a, "b": b}}} for a, b in [(3, 4), (1, 1)]
    ]
    assert score.extras["seen"]["seen"] == [
        {"role": "assistant", "content": turn, "tool_calls": calls},
        {"role": "tool", "name": "add", "content": "7"},
        {"role": "tool", "name": "add", "content": "2"},
        {"role": "assistant", "content": SEVEN},
    ]
