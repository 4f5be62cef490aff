import pytest
from talks import Talk, chat_format_of

from grpocli.sandbox.python import PythonSandbox


@pytest.fixture(scope="session")
def any_sandbox():
    sandbox = PythonSandbox(10, 1000)
    yield sandbox
    sandbox.close()


@pytest.fixture
def talk(any_sandbox):
    talks = []

    def begin(template, **flags):
        talks.append(Talk(chat_format_of(template) if isinstance(template, str) else template, any_sandbox, **flags))
        return talks[-1]

    yield begin
    for each in talks:
        each.close()
