"""Interrupt safety: how the library stays consistent when a signal handler runs in the middle of its code.

Python runs signal handlers on the main thread, between two of that thread's bytecode instructions. A handler can raise
any exception, such as KeyboardInterrupt or a TimeoutError of the user's. It can also call this library and wait, for
example to save a checkpoint on SIGTERM. The library never delays a handler, and replaces one only on request
(`Agent.preempt_on_sigterm`), because other code may have hooked the same signal below Python. Instead, code that can
run on a user's thread follows these rules:

1. Work with many steps belongs to a library thread. A user's thread never reads a socket, changes the state of a
   connection, or advances an engine (the state machine that runs ops). It posts such work to a library thread.
2. A user's thread changes shared state in one step. CPython runs no handler, and switches to no other thread, inside
   a call of a C function that neither waits nor calls Python. One `list.extend` is such a step, and `run_atomically`
   joins several into one. When the change depends on what the thread has read, `OptimisticLock` validates the reads.
3. A library thread never waits without a limit for a lock that a user's thread can hold, because a handler may have
   interrupted the holder and be waiting for that library thread. Threads wake each other through the classes in
   `waiting.py`, which need no shared lock.
4. A socket write is the one exception to rule 2, because handing it to another thread would add a quarter to a round
   trip. If a write does not finish, its connection is closed and traffic resumes on a new one. See `SocketComm`.
5. An `except` clause for a built-in exception either re-raises or first calls `reraise_if_from_signal_handler`. A
   handler's TimeoutError is an OSError, for example, and must not be mistaken for a missing file.
6. Finalizers and weak reference callbacks are C functions, because Python discards an exception that is raised in one.
   `WeakValues` replaces the containers of `weakref`, whose callbacks are written in Python.
7. A `with` block that changes what later ops do is never a generator context manager. It uses `exit_method`, either
   directly or through `InterruptSafeBlock`.

CPython runs a handler at three kinds of point: when a Python function starts or a generator resumes, when a call of a C
function returns, and when a loop jumps back. It runs none when one Python function returns to another. This gives an
ordinary context manager two gaps. An exception after `__enter__` has made its change means that `__exit__` is never
called; `set_unless_interrupted` closes that gap by undoing the change. An exception at the start of `__exit__` comes
before any `try` statement in it, so no Python function can close that gap; `exit_method` undoes the change from C
instead.
"""

import operator
import weakref
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from inspect import CO_VARARGS
from itertools import pairwise, repeat, starmap
from types import FrameType
from typing import Any, Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")

Effect = Callable[[], None]
"""A change to shared state that has been prepared but not yet made. Calling the effect makes the change.

It must be a C function that does not wait, or a `functools.partial` of one, such as `partial(items.append, item)`.
"""


def run_atomically(*effects: Callable[[], object]) -> None:
    """Call each `Effect` in order, with no signal handler and no other thread running between them."""
    deque(map(operator.call, effects), maxlen=0)  # The deque consumes the iterator in C, and stores nothing.


class OptimisticLock:
    """Guards state that several threads update, without ever being held.

    A thread calls `begin`, reads the state, computes an update, and passes the update to `commit`. If another commit
    came in between, nothing is changed and the thread starts again. An interrupt before the commit changes nothing.
    """

    __slots__ = ("_version",)

    def __init__(self) -> None:
        self._version = [0]  # This is a list so that C functions can compare and update it in place.

    def begin(self) -> int:
        """Return the version to pass to `commit`. Call this before reading the guarded state."""
        return self._version[0]

    def commit(self, version: int, *effects: Effect) -> bool:
        """Apply the effects atomically unless there was a commit since `begin`, and return whether they ran."""
        is_stale = partial(operator.ne, self._version, [version])
        advance = partial(self._version.__setitem__, 0, version + 1)
        # Every effect returns None, so `any` stops early only if the version is stale.
        steps: tuple[Callable[[], object], ...] = (is_stale, advance, *effects)
        return not any(map(operator.call, steps))


def set_unless_interrupted(variable: ContextVar[Any], value: object) -> None:
    """Set a context variable, or leave it unchanged if an interrupt arrives. Make this the last call of `__enter__`."""
    previous = variable.get()
    try:
        variable.set(value)
    except BaseException:
        variable.set(previous)
        raise


