"""The built-in grader. The grading_*.jsonl cases and the pairs below are model-labelled."""

import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path

import psutil
import pytest
import sympy
from harness import all_gone, read_jsonl, wait_until
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import SHARED_DATA

from grpocli import cli
from grpocli.answers import worker
from grpocli.answers.canonical import canonical
from grpocli.answers.equivalence import exact_match
from grpocli.answers.extraction import FORMATS, extract_answer
from grpocli.answers.golds import UnusableGold, gold_answers
from grpocli.answers.grader import Grader
from grpocli.answers.normalise import normalise
from grpocli.records import Reason

CASES = [
    case
    for name in ("cases", "kinds", "exploits", "questions")
    for case in read_jsonl(Path(__file__).parent / f"grading_{name}.jsonl")
]


def pairs(text):
    return [tuple(side.strip() for side in line.split(" | ")) for line in text.strip().splitlines()]


# answer | gold
EQUAL = pairs(r"""
    18 | She makes \$18 every day.
    6 \text{ permutations} | 6
    4 \text{ zorks} | 4 \text{ zorks in all}
    (\gamma - 1)(\gamma + 1) | \gamma^2 - 1
    \Gamma(5) | 24
    1 + x' | x' + 1
    2^{T+1} | 2 \cdot 2^T
    1 000 000 | 10^6
    10,\!080 | 10080
    1\,234.50 | 1234.5
    +.5 | \frac12
    1.5E+3 | 1500
    2 1/2 | 2.5
    -1\frac{1}{2} | -1.5
    1½ | 3/2
    2³ | 8
    ５ | 5
    √12 | 2\sqrt3
    0.1\overline{6} | \frac16
    0.1x | \frac{x}{10}
    1.07\times 10^{16} | 10700000000000000
    7 \text{ million} | 7,000,000
    \$1.5\text{ billion} | 1.5e9
    €20 | 20
    20 dollars | \$20
    46cm | 46
    5 m | 5\text{ meters}
    12\pi\text{ cm}^2 | 12\pi
    36 \text{ square inches} | 36\text{ in}^2
    60\text{ miles per hour} | 60 \text{ mph}
    9.8\,\mathrm{m/s^2} | 9.8
    25^\circ\text{C} | 25
    \text{19 marbles} | 19
    3\text{ times} | 3
    5^{\text{th}} | 5
    0.37 | 37\%
    62.5 | 62.5%
    twenty-one | 21
    \text{seven} | 7
    16:40 | 4:40 \text{ p.m.}
    4 PM | 4:00\text{ p.m.}
    09:05 | 9:05
    52 | 52_8
    1101_{\text{two}} | 1101_2
    (b) | \text{(B)}
    \text{Yes.} | yes
    x = -4 \text{ or } x = 11 | -4, 11
    3 \text{ and } 5 | 5, 3
    (1,2),(3,4) | (3,4),(1,2)
    (1,234) | (1, 234)
    x \in [1, 2) | [1,2)
    x < 1 \text{ or } x > 3 | (-\infty,1)\cup(3,\infty)
    \frac{1}{3} \approx 0.33 | \frac13
    \sqrt2 \approx 1.41 | 1.41
    2(3) = 6 | 6
    2\binom{4}{2} | 12
    (1+i)^2 = 2i | 2i
    \mathrm{e}^{2} | e^2
    \sin^2 x + \cos^2 x = 1 | 1
    5! | 120
    \textbf{(C)}\ 12 | C
    (x, y) = (3, 4) | (3, 4)
    x = 5, y = 3 | (5, 3)
    2y = 14x + 18 | y = 7x + 9
    (9, \infty) | x > 9
    \{\} | \emptyset
    -6\tfrac38 | -6.375
    12 \text{ years old} | 12
    8 \text{ in.} | 8
    \frac{\pi}{2} \text{ radians} | \frac{\pi}{2}
    \frac{\sqrt{2}}{2} | \frac{1}{\sqrt2}
    \begin{bmatrix} 1 \\ 2 \end{bmatrix} | \begin{pmatrix} 1 \\ 2 \end{pmatrix}
    \log_2 8 | 3
    x = 2 + 3 = 5 | 5
    m + n = 12 | 12
    x = \frac{10}{2} = 5 | 5
    \{5\} | 5
    2 + \sqrt3, 2 - \sqrt3 | 2 \pm \sqrt{3}
    33\frac{1}{3}\% | \frac{100}{3}\%
    1.5e-3 x | 0.0015x
    2e - 1 | -1 + 2e
    2^{\mathbf{10}} | 1024
    f(x) = x^2 | x^2
    3^4 = 81 | 81
    2 + 3 \cdot 4 = 2 + 12 = 14 | 14
    (x+1)^2 = x^2 + 2x + 1 | 1 + 2x + x^2
    x = \frac{22}{7} \approx 3.14 | \frac{22}{7}
    -\sqrt{2} \approx -1.414 | -\sqrt2
    2\pi \approx 6.28 | 6.28
    \frac{2}{3} \approx 66.7\% | \frac23
    \frac{1}{3} = 33\frac13\% | \frac13
    e^2 \approx 7.39 | e^2
    x \approx 3.5 | 3.5
    \frac{10}{4} = 2.5 \text{ cm} | 2.5
    1,200 + 300 = 1,500 | 1500
    1 - 3^{-5000} | \frac{3^{5000} - 1}{3^{5000}}
    \frac{GMm}{R^2} | \frac{m M G}{R^{2}}
    \gcd(n, m) + 0 | \gcd(n, m)
    \gcd(12, 18) = 6 | 6
    7 \text{ red balloons} | 7
    3 \text{ cups of flour} | 3
    9 \text{ children} | 9
    1 \text{ apple} | 1
    4 \text{ quux} | 4 \text{ quux in all}
    12 \text{ square units} | 12
    7 \text{ goats and } 4 \text{ hens} | 4, 7
    \sin 30^\circ | \frac12
    \cos 20^\circ | \sin 70^\circ
    \frac{\pi}{4} | 45^\circ
    b = 2, a = 1 | (1, 2)
    (y, x) = (2, 1) | x = 1, y = 2
    [2, 5) | \{t : 2 \le t < 5\}
    x > 0 | \{x \in \mathbb{R} \mid x > 0\}
    5 \ge x > 1 | (1, 5]
    x > 1 \text{ and } x < 3 | (1, 3)
    x \le -1 \text{ or } x \ge 4 | x \geq 4 \text{ or } x \leq -1
    \mathbb{R} \setminus \{2\} | x \neq 2
    (0, 1) \cup (1, \infty) | x > 0 \text{ and } x \ne 1
    (-\infty, \infty) | \mathbb{R}
    f(n) = n + 1 \text{ for all } n \in \mathbb{N} | f(x) = x + 1
    f(x) = x^2 \quad \forall x \in \mathbb{R} | f(x) = x^2
    f(x) = cx, \text{ where } c \text{ is a constant} | f(x) = cx
    x = \frac{\pi}{2} + n\pi, n \in \mathbb{Z} | k\pi + \frac{\pi}{2}
    g(y) = \sin y | g(x) = \sin x
    \text{Yes, it is possible.} | Yes
    \text{no} | No, it cannot be done.
    \frac12 | 0.5 \text{ (or } \frac{1}{2})
    32 | 2^5 = 32
    12 | The maximum value of $n$ is $12$.
    \frac{3}{4} | The answer is 3/4.
    2, 5 | The solutions are $2$ and $5$.
    \text{The answer is } 9 | 9
    \pm 2, \pm 3 | -3, -2, 2, 3
    (\pm 1, \mp 2) | (1, -2), (-1, 2)
    x = \pm 4 | 4, -4
    \frac{-1 \pm \sqrt5}{2} | \frac{-1 + \sqrt5}{2}, \frac{-1 - \sqrt5}{2}
    1,\!234,\!567 | 1234567
    \text{Area} = 24 | 24
    60 | \angle ABC = 60^\circ
    a_{n} = 2^n | a_n = 2^{n}
    \langle 1, 2 \rangle | (1, 2)
    1 : 2 | 3:6
    \text{no solution} | \emptyset
    x > 3 | 3 < x
    x + y \le 4 | 2x + 2y \le 8
    > | >
    \lt | &lt;
    x < 2 | x &lt; 2
""")
DIFFERENT = pairs(r"""
    5 \text{ contradicts} | 5
    5 \text{ violates conditions} | 5
    3 | He never has 3 apples.
    \gamma^2 - 7 | \gamma^2 - 1
    \Gamma^2 + 2 | \Gamma^2 + 1
    1 + x' | x + 1
    1 + 2^T | 3
    \frac{2}{0} | \frac{1}{0}
    \text{not } g(t) = 4 | g(t) = 4
    \text{(D)} + 2 | \text{(D)}
    0 | 0.5
    0.333333 | \frac13
    1.414214 | \sqrt2
    100000000000000000001 | 1e20
    \sqrt2\times10^{-30} | \sqrt3\times10^{-30}
    1e-9 x | 2e-9 x
    (1e-20, 1) | (2e-20, 1)
    10^{100}+1 | 10^{100}
    2(3) | 5
    2\binom{4}{2} | 8
    1 2 | 3
    1 2 | 12
    2 1/2 | 21/2
    2³ | 23
    5m | 5
    2ab | 2
    2 | 2 m
    46 \text{ m} | 46\text{ cm}
    5\text{ cm}^2 | 5\text{ cm}
    5\text{ cents} | \$5
    5 \text{ or more} | 5
    5 \text{ squared} | 5
    5 \text{ thirds} | 5
    5 \text{ or maybe six} | 5
    \text{not } 5 | 5
    \text{at least } 5 | 5
    5 \pm 1 | 5
    x \ne 5 | 5
    5\text{i} | 5
    3 \approx 7 | 7
    4:40 \text{ a.m.} | 4:40 \text{ p.m.}
    52_9 | 52_8
    101_2 | 101
    silent | listen
    \text{on} | no
    A, B | A
    1, 1, 2 | 1, 2
    250, 83 | 83,250
    0,5 | 5
    y = 5 | x = 5
    3, 4 | [3,4]
    \frac{1}{0} | 0
    x | 5
    (C) (D) | C
    5 \text{ (or 6)} | 5
    5 \quad 6 | 6
    5; 6 | 6
    \pm 5 | 5
    5 \text{ to } 6 | 6
    5 \to 6 | 6
    x \ge 5 | 5
    x = 3, y = 5 | x = 5, y = 3
    x = 5 \text{ or } x = 6 | 6
    x = 5 \quad x = 6 | 6
    2x, 3x | 3x
    (3, 4) \text{ or } (4, 3) | (4, 3)
    3 < x < 14 | (3, 14]
    y > 7x + 9 | y = 7x + 9
    \frac{1}{2}\% | 50\%
    \infty | -\infty
    x = 5 = 6 | 6
    5 = 6 | 6
    \sqrt{x^2} | x
    5_{3} x | 5x + 1
    2e - 1 | 0.2
    2 + 2 = 5 | 5
    2 + 2 = 5 | 4
    x = 3 \cdot 4 = 13 | 13
    2^{10} = 1000 = 10^3 | 1000
    \sqrt{16} = 5 | 5
    e^2 = 7 | 7
    \max(3, 4) = 5 | 5
    (x+1)^2 = x^2 + 1 | x^2 + 1
    3 \approx 7.5 | 3
    3 \approx 7.5 | 7.5
    6 \approx 7 | 7
    2 \cdot 3 \approx 7 | 7
    \sqrt2 \approx 1.5 | \sqrt2
    \pi \approx 3.2 | 3.2
    0 \approx 0.9 | 0.9
    1 - 3^{-5000} | 1
    \sqrt{2} + 10^{-400} | \sqrt{2}
    x + 2^{-900} | x
    \frac{r}{R} | \frac{R}{r}
    N | n
    2R | 2r
    R + r | 2r
    mn | \operatorname{lcm}(m, n)
    5 \text{ is impossible} | 5
    5 \text{ doubled} | 5
    5 \text{ fails} | 5
    5 \text{ cubed} | 5
    5 \text{ reversed} | 5
    5 \text{ negated} | 5
    5 \text{ excluded} | 5
    5 \text{ apples are wrong} | 5
    5 \text{ or more apples} | 5
    5 \text{ tens} | 5
    5 \text{ times two} | 5
    \sin 20 | \sin 20^\circ
    \cos 20^\circ | \cos 20
    90^\circ | \pi
    \pi^\circ | \pi \text{ radians}
    y = 1, x = 2 | (1, 2)
    (y, x) = (1, 2) | (1, 2)
    (2, 1) | x = 1, y = 2
    1 \text{ or } 2 | (1, 2)
    \{1, 2\} | (1, 2)
    \{4, 9\} | 4 < x < 9
    x = 4, y = 9 | 4 < x < 9
    x > 1 \text{ or } x < 3 | (1, 3)
    y > 3 | x > 3
    (-\infty, 8) | x \ne 8
    8 | x \ne 8
    x \ne 9 | 9
    f(x) = x \text{ for all even } x | f(x) = x
    f(x) = x \text{ for all } x \ne 0 | f(x) = x
    f(x) = x \text{ for all } x \text{ or } 2x | f(x) = x
    f(t) = x + t | f(x) = 2x
    g(x) = x | f(x) = x
    \text{No solution} | No
    \text{Yes, or no} | Yes
    \text{No, yes} | No
    \text{Yes, 5} | Yes, 6
    \text{Yes} | Yes, at 6 points.
    3 | 3 \text{ or } 4
    0 | 5x - 7y + 4 = 0
    12 | The answer is not 12.
    12 | The sum is less than 12.
    \text{The wrong answer is } 9 | 9
    \text{Not} = 9 | 9
    (\pm 1, \pm 2) | (1, -2), (-1, 2)
    1:10 | 4:40
    3:2 | 2:3
    x + y \ge 4 | x + y \le 4
    -x - y \le -4 | x + y \le 4
    < | >
""")


