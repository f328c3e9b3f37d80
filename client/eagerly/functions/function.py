"""The `function` decorator, and its caches."""

import functools
import sys
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

from eagerly.functions import serialising
from eagerly.functions.calls import PlacedFunction, place_and_split
from eagerly.functions.control import replay
from eagerly.functions.explaining import Explanation
from eagerly.functions.tracing import Trace, trace
from eagerly.runtime import caches
from eagerly.runtime.cancellation import cancel_scope_prefix
from eagerly.runtime.dispatch import refuse_symbols
from eagerly.runtime.handles import Handle, TensorMeta
from eagerly.runtime.scopes import set_temporarily
from eagerly.runtime.state import CURRENT, TAPES, Scope
from eagerly.tensors.structures import flatten
from eagerly.tensors.tensor import Tensor, overwrite, root_of, stored_handle
from eagerly.xp.arguments import as_tensor
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import WeakValues
from eagerly_core.trees import rebuild

P = ParamSpec("P")
R = TypeVar("R")

MAX_TRACES = 256
MAX_PLACEMENTS = 1024
TRACES_BEFORE_WARNING = 10

_live_functions: "WeakValues[int, Function[..., Any]]" = WeakValues()


class Function(Generic[P, R]):
    """What `function` makes."""

    def __init__(self, fn: Callable[P, R]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn: Callable[..., R] = fn
        self._instance: weakref.ref[object] | None = None  # Set for the method of one instance.
        self._lock = threading.RLock()  # Held while tracing and placing, so that threads share one trace.
        self._trace_count = 0
        self._traces: dict[Hashable, Trace] = {}
        self._placed: caches.Cache[Hashable, PlacedFunction] = caches.Cache(MAX_PLACEMENTS)
        self._methods: dict[int, Function[..., R]] = {}
        _live_functions.setdefault(id(self), self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        scope = CURRENT.get()
        if scope.trace is not None:
            return self._fn(*args, **kwargs) if self._instance is None else self._fn(self._instance(), *args, **kwargs)
        structure, leaves, handles = _flatten_arguments(args, kwargs, scope)
        key = structure, scope, *[handle.meta for handle in handles]
        placed = self._placed.get(key)
        if placed is None or placed.trace.is_stale:
            placed = self._place(key, structure, handles, scope)
        placed.trace.bindings.check()
        if placed.trace.changed_arguments:
            _check_mutated_arguments(leaves, placed.trace)
        outputs = _replay(placed.trace, handles, scope) if TAPES.get() else map(Tensor, placed.call(handles))
        result: R = rebuild(placed.trace.result, outputs)
        for index in placed.trace.changed_arguments:
            overwrite(leaves[index], next(outputs))
        return result

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> Explanation:
        """What a call with these arguments, in this scope, would have each task do. It runs nothing."""
        traced, _, metas = self._trace_arguments(args, kwargs)
        return Explanation(traced.graph, *place_and_split(traced, metas, CURRENT.get()))

    def to_bytes(self, *args: P.args, **kwargs: P.kwargs) -> bytes:
        """The trace for arguments like these, with the values of the tensors that it captures."""
        traced, structure, _ = self._trace_arguments(args, kwargs)
        return serialising.dump(traced, structure, self._fn.__doc__)

    @staticmethod
    def from_bytes(data: bytes) -> "Function[..., Any]":
        """The function that `to_bytes` wrote. It needs none of the Python that was traced."""
        return Function(serialising.load(data))

    def __get__(self, instance: object, _: type | None = None) -> "Function[..., R]":
        """As a method, it has traces for each instance, which go when the instance does."""
        if instance is None:
            return self
        # This takes no lock, because it also runs inside other functions' traces, whose locks are then held.
        method = self._methods.get(id(instance))
        if method is None:
            method = Function(self._fn)
            method._instance = _weak_reference(instance, functools.partial(self._methods.pop, id(instance)))
            method = self._methods.setdefault(id(instance), method)
        return _BoundMethod(instance, method)  # type: ignore[return-value]

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where the plain function would be, since that name now belongs to this."""
        name = getattr(self, "__qualname__", "")
        module: Any = None if self.__module__ == "__main__" else sys.modules.get(self.__module__)
        is_named = (
            functools.reduce(lambda owner, attribute: getattr(owner, attribute, None), name.split("."), module) is self
        )
        return name if is_named else (Function, (self._fn,))

    def _place(self, key: Hashable, structure: Hashable, handles: list[Handle], scope: Scope) -> PlacedFunction:
        metas = _metas_of(handles)
        with self._lock:
            epoch = caches.epoch()
            placed = self._placed.get(key)
            if placed is None or placed.trace.is_stale:
                placed = PlacedFunction(self._trace(structure, metas, scope), metas, scope)
            return self._placed.keep(key, placed, epoch)

    def _trace_arguments(self, args: Any, kwargs: Any) -> tuple[Trace, Hashable, list[TensorMeta]]:
        structure, _, handles = _flatten_arguments(args, kwargs, scope := CURRENT.get())
        with self._lock:
            traced = self._trace(structure, metas := _metas_of(handles), scope)
        traced.bindings.check()
        return traced, structure, metas

    def _trace(self, structure: Hashable, metas: Sequence[TensorMeta], scope: Scope) -> Trace:
        signature: Any = structure, scope.custom, *[(meta.spec, meta.is_resource) for meta in metas]
        traced = self._traces.pop(signature, None)
        if traced is None or traced.is_stale or traced.is_orphaned:
            traced = trace(self._fn, self._instance, structure, metas, scope)
            self._count_trace()
        if not traced.saw_devices:
            self._traces[signature] = traced
        if len(self._traces) > MAX_TRACES:
            del self._traces[next(iter(self._traces))]
        return traced

    def _count_trace(self) -> None:
        self._trace_count += 1
        if self._trace_count == TRACES_BEFORE_WARNING:
            warnings.warn(
                f"{getattr(self, '__name__', 'A function')} has been traced {TRACES_BEFORE_WARNING} times, which is "
                "slow. Every new shape, dtype or Python value traces it again: pass a changing number as a tensor.",
                RuntimeWarning,
                stacklevel=5,
            )


def function(fn: Callable[P, R]) -> Function[P, R]:
    """Traces `fn` once for each signature, and from then on runs it as one instruction on each task that it uses.

    The signature is the shapes and dtypes of its tensors, and the values of its other arguments. Globals, closure
    variables and attributes are read when the function is traced. A later call warns if one of them was rebound.
    """
    if not callable(fn):
        raise InvalidTypeError(f"function() takes something to call, not {fn!r}. Use it as a decorator.")
    return Function(fn)


def count_registered_parts() -> dict[str, int]:
    """By the name of every function that is alive."""
    counts = Counter[str]()
    for traced_function in _live_functions.values():
        name = getattr(traced_function, "__name__", "function")
        counts[name] += sum(len(placed.partitions) for placed in list(traced_function._placed.values()))
    return dict(sorted(counts.items()))


def _flatten_arguments(args: Any, kwargs: Any, scope: Scope) -> tuple[Hashable, list[Any], list[Handle]]:
    if scope.custom:
        with set_temporarily(CURRENT, scope.physical):
            return _flatten_arguments(args, kwargs, scope.physical)
    leaves: list[Any] = []
    structure = flatten((args, kwargs), leaves)
    return structure, leaves, [stored_handle(as_tensor(leaf)) for leaf in leaves]


def _metas_of(handles: list[Handle]) -> list[TensorMeta]:
    refuse_symbols(handles)
    return [handle.meta for handle in handles]


def _replay(traced: Trace, handles: list[Handle], scope: Scope) -> Iterator[Tensor]:
    """An open tape needs the result of every op."""
    cancel_scope_prefix([])
    with set_temporarily(CURRENT, scope.physical):
        inputs = [*map(Tensor, handles), *traced.captures]
        return iter(replay(traced.graph, dict(zip(traced.graph.inputs, inputs, strict=True))))


class _BoundMethod:
    """Keeps its instance alive, as a bound method does."""

    def __init__(self, instance: object, traced: Function[..., Any]) -> None:
        self.__self__ = instance
        self._traced = traced

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._traced(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._traced, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__name__)


def _weak_reference(instance: object, callback: Callable[[Any], object]) -> weakref.ref[object]:
    if not hasattr(instance, "__weakref__"):
        raise InvalidTypeError(f"For a traced method, add '__weakref__' to the __slots__ of {type(instance).__name__}.")
    return weakref.ref(instance, callback)


def _check_mutated_arguments(leaves: list[Any], traced: Trace) -> None:
    """A trace takes its inputs to be separate, so a change to one would not show in another."""
    root_ids = [id(root_of(tensor)) for tensor in (*leaves, *traced.captures)]
    for index in traced.changed_arguments:
        if not isinstance(leaves[index], Tensor) or root_ids.count(root_ids[index]) > 1:
            raise InvalidArgumentError(
                "This function changes an argument in place, so that must be a tensor which shares nothing with its "
                "other inputs. Pass xp.asarray(x, copy=True), or write `x = x + y` for `x += y`."
            )
