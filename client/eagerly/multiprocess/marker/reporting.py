"""Sends what happens in a task's pytest session to the parent, which writes all reports.

A *request* is the parent's order to run one test. A pooled task serves many requests.
"""

import contextlib
import io
import pickle
import threading
import warnings
from collections.abc import Generator
from time import monotonic  # A test's patch of `time.monotonic` is still in force when its report is made.
from typing import Any

import pytest
from _pytest.config import create_terminal_writer

from eagerly.multiprocess.marker import protocol
from eagerly.multiprocess.messages import Raised, dumps
from eagerly.multiprocess.monitors import ParentChannel
from eagerly_coordination.agent.blocking import Agent
from eagerly_core.errors import EagerlyError, InternalError

_REPORT_ERROR_WAIT_S = 1.0


class Reporter:
    """A pytest plugin for a task, which turns reports and warnings into notices.

    Attributes:
        summary: The first exception of the current request, including a skip, or None if there has been none.
        exit: The `SystemExit` that ended the test, if any. It is not a failure if another task sent this one a signal
            with `task.runner.kill`.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self.summary: str | None = None
        self.exit: SystemExit | None = None
        self._agent: Agent | None = None
        self._has_xfail_marker = False
        self._unannounced: str | None = None  # A failure that the coordinator has not been told of yet.
        self._was_announced = False
        self._exception: pytest.ExceptionInfo[BaseException] | None = None  # That of the most recent report.
        self._raised_at = 0.0

    def begin(self, agent: Agent, *, has_xfail_marker: bool = False) -> None:
        """Forget the previous request. `agent` is the task's client of the coordinator for the new one."""
        self._agent, self._has_xfail_marker = agent, has_xfail_marker
        self.summary = self.exit = self._unannounced = None
        self._was_announced = False

    def render(self, report: pytest.TestReport) -> str:
        """Format a report's traceback as pytest prints it. `str` would strip the first line's indentation."""
        writer = create_terminal_writer(self._config, text := io.StringIO())
        writer.hasmarkup = False
        report.toterminal(writer)
        return text.getvalue().strip("\n")

    def fail(self, phase: str, summary: str, details: str) -> None:
        """Send a failure for which pytest makes no test report."""
        self._raised_at = monotonic()
        self._send_failure(phase, summary, details, error=None, xfail_reason=None)

    def skip(self, phase: str, outcome: str, reason: str) -> None:
        """Send a skip or an imperative xfail. `outcome` is "skip" or "xfail"."""
        summary = f"{'Skipped' if outcome == 'skip' else 'XFailed'}: {reason}"
        self.summary = self.summary or summary
        raised = Raised(pickle.dumps((outcome, reason)), summary, "", monotonic(), is_exit=False)
        ParentChannel.send(protocol.PhaseEnded(phase, raised, is_skip=True))

    def announce_failure(self) -> None:
        """Tell the coordinator of a failure, so that tasks that wait for this one get an error."""
        agent, summary, self._unannounced = self._agent, self._unannounced, None
        if agent is None or summary is None:
            return
        self._was_announced = True

        def announce() -> None:
            with contextlib.suppress(EagerlyError):  # The test may have closed the agent.
                agent.report_error(summary)

        # The call blocks while a partition cuts the task off from the coordinator, and the teardown must not wait.
        thread = threading.Thread(target=announce, name="eagerly-report-error", daemon=True)
        thread.start()
        thread.join(_REPORT_ERROR_WAIT_S)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        """Keep the exception, which the report does not include."""
        self._raised_at = monotonic()  # Rendering the traceback takes long enough to reorder two failures.
        report = yield
        self._exception = call.excinfo
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """Send the result of a phase or a subtest."""
        exception, self._exception = self._exception, None
        if hasattr(report, "context"):  # Only a subtest's report has this attribute.
            data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
            ParentChannel.send(protocol.SubtestEnded(data | {"user_properties": []}))
            return
        phase = str(report.when)
        for _, text in report.get_sections(f"Captured log {phase}"):
            ParentChannel.send(protocol.LogCaptured(phase, text))
        if phase == "teardown":  # This report has the properties of all three phases.
            for name, value in report.user_properties:
                ParentChannel.send(protocol.PropertyRecorded(str(name), str(value)))
        if not report.passed:
            self._send_outcome(phase, report, exception)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        """Release the other tasks before the teardown, which may wait for them, but after any post-mortem."""
        self.announce_failure()
        return (yield)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        """Send a warning from a test. The parent has its own copy of those from configuration and collection."""
        if when == "runtest":
            categories = tuple((base.__module__, base.__name__) for base in warning_message.category.__mro__)
            message, filename, line = str(warning_message.message), warning_message.filename, warning_message.lineno
            ParentChannel.send(protocol.WarningRecorded(message, categories, filename, line))

    def _send_outcome(
        self, phase: str, report: pytest.TestReport, exception: pytest.ExceptionInfo[BaseException] | None
    ) -> None:
        """Send a phase that failed, was skipped or failed as expected."""
        xfail_reason = getattr(report, "wasxfail", None)
        if isinstance(report.longrepr, tuple):  # A skip is reported as (file, line, reason).
            self.skip(phase, "skip", report.longrepr[2].removeprefix("Skipped: "))
        elif exception is not None and isinstance(exception.value, pytest.xfail.Exception):
            self.skip(phase, "xfail", exception.value.msg or "")
        elif exception is not None and self._was_announced and isinstance(exception.value, EagerlyError):
            pass  # The teardown used the agent, which refuses calls after `announce_failure`. That adds no information.
        elif exception is not None:
            self._send_failure(phase, exception.exconly(), self.render(report), exception.value, xfail_reason)
        # A strict xfail marker is satisfied if any task fails, so only the parent can tell whether this pass is wrong.
        elif not (self._has_xfail_marker and report.longreprtext.startswith("[XPASS(strict)]")):
            self._send_failure(phase, f"Failed: {report.longreprtext}", report.longreprtext, None, xfail_reason)

    def _send_failure(
        self, phase: str, summary: str, details: str, error: BaseException | None, xfail_reason: str | None
    ) -> None:
        summary = summary.partition("\n")[0]
        self.exit = error if isinstance(error, SystemExit) and self.summary is None else None
        self.summary = self.summary or summary
        self._unannounced = summary
        # A barrier that fails because another task failed raises an InternalError that names that task. The parent
        # needs this error itself in order to report the other task's failure as the first cause.
        pickled = dumps(error if type(error) is InternalError else protocol.TaskFailedError(summary))
        raised = Raised(pickled, summary, details, self._raised_at, is_exit=isinstance(error, SystemExit))
        ParentChannel.send(protocol.PhaseEnded(phase, raised, xfail_reason=xfail_reason))
