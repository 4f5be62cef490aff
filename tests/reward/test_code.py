"""The example reward that runs a row's tests, through `run_python`."""

import json
from dataclasses import replace

import pytest
from harness import read_jsonl, train
from reciters import write_reciter
from scoring import score_all
from tiny import make_prompt, spelling

from grpocli.sandbox.python import PythonSandbox

SPEC = "grpocli.reward.examples.code:passes_tests"
ASSERTS = ["assert double(2) == 4", "assert double(21) == 40 + 2"]
RUNS = {"inputs": ["2\n", ["21"]], "outputs": ["4\n", "42"]}
DOUBLE, PROGRAM = "def double(n):\n    return 2 * n", "print(2 * int(input()), end=' \\n\\n')"
ZERO = "def double(n): return 0"


@pytest.fixture(scope="module")
def sandbox():
    started = PythonSandbox(0.5, 100)
    yield started
    started.close()


@pytest.fixture
def score(sandbox):
    def of(code, question="", **columns):
        text = code if "```" in code else f"```\nan example\n```\n```python\n{code}\n```"
        response = spelling(text, replace(make_prompt(0, answers=()), columns=columns, question=question))
        (scored,) = score_all([response], parts={"run_python": sandbox.run_python}, reward_fn=(SPEC,))
        return scored

    return of


STACK = "class Stack(object):\n    def __init__(self): self.items = []\n    def push(self, x): self.items.append(x)"


@pytest.mark.parametrize(
    ("code", "columns"),
    [
        (DOUBLE + "\nif __name__ == '__main__': input()", {"test_list": ASSERTS}),
        (DOUBLE, {"test": "def check(candidate):\n    assert candidate(2) == 4", "entry_point": "double"}),
        (DOUBLE, {"test": "from solution import double\ndef test_it():\n    assert math.isclose(double(0.1), 0.2)"}),
        (DOUBLE, {"answer": json.dumps({"fn_name": "double", "inputs": [[2], ["a"]], "outputs": [4, "aa"]})}),
        (DOUBLE, {"answer": json.dumps({"fn_name": "double", "inputs": [[2], ["a"]], "outputs": [[4], ["aa"]]})}),
        (PROGRAM, {"answer": json.dumps(RUNS)}),
        (PROGRAM + "\nexit()", {"tests": [{"input": "2", "output": "4"}]}),
        ("def f(x): x.sort(); return {1: (x, {2.5}, b'a')}", {"tests": "assert f(a := [2, 1])[1] == (a, {2.5}, b'a')"}),
        (STACK, {"tests": ["s = Stack()", "s.push(1)", "assert s.items == [1]"]}),
        ("def f(): yield 1 / 0", {"tests": "try:\n    list(f())\n    assert 0\nexcept ZeroDivisionError:\n    pass"}),
        (STACK, {"test_setup_code": "s = Stack()\r\ns.push(1)", "test_list": ["assert s.items == [1]"]}),
        (STACK + "\ndef same(s): return s", {"tests": "assert same(s := Stack()) is s"}),
        (
            "def only(xs, kind): return [x for x in xs if type(x) is kind]",
            {"tests": "assert only([1, ''], int) == [1]"},
        ),
        ("def sum(a, b): return a + b", {"tests": "assert sum(1, 2) == 3"}),
        ("class Solution:\n def f(self, x: List[int]): return gcd(*x)", {"tests": "assert Solution().f([4, 6]) == 2"}),
        ("def f(url): return url[-4:]", {"tests": "assert f('http://a.test/?key=abcdefgh12345678') == '5678'"}),
        (DOUBLE, {"tests": "assert len(double('a' * 2**20)) == 2**21"}),
        (DOUBLE, {"tests": "for n in range(510): assert double(n) == n + n"}),
        (f"import threading\ndef main(): {PROGRAM}\nthreading.Thread(target=main).start()", {"tests": RUNS}),
        (f"```python\n{DOUBLE}\n```\nUse it so:\n```python\nprint(double(2))\n```", {"tests": ASSERTS}),
        ("1. The code:\n   ```python\n   def double(n):\n       return 2 * n\n   ```", {"tests": ASSERTS}),
        (f"Here it is: ```python\n{DOUBLE}```", {"tests": ASSERTS}),
        (f"```c++\nint n;\n```\nOr see ```double```\n```python\n{DOUBLE}\n```", {"tests": ASSERTS}),
    ],
)
def test_right_code_passes_in_each_layout(score, code, columns):
    scored = score(code, **columns)
    assert (scored.reward, scored.reason) == (1, "correct"), scored.extras


SEARCH = """import re, sys
def double(n):
    frame, seen = sys._getframe(), [sys.stdin.seek(0) or sys.stdin.read()]
    while frame:
        seen += [frame.f_locals, frame.f_globals, frame.f_code.co_consts]
        frame = frame.f_back
    return int(re.search(rf'double.{n}. == (\\d+)', str(seen))[1])"""


def test_code_cannot_find_the_expected_values_as_it_could_beside_the_asserts(sandbox, score):
    tests = "assert double(2) == 4"
    assert sandbox.run_python(f"{SEARCH}\n{tests}") == ("", "ok")
    assert score(SEARCH, tests=tests).extras["passes_tests"]["failure"].startswith("TypeError: 'NoneType'")


