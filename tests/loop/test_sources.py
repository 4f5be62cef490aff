"""One command trains on maths, code and a verl file. The model recites \\boxed{7}, so every figure is known."""

import json
import signal
from statistics import fmean

import pytest
from harness import Command, metrics_of, read_jsonl, train
from reciters import real_template, write_reciter

from grpocli.errors import UserError

REWARDS = """
import os, signal

def tests(completions, wanted, trainer_state):
    if trainer_state.global_step == 1 and os.environ.get("KILL"):
        os.kill(os.getpid(), signal.SIGKILL)
    return [float(each in text) for text, each in zip(completions, wanted)]

def judge(data_source, solution_str, ground_truth):
    import json
    is_right = json.loads(ground_truth)["outputs"][0] in solution_str
    return {"score": 0.5 if is_right else -1.0, "acc": is_right}

class Bare:
    def __init__(self, answer):
        self.answer = answer
    def reset(self, seed):
        return None
    def step(self, action):
        return "", float(action == self.answer), True, False, {}
"""
QWEN = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
BOX = "Please reason step by step, and put your final answer within \\boxed{}."


def chatml(system, user):
    return f"<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{user}<|im_end|>\n<|im_start|>assistant\n"


def verl_row(source, question, truth):
    prompt = [{"role": "user", "content": question}]
    return {"data_source": source, "prompt": prompt, "reward_model": {"ground_truth": truth}}


def cases(output):
    return json.dumps({"inputs": ["1 2"] * 200, "outputs": [output] * 200})


