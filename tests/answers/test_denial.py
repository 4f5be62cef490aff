"""A value that the text beside it denies, works on or hedges is never rewarded. The cases are model-labelled."""

import pytest

from grpocli.answers.extraction import FORMATS, extract_answer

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
    We can rule out BOX.
    A common wrong answer is BOX.
    答案不是BOX
    $-BOX$
    x = - BOX
    \pm BOX
    \frac{BOX}{2}
    \frac{1}{BOX}
    3\sqrt{BOX}
    2^{BOX}
    1BOX
    14 + BOX
    BOX\pi
    BOX^2
    BOX + 1
    BOX/7
    BOX.5
    BOX \times 10^3
    It is 14 or BOX.
    14, or it could be BOX
    $BOX$, or possibly $24$.
    BOX. Wait, I made an error. The correct answer is 14.
    \boxed{14}. Another valid answer is BOX.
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
    - BOX
    Answer - BOX
    BOX^\circ
    BOX^{\text{rd}}
    BOX\text{ cm}^2
    BOX\%
    BOX!
    \textcolor{red}{BOX}
    Half of 46, or BOX
    BOX or 46/2.
    BOX or 23.0
    BOX, or 2 short of 25.
    $BOX$. Final Answer: The final answer is $023$.
    BOX. A common incorrect answer is 14.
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


@pytest.mark.parametrize(
    ("answer_format", "response"),
    [
        ("answer_tags", "not <answer>23</answer>"),
        ("answer_tags", "<answer>14</answer> or <answer>23</answer>"),
        ("hashes", "#### 14 or #### 23"),
        ("answer_line", "Wrong answer: 23"),
        ("answer_line", "Answer: 23\nor 14"),
        *(("last_number", each) for each in ["2^23", "sqrt(23)", r"\frac{1}{23}", "20 + 23", "14, not 23."]),
    ],
)
def test_every_format_is_held_to_the_text_beside_its_value(answer_format, response):
    assert extract_answer(response, answer_format) == r"\text{not } 23"
    assert extract_answer("It is not 14.\n" + FORMATS[answer_format][1] % 23, answer_format) == "23"


def test_a_repeated_value_that_the_reach_cuts_short_is_no_rival():
    for padding in range(80, 120):
        assert extract_answer(rf"\boxed{{1234}}. {'z' * padding} final answer is 1234.") == "1234"


@pytest.mark.parametrize("response", [r"\not\boxed{}\boxed{3}", r"\not\boxed{\boxed{3}"])
def test_an_empty_or_unclosed_box_does_not_shield_a_value_from_a_denial(response):
    assert extract_answer(response) == r"\text{not } 3"
