"""Starts child processes so that neither they nor their descendants can outlive this process.

Cleanup code in the parent does not run if the parent gets SIGKILL, so each child has a watchdog: a shell that leads a
new process group and blocks reading a pipe. The child joins that group. Only the parent holds the pipe's write end,
which the kernel closes however the parent dies. The watchdog then reads end-of-file and kills its whole group. It is
started before the child, so the child is never unprotected.
"""

import contextlib
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence

MAX_OUTPUT_BYTES = 4 << 20
MAX_LINE_BYTES = 64 << 10

_WATCHDOG_COMMAND = ["/bin/sh", "-c", "trap '' HUP INT QUIT TERM USR1 USR2; read -r line; kill -s KILL 0"]
# Killing the process group normally closes the output pipe. This limits the wait if a process has left the group.
_OUTPUT_DRAIN_S = 1.0

_watchdog_pipes: set[int] = set()
"""The write end of each running watchdog's pipe."""


class Child:
    """A child process whose output is captured, and which is killed if this process dies.

    Each child has two threads. The output thread reads its lines, and the reaper thread waits for it to exit and then
    kills the rest of its process group. Any thread may call the methods.

    Args:
        command: The program and its arguments.
        env: The child's complete environment.
        on_line: Called on the output thread with each line of stdout or stderr.
        on_exit: Called on the reaper thread after the child has exited and its output has been read.
        pass_fds: File descriptors that the child inherits.

    Attributes:
        ended_at: The `time.monotonic()` at which the child exited, or infinity while it runs.
    """

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str],
        on_line: Callable[[str], object],
        on_exit: Callable[["Child"], object],
        pass_fds: Sequence[int] = (),
    ) -> None:
        self._lines: deque[str] = deque()
        self._output_size = 0
        self.ended_at = math.inf
        self._exited = threading.Event()
        read_end, self._watchdog_pipe = os.pipe()
        _watchdog_pipes.add(self._watchdog_pipe)
        with open(read_end, "rb") as watchdog_input:
            devnull = subprocess.DEVNULL
            self._watchdog = subprocess.Popen(
                _WATCHDOG_COMMAND, stdin=watchdog_input, stdout=devnull, stderr=devnull, process_group=0
            )
        try:
            self._process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,  # A process outside the terminal's group is stopped if it reads from it.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=self._watchdog.pid,
                pass_fds=pass_fds,
            )
        except BaseException:
            self._kill_group()
            raise
        reader = threading.Thread(target=self._read_output, args=(on_line,), name="eagerly-output", daemon=True)
        reader.start()
        threading.Thread(target=self._reap, args=(reader, on_exit), name="eagerly-reaper", daemon=True).start()

    @property
    def pid(self) -> int:
        """The child's process id."""
        return self._process.pid

    @property
    def exit_code(self) -> int | None:
        """The exit status, or -N if signal N killed the child. It is None until the child's output has been read."""
        return self._process.returncode if self._exited.is_set() else None

    @property
    def output(self) -> str:
        """The most recent output on stdout and stderr, up to about `MAX_OUTPUT_BYTES`."""
        return "".join(list(self._lines))

    def clear_output(self) -> None:
        """Discard the output that has been captured so far."""
        self._lines, self._output_size = deque(), 0

    def signal(self, number: int) -> None:
        """Send a signal to the child alone, unless it has exited."""
        self._process.send_signal(number)

    def signal_group(self, number: int) -> None:
        """Signal the child's process group, so that a program started by a wrapper script gets the signal too."""
        with contextlib.suppress(ProcessLookupError):
            if self._watchdog.returncode is None:  # The group's id cannot be reused until the watchdog is reaped.
                os.killpg(self._watchdog.pid, number)

    def pause(self) -> None:
        """Send SIGSTOP, and wait until the child has stopped."""
        self.signal(signal.SIGSTOP)
        # WNOWAIT leaves any exit status for the reaper thread to collect.
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self) -> None:
        """Send SIGCONT to continue a paused child."""
        self.signal(signal.SIGCONT)

    def wait(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` seconds for the child to exit, and return whether it has."""
        return self._exited.wait(timeout)

    def kill(self) -> None:
        """Send SIGKILL, and wait until the child has exited."""
        self.signal(signal.SIGKILL)
        self.wait()

    def _read_output(self, on_line: Callable[[str], object]) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            while data := pipe.readline(MAX_LINE_BYTES):
                line = data.decode(errors="replace").removesuffix("\n") + "\n"
                self._lines.append(line)
                self._output_size += len(line)
                while self._output_size > MAX_OUTPUT_BYTES and self._lines:
                    self._output_size -= len(self._lines.popleft())
                # Keep reading even if this process's own output is closed, or the child would block on a full pipe.
                with contextlib.suppress(OSError, ValueError):
                    on_line(line)

    def _reap(self, reader: threading.Thread, on_exit: Callable[["Child"], object]) -> None:
        self._process.wait()
        self.ended_at = time.monotonic()
        self._kill_group()
        reader.join(_OUTPUT_DRAIN_S)
        self._exited.set()
        on_exit(self)

    def _kill_group(self) -> None:
        self.signal_group(signal.SIGKILL)
        self._watchdog.wait()
        _watchdog_pipes.discard(self._watchdog_pipe)
        os.close(self._watchdog_pipe)


def python_command(module: str, *arguments: str) -> list[str]:
    """Return a command that runs a module with unbuffered output, and without the working directory on its path."""
    return [sys.executable, "-P", "-u", "-m", module, *arguments]


def python_environment() -> dict[str, str]:
    """Return this process's environment, with PYTHONPATH set so that a child can import the same modules."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def describe_exit(code: int | None) -> str:
    """Describe an exit code as a phrase that follows the process's name, such as "was killed by SIGKILL"."""
    if code is None:
        return "is still running"
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by {signal.Signals(-code).name if -code in signal.Signals.__members__.values() else -code}"


def _close_watchdog_pipes() -> None:
    """Close the pipes in a forked copy of this process. A watchdog acts only when every copy of its pipe is closed."""
    while _watchdog_pipes:
        os.close(_watchdog_pipes.pop())


os.register_at_fork(after_in_child=_close_watchdog_pipes)