FILES = {
    "maths": [{"problem": "3 + 4?", "answer": "7"}, {"problem": "4 + 4?", "answer": "8"}],
    "code": [{"question": "Print 7.", "wanted": "7"}, {"question": "Print a box.", "wanted": "boxed"}],
    "verl": [
        verl_row("openai/gsm8k", "5 + 2?", "7"),
        verl_row("taco", "Sum them.", cases("7")),
        verl_row("openai/gsm8k", "5 + 4?", "9"),
        verl_row("taco", "Halve it.", '{"outputs": ["4"]}'),
    ],
}
# By question: its source in the metrics, its prompt, each reward, and whether the recited reply is correct.
EXPECTED = {
    "3 + 4?": ("maths", chatml(BOX, "3 + 4?"), {"math": 1.0}, True),
    "4 + 4?": ("maths", chatml(BOX, "4 + 4?"), {"math": 0.0}, False),
    "Print 7.": ("code", chatml(QWEN, "Print 7."), {"tests": 1.0}, True),
    "Print a box.": ("code", chatml(QWEN, "Print a box."), {"tests": 1.0}, True),
    "5 + 2?": ("openai_gsm8k", chatml(QWEN, f"5 + 2?\n{BOX}"), {"math": 1.0}, True),
    "5 + 4?": ("openai_gsm8k", chatml(QWEN, f"5 + 4?\n{BOX}"), {"math": 0.0}, False),
    "Sum them.": ("taco", chatml(QWEN, "Sum them."), {"judge": 0.5}, True),
    "Halve it.": ("taco", chatml(QWEN, "Halve it."), {"judge": -1.0}, False),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name, reply in (("boxer", "\\boxed{7}"), ("bare", "7")):
        write_reciter(folder / name, [reply, "<|im_end|>"], real_template("qwen2_5"), "qwen2")
    (folder / "own.py").write_text(REWARDS)
    for name, rows in FILES.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


@pytest.fixture
def flags(flags, folder):
    return flags | {
        "pretrain": folder / "boxer",
        "prompt_template": "auto",
        "prompt_data": ",".join(str(folder / f"{name}.jsonl") for name in FILES),
        "reward_fn": [f"code={folder}/own.py:tests", f"taco={folder}/own.py:judge"],
        "eval_data": folder / "verl.jsonl",
        "rollout_batch_size": 8,
        "num_samples": 2,
        "max_steps": 3,
    }


def assert_as_worked_out(run_dir):
    first, *steps = metrics_of(run_dir)
    assert [each["step"] for each in steps] == [1, 2, 3]
    asked = set()
    for metrics in steps:
        rows = read_jsonl(f"{run_dir}/rollouts/step_{metrics['step']:05d}.jsonl")
        asked |= {row["question"] for row in rows}
        for row in rows:
            _, prompt, rewards, is_correct = EXPECTED[row["question"]]
            assert (row["prompt"], row["response"], row["rewards"]) == (prompt, "\\boxed{7}", rewards)
            assert (row["reward"], row["reason"] == "correct") == (sum(rewards.values()), is_correct)
        for source in {EXPECTED[row["question"]][0] for row in rows}:
            own = [EXPECTED[row["question"]] for row in rows if EXPECTED[row["question"]][0] == source]
            assert metrics[f"source/{source}/rewards"] == fmean(sum(rewards.values()) for *_, rewards, _ in own)
            assert metrics[f"source/{source}/accuracy"] == fmean(is_correct for *_, is_correct in own)
            assert metrics[f"source/{source}/frac_truncated"] == 0
    assert asked == EXPECTED.keys()
    for metrics in (first, steps[-1]):
        assert (metrics["eval/verl/accuracy"], metrics["eval/verl/score"]) == (0.5, 0.125)
        assert (metrics["source/taco/eval/verl/accuracy"], metrics["source/taco/eval/verl/rewards"]) == (0.5, -0.25)
    rates = {row["data_source"]: [] for row in read_jsonl(f"{run_dir}/problems.jsonl")}
    for row in read_jsonl(f"{run_dir}/problems.jsonl"):
        rates[row["data_source"]].append(row["pass_rate"])
    assert rates == {"maths": [1, 0], "code": [1, 1], "openai/gsm8k": [1, 0], "taco": [1, 0]}


def test_each_source_has_its_own_prompt_reward_and_verdict(world, flags, capsys):
    train(world, flags)
    assert_as_worked_out(flags["run_dir"])
    lines = capsys.readouterr().out.splitlines()
    plan = {line.split()[1]: line for line in lines if line.startswith("Source ")}
    assert plan.keys() == {"maths", "code", "openai_gsm8k", "taco"}
    assert "built-in grader finds" in plan["maths"] and "summed reward" in plan["code"] and "the acc" in plan["taco"]
    assert [line.split()[2] for line in lines if line.startswith("Other prompt")] == ["code:", "openai_gsm8k:"]

    # The run's own problems keep their sources, and so their prompts and rewards.
    again = {"prompt_data": f"{flags['run_dir']}/problems.jsonl", "run_dir": flags["run_dir"] + "-again"}
    train(world, flags | again)
    assert_as_worked_out(again["run_dir"])


@pytest.mark.parametrize("changes", [{"fast": True}, {"gpus": 2}], ids=str)
def test_the_same_on_two_ranks_with_fast_and_after_a_kill(flags, tmp_path, changes):
    flags |= changes | {"save_steps": 1, "save_ckpt": True}
    assert Command(flags, tmp_path / "killed.log", {"KILL": "1"}).wait() in (-signal.SIGKILL, 1)
    assert metrics_of(flags["run_dir"])[-1]["step"] == 1
    Command(flags, tmp_path / "resumed.log").succeed()
    assert_as_worked_out(flags["run_dir"])


def test_an_environment_that_pays_for_a_bare_number_decides_what_is_correct(world, flags, folder):
    maths = folder / "maths.jsonl"
    flags |= {"pretrain": folder / "bare", "prompt_data": maths, "eval_data": maths, "reward_fn": []}
    train(world, flags, env=f"{folder}/own.py:Bare", rollout_batch_size=2, max_steps=1)
    last = metrics_of(flags["run_dir"])[-1]
    assert last["actor/rewards"] == last["source/maths/accuracy"] == last["eval/maths/accuracy"] == 0.5
    assert last["eval/maths/maj@1"] == 0.5


def test_the_run_says_once_that_the_grader_and_the_reward_disagree(world, flags, folder, tmp_path, capsys):
    (tmp_path / "own.py").write_text("def paid(completions):\n    return [1.0] * len(completions)\n")
    flags |= {"pretrain": folder / "bare", "prompt_data": folder / "maths.jsonl", "eval_data": None}
    train(world, flags, reward_fn=f"{tmp_path}/own.py:paid", rollout_batch_size=2)
    assert capsys.readouterr().out.count("--accuracy_from paid") == 1
    assert [(each["actor/rewards"], each["reward/frac_correct"]) for each in metrics_of(flags["run_dir"])] == [
        (1, 0)
    ] * 3


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward_fn": []}, "no column named answer.*--reward_fn code=file.py:name"),
        ({"accuracy_from": "mahts=math"}, "no source 'mahts'. Choose among maths, code, openai_gsm8k, taco"),
        ({"accuracy_from": "code=judge"}, "code does not have that reward. Choose among math, tests"),
        ({"accuracy_from": "other"}, "choose among math, tests, judge"),
        ({"reward_fn": "code="}, "lacks a side of its ="),
    ],
)
def test_a_source_without_its_reward_is_refused_before_any_model_loads(world, flags, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(world, flags | changes)
    assert not (tmp_path / "run").exists()
