"""What a reward function is given, where it runs, and what becomes of what it returns and logs."""

import json
import threading
import zlib
from dataclasses import replace
from pathlib import Path

import pytest
from harness import compare_with_naive, make_learner, metrics_of, read_jsonl, train
from scoring import rewards_and_task, score_all
from tiny import REWARDS, make_groups, make_prompt, make_response, spelling, write_problems

from grpocli.answers.golds import UnusableGold, gold_answers
from grpocli.config.sections import ObjectiveConfig, RewardConfig
from grpocli.errors import RunError, UserError
from grpocli.objective.plugins import enter_plugins
from grpocli.reward.arguments import ground_truth
from grpocli.reward.notes import reward_warnings
from grpocli.reward.plugins import Plugin
from grpocli.rollout.labels import Label, Labeller
from grpocli.trajectory import Group
from grpocli.user_code import load_function

ONE_BOX = "grpocli.reward.examples.format:one_box"
PROMPT = replace(make_prompt(0, answers=("4",)), question="2+2?", columns={"answer": "4", "gold": 4, "level": 1})


@pytest.fixture
def plugin(tmp_path):
    """`plugin(source)` is the spec of the function `f` in that source."""

    def write(source):
        path = tmp_path / f"plugin_{zlib.crc32(source.encode())}.py"
        path.write_text(f"import asyncio, math, signal, threading, time, torch\nseen = []\n{source}\n")
        return f"{path}:f"

    return write


def seen_by(spec):
    return load_function("", spec)[0].__globals__["seen"]


def scores(*specs, texts=("a", "bb"), prompt=PROMPT, truncated=False, **flags):
    trajectories = [spelling(text, prompt, truncated=truncated) for text in texts]
    return score_all(trajectories, thinking_ends=("[/THINK]",), reward_fn=specs, **flags)


def rewards(*specs, **options):
    return [each.reward for each in scores(*specs, **options)]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("1+1=2 #### 2", "2"),
        ("So it is $\\boxed{\\frac12}$.", "\\frac12"),
        (["\\boxed{1}", "\\boxed{one}"], ["1", "one"]),
        # These hold nothing but the gold, or no gold that the grader can read.
        (7, 7),
        (["a", "b"], ["a", "b"]),
        ('["a", "b"]', '["a", "b"]'),
        ("[1, 2]", "[1, 2]"),
        ({"tests": [1]}, {"tests": [1]}),
    ],
)
def test_ground_truth_is_the_gold_that_the_run_uses(cell, expected):
    try:
        golds = gold_answers(cell)
    except UnusableGold:
        golds = ()
    assert ground_truth(replace(make_prompt(0, answers=golds), columns={"answer": "other"}, gold_cell=cell)) == expected


def test_each_style_gets_its_arguments_and_its_logs_are_kept(world, flags, plugin, tmp_path):
    rows = [{"problem": f"{n}+1=", "answer": "a worked solution", "gold": "x #### 2"} for n in range(4)]
    Path(flags["prompt_data"]).write_text("".join(json.dumps(row) + "\n" for row in rows))
    sources = [
        """
def helper(completions, log_extra, **_):
    log_extra("length", torch.tensor([len(each) for each in completions]))

async def f(completions, answer, gold, log_metric, **rest):
    helper(completions, **rest)
    log_metric("accuracy", sum(map(len, completions)) / len(completions))
    return [(raw, cell) == ("a worked solution", "x #### 2") for raw, cell in zip(answer, gold)]
""",
        """
def f(data_sources, solution_strs, ground_truths, extra_infos):
    return [{"score": gold == "2", "text": text} for gold, text in zip(ground_truths, solution_strs)]
""",
        """
def f(solution_str, ground_truth, extra_info, **_):
    return (ground_truth, extra_info["num_turns"]) == ("2", 2)
""",
    ]
    held = {"eval_data": flags["prompt_data"], "eval_output_key": "gold"}
    train(world, flags, reward_fn=list(map(plugin, sources)), output_key="gold", max_steps=1, **held)
    dumped = read_jsonl(tmp_path / "run" / "rollouts" / "step_00001.jsonl")
    for row in dumped:
        assert row["reward"] == 3
        assert row["extras"] == {"f": {"length": len(row["response"])}, "f_2": {"text": row["response"]}}
    metrics = metrics_of(flags["run_dir"])[-1]
    assert metrics["reward/f/accuracy"] == pytest.approx(sum(len(row["response"]) for row in dumped) / 16)
    evaluated = json.loads((tmp_path / "run" / "eval_results" / "1_train.json").read_text())
    assert metrics["eval/train/reward_f_accuracy"] == sum(row["extras"][0]["f"]["length"] for row in evaluated) / 4


