"""The Python sandbox under each kind, tried only on files, servers and processes that the tests make."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from sandboxes import LOST, MAX_CHARS, assert_denied, family, has_ended, machine_has, wait_until

from grpocli.errors import RunError, UserError
from grpocli.sandbox import folders, limits, proof, python, readable
from grpocli.sandbox.outcome import compose
from grpocli.sandbox.python import Outcome, PythonSandbox

CHANNEL = "import sys\nchannel = sys._getframe(1).f_locals['self']._channel\n"


@pytest.mark.parametrize(
    "code, text, status",
    [
        ("", "", "ok"),
        ("print(1)\nNone", "1\n", "ok"),
        ("print(1, end='')\n'a'", "1\n'a'", "ok"),
        ("import os, sys\nprint(1)\nprint('é', file=sys.stderr)\n_ = os.write(1, b'3')", "1\né\n3", "ok"),
        ("if __name__ == '__main__':\n    print(len(str(10**5000)))", "5001\n", "ok"),
        ("import sympy as s\ns.solve(s.Symbol('x')**2 - 4)", "[-2, 2]", "ok"),
        ("import numpy as n\nn.linalg.solve([[2.]], [6.]).tolist(), n.fft.fft([1]).size", "([3.0], 1)", "ok"),
        ("import dataclasses, zlib\n@dataclasses.dataclass\nclass A:\n    x: 'int'\nA(1)", "A(x=1)", "ok"),
        ("import os\nos.getcwd(), object()", "('.', <object object at 0x...>)", "ok"),
        ("print(1)\n1 / 0", "1\nZeroDivisionError: division by zero", "error"),
        ("print(1)\n(", "SyntaxError: '(' was never closed", "error"),
        ("raise ValueError('a\\nb\\ud800')", "ValueError: a b?", "error"),
        ("input()", "EOFError: EOF when reading a line", "error"),
        ("print(1)\nexit()", "1\nThe code called exit(). Its variables were kept.", "ok"),
        ("exit(3)", "The code called exit(3). Its variables were kept.", "error"),
    ],
)
def test_code_runs_as_in_a_notebook(session, code, text, status):
    session.run("kept = 7")
    assert session.run(code) == Outcome(text, status)
    assert session.run("kept") == Outcome("7", "ok")


def test_variables_and_files_last_through_one_session(open_session):
    first, second = open_session(), open_session()
    first.run("import math, os\nx = math.pi = 3\nopen('note', 'w').write('hello')")
    assert first.run("x, open('note').read()").text == "(3, 'hello')"
    folder = bytes.fromhex(first.run("print(os.getcwd().encode().hex())").text).decode()
    assert second.run("import math, os\n'x' in dir(), math.pi > 3, os.listdir()").text == "(False, True, [])"
    assert_denied(second, f"open({folder + '/note'!r})")
    assert_denied(second, "open('../left', 'w')")
    first.close()
    assert not os.path.exists(folder)


def test_a_session_has_a_process_only_from_its_first_call_until_it_is_closed(sandbox, open_session):
    before = len(family(sandbox))
    session = open_session()
    assert len(family(sandbox)) == before
    session.run("1")
    assert len(family(sandbox)) == before + 1
    session.close()
    assert len(family(sandbox)) == before


def test_many_sessions_are_used_from_many_threads(open_session):
    sessions = [open_session(seed) for seed in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: sessions[n].run(f"x = {n}"), range(40)))
    with ThreadPoolExecutor(8) as pool:  # The threads that started the sessions have ended.
        assert list(pool.map(lambda session: session.run("x").text, sessions)) == [str(n) for n in range(40)]


@pytest.mark.parametrize(
    "code, text, status",
    [
        ("print(1)\nimport os\nos._exit(0)", "1\nThe Python process crashed or exited.", "error"),
        ("import ctypes\nctypes.string_at(0)", "The Python process crashed or exited.", "error"),
        ("bytearray(3 << 30)", "The code ran out of memory.", "error"),
        ("import time\ntime.sleep(1000)", "The code was stopped after waiting for 0.1 s.", "timeout"),
        ("while True: print(1)", "The code was stopped after 0.1 s of CPU time.", "timeout"),
        ("import os\nwhile True: os.write(1, b'x')", "The code was stopped after 0.1 s of CPU time.", "timeout"),
        ("9 ** 9 ** 9", "The code was stopped after 0.1 s of CPU time.", "timeout"),
    ],
)
def test_a_session_works_again_after_its_process_is_lost(sandbox, open_session, monkeypatch, code, text, status):
    if "waiting" in text:
        monkeypatch.setattr(limits, "BLOCKED_SECONDS", 0.1)
    if "CPU" in text:
        monkeypatch.setattr(sandbox, "_cpu_seconds", 0.1)
    session = open_session()
    session.run("x = open('note', 'w')")
    assert session.run(code) == Outcome(f"{text} {LOST}", status)
    monkeypatch.undo()
    assert session.run("import os\n'x' in dir(), os.listdir()") == Outcome("(False, [])", "ok")


def test_long_output_is_cut_and_the_error_survives(session):
    text = session.run("print('é' * 10**7)\n1 / 0").text
    assert len(text) == MAX_CHARS
    assert text.endswith("é[... output cut]\nZeroDivisionError: division by zero")
    assert session.run("'😀' * 10**6").text.endswith("😀[... output cut]")


def test_text_is_cut_exactly_when_it_does_not_fit():
    for size in range(1, 50):
        for printed, ending in [("p" * a, "e" * b) for a in range(0, 50, 7) for b in range(0, 50, 7)]:
            whole = "\n".join(filter(None, [printed, ending]))
            text = compose(printed, ending, "/folder", size)
            assert len(text) <= size
            assert (text == whole) == (len(whole) <= size)


def test_functions_run_in_the_calling_thread(open_session):
    class Refused(KeyError):
        pass

    def refuse():
        raise Refused("no")

    session = open_session(echo=lambda *a, **k: [a, k], thread=threading.get_ident, path=Path, refuse=refuse)
    code = "import numpy, sympy\necho(numpy.arange(2), sympy.Integer(3), key=None)"
    assert session.run(code).text == "[[[0, 1], 3], {'key': None}]"
    assert session.run("thread(), path('a')").text == f"({threading.get_ident()}, 'a')"
    assert session.run("refuse()") == Outcome("Refused: 'no'", "error")
    assert session.run("try:\n    refuse()\nexcept KeyError:\n    print('caught')").text == "caught\n"
    assert session.run("echo(print)").text.startswith("TypeError: A tool takes")


@pytest.mark.parametrize(
    "message",
    [
        r"b'\xff\n'",
        r"b'[' * 10**5 + b'\n'",
        r"b'x' * 2**21",
        r"""b'{"status": "timeout", "ending": ""}\n'""",
        r"""b'{"status": "ok", "ending": 1}\n'""",
        r"""b'{"\\u0000integer": []}\n'""",
        r"""b'{"function": "eval", "args": [], "kwargs": {}}\n'""",
    ],
)
def test_a_malformed_message_is_an_error(session, message):
    outcome = session.run(f"{CHANNEL}channel.sendall({message})")
    assert outcome == Outcome(f"The code sent the sandbox a message that it could not read. {LOST}", "error")
    assert session.run("1") == Outcome("1", "ok")


def test_code_that_claims_to_have_finished_does_not_run_on(sandbox, session):
    session.run(CHANNEL + r"""channel.sendall(b'{"status": "ok", "ending": ""}\n')""" + "\nwhile True: pass")
    wait_until(lambda: family(sandbox)[-1].status() == psutil.STATUS_STOPPED)


def test_results_follow_from_the_seed_and_a_dead_sandbox_raises(kind, sandbox, open_session):
    code = """import numpy, random, sympy, uuid
