"""The `multiprocess` marker and its fixtures. Tests that must fail run in a child pytest, whose report is checked."""

import os
import re
import sys

import pytest

from eagerly import xp
from tests.support.arrays import W0, W1, M, assert_equals
from tests.support.processes import Processes

FAILING_TESTS = """
import ctypes, os, re, threading, unittest, warnings
import pytest

three = pytest.mark.multiprocess(worker=3)
one = pytest.mark.multiprocess(worker=1, pool=True)

@three
@pytest.mark.parametrize("how", ["raise", "segfault", "exit"])
def test_first_cause(task, how):
    task.agent.barrier("start")
    if task.index == 1:
        print("last words", end="")
        {"raise": lambda: 1 / 0, "segfault": lambda: ctypes.string_at(0), "exit": lambda: os._exit(0)}[how]()
    task.agent.barrier("end")

@pytest.mark.multiprocess(worker=2, timeout=8)
def test_hang(task):
    print("stuck", task.index)
    re.fullmatch("(a+)+b", "a" * 99) if task.index else task.agent.get("never")

@one
def test_assertion():
    assert {"same": 1, "other": 2} == {"same": 1, "other": 3}

@one
def test_unpicklable_error():
    raise ValueError(threading.Lock())

@one
async def test_coroutine():
    assert "awaited" == "skipped"

class OwnWarning(UserWarning):
    pass

@one
@pytest.mark.filterwarnings("error", "ignore:harmless", "ignore::test_wrong.OwnWarning")
async def test_warning_filters():
    warnings.warn("harmless")
    warnings.warn("own", OwnWarning)
    warnings.warn("old", DeprecationWarning)

@one
def test_unpicklable_fixture(capsys):
    pass

@pytest.mark.multiprocess
def test_no_jobs():
    pass

def test_no_marker(task):
    pass

class TestCase(unittest.TestCase):
    @one
    def test_unittest(self):
        pass

@three
def test_skip(task):
    if task.index == 2:
        pytest.skip("no accelerator")
    task.agent.barrier("all")

@one
def test_xfail():
    pytest.xfail("known")

@one
@pytest.mark.xfail(raises=KeyError, strict=True)
def test_marked_xfail():
    {}["key"]

@pytest.mark.multiprocess(worker=2)
def test_failure_beats_skip(task):
    if task.index == 0:
        pytest.skip("first")
    next(member for member in task.agent.watch_members() if member.state == "failed")
    pytest.fail("real")
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Return the child pytest's whole output, and each failed test's section of it by test name."""
    with Processes(tmp_path_factory.mktemp("going_wrong")) as processes:
        (processes.folder / "test_wrong.py").write_text(FAILING_TESTS)
        run = processes.start(sys.executable, "-m", "pytest", "-rsx", "--show-capture=no", "-n", "2")
        assert run.finish() == 1
    _, *pieces = re.split(r"(?m)^_+ (?:ERROR at setup of )?(\S+) _+\n(?:\[gw.*\n)?", run.output)
    return {"all": run.output, **dict(zip(pieces[::2], pieces[1::2], strict=True))}


@pytest.mark.xdist_group("report")
class TestReports:
    @pytest.mark.parametrize(
        ("how", "headline", "detail"),
        [
            ("raise", "raised ZeroDivisionError", "lambda: 1 / 0"),
            ("segfault", "was killed by SIGSEGV", "in test_first_cause"),
            ("exit", "exited with status 0 before its function returned", ""),
        ],
    )
    def test_the_root_cause_comes_first_and_other_tasks_are_summarised(self, report, how, headline, detail):
        first, others = report[f"test_first_cause[{how}]"].split("The other tasks:\n")
        assert first.startswith(f"{W1} {headline}") and detail in first and f"[{W1}] last words" in first
        assert others.startswith("  /job:worker/task:0,2 ") and "Traceback" not in others

    def test_a_hang_shows_every_stack_and_output_even_if_the_gil_is_held(self, report):
        text = report["test_hang"]
        assert text.startswith("Timed out after 8 s waiting for /job:worker/task:0-1")
        assert re.search(
            rf"(?s)in get\n.*in test_hang.*\[{W0}\] stuck 0.*in fullmatch\n.*in test_hang.*\[{W1}\] stuck 1", text
        )

    def test_assertions_keep_their_detail(self, report):
        assert "{'other': 2} != {'other': 3}" in report["test_assertion"]

    def test_an_error_that_cannot_be_pickled_shows_its_traceback(self, report):
        assert "raise ValueError(threading.Lock())" in report["test_unpicklable_error"]

    def test_warning_filters_apply_in_the_children(self, report):
        assert "raised DeprecationWarning: old" in report["test_warning_filters"].splitlines()[0]

    def test_no_test_passes_without_its_body_running(self, report):
        assert "'awaited' == 'skipped'" in report["test_coroutine"]
        assert "'capsys' cannot be sent" in report["test_unpicklable_fixture"]
        assert "has no task" in report["test_no_jobs"]
        assert "needs a marker" in report["test_no_marker"]
        assert "cannot run a unittest.TestCase" in report["TestCase.test_unittest"]
        assert "passed" not in report["all"].splitlines()[-1]

    def test_a_child_can_skip_or_xfail_but_not_hide_a_failure(self, report):
        assert re.search(r"SKIPPED \[1\] test_wrong.py:\d+: no accelerator", report["all"])
        assert "1 skipped, 2 xfailed" in report["all"]
        assert report["test_failure_beats_skip"].startswith(f"{W1} raised Failed: real")


@pytest.mark.multiprocess(worker=2, ps=1)
@pytest.mark.parametrize("word", ["one"])
def test_a_marked_test_takes_parameters_and_fixtures(task, word, tmp_path):
    (tmp_path / f"{word}-{task.job}-{task.index}").write_text(str(os.getpid()))
    task.agent.barrier("written")
    assert len({path.read_text() for path in tmp_path.glob("one-*")}) == 3


@pytest.mark.multiprocess(worker=2, pool=True)
class TestInAPool:
    factor = 3

    @pytest.mark.parametrize("repeat", range(3))
    def test_each_test_has_a_run_of_its_own(self, task, repeat):
        task.agent.increment("count", self.factor)
        task.agent.barrier("counted")
        assert task.agent.get("count") == b"6"


@pytest.mark.parametrize("eagerly_cluster", [{"ps": 1}], indirect=True)
def test_the_cluster_fixture_is_connected(eagerly_cluster):
    assert_equals(xp.asarray(M, device="/job:ps/task:0"), M)
    assert eagerly_cluster.pid("/job:ps/task:0") != os.getpid()


def test_the_plugin_loads_nothing_heavy_until_it_is_used(processes):
    (processes.folder / "test_plain.py").write_text(
        "import sys\n"
        "def test_plain():\n"
        "    assert 'eagerly.pytest_plugin' in sys.modules\n"
        "    assert not {'grpc', 'numpy', 'cloudpickle', 'google.protobuf'} & set(sys.modules)\n"
    )
    run = processes.start(sys.executable, "-m", "pytest")
    assert run.finish() == 0, run.output
