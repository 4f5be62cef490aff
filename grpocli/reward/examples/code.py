"""--reward_fn grpocli.reward.examples.code:passes_tests

The model's code never shares a process with the tests. It is given each test's input and nothing else, and whatever it
prints or returns is compared outside its reach. So it cannot read the expected values, nor declare itself correct.
"""

import ast
import asyncio
import json
import queue
import re
import textwrap
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from grpocli.cluster.resources import available_cores
from grpocli.sandbox.outcome import ProgramResult

RunPython = Callable[..., ProgramResult]

_BLOCK = re.compile(
    r"""(?:^[ \t]*```|```(?=py))(?P<language>[^\s`]*)[ \t]*\r?\n  # A Python block may open after some words.
    (?P<code>.*?)
    (?:^[ \t]*```|```\s*\Z)  # At the end of the text, the fence may close on the code's last line.""",
    re.DOTALL | re.MULTILINE | re.VERBOSE,
)
_DEFINED_NAME = re.compile(r"^[ \t]*(?:def|class) (\w+)", re.MULTILINE)
_START_OF_CODE = re.compile(r"^(?:def \w+\(|import \w|from [\w.]+ import )", re.MULTILINE)
# Contest programs often raise the stack's limit, or run `main` in a thread with a larger stack. The sandbox allows
# neither, so here the limit stays, and a thread runs to its end when it is started.
_AS_IN_A_CONTEST = """
import resource, threading
resource.setrlimit = threading.Thread.join = lambda *_, **__: None
threading.Thread.start = lambda thread: thread.run()
del resource, threading
"""
_BOTH_SIDES = Path(__file__).with_name("remote_asserts.py").read_text()
_AT_ONCE = threading.Semaphore(2 * available_cores())


class Tests(NamedTuple):
    """One row's tests."""

    asserts: list[str]
    runs: list[tuple[str, str]]  # each an input, and the output that is expected for it
    entry_point: str | None = None  # the name of the function that is asked for
    question: str = ""


async def passes_tests(
    final_text: list[str],
    turns: list[list[dict[str, str]]],
    run_python: RunPython,
    tests: list[Any] | None = None,
    test_list: list[Any] | None = None,
    test: list[Any] | None = None,
    input_output: list[Any] | None = None,
    answer: list[Any] | None = None,
    entry_point: list[str | None] | None = None,
    test_setup_code: list[str | None] | None = None,
    question_asked: list[str] | None = None,
) -> list[dict[str, Any] | None]:
    """1 if the response's Python code passes all of the row's tests, and None for a row that has none.

    The tests are in the first of these columns that holds any. `answer` is verl's ground truth.
    """
    columns = [column for column in (tests, test_list, test, input_output, answer) if column]

    def reward(place: int) -> dict[str, Any] | None:
        found = (read_tests(column[place]) for column in columns)
        if (row_tests := next((each for each in found if each.asserts or each.runs), None)) is None:
            return None
        if test_setup_code and row_tests.asserts:
            row_tests.asserts.insert(0, test_setup_code[place] or "")
        if entry_point:
            question = question_asked[place] if question_asked else ""
            row_tests = row_tests._replace(entry_point=entry_point[place], question=question)
        # With tools, a block that was run is no part of the final text.
        earlier = [turn["text"] for turn in turns[place] if turn["role"] == "assistant" and len(turns[place]) > 1]
        blocks = next(filter(None, map(python_blocks, [final_text[place], *reversed(earlier)])), [])
        code = solution_among(blocks, row_tests)
        with _AT_ONCE:
            failure = first_failure(code, row_tests, run_python) if code else "There is no Python block."
        return {"score": float(not failure), "acc": not failure, "failure": failure}

    return await asyncio.gather(*(asyncio.to_thread(reward, place) for place in range(len(final_text))))


def python_blocks(text: str) -> list[str]:
    """One that names no language counts only if none names Python, since it may show an example's output."""
    blocks = list(_BLOCK.finditer(text))
    named = [each for each in blocks if each["language"].lower() in ("python", "python3", "py")]
    chosen = named or [each for each in blocks if not each["language"]]
    return [textwrap.dedent(each["code"]) if each["code"][:1].isspace() else each["code"] for each in chosen]


def solution_among(blocks: list[str], tests: Tests) -> str:
    """The last block that defines a name which the asserts use, since later ones show its use. Or else the last."""
    used = set(re.findall(r"\w+", " ".join([*tests.asserts, tests.entry_point or ""])))
    defining = [block for block in blocks if used.intersection(_DEFINED_NAME.findall(block))]
    return (defining or blocks or [""])[-1]


