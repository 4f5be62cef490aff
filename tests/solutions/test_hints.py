"""--hints: which tokens a hint holds, what is trained on, and which figures stay bare."""

import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import naive
import pytest
import torch
from harness import (
    TOLERANCE,
    Command,
    assert_a_kill_changes_nothing,
    assert_same_run,
    interrupt,
    metrics_of,
    on_two_ranks,
    read_jsonl,
    record_updates,
    relative_error,
    train,
    watch_rollouts,
)
from tiny import make_prompt, make_response
from worked import inputs_for, model_with, worked_rows, write_rows

from grpocli.config.resolve import resolve
from grpocli.errors import UserError
from grpocli.prompts.stream import PromptStream
from grpocli.records import Hint, Reason
from grpocli.report.advice import Advisor
from grpocli.run import open_run
from grpocli.solutions.hints import Hints
from grpocli.startup.solutions import has_worked_solutions
from grpocli.trajectory import Group

WORKING = "First 2 + 3 = 5.\nThen 5 * 4 = 20.\nSo 20 + 1 = \\boxed{21}."
ASKING = {"role": "user", "content": "What is it?"}


@pytest.fixture
def hinted(flags, tmp_path):
    data = {"prompt_data": write_rows(tmp_path / "worked.jsonl", worked_rows(8))}
    return flags | data | {"hints": True, "generate_max_length": 16}


def longest_hints(inputs):
    problems = inputs.problems
    hints = [inputs.hint_cutter.hint(problems[at], problems.prompt(at, 0), 1.0) for at in range(len(problems))]
    return [hint and inputs.chat_format.spell(list(hint.token_ids)) for hint in hints]


def test_solutions_come_from_columns_and_conversations(tmp_path):
    model, answering = model_with(tmp_path, "qwen2_5"), {"role": "assistant", "content": WORKING}
    question = {"problem": "What is it?", "answer": "21"}
    for row, flags in [
        (question | {"Solution": WORKING.replace("\n", "\r\n")}, {}),
        (question | {"completion": [answering]}, {}),
        (question | {"messages": json.dumps([ASKING, answering])}, {}),
        (question | {"solution": "21", "extra": {"steps": WORKING}}, {"solution_key": "extra.steps"}),
        ({"question": "What is it?", "answer": WORKING.replace("\\boxed{21}.", "21\n#### 21")}, {}),
        ({"messages": [ASKING, answering]}, {}),
        ({"problem": "What is it?", "solution": "21", "response": WORKING}, {}),
        ({"conversations": [{"from": "human", "value": "What is it?"}, {"from": "gpt", "value": WORKING}]}, {}),
    ]:
        inputs = inputs_for(tmp_path, model, [row], hints=True, **flags)
        assert longest_hints(inputs) == ["First 2 + 3 = 5.\nThen 5 * 4 = 20.\n"], row
    rows = [question | {"solution": WORKING}, question, question | {"solution": "It is 21.\nSurely."}]
    short = inputs_for(tmp_path, model, rows, hints=True, generate_max_length=40)
    assert longest_hints(short) == ["First 2 + 3 = 5.\n", None, None]
    choice = {"problem": "Which?", "choices": ["5", "20"], "answer": "B", "solution": WORKING}
    assert longest_hints(inputs_for(tmp_path, model, [choice], hints=True)) == ["First 2 + 3 = 5.\n"]
    assert has_worked_solutions(short.problems)
    assert not has_worked_solutions(inputs_for(tmp_path, model, [{"problem": "What?", "solution": "21"}]).problems)
    with pytest.raises(UserError, match=r"needs worked solutions.*--solution_key"):
        inputs_for(tmp_path, model, [question], hints=True)
    with pytest.raises(UserError, match="finds no hint"):
        inputs_for(tmp_path, model, rows[2:], hints=True)


