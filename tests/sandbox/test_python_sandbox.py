"""The Python sandbox under each kind, tried only on files, servers and processes that the tests make."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from grpocli.errors import RunError, UserError
from grpocli.sandbox import limits, proof, warm
from grpocli.sandbox.outcome import compose
from grpocli.sandbox.python import KINDS, Outcome, PythonSandbox

MAX_CHARS = 400
LOST = "All variables and files were lost."
CHANNEL = "import sys\nchannel = sys._getframe(1).f_locals['self']._channel\n"


def machine_has(kind):
    """Asked of the machine and not of the sandbox, so that a broken sandbox fails rather than skips."""
    if sys.platform != "linux":
        return False
    if kind == "landlock":
        import landlockpy

        return landlockpy.supported()
    command = ["bwrap", "--unshare-all", "--cap-add", "CAP_SYS_ADMIN", "--ro-bind", "/", "/", "unshare", "-m", "true"]
    return bool(shutil.which("bwrap")) and subprocess.run(command, capture_output=True).returncode == 0


@pytest.fixture(scope="module", params=KINDS)
def kind(request):
    if not machine_has(request.param):
        pytest.skip(f"This machine lacks {request.param}.")
    return request.param


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A user's folder, with data and a module, which is on every search path."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "answers.jsonl").write_text("42")
    (folder / "golds.py").write_text("GOLD = 42")
    return folder


@pytest.fixture(scope="module")
def sandbox(kind, project):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        patch.syspath_prepend(project)
        patch.setenv("PYTHONPATH", str(project))
        patch.setenv("LD_LIBRARY_PATH", str(project), prepend=":")
        patch.setenv("USERS_TOKEN", "planted")
        started = PythonSandbox(10, MAX_CHARS, kind)
    yield started
    started.close()


@pytest.fixture
def open_session(sandbox):
    sessions = []

    def opened(seed=0, **functions):
        sessions.append(sandbox.session(seed, functions))
        return sessions[-1]

    yield opened
    for session in sessions:
        session.close()


@pytest.fixture
def session(open_session):
    return open_session()


def family(sandbox):
    first = psutil.Process(sandbox._warm.pid)
    return [first, *first.children(recursive=True)]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def assert_denied(session, code):
    attempt = f"import fcntl, os, resource, socket\ntry:\n    {code}\nexcept OSError:\n    print('denied')"
    assert session.run(attempt) == Outcome("denied\n", "ok"), code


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


def test_the_limit_is_on_the_cpu_time_of_each_call(sandbox, open_session, monkeypatch):
    monkeypatch.setattr(sandbox, "_cpu_seconds", 0.2)
    session = open_session()
    burn = "import time\nend = time.process_time() + 0.08\nwhile time.process_time() < end: pass"
    assert [session.run(code).status for code in [burn, burn, burn, "time.sleep(0.25)"]] == ["ok"] * 4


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


def test_files_are_limited_in_size_and_number(open_session):
    assert "File too large" in open_session().run(f"open('a', 'wb').write(bytes({2 * limits.FILE_BYTES}))").text
    for count, size in [(5, limits.FILE_BYTES), (limits.FOLDER_FILES + 1, 1)]:
        outcome = open_session().run(f"for n in range({count}): open(str(n), 'wb', 0).write(bytes({size}))\n" * 2)
        assert outcome.status == "error"
        assert "No space left" in outcome.text or "too much to files" in outcome.text


def test_the_users_files_are_out_of_reach(session, project):
    file = project / "answers.jsonl"
    before = file.stat()
    for code in [
        "open(F)",
        "open(F, 'a')",
        "open(F + '.new', 'w')",
        "os.listdir(os.path.dirname(F))",
        "os.open(F, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(F, 0)",
        "os.chmod(F, 0o777)",
        "os.chown(F, os.getuid(), -1)",
        "os.utime(F, (0, 0))",
        "os.setxattr(F, 'user.a', b'')",
        "os.remove(F)",
        "os.rename(F, 'mine')",
        "os.link(F, 'mine')",
        f"open('/proc/{os.getpid()}/root' + F)",
    ]:
        assert_denied(session, f"F = {str(file)!r}; {code}")
    assert (file.read_text(), file.stat().st_ctime_ns) == ("42", before.st_ctime_ns)
    assert session.run("import golds").text.startswith("ModuleNotFoundError")
    assert_denied(session, f"open({__file__!r})")
    assert_denied(session, "open(os.__file__, 'a')")


def test_the_users_variables_are_out_of_reach(session):
    assert session.run("import os\n{'USERS_TOKEN', 'PYTHONPATH', 'LD_LIBRARY_PATH'} & set(os.environ)").text == "set()"
    for process in ("self", os.getpid()):
        assert_denied(session, f"open('/proc/{process}/environ')")


@pytest.mark.parametrize(
    "family, style", [("AF_INET", "SOCK_STREAM"), ("AF_INET", "SOCK_DGRAM"), ("AF_UNIX", "SOCK_STREAM")]
)
def test_there_is_no_network(session, family, style):
    with socket.socket(getattr(socket, family), getattr(socket, style)) as server:
        server.bind(("127.0.0.1", 0) if family == "AF_INET" else "")
        if style == "SOCK_STREAM":
            server.listen()
        assert_denied(session, f"socket.socket(socket.{family}, socket.{style}).connect({server.getsockname()!r})")


def test_code_cannot_start_or_reach_processes_or_raise_its_limits(session):
    for code in [
        "os.fork()",
        "os.execv(os.sys.executable, ['python'])",
        "os.kill(os.getpid() - 1, 0)",
        "fcntl.fcntl(1, fcntl.F_SETOWN, 1)",
        "os.setsid()",
    ]:
        assert_denied(session, code)
    assert session.run("import threading\nthreading.Thread().start()").text.startswith("RuntimeError")
    assert session.run("resource.setrlimit(resource.RLIMIT_AS, (-1, -1))").status == "error"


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
    assert session.run("echo('x' * 2**20)").text.startswith("ValueError: A tool's arguments")
    assert f"more than {limits.FUNCTION_CALLS} times" in session.run("while True: echo()").text


@pytest.mark.parametrize(
    "message",
    [
        r"b'\xff\n'",
        r"b'[' * 10**5 + b'\n'",
        r"b'x' * 2**21",
        r"""b'{"status": "timeout", "ending": ""}\n'""",
        r"""b'{"status": "ok", "ending": 1}\n'""",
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
    assert not other._warm._root or not os.path.exists(other._warm._root)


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


def test_a_sandbox_that_leaks_is_refused(kind, monkeypatch, tmp_path):
    readable = warm.readable_paths()
    monkeypatch.setattr(proof.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(warm, "readable_paths", lambda: [*readable, str(tmp_path)])
    with pytest.raises(UserError, match=f"{kind}: Code that tried to read a file outside its folder was not denied"):
        PythonSandbox(1, 100, kind)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems are refused earlier.")
def test_a_refusal_names_each_reason_and_the_way_out(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(warm, "interpreter", lambda: "/bin/false")
    with pytest.raises(UserError, match=r"bubblewrap: .* not installed.\n  landlock: .* status 1.\nInstall bubblewrap"):
        PythonSandbox(1, 100)


def test_macos_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(UserError, match="only on Linux"):
        PythonSandbox(1, 100)
