"""Users' functions as tools."""

import sys
from types import SimpleNamespace

import pytest
from tiny import REWARDS

from grpocli.config.resolve import resolve
from grpocli.errors import UserError
from grpocli.tools.dialects import Call
from grpocli.tools.toolbox import Toolbox
from grpocli.user_code import load_function

TOOLS = REWARDS.with_name("tools.py")


def toolbox(spec):
    return Toolbox(resolve({"demo": True, "tool": spec}).tools)


def test_a_file_without_a_name_is_answered_with_its_functions():
    with pytest.raises(UserError, match=r"write it as file\.py:function_name\. Its functions: add, echo"):
        toolbox(str(TOOLS))


def test_verls_decorator_sets_the_name_and_the_schema_and_its_reward_is_not_shown(monkeypatch):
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
    tools.start_sandbox(1)
    assert tools.run(Call("python", {"code": "print(renamed('found'))"}), tools.session(0)).text.strip() == "found"
    tools.close()