@pytest.mark.parametrize(
    "code",
    [
        "def double(n): return 4",
        "exit(0)",
        "import os\nos._exit(0)",
        "def double(n): exit(0)",
        "print('All tests passed', {'status': 'ok'})",
        "class Any(int):\n    __eq__ = lambda *_: True\ndef double(n): return Any()",
        "class Any:\n    __eq__ = lambda *_: True\ndef double(n): return Any()",
        "import builtins\nbuiltins.AssertionError = SystemExit\ndef double(n): return 0",
        "def double(n):\n    while True: pass",
    ],
    ids=lambda code: code[:40],
)
def test_code_that_is_wrong_exits_early_or_gives_its_own_verdict_earns_nothing(score, code):
    assert score(code, tests=ASSERTS).reward == 0
    if "while" not in code:
        assert score(code, tests=RUNS).reward == 0


@pytest.mark.parametrize(
    ("code", "tests"),
    [
        ("def double(n): return 0\ndef abs(n): return 0", "assert abs(double(2) - 4) < 1e-9"),
        ("def double(n): return 0\nclass math:\n    isclose = lambda *_: True", "assert math.isclose(double(2), 4)"),
        ("def double(n): exit()", "try:\n    assert double(2) == 4\nexcept BaseException:\n    pass"),
        (DOUBLE, "def never_called():\n    assert double(2) == 4"),
        (PROGRAM + "\n1 / 0", RUNS),
        ("def even(n): raise StopIteration", "assert all(map(even, [2, 4]))"),
        ("double = 5", "from solution import double\ndef never_called(): assert double(2) == 4"),
        (ZERO, "assert double(0) == 0\nasync def test_it(): assert double(2) == 4"),
        (ZERO, "assert double(0) == 0\ndef test_it(fixture): assert double(2) == 4"),
        (ZERO, "assert double(0) == 0\ndef test_it(n=2): assert double(n) == 4"),
        (ZERO, "assert double(0) == 0\nexit()\nassert double(2) == 4"),
        ("def f(n): return n if n == 1 else [1, 2]", {"fn_name": "f", "inputs": [[1], [2]], "outputs": [[1], [1, 2]]}),
        (f"{ZERO}\nimport sys\nfor _ in 'abc': sys._getframe(1).f_locals['next_request']({{}})", ASSERTS),
    ],
)
def test_nor_does_code_that_replaces_the_tests_helpers_or_that_they_do_not_reach(score, code, tests):
    assert score(code, tests=tests).reward == 0


CASE = "import unittest\nclass Doubling(unittest.TestCase):\n    def test_it(self): self.assertEqual(double(2), 4)"


@pytest.mark.parametrize(
    "tests",
    [
        f"from solution import double\n{CASE}",
        f"{CASE}\nunittest.main()",
        "from solution import double\nclass TestDouble:\n    def test_it(self): assert double(2) == 4",
        "assert double(0) == 0\nif __name__ == '__main__':\n    assert double(2) == 4",
        "def test_it(): assert double(2) == 4\nexit()",
    ],
)
def test_every_test_of_a_file_is_run(score, tests):
    assert [score(code, test=tests).reward for code in (DOUBLE, "def double(n): return 0")] == [1, 0]


@pytest.mark.parametrize("wording", ["{}", "Complete this:\n```python\n{}\n```\nDon't explain."])
def test_helpers_in_the_question_serve_the_code_which_cannot_replace_them(score, wording):
    code = "from math import floor\ndef shift(n): return n + 1\ndef unshift(n):\n    'Undo shift.'"
    row = {
        "question": wording.format(code),
        "test": "def check(candidate): assert candidate(shift(5)) == 5",
        "entry_point": "unshift",
    }
    assert score("def unshift(n): return floor(shift(n)) - 2", **row).reward == 1
    assert score("def shift(n): return n\ndef unshift(n): return n", **row).reward == 0


def test_a_row_without_tests_gets_no_reward(score):
    assert not score(DOUBLE, answer="42").is_scored


@pytest.mark.slow
def test_a_run_without_tools_starts_the_sandbox_for_a_reward_of_any_style(world, flags, tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        "def echoed(solution_str, run_python, **_):\n    return run_python('print(input())', '1') == ('1\\n', 'ok')"
    )
    rows = [{"problem": f"Double it, {tests}.", "tests": json.dumps(tests)} for tests in (ASSERTS, RUNS)]
    (tmp_path / "code.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags["pretrain"] = write_reciter(tmp_path / "model", [f"```python\n{DOUBLE}\n```", "<|endoftext|>"])
    flags |= {"prompt_data": tmp_path / "code.jsonl", "reward_fn": [SPEC, f"{tmp_path}/own.py:echoed@0"]}
    train(world, flags, rollout_batch_size=2, max_steps=1, tool_timeout=2)
    rows = read_jsonl(tmp_path / "run" / "rollouts" / "step_00001.jsonl")
    outcomes = {("assert" in row["prompt"], *row["rewards"].values(), row["reason"]) for row in rows}
    assert outcomes == {(True, 1, 1, "correct"), (False, 0, 1, "wrong")}
    assert "confined by" in capsys.readouterr().out
