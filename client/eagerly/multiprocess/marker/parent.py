"""The parent's part of a marked test: it sets up the parent fixtures, and has the tasks do the rest."""

import functools
from typing import Any, NoReturn

import pytest

from eagerly.multiprocess.marker import fixtures, protocol
from eagerly.multiprocess.marker.monitor import RequestMonitor
from eagerly.multiprocess.marker_options import MarkerOptions

_POOLS = pytest.StashKey[dict[str, "SessionPool"]]()


class DelegatedTest:
    """Replaces the `setup`, `runtest` and `teardown` methods of a marked test in the parent.

    pytest's hooks still run around these methods, so skip markers, output capture and plugins that report or rerun
    tests treat it as any other test.
    """

    def __init__(self, item: pytest.Function, marker: pytest.Mark) -> None:
        self._item = item
        self._marker = marker
        self._teardown_error: BaseException | None = None
        vars(item).update(setup=self._set_up, runtest=self._run, teardown=self._tear_down)
        _ParentPostMortem.install(item.config)

    def _set_up(self) -> None:
        self._parent_values = fixtures.set_up_in_parent(self._item)

    def _run(self) -> None:
        __tracebackhide__ = True
        item, options = self._item, MarkerOptions.parse(self._marker)
        request = protocol.RunTest(
            _session_settings(item),
            protocol.address_of(item),
            self._parent_values,
            has_xfail_marker=item.get_closest_marker("xfail") is not None,
            keeps_session=options.is_pooled,
        )
        monitor = RequestMonitor(item.config, request, options.timeout)
        if options.is_pooled:
            error = _pool_for(item.config, options).run_test(item, monitor, options.timeout)
        else:
            error = monitor.run(options.run_in_new_processes)
        failed_subtests = monitor.publish(item)
        if error is not None and monitor.failed_phase == "teardown":
            self._teardown_error = error
        elif error is not None:
            _raise(error, monitor.failed_phase)
        if failed_subtests:
            message = f"contains {failed_subtests} failed subtest{'s' * (failed_subtests > 1)}"
            _raise(pytest.fail.Exception(message, pytrace=False), "call")

    def _tear_down(self) -> None:
        error, self._teardown_error = self._teardown_error, None
        if error is not None:
            _raise(error, "teardown")


class _ParentPostMortem:
    """Replaces pytest's --pdb plugin in the parent, so that a task's failure opens no second prompt there."""

    def __init__(self, original: Any) -> None:
        self._original = original

    @classmethod
    def install(cls, config: pytest.Config) -> None:
        original = config.pluginmanager.get_plugin("pdbinvoke")
        if original is not None and not isinstance(original, cls):
            config.pluginmanager.unregister(original)
            config.pluginmanager.register(cls(original), "pdbinvoke")

    def pytest_exception_interact(self, node: Any, call: Any, report: Any) -> None:
        if not hasattr(call.excinfo.value, "failed_phase"):
            self._original.pytest_exception_interact(node, call, report)

    def pytest_internalerror(self, excinfo: Any) -> None:
        self._original.pytest_internalerror(excinfo)


class SessionPool:
    """A pool whose tasks keep their pytest sessions, and tear down a scope's fixtures when the parent leaves it."""

    def __init__(self, config: pytest.Config, options: MarkerOptions) -> None:
        self.pool = options.new_pool()
        self._open_scopes: set[Any] = set()  # The collectors whose fixtures the tasks may have set up.
        config.add_cleanup(self.pool.close)

    def run_test(self, item: pytest.Item, monitor: RequestMonitor, timeout: float | None) -> BaseException | None:
        """Run a test, and return the root cause of any failure. `timeout` also limits each later teardown."""
        for node in item.listchain()[:-1]:
            if not isinstance(node, pytest.Dir):  # No fixture has the scope of a directory that is not a package.
                self._open_scopes.add(node)
                # Finalizers run in reverse order. Adding one for every test puts the tasks' teardown before that of
                # any parent fixture which the test has just set up.
                node.addfinalizer(functools.partial(self._end_scope, node, timeout))
        return self._run(monitor)

    def _end_scope(self, node: Any, timeout: float | None) -> None:
        if node not in self._open_scopes or self.pool.is_closed:
            return
        self._open_scopes.remove(node)
        error = self._run(RequestMonitor(node.config, protocol.EndScope(protocol.address_of(node)), timeout))
        if isinstance(node, pytest.Session):
            self.pool.close()
        if error is not None:
            _raise(error, "teardown")

    def _run(self, monitor: RequestMonitor) -> BaseException | None:
        """Run a request. Close the pool unless every process has survived, because the sessions must stay alike."""
        try:
            error = monitor.run(self.pool.run)
        except BaseException:
            self.pool.close()
            raise
        if not monitor.are_all_alive:
            self.pool.close()
        return error


def _pool_for(config: pytest.Config, options: MarkerOptions) -> SessionPool:
    pools, key = config.stash.setdefault(_POOLS, {}), options.pool_key
    if key not in pools or pools[key].pool.is_closed:
        pools[key] = SessionPool(config, options)
    return pools[key]


def _raise(error: BaseException, phase: str) -> NoReturn:
    """Raise the tasks' error without the parent's frames, and with the phase for `pytest_plugin` to report it under."""
    vars(error)["failed_phase"] = phase
    __tracebackhide__ = True
    raise error.with_traceback(None) from None


def _session_settings(item: pytest.Function) -> protocol.SessionSettings:
    """Return the parent's command line, with the changes that a task needs from the moment that pytest starts."""
    config = item.config
    # A task imports eagerly before pytest can rewrite its asserts, as it does for the package of any plugin.
    added = ["-W", "ignore:Module already imported so cannot be rewritten"]
    if hasattr(config.option, "capture"):
        added.append("--capture=no")  # The parent reads a task's output, so that a crash or a hang loses none of it.
    if getattr(config.option, "cov_source", None):
        added.append("--cov-append")  # pytest-cov would otherwise erase the data of the other processes.
    if hasattr(config.option, "numprocesses"):
        added += ["--numprocesses=0", "--dist=no"]
    arguments = [str(argument) for argument in config.invocation_params.args]
    end_of_options = arguments.index("--") if "--" in arguments else len(arguments)
    arguments[end_of_options:end_of_options] = added
    return protocol.SessionSettings(
        arguments,
        plugins=[plugin for plugin in config.invocation_params.plugins or () if isinstance(plugin, str)],
        directory=str(config.invocation_params.dir),
        temporary_directory=str(config._tmp_path_factory.getbasetemp()) if hasattr(config, "_tmp_path_factory") else "",
        xdist_input=getattr(config, "workerinput", None),
    )
