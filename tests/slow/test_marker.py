"""The `eagerly` marker with tasks that crash, hang or are killed, under xdist, and in a debugger."""

import json
import os
import re
import sys
import time

import pexpect
import pytest

from tests.support.arrays import W0, W1
from tests.support.pytest_suites import run_suite

GOING_WRONG = """
import ctypes, re, signal, sys, threading, time
import pytest, measured

@pytest.mark.eagerly(worker=2)
def test_crash(task):
    task.agent.barrier("start")
    if task.index == 1:
        ctypes.string_at(0)
    task.agent.barrier("end")

@pytest.mark.xdist_group("pool")
class TestInOnePool:
    @pytest.mark.eagerly(worker=2, pool=True)
    def test_restart(self, task, worker_id):
        assert worker_id.startswith("gw")
        if task.index == 1 and task.incarnation == 1:
            task.runner.restart(task.name)
        if task.index == 1:
            measured.after_restart()
            assert task.incarnation == 1

    @pytest.mark.eagerly(worker=2, pool=True)
    def test_requested_exit(self, task):
        if task.index == 1:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
            task.runner.kill(task.name, signal.SIGTERM)
            threading.Event().wait()
        next(member for member in task.agent.watch_members() if member.state == "failed")
        time.sleep(4)  # After a real failure, this task would be stopped within 3 s.
        raise ValueError("ran to its end")

    @pytest.mark.eagerly(worker=2, pool=True)
    def test_breakpoint(self):
        breakpoint()

    @pytest.mark.eagerly(worker=2, pool=True, timeout=3)
    def test_hang(self, task):
        print("stuck", task.index)
        re.fullmatch("(a+)+b", "a" * 99) if task.index else task.agent.get("never")

@pytest.fixture
def never_ends():
    yield
    threading.Event().wait()

@pytest.mark.eagerly(worker=1)
def test_hung_teardown(never_ends):
    raise ValueError("the cause")

@pytest.mark.eagerly(worker=2, isolate_network=True)
def test_faults(task):
    task.agent.barrier("start")
    if task.index == 0:
        task.runner.partition(task.name)
        task.runner.kill("/job:worker/task:1")
        task.runner.heal()
    else:
        threading.Event().wait()
"""

DEBUGGED = """
import pytest

@pytest.mark.eagerly(worker=2, pool=True)
def test_start():
    pass

@pytest.mark.eagerly(worker=2, pool=True, timeout=3)
def test_breakpoint(task):
    secret = 100 + task.index
    if task.index == 1:
        breakpoint()
    task.agent.barrier("end")

@pytest.mark.eagerly(worker=2, pool=True)
def test_failure(task):
    secret = 200 + task.index
    assert task.index == 0
    task.agent.barrier("end")

@pytest.mark.eagerly(worker=2, pool=True)
def test_quit():
    breakpoint()

def test_never_reached():
    pass
"""


def test_crashes_hangs_and_faults_under_xdist(tmp_path):
    files = {"test_wrong.py": GOING_WRONG, "measured.py": "def after_restart():\n    return 1\n"}
    options = ["-n2", "--dist=loadgroup", "--cov=measured", "--cov-report=json", "--show-capture=no", "-rp"]
    run = run_suite(tmp_path, files, *options)

    first, others = run.sections["test_crash"].split("The other tasks:\n")
    assert first.startswith(f"{W1} was killed by SIGSEGV") and "in test_crash" in first and "pluggy" not in first
    assert others.startswith(f"  {W0} raised eagerly.errors.InternalError")

    hang = run.sections["TestInOnePool.test_hang"]
    assert hang.startswith("Timed out after 3 s waiting for /job:worker/task:0-1") and "_pytest" not in hang
    assert re.search(rf"(?s)in get\n.*in test_hang.*\[{W0}\] stuck 0.*in fullmatch\n.*\[{W1}\] stuck 1", hang)

    assert re.match(rf"(?s){W0} raised ValueError: the cause.*hung.*in never_ends", run.sections["test_hung_teardown"])
    assert run.sections["TestInOnePool.test_restart"].startswith(f"{W1} raised AssertionError: assert 2 == 1")
    assert run.sections["TestInOnePool.test_requested_exit"].startswith(f"{W0} raised ValueError: ran to its end")
    assert "Run the test with -n0" in run.sections["TestInOnePool.test_breakpoint"]
    assert "PASSED test_wrong.py::test_faults" in run.output
    assert json.loads((tmp_path / "coverage.json").read_text())["totals"]["missing_lines"] == 0


def test_a_debugger_opens_in_the_task_and_suspends_the_timeout(tmp_path):
    (tmp_path / "test_debugged.py").write_text(DEBUGGED)
    arguments = ["-m", "pytest", "--pdb", "--color=no"]
    terminal = pexpect.spawn(sys.executable, arguments, cwd=tmp_path, timeout=60, encoding="utf-8")
    try:
        terminal.expect_exact(f"Debugging {W1}")
        terminal.expect_exact("(Pdb)")
        time.sleep(4)  # This is longer than the test's timeout.
        terminal.sendline("p secret")
        terminal.expect_exact("101")
        terminal.sendline("continue")

        terminal.expect_exact(f"Debugging {W1}")
        terminal.expect_exact("assert 1 == 0")
        terminal.expect_exact("(Pdb)")
        terminal.sendline("p secret, task.agent.increment('the agent still works', 7)")
        terminal.expect_exact("(201, 7)\r\n")
        terminal.expect_exact("(Pdb)")
        terminal.sendline("continue")

        # Task 0 now fails at its barrier, and gets no prompt.
        terminal.expect_exact("(Pdb)")
        assert "test_quit" in terminal.before and "InternalError" not in terminal.before
        assert os.tcgetpgrp(terminal.child_fd) != terminal.pid
        terminal.sendline("quit")
        terminal.expect_exact("Quitting debugger")
        terminal.expect_exact("1 failed, 2 passed")
        terminal.expect(pexpect.EOF)
    finally:
        terminal.close(force=True)
    assert terminal.exitstatus == pytest.ExitCode.INTERRUPTED