def is_correct(grader, answer, gold):
    return grader.grade(f"\\boxed{{{answer}}}", gold_answers(gold)).correct


@pytest.mark.parametrize("case", [case for case in CASES if case["kind"] != "blowup"], ids=lambda case: case["kind"])
def test_labelled_cases(grader, case):
    assert (
        grader.grade(case["response"], gold_answers(case["answer"]), case.get("question", "")).correct
        == case["correct"]
    )


@pytest.mark.parametrize(("answer", "gold"), EQUAL)
def test_equal(grader, answer, gold):
    assert is_correct(grader, answer, gold)


@pytest.mark.parametrize(("answer", "gold"), DIFFERENT)
def test_different(grader, answer, gold):
    assert grader.grade(f"\\boxed{{{answer}}}", gold_answers(gold)).reason is Reason.WRONG


@pytest.mark.parametrize("case", [case for case in CASES if case["kind"] == "blowup"], ids=lambda case: case["answer"])
def test_a_blow_up_is_cheap_and_harms_no_later_grade(grader, case):
    assert is_correct(grader, "x+x", "2x")
    workers = [psutil.Process(each.process.pid) for each in grader._workers]

    def cpu_seconds():
        return sum(sum(each.cpu_times()[:4]) for worker in workers for each in (worker, *worker.children()))

    before = cpu_seconds()
    assert grader.grade(case["response"], gold_answers(case["answer"])).reason in (Reason.WRONG, Reason.TIMEOUT)
    assert cpu_seconds() - before < 2.5
    assert is_correct(grader, f"x+x+{len(case['answer'])}", f"2x+{len(case['answer'])}")


