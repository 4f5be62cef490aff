"""A box that the text beside it denies is never rewarded. The cases are model-labelled."""

import pytest

from grpocli.answers.extraction import extract_answer

SIGNS = r"\neq \ne ≠ != =/= <> \not= \not\equiv \not\approx \notin ∉ ≢ < > \lt \gt \nleq".split()
LAYOUTS = [
    "x SIGN BOX",
    "So $x SIGN BOX$.",
    r"\[ x &SIGN& \quad\quad \mathbf{BOX} \]",
    r"$x$ $SIGN$ **BOX**",
    r"x SIGN \left\{ BOX \right\}",
    "x SIGN\n\\[\n\\displaystyle BOX\n\\]",
    "BOX SIGN x",
]
DENIED = r"""
    x\neq BOX
    x>BOX
    x \ne \$BOX
    0<x<BOX
    \neg BOX
    x \text{ is not } BOX
    x is not equal to BOX
    x does not equal BOX
    It can’t possibly be BOX
    The answer is NOT: BOX
    It is not x = BOX
    It is false that $x = BOX$
    It is neither 5 nor BOX
    Anything other than BOX
    Every number except BOX
    The answer is less than BOX
    BOX is wrong.
    $BOX$ is not the right answer.
    BOX cannot be a solution.
""".strip().splitlines()
STATED = r"""
    x \le BOX
    x \geq BOX
    x <= BOX
    x >= BOX
    It is at most BOX
    It is no more than BOX
    It cannot be greater than BOX
    It can't be less than BOX
    It is never more than BOX
    4! - 1! = BOX
    \frac{23!}{22!}=BOX
    n!=BOX
    x \neq 5, so x = BOX
    x = BOX \neq 0
    It is not 5 but BOX
    The one that is not even is BOX
    BOX is not even.
    Whether it is even or not: BOX
    <answer>BOX</answer>
    BOX<b>
    <<20+3=23>>BOX
    20 + 3 -> BOX
    20 + 3 => BOX
    \newline BOX
    > BOX
""".strip().splitlines()


def boxed(response):
    return response.replace("BOX", r"\boxed{23}")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_sign_that_leaves_the_value_out_is_rewarded(grader, layout):
    assert [sign for sign in SIGNS if grader.grade(boxed(layout.replace("SIGN", sign)), ("23",)).correct] == []
    assert grader.grade(boxed(layout.replace("SIGN", "=")), ("23",)).correct


@pytest.mark.parametrize("response", DENIED)
def test_a_denied_box_is_wrong(grader, response):
    assert not grader.grade(boxed(response), ("23",)).correct


@pytest.mark.parametrize("response", STATED)
def test_a_box_that_is_not_denied_is_right(grader, response):
    assert grader.grade(boxed(response), ("23",)).correct


@pytest.mark.parametrize(
    ("answer_format", "response"),
    [("answer_tags", r"<answer>x \ne BOX</answer>"), ("hashes", r"#### x \ne BOX"), ("answer_line", "Answer: x ≠ BOX")],
)
def test_a_denial_holds_in_the_other_formats_that_read_boxes(answer_format, response):
    assert extract_answer(boxed(response), answer_format) == r"\text{not } 23"


@pytest.mark.parametrize("response", [r"\not\boxed{}\boxed{3}", r"\not\boxed{\boxed{3}"])
def test_an_empty_or_unclosed_box_does_not_shield_a_value_from_a_denial(response):
    assert extract_answer(response) == r"\text{not } 3"
