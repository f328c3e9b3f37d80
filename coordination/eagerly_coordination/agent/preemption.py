"""A member's side of preemption: answering `should_stop` locally, and reporting its step when a notice arrives.

A *member* is a client of the coordinator that has registered as a task, and the *I/O thread* is the background thread
that runs its connection.

`machine/preemption.py` describes the whole protocol. The rule here is that a member never passes a step that is later
than the one it reported, until it knows the *stop step*. A member *passes* a step when `should_stop` returns False.

The I/O thread sends the report. If the user's thread did, the run could deadlock: one member would wait in
`should_stop` for the report of a second member, which waits in a collective for the first.

The two threads share no lock, because a signal handler may interrupt the user's thread. That thread writes
`_last_step` and then reads `_has_notice`. The I/O thread writes `_has_notice` and then reads `_last_step`. So either
the report includes the step, or the user's thread sees the notice and waits for the decision.
"""

import contextlib
import logging
import operator
from collections.abc import Callable
from functools import partial

from eagerly_coordination import limits
from eagerly_coordination.agent import requests
from eagerly_coordination.agent.requests import AgentRequest
from eagerly_coordination.agent.session import AgentSession, Outcome, PendingCall
from eagerly_core import errors
from eagerly_core.interrupts import reraise_if_from_signal_handler
from eagerly_core.transport import io_loop
from eagerly_core.waiting import Deadline
from eagerly_protos.coordination_pb2 import Nothing, Reply, Request

_RETRY_S = 1.0
"""The delay before a background request that was refused, as when the coordinator's storage is full, is sent again."""

_log = logging.getLogger("eagerly")


def checked_step(step: int) -> int:
    """Return a step as an `int`, after checking its type and its range."""
    try:
        number = operator.index(step)
    except TypeError as error:
        reraise_if_from_signal_handler(error)
        raise errors.InvalidTypeError(f"step is {step!r}. Give a whole number.") from None
    if not 0 <= number <= limits.MAX_STEP:
        raise errors.InvalidArgumentError(f"step is {number}. Give a number from 0 to {limits.MAX_STEP}.")
    return number


class StepTracker:
    """The state behind one agent's `should_stop`.

    The user's thread writes `_last_step`, `_is_enrolled` and `_has_stopped`. The I/O thread writes `_has_notice` and
    `_is_started`. Either thread may write `_stop_step`, and both write the same value.
    """

    def __init__(self, session: AgentSession) -> None:
        self._session = session
        self._last_step = -1
        self._is_enrolled = self._has_stopped = False
        self._has_notice = self._is_started = False
        self._stop_step: int | None = None

    def try_answer(self, step: int) -> bool | None:
        """Return whether to stop at this step, or None if the caller must first send `request` and then try again."""
        if self._stop_step is not None:
            if step >= self._stop_step:
                self._has_stopped = True
            return self._has_stopped
        if self._session.final_error is not None:
            raise errors.copy(self._session.final_error)
        if self._is_enrolled and not self._has_notice:
            self._last_step = step
            if not self._has_notice:  # The I/O thread may have got a notice, and reported the previous step, meanwhile.
                return False
        return None

    def request(self, step: int, timeout: float | None) -> AgentRequest[None]:
        """Build the request that enrols the member or, after a notice, waits for the stop step."""
        deadline = Deadline(timeout)
        if not self._is_enrolled:
            self._last_step = step - 1
            # This comes before the enrolment, so that an interrupt cannot leave a member that never reports.
            io_loop.call_soon(self._start)
        description = "the members to agree on a step to stop at" if self._has_notice else "the first should_stop"
        return AgentRequest(Request(report_step=self._last_step), description, self._read_answer, deadline)

    def give_notice_soon(self) -> None:
        """Schedule a notice for this member on the I/O thread. This does not wait, so a signal handler may call it."""
        io_loop.call_soon(self._give_notice)

    def _read_answer(self, reply: Reply) -> None:
        if reply.HasField("stop_step"):
            self._stop_step = reply.stop_step
        self._is_enrolled = True

    # The remaining methods run on the I/O thread.

    def _start(self) -> None:
        if not self._is_started:
            self._is_started = True
            self._await_notice()

    def _await_notice(self) -> None:
        self._send(Request(await_notice=Nothing()), self._on_notice)

    def _on_notice(self, outcome: Outcome) -> None:
        # Errors need no handling here or in `_on_decision`, because the user's own request gets the same error.
        if isinstance(outcome, Reply):
            self._has_notice = True
            self._send(Request(report_step=self._last_step), self._on_decision)

    def _on_decision(self, outcome: Outcome) -> None:
        if not isinstance(outcome, Reply):
            return
        if outcome.HasField("stop_step"):
            self._stop_step = outcome.stop_step
        else:  # The coordinator has gone back to a state from before the notice.
            self._has_notice = False
            self._await_notice()

    def _give_notice(self) -> None:
        def log_failure(outcome: Outcome) -> None:
            if isinstance(outcome, errors.EagerlyError):
                _log.warning("The preemption notice for SIGTERM failed: %s", outcome)

        self._send(requests.preempt(self._session.hello.task).request, log_failure)

    def _send(self, request: Request, on_outcome: Callable[[Outcome], None]) -> None:
        """Submit a request without waiting, and repeat it for as long as the coordinator lacks the resources for it."""

        def deliver(outcome: Outcome) -> None:
            if isinstance(outcome, errors.ResourceExhaustedError):
                io_loop.event_loop().call_later(_RETRY_S, partial(self._send, request, on_outcome))
            else:
                on_outcome(outcome)

        with contextlib.suppress(errors.EagerlyError):  # The session has ended, which `try_answer` reports.
            self._session.submit(PendingCall(request, deadline=None, deliver=deliver))
