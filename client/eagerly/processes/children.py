"""The one way in which we start a process. Neither it nor its own children can outlive us.

Each child joins the process group of a guard: a shell that waits on a pipe, and kills the group when the pipe
closes. The kernel closes it however we die, and the guard is there before the child is.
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
# Output normally ends with the group. Only a process that has left the group can hold it open.
_OUTPUT_DRAIN_S = 1.0

_watchdog_pipes: set[int] = set()


class Child:
    """`on_line` and `on_exit` are called on threads of the child's own, and `on_exit` after the last line."""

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
        return self._process.pid

    @property
    def exit_code(self) -> int | None:
        """Negative for a signal, and None until the process has ended and its output has been read."""
        return self._process.returncode if self._exited.is_set() else None

    @property
    def output(self) -> str:
        """What it last wrote to stdout and stderr."""
        return "".join(list(self._lines))

    def clear_output(self) -> None:
        self._lines, self._output_size = deque(), 0

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def signal_group(self, number: int) -> None:
        """As a terminal does, so that it also reaches a program that a wrapper script has started."""
        with contextlib.suppress(ProcessLookupError):
            if self._watchdog.returncode is None:  # Until the guard is reaped, the group's id cannot be reused.
                os.killpg(self._watchdog.pid, number)

    def pause(self) -> None:
        """Returns once the process has stopped."""
        self.signal(signal.SIGSTOP)
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self) -> None:
        self.signal(signal.SIGCONT)

    def wait(self, timeout: float | None = None) -> bool:
        return self._exited.wait(timeout)

    def kill(self) -> None:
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
                with contextlib.suppress(OSError, ValueError):  # Our own output is closed; the child's must flow on.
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
    """Runs a module unbuffered, and with no import path but the one in `python_environment`."""
    return [sys.executable, "-P", "-u", "-m", module, *arguments]


def python_environment() -> dict[str, str]:
    """Our environment, in which a child can import whatever we can."""
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def describe_exit(code: int | None) -> str:
    if code is None:
        return "is still running"
    if code >= 0:
        return f"exited with status {code}"
    return f"was killed by {signal.Signals(-code).name if -code in signal.Signals.__members__.values() else -code}"


def _close_watchdog_pipes() -> None:
    """A forked copy of this process must not keep our children alive."""
    while _watchdog_pipes:
        os.close(_watchdog_pipes.pop())


os.register_at_fork(after_in_child=_close_watchdog_pipes)
