"""Lends the parent's terminal to one task at a time, for a debugger.

A task's input is /dev/null and its output is a pipe. To debug, it asks the parent, which sends its own standard file
descriptors over the task's pipe. If they are a terminal, the parent also makes the task's process group the foreground
group, as a shell does for a job, because no other group may read from it. The debugger then has line editing and
Ctrl-C, and it makes no difference whether the task's network is partitioned.
"""

from __future__ import annotations

import contextlib
import os
import pdb
import signal
import sys
import termios
import threading
from collections.abc import Generator
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

import pytest

from eagerly.multiprocess.marker.protocol import TerminalReturned, TerminalWanted
from eagerly.multiprocess.monitors import AdjustableDeadline, ParentChannel

if TYPE_CHECKING:  # A task imports this module, and does not need the coordinator that this import would load.
    from eagerly.multiprocess.task_process import TaskProcess

_STANDARD_DESCRIPTORS = (0, 1, 2)


class TerminalLender:
    """The parent's side, for one test. The tasks' channel threads call it, and `_changed` guards its state."""

    def __init__(self, config: pytest.Config, deadline: AdjustableDeadline) -> None:
        self._config = config
        self._deadline = deadline
        self._changed = threading.Condition()
        self._borrower: TaskProcess | None = None
        self._first_failed: TaskProcess | None = None
        self._undo = contextlib.ExitStack()  # Reverses everything that `lend` did for the current borrower.
        self._is_closed = False

    def lend(self, process: TaskProcess, request: TerminalWanted, channel: Connection) -> None:
        """Wait until no other task has the terminal, and then lend it and suspend the deadline.

        Only the first task that fails gets a post-mortem, because the others usually fail as a consequence.
        """
        with self._changed:
            if request.is_post_mortem:
                self._first_failed = self._first_failed or process
            # An xdist worker's standard streams are not connected to the user's terminal.
            if hasattr(self._config, "workerinput") or (request.is_post_mortem and process is not self._first_failed):
                channel.send(False)
                return
            self._changed.wait_for(lambda: self._borrower is None)
            if self._is_closed:
                channel.send(False)
                return
            self._borrower = process
            self._deadline.suspend()
            self._undo.callback(self._deadline.resume)
            # Plugins such as pytest-timeout cancel their own timers in this hook.
            self._config.hook.pytest_enter_pdb(config=self._config, pdb=pdb.Pdb(readrc=False))
            if capture := self._config.pluginmanager.getplugin("capturemanager"):
                capture.suspend_global_capture(in_=True)
                self._undo.callback(capture.resume_global_capture)
            print(f"\nDebugging {process.task}. The test's timeout is suspended.", flush=True)
            self._give_foreground(request.process_group)
            channel.send(True)
            for descriptor in _STANDARD_DESCRIPTORS:
                reduction.send_handle(channel, descriptor, process.pid)

    def take_back(self, process: TaskProcess) -> None:
        """Take the terminal back, if `process` has it."""
        with self._changed:
            if self._borrower is process:
                self._end_loan()

    def close(self) -> None:
        """Take the terminal back from any task that has it, and refuse later requests."""
        with self._changed:
            self._is_closed = True
            self._end_loan()

    def _end_loan(self) -> None:
        self._borrower = None
        self._changed.notify_all()
        self._undo.close()

    def _give_foreground(self, process_group: int) -> None:
        """Make a group the terminal's foreground group. Do nothing unless this process is in the foreground of one."""
        with contextlib.suppress(OSError, termios.error):
            if os.tcgetpgrp(0) == os.getpgrp():
                modes = termios.tcgetattr(0)
                self._undo.callback(_restore_foreground, modes)
                # Ctrl-Z is disabled. It would stop only the task, and the shell would never get the terminal back.
                *flags, keys = termios.tcgetattr(0)
                keys[termios.VSUSP] = os.fpathconf(0, "PC_VDISABLE")
                termios.tcsetattr(0, termios.TCSANOW, [*flags, keys])
                os.tcsetpgrp(0, process_group)


def _restore_foreground(modes: list[Any]) -> None:
    """Return this process to the terminal's foreground. Unless SIGTTOU is blocked, the attempt stops the process."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
    try:
        with contextlib.suppress(OSError, termios.error):  # The terminal may have been closed.
            os.tcsetpgrp(0, os.getpgrp())
            termios.tcsetattr(0, termios.TCSANOW, modes)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class TerminalBorrower:
    """The task's side: a pytest plugin that holds the terminal from a debugger's first prompt until `continue`."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._own_descriptors: list[int] = []  # Copies of the task's own standard descriptors, during a loan.
        # With --pdb, this plugin of pytest's starts a post-mortem. It must wait until the task has the terminal.
        self._post_mortem: Any = config.pluginmanager.get_plugin("pdbinvoke")
        if self._post_mortem is not None:
            config.pluginmanager.unregister(self._post_mortem)

    def pytest_enter_pdb(self, pdb: Any) -> None:
        """Make a new debugger borrow the terminal whenever it stops, which it may do again after `continue`."""
        interaction = pdb.interaction

        def interact_on_terminal(*arguments: Any) -> Any:
            if not self._borrow(is_post_mortem=False):
                pdb.set_continue()
                pytest.fail("A task cannot open a debugger under xdist. Run the test with -n0.", pytrace=False)
            return interaction(*arguments)

        pdb.interaction = interact_on_terminal

    def pytest_leave_pdb(self) -> None:
        """Give the terminal back after `continue`."""
        self.give_back()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, Any]:
        """Give the terminal back if the user has stepped to the end of a phase."""
        self.give_back()
        return (yield)

    def pytest_exception_interact(self, node: Any, call: Any, report: Any) -> None:
        """With --pdb, start a post-mortem if this is the first task that failed."""
        if self._post_mortem is not None and self._borrow(is_post_mortem=True):
            try:
                self._post_mortem.pytest_exception_interact(node, call, report)
            finally:
                self.give_back()

    def give_back(self) -> None:
        """Restore the task's own standard streams and return the terminal, if the task has it."""
        if self._own_descriptors:
            # If `capfd` is capturing, it has redirected the descriptors and must do so again afterwards.
            capture = self._config.pluginmanager.getplugin("capturemanager")
            with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
                _install(self._own_descriptors)
            self._own_descriptors = []
            ParentChannel.send(TerminalReturned())

    def _borrow(self, *, is_post_mortem: bool) -> bool:
        """Wait for the terminal and connect the standard streams to it. Return False if the parent refuses."""
        if not self._own_descriptors:
            with ParentChannel.borrow() as channel:
                channel.send(TerminalWanted(is_post_mortem, os.getpgrp()))
                if not channel.recv():
                    return False
                borrowed = [reduction.recv_handle(channel) for _ in _STANDARD_DESCRIPTORS]
            self._own_descriptors = [os.dup(descriptor) for descriptor in _STANDARD_DESCRIPTORS]
            _install(borrowed)
        return True


def _install(descriptors: list[int]) -> None:
    """Move three file descriptors to standard input, output and error."""
    sys.stdout.flush()
    sys.stderr.flush()
    for descriptor, standard in zip(descriptors, _STANDARD_DESCRIPTORS, strict=True):
        os.dup2(descriptor, standard)
        os.close(descriptor)
