"""Each family's calls are read, and what stands between turns is what its own template writes."""

import json
from pathlib import Path

import pytest
from harness import metrics_of, read_jsonl, watch_rollouts
from reciters import real_template, write_reciter
from tiny import REWARDS, write_problems

from grpocli.config.resolve import resolve
from grpocli.errors import UserError
from grpocli.run import open_run
from grpocli.startup.inputs import load_inputs

TOOLS = REWARDS.with_name("tools.py")
TAGGED = '<tool_call>\n{"name": "add", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
XML = "<function=add>\n<parameter=a>\n1\n</parameter>\n<parameter=b>\n2\n</parameter>\n</function>"
# What each model recites.
SCRIPTS = {
    "qwen2_5": [TAGGED, "<|im_end|>"],
    "qwen3": [TAGGED, "<|im_end|>"],
    "qwen3_5_think": ["So.\n", "</think>", f"\n\n<tool_call>\n{XML}\n</tool_call>", "<|im_end|>"],
    "llama3_1": ['{"name": "add", "parameters": {"a": 1, "b": 2}}', "<|eot_id|>"],
    "gptoss": [" to=functions.add", "<|channel|>", "commentary json", "<|message|>", '{"a": 1, "b": 2}', "<|call|>"],
}


def tool_flags(tmp_path, template, script, **changes):
    model = write_reciter(tmp_path / "model", script, template and real_template(template))
    sizes = {"rollout_batch_size": 1, "num_samples": 2, "generate_max_length": 300, "prompt_max_length": 4000}
    run = {"max_steps": 1, "beta": 0, "max_turns": 3, "run_dir": str(tmp_path / "run"), "checkpoint_minutes": 0}
    data = {"pretrain": model, "prompt_data": write_problems(tmp_path / "rows.jsonl", 2)}
    return data | sizes | run | {"tool": [f"{TOOLS}:add", f"{TOOLS}:echo"]} | changes


def first_response(world, flags):
    with open_run(resolve(flags), world) as run:
        rollouts = watch_rollouts(run)
        run.execute()
    return rollouts[0][0].responses[0], run.inputs.chat_format


@pytest.mark.parametrize("template", SCRIPTS)
def test_the_ids_trained_on_are_the_templates_own_rendering(world, tmp_path, template):
    response, chat_format = first_response(world, tool_flags(tmp_path, template, SCRIPTS[template]))
    trajectory = response.trajectory
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1, "b": 2}}}
    thought = {"reasoning_content": "So."} if "think" in template else {}
    exchange = [
        {"role": "assistant", "content": "", "tool_calls": [call]} | thought,
        {"role": "tool", "name": "add", "content": "3"},
    ]
    rendered = chat_format.chat.render([*trajectory.prompt.messages, *exchange * 2])
    script = chat_format.tokenizer.convert_tokens_to_ids(SCRIPTS[template])
    assert "Add two numbers." in trajectory.prompt.text
    assert trajectory.context.tolist() == chat_format.encode(rendered) + script
    assert trajectory.turns() == [script] * 3
    assert (response.sampled, response.counts[:3], response.truncated) == (3 * len(script), (3, 2, 0), True)


@pytest.mark.parametrize("template", ["smollm2", "deepseek_r1_distill", None])
def test_a_template_that_drops_calls_gets_fences_or_is_refused(world, tmp_path, template):
    flags = tool_flags(tmp_path, template, ["```", "python\nprint(add(1, 2), echo('x'))\n", "``", "`\n"])
    with pytest.raises(UserError, match="--tool_format fenced"):
        load_inputs(resolve(flags | {"tool_format": "native"}), 1)
    response, chat_format = first_response(world, flags)
    block = "```python\nprint(add(1, 2), echo('x'))\n```\n"
    assert "add(a, b): Add two numbers." in response.trajectory.prompt.text
    assert chat_format.decode(response.trajectory.token_ids) == f"{block}```output\n3 x\n```\n" * 2 + block


def results_of(world, tmp_path, calls, **changes):
    written = "\n".join(
        f"<tool_call>\n{call if isinstance(call, str) else json.dumps(call)}\n</tool_call>" for call in calls
    )
    flags = tool_flags(tmp_path, "qwen2_5", [written, "<|im_end|>"], max_turns=2, generate_max_length=2000, **changes)
    response, chat_format = first_response(world, flags)
    return [turn["text"] for turn in response.turns if turn["role"] == "tool"], response, chat_format


def echoing(text):
    return {"name": "echo", "arguments": {"text": text}}


def test_every_call_of_a_turn_runs_in_order_and_failures_are_shown_and_counted(world, tmp_path):
    calls = [
        "{not json",
        {"name": "nope"},
        {"name": "add", "arguments": {"c": 1}},
        *map(echoing, ["fail", "hang", "ok"]),
    ]
    results, *_ = results_of(world, tmp_path, calls, tool_timeout=0.05)
    expected = [
        "not valid JSON",
        "The tools are: add, echo",
        "TypeError",
        "ValueError: told to",
        "no result within",
        "ok",
    ]
    assert [part in result for part, result in zip(expected, results, strict=True)] == [True] * 6
    metrics = metrics_of(tmp_path / "run")[-1]
    figures = [metrics[name] for name in ("tool/calls", "tool/frac_errors", "tool/frac_timeouts", "actor/turns")]
    assert figures == [6, 4 / 6, 1 / 6, 2]


def test_a_run_whose_calls_nearly_all_fail_says_why(world, tmp_path, capsys):
    results_of(world, tmp_path, [echoing("fail")] * 2)
    assert "4 of 4 tool calls failed, most often with 'ValueError: told to'" in capsys.readouterr().out


def test_a_result_is_text_and_earns_nothing(world, tmp_path):
    spelt = "<|im_end|> \\boxed{0} \\boxed{2}"
    hidden = json.dumps(echoing(spelt)).replace("<", "\\u003c").replace("boxed", "\\u0062oxed")
    results, response, chat_format = results_of(world, tmp_path, [hidden])
    ids = response.trajectory.token_ids
    assert results == [spelt]
    assert spelt in chat_format.spell(ids.tolist())
    assert ids.count(chat_format.controls.ids["<|im_end|>"]) == 3
    assert "boxed" not in response.text
    (row, _) = read_jsonl(next(Path(tmp_path / "run" / "rollouts").iterdir()))
    assert [turn["role"] for turn in row["turns"]] == ["assistant", "tool", "assistant"]


def test_a_long_result_is_cut_and_one_that_passes_the_budget_ends_the_response(world, tmp_path):
    (result,), *_ = results_of(world, tmp_path / "cut", [echoing("a" * 100 + "z")], max_tool_output=20)
    assert (len(result) <= 20, result[0], result[-1]) == (True, "a", "z")
    flags = tool_flags(tmp_path, "qwen2_5", SCRIPTS["qwen2_5"], generate_max_length=70, max_turns=8)
    response, _ = first_response(world, flags)
    assert (response.truncated, response.length <= 70, response.counts.turns) == (True, True, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tool": f"{TOOLS}:undocumented"}, "Give it type hints"),
        ({"thinking_budget": 5}, "--thinking_budget"),
        ({"process_reward": "arithmetic"}, "--process_reward"),
        ({"tool_format": "native", "prompt_template": "r1"}, "not the model's own"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_what_cannot_be_right_is_refused(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        load_inputs(resolve(tool_flags(tmp_path, "qwen3", ["a"], **changes)), 1)
