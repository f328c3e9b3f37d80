"""The `eagerly` marker. A child pytest runs each suite below, and the tests check what it reports.

Most of the marked tests use a pool, because a new process costs far more than a test does.
"""

import json
import re
from xml.etree import ElementTree

import pytest

from tests.support.arrays import W0, W1
from tests.support.pytest_suites import run_suite

CONFTEST = """
import os, pathlib, pytest
import eagerly as eg

def pytest_addoption(parser):
    parser.addoption("--colour")

def note(event):
    with open(pathlib.Path(__file__).with_name("events"), "a") as events:
        print(event, "in", "task" if "EAGERLY_TASK" in os.environ or "RANK" in os.environ else "parent", file=events)

@pytest.fixture(scope="session")
def server():
    note("server up")
    yield os.getpid()
    note("server down")

@eg.testing.parent_fixture(scope="session")
def parent_pid(server):
    return server

@pytest.fixture(scope="module")
def group(task, parent_pid):
    note("group up")
    os.environ["COLUMNS"] = "77"
    yield task
    task.agent.barrier("leaving")
    note("group down")

@pytest.fixture(autouse=True)
def everywhere(request):
    request.node.was_prepared = True
"""

PASSING = """
import asyncio, decimal, json, logging, os, unittest, warnings
from unittest import mock
import pytest, pytest_asyncio
import eagerly as eg
import measured

decimal.getcontext().prec = 5
pytestmark = pytest.mark.eagerly(worker=2, pool=True)

@pytest.fixture(params=["a", "b"])
def patched(request, monkeypatch):
    monkeypatch.setattr(json, "dumps", lambda value: request.param)
    return request.param

def test_fixtures(task, group, patched, request, tmp_path, parent_pid, record_property):
    assert json.dumps(1) == patched and request.node.was_prepared and decimal.getcontext().prec == 5
    assert request.config.getoption("colour") == "green" and parent_pid == os.getppid()
    assert os.environ["COLUMNS"] == "77"
    (tmp_path / task.name[-1]).touch()
    group.agent.increment("count")
    task.agent.barrier("written")
    assert len(list(tmp_path.iterdir())) == 2 and task.agent.get("count") == b"2"
    record_property("index", task.index)
    measured.in_pool(task.index, patched)

@mock.patch("os.getcwd", return_value="mocked")
def test_capture(getcwd, capsys, caplog, recwarn):
    print(os.getcwd())
    logging.warning("logged")
    warnings.warn("warned")
    assert (capsys.readouterr().out, caplog.messages, str(recwarn.pop().message)) == ("mocked\\n", ["logged"], "warned")

@eg.testing.parent_fixture(scope="module", params=[None, 1])
def base(request):
    return request.param

@eg.testing.parent_fixture(scope="module")
def wrapped(base):
    return [base]

def test_parametrized_parent_fixture(wrapped, request):
    assert wrapped == [request.node.callspec.params["base"]]

@pytest_asyncio.fixture
async def loop():
    return asyncio.get_running_loop()

@pytest.mark.asyncio
async def test_asyncio(loop):
    assert loop is asyncio.get_running_loop()
    warnings.warn("for the summary", FutureWarning)

class TestCase(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.pid = os.getpid()

    def setUp(self):
        self.rank = os.environ["RANK"]

    def test_method(self):
        with self.subTest(rank=self.rank):
            self.assertEqual(self.pid, os.getpid())
"""

SECOND_FILE = """
import pytest, measured

@pytest.mark.eagerly(worker=2, pool=True)
def test_conftest_fixtures_reach_a_second_file(group, request):
    assert request.node.was_prepared

@pytest.mark.eagerly(chief=1, env={"SHAPE": "round"})
def test_fresh(task):
    measured.in_fresh_process()
"""

MEASURED = """
import os

def in_pool(index, letter):
    if index == 1 and letter == "b":
        return "only one task, and only in its second test"

def in_fresh_process():
    assert os.environ["SHAPE"] == "round"

def never():
    return "not covered"
"""

