"""The pytest plugin: the `eagerly` and `multiprocess` markers, and the `task` and `eagerly_cluster` fixtures.

Under `eagerly`, each task runs a pytest session of its own, which loads this plugin too (see `multiprocess.marker`).
Under `multiprocess`, the test's body and its fixtures' values are pickled (see `multiprocess.marked_tests`).

pytest loads this module in every project that has eagerly installed, so it imports nothing heavy until it is used.
"""

import unittest
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any, Literal

import pytest

import eagerly

if TYPE_CHECKING:
    from eagerly.testing import Pool

MARKER = "eagerly"
PICKLING_MARKER = "multiprocess"

_POOLS = pytest.StashKey[dict[str, "Pool"]]()


class _TaskPlaceholder:
    """The value of the `task` fixture under the `multiprocess` marker. Each child replaces it with a real `Task`."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"task.{name} exists only in the test's own body. Fixtures run once, in the parent process. With the "
            f"`{MARKER}` marker, they run in each task and can use it."
        )


def _task_session(config: pytest.Config) -> Any:
    """Return the `TaskSession` if this process is a task of a test with the `eagerly` marker, and otherwise None."""
    return config.pluginmanager.get_plugin("eagerly-task")


def _task_scope(fixture_name: str, config: pytest.Config) -> Literal["function", "session"]:
    """Let fixtures of every scope request `task` in a task. In the parent, it depends on each test's marker."""
    return "session" if _task_session(config) else "function"


@pytest.fixture(scope=_task_scope)
def task(request: pytest.FixtureRequest) -> Any:
    """Provide the current process's `eagerly.testing.Task` to a test that has the `eagerly` or `multiprocess` marker.

    It has the attributes `name`, `job`, `index`, `incarnation`, `agent`, `cluster` and `runner`. Under the `eagerly`
    marker, fixtures of any scope can request it.
    """
    if session := _task_session(request.config):
        return session.task
    if request.node.get_closest_marker(MARKER):
        pytest.fail("A parent fixture cannot use `task`, because it runs once for all tasks.", pytrace=False)
    if request.node.get_closest_marker(PICKLING_MARKER) is None:
        pytest.fail(f"The `task` fixture needs a marker, such as @pytest.mark.{MARKER}(worker=2).", pytrace=False)
    return _TaskPlaceholder()


@pytest.fixture
def eagerly_cluster(request: pytest.FixtureRequest) -> Iterator["eagerly.LocalCluster"]:
    """Provide a `LocalCluster` of two workers, on which `eagerly.connect` has already been called.

    To get other jobs, parametrize the fixture indirectly with a dict of job sizes.
    """
    with eagerly.LocalCluster(getattr(request, "param", {"worker": 2})) as cluster, eagerly.connect(cluster):
        yield cluster


def pytest_configure(config: pytest.Config) -> None:
    """Register the markers."""
    arguments = "(JOB=N, ..., timeout=200, env=None, pool=False, isolate_network=False)"
    config.addinivalue_line(
        "markers", f"{MARKER}{arguments}: run the test and its fixtures in one process for each task"
    )
    config.addinivalue_line("markers", f"{PICKLING_MARKER}{arguments}: run only the test's body in those processes")


def pytest_unconfigure(config: pytest.Config) -> None:
    """Close the process pools that `multiprocess` tests with `pool=True` created."""
    for pool in config.stash.get(_POOLS, {}).values():
        pool.close()


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Hand a test with the `eagerly` marker over to its tasks, and fail a test that cannot be run as it is marked."""
    marker, pickling_marker = item.get_closest_marker(MARKER), item.get_closest_marker(PICKLING_MARKER)
    if marker and pickling_marker:
        pytest.fail(f"A test cannot have both the {MARKER} and the {PICKLING_MARKER} marker.", pytrace=False)
    # pytest would silently run such a test in one process.
    if pickling_marker and isinstance(getattr(item, "instance", None), unittest.TestCase):
        pytest.fail(
            f"The {PICKLING_MARKER} marker cannot run a unittest.TestCase. Use the {MARKER} marker.", pytrace=False
        )
    if marker and not _task_session(item.config):
        if not isinstance(item, pytest.Function):
            pytest.fail(f"The {MARKER} marker can run only test functions and methods.", pytrace=False)
        from eagerly.multiprocess.marker.parent import DelegatedTest

        DelegatedTest(item, marker)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """Run a `multiprocess` test in child processes. Return None for other tests, so that pytest calls them as usual."""
    marker = pyfuncitem.get_closest_marker(PICKLING_MARKER)
    if marker is None:
        return None
    from eagerly.multiprocess.marked_tests import run_marked_test
    from eagerly.multiprocess.marker_options import MarkerOptions

    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    task_arguments = [name for name, value in arguments.items() if isinstance(value, _TaskPlaceholder)]
    pools = pyfuncitem.config.stash.setdefault(_POOLS, {})
    run_marked_test(pyfuncitem.obj, arguments, task_arguments, MarkerOptions.parse(marker), pools)
    return True  # This tells pytest that the test has been called.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    """Show the tasks' report instead of the parent's traceback, which contains only eagerly's frames."""
    report = yield
    is_marked = item.get_closest_marker(MARKER) or item.get_closest_marker(PICKLING_MARKER)
    if not call.excinfo or not is_marked or _task_session(item.config):
        return report
    if text := getattr(call.excinfo.value, "report", None):
        if report.failed:
            report.longrepr = text
            # The tasks set up their fixtures during the parent's call phase, but pytest counts that failure as an
            # error.
            if getattr(call.excinfo.value, "failed_phase", None) == "setup":
                report.when = "setup"
        elif isinstance(report.longrepr, tuple):  # A skip is reported as (file, line, reason).
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, report.longrepr[2])
    return report
