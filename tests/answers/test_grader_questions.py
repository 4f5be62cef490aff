"""What the grader learns from the question. The cases in grading_with_questions.txt are model-labelled."""

import json
import random
import time
from pathlib import Path

import pytest
from grader_search import paid_copies, refused_nouns, stored_problems
from harness import metrics_of, read_jsonl, train
from reciters import write_reciter
from tiny import SHARED_DATA

from grpocli import cli
from grpocli.answers.equivalence import exact_match
from grpocli.answers.golds import gold_answers
from grpocli.answers.question import asks_to_choose, counted_in, formulas_in, options_in, order_asked_in
from grpocli.records import Reason

LINES = (Path(__file__).parent / "grading_with_questions.txt").read_text().splitlines()[1:]
needs_data = pytest.mark.skipif(not SHARED_DATA.exists(), reason="oat's data sets are not beside the checkout")


@pytest.mark.parametrize(("label", "answer", "gold", "question"), [line.split(" | ") for line in LINES])
def test_cases_with_a_question(grader, label, answer, gold, question):
    verdict = grader.grade(f"\\boxed{{{answer}}}", gold_answers(gold), question)
    assert verdict.reason is (Reason.CORRECT if label == "right" else Reason.WRONG)


def test_a_verdict_is_not_remembered_across_questions(grader):
    questions = ["Simplify $\\frac{6}{8}$.", "Six of eight fish are red. What share is that?"] * 2
    assert [grader.grade("\\boxed{6/8}", ("\\frac34",), each).correct for each in questions] == [False, True] * 2


def test_no_order_or_spelling_of_a_polynomial_answers_its_own_factoring(grader):
    rng = random.Random(0)
    for _ in range(15):
        first, second = rng.sample(range(2, 30), 2)
        middle, last = first + second, first * second
        terms = [
            rng.choice(["x^2", "x^{2}", "x \\cdot x", "(x)^2"]),
            rng.choice([f"{middle}x", f"x \\times {middle}", f"{middle}.0(x)"]),
            rng.choice([f"{last}", f"\\left({last}\\right)", f"{last}.00"]),
        ]
        copy = f"\\boxed{{{' + '.join(rng.sample(terms, 3))}}}"
        gold, question = (f"(x+{first})(x+{second})",), f"Factor $x^2 + {middle}x + {last}$."
        assert grader.grade(copy, gold).correct
        assert not grader.grade(copy, gold, question).correct, copy
        assert grader.grade(f"\\boxed{{({second} + x)(x + {first})}}", gold, question).correct


@pytest.mark.parametrize("piece", ["(", "$x", "1 ", "how many ", "\\text{", "A. ", "-", "1/", "2^", "\\frac", "a", "7"])
def test_a_huge_or_deeply_nested_question_is_read_quickly(piece):
    question, started = "Write " + piece * 50_000, time.process_time()
    for read in (formulas_in, counted_in, options_in, order_asked_in, asks_to_choose):
        read(question)
    assert exact_match("\\frac68", ("\\frac34",), question) is not False
    assert time.process_time() - started < 1


@pytest.mark.parametrize(
    ("column", "question"),
    [
        ("question", "Reduce 6/8."),
        ("Problem", "Reduce 6/8."),
        ("prompt", [{"role": "user", "content": [{"type": "text", "text": "Reduce 6/8."}]}]),
    ],
)
def test_grade_file_reads_the_question(tmp_path, capsys, column, question):
    row = {"response": "\\boxed{\\frac68}", "answer": "\\frac34"}
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(row | {column: question})}\n{json.dumps(row)}\n")
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--grade_file", str(tmp_path / "a.jsonl"), "--explain"])
    copied, unasked = map(json.loads, capsys.readouterr().out.splitlines())
    assert (copied["correct"], unasked["correct"]) == (False, True)
    assert "repeats the question" in copied["why"]


def test_training_and_evaluation_grade_with_the_question(world, flags, tmp_path):
    rows = [{"problem": each, "answer": "3/4"} for each in ("Reduce 6/8.", "Six of eight fish are red. What share?")]
    data = tmp_path / "shares.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = write_reciter(tmp_path / "reciter", ["\\boxed{6/8}", "<|endoftext|>"])
    run = {"pretrain": model, "prompt_data": data, "eval_data": data, "reward_fn": "math", "prompt_template": "plain"}
    train(world, flags | run, rollout_batch_size=2, max_steps=1)
    rollouts = read_jsonl(tmp_path / "run" / "rollouts" / "step_00001.jsonl")
    assert {(row["question"][:3], row["reward"]) for row in rollouts} == {("Red", 0), ("Six", 1)}
    assert metrics_of(tmp_path / "run")[0]["eval/shares/accuracy"] == 0.5


@needs_data
@pytest.mark.slow
def test_a_questions_longest_formula_earns_next_to_nothing_on_math_500(grader):
    assert len(paid_copies(grader, stored_problems(SHARED_DATA / "evaluation_suite")["math"])) <= 3


@needs_data
@pytest.mark.slow
def test_the_questions_noun_may_follow_a_gsm8k_answer(grader):
    refused, counting = refused_nouns(grader, stored_problems(SHARED_DATA / "train" / "gsm_8k")["train"])
    assert counting > 4000
    assert len(refused) < 0.01 * counting, refused
