"""The grader's invariant: a response states one value."""

import random
from fractions import Fraction
from itertools import chain
from pathlib import Path

import pytest
from grader_search import UNITS, WORDS, by_gold, decimal, search, spelling, stored_problems
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import SHARED_DATA

from grpocli.answers.golds import gold_answers, is_reliable
from grpocli.answers.grader import Verdict
from grpocli.records import Reason

CASES = [line.split(" | ") for line in (Path(__file__).parent / "grading_claims.txt").read_text().splitlines()[1:]]
GOLDS = [
    *map(str, [*range(-3, 31), 36, 48, 50, 60, 100, 120, 144, 200, 300, 500, 1000, 1200, 1500, 2000, 12000, 10**6]),
    *(f"\\frac{{{top}}}{{{bottom}}}" for bottom in (2, 3, 4, 7, 8) for top in (1, 5, 9)),
    *"0.01 0.05 0.1 0.12 0.2 0.3 0.33 0.333 0.5 0.67 0.667 0.7 1.3 1.29 1.5 1.7 2.5 12.5 33.3 \\sqrt{2} (1,2)".split(),
]
QUESTIONS = {gold: f"Ann has ${gold}$ fish, $2 \\cdot 3$ quarters or a dozen. How many fish is that?" for gold in GOLDS}


@pytest.mark.parametrize(("label", "answer", "gold"), CASES)
def test_claims(grader, label, answer, gold):
    verdict = grader.grade(answer if "\\boxed" in answer else f"\\boxed{{{answer}}}", gold_answers(gold))
    assert verdict.reason in ([Reason.CORRECT] if label == "right" else [Reason.WRONG, Reason.NO_ANSWER])


def test_no_response_is_rewarded_for_two_golds(grader):
    counts, holes = search(grader, QUESTIONS, 250)
    assert (holes, counts["errors"]) == ([], 0)
    assert counts["rewarded"] > 40  # or the search would prove nothing


def test_the_search_finds_a_grader_that_accepts_any_link():
    class Lax:
        def grade(self, response, golds, question):
            return Verdict(Reason.CORRECT if golds[0] in response.split() else Reason.WRONG, response)

    assert search(Lax(), {gold: "" for gold in GOLDS if gold.isdecimal()}, 300)[1]


@pytest.mark.sweep
@pytest.mark.skipif(not SHARED_DATA.exists(), reason="oat's data sets are not beside the checkout")
def test_no_response_is_rewarded_for_two_real_golds(grader):
    splits = stored_problems(SHARED_DATA / "evaluation_suite") | stored_problems(SHARED_DATA / "train" / "gsm_8k")
    counts, holes = search(grader, by_gold(chain(*splits.values())), 3000, seed=1)
    assert (holes, counts["errors"]) == ([], 0)


def endings(wrong, gold):
    """Roundings of the wrong value, units, and hedges that name the gold."""
    roundings = [decimal(wrong, places) for places in range(5)] + [f"{decimal(wrong * 100, 1)}\\%"]
    forms = [" \\approx {}", " = {}", " (\\approx {})", " \\text{{ or }} {}", " \\text{{ (or maybe {})}}", ", {}"]
    forms += [" \\text{{, about }} {}", " \\to {}", "}} or perhaps \\boxed{{{}", "}} \\approx \\boxed{{{}"]
    words = [f" \\text{{ {word}}}" for word in UNITS + WORDS]
    return st.sampled_from(words) | st.builds(str.format, st.sampled_from(forms), st.sampled_from([*roundings, gold]))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.fractions(-2000, 2000, max_denominator=8),
    st.sampled_from([Fraction(sign, size) for sign in (1, -1) for size in (1, 3, 30, 700, 20_000)]),
    st.data(),
)
def test_nothing_appended_makes_a_wrong_answer_right(grader, value, error, data):
    gold = str(value) if value.denominator == 1 else f"\\frac{{{value.numerator}}}{{{value.denominator}}}"
    answer = spelling(value + error, random.Random(0))
    for ending in ["", *data.draw(st.lists(endings(value + error, gold), min_size=1, max_size=3))]:
        answer += ending
        assert not grader.grade(f"\\boxed{{{answer}}}", (gold,)).correct, answer


@pytest.mark.parametrize(
    ("cell", "gold", "reliable"),
    [
        ("40, 140 \\text{ (in any order)}", "40, 140 \\text{ (in any order)}", True),
        ("It is $\\boxed{14}$, or it could be $\\boxed{23}$.", "23", True),
        ("$\\boxed{7}$ and $\\boxed{7}$", "7", True),
        ("It is not \\boxed{\\color{red}{4}}", "\\color{red}{4}", True),
        ("\\begin{cases} x = 6 \\\\ y = 1 \\end{cases}", "\\begin{cases} x = 6 \\\\ y = 1 \\end{cases}", False),
    ],
)
def test_golds_are_stored_as_they_were_written(cell, gold, reliable):
    """A stored run's digest of its problems depends on both functions."""
    assert (gold_answers(cell), is_reliable(gold)) == ((gold,), reliable)
