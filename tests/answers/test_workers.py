"""The grader's worker processes."""

import signal

import psutil
import pytest

from grpocli.answers.grader import Grader
from grpocli.records import Reason


@pytest.mark.slow
def test_a_killed_graders_failure_is_not_remembered_and_a_long_timeout_works():
    with Grader(cpu_seconds=1e6) as grader:
        assert grader.grade("\\boxed{a+a}", ("2a",)).correct
        (child,) = psutil.Process(grader._workers[0].process.pid).children()
        child.send_signal(signal.SIGKILL)
        assert grader.grade("\\boxed{b+b}", ("2b",)).reason is Reason.ERROR
        assert grader.grade("\\boxed{b+b}", ("2b",)).correct
