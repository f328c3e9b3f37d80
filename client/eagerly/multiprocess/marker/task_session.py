"""The pytest session inside a task's process. The task's main thread runs all of this module.

`pytest.main` cannot be used, because a pool's task must return to its caller between two tests without ending the
session. This module therefore takes the same steps as `pytest.main` one at a time, as xdist's workers do.
"""

import contextlib
import copy
import faulthandler
import gc
import inspect
import os
import secrets
import sys
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest
from _pytest import config as pytest_config
from _pytest.runner import runtestprotocol

from eagerly.multiprocess.marker import protocol
from eagerly.multiprocess.marker.fixtures import ParentValueProvider
from eagerly.multiprocess.marker.reporting import Reporter
from eagerly.multiprocess.marker.terminal import TerminalBorrower
from eagerly.multiprocess.monitors import ParentChannel
from eagerly.multiprocess.task import Task

# These options would make every task distribute tests, stop early, or write a file that belongs to the parent.
_OVERRIDDEN_OPTIONS = {
    "cacheclear": False,
    "dist": "no",
    "log_file": os.devnull,
    "maxfail": 0,
    "pastebin": None,
    "tx": [],
    "xmlpath": None,
}
# These plugins of pytest's record in its cache which tests have failed.
_CACHE_PLUGINS = ("lfplugin", "lfplugin-collwrapper", "lfplugin-collskip", "nfplugin", "stepwiseplugin")

_session: "TaskSession | None" = None


def serve(task: Task, request: protocol.RunTest | protocol.EndScope) -> None:
    """Carry out a request of the parent's. This is the function that the runner or the pool calls in each task.

    Raises:
        TaskFailedError: Something did not pass. The parent already has the details, from a notice.
    """
    global _session
    if _session is None:
        if isinstance(request, protocol.EndScope):
            return
        _session = TaskSession(request.settings, task)
    _session.serve(task, request)


