"""Follows one request in all of a test's tasks, and turns their notices into the parent's pytest reports."""

import contextlib
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection

import pytest

from eagerly.multiprocess.marker import protocol, task_session
from eagerly.multiprocess.marker.terminal import TerminalLender
from eagerly.multiprocess.monitors import Monitor, Notice
from eagerly.multiprocess.results import collect_results, has_failed
from eagerly.multiprocess.task_process import TaskProcess
from eagerly_core.errors import EagerlyError

TEARDOWN_GRACE_S = 10.0
"""How long the tasks may run after the first failure, which must be enough to tear down the failed task's fixtures."""


class RequestMonitor(Monitor):
    """Sends one request to every task, and raises the root cause if it does not pass.

    A process's channel thread appends to that process's list of notices. The main thread reads the lists after the
    tasks have ended.

    Attributes:
        failed_phase: The phase of the test to which the error that `run` raised belongs.
    """

    def __init__(
        self, config: pytest.Config, request: protocol.RunTest | protocol.EndScope, timeout: float | None
    ) -> None:
        super().__init__(functools.partial(task_session.serve, request=request), timeout)
        self.failed_phase = "call"
        self._terminal = TerminalLender(config, self.deadline)
        self._processes: dict[str, TaskProcess] = {}  # Each task's most recent process.
        self._notices: dict[TaskProcess, list[Notice]] = {}

    @property
    def are_all_alive(self) -> bool:
        """Whether every task still has the process that it began the request with, and no process had to be stopped."""
        return all(process.exit_code is None and process.stacks is None for process in self._notices)

    def on_start(self, process: TaskProcess) -> None:
        """Start a list of notices for the process, which replaces any earlier process of its task."""
        self._notices[process] = []
        self._processes[process.task] = process

    def on_notice(self, process: TaskProcess, notice: Notice, channel: Connection) -> None:
        """Lend or take back the terminal, or keep the notice for the report."""
        if isinstance(notice, protocol.TerminalWanted):
            self._terminal.lend(process, notice, channel)
        elif isinstance(notice, protocol.TerminalReturned):
            self._terminal.take_back(process)
        elif process.stacks is None:  # Later notices only result from the parent stopping the process.
            self._notices[process].append(notice)
            if isinstance(notice, protocol.ExitRequested):
                self._terminal.close()
            if isinstance(notice, protocol.PhaseEnded | protocol.ExitRequested) and not process.was_killed_on_request:
                self.deadline.shorten(TEARDOWN_GRACE_S)

    def on_end(self, process: TaskProcess) -> None:
        """Take the terminal back if the process died in a debugger."""
        self._terminal.take_back(process)

    def run(self, launch: Callable[["RequestMonitor"], object]) -> BaseException | None:
        """Call `launch`, which passes this monitor to a runner or a pool. Return the root cause of any failure."""
        error: BaseException | None = None
        try:
            launch(self)
        except Exception as raised:
            if not hasattr(raised, "results") and not isinstance(raised, EagerlyError):
                raise
            error = raised  # It is from a task, or it says what is wrong with the marker's arguments.
        finally:
            self._terminal.close()
        for _, notice in self._all_notices():
            if isinstance(notice, protocol.ExitRequested):
                pytest.exit(notice.reason, notice.exit_code)
        failures = {task: failure for task in self._processes if (failure := self._failure_of(task))}
        cause = self._root_cause(failures) if failures else None
        return error if cause is None else cause

    def publish(self, item: pytest.Item) -> int:
        """Add the tasks' logs, properties, warnings and subtests to a test. Return the number of failed subtests."""
        failed_subtests, seen = 0, set[Notice]()
        for task, notice in self._all_notices():
            if isinstance(notice, protocol.LogCaptured):
                lines = [f"[{task}] {line}" for line in notice.text.splitlines()]
                item.add_report_section(notice.phase, "log", "\n".join(lines))
            elif isinstance(notice, protocol.SubtestEnded):
                failed_subtests += _log_subtest(item, task, notice).failed
            elif isinstance(notice, protocol.PropertyRecorded | protocol.WarningRecorded) and notice not in seen:
                seen.add(notice)  # The tasks run the same code, so they usually record the same things.
                if isinstance(notice, protocol.PropertyRecorded):
                    item.user_properties.append((notice.name, notice.value))
                else:
                    _record_warning(item, notice)
        return failed_subtests

    def _all_notices(self) -> list[tuple[str, Notice]]:
        return [(task, notice) for task, process in self._processes.items() for notice in self._notices[process]]

    def _failure_of(self, task: str) -> protocol.PhaseEnded | None:
        """Return a task's first failure, with the details of a later one appended, or else its skip, or else None."""
        phases = [notice for notice in self._notices[self._processes[task]] if isinstance(notice, protocol.PhaseEnded)]
        if not phases:
            return None
        first, *later = [phase for phase in phases if not phase.is_skip] or phases[:1]
        details = "\n\nIts teardown failed too:\n\n".join(phase.raised.traceback for phase in (first, *later))
        return dataclasses.replace(first, raised=dataclasses.replace(first.raised, traceback=details))

    def _root_cause(self, failures: dict[str, protocol.PhaseEnded]) -> BaseException | None:
        """Rank the failures that the tasks reported among any crashes, and return the first with the full report.

        The runner has ranked only the ends of the tasks' functions, which came after their teardowns or not at all.
        """
        for task, failure in failures.items():
            self._processes[task].outcome = failure.raised
        try:
            collect_results(self._processes, timed_out_s=None, check=True)
        except BaseException as error:
            if not hasattr(error, "results"):
                raise
            first = next((failures.get(task) for task, result in error.results.items() if result.error is error), None)
            if first is None:  # A crash came first.
                return error
            if first.xfail_reason is not None:
                return pytest.xfail.Exception(first.xfail_reason)
            if first.phase == "setup" or self._have_all_calls_passed(failures):
                self.failed_phase = first.phase
            return error
        return None  # The only failures were exits in response to a signal that the test sent.

    def _have_all_calls_passed(self, failures: dict[str, protocol.PhaseEnded]) -> bool:
        """Return whether every task is known to have reached its teardown without a failure."""
        return all(
            failures[task].phase == "teardown"
            if task in failures
            else not has_failed(process) and process.stacks is None
            for task, process in self._processes.items()
        )


def _log_subtest(item: pytest.Item, task: str, notice: protocol.SubtestEnded) -> pytest.TestReport:
    """Log a subtest's report in the parent, with the task's name added to its description, and return it."""
    config, context = item.config, notice.report["_subtest.context"]
    context["msg"] = task if context["msg"] is None else f"{task}: {context['msg']}"
    data = notice.report | {"nodeid": item.nodeid}
    report: pytest.TestReport = config.hook.pytest_report_from_serializable(config=config, data=data)
    vars(report)["context"].kwargs.update(context["kwargs"])  # pytest has just applied `repr` to them a second time.
    capture = config.pluginmanager.getplugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
        item.ihook.pytest_runtest_logreport(report=report)
    return report


def _record_warning(item: pytest.Item, notice: protocol.WarningRecorded) -> None:
    """Add a warning to pytest's summary, under the nearest of its classes that this process has imported."""
    classes = (getattr(sys.modules.get(module), name, None) for module, name in notice.categories)
    category = next(found for found in classes if isinstance(found, type) and issubclass(found, Warning))
    message = warnings.WarningMessage(notice.message, category, notice.filename, notice.line)
    arguments = {"warning_message": message, "nodeid": item.nodeid, "when": "runtest", "location": None}
    item.ihook.pytest_warning_recorded.call_historic(kwargs=arguments)
