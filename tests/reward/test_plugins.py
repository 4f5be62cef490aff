"""Other people's reward functions, as they are."""

import json
import sys
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from harness import metrics_of, read_jsonl, train
from scoring import score_all
from tiny import REWARDS, make_prompt, spelling, write_problems

from grpocli.errors import RunError, UserError
from grpocli.inference.decoding.picking import Picker
from grpocli.reward.examples.format import one_box
from grpocli.reward.scorer import Scorer
from grpocli.run import Run

PLUGINS = """
import asyncio, signal, threading, time

seen = []
started = threading.Event()

async def slow_async(completions, **_):
    started.set()
    return [1.0] * len(completions)

# These return only once 64 responses are being graded at the same time.
in_groups, one_by_one, on_threads = asyncio.Barrier(8), asyncio.Barrier(64), threading.Barrier(64, timeout=60)

async def meets_groups(completions, **_):
    await asyncio.wait_for(in_groups.wait(), 60)
    return [1.0] * len(completions)

async def meets_responses(data_source, solution_str, ground_truth, extra_info=None):
    await asyncio.wait_for(one_by_one.wait(), 60)
    return 1.0

def meets_threads(data_source, solution_str, ground_truth, extra_info=None):
    on_threads.wait()
    return {"score": 1.0, "other": "text"}

def sets_an_alarm(solution_str, **_):
    signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
    time.sleep(0.03)
    return 1

def records(**arguments):
    seen.append((threading.current_thread(), arguments))
    return [float(len(text)) for text in arguments["completions"]]

def progress(completions, **rest):
    state = rest["trainer_state"]
    return [state.global_step / state.max_steps] * len(completions)

def verl(data_source, solution_str, ground_truth, extra_info):
    seen.append((data_source, ground_truth, extra_info))
    return len(solution_str)

def turns(prompts, completions, **_):
    seen.append(prompts[0])
    return [len(each[0]["content"]) for each in completions]

def needs_level(completions, level):
    return level

def positional(completions, /):
    return []

def nearly(completions):
    return [0.9] * len(completions)

async def exits(completions):
    raise SystemExit

class Stateful:
    async def __call__(self, completions, **_):
        return [2.0] * len(completions)

instance = Stateful()
"""