def update_effect(variable: ContextVar[Any], *steps: Callable[[Any], Any]) -> Callable[[], object]:
    """Return a C callable that passes a variable's value through the C functions `steps` and stores the result.

    The value is read at each call, so one effect can serve any number of threads and nested blocks.
    """
    values: Any = starmap(variable.get, repeat(()))  # This endless iterator calls `variable.get()` for each item.
    for step in steps:
        values = map(step, values)
    return map(variable.set, values).__next__


class _EffectThenCall(starmap):  # type: ignore[type-arg]
    """An iterator of functions. Calling it advances it, and passes the arguments to the function that it yields.

    Python evaluates the `__call__` property in C at the start of each call. So an effect that runs when the iterator
    advances comes before any Python frame exists. The effect takes no arguments, so the yielded function is the one
    that receives the arguments of `__exit__`.
    """

    __slots__ = ()
    __call__ = property(next)


def exit_method(effect: Callable[[], object], then: Callable[..., None] = lambda *_: None) -> Callable[..., None]:
    """Return an `__exit__` that runs the C callable `effect` before any handler can run, and then calls `then`.

    A class whose effect is the same for all instances can use the result as its `__exit__`.
    """
    # Each pair holds `then` and the result of running the effect once more. `getitem(pair, 0)` then yields `then`.
    pairs = zip(repeat(then), starmap(effect, repeat(())))
    return _EffectThenCall(operator.getitem, zip(pairs, repeat(0)))


class _ExitDescriptor:
    """Supplies `InterruptSafeBlock.__exit__`. A `with` statement looks that up before it calls `__enter__`."""

    def __get__(self, block: "InterruptSafeBlock | None", owner: type | None = None) -> Callable[..., None]:
        if block is None:  # ExitStack looks the method up on the class, and passes the instance.
            return lambda instance, *details: self.__get__(instance)(*details)
        return exit_method(block._exit_effect(), block._after_exit)


class InterruptSafeBlock:
    """A base class for context managers whose exit no signal handler can prevent.

    A subclass defines `_exit_effect`, and an `__enter__` that changes nothing if it raises. The guarantee holds for
    `with` statements. ExitStack and explicit calls work too, but their own Python code can be interrupted.
    """

    __slots__ = ()
    __exit__ = _ExitDescriptor()

    def _exit_effect(self) -> Callable[[], object]:
        """Return the C callable that undoes `__enter__`. This method may run before `__enter__` or after it."""
        raise NotImplementedError

    def _after_exit(self, kind: object, error: BaseException | None, traceback: object, /) -> None:
        """Do the part of the exit that an interrupt may skip. The arguments are those of `__exit__`."""


class WeakValues(Generic[K, V]):
    """A mapping that drops an entry when its value is collected, without running Python code. Any thread may use it."""

    def __init__(self) -> None:
        self._references: dict[K, weakref.ref[V]] = {}

    def get(self, key: K) -> V | None:
        """Return the value for a key, or None."""
        reference = self._references.get(key)
        return None if reference is None else reference()

    def setdefault(self, key: K, value: V) -> V | None:
        """Store the value unless the key has one already, and return the value that the key now has."""
        # The callback is passed the dead reference, which `pop` takes as its default.
        return self._references.setdefault(key, weakref.ref(value, partial(self._references.pop, key)))()

    def discard(self, key: K) -> None:
        """Remove a key if it is present."""
        self._references.pop(key, None)

    def values(self) -> list[V]:
        """Return the values that are alive."""
        return [value for reference in self._references.copy().values() if (value := reference()) is not None]


def reraise_if_from_signal_handler(error: BaseException) -> None:
    """Raise `error` again if it came from a signal handler. Call this first in an `except` clause.

    Python calls a handler with the signal's number and the frame that it interrupted. So a handler is recognised in
    the traceback as a function that was given an integer followed by its own caller's frame. This also works for a
    handler that is wrapped, or that has since been uninstalled.
    """
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
        # The caller is not always the previous entry, which may stand for a compiled function that has no real frame.
        caller, arguments = entry.tb_frame.f_back, _positional_arguments(entry.tb_frame)
        if caller and any(type(number) is int and frame is caller for number, frame in pairwise(arguments)):
            raise error


def _positional_arguments(frame: FrameType) -> list[object]:
    code, variables = frame.f_code, frame.f_locals
    arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
    if code.co_flags & CO_VARARGS:
        extra = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
        arguments += extra if type(extra) is tuple else ()
    return arguments
