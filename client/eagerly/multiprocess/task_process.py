"""The parent's handle on a task's process, which runs `task_main`."""

import contextlib
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing.connection import Pipe
from queue import SimpleQueue
from typing import Any

from eagerly.multiprocess.messages import END_OF_OUTPUT, ExplainRequest, Raised, Returned, RunRequest, dumps
from eagerly.multiprocess.monitors import Monitor, Notice
from eagerly.multiprocess.runner_proxy import FaultHandler, serve_faults
from eagerly.multiprocess.task import Task
from eagerly.processes.children import Child, python_command, python_environment
from eagerly.processes.launch import thread_limit_environment
from eagerly_core.errors import InvalidTypeError

STACK_DUMP_TIMEOUT_S = 2.0
_DRAIN_TIMEOUT_S = 1.0


class TaskFunction:
    """A function bound to its arguments, and pickled once for all tasks.

    Attributes:
        call: Calls the function with a `Task` in this process.
        pickled: The pickled form of `call`.
        monitor: The `Monitor` that was given as the function, if any. It stays in this process.
    """

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        if not callable(fn):
            raise InvalidTypeError(f"fn is {fn!r}. Give a function, whose first argument is the task.")
        self.monitor = fn if isinstance(fn, Monitor) else None
        fn = self.monitor.function if self.monitor else fn
        self.call: Callable[[Task], Any] = lambda task: fn(task, *args)
        try:
            self.pickled = dumps(self.call, fn)
        except Exception as error:
            raise InvalidTypeError(
                f"The function cannot be sent to other processes: {error}. Its arguments, and the variables that it "
                "uses, must be picklable. Make connections, locks and files inside it."
            ) from error


