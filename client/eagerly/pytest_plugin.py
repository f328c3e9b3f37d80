"""The pytest plugin: the `multiprocess` marker, and the `task` and `eagerly_cluster` fixtures.

pytest loads this module in every project that has eagerly installed, so it imports nothing heavy until it is used.
"""

import unittest
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

import eagerly

if TYPE_CHECKING:
    from eagerly.testing import Pool

MARKER = "multiprocess"

_POOLS = pytest.StashKey[dict[str, "Pool"]]()


class _TaskPlaceholder:
    """The value of the `task` fixture in the parent process. Each child replaces it with a real `Task`."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"task.{name} exists only in the test's own body. Fixtures run once, in the parent process."
        )


@pytest.fixture
def task(request: pytest.FixtureRequest) -> Any:
    """Provide the current process's `eagerly.testing.Task` to a test that has the `multiprocess` marker.

    It has the attributes `name`, `job`, `index`, `incarnation`, `agent` and `cluster`. Other fixtures cannot use it,
    because they run in the parent process.
    """
    if request.node.get_closest_marker(MARKER) is None:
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
    """Register the `multiprocess` marker."""
    config.addinivalue_line(
        "markers", f"{MARKER}(JOB=N, ..., timeout=200, env=None, pool=False): run the test in one process for each task"
    )


def pytest_unconfigure(config: pytest.Config) -> None:
    """Close the process pools that tests with `pool=True` created."""
    for pool in config.stash.get(_POOLS, {}).values():
        pool.close()


def pytest_runtest_setup(item: pytest.Item) -> None:
    """Fail a marked `unittest.TestCase`, which pytest would otherwise silently run in one process."""
    if item.get_closest_marker(MARKER) and isinstance(getattr(item, "instance", None), unittest.TestCase):
        pytest.fail(f"The {MARKER} marker cannot run a unittest.TestCase. Call eagerly.testing.run.", pytrace=False)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    """Run a marked test in child processes. Return None for other tests, so that pytest calls them as usual."""
    marker = pyfuncitem.get_closest_marker(MARKER)
    if marker is None:
        return None
    from eagerly.multiprocess.marked_tests import run_marked_test

    arguments = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    task_arguments = [name for name, value in arguments.items() if isinstance(value, _TaskPlaceholder)]
    # The job sizes are keywords or a dict. Any other positional argument leaves no jobs, which is reported as an error.
    options = dict(*marker.args, **marker.kwargs) if all(isinstance(argument, dict) for argument in marker.args) else {}
    run_marked_test(pyfuncitem.obj, arguments, task_arguments, options, pyfuncitem.config.stash.setdefault(_POOLS, {}))
    return True  # This tells pytest that the test has been called.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
    """Show the tasks' report instead of the parent's traceback, which contains only eagerly's frames."""
    report = yield
    if call.excinfo and item.get_closest_marker(MARKER) and (text := getattr(call.excinfo.value, "report", None)):
        if report.failed:
            report.longrepr = text
        elif isinstance(report.longrepr, tuple):  # A skip is reported as (file, line, reason).
            report.longrepr = (str(item.path), (item.location[1] or 0) + 1, report.longrepr[2])
    return report
