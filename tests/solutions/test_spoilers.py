"""No hint gives its answer away."""

import os
import re
from itertools import pairwise

import pytest
from harness import read_jsonl
from hypothesis import given
from hypothesis import strategies as st

from grpocli.answers.golds import gold_answers
from grpocli.prompts.problem import Problem
from grpocli.solutions.spoilers import answers_of, safe_cuts


def longest_hint(solution, gold):
    return solution[: max(safe_cuts(solution, [gold] if gold else []), default=0)]


@pytest.mark.parametrize(
    ("solution", "gold", "hint"),
    [
        ("Half is 24.\nIn all 48+24 = 72.\n#### 72", "72", "Half is 24.\n"),
        ("One.\n\nSo 1,250.00 in all.\nWe check 2 things.\n\\boxed{1250}", "1250", "One.\n\n"),
        ("Count.\nThere are twenty-one.\nSo 3*7 holds.\n\\boxed{21}", "21", "Count.\n"),
        ("Let p be it.\nThen p = .75 here.\nSo 1+1.\n\\boxed{\\dfrac34}", "\\frac{3}{4}", "Let p be it.\n"),
        ("Factor.\nSo x = -2 or x = 1.\nBoth give 0.\n\\boxed{1, -2}", "1, -2", "Factor.\n"),
        ("Measure.\nIt is 5 long.\nAdd 0 to get \\boxed{5 \\text{ cm}}", "5 \\text{ cm}", "Measure.\n"),
        ("Add.\n& 3 & 2. & 5 \\\\\nCarry 1 to get \\boxed{32.5}", "32.5", "Add.\n"),
        ("Look.\nSo it is Evelyn.\nIn 2 ways, \\boxed{\\text{Evelyn}}", "\\text{Evelyn}", "Look.\n"),
        ("Expand.\nThat is 6/8.\nThe answer is \\boxed{3/4}", "3/4", "Expand.\n"),
        ("Take 172 and 7.2 first.\nThen 70 + 2 = \\boxed{72}", "72", "Take 172 and 7.2 first.\n"),
        ("We have $a = 3.5$. So $b = 4.$ Thus $2b = \\boxed{8}$.", "8", "We have $a = 3.5$. So $b = 4.$"),
        ("+3=5+4=9+5=14\\boxed{14}", "14", "+3=5+4=9"),
        ("Think.\nWe get 9.\nSo 9 it is: \\boxed{9}", None, "Think.\n"),
        ("def f(x):\n    y = x + 1\n    return y", None, "def f(x):\n    y = x + 1\n"),
        ("It is 72.\nSince 8 * 9 is that.", "72", ""),
        ("72", "72", ""),
    ],
)
def test_a_hint_ends_before_the_last_step_and_any_mention_of_the_answer(solution, gold, hint):
    assert longest_hint(solution, gold) == hint


@pytest.mark.parametrize(
    ("question", "gold", "options"),
    [
        ("How far is point B.\n\nA. 9\nB. 36 km\nC. 12", "B", ["36 km"]),
        ("How many? (A) 6 (B) 30 (C) 90", "(B)", ["30"]),
        ("Which?\nA) 2\nB) 4\nC) 5", "A, C", ["2", "5"]),
        ("Which letter follows A?", "B", []),
        ("A. 9\nB. 36", "9", []),
    ],
)
def test_the_text_of_the_right_option_is_an_answer_too(question, gold, options):
    assert answers_of(Problem(question, None, "rows", {}, (gold,))) == [gold, *options]


@given(st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=4), min_size=1, max_size=6), st.integers(0, 30))
def test_cuts_are_the_ends_of_lines_before_the_answer(steps, answer):
    lines = [" + ".join(map(str, step)) + "\n" for step in steps]
    solution = "".join(lines) + f"#### {answer}"
    clean = next((at for at, step in enumerate(steps) if answer in step), len(steps) - 1)
    assert [solution[:cut] for cut in safe_cuts(solution, [str(answer)])] == [
        "".join(lines[: count + 1]) for count in range(clean)
    ]


@given(st.text("0123.,&= \n\\{}#boxedfrac$"), st.text("012./-\\{}frac", max_size=8))
def test_any_text_has_rising_cuts_inside_it(solution, gold):
    assert all(first < second for first, second in pairwise([0, *safe_cuts(solution, [gold]), len(solution) + 1]))


@pytest.mark.skipif("WORKED_SOLUTIONS" not in os.environ, reason="set WORKED_SOLUTIONS to files of GSM8K or MATH")
def test_no_hint_of_a_real_solution_holds_its_answer():
    """The files are JSON lines as those data sets publish them, separated by commas."""

    def compact(text):
        return re.sub(r"\\left|\\right|\\!|[{}$]|(?<=\d),(?=\d{3})", "", text.replace("dfrac", "frac"))

    for path in os.environ["WORKED_SOLUTIONS"].split(","):
        rows, hinted = read_jsonl(path), 0
        for row in rows:
            solution, (gold,) = row.get("solution", row["answer"]).strip(), gold_answers(row["answer"])
            hint = longest_hint(solution, gold)
            spelt = r"\s*".join(map(re.escape, compact(gold).split()))
            assert not re.search(rf"(?<![\w.\\]){spelt}(?!\w|\.\d)", compact(hint)), (gold, hint)
            assert not re.search(r"\\boxed|####", hint)
            assert not hint or "\n" not in solution or hint.endswith("\n")
            hinted += bool(hint)
        assert hinted > 0.7 * len(rows)