class TaskProcess(Child):
    """A child process that runs functions as one task.

    In addition to the threads of a `Child`, it has a channel thread, which owns the pipe to the process. That thread
    sends each submitted function and stores its outcome. Its fault thread serves the calls of `task.runner`, which
    arrive on a Unix socket.

    Args:
        task: The task's name.
        env: Environment variables to add to those of this process.
        world_size: The total number of tasks, which determines this process's share of the cores.
        on_exit: Called after the process has exited and its outcome has been received.
        changed: The supervisor's condition. It is held to store an outcome, and is then notified.
        inject_fault: Carries out each call that the process makes on `task.runner`.
        command_prefix: Words to put before the process's command, which move it into its network namespace.

    Attributes:
        outcome: How the most recent function ended, or None if it has not ended.
        was_killed_on_request: Whether the test signalled the process, so that its death is not a failure.
        stacks: The stack dump if the parent gave up on the process while it was still running, and otherwise None.
    """

    def __init__(
        self,
        task: str,
        env: Mapping[str, str],
        world_size: int,
        on_exit: Callable[[Child], None],
        changed: threading.Condition,
        inject_fault: FaultHandler,
        command_prefix: Sequence[str],
    ) -> None:
        self.task = task
        self.outcome: Returned | Raised | None = None
        self.was_killed_on_request = False
        self.stacks: str | None = None
        self._changed = changed
        self._on_exit = on_exit
        self._requests: SimpleQueue[tuple[RunRequest, Monitor | None] | None] = SimpleQueue()
        self._has_all_output = threading.Event()
        self._stacks_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._channel, child_end = Pipe()
        self._channel_thread = threading.Thread(target=self._serve_channel, name="eagerly-channel", daemon=True)
        self._channel_thread.start()
        faults, child_faults = socket.socketpair()
        for end in (faults, child_faults):
            end.setblocking(True)  # `socket.setdefaulttimeout` must not end the fault thread.
        threading.Thread(target=serve_faults, args=(faults, inject_fault), name="eagerly-faults", daemon=True).start()
        with child_end, child_faults:
            descriptors = [child_end.fileno(), self._stacks_file.fileno(), child_faults.fileno()]
            command = [*command_prefix, *python_command("eagerly.multiprocess.task_main", *map(str, descriptors))]
            environment = {**thread_limit_environment(world_size), **python_environment(), **env}
            super().__init__(command, environment, self._echo, self._finish, descriptors)

    @property
    def output(self) -> str:
        """The process's recent output, without the end-of-output markers."""
        return super().output.replace(END_OF_OUTPUT, "")

    def submit(self, function: TaskFunction, environment: Mapping[str, str], *, is_last: bool) -> None:
        """Queue a function for the process to run with `environment` set. If `is_last`, the process then exits."""
        self.outcome = None
        self._has_all_output.clear()
        import_path = [os.path.abspath(entry) for entry in sys.path]
        if function.monitor is not None:
            function.monitor.on_start(self)
        request = RunRequest(function.pickled, dict(environment), os.getcwd(), import_path, is_last)
        self._requests.put((request, function.monitor))

    def _serve_channel(self) -> None:
        """Send each request and receive its outcome, until the process exits. Runs on the channel thread."""
        with self._channel, contextlib.suppress(EOFError, OSError):
            for request, monitor in iter(self._requests.get, None):
                self._channel.send(request)
                message = self._receive_outcome(monitor)
                self._has_all_output.wait(_DRAIN_TIMEOUT_S)
                with self._changed:
                    if self.stacks is None:  # Ignore an outcome that results from the parent stopping the process.
                        self.outcome = message
                    self._changed.notify_all()

    def _receive_outcome(self, monitor: Monitor | None) -> Returned | Raised:
        """Handle the messages of the running function until its outcome arrives."""
        try:
            while not isinstance(message := self._channel.recv(), Returned | Raised):
                if isinstance(message, ExplainRequest):
                    self._channel.send(_explain(message))
                elif isinstance(message, Notice) and monitor is not None:
                    monitor.on_notice(self, message, self._channel)
            return message
        finally:
            if monitor is not None:
                monitor.on_end(self)

    def _echo(self, line: str) -> None:
        """Copy a line of the process's output to stdout with the task's name, and detect the end-of-output marker."""
        if line.endswith(END_OF_OUTPUT):
            self._has_all_output.set()
            # Text precedes the marker if the function's last output did not end with a newline.
            line = "" if line == END_OF_OUTPUT else line.replace(END_OF_OUTPUT, "\n")
        if line:
            sys.stdout.write(f"[{self.task}] {line}")

    def _finish(self, _: Child) -> None:
        """Let the channel thread store any last outcome, and then report the exit. Runs on `Child`'s reaper thread."""
        self._has_all_output.set()
        self._requests.put(None)  # This ends the channel thread's loop.
        self._channel_thread.join(_DRAIN_TIMEOUT_S)
        self._on_exit(self)

    def _dumped_stacks(self) -> str:
        return os.pread(self._stacks_file.fileno(), 1 << 20, 0).decode(errors="replace")

    def __del__(self) -> None:
        self._stacks_file.close()


def capture_stacks(processes: Iterable[TaskProcess]) -> None:
    """Make each process dump the stacks of its threads, and store the dump in its `stacks` attribute.

    This works even if a process is paused or holds the GIL. A dump has no end marker, so the files are polled until
    none is empty and none has grown, for at most `STACK_DUMP_TIMEOUT_S`.
    """
    dumps_so_far = dict.fromkeys(processes, "")
    for process in dumps_so_far:
        process.stacks = ""
        process.signal(signal.SIGURG)  # `task_main` makes faulthandler dump the stacks on this signal.
        process.resume()
    deadline, previous = time.monotonic() + STACK_DUMP_TIMEOUT_S, None
    while time.monotonic() < deadline and not (dumps_so_far == previous and all(dumps_so_far.values())):
        time.sleep(0.02)
        previous, dumps_so_far = dumps_so_far, {process: process._dumped_stacks() for process in dumps_so_far}
    for process, stacks in dumps_so_far.items():
        process.stacks = stacks


def _explain(comparison: ExplainRequest) -> Any:
    """Return pytest's explanation of a failed comparison, using the project's hooks and verbosity, or None."""
    try:
        return sys.modules["_pytest.assertion.util"]._reprcompare(*pickle.loads(comparison.arguments))
    except Exception:
        return None
