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

KEPT_OUTPUT_BYTES = 4 << 20
MAX_LINE_BYTES = 64 << 10

_GUARD = ["/bin/sh", "-c", "trap '' HUP INT QUIT TERM USR1 USR2; read -r line; kill -s KILL 0"]
# Output normally ends with the group. Only a process that has left the group can hold it open.
_LAST_OUTPUT_S = 1.0

_lifelines: set[int] = set()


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
        self._kept = 0
        self.ended_at = math.inf
        self._exited = threading.Event()
        guard_end, self._lifeline = os.pipe()
        _lifelines.add(self._lifeline)
        with open(guard_end, "rb") as guard_input:
            quiet = subprocess.DEVNULL
            self._guard = subprocess.Popen(_GUARD, stdin=guard_input, stdout=quiet, stderr=quiet, process_group=0)
        try:
            self._process = subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,  # A process outside the terminal's group is stopped if it reads from it.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=self._guard.pid,
                pass_fds=pass_fds,
            )
        except BaseException:
            self._end_group()
            raise
        reader = threading.Thread(target=self._read, args=(on_line,), name="eagerly-output", daemon=True)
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

    def forget_output(self) -> None:
        self._lines, self._kept = deque(), 0

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def signal_group(self, number: int) -> None:
        """As a terminal does, so that it also reaches a program that a wrapper script has started."""
        with contextlib.suppress(ProcessLookupError):
            if self._guard.returncode is None:  # Until the guard is reaped, the group's id cannot be reused.
                os.killpg(self._guard.pid, number)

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

    def _read(self, on_line: Callable[[str], object]) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as pipe:
            while data := pipe.readline(MAX_LINE_BYTES):
                line = data.decode(errors="replace").removesuffix("\n") + "\n"
                self._lines.append(line)
                self._kept += len(line)
                while self._kept > KEPT_OUTPUT_BYTES and self._lines:
                    self._kept -= len(self._lines.popleft())
                with contextlib.suppress(OSError, ValueError):  # Our own output is closed; the child's must flow on.
                    on_line(line)

    def _reap(self, reader: threading.Thread, on_exit: Callable[["Child"], object]) -> None:
        self._process.wait()
        self.ended_at = time.monotonic()
        self._end_group()
        reader.join(_LAST_OUTPUT_S)
        self._exited.set()
        on_exit(self)

    def _end_group(self) -> None:
        self.signal_group(signal.SIGKILL)
        self._guard.wait()
        _lifelines.discard(self._lifeline)
        os.close(self._lifeline)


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


def _let_go_of_lifelines() -> None:
    """A forked copy of this process must not keep our children alive."""
    while _lifelines:
        os.close(_lifelines.pop())


os.register_at_fork(after_in_child=_let_go_of_lifelines)