@pytest.mark.slow
def test_a_frozen_or_killed_worker_is_replaced(monkeypatch):
    monkeypatch.setattr(worker, "_WALL_SECONDS_PER_CPU_SECOND", 1)
    with Grader() as grader:
        assert is_correct(grader, "a+a", "2a")
        group = grader._workers[0].process.pid
        os.killpg(group, signal.SIGSTOP)
        assert grader.grade("\\boxed{b+b}", ("2b",)).reason is Reason.TIMEOUT
        assert is_correct(grader, "c+c", "2c")


def test_workers_do_not_outlive_a_killed_run():
    script = "from grpocli.answers.grader import *; g = Grader()"
    script += "; print(g.grade(r'\\boxed{a+a}', ('2a',)), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        workers = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    assert len(workers) == 2
    wait_until(lambda: all_gone(workers), seconds=120)


def test_text_is_never_executed(grader, tmp_path):
    for answer in (f"__import__('pathlib').Path('{tmp_path}/ran').touch()", f"\\text{{open('{tmp_path}/ran','w')}}+1"):
        assert not is_correct(grader, answer, "x")
    assert not list(tmp_path.iterdir())


def test_text_never_reaches_sympys_evaluating_parser():
    script = """
import sympy.parsing.sympy_parser as parser
from grpocli.answers.algebra import symbolically_equal
seen = []
parser.eval_expr = lambda *arguments: seen.append(arguments[0])
assert symbolically_equal('1.5x + 2e3 + 007', r'\\frac{3x}{2} + 2007')
assert not seen, seen
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.parametrize(
    ("answer_format", "response", "expected"),
    [
        ("boxed", "x</think>\\boxed{4}", "4"),
        ("boxed", "\\boxed{1} then \\boxed{\\{2\\}", None),
        ("boxed", "$x = \\boxed{3}$, $y = \\boxed{5}$.", "x = 3, y = 5"),
        ("boxed", "\\[ \\boxed{1} \\quad \\text{or} \\quad \\boxed{2} \\]", "1 \\text{ or } 2"),
        ("boxed", "The maximum is $\\boxed{3}$ and the minimum is $\\boxed{1}$.", "3, 1"),
        ("boxed", "\\boxed{1}, no wait, \\boxed{2}", "2"),
        ("boxed", "\\boxed{1}, and the correct one is \\boxed{2}", "2"),
        ("boxed", "\\boxed{1}.\n\n\\boxed{2}", "2"),
        ("boxed", "\\boxed{7}\n\\boxed{7}", "7"),
        ("boxed", "\\boxed{\\frac{\\boxed{7}}{2}}", "\\frac{\\boxed{7}}{2}"),
        ("boxed", "\\boxed{\\phantom{12}}", None),
        ("last_number", "It is 5 \\phantom{12}", "5"),
        ("answer_tags", "</think>\n\n<answer> \\boxed{72} </answer>", "72"),
        ("answer_tags", "<answer>1</answer><answer>2", None),
        ("hashes", "6 * 12\n#### 72\nNext question", "72"),
        ("answer_line", "**Final Answer:** 72", "72"),
        ("last_number", "From 3-5 we get -1,250.5.", "-1,250.5"),
        ("last_number", "<think>5</think>no idea", None),
    ],
)
def test_answer_formats(answer_format, response, expected):
    assert extract_answer(response, answer_format) == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (142.0, ("142.0",)),
        (0, ("0",)),
        (["6.4", "6.4\n", ""], ("6.4",)),
        ("Half of 144.\n#### 72", ("72",)),
        ("So $\\boxed{1}$, no, $\\boxed{\\frac12}$.", ("\\frac12",)),
        ("We get $\\boxed 2$.", ("2",)),
        ("['\\\\frac{1}{2}', '0.5']", ("\\frac{1}{2}", "0.5")),
        ("[1, 2]", ("[1, 2]",)),
        ("2 \times \frac{1}{3}", ("2 \\times \\frac{1}{3}",)),
        ("\text{a} \neq \beta", ("\\text{a} \\neq \\beta",)),
        ("\boxed{4}", ("4",)),
        ("\\\\frac{\\\\pi}{2}", ("\\frac{\\pi}{2}",)),
        ("3\tcm", ("3\tcm",)),
    ],
)
def test_gold_cells(cell, expected):
    assert gold_answers(cell) == expected


@pytest.mark.parametrize("cell", [None, "", " $ $ ", float("nan"), [], {"a": 1}, "\\frac{1}{2", "we then add " * 20])
def test_unusable_gold_cells(cell):
    with pytest.raises(UnusableGold):
        gold_answers(cell)


PIECES = (
    r"\boxed{ \text{ \frac \mathbf{ { } ( ) [ ] , . ^ _ $ \ - / : = e 0 1 99 x cm √ ² ½ % </think> #### \approx".split()
)
texts = st.one_of(st.text(), st.lists(st.sampled_from([*PIECES, " "]), max_size=25).map("".join))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(texts, texts, texts)
def test_nothing_raises(text, gold, question):
    assert all(isinstance(extract_answer(text, name), str | None) for name in FORMATS)
    assert exact_match(text, (gold,), question) in (True, False, None)
    assert exact_match(text, (text,)) == bool(canonical(text))


@given(st.fractions(max_denominator=10**30), st.integers(1, 99))
def test_rationals_compare_exactly(value, factor):
    answer = f"\\frac{{{value.numerator * factor}}}{{{value.denominator * factor}}}"
    assert exact_match(answer, (str(value),))
    assert exact_match(answer, (str(value + type(value)(1, 10**40)),)) is False


@pytest.mark.parametrize("piece", [*PIECES, " ", "1,", "1 ", "\\frac{", "√(", "<answer>", "Answer:"])
def test_time_is_linear_on_long_and_nested_text(piece):
    def seconds(count):
        text = "\\boxed{" + piece * count + "}" * count
        started = time.process_time()
        normalise(text)
        for name in FORMATS:
            extract_answer(text, name)
        return time.process_time() - started

    assert seconds(40_000) < 25 * max(seconds(4_000), 0.005)
    started = time.process_time()
    exact_match(piece * (1990 // len(piece)) + "!", ("1",))
    assert time.process_time() - started < 0.5


def respelling(gold):
    """The same value in other symbols, for numbers, fractions and roots."""
    if re.fullmatch(r"-?\d+(\.\d+)?", gold):
        value = Fraction(gold)
        return f"\\frac{{{3 * value.numerator}}}{{{3 * value.denominator}}}"
    if fraction := re.fullmatch(r"\\frac\{(\d+)\}\{(\d+)\}", gold):
        return f"{2 * int(fraction[1])}/{2 * int(fraction[2])}"
    if root := re.fullmatch(r"(\d+) ?\\sqrt\{(\d+)\}", gold):
        return f"\\sqrt{{{int(root[1]) ** 2 * int(root[2])}}}"
    return None


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="oat's data sets are not beside the checkout")
@pytest.mark.slow
def test_real_golds_match_themselves_and_no_other(grader):
    import datasets

    folders = [SHARED_DATA / "evaluation_suite", *(SHARED_DATA / "train").iterdir()]
    splits = [list(split["answer"]) for folder in folders for split in datasets.load_from_disk(folder).values()]
    for cell in (cell for split in splits for cell in split):
        assert all(is_correct(grader, each, cell) for each in (cell if isinstance(cell, list) else [cell])), cell

    # Equal strings settle that much, so each gold must also match a spelling that normalising does not undo.
    golds = {gold_answers(cell)[0] for split in splits for cell in split}
    respelt = {gold: other for gold in sorted(golds) if (other := respelling(gold))}
    assert len(respelt) > 1000
    for gold, other in respelt.items():
        assert normalise(other) != normalise(gold)
        assert is_correct(grader, other, gold), (other, gold)

    def plain(gold):
        return gold.replace("^{\\circ}", "").replace("^\\circ", "").strip("$").lstrip("0").removesuffix(".0")

    rng = random.Random(0)
    for _ in range(2000):
        first, second = (gold_answers(rng.choice(rng.choice(splits))) for _ in range(2))
        assert plain(first[0]) in map(plain, second) or not is_correct(grader, first[0], list(second)), (first, second)


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the labelled answers are not beside the checkout")
@pytest.mark.slow
def test_real_answers_are_mostly_right_and_no_wrong_one_is_rewarded(grader):
    rows = read_jsonl(SHARED_DATA / "real_answers.jsonl")
    verdicts = [(grader.grade(row["response"], gold_answers(row["answer"])), row["correct"]) for row in rows]
    assert not [verdict for verdict, label in verdicts if verdict.correct > label or verdict.reason is Reason.ERROR]
    assert sum(verdict.correct == label for verdict, label in verdicts) >= 445


RESPELLINGS = [
    lambda gold: f"\\displaystyle {gold}",
    lambda gold: f"{gold}.",
    lambda gold: gold.replace("\\frac", "\\dfrac"),
    lambda gold: re.sub(r"\\left|\\right(?!arrow)", "", gold),
    lambda gold: re.sub(r"(?<!\\left)\(([^()]*)(?<!\\right)\)", r"\\left(\1\\right)", gold),
    lambda gold: re.sub(r"(?<![eE])([-+=])", r" \1 ", gold),
    lambda gold: re.sub(r"\\frac\{(\d+)\}\{(\d+)\}$", lambda m: f"\\frac{{{m[1]}0}}{{{m[2]}0}}", gold),
    lambda gold: re.sub(r"\\sqrt\{(\d+)\}", r"\\sqrt{\1.0}", gold),
    lambda gold: re.sub(r"\^\{(\d)\}(?!\d)", r"^\1", gold),
    lambda gold: re.sub(r"^(-?\d+)$", r"\1.0", gold),
    lambda gold: re.sub(r"^(-?[\d.]+)$", r"x = \1", gold),
    lambda gold: gold.replace("\\pi", "π").replace("\\infty", "∞").replace("-", "−"),
]


@pytest.fixture(scope="module")
def suite_golds():
    import datasets

    if not SHARED_DATA.exists():
        pytest.skip("oat's evaluation suite is not beside the checkout")
    suite = datasets.load_from_disk(SHARED_DATA / "evaluation_suite").values()
    return sorted({gold_answers(cell)[0] for split in suite for cell in split["answer"]})


@pytest.mark.slow
def test_harmless_respellings_match_each_gold_of_the_suite(grader, suite_golds):
    rng, verdicts = random.Random(0), {}
    for gold in suite_golds:
        for _ in range(4):
            answer = gold.replace("$", "")
            for respell in rng.sample(RESPELLINGS, 5):
                answer = respell(answer)
            verdicts[answer, gold] = grader.grade(f"\\boxed{{{answer}}}", (gold,)).reason
    missed = [pair for pair, reason in verdicts.items() if reason is not Reason.CORRECT]
    assert len(missed) < 0.01 * len(verdicts), missed
    assert Reason.ERROR not in verdicts.values()


@pytest.mark.slow
def test_no_gold_of_the_suite_matches_once_a_value_in_it_changes(grader, suite_golds):
    rng, verdicts = random.Random(0), {}
    for gold in suite_golds:
        plain = gold.replace("$", "")
        digits = [match.start() for match in re.finditer(r"\d", plain)]
        changed = [f"{plain} + 1", f"{plain} \\text{{ or }} 123456", f"\\text{{not }} {plain}"]
        for at in rng.sample(digits, min(3, len(digits))):
            changed.append(plain[:at] + rng.choice("23456789".replace(plain[at], "")) + plain[at + 1 :])
        for answer in changed:
            verdicts[answer, gold] = grader.grade(f"\\boxed{{{answer}}}", (gold,)).reason
    assert [pair for pair, reason in verdicts.items() if reason in (Reason.CORRECT, Reason.ERROR)] == []


def test_grade_file_says_why_two_answers_differ(tmp_path, capsys):
    cases = [
        ("6 \\cdot 7 = 44", "44", "does not hold"),
        ("(1, 2, 3)", "(1, 2, 3, 4)", "a tuple of 3, and the gold a tuple of 4"),
        ("5 \\text{ cm}", "5 \\text{ kg}", "the number 5 in cm, and the gold the number 5 in kg"),
        ("x + 1", "x + 2", "each is an expression"),
        ("6 \\cdot 7", "42", "yet to be worked out"),
        ("18 \\text{ doubled}", "18", "words that may change its value, among: doubled"),
        ("3 or 4", "3", "a collection of 2, and the gold the number 3"),
    ]
    rows = [json.dumps({"response": f"\\boxed{{{answer}}}", "answer": gold}) for answer, gold, _ in cases]
    (tmp_path / "a.jsonl").write_text("\n".join(rows))
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--grade_file", str(tmp_path / "a.jsonl"), "--explain"])
    for (_, _, why), line in zip(cases, capsys.readouterr().out.splitlines(), strict=True):
        assert why in json.loads(line)["why"]


def test_grade_file_finds_each_rows_question_under_its_own_name(tmp_path, capsys):
    copied = {"response": r"\boxed{x^2-1}", "answer": "(x-1)(x+1)"}
    rows = [copied | {name: "Factor $x^2-1$."} for name in ("question", "prompt", "note")]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--grade_file", str(tmp_path / "a.jsonl")])
    assert [json.loads(line)["correct"] for line in capsys.readouterr().out.splitlines()] == [False, False, True]


def test_grade_file_prints_one_line_per_row(tmp_path, capsys):
    rows = [("\\boxed{0.5}", "\\frac12"), ("\\boxed{x}", 3), ("4", "4"), ("\\boxed{1}", "")]
    path = tmp_path / "responses.jsonl"
    path.write_text("".join(json.dumps({"response": response, "answer": answer}) + "\n" for response, answer in rows))
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--grade_file", str(path)])
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == [
        {"correct": True, "reason": "correct", "extracted": "0.5"},
        {"correct": False, "reason": "wrong", "extracted": "x"},
        {"correct": False, "reason": "no_answer", "extracted": None},
        {"correct": False, "reason": "error", "extracted": None},
    ]


EXPRESSIONS = st.recursive(
    st.integers(-30, 30).map(sympy.Integer)
    | st.sampled_from([sympy.pi, sympy.I, *sympy.symbols("x y"), *map(sympy.sqrt, (2, 3, 12))]),
    lambda parts: st.builds(
        lambda combine, a, b: combine(a, b),
        st.sampled_from([sympy.Add, sympy.Mul, lambda a, b: a / (b or 1), lambda a, b: a**2 - b]),
        parts,
        parts,
    ),
    max_leaves=6,
)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(EXPRESSIONS)
def test_an_expression_matches_its_other_forms_and_not_its_successor(grader, expression):
    for form in (expression.expand(), expression.together()):
        assert grader.same(sympy.latex(form), sympy.latex(expression))
        assert not grader.same(sympy.latex(form + 1), sympy.latex(expression))


def test_values_of_different_kinds_need_no_worker():
    assert exact_match(r"\sqrt{2}", (r"(1,2)\cup(3,4)",)) is False


def test_thousands_in_a_formula_are_not_a_list(grader):
    assert grader.grade(r"\boxed{1,000\pi}", (r"1000\pi",)).correct
