"""Users' functions as tools."""

import math
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace
from typing import Any, Literal

import pytest
from tiny import REWARDS

from grpocli.alarms import watch_signals
from grpocli.config.resolve import resolve
from grpocli.errors import RunError, UserError
from grpocli.sandbox.python import Outcome
from grpocli.tools import toolbox as toolbox_module
from grpocli.tools.dialects import NATIVE, Call
from grpocli.tools.main_thread import MainThread
from grpocli.tools.toolbox import WALL_SECONDS_PER_CPU_SECOND, Toolbox
from grpocli.user_code import load_function

TOOLS = REWARDS.with_name("tools.py")


def toolbox(spec, seconds=60, most_hung=1000):
    flags = {"demo": True, "tool": spec, "tool_timeout": seconds / WALL_SECONDS_PER_CPU_SECOND}
    return Toolbox(resolve(flags).tools, most_hung, MainThread())


@pytest.fixture
def offering(monkeypatch):
    """A toolbox whose one tool, `own`, is the given function of `value`."""

    def offer(function, hint=Any, **limits):
        function.__name__, function.__annotations__ = "own", {"value": hint}
        function.__doc__ = "A tool.\n\nArgs:\n    value: Anything."
        monkeypatch.setattr(toolbox_module, "load_function", lambda *_: (function, b""))
        return toolbox("own.py:own", **limits)

    return offer


def own(value):
    return Call("own", {"value": value})


def test_a_file_without_a_name_is_answered_with_its_functions():
    with pytest.raises(UserError, match=r"write it as file\.py:function_name\. Its functions: add, echo"):
        toolbox(str(TOOLS))


def test_verls_decorator_sets_the_name_and_the_schema_and_its_reward_is_not_shown(monkeypatch, any_sandbox):
    """verl needs Ray, so this stands in for its registry."""
    function, _ = load_function("", spec := f"{TOOLS}:undocumented")
    schema = {"name": "renamed", "parameters": {"properties": {"a": {"type": "string"}}}}
    entry = SimpleNamespace(fn=function, tool_schema=SimpleNamespace(model_dump=lambda **_: {"function": schema}))
    verl = SimpleNamespace(
        FUNCTION_TOOL_REGISTRY={"renamed": entry},
        normalize_function_tool_return=lambda text: (SimpleNamespace(text=text), 0.5, {}),
    )
    monkeypatch.setitem(sys.modules, "verl.tools.function_tool", verl)
    tools = toolbox(spec)
    assert tools.schemas == {"renamed": schema}
    assert tools.run(Call("renamed", {"a": "found"}), None).text == "found"
    with closing(any_sandbox.session(0, tools.functions)) as session:
        assert tools.run(Call("python", {"code": "print(renamed('found'))"}), session).text.strip() == "found"


@pytest.mark.parametrize(
    ("hint", "given", "received"),
    [
        (int, "12", 12),
        (float, 1, 1.0),
        (bool, "false", False),
        (str, 7, "7"),
        (str, "[1]", "[1]"),
        (int | str, "12", "12"),
        (list[int], "[3, '4']", [3, 4]),
        (tuple[int, int], [3, 4], (3, 4)),
        (dict[str, int] | None, "null", None),
        (Literal[1, 2], "2", 2),
    ],
)
def test_arguments_are_converted_by_their_hints(offering, hint, given, received):
    assert offering(lambda value: repr(value), hint).run(own(given), None) == Outcome(repr(received), "ok")


@pytest.mark.parametrize(
    ("hint", "given"), [(int, "twelve"), (int, 1.5), (str, [1]), (list[int], "3"), (Literal["a"], "b")]
)
def test_an_argument_that_does_not_fit_is_an_error_for_the_model_in_both_formats(offering, any_sandbox, hint, given):
    tools = offering(lambda value: pytest.fail("It was called."), hint)
    with closing(any_sandbox.session(0, tools.functions)) as session:
        native, fenced = (
            tools.run(call, session) for call in (own(given), Call("python", {"code": f"own({given!r})"}))
        )
    assert native == fenced
    assert (native.status, native.text.startswith("TypeError: The argument value does not fit. Input")) == (
        "error",
        True,
    )