def test_a_gold_that_the_grader_cannot_read_still_comes_from_output_key(world, flags, plugin):
    row = {"problem": "1+1=", "answer": "a worked solution", "gold": {"tests": [2]}}
    Path(flags["prompt_data"]).write_text((json.dumps(row) + "\n") * 4)
    spec = plugin("def f(solution_str, ground_truth): seen.append(ground_truth); return len(solution_str)")
    train(world, flags, reward_fn=spec, output_key="gold", max_steps=1)
    assert seen_by(spec) == [row["gold"]] * 16


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return helper(rest)", 3),
        ("return [len({'trainer_state', 'log_metric', 'log_extra'} & rest.keys())] * 2", 3),
        ("return [row[0] for row in zip(*rest.values())] and [rest['level'][0]] * 2", 1),
        ("return [len([rest[name][0] for name in rest])] * 2", 5),
    ],
)
def test_the_rest_gets_all_that_trl_passes_unless_it_is_taken_for_columns(plugin, body, expected):
    helper = "def helper(given): return [sum(not isinstance(each, list) for each in given.values())] * 2"
    assert rewards(plugin(f"{helper}\ndef f(completions, **rest): {body}")) == [expected] * 2


@pytest.mark.parametrize(
    ("source", "reads"),
    [
        ("def f(completions, **rest):\n    'Ignores **rest.'\n    return completions  # not rest", False),
        ("f = lambda completions, **rest: completions", False),
        ("class F:\n    def __call__(self, completions, **rest): return completions\nf = F()", False),
        ("def f(completions, **rest): return [f'{rest}' for each in completions]", True),
        ("def f(completions, level=None): return completions", True),
        ("exec('def f(completions, **rest): return completions')", True),
    ],
)
def test_resuming_compares_the_columns_that_a_function_can_read(plugin, source, reads):
    assert Plugin.load("reward_fn", plugin(source)).reads_column("level") is reads


def test_final_text_follows_the_models_own_marker_and_a_column_keeps_its_name(plugin):
    texts = ["[THINK]\\boxed{1}[/THINK]\\boxed{2}", "[THINK]\\boxed{1}[/THINK]", "\\boxed{2}"]
    assert rewards(ONE_BOX, texts=texts) == [1, 0, 1]
    assert rewards(plugin("def f(solution_str, final_text): return len(final_text)"), texts=texts) == [9, 0, 9]
    lengths = plugin("def f(final_text): return [len(each) for each in final_text]")
    assert rewards(lengths, prompt=replace(PROMPT, columns={"final_text": "abc"})) == [3, 3]


def test_an_async_reward_gets_whole_groups_under_partial_rollouts(world, flags, plugin, tmp_path):
    spec = plugin("""
async def f(prompts, completion_ids):
    seen.append((len(prompts), len(set(prompts))))
    return [sum(ids) % 5 for ids in completion_ids]
""")
    train(world, flags, reward_fn=spec, partial_rollouts=True, generate_max_length=64, max_steps=4, learning_rate=1e-4)
    assert set(seen_by(spec)) == {(4, 1)}
    assert any(each["rollout/frac_stale_tokens"] for each in metrics_of(flags["run_dir"]))


def test_async_rewards_and_step_rewards_share_one_loop(world, flags, plugin):
    spec = plugin("""
semaphore = asyncio.Semaphore(1)

async def one(value):
    async with semaphore:
        await asyncio.sleep(0)
        return value

async def f(completions, final_text, trainer_state, steps=None):
    seen.append((asyncio.get_running_loop(), trainer_state.max_steps))
    values = [[len(step) for step in each] for each in steps] if steps else map(len, final_text)
    return await asyncio.gather(*map(one, values))
""")
    train(world, flags, reward_fn=spec, process_reward=spec)
    assert len(seen_by(spec)) == 2 * (4 + 1)
    assert [max_steps for _, max_steps in set(seen_by(spec))] == [2]


