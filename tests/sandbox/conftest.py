import pytest
from sandboxes import MAX_CHARS, machine_has

from grpocli.sandbox.python import KINDS, PythonSandbox


@pytest.fixture(scope="session", params=KINDS)
def kind(request):
    if not machine_has(request.param):
        pytest.skip(f"This machine lacks {request.param}.")
    return request.param


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A user's folder, with data and a module, which is on every search path."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "answers.jsonl").write_text("42")
    (folder / "golds.py").write_text("GOLD = 42")
    return folder


@pytest.fixture(scope="session")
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