@pytest.mark.parametrize(
    ("hint", "written", "received"),
    [
        (list[int] | int, "[3, 4]", [3, 4]),
        (list[int] | int, "3", 3),
        (list[str] | str, "['a']", ["a"]),
        (list[str] | str, "3", "3"),
        (int | str, "3", 3),
        (str | None, "None", None),
        (str | None, "3", "3"),
        (str, "None", "None"),
        (bool, "True", True),
        (Any, '{"a": 1}', {"a": 1}),
    ],
)
def test_an_unquoted_argument_gets_the_type_that_its_hint_allows(offering, hint, written, received):
    tools = offering(lambda value: repr(value), hint)
    text = f"<tool_call><function=own><parameter=value>\n{written}\n</parameter></function></tool_call>"
    (call,) = NATIVE[1].read(text, tools.schemas)
    assert tools.run(call, None).text == repr(received)


def test_a_native_call_takes_and_gives_any_integer(offering):
    tools, digits = offering(lambda value: value * 10, int), "1" + "0" * 5000
    (call,) = NATIVE[0].read(f'<tool_call>{{"name": "own", "arguments": {{"value": {digits}}}}}', tools.schemas)
    assert tools.run(call, None) == Outcome(digits + "0", "ok")


def statuses(tools, values):
    with ThreadPoolExecutor(len(values)) as threads:
        return set(threads.map(lambda value: tools.run(own(value), None).status, values))


def test_no_call_waits_for_another(offering):
    all_have_started = threading.Barrier(256)
    assert statuses(offering(lambda value: all_have_started.wait(30)), range(256)) == {"ok"}


def test_calls_that_hang_take_no_others_place_until_the_host_has_no_threads(offering):
    release = threading.Event()
    tools = offering(lambda value: value and release.wait(60), seconds=0.5, most_hung=131)
    assert [statuses(tools, values) for values in ([True] * 130, [False] * 4, [True])] == [
        {"timeout"},
        {"ok"},
        {"timeout"},
    ]
    with pytest.raises(RunError, match="131 calls of tools such as own have never returned"):
        tools.run(own(False), None)
    release.set()


def test_a_call_that_computes_for_ever_is_ended(offering):
    has_ended = threading.Event()

    def spin(value):
        try:
            while True:
                math.sqrt(2)
        finally:
            has_ended.set()

    assert (statuses(offering(spin, seconds=0.1), [0]), has_ended.wait(30)) == ({"timeout"}, True)


def test_an_async_call_is_not_charged_for_those_that_block_the_loop_before_it(offering):
    async def blocking(value):
        time.sleep(0.1)

    assert statuses(offering(blocking, seconds=0.5), [0] * 8) == {"ok"}


def test_a_tool_that_exits_is_an_error_in_both_formats(offering, any_sandbox):
    tools = offering(lambda value: sys.exit(value))
    with closing(any_sandbox.session(0, tools.functions)) as session:
        outcomes = {tools.run(call, session) for call in (own(3), Call("python", {"code": "own(3)"}))}
    assert outcomes == {Outcome("RuntimeError: own raised SystemExit(3)", "error")}


def test_a_tool_that_uses_signals_runs_on_the_main_thread(talk):
    talking = talk("smollm2", tool=f"{TOOLS}:alarmed")
    talking.say("```python\nalarmed(), alarmed()\n```")
    assert talking.results == ["('timed', 'timed')"]


def test_the_time_limit_holds_on_the_main_thread_too(offering):
    watch_signals()

    def spin(value):
        signal.signal(signal.SIGVTALRM, signal.getsignal(signal.SIGVTALRM))
        while True:
            math.sqrt(2)

    assert offering(spin, seconds=0.2).run(own(0), None) == Outcome(
        "TimeoutError: own gave no result within 0.2 seconds.", "timeout"
    )
