"""Interpreters are bounded by the host, and no result depends on the bounds."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sandboxes import LOST, family

from grpocli.cluster import host_memory
from grpocli.sandbox import limits
from grpocli.sandbox.capacity import Capacity, Host
from grpocli.sandbox.pool import Pool

GIB = 1 << 30


@pytest.fixture
def bound(sandbox, monkeypatch):
    def to(running=1, interpreters=99, suspended_bytes=GIB):
        monkeypatch.setattr(sandbox, "_pool", Pool(Capacity(running, interpreters, suspended_bytes, 1, 1)))

    return to


@given(st.builds(Host, st.integers(1, 256), st.integers(GIB, 4096 * GIB), st.integers(8, 10**6), st.integers(8, 10**6)))
def test_the_capacity_fits_any_host(host):
    capacity = host.capacity()
    assert 1 <= capacity.running <= capacity.interpreters
    assert (
        capacity.running == 1
        or capacity.running * limits.MEMORY_BYTES + capacity.suspended_bytes < host.memory_bytes / 3
    )
    assert 4 * capacity.interpreters <= host.descriptors / 2
    assert capacity.interpreters + 2 * capacity.calls + capacity.hung_calls <= 0.75 * host.tasks


def test_the_ranks_share_a_jobs_limits(tmp_path, monkeypatch):
    (tmp_path / "job" / "step").mkdir(parents=True)
    files = {"own": "0::/job/step", "job/memory.max": 2 * GIB, "job/pids.max": 64, "job/step/pids.max": "max"}
    for name, text in files.items():
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(host_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(host_memory, "_GROUPS", tmp_path)
    host = Host.measure(local_ranks=2)
    assert (host.memory_bytes, host.tasks) == (GIB, 32)


@dataclass(eq=False)
class Fake:
    alive: set
    size: int = 0
    seconds: float = 1.0

    def held_bytes(self):
        return self.size

    def seconds_to_replay(self):
        return self.seconds

    def end(self):
        self.alive.remove(self)


@given(st.integers(1, 6), st.integers(0, 30), st.lists(st.tuples(st.integers(0, 9), st.integers(0, 20)), max_size=40))
def test_the_pool_keeps_within_its_bounds_and_gives_each_session_its_own(most, most_bytes, steps):
    pool, alive, owned = Pool(Capacity(2, most, most_bytes, 1, 1)), set(), {}
    for session, size in steps:
        if not size:
            pool.discard(session)
            assert owned.get(session) not in alive
            continue
        with pool.lease(session) as lease:
            assert lease.interpreter is (owned[session] if owned.get(session) in alive else None)
            lease.interpreter = owned[session] = lease.interpreter or Fake(alive)
            alive.add(lease.interpreter)
            assert len(alive) <= most
            assert sum(each.size for each in alive - {lease.interpreter}) <= most_bytes
            lease.interpreter.size = size
    pool.close()
    assert not alive


def test_the_pool_keeps_what_takes_longest_to_replay():
    pool, alive = Pool(Capacity(1, 2, GIB, 1, 1)), set()
    for session, seconds in enumerate([5, 0.01, 0.02, 0.03]):
        with pool.lease(session) as lease:
            lease.interpreter = Fake(alive, 100, seconds)
            alive.add(lease.interpreter)
    assert {each.seconds for each in alive} == {5, 0.03}


CELLS = [
    "import random\nx = [ticket(), random.random()]\nopen('note', 'w').write(str(x))",
    "try:\n    fail()\nexcept KeyError as error:\n    x += [str(error), ticket()]\nprint(x, open('note').read())",
    "x.append(ticket())\n1 / 0",
    "print(x)\nimport os\nos._exit(ticket())",
    "y = ticket()\n'x' in dir()",
    "y, ticket()",
]


def fail():
    raise KeyError("no")


def test_sessions_that_are_put_away_give_the_same_and_call_no_function_twice(sandbox, open_session, bound):
    def outcomes():
        def play(seed):
            tickets = count()
            session = open_session(seed, fail=fail, ticket=tickets.__next__)
            return [session.run(code) for code in CELLS], next(tickets)

        before = len(family(sandbox))
        with ThreadPoolExecutor(4) as threads:
            return list(threads.map(play, range(4))), len(family(sandbox)) - before

    roomy, left_alive = outcomes()
    bound(interpreters=1)
    assert outcomes() == (roomy, 1)
    assert left_alive == 4
    assert [(cells[3].text.endswith(LOST), cells[5].text, calls) for cells, calls in roomy] == [(True, "(4, 5)", 6)] * 4


def test_memory_and_files_count_towards_the_sum(sandbox, open_session, bound):
    bound(suspended_bytes=60 << 20)
    before, sessions = len(family(sandbox)), [open_session() for _ in range(4)]
    cells = ["x = b'x' * (40 << 20)", "x = open('a', 'wb').write(bytes(40 << 20))", "x = 1", "x = 1"]
    alive = []
    for session, code in zip(sessions, cells, strict=True):
        session.run(code)
        alive.append(len(family(sandbox)) - before)
    assert alive == [1, 2, 2, 3]
    assert [session.run("bool(x)").text for session in sessions] == ["True"] * 4


def test_a_session_that_waits_for_a_function_lets_others_run(open_session, bound):
    bound(running=1, interpreters=2)
    all_are_waiting = threading.Barrier(4, timeout=60)
    sessions = [open_session(meet=all_are_waiting.wait) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(lambda session: session.run("meet()").text, sessions)) == ["0", "1", "2", "3"]


def test_a_recalled_call_is_replayed_from_its_record(open_session):
    first, second = open_session(ticket=count(7).__next__), open_session(ticket=fail)
    second.recall("lost = 1", "ok", [])
    second.recall("while True: pass", "timeout", [])
    second.recall("x = ticket(), ticket()", "ok", first.run("x = ticket(), ticket()").function_results)
    assert second.run("x, 'lost' in dir()").text == "((7, 8), False)"
