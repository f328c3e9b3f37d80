"""A three-process pytest test under the marker that the command line names, with every installed plugin loaded."""

import sys
import tempfile
from pathlib import Path

import pytest

from benchmarks.contestants.measuring import require, seconds_each, serve

TESTS = """
import pytest

def body(task, tmp_path):
    (tmp_path / str(task.index)).touch()
    task.agent.barrier("all")
    assert len(list(tmp_path.iterdir())) == 3

@pytest.mark.MARKER(worker=3)
def test_fresh(task, tmp_path):
    body(task, tmp_path)

@pytest.mark.MARKER(worker=3, pool=True)
def test_pooled(task, tmp_path):
    body(task, tmp_path)
"""


class RunOnRequest:
    """Runs a test each time the harness asks, as if another test of the same module came next."""

    def pytest_runtestloop(self, session):
        def timed(item, following):
            seconds = seconds_each(lambda: item.ihook.pytest_runtest_protocol(item=item, nextitem=following), 1)
            require(not session.testsfailed, "the test failed")
            return seconds

        fresh, pooled = session.items
        serve(fresh=lambda: timed(fresh, pooled), pooled=lambda: timed(pooled, fresh))
        return True


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder, "test_timed.py")
    path.write_text(TESTS.replace("MARKER", sys.argv[1]))
    pytest.main([str(path), "--quiet"], plugins=[RunOnRequest()])
