"""Interrupt safety: how the library stays consistent when a signal handler runs in the middle of its code.

Python runs signal handlers on the main thread, between two of that thread's bytecode instructions. A handler can raise
any exception, such as KeyboardInterrupt or a TimeoutError of the user's. It can also call this library and wait, for
example to save a checkpoint on SIGTERM. The library never replaces or delays a handler, because other code may have
hooked the same signal below Python. Instead, code that can run on a user's thread follows these rules:

1. Work with many steps belongs to a library thread. A user's thread never steps an engine, reads a socket or changes
   the state of a connection. It posts such work to the I/O loop or to an engine's driver.
2. A user's thread changes shared state in one step. CPython runs no handler, and switches to no other thread, inside
   a call of a C function that neither waits nor calls Python. One `list.extend` is such a step, and `run_atomically`
   joins several into one. When the change depends on what the thread has read, `OptimisticLock` validates the reads.
3. A library thread never waits without a limit for a lock that a user's thread can hold, because a handler may be
   running above that thread's frame. Threads wake each other through the classes in `waiting`, which hold no lock.
4. A socket write is the one exception to rule 2, because handing it to another thread would add a quarter to a round
   trip. A write that does not finish forfeits its connection, and the session resumes on a new one. See `SocketComm`.
5. An `except` clause on a user's thread names only exceptions that a handler would not raise, or it re-raises. For the
   same reason the finalizers of tensors are C functions: Python discards an exception that is raised in a finalizer.
"""

import operator
from collections import deque
from collections.abc import Callable
from functools import partial

Effect = Callable[[], None]
"""A C function that does not wait, or a `functools.partial` of one, such as `partial(items.append, item)`."""


def run_atomically(*effects: Callable[[], object]) -> None:
    """Call each `Effect` in order, with no signal handler and no other thread running between them."""
    deque(map(operator.call, effects), maxlen=0)


class OptimisticLock:
    """Guards state that several threads update, without ever being held.

    A thread calls `begin`, reads the state, computes an update, and passes the update to `commit`. If another commit
    came in between, nothing is changed and the thread starts again. An interrupt before the commit changes nothing.
    """

    __slots__ = ("_version",)

    def __init__(self) -> None:
        self._version = [0]

    def begin(self) -> int:
        """Return the version to pass to `commit`. Call this before reading the guarded state."""
        return self._version[0]

    def commit(self, version: int, *effects: Effect) -> bool:
        """Apply the effects atomically unless there was a commit since `begin`, and return whether they ran."""
        is_stale = partial(operator.ne, self._version, [version])
        advance = partial(self._version.__setitem__, 0, version + 1)
        # Every effect returns None, so `any` stops early only if the version is stale.
        return not any(map(operator.call, (is_stale, advance, *effects)))
