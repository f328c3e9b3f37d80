"""Standby processes for `eagerly run --preload`: Python interpreters that import modules before they are needed.

Most of the time that a training script takes to restart goes into importing its framework. A standby does those imports
while the previous tasks are still running, and then waits on a pipe. It becomes a task when it reads the task's
environment variables from that pipe. Each standby is an ordinary new process that is used once, and is never forked.
`standby_main.py` is the program that it runs.
"""

import contextlib
import json
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from eagerly.processes.children import Child
from eagerly.processes.forwarding import print_output
from eagerly_core import errors

_MAIN = str(Path(__file__).with_name("standby_main.py"))


def standby_command(command: Sequence[str], modules: Sequence[str]) -> list[str]:
    """Return the command of a standby that imports the modules, and later does what `command` would do.

    Raises:
        InvalidArgumentError: `command` does not run a Python script or module, or a module's name is malformed.
    """
    for module in modules:
        if not all(part.isidentifier() for part in module.split(".")):
            raise errors.InvalidArgumentError(f"--preload has {module!r}. Name modules, as in --preload torch,numpy.")
    interpreter, *arguments = command
    flags = []
    while arguments and re.fullmatch(r"-[BOsu]+", arguments[0]):
        flags.append(arguments.pop(0))
    target = arguments[1:] if arguments[:1] == ["-m"] else arguments
    if not re.fullmatch(r"python[\d.]*t?", Path(interpreter).name) or not target or target[0].startswith("-"):
        raise errors.InvalidArgumentError(
            "--preload needs a command of the form `python SCRIPT ...` or `python -m MODULE ...`."
        )
    return [interpreter, *flags, _MAIN, ",".join(modules), *arguments]


class Standby:
    """One standby process. The launcher's main thread calls the methods.

    `_lock` guards `_on_exit` and `_has_exited` against the thread that waits for the process.

    Args:
        command: The result of `standby_command`.
        env: The variables that do not depend on the task, which the modules see while they are imported.
    """

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._label = "standby"
        self._lock = threading.Lock()
        self._on_exit: Callable[[Child], None] | None = None
        self._has_exited = False
        read_end, self._pipe = os.pipe()
        try:
            self._child = Child(
                command,
                {**env, "EAGERLY_STANDBY_FD": str(read_end)},
                lambda line: print_output(self._label, line),
                self._report_exit,
                pass_fds=[read_end],
            )
        finally:
            os.close(read_end)

    def become(self, task: str, variables: Mapping[str, str], on_exit: Callable[[Child], None]) -> Child | None:
        """Make the process run the command as a task, and return it. Return None if the process has already exited."""
        with self._lock:
            has_exited = self._has_exited
            self._label, self._on_exit = task, on_exit
        with contextlib.suppress(BrokenPipeError), open(self._pipe, "w") as pipe:
            json.dump(dict(variables), pipe)
        return None if has_exited else self._child

    def discard(self) -> None:
        """Kill a standby that has not become a task."""
        self._child.kill()
        os.close(self._pipe)

    def _report_exit(self, child: Child) -> None:
        with self._lock:
            self._has_exited, on_exit = True, self._on_exit
        if on_exit is not None:
            on_exit(child)
