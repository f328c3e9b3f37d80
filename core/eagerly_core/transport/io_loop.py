"""The process's I/O thread: one asyncio event loop that runs every connection, server and timer.

The thread starts at the first use and is never stopped. Code that runs on it must not block.
"""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import operator
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from eagerly_core.errors import FailedPreconditionError
from eagerly_core.network import forks
from eagerly_core.transport.event_loop import EventLoop
from eagerly_core.waiting import SIGNAL_CHECK_S, Latch

T = TypeVar("T")

MAX_BLOCKING_THREADS = 4
"""The number of `run_blocking` calls that run at once. Further calls wait for their turn."""


class _IoThread:
    """The loop and its thread.

    Other threads pass callbacks through a queue and a pipe. asyncio's `call_soon_threadsafe` is not used, because
    Ctrl-C could interrupt it after it has queued a callback and before it has woken the loop.
    """

    def __init__(self) -> None:
        self.loop = EventLoop()
        self.callbacks = deque[Callable[[], object]]()
        self.tasks: set[asyncio.Task[Any]] = set()  # asyncio itself holds tasks only weakly.
        self.blocking_slots = asyncio.Semaphore(MAX_BLOCKING_THREADS)
        self._wakeup_reader, wakeup_writer = os.pipe()
        os.set_blocking(wakeup_writer, False)
        self.wake = functools.partial(os.write, wakeup_writer, b"\0")
        self.loop.add_reader(self._wakeup_reader, self._run_callbacks)
        thread = threading.Thread(target=self.loop.run_forever, name="eagerly-io", daemon=True)
        thread.start()
        self.ident = thread.ident

    def _run_callbacks(self) -> None:
        os.read(self._wakeup_reader, 1 << 16)
        for _ in range(len(self.callbacks)):
            try:
                self.callbacks.popleft()()
            except Exception as error:
                self.loop.call_exception_handler({"message": "An I/O callback failed", "exception": error})


_current: _IoThread | None = None
# A forked child keeps its parent's loop alive here. The two processes share the loop's selector in the kernel, so
# finalizing the loop in the child would unregister the parent's descriptors.
_inherited: list[_IoThread | None] = []
_starting = threading.RLock()


def _thread() -> _IoThread:
    global _current
    if _current is None:
        with _starting:
            # Callbacks would otherwise inherit the first caller's context variables, such as its gradient tapes.
            _current = _current or contextvars.Context().run(_IoThread)
    return _current


def event_loop() -> EventLoop:
    """Return the loop. Use it only on the I/O thread."""
    return _thread().loop


def is_current() -> bool:
    """Return whether the calling thread is the I/O thread."""
    return _current is not None and _current.ident == threading.get_ident()


def is_gone() -> bool:
    """Return whether the library's threads no longer run, as in a forked child or after the `atexit` functions."""
    return sys.is_finalizing() or forks.is_forked()


def forbid_waiting() -> None:
    """Raise where a wait for a reply could never end: on the I/O thread, or while the interpreter is finalizing."""
    if sys.is_finalizing():
        raise FailedPreconditionError(
            "This call waits for eagerly's threads, and Python has already stopped them in order to exit. Make the "
            "call before the program ends, or from an atexit function."
        )
    if is_current():
        raise FailedPreconditionError(
            "This call waits for the network, and it was made on eagerly's own I/O thread, probably by a finalizer or "
            "a logging handler. Make the call from another thread."
        )


def call_soon(callback: Callable[[], object]) -> None:
    """Schedule a callback on the I/O thread. Any thread may call this, and callbacks run in order."""
    with contextlib.suppress(BlockingIOError):  # A full pipe already wakes the loop.
        scheduling(callback)()


def scheduling(callback: Callable[[], object]) -> Callable[[], object]:
    """Return a callable that does as `call_soon(callback)` the first time that it is called, and nothing later.

    It consists only of C functions. Signal handlers run only between Python bytecodes, so Ctrl-C cannot land inside it.
    That makes it safe as a finalizer, in which Python would discard the KeyboardInterrupt.
    """
    thread = _thread()
    steps: list[Callable[[], object]] = [functools.partial(thread.callbacks.append, callback), thread.wake]
    return functools.partial(list, map(operator.call, steps))


def spawn(coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Start a background task. Call this on the I/O thread."""
    thread = _thread()
    task = thread.loop.create_task(coroutine)
    thread.tasks.add(task)
    task.add_done_callback(thread.tasks.discard)
    return task


def run(function: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Run a coroutine function on the I/O thread, wait for it, and return its result.

    If the wait is interrupted, the coroutine still runs to its end.
    """
    forks.claim_grpc()
    forbid_waiting()
    finished = Latch[asyncio.Task[T]]()
    call_soon(lambda: spawn(function()).add_done_callback(finished.set))
    return finished.wait(itertools.repeat(SIGNAL_CHECK_S)).result()


async def run_blocking(function: Callable[[], T]) -> T:
    """Run a blocking function on a temporary daemon thread, which, unlike an executor's, cannot delay the exit."""
    thread = _thread()
    outcome: asyncio.Future[T] = thread.loop.create_future()

    def finish(set_outcome: Callable[[Any], None], value: object) -> None:
        thread.blocking_slots.release()
        if not outcome.cancelled():
            set_outcome(value)

    def work() -> None:
        try:
            call_soon(functools.partial(finish, outcome.set_result, function()))
        except Exception as error:
            call_soon(functools.partial(finish, outcome.set_exception, error))

    await thread.blocking_slots.acquire()
    try:
        threading.Thread(target=work, name="eagerly-io-blocking", daemon=True).start()
    except RuntimeError as error:
        finish(outcome.set_exception, OSError(str(error)))
    return await outcome


def _forget_parents_thread() -> None:
    global _current, _starting
    _inherited.append(_current)
    _current, _starting = None, threading.RLock()


os.register_at_fork(after_in_child=_forget_parents_thread)