@pytest.mark.parametrize(
    ("template", "opening"),
    [("qwen3", "<think>\n"), ("qwen3_5_think", ""), ("gptoss", "<|channel|>analysis<|message|>")],
)
def test_a_hint_goes_inside_the_thinking(tmp_path, template, opening):
    thought = "First 2 + 3 = 5.\nThen 5 * 4 = 20.\nAdd 1 to get 21."
    turns = [
        {"content": WORKING},
        {"content": f"<think>\n{thought}\n</think>\n\nIt is \\boxed{{21}}."},
        {"content": "It is \\boxed{21}.", "reasoning_content": thought},
    ]
    rows = [{"messages": [ASKING, {"role": "assistant"} | turn]} for turn in turns]
    inputs = inputs_for(tmp_path, model_with(tmp_path, template), rows, hints=True)
    assert longest_hints(inputs) == [f"{opening}First 2 + 3 = 5.\nThen 5 * 4 = 20.\n"] * 3


def test_the_share_follows_the_pass_rate_and_a_quarter_stays_bare(models, tmp_path):
    inputs = inputs_for(tmp_path, models(), worked_rows(8), hints=True, prompt_template="no")
    stream = PromptStream(inputs.problems, seed=0)
    hints = Hints(inputs.hint_cutter, inputs.problems, stream)

    def lengths():
        return [len(hints.added_to(stream.at(key), hints.share).hint_ids) for key in range(40)]

    def observe(reason, hint, steps):
        for _ in range(steps):
            hints.observe([Group(replace(make_prompt(0), hint=hint), (make_response(0, reason=reason),))])

    observe(Reason.WRONG, Hint((5,), 0.5), 10)
    assert hints.share == 1
    assert lengths() == [0, 7, 7, 7] * 10
    observe(Reason.CORRECT, None, 10)
    assert hints.share == 1
    observe(Reason.CORRECT, Hint((5,), 0.5), 11)
    assert lengths() == [0] * 40
    observe(Reason.WRONG, None, 1)
    assert lengths() == [0, 3, 3, 3] * 10


def gradient_error(world, flags):
    """Against Dr. GRPO's gradient over whole responses, in which the hint's tokens are masked."""
    flags = flags | {"preset": "drgrpo", "adam_beta_1": 0, "max_norm": 0, "max_steps": 1}
    with open_run(resolve(flags), world) as run:
        (_, gradients), rollouts = record_updates(run.learner), watch_rollouts(run)
        run.execute()
        bare_prompts = {group.prompt.key: run.scheduler.stream.at(group.prompt.key) for group in rollouts[0]}
    held = [each.trajectory for group in rollouts[0] for each in group.responses if each.trajectory]
    tokens = {each.key: each.whole_response for part in world.gather(held) for each in part}
    model, loss = naive.load(flags["pretrain"]), 0
    for group in rollouts[0]:
        advantages = naive.group_advantages([each.score.reward for each in group.responses], "centred")
        for sample, advantage in enumerate(advantages):
            response = tokens[group.prompt.key, sample]
            mask = torch.arange(len(response)) >= len(group.prompt.hint_ids)
            logprobs = naive.logprobs(model, bare_prompts[group.prompt.key].token_ids.tolist(), response, 1.0)
            loss -= advantage * (mask * logprobs).sum() / (len(tokens) * flags["generate_max_length"])
    loss.backward()
    assert sum(bool(group.prompt.hint) for group in rollouts[0]) == 3
    return relative_error(gradients[0], {f"policy/model.{name}": each.grad for name, each in model.named_parameters()})


def test_the_gradient_is_the_naive_masked_one(world, hinted):
    assert gradient_error(world, hinted) < TOLERANCE


@pytest.mark.slow
def test_the_gradient_is_the_same_on_two_ranks(hinted):
    assert on_two_ranks(gradient_error, hinted | {"max_tokens_per_device": 40}) < TOLERANCE