@pytest.mark.parametrize(
    "use",
    [
        "signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))",
        "set_handler(signal.SIGALRM, signal.getsignal(signal.SIGALRM))",
        "signal.alarm(0)",
        "signal.setitimer(signal.ITIMER_VIRTUAL, 0)",
    ],
)
@pytest.mark.parametrize("catches", ["ZeroDivisionError", "Exception", "BaseException"])
def test_a_verl_reward_that_waits_and_later_uses_signals_gives_its_true_values(plugin, use, catches):
    spec = plugin(f"""
from signal import signal as set_handler

def f(solution_str):
    if solution_str == "slow":
        time.sleep(0.03)
        return 1
    try:
        {use}
    except {catches}:
        return 0
    return 1 + (threading.current_thread() is threading.main_thread())
""")
    assert rewards(spec, texts=["slow", "a", "b"]) == [1, 2, 2]


@pytest.mark.slow
def test_math_verify_gives_its_true_values_inside_a_wrapper_that_hides_its_errors(plugin):
    spec = plugin("""
from math_verify import parse, verify

def f(solution_str):
    try:
        return verify(parse("$4$"), parse(solution_str))
    except Exception:
        return 0
""")
    assert rewards(spec, texts=["$4$", "$5$", "$8/2$"]) == [1, 0, 1]


@pytest.mark.parametrize("seconds", [0, 0.05])
def test_where_a_verl_reward_runs_does_not_depend_on_its_time(plugin, seconds):
    spec = plugin(f"def f(solution_str): seen.append(threading.current_thread()); time.sleep({seconds}); return 1")
    assert rewards(spec) == [1, 1]
    assert threading.main_thread() not in seen_by(spec)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("async def f(completions): raise asyncio.CancelledError", "CancelledError"),
        ("async def f(completions): asyncio.current_task().cancel(); await asyncio.sleep(1)", "CancelledError"),
        ("def f(completions): raise asyncio.CancelledError", "CancelledError"),
        ("def f(solution_str): raise asyncio.CancelledError", "CancelledError"),
        ("async def g(): raise SystemExit\nasync def f(completions): await asyncio.create_task(g())", "SystemExit"),
        ("def f(completions): return [1e308, -1e308]", "1e\\+308"),
        ("def f(completions): return [10**400, 0]", "finite number"),
        ("def f(completions): return ['1', '0']", "finite number"),
        ("def f(completions): return [torch.ones(2)] * 2", "finite number"),
        ("def f(solution_str): return {'reward': 1}", "finite number"),
        ("def f(completions, log_metric): log_metric('kind', 'long'); return [0, 0]", "'long' as the metric 'kind'"),
        ("def f(completions, log_metric): log_metric('mean', 1); return [0, 0]", "named 'mean'"),
        ("def f(completions, log_extra): log_extra('a', [1]); return [0, 0]", "1 values of 'a' for 2"),
    ],
)
def test_a_fault_in_a_reward_gets_a_message_that_names_it(plugin, source, message):
    with pytest.raises(RunError, match=rf"--reward_fn \S+\.py:f .*{message}"):
        scores(plugin(source))


def test_a_weight_cannot_overflow_a_reward():
    with pytest.raises(RunError, match=r"constant returned 0\.5, which its weight"):
        scores(f"{REWARDS}:constant@1e300")


@pytest.mark.parametrize("flag", ["advantage", "surrogate"])
@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ("{'kind': 'text'}", "'text' as the metric 'kind'"),
        ("{'kind': None}", "None as the metric 'kind'"),
        ("{3: 1.0}", "a metric named 3"),
        ("[1.0]", "as its metrics"),
        ("{'policy_grad_norm': 1.0}", "which the learner has too"),
        ("(_ for _ in ()).throw(asyncio.CancelledError)", "CancelledError"),
    ],
)
def test_a_fault_in_an_objectives_metrics_gets_a_message_that_names_it(plugin, flag, metrics, message):
    with pytest.raises(UserError, match=rf"--{flag} \S+\.py:f .*{message}"):
        enter_plugins(ObjectiveConfig(**{flag: plugin(objective(flag, metrics))}))


def objective(flag, metrics):
    kind, value = {"advantage": ("Advantage", "rewards"), "surrogate": ("Surrogate", "ratio")}[flag]
    return f"""
from grpocli.objective.{flag}s import {kind}Result

def f(inputs):
    return {kind}Result(inputs.{value}, metrics={metrics})
"""


