"""The entry point of a task's process.

Its three command-line arguments are file descriptors: the pipe to the parent, a file to which the process dumps the
stacks of its threads when the parent sends SIGURG, and a Unix socket, which carries the calls of `task.runner`.
"""

import contextlib
import faulthandler
import functools
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from os import getpid  # A test may have patched `os.getpid` when it sends a notice.
from types import TracebackType
from typing import Any

from eagerly.multiprocess.messages import (
    END_OF_OUTPUT,
    ExplainRequest,
    LazyAssertionModule,
    Raised,
    Returned,
    RunRequest,
    dumps,
)
from eagerly.multiprocess.monitors import ParentChannel
from eagerly.multiprocess.runner_proxy import RunnerProxy, request_fault
from eagerly.multiprocess.task import run_as_task
from eagerly_coordination.agent.blocking import Agent

_PACKAGE_DIRECTORY = os.path.dirname(__file__)


class TaskExecutor:
    """Runs the functions that the parent sends, and sends back their outcomes.

    Functions run on the main thread. `_channel_lock` guards the pipe, because an assertion can fail on any thread.
    """

    def __init__(self, channel: Connection, runner: RunnerProxy) -> None:
        self._channel = channel
        self._runner = runner
        self._channel_lock = threading.Lock()
        self._pid = getpid()
        self._output = os.dup(1)  # This copy of stdout still works if the function redirects or closes the original.
        LazyAssertionModule.explain = self._explain
        ParentChannel.borrow = self._borrow_channel

    def serve(self) -> None:
        """Execute requests until the last one.

        Each function gets a new agent, which is a client of the coordinator. If an exception leaves the agent's `with`
        block, the agent reports it, and that fails the waits of other tasks that need this one.
        """
        while True:
            request: RunRequest = self._channel.recv()
            os.environ.update(request.environment)
            os.chdir(request.working_directory)
            sys.path[:0] = [entry for entry in request.import_path if entry not in sys.path]
            agent = Agent.from_env()
            try:
                with agent:
                    self._execute(request, agent)
            except BaseException as error:
                if request.is_last:
                    # Skip exit handlers, because a framework's clean shutdown would wait for the other tasks.
                    os._exit(error.code if isinstance(error, SystemExit) and type(error.code) is int else 1)
            if request.is_last:
                return

    def _execute(self, request: RunRequest, agent: Agent) -> None:
        """Run one function and send its outcome to the parent.

        An exception is sent before it propagates to the agent, so its timestamp precedes the failures that it causes in
        other tasks.
        """
        try:
            self._send(Returned(_pickled_result(run_as_task(pickle.loads(request.function), agent, self._runner))))
        except BaseException as error:
            self._send(_describe_error(error))
            raise

    def _send(self, outcome: Returned | Raised) -> None:
        """Flush the function's output, send its outcome, and print the end-of-output marker."""
        with self._borrow_channel() as channel:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
            channel.send(outcome)
        os.write(self._output, END_OF_OUTPUT.encode())

    @contextlib.contextmanager
    def _borrow_channel(self) -> Iterator[Connection]:
        """Yield the pipe to the parent, with its lock held."""
        if getpid() != self._pid:  # The function forked, and this is the forked child returning from it.
            os._exit(0)
        with self._channel_lock:
            yield self._channel

    def _explain(self, *operator_and_operands: Any) -> Any:
        """Ask the parent's pytest to explain a failed comparison. Return None if the operands cannot be pickled."""
        try:
            request = ExplainRequest(dumps(operator_and_operands))
        except Exception:
            return None
        with self._channel_lock:
            self._channel.send(request)
            return self._channel.recv()


def _pickled_result(value: object) -> bytes:
    try:
        return dumps(value)
    except Exception as error:
        raise TypeError(f"The function's result cannot be sent to the parent: {error}. Return plain data.") from None


def _describe_error(error: BaseException) -> Raised:
    raised_at, is_exit = time.monotonic(), isinstance(error, SystemExit | KeyboardInterrupt)
    described = traceback.TracebackException(type(error), error, _user_frames(error.__traceback__))
    summary = next(line for line in described.format_exception_only() if not line.startswith(" "))
    try:
        pickled = None if is_exit else dumps(_picklable_form(error))
    except Exception:
        pickled = None
    return Raised(pickled, summary.strip(), "".join(described.format()), raised_at, is_exit)


def _user_frames(frames: TracebackType | None) -> TracebackType | None:
    """Drop this package's frames from the start of a traceback."""
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_PACKAGE_DIRECTORY):
        frames = frames.tb_next
    return frames


def _picklable_form(error: BaseException) -> object:
    """Return an exception in a form that can be pickled.

    pytest's skip, xfail and fail exceptions claim to be in the `builtins` module, where pickle cannot find them. They
    are sent as a name and a message instead.
    """
    for name in ("skip", "xfail", "fail"):
        outcome = getattr(sys.modules.get("pytest"), name, None)
        if outcome is not None and isinstance(error, outcome.Exception):
            return name, str(error)
    return error


if __name__ == "__main__":
    _channel, _stacks, _faults = map(int, sys.argv[1:])
    del sys.argv[1:]
    for _descriptor in (_channel, _stacks, _faults):
        os.set_inheritable(_descriptor, False)
    if sys.version_info >= (3, 14):  # The C stack would push the Python stack out of a report's last lines of output.
        faulthandler.enable(all_threads=False, c_stack=False)
    else:
        faulthandler.enable(all_threads=False)
    # faulthandler's handler is written in C, so it works while another thread holds the GIL. SIGURG is ignored by
    # default, so it does no harm if it arrives before this line.
    faulthandler.register(signal.SIGURG, _stacks, all_threads=True)
    _runner = RunnerProxy(functools.partial(request_fault, socket.socket(fileno=_faults)))
    TaskExecutor(Connection(_channel), _runner).serve()
