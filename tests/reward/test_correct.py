"""Which rewards a source gets, and the rule for what counts as correct."""

from dataclasses import replace

import pytest
from scoring import score_all
from tiny import make_prompt, spelling

from grpocli.config.resolve import resolve
from grpocli.errors import RunError
from grpocli.prompts.golds import read_gold
from grpocli.records import Reason
from grpocli.reward.rewards import Rewards
from grpocli.task import SourceName
from grpocli.trajectory import Reply

ONE_BOX = "grpocli.reward.examples.format:one_box"
OWN = """
import numpy
def one(completions): return [1.0] * len(completions)
def zero(completions): return [0.0] * len(completions)
def yes(solution_str): return {"score": 0.0, "acc": numpy.True_}
def no(solution_str): return dict(score=1.0, acc=0.5)
def silent(solution_str): return {"score": 1.0, "acc": None}
def text(solution_str): return {"score": 1.0, "acc": "yes"}
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "lr=1").mkdir()
    (tmp_path / "lr=1" / "own.py").write_text(OWN)
    return lambda name: name if name in ("math", ONE_BOX) else f"{tmp_path}/lr=1/own.py:{name}"


@pytest.mark.parametrize(
    ("rewards", "decider", "paid", "gold", "is_correct"),
    [
        (["math", "one"], "one", None, "5", True),
        (["yes", "zero"], "zero", None, "4", False),
        (["math", "no"], None, None, "4", True),
        (["math", "yes"], None, None, "5", False),
        (["yes"], None, None, "5", True),
        (["no"], None, None, "4", False),
        (["yes", "no"], None, None, None, False),
        (["silent"], None, None, "5", False),
        ([], None, [0.1] * 10, "5", True),
        ([ONE_BOX], None, [0.5], "4", False),
        (["math"], None, [1.0], "5", False),
        (["zero"], None, None, "4", True),
        ([ONE_BOX], None, None, "5", False),
        ([ONE_BOX], None, None, "the set of all the even numbers", False),
        (["one"], None, None, None, True),
        (["zero"], None, None, None, False),
    ],
)
def test_the_first_rule_that_applies_decides(own, rewards, decider, paid, gold, is_correct):
    response = spelling("\\boxed{4}", make_prompt(0, answers=read_gold(gold).alternatives))
    response.replies = tuple(Reply(0, "user", [], [], reward) for reward in paid or ())
    flags = {"reward_fn": list(map(own, rewards)), "accuracy_from": decider, "env": paid and "game.py:Game"}
    (score,) = score_all([response], **flags)
    assert (score.reason is Reason.CORRECT) == is_correct


def test_an_acc_that_is_no_number_is_refused(own):
    with pytest.raises(RunError, match="returned 'yes' as its acc"):
        score_all([spelling("4", make_prompt(0))], reward_fn=own("text"))


def test_the_grader_is_given_the_question():
    prompt = replace(make_prompt(0, answers=("(x-2)(x+2)",)), plain_question="Factor $(x+2)x - 2(x+2)$.")
    scores = score_all([spelling(f"\\boxed{{{each}}}", prompt) for each in ("(x+2)x - 2(x+2)", "(x+2)(x-2)")])
    assert [each.reward for each in scores] == [0, 1]


@pytest.mark.parametrize(
    "cell",
    [
        {"inputs": [1]},
        '{"inputs": ["1 2"], "outputs": ["3"]}',
        "[{'input': '1', 'output': '2'}]",
        '[["1 2"], ["3"]]',
        ["assert add(1, 2) == 3", "assert add(0, 0) == 0"],
        "def add(a, b):\n    return a + b",
        "```python\nprint(3)\n```",
        "SELECT name FROM users",
    ],
    ids=str,
)
def test_code_and_json_are_no_gold_that_the_grader_can_read(cell):
    assert read_gold(cell).fault


@pytest.mark.parametrize("cell", [7, "[1, 2]", "{1, 2}", "[[1, 2], [3, 4]]", "x = 5", ["1/2", "0.5"], "None", "Paris"])
def test_sets_intervals_matrices_and_words_are_values(cell):
    assert read_gold(cell).fault is None


def test_a_source_gets_the_rewards_that_name_it_and_those_that_name_none(own):
    def tasks(*specs, **flags):
        rewards = Rewards(resolve({"pretrain": "m", "prompt_data": "d", "reward_fn": specs, **flags}).reward)
        names = [SourceName("a"), SourceName("org_b", frozenset({"org/b", "file"})), SourceName("c")]
        return [rewards.task(name) for name in names]

    named = [f"a={own('one')}@2", f"org/b={own('one')}", f"file={own('zero')}"]
    assert [each.rewards for each in tasks(*named)] == [{"one": 2}, {"one": 1, "zero": 1}, {"math": 1}]
    assert [each.rewards for each in tasks("a=math", own("one"))] == [{"math": 1, "one": 1}, {"one": 1}, {"one": 1}]
    deciders = ["zero", "one", "org_b=zero"]
    assert [each.accuracy_from for each in tasks(*named, accuracy_from=deciders)] == ["one", "zero", None]
    assert [each.accuracy_from for each in tasks(*named, accuracy_from=[*deciders, "None"])] == [None] * 3
