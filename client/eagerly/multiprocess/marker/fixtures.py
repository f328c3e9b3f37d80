"""Parent fixtures, which are set up once in the parent process and whose values are passed to every task.

pytest's own `tmp_path` is treated as one too, which is how the tasks come to share that folder.
"""

import pickle
from collections.abc import Callable, Iterable
from typing import Any

import cloudpickle
import pytest

from eagerly.multiprocess.marker.declaring import is_parent_fixture
from eagerly.multiprocess.marker.protocol import ParentValues


def set_up_in_parent(item: pytest.Function) -> ParentValues:
    """Set up a test's parent fixtures, with the fixtures that they request, and pickle their values."""
    definitions = item._fixtureinfo.name2fixturedefs
    names = [
        name for name in item.fixturenames if name in definitions and is_parent_fixture(definitions[name][-1].func)
    ]
    values = {name: item._request.getfixturevalue(name) for name in names}
    if "tmp_path" not in values and item.config.pluginmanager.has_plugin("tmpdir"):
        # The folder is made even if no signature names it, because a task may call `request.getfixturevalue`.
        if len(definitions.get("tmp_path", ())) > 1:  # The project overrides the fixture, and the tasks run that code.
            values["tmp_path"] = item._request.getfixturevalue("tmp_path_factory").mktemp("shared")
        else:
            values["tmp_path"] = item._request.getfixturevalue("tmp_path")

    def requested_by(name: str) -> list[str]:
        return [argument for definition in definitions.get(name, ()) for argument in definition.argnames]

    in_tasks = _reachable(item._fixtureinfo.initialnames, lambda name: [] if name in names else requested_by(name))
    unneeded = _reachable(names, requested_by) - in_tasks
    return ParentValues(
        {name: _pickled(name, value) for name, value in values.items() if name not in unneeded}, unneeded
    )


class ParentValueProvider:
    """A pytest plugin for a task, which supplies the parent's values in place of running the parent fixtures."""

    def __init__(self) -> None:
        self._pickled: dict[str, bytes] = {}
        self._supplied: dict[pytest.FixtureDef[Any], bytes] = {}  # The value that each fixture was last set up with.

    def prepare(self, item: pytest.Function, values: ParentValues) -> None:
        """Make a test use `values`, and keep it from setting up the fixtures that only parent fixtures need."""
        self._pickled = values.pickled
        item.fixturenames = [name for name in item.fixturenames if name not in values.unneeded]
        for name, definitions in item._fixtureinfo.name2fixturedefs.items():
            if is_parent_fixture(definitions[-1].func):
                vars(definitions[-1])["argnames"] = ()
                # A pool's task may have cached a value that the parent has since replaced.
                if self._supplied.get(definitions[-1]) not in (None, values.pickled.get(name)):
                    definitions[-1].finish(item._request)  # type: ignore[arg-type]

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any], request: Any) -> bool | None:
        """Set up a parent fixture by unpickling its value. Return None for other fixtures, which pytest then runs."""
        name, cache_key = fixturedef.argname, fixturedef.cache_key(request)
        is_tmp_path = name == "tmp_path" and fixturedef.func.__module__ == "_pytest.tmpdir"
        if not is_tmp_path and not is_parent_fixture(fixturedef.func):
            return None
        try:
            if name not in self._pickled:
                pytest.fail(
                    f"The parent fixture {name!r} was not set up, because the parent could not see that this test "
                    "needs it. Name it in the arguments of the test, or in @pytest.mark.usefixtures.",
                    pytrace=False,
                )
            fixturedef.cached_result = (pickle.loads(self._pickled[name]), cache_key, None)
        except BaseException:
            # pytest requires a result even after a failure. A unique key keeps a later test from using this one.
            fixturedef.cached_result = (None, object(), None)
            raise
        self._supplied[fixturedef] = self._pickled[name]
        return True  # pytest reads the value from `cached_result`. Returning a value of None would run the fixture.


def _reachable(names: Iterable[str], requested_by: Callable[[str], list[str]]) -> set[str]:
    """Return the fixture names, and those of all the fixtures that they request directly or indirectly."""
    found, pending = set[str](), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += requested_by(name)
    return found


def _pickled(name: str, value: object) -> bytes:
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        problem = str(error)
    pytest.fail(
        f"The value of the parent fixture {name!r} cannot be sent to the tasks: {problem}. Provide plain data, such as "
        "a server's address, and connect to it in an ordinary fixture.",
        pytrace=False,
    )