print(random.random(), random.Random().random(), numpy.random.rand(), numpy.random.default_rng().random())
print(sympy.randprime(2, 10**9), uuid.uuid4().int)
hash('a'), sympy.Dummy().dummy_index"""
    other = PythonSandbox(10, MAX_CHARS, kind)
    session = other.session(2**40)
    outcome = session.run(code)
    assert outcome.status == "ok"
    assert outcome == open_session(2**40).run(code)
    assert set(outcome.text.split()[:6]).isdisjoint(open_session(1).run(code).text.split())

    *_, server, child = family(other)
    server.kill()
    wait_until(lambda: has_ended(child))
    for asked in (session, other.session(0)):
        with pytest.raises(RunError, match="sandbox has ended"):
            asked.run("1")
    other.close()
    assert not other._warm.root or not os.path.exists(other._warm.root.path)


TRAINER = """
import os, signal, sys, threading, time
from grpocli.sandbox.python import PythonSandbox
made = []
thread = threading.Thread(target=lambda: made.append(PythonSandbox(1000, 100, sys.argv[1])))
thread.start(), thread.join()
idle = made[0].session(0)
idle.run("x = open('note', 'w').write('a')")
for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
    os.killpg(0, number)
text = idle.run("x").text
made[0].session(0, {"say": lambda: print(text, flush=True)}).run("say()\\nwhile True: pass")
"""


def test_the_sandbox_outlives_signals_but_not_the_trainer(kind, tmp_path):
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-c", TRAINER, kind]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, start_new_session=True) as trainer:
        try:
            assert trainer.stdout.readline() == b"1\n"
            processes = psutil.Process(trainer.pid).children(recursive=True)
        finally:
            trainer.send_signal(signal.SIGKILL)
    assert len(processes) >= 3
    wait_until(lambda: all(map(has_ended, processes)))
    assert list(tmp_path.iterdir()) == []


def test_what_a_killed_run_left_is_removed_by_the_next_and_a_living_runs_folder_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if not machine_has("landlock"):
        pytest.skip("This machine lacks landlock.")
    command = [sys.executable, "-c", TRAINER, "landlock"]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment, start_new_session=True) as trainer:
        trainer.stdout.readline()
        processes = [*psutil.Process(trainer.pid).children(recursive=True), psutil.Process(trainer.pid)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in reversed(processes) if number == signal.SIGSTOP else processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
    wait_until(lambda: all(map(has_ended, processes)))
    assert list(tmp_path.glob("grpo-sandbox-*/*/note"))
    living = folders.Root()
    PythonSandbox(1, 100).close()
    assert list(tmp_path.iterdir()) == [Path(living.path)]
    living.remove()


def test_a_tree_of_any_depth_is_removed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2 * sys.getrecursionlimit()):
        os.mkdir("deeper")
        os.chdir("deeper")
        Path("file").touch()
    folders.remove_tree(str(tmp_path / "deeper"))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "code, given, output, status",
    [
        ("print(int(input()) + int(input()))\n7", "1\n2\n", "3\n", "ok"),
        ("import sys\nprint(len(sys.stdin.buffer.read()))", "é\r\n" * 10**5, "400000\n", "ok"),
        ("print(open(0).read()[::-1])", "ab", "ba\n", "ok"),
        ("import os\nprint(os.read(0, os.fstat(0).st_size))", "ab", "b'ab'\n", "ok"),
        ("import os\nos.write(0, b'x')", "ab", "OSError: [Errno 9] Bad file descriptor", "error"),
        ("import os, sys\nprint(1, file=sys.stderr)\nos.write(2, b'1')\nprint(2)\nsys.exit()", "", "2\n", "ok"),
        ("import atexit\natexit.register(print, 1)\nout = open(1, 'w')\nout.write('2')", "", "1\n2", "ok"),
        ("print('x' * 10**5, end='')", "", "x" * 10**5, "ok"),
        ("print(1)\nexit(2)", "", "1\nThe code called exit(2).", "error"),
        ("input()", "", "EOFError: EOF when reading a line", "error"),
        ("import os\nos._exit(0)", "", "The Python process crashed or exited.", "error"),
    ],
    ids=lambda each: each[:30],
)
def test_a_program_reads_its_input_and_gives_its_standard_output(sandbox, code, given, output, status):
    before = len(family(sandbox))
    assert sandbox.run_python(code, given) == (output, status)
    assert len(family(sandbox)) == before


def test_a_sandbox_that_leaks_is_refused(kind, monkeypatch, tmp_path):
    shown = readable.find_readable()
    monkeypatch.setattr(proof.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(python, "find_readable", lambda: replace(shown, paths=[*shown.paths, str(tmp_path)]))
    with pytest.raises(UserError, match=f"{kind}: Code that tried to read a file outside its folder was not denied"):
        PythonSandbox(1, 100, kind)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems are refused earlier.")
def test_a_refusal_names_each_reason_and_the_way_out(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr("landlockpy.supported", lambda: False)
    with pytest.raises(UserError, match=r"bubblewrap: .* Install bubblewrap.\n  landlock: .* no Landlock. Use Linux"):
        PythonSandbox(1, 100)


def test_macos_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(UserError, match="only on Linux"):
        PythonSandbox(1, 100)
