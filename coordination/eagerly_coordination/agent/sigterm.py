"""The SIGTERM handler that turns the signal into a preemption notice, for the agents that have opted in.

An *agent* is a client of the coordinator, and the *I/O thread* is the background thread that runs its connection.

A process has one handler, which all of its agents share. The handler takes no lock and does no I/O: it only schedules
the notices on the I/O thread. Python lets only the main thread change a handler. So if the last agent is evicted, or is
closed on another thread, the handler stays installed and does what the previous handler would have done.
"""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType

from eagerly_coordination.agent.session import AgentSession
from eagerly_core.errors import FailedPreconditionError, copy

_subscribers: dict[AgentSession, Callable[[], None]] = {}
# Only the main thread writes this.
_previous_handler: Callable[[int, FrameType | None], object] | int = signal.SIG_DFL


def subscribe(session: AgentSession, give_notice: Callable[[], None]) -> None:
    """Call `give_notice` on each SIGTERM until the session ends. `Agent.preempt_on_sigterm` lists the errors."""
    global _previous_handler
    if threading.current_thread() is not threading.main_thread():
        raise FailedPreconditionError(
            "Call preempt_on_sigterm() on the main thread, because Python lets no other thread set a signal handler. "
            f"This is the thread {threading.current_thread().name!r}."
        )
    if not session.hello.task:
        raise FailedPreconditionError(
            "Only a member can call preempt_on_sigterm. Create the Agent with task='/job:NAME/task:N'."
        )
    if session.final_error is not None:
        raise copy(session.final_error)
    current_handler = signal.getsignal(signal.SIGTERM)
    if current_handler is None:
        raise FailedPreconditionError(
            "The program that embeds Python has a SIGTERM handler, which Python could not restore. Call preempt() "
            "when that program gets the signal."
        )
    _subscribers[session] = give_notice
    if current_handler is not _handle:
        _previous_handler = current_handler
        signal.signal(signal.SIGTERM, _handle)


def unsubscribe(session: AgentSession) -> None:
    """Stop giving notices for a session, and restore the previous handler if no other session needs this one."""
    was_subscribed = _subscribers.pop(session, None) is not None
    if was_subscribed and not _live_subscribers() and threading.current_thread() is threading.main_thread():
        _restore()


def _live_subscribers() -> list[Callable[[], None]]:
    return [give_notice for session, give_notice in _subscribers.copy().items() if session.final_error is None]


def _restore() -> None:
    """Install the previous handler, unless the program has since installed one of its own."""
    if signal.getsignal(signal.SIGTERM) is _handle:
        signal.signal(signal.SIGTERM, _previous_handler)


def _handle(number: int, frame: FrameType | None) -> None:
    if subscribers := _live_subscribers():
        for give_notice in subscribers:
            give_notice()
    elif callable(_previous_handler):
        _previous_handler(number, frame)
    elif signal.getsignal(signal.SIGTERM) is _handle:  # Otherwise a later handler called this one, and is in charge.
        _restore()
        signal.raise_signal(number)


def _forget_parents_agents() -> None:
    """Give a forked child the previous handler, so that SIGTERM still ends a process pool's workers."""
    _subscribers.clear()
    _restore()


os.register_at_fork(after_in_child=_forget_parents_agents)