def test_no_plugin_can_replace_a_metric_that_a_run_logs(world, flags, models, plugin):
    train(world, flags, preset="ppo", num_ppo_epochs=2, dual_clip=3, tis_c=2, max_steps=1)
    names = [name.removeprefix("train/") for name in metrics_of(flags["run_dir"])[-1] if name.startswith("train/")]
    assert "critic_loss" in names
    for name in names:
        with pytest.raises(UserError, match="which the learner has too"):
            enter_plugins(ObjectiveConfig(advantage=plugin(objective("advantage", {name: 1}))))
    both = {flag: plugin(objective(flag, {"same": 1})) for flag in ("advantage", "surrogate")}
    with pytest.raises(RunError, match="both log train/same"):
        make_learner(world, pretrain=models(), beta=0, **both)[1].train(make_groups(), step=1)


def test_an_abstention_is_in_no_baseline_or_mean(world, flags, plugin, tmp_path):
    spec = plugin("def f(completions): return [None, 1, 1, 1] * 2 + [None, 1, 1, 4] * (len(completions) // 4 - 2)")
    train(world, flags, reward_fn=spec, max_steps=1, eval_data=write_problems(tmp_path / "held.jsonl", 8, start=20))
    rows = read_jsonl(tmp_path / "run" / "rollouts" / "step_00001.jsonl")
    assert [row["advantage"] for row in rows] == [0, 0, 0, 0] * 2 + [0, -1, -1, 2] * 2
    assert [row["label"] for row in rows[::8]] == ["all_max", "outcome_variation"]
    metrics = metrics_of(flags["run_dir"])[-1]
    assert (metrics["actor/rewards"], metrics["eval/held/score"], metrics["reward/frac_error"]) == (1.5, 1, 0.25)


def test_an_abstention_is_no_signal_and_only_a_fixed_reward_scores_it():
    (unscored,) = scores(f"{REWARDS}:never_applies", texts=["a"], truncated=True, non_stop_penalty=1)
    group = Group(PROMPT, (replace(make_response(0), score=unscored), make_response(0.5), make_response(0.5)))
    assert (Labeller(None).finds_signal([group], with_critic=False), Labeller(None)(group)) == (
        False,
        Label.SILENT,
    )
    (fixed,) = scores(f"{REWARDS}:never_applies", texts=["a"], truncated=True, non_stop_fixed_reward=-1)
    assert (unscored.is_scored, fixed.is_scored, fixed.reward) == (False, True, -1)


@pytest.mark.parametrize("preset", ["ppo", "rloo"])
def test_the_gradient_with_abstentions_is_the_naive_one(world, models, preset):
    def abstaining(response):
        return replace(response, score=replace(response.score, is_scored=False))

    groups = [replace(each, responses=(abstaining(each.responses[0]), *each.responses[1:])) for each in make_groups()]
    flags = {"pretrain": models(), "ref_pretrain": models(seed=1), "preset": preset, "kl_penalty_coef": 0.1}
    assert compare_with_naive(world, groups, **flags)[0] < 1e-4


@pytest.mark.parametrize(
    ("source", "warns"),
    [
        ("def f(completions, level, **_): return level", True),
        ("def f(completions, answer): return completions", True),
        ("def f(solution_str, ground_truth, extra_info=None): return len(solution_str)", True),
        ("def f(completions, gold): return gold", False),
        ("def f(completions, **columns): return columns['answer']", False),
        ("def f(solution_str, ground_truth): return ground_truth", False),
        ("def f(rule_verdict): return rule_verdict", False),
    ],
)
def test_start_up_notices_that_no_reward_reads_the_golds(plugin, source, warns):
    def warnings(*specs, prompt=PROMPT):
        return list(reward_warnings(*rewards_and_task(RewardConfig(reward_fn=specs)), [prompt], "centred"))

    assert ["Add --reward_fn math" in each for each in warnings(plugin(source))] == [True] * warns
    assert (
        warnings("math", plugin(source))
        == warnings(plugin(source), prompt=replace(PROMPT, answers=(), gold_is_value=False))
        == []
    )


def test_start_up_names_the_rewards_that_cannot_teach_the_answer(world, flags, capsys):
    train(world, flags, reward_fn=f"{ONE_BOX}@0.1", max_steps=1)
    assert "Add --reward_fn math" in capsys.readouterr().out
    both = rewards_and_task(RewardConfig(reward_fn=("math", ONE_BOX)))
    assert "the reward of one_box is only logged" in next(reward_warnings(*both, [PROMPT], "pass_at_k"))
