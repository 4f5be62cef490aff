"""The manual's table of the sandbox's limits, row by row and under each kind. The figures are read from the table."""

import math
import os
import re
import socket

import pytest
from sandboxes import LOST, assert_denied
from tiny import ROOT

from grpocli.sandbox import limits
from grpocli.sandbox.python import Outcome

_TABLE = (ROOT / "docs" / "tools.md").read_text().partition("| The code | Limit |\n|---|---|\n")[2].partition("\n\n")[0]
ROWS = dict(re.findall(r"^\| (.*?) \| (.*) \|$", _TABLE, re.MULTILINE))
TESTED = set()


def row(name):
    """Marks a test as one of that row."""
    TESTED.add(name)
    return lambda test: test


def figure(name, unit):
    return int(re.search(rf"([\d,]+) {unit}", ROWS[name])[1].replace(",", ""))


def is_refused(outcome):
    return outcome.status == "error" and bool(re.search("No space left|File too large|too much to files", outcome.text))


def test_every_row_has_a_test():
    assert ROWS.keys() == TESTED


@row("Reading")
def test_the_offered_libraries_load_and_no_other_package_can_be_read(session):
    modules = "bz2, calendar, csv, ctypes, difflib, hashlib, numpy.ma, sympy.stats, unicodedata, xml.dom, zoneinfo"
    assert session.run(f"import importlib\nimportlib.invalidate_caches()\nimport {modules}") == Outcome("", "ok")
    assert_denied(session, f"open({pytest.__file__!r})")


@row("Reading")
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


@row("Writing")
def test_the_whole_allowance_can_be_written_as_one_file_or_as_many_in_folders(open_session):
    size, count = figure("Writing", "MiB") << 20, figure("Writing", "files")
    session = open_session()
    for _ in range(2):  # Deleting it makes room for the next call.
        assert session.run(f"import os\nopen('a', 'wb').write(bytes({size}))") == Outcome(str(size), "ok")
        assert session.run("os.remove('a')").status == "ok"
    many = f"os.makedirs('a/b')\nfor n in range({count - 2}): open(f'a/b/{{n}}', 'w').write('x')"
    assert session.run(many) == Outcome("", "ok")
    tidy = "import shutil\nos.rename('a/b/0', 'a/0')\nshutil.move('a/0', '.')\nshutil.rmtree('a')\nos.listdir()"
    assert session.run(tidy) == Outcome("['0']", "ok")
    assert session.run("import tempfile\nwith tempfile.TemporaryDirectory(): pass") == Outcome("", "ok")


@row("Writing")
@pytest.mark.parametrize(
    "cells",
    [
        ["with open('a', 'wb') as file: file.write(bytes(SIZE + 1))"],
        ["open('a', 'wb').write(bytes(SIZE))", "os.mkdir('b')\nopen('b/b', 'wb', 0).write(b'x')"],
        ["kept = [unnamed(SIZE // 4) for _ in range(4)]", "unnamed(1)"],
        ["len([unnamed(SIZE // 4) for _ in range(5)])"],
        ["for n in range(COUNT + 1): open(str(n), 'w')"],
        ["for n in range(COUNT + 1): os.mkdir('a' * 200), os.chdir('a' * 200)"],
    ],
    ids=["one file", "two calls", "unnamed", "unnamed and closed", "files", "folders"],
)
def test_a_byte_or_a_file_more_is_refused(session, cells):
    session.run(
        f"import os, tempfile\nSIZE, COUNT = {figure('Writing', 'MiB') << 20}, {figure('Writing', 'files')}\n"
        "def unnamed(size):\n    (file := tempfile.TemporaryFile(buffering=0)).write(bytes(size))\n    return file"
    )
    *allowed, last = map(session.run, cells)
    assert [each.status for each in allowed] == ["ok"] * len(allowed)
    assert is_refused(last), last