@pytest.fixture
def plugins(tmp_path, monkeypatch):
    """The module `my_rewards.plugins`, in the current folder."""
    (tmp_path / "my_rewards").mkdir()
    (tmp_path / "my_rewards" / "plugins.py").write_text(PLUGINS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield "my_rewards.plugins"
    for name in ("my_rewards", "my_rewards.plugins"):
        sys.modules.pop(name, None)


def scores(*specs, texts=("\\boxed{4}",), answers=("4",), **flags):
    """In groups of 8."""
    prompts = [replace(make_prompt(key, answers=answers), columns={"answer": "4"}) for key in range(len(texts))]
    return score_all([spelling(text, prompts[at // 8]) for at, text in enumerate(texts)], reward_fn=specs, **flags)


def test_calls_that_wait_overlap(plugins):
    names = ["meets_groups", "meets_responses", "meets_threads", "instance", "instance"]
    found = scores(*(f"{plugins}:{name}" for name in names), texts=["a"] * 64)
    assert {each.reward for each in found} == {7.0}
    assert list(found[0].rewards) == [*names[:-1], "instance_2"]


def test_a_function_that_sets_alarms_stays_on_the_main_thread(plugins):
    assert [each.reward for each in scores(f"{plugins}:sets_an_alarm", texts=["a"] * 3)] == [1] * 3


def test_a_slow_reward_starts_while_generation_goes_on(world, flags, plugins, monkeypatch):
    during, whole_groups, extend, start_group = [], [], Picker.extend, Scorer.start_group

    def watching(*arguments):
        during.append(sys.modules[plugins].started.wait(120 if whole_groups else 0))
        return extend(*arguments)

    def noting(*arguments):
        whole_groups.append(start_group(*arguments))

    monkeypatch.setattr(Scorer, "start_group", noting)
    monkeypatch.setattr(Picker, "extend", watching)
    train(world, flags, reward_fn=f"{plugins}:slow_async", generate_max_length=64, max_steps=1)
    assert (during[0], during[-1]) == (False, True)


def test_a_plain_plugin_gets_one_call_on_the_main_thread_with_all_that_trl_passes(world, flags, plugins):
    train(world, flags, reward_fn=f"{plugins}:records", max_steps=1)
    ((thread, arguments),) = sys.modules[plugins].seen
    assert thread is threading.main_thread()
    assert arguments.pop("trainer_state").max_steps == 1
    assert all(callable(arguments.pop(name)) for name in ("log_metric", "log_extra"))
    assert {name: len(values) for name, values in arguments.items()} == dict.fromkeys(
        ["answer", "problem", "completion_ids", "prompts", "completions"], 16
    )


def test_each_function_is_logged_and_dumped_by_name(world, flags, plugins):
    train(world, flags, reward_fn=["math", f"{plugins}:progress@2", f"{REWARDS}:sevens"])
    assert [each["reward/progress/mean"] for each in metrics_of(flags["run_dir"])] == [0, 0.5]
    for row in read_jsonl(Path(flags["run_dir"]) / "rollouts" / "step_00002.jsonl"):
        assert row["reward"] == pytest.approx(row["rewards"]["math"] + 1 + row["rewards"]["sevens"])


def test_verls_rows_reach_verls_function_and_conversations_reach_trls(world, flags, plugins, tmp_path):
    prompt = [{"role": "system", "content": "a"}, {"role": "user", "content": "1+1="}]
    row = {"data_source": "sums", "prompt": prompt, "reward_model": {"ground_truth": "2"}, "extra_info": {"n": 1}}
    Path(flags["prompt_data"]).write_text((json.dumps(row) + "\n") * 4)
    train(world, flags, reward_fn=[f"{plugins}:verl", f"{plugins}:turns"], reward_inputs="messages", max_steps=1)
    extra_info = {"n": 1, "num_turns": 2, "rollout_reward_scores": {}}
    assert sys.modules[plugins].seen == [*[("sums", "2", extra_info)] * 16, prompt]
    with pytest.raises(RunError, match="--reward_inputs messages"):
        scores(f"{plugins}:turns")


@pytest.mark.slow
def test_trls_own_rewards_train(world, flags, monkeypatch):
    rows = [{"problem": f"{n}+1=", "solution": "$2$"} for n in range(4)]
    Path(flags["prompt_data"]).write_text("".join(json.dumps(row) + "\n" for row in rows))
    texts = ["\\boxed{2}", "<think>a</think>\\boxed{3}"]
    monkeypatch.setattr("grpocli.prompts.chat_format.ChatFormat.decode", lambda _, ids: texts[ids[0] % 2])
    flags |= {"reward_fn": ["trl.rewards:accuracy_reward", "trl.rewards:think_format_reward@0.5"], "max_steps": 1}
    with pytest.raises(UserError, match="--reward_inputs messages"):
        train(world, flags)
    train(world, flags, reward_inputs="messages")
    found = {
        row["response"]: row["reward"] for row in read_jsonl(Path(flags["run_dir"]) / "rollouts" / "step_00001.jsonl")
    }
    assert found == dict(zip(texts, (1, 0.5), strict=True))
    assert metrics_of(flags["run_dir"])[0]["train/policy_grad_norm"] > 0


def test_signatures_and_columns_are_checked_before_a_model_loads(world, flags, plugins, tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "__init__", lambda *_: pytest.fail("weights were about to load"))
    with pytest.raises(UserError, match="by position only"):
        train(world, flags, reward_fn=f"{plugins}:positional")
    with pytest.raises(UserError, match="needs 'level', and the training data has no such column"):
        train(world, flags, reward_fn=f"{plugins}:needs_level")
    Path(flags["prompt_data"]).write_text('{"problem": "1", "level": 2}\n' * 4)
    with pytest.raises(UserError, match="needs 'level', and the benchmark held, which evaluation"):
        train(world, flags, reward_fn=f"{plugins}:needs_level", eval_data=write_problems(tmp_path / "held.jsonl", 2))


def test_an_async_reward_that_exits_is_an_error_that_names_it(plugins):
    with pytest.raises(RunError, match="plugins:exits raised SystemExit"):
        scores(f"{plugins}:exits")


def test_accuracy_does_not_follow_the_summed_reward(plugins):
    def correct(*specs, **flags):
        return [each.reason == "correct" for each in scores(*specs, texts=["\\boxed{4}", "\\boxed{5}"], **flags)]

    both = (f"{plugins}:nearly", "grpocli.reward.examples.format:one_box")
    assert correct(*both) == correct(both[0]) == [True, False]
    assert correct(both[0], accuracy_from="nearly") == correct(*both, answers=()) == [True, True]
    assert correct(both[0], answers=()) == [False, False]
    assert [each.reward for each in scores("math", both[0], texts=["\\boxed{5}"], accuracy_from="nearly")] == [0.9]


def test_one_box_pays_for_exactly_one_closed_box():
    texts = [
        "\\boxed{\\frac{1}{2}}",
        "\\boxed{\\frac{1}{2}",
        "\\boxed{1} \\boxed{1}",
        "1",
        "\\boxed{1}</think>\\boxed{2}",
    ]
    assert one_box(texts) == [1, 0, 0, 0, 1]