class TaskSession:
    """Owns a task's pytest session, and is a plugin of that session.

    Attributes:
        task: The value of the `task` fixture. In a pool, it is updated in place for each test, which has a new agent,
            so that fixtures with a wider scope can keep it.
    """

    def __init__(self, settings: protocol.SessionSettings, task: Task) -> None:
        self.task = copy.copy(task)
        self._items: dict[protocol.NodeAddress, pytest.Item] = {}
        self._collected: list[pytest.Item] = []  # The tests of the file that is being collected.
        self._collection_problems: dict[str, pytest.CollectReport | None] = {}  # By path, for each collected file.
        self._directories: dict[Path, pytest.Collector] = {}
        self._last_item: pytest.Item | None = None
        self._environment_changes: dict[str, str | None] = {}
        self._parent_values = ParentValueProvider()
        with self._keeping_environment(), contextlib.chdir(settings.directory), pytest.MonkeyPatch.context() as patch:
            patch.setattr(warnings, "showwarning", lambda *_: None)  # The parent has shown the warnings of start-up.
            self._start(settings)

    def serve(self, task: Task, request: protocol.RunTest | protocol.EndScope) -> None:
        """Run a test or end a scope, and raise `TaskFailedError` unless it passes."""
        vars(self.task).update(vars(task))
        try:
            with self._keeping_environment():
                if isinstance(request, protocol.RunTest):
                    self._reporter.begin(task.agent, has_xfail_marker=request.has_xfail_marker)
                    self._run_test(request)
                    is_last = not request.keeps_session
                else:
                    self._reporter.begin(task.agent)
                    self._end_scope(request.address)
                    is_last = not request.address
                self._reporter.announce_failure()
                if is_last:
                    self._finish()
        except pytest.exit.Exception as error:
            self._terminal.give_back()
            ParentChannel.send(protocol.ExitRequested(error.msg, error.returncode))
            self._finish()
            raise
        finally:
            self._save_coverage()
        if self._reporter.summary is not None:
            raise self._reporter.exit or protocol.TaskFailedError(self._reporter.summary)

    def _start(self, settings: protocol.SessionSettings) -> None:
        self._config = config = pytest_config._prepareconfig(list(settings.arguments), list(settings.plugins))
        plugins = config.pluginmanager
        vars(config.option).update(_OVERRIDDEN_OPTIONS)
        config.option.basetemp = os.path.join(settings.temporary_directory, f"task-{secrets.token_hex(4)}")
        plugins.register(self, "eagerly-task")  # `pytest_plugin` knows a task's session by this name.
        self._session = pytest.Session.from_config(config)
        self._session.exitstatus = pytest.ExitCode.OK
        config._do_configure()
        if terminal_reporter := plugins.get_plugin("terminalreporter"):
            plugins.unregister(terminal_reporter)
            plugins.register(_WithoutHooks(terminal_reporter), "terminalreporter")
        for plugin in filter(None, map(plugins.get_plugin, _CACHE_PLUGINS)):
            plugins.unregister(plugin)
        if faulthandler.is_enabled():  # pytest has made a crash print every thread, which buries the one that crashed.
            options = {"c_stack": False} if sys.version_info >= (3, 14) else {}
            faulthandler.enable(os.dup(2), all_threads=False, **options)
        self._reporter, self._terminal = Reporter(config), TerminalBorrower(config)
        for plugin in (self._reporter, self._terminal, self._parent_values):
            plugins.register(plugin)
        config.hook.pytest_sessionstart(session=self._session)
        if settings.xdist_input is not None:
            # This gives fixtures such as `worker_id` the parent's values. It is set only now, because plugins that see
            # it during start-up expect a connection to xdist's controller.
            vars(config)["workerinput"] = settings.xdist_input
            vars(config)["workeroutput"] = {}
        # pytest runs several full garbage collections when it ends. They need not scan what start-up has created.
        gc.freeze()

    def _run_test(self, request: protocol.RunTest) -> None:
        item = self._find(request.address)
        if item is None:
            return
        self._session._setupstate.teardown_exact(item)  # This leaves the directories of the previous test.
        self._last_item = item
        if isinstance(item, pytest.Function):
            self._parent_values.prepare(item, request.parent_values)
        # pytest tears down every node that is not `nextitem` or one of its ancestors.
        item.ihook.pytest_runtest_protocol(item=item, nextitem=item.parent if request.keeps_session else None)

    def _find(self, address: protocol.NodeAddress) -> pytest.Item | None:
        """Return a test, after collecting its file if necessary. If it is missing, report why and return None."""
        path = address[0]
        if path not in self._collection_problems:
            self._collection_problems[path], self._collected = None, []
            self._session.perform_collect([path])
            self._items |= {protocol.address_of(item): item for item in self._collected}
        if address in self._items:
            return self._items[address]
        problem = self._collection_problems[path]
        if problem is None:
            summary = f"LookupError: The test {'::'.join(address)} does not exist in this task."
            advice = (
                "Its name and its parameters' ids must be the same in every process. Give the parameters fixed ids."
            )
            self._reporter.fail("setup", summary, advice)
        elif isinstance(problem.longrepr, tuple):  # A skip is reported as (file, line, reason).
            self._reporter.skip("setup", "skip", problem.longrepr[2].removeprefix("Skipped: "))
        else:
            self._reporter.fail("setup", f"CollectError: {path} could not be collected.", problem.longreprtext)
        return None

    def _end_scope(self, address: protocol.NodeAddress) -> None:
        """Tear down the ancestor of the most recent test that has this address, with everything inside it."""
        item = self._last_item
        nodes: list[Any] = item.listchain() if item else []
        node = next((node for node in nodes if protocol.address_of(node) == address), None)
        if item is not None and node is not None:
            call = pytest.CallInfo.from_call(
                lambda: self._session._setupstate.teardown_exact(node.parent), "teardown", reraise=pytest.exit.Exception
            )
            if call.excinfo is not None:
                report = pytest.TestReport.from_item_and_call(item, call)
                self._reporter.fail("teardown", call.excinfo.exconly(), self._reporter.render(report))
                item.ihook.pytest_exception_interact(node=item, call=call, report=report)

    def _finish(self) -> None:
        status = pytest.ExitCode.OK if self._reporter.summary is None else pytest.ExitCode.TESTS_FAILED
        self._config.hook.pytest_sessionfinish(session=self._session, exitstatus=status)
        self._config._ensure_unconfigure()

    def _save_coverage(self) -> None:
        """Write what pytest-cov has measured to this process's data file, which the parent combines with its own.

        This is done after every request, because a pool's process is killed and never exits by itself.
        """
        controller = getattr(self._config.pluginmanager.get_plugin("_cov"), "cov_controller", None)
        if controller is not None:
            with warnings.catch_warnings(action="ignore"):  # One task need not import every measured package.
                controller.cov.get_data()

    @contextlib.contextmanager
    def _keeping_environment(self) -> Iterator[None]:
        """Repeat this session's changes to the environment, over which a pool copies the parent's before each call."""
        before = dict(os.environ)
        for name, value in self._environment_changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        try:
            yield
        finally:
            after = dict(os.environ)
            self._environment_changes = {name: after.get(name) for name, _ in before.items() ^ after.items()}

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_directory(self, path: Path) -> Generator[None, Any, Any]:
        """Reuse a directory's node for each file that is collected, because its conftest's fixtures belong to it."""
        node = yield
        return node and self._directories.setdefault(path, node)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        """Keep every test, even one that a plugin then deselects, because the parent has made the selection."""
        self._collected.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        """Keep the reason why the most recent file, or a part of it, was not collected."""
        if not report.passed:
            self._collection_problems[next(reversed(self._collection_problems))] = report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        """Run a test exactly once. A plugin that reruns tests does so in the parent, for all tasks together."""
        item.user_properties.clear()
        runtestprotocol(item, nextitem=nextitem)
        return True

    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        """Run a coroutine function with asyncio, unless a plugin such as pytest-asyncio or anyio has taken it."""
        if not inspect.iscoroutinefunction(pyfuncitem.obj):
            return None
        import asyncio

        asyncio.run(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}))
        return True

    @pytest.hookimpl(optionalhook=True)
    def pytest_timeout_set_timer(self) -> bool:
        """Keep pytest-timeout from setting a timer, which would go off while another task is being debugged."""
        return True


class _WithoutHooks:
    """Stands in for a plugin whose methods other plugins call, but whose hooks must not run."""

    def __init__(self, plugin: object) -> None:
        self._plugin = plugin

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plugin, name)
