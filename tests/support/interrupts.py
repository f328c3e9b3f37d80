"""Raises from a real signal handler at each point where CPython can run one, one point after another."""

import _thread
import itertools
import signal
import sys


class Trigger:
    """Subscripting this marks a signal as pending. After a call, Python would run the handler again at once."""

    __getitem__ = staticmethod(_thread.interrupt_main)


def interrupt_everywhere(action, check, error_class=KeyboardInterrupt, stride=1):
    """Run `action` again and again, with an interrupt at a later point each time, until it finishes first.

    Args:
        action: The code under test.
        check: Called after each run, to assert that nothing was left behind.
        error_class: What the handler raises. It must come out of `action` unchanged.
        stride: How many points to advance between runs.

    Returns:
        The number of interrupts.
    """
    action()  # This finishes any lazy imports. Python's import system has callbacks that discard exceptions.
    trigger, number = Trigger(), int(signal.SIGUSR1)
    remaining = raised = where = None

    def handler(_, frame):
        nonlocal remaining, raised, where
        if remaining == 0:
            remaining, raised, where = None, error_class(), f"{frame.f_code.co_filename}:{frame.f_lineno}"
            raise raised
        if remaining is not None:
            remaining -= 1
            trigger[number]

    previous = signal.signal(number, handler)
    try:
        for count in itertools.count():
            raised = caught = None
            try:
                remaining = count * stride
                trigger[number]
                action()
            except BaseException as error:
                caught = error
            remaining = None
            if raised is None and caught is not None:
                raise caught
            assert caught is raised, f"The interrupt at {where} was {f'turned into {caught!r}' if caught else 'lost'}."
            try:
                check()  # The traceback is still alive, as it is in a user's `except` clause.
            except BaseException:
                print(f"The interrupt was at {where}.", file=sys.stderr)
                raise
            if raised is None:
                return count
    finally:
        signal.signal(number, previous)
