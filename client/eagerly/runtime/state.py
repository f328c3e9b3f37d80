"""The client's ambient state: everything besides its arguments that decides what an op does.

A context is a connection to a cluster, and its topology is the set of devices that it offers. A trace records the ops
of a function instead of running them, and gives each result a symbol, which has a dtype and a shape but no value.

| state | belongs to | changed by |
|---|---|---|
| `CURRENT` | each thread and asyncio task | `connect`, and `with` blocks of contexts, devices and traces |
| `TAPES` | each thread and asyncio task | `with` blocks of gradient tapes |
| `TOKENS` | each thread and asyncio task | `with` blocks of cancellation tokens |
| `OPEN_TOPOLOGIES` | the process | `connect` and `Context.close` |
| `CUSTOM_DEVICES` | the process | the creation and closing of custom devices |
| `PASSES` | the process | `register_pass` and `Pass.remove` |
| `PROFILING` | the process | `with` blocks of `Context.profile` |

No lock guards any of it. Every change is one call of a C function, which neither a thread nor a signal can split.

The contexts that a thread has entered are part of its `Scope`, and not a variable of their own. Cached plans and placed
functions are keyed by scope, so threads with different current contexts never share them, and an op pays for no
further look-up. A thread's current context is the last that it entered among those still open, or else the latest open
context of the process. Closing a context therefore changes no thread's variables, and works in any order and from any
thread. Opening or closing one clears the caches, because either can change what an existing scope means.

The modules that define operations, topologies and tokens import this one, so those types appear here as `Any`.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from eagerly_core.cluster.names import DeviceName
from eagerly_core.interrupts import WeakValues


class TraceRecorder(Protocol):
    """What dispatch needs from the trace of a function."""

    def record(self, operation: Any, operands: Sequence[Any], scope: "Scope") -> Any:
        """Add an op to the trace, and return the symbol for its result."""

    def symbol_for(self, value: Any, handle: Any) -> Any:
        """Return the symbol that represents an input in the trace, capturing the input if it is from outside."""

    def note_read(self, value: Any) -> None:
        """Note that the trace depends on the value that this tensor holds now."""


class Tape(Protocol):
    """What dispatch and tensors need from the recording behind a gradient tape."""

    def watches(self, handle: Any) -> bool:
        """Return whether gradients can flow through this value."""

    def record_read(self, handle: Any, data: Any, is_ufunc_result: bool) -> None:
        """Note that Python code obtained `data` from a tensor, so the tape cannot see what is done with it."""

    def record(self, operation: Any, operands: Sequence[Any], result: Any) -> None:
        """Record an op that has just been issued or traced."""

    def record_control_flow(self, name: str, operands: list[Any], results: list[Any], rule: Any) -> None:
        """Record a traced branch or loop as one entry. `rule` is its gradient rule, or None if it has none."""


class DeviceHandler:
    """The base class of `CustomDevice`: what dispatch needs from one.

    Users subclass `CustomDevice`, so the hooks have private names. The library calls them through `route` and `export`.
    """

    @property
    def name(self) -> str:
        """The device's full name."""
        raise NotImplementedError

    def _route(self, operation: Any, operands: Sequence[Any], scope: "Scope") -> Any:
        raise NotImplementedError

    def _export(self, wrapped: Any) -> Any:
        raise NotImplementedError


def route(handler: DeviceHandler, operation: Any, operands: Sequence[Any], scope: "Scope") -> Any:
    """Have a custom device run an op that is placed on it or has an operand on it, and return the result's handle."""
    return handler._route(operation, operands, scope)


def export(wrapped: Any) -> Any:
    """Return an ordinary tensor for a value on a custom device."""
    return wrapped.owner._export(wrapped)


class Scope:
    """Where a thread's ops go. A scope is immutable and hashes by identity, so it is a cheap cache key.

    Attributes:
        request: The device name that the enclosing `with` blocks have asked for, which may be partial.
        topology: The devices of the context that the request refers to, or None for the current context.
        trace: The trace that records the ops, if any.
        outer: The scope that applies again when this one is left. A root scope is its own outer scope.
        custom_device: The custom device that takes the ops, if any.
        colocate_with: In a trace, a symbol on whose device the ops run, wherever that will be.
        contexts: The keys in `OPEN_TOPOLOGIES` of the contexts that the thread has entered, oldest first.
        root: The outermost scope, which has the same contexts but no device and no trace.
        intercepts: Whether a trace or a custom device takes the ops.
    """

    __slots__ = (
        "colocate_with",
        "contexts",
        "custom_device",
        "intercepts",
        "outer",
        "request",
        "root",
        "topology",
        "trace",
    )

    def __init__(
        self,
        request: DeviceName,
        topology: Any,
        trace: TraceRecorder | None,
        outer: "Scope | None",
        custom_device: DeviceHandler | None = None,
        colocate_with: Any = None,
        contexts: tuple[int, ...] = (),
    ) -> None:
        self.request = request
        self.topology = topology
        self.trace = trace
        self.outer: Scope = outer or self
        self.custom_device = custom_device
        self.colocate_with = colocate_with
        self.contexts: tuple[int, ...] = outer.contexts if outer else contexts
        self.root: Scope = outer.root if outer else self
        self.intercepts = trace is not None or custom_device is not None

    @property
    def without_custom_device(self) -> "Scope":
        """The nearest enclosing scope that has no custom device."""
        return self.outer.without_custom_device if self.custom_device else self

    def with_contexts(self, contexts: tuple[int, ...]) -> "Scope":
        """Return a copy with other contexts. The outer scopes are copied too, so the change outlasts device blocks."""
        outer = None if self.outer is self else self.outer.with_contexts(contexts)
        return Scope(self.request, self.topology, self.trace, outer, self.custom_device, self.colocate_with, contexts)


ROOT = Scope(DeviceName(), topology=None, trace=None, outer=None)
"""The scope of a thread that has entered nothing."""

CURRENT = ContextVar("eagerly.scope", default=ROOT)
"""The scope of the calling thread or asyncio task."""
TAPES: ContextVar[tuple[Tape, ...]] = ContextVar("eagerly.tapes", default=())
"""The gradient tapes that are recording, outermost first."""
TOKENS: ContextVar[tuple[Any, ...]] = ContextVar("eagerly.tokens", default=())
"""The cancellation tokens that have been entered, outermost first."""

OPEN_TOPOLOGIES: dict[int, Any] = {}
"""The topologies of the open contexts, oldest first. Scopes hold only keys, so they keep no closed context alive."""

CUSTOM_DEVICES = WeakValues[DeviceName, DeviceHandler]()
"""The custom devices that are open, by name."""

PASSES: dict[Callable[[Any], Any], None] = {}
"""The registered graph passes, as an ordered set."""

PROFILING: dict[str, object] = {}
"""While a profile is being recorded, the `Profile` is stored under "owner". A task records one at a time."""