def check_that_figures_are_bare(flags):
    folder, visits = Path(flags["run_dir"]), 0
    solutions = {row["problem"]: row["solution"] for row in read_jsonl(flags["prompt_data"])}
    for metrics in metrics_of(folder)[1:]:
        rows = read_jsonl(folder / "rollouts" / f"step_{metrics['step']:05d}.jsonl")
        bare, hinted = ([row for row in rows if bool(row["hint_tokens"]) == has_one] for has_one in (False, True))
        visits += len(bare) // flags["num_samples"]
        for row in hinted:
            assert row["response"].startswith(solutions[row["question"]][: row["hint_tokens"]])
            assert row["prompt"] == row["question"]
            assert row["hint_tokens"] + row["tokens"] == flags["generate_max_length"] or not row["truncated"]
        assert metrics["hints/rewards"] == pytest.approx(fmean(row["reward"] for row in hinted))
        expected = pytest.approx(fmean(row["reward"] for row in bare)) if bare else None
        assert metrics.get("actor/rewards") == metrics.get("hints/bare_rewards") == expected
    assert sum(row["visits"] for row in read_jsonl(folder / "problems.jsonl")) == visits > 0


def test_no_hint_reaches_an_evaluation_a_pass_rate_or_the_reward(world, hinted):
    flags = hinted | {"eval_data": hinted["prompt_data"], "val_size": 2, "eval_steps": 1}
    with open_run(resolve(flags), world) as run:
        evaluated, evaluate = [], run._evaluated
        run._evaluated = lambda metrics, groups: evaluated.extend(groups) or evaluate(metrics, groups)
        run.execute()
    assert len(evaluated) == 3 * (8 + 2)
    for group in evaluated:
        assert run.inputs.chat_format.spell(group.prompt.token_ids.tolist()) == "<s>" + group.prompt.question
    results = [json.loads(path.read_text()) for path in Path(flags["run_dir"], "eval_results").iterdir()]
    assert {row["hint_tokens"] for rows in results for row in rows} == {0}
    check_that_figures_are_bare(flags)


def test_carried_groups_keep_their_hints_through_a_restart(world, hinted):
    flags = hinted | {"fast": True, "max_steps": 5, "rollouts_in_flight": 32}
    train(world, flags, run_dir=flags["run_dir"] + "-whole")
    interrupt(world, flags, 2)
    train(world, flags)
    assert metrics_of(flags["run_dir"])[2]["rollout/frac_stale_tokens"] > 0
    assert_same_run(flags["run_dir"], flags["run_dir"] + "-whole")


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [{}, {"fast": True, "rollouts_in_flight": 32}], ids=["plain", "fast"])
def test_a_killed_run_resumes_bit_for_bit(hinted, tmp_path, schedule):
    flags = hinted | schedule | {"max_steps": 20, "save_steps": 2, "save_ckpt": True, "max_silent_steps": 0}
    assert_a_kill_changes_nothing(flags, tmp_path, after_step=5)


@pytest.mark.vllm
def test_hints_under_vllm(hinted, tmp_path):
    """The guard compares vLLM's log-probs with the learner's, so both must have read the hint."""
    flags = hinted | {"sampler": "vllm", "fast": True, "max_steps": 4, "eval_data": hinted["prompt_data"]}
    Command(flags, tmp_path / "log").succeed()
    check_that_figures_are_bare(flags)


@pytest.mark.parametrize(
    ("has_solutions", "hints", "is_named"), [(1, False, True), (0, False, False), (1, True, False)]
)
def test_the_advice_names_hints_where_they_could_help(caplog, has_solutions, hints, is_named):
    caplog.set_level("INFO", "grpocli")
    config = resolve({"pretrain": "a/model", "prompt_data": "rows.jsonl", "hints": hints})
    step = {"train/all_zero_rewards_count": 7, "dyn/n_groups": 8, "dyn/frac_silent": 7 / 8, "dyn/frac_all_max": 0}
    Advisor(config.rollout, config.objective, has_solutions=has_solutions).observe([step] * 3)
    assert ("--hints" in caplog.text) == is_named