FAILING = """
import logging, threading, warnings
import pytest
import eagerly as eg

two = pytest.mark.eagerly(worker=2, pool=True)

@pytest.fixture
def meets_in_teardown(task):
    yield
    task.agent.barrier("teardown")

@two
def test_first_cause(task, meets_in_teardown):
    if task.index == 1:
        print("last words")
        logging.warning("logged words")
        assert {"same": 1, "other": 2} == {"same": 1, "other": 3}
    task.agent.barrier("end")

@two
@pytest.mark.filterwarnings("error")
def test_warning(monkeypatch):
    monkeypatch.setattr("os.getpid", lambda: 1)
    warnings.warn("old", DeprecationWarning)

@two
async def test_coroutine():
    assert "awaited" == "skipped"

@pytest.fixture
def broken(task):
    assert task.index == 0

@two
def test_setup(task, broken):
    task.agent.barrier("never")

@pytest.fixture
def errors():
    seen = []
    yield seen
    assert not seen

@two
def test_teardown(errors):
    errors.append("boom")

@two
def test_subtests(task, subtests):
    for number in range(2):
        with subtests.test("both", number=number):
            assert number + task.index < 2
    task.agent.barrier("a failed subtest does not end the test")

@two
def test_skip(task):
    if task.index == 1:
        pytest.skip("no accelerator")
    task.agent.barrier("all")

@two
def test_failure_beats_skip(task):
    if task.index == 0:
        pytest.skip("first")
    next(member for member in task.agent.watch_members() if member.state == "failed")
    pytest.fail("real")

@two
@pytest.mark.xfail(raises=KeyError, strict=True)
@pytest.mark.parametrize("key", ["missing", "present"])
def test_xfail(task, key):
    {"present": 1}[key if task.index else "present"]

@eg.testing.parent_fixture
def lock():
    return threading.Lock()

@eg.testing.parent_fixture
def needs_task(task):
    pass

@two
def test_unpicklable(lock):
    pass

@two
def test_parent_needs_task(needs_task):
    pass

@two
def test_hidden_parent_fixture(request):
    request.getfixturevalue("lock")

@two
@pytest.mark.parametrize("value", [1], ids=[str(threading.get_native_id())])
def test_unstable_id(value):
    pass

@pytest.mark.eagerly
def test_no_jobs():
    pass

@pytest.fixture(scope="module")
def broken_at_the_end():
    yield
    raise OSError("module teardown")

@two
def test_last(broken_at_the_end):
    pass
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    files = {
        "conftest.py": CONFTEST,
        "measured.py": MEASURED,
        "test_a.py": PASSING,
        "test_b.py": SECOND_FILE,
        "test_wrong.py": FAILING,
    }
    options = ["--colour=green", "--cov=measured", "--cov-report=json", "--junitxml=junit.xml", "-rsxp"]
    return run_suite(tmp_path_factory.mktemp("suite"), files, *options, COLUMNS="120")


@pytest.mark.xdist_group("marker")
class TestOneSuite:
    def test_what_works_in_a_plain_test_works_in_every_task(self, run):
        assert len(re.findall(r"(?m)^PASSED test_[ab].py", run.output)) == 9, run.output
        assert len(re.findall("FutureWarning: for the summary", run.output)) == 1

    def test_each_fixture_lives_as_long_as_its_scope_and_in_the_right_process(self, run):
        one_module = ["group up in task"] * 2 + ["group down in task"] * 2
        events = (run.folder / "events").read_text().splitlines()
        assert events == ["server up in parent", *one_module, *one_module, "server down in parent"]

    def test_coverage_counts_pooled_and_fresh_processes(self, run):
        covered = json.loads((run.folder / "coverage.json").read_text())["files"]["measured.py"]
        assert [MEASURED.splitlines()[line - 1].strip() for line in covered["missing_lines"]] == [
            'return "not covered"'
        ]
        assert [path.name for path in run.folder.glob(".coverage*")] == [".coverage"]

    def test_the_junit_report_has_each_test_with_the_tasks_properties(self, run):
        cases = {case.get("name"): case for case in ElementTree.parse(run.folder / "junit.xml").iter("testcase")}
        assert [each.get("value") for each in cases["test_fixtures[a]"].iter("property")] == ["0", "1"]
        assert cases["test_first_cause"].find("failure").text.startswith(f"{W1} raised AssertionError")
        assert [child.tag for child in cases["test_setup"]] == ["error"]

    def test_the_first_cause_leads_even_if_its_teardown_waits_for_the_others(self, run):
        first, others = run.sections["test_first_cause"].split("The other tasks:\n")
        assert first.startswith(f"{W1} raised AssertionError") and "{'other': 2} != {'other': 3}" in first
        assert f"[{W1}] last words" in first and "hung" not in first and "teardown failed" not in first
        assert others.startswith(f"  {W0} raised eagerly.errors.InternalError: The barrier 'end' cannot complete")
        assert re.search(rf"Captured log call -+\n\[{W1}\] WARNING .* logged words", others)

    def test_a_failure_belongs_to_its_phase(self, run):
        assert run.sections["ERROR at setup of test_setup"].startswith(f"{W1} raised AssertionError: assert 1 == 0")
        assert "assert not ['boom']" in run.sections["ERROR at teardown of test_teardown"]
        assert "OSError: module teardown" in run.sections["ERROR at teardown of test_last"]
        assert "DeprecationWarning: old" in run.sections["test_warning"]
        assert "'awaited' == 'skipped'" in run.sections["test_coroutine"]

    def test_a_failed_subtest_names_its_task_and_fails_the_test(self, run):
        assert [name for name in run.sections if name.startswith("test_subtests ")] == [
            f"test_subtests [{W1}: both] (number=1)"
        ]
        assert run.sections["test_subtests"].startswith("contains 1 failed subtest\n")

    def test_a_task_can_skip_or_xfail_but_not_hide_a_failure(self, run):
        assert re.search(r"SKIPPED \[1\] test_wrong.py:\d+: no accelerator", run.output)
        assert run.sections["test_failure_beats_skip"].startswith(f"{W1} raised Failed: real")
        assert "XFAIL test_wrong.py::test_xfail[missing]" in run.output
        assert "XPASS(strict)" in run.sections["test_xfail[present]"]

    def test_misuse_is_explained(self, run):
        assert "'lock' cannot be sent to the tasks" in run.sections["ERROR at setup of test_unpicklable"]
        assert "cannot use `task`" in run.sections["ERROR at setup of test_parent_needs_task"]
        assert "'lock' was not set up" in run.sections["test_hidden_parent_fixture"]
        assert "has no task" in run.sections["test_no_jobs"]
        assert any("fixed ids" in text for name, text in run.sections.items() if "test_unstable_id" in name)