def read_tests(cell: Any) -> Tests:
    """From code with asserts, {"input": …, "output": …}, {"inputs": […], "outputs": […]}, a list of those, or JSON."""
    parts = list(_parts(cell))
    return Tests([each for each in parts if isinstance(each, str)], [each for each in parts if isinstance(each, tuple)])


def _parts(cell: Any) -> Iterator[str | tuple[str, str]]:
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        with suppress(ValueError):  # It is code that happens to begin so.
            cell = json.loads(cell)
    match cell:
        case str() if "assert" in cell:
            yield cell
        case {"fn_name": str(name), "inputs": list(inputs), "outputs": list(outputs)} if name:
            may_be_wrapped = all(isinstance(each, list) and len(each) == 1 for each in outputs)  # as in APPS
            for arguments, expected in zip(inputs, outputs, strict=True):
                yield f"value = function_or_method({name!r})(*{arguments!r})"
                yield f"assert {expected!r} in (value, [value])" if may_be_wrapped else f"assert value == {expected!r}"
        case {"inputs": list(inputs), "outputs": list(outputs)}:
            yield from zip(map(_as_text, inputs), map(_as_text, outputs), strict=True)
        case {"input": given, "output": expected} if expected is not None:
            yield _as_text(given), _as_text(expected)
        case list() if all(isinstance(each, str) for each in cell):  # Some of these lines may only prepare the others.
            yield from _parts("\n".join(cell)) if cell else ()
        case list():
            yield from (part for each in cell for part in _parts(each))
        case Mapping():
            yield from (part for each in cell.values() for part in _parts(each))


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)


def first_failure(code: str, tests: Tests, run_python: RunPython) -> str:
    """Empty if the code passes every test."""
    for number, (given, expected) in enumerate(tests.runs, 1):
        result = run_python(f"{_AS_IN_A_CONTEST}exec(compile({code!r}, '<code>', 'exec'))", given)
        if result.status != "ok":
            return f"Input {number}: {_last_line(result)}"
        if _lines(result.output) != _lines(expected):
            return f"Input {number}: the output is wrong."
    return _failure_of_asserts(code, tests, run_python) if tests.asserts else ""


def _given_code(tests: Tests) -> str:
    """The imports and helpers of the code in a question, as in HumanEval's.

    The code need not repeat them, and the tests get their own copy, which the code cannot replace.
    """
    statements = _code_within(tests.question)
    functions = [each for each in statements if isinstance(each, ast.FunctionDef)]
    if not any(each.name == tests.entry_point for each in functions):
        return ""
    imports = [each for each in statements if isinstance(each, ast.Import | ast.ImportFrom)]
    helpers = [each for each in functions if each.name != tests.entry_point]
    return "\n".join(map(ast.unparse, [*imports, *helpers]))


def _code_within(question: str) -> list[ast.stmt]:
    """From the first import or definition to the prose or the fence that follows them."""
    start = _START_OF_CODE.search(question)
    lines = question[start.start() :].split("\n") if start else []
    while lines:
        try:
            return ast.parse("\n".join(lines)).body
        except (SyntaxError, ValueError) as error:
            del lines[min(getattr(error, "lineno", None) or 1, len(lines)) - 1 :]
    return []


def _failure_of_asserts(code: str, tests: Tests, run_python: RunPython) -> str:
    """Two programs run side by side, and each use of one of the code's names is sent from the tests to the code."""
    given = _given_code(tests)
    requests, replies = queue.SimpleQueue[Any](), queue.SimpleQueue[Any]()
    have_ended = threading.Event()

    def next_request(reply: Any) -> Any:
        if have_ended.is_set():  # The code can reach this function, and must not be left waiting in it.
            return None
        replies.put(reply)
        return requests.get()

    def ask(request: Any) -> Any:
        requests.put(request)
        return replies.get() if not solution.done() else None

    with ThreadPoolExecutor(1) as thread:
        functions = {"next_request": next_request}
        solution = thread.submit(run_python, f"{_BOTH_SIDES}\nserve(next_request, {given!r})", code, functions)
        solution.add_done_callback(lambda _: replies.put(None))
        try:
            if replies.get() is None:
                return f"The code ended before any test. {_last_line(solution.result())}".strip()
            program = f"{_BOTH_SIDES}\nrun_tests(ask, {tests.entry_point!r}, {given!r})"
            result = run_python(program, "\n".join(tests.asserts), {"ask": ask})
            has_ended_early = solution.done()
        finally:
            have_ended.set()
            requests.put(None)
    if has_ended_early:
        return f"The code ended during the tests. {_last_line(solution.result())}".strip()
    return "" if result.status == "ok" else _last_line(result)


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().splitlines()]


def _last_line(result: ProgramResult) -> str:
    return result.output.rpartition("\n")[2][:200] if result.status != "ok" else ""