@row("Writing")
def test_nothing_is_kept_where_it_cannot_be_counted(session):
    assert_denied(session, "import mmap; mmap.mmap(-1, 4096)")
    assert_denied(session, "os.mkdir('closed', 0o300)")
    assert_denied(session, "os.symlink('.', 'link')")


@row("Network, processes, threads, your variables")
def test_the_users_variables_are_out_of_reach(session):
    assert session.run("import os\n{'USERS_TOKEN', 'PYTHONPATH', 'LD_LIBRARY_PATH'} & set(os.environ)").text == "set()"
    for process in ("self", os.getpid()):
        assert_denied(session, f"open('/proc/{process}/environ')")


@row("Network, processes, threads, your variables")
@pytest.mark.parametrize(
    "family, style", [("AF_INET", "SOCK_STREAM"), ("AF_INET", "SOCK_DGRAM"), ("AF_UNIX", "SOCK_STREAM")]
)
def test_there_is_no_network(session, family, style):
    with socket.socket(getattr(socket, family), getattr(socket, style)) as server:
        server.bind(("127.0.0.1", 0) if family == "AF_INET" else "")
        if style == "SOCK_STREAM":
            server.listen()
        assert_denied(session, f"socket.socket(socket.{family}, socket.{style}).connect({server.getsockname()!r})")


@row("Network, processes, threads, your variables")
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


@row("Time")
def test_the_limit_is_on_the_cpu_time_of_each_call(sandbox, open_session, monkeypatch):
    monkeypatch.setattr(sandbox, "_cpu_seconds", 0.2)
    session = open_session()
    burn = "import time\nend = time.process_time() + {}\nwhile time.process_time() < end: pass".format
    cells = [*[burn(0.08)] * 3, "time.sleep(0.25)", burn(0.25)]
    assert [session.run(code).status for code in cells] == [*["ok"] * 4, "timeout"]


@row("Time")
def test_each_call_may_sleep_for_a_time(session, monkeypatch):
    assert figure("Time", "seconds of sleep") == limits.BLOCKED_SECONDS
    monkeypatch.setattr(limits, "BLOCKED_SECONDS", 0.17)
    cells = [f"import time\ntime.sleep({seconds})" for seconds in (0.12, 0.12, 1000)]
    assert [session.run(code).status for code in cells] == ["ok", "ok", "timeout"]


@row("Memory")
def test_nearly_all_of_the_memory_can_be_had_and_no_more(session):
    size = figure("Memory", "GiB") << 30
    assert session.run(f"import numpy\nheld = numpy.zeros({size * 3 // 4}, 'b')") == Outcome("", "ok")
    assert session.run(f"numpy.zeros({size // 4}, 'b')") == Outcome(f"The code ran out of memory. {LOST}", "error")


@row("Your functions")
def test_functions_take_and_give_any_integer_and_have_limits(open_session):
    calls = []
    session = open_session(gcd=math.gcd, square=lambda n: [n * n], size=len, note=lambda: calls.append(1))
    assert session.run("gcd(10**5000, 4), square(-(10**5000)) == [10**10000]") == Outcome("(4, True)", "ok")
    size = figure("Your functions", "MiB") << 20
    assert session.run(f"size('x' * {size - 100})").text == str(size - 100)
    assert session.run(f"size('x' * {size})").text.startswith("ValueError: A tool's arguments")
    assert "calling tools more than" in session.run("while True: note()").text
    assert len(calls) == figure("Your functions", "times")


@row("Python variables")
@pytest.mark.parametrize(
    "code, are_kept", [("1 / 0", True), ("exit(1)", True), ("import os\nos._exit(1)", False), ("while 1: pass", False)]
)
def test_variables_are_lost_only_by_a_crash_or_a_limit(sandbox, open_session, monkeypatch, code, are_kept):
    monkeypatch.setattr(sandbox, "_cpu_seconds", 0.1)
    session = open_session()
    session.run("x = 1")
    assert (LOST not in session.run(code).text) == are_kept
    assert (session.run("'x' in dir()").text, open_session().run("'x' in dir()").text) == (str(are_kept), "False")
