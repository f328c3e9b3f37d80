"""The `function` decorator, and the `Function` objects that it creates.

A `Function` has two caches. Traces are keyed by *signature*: the structure of the arguments, their plain Python values,
and their tensors' dtypes and shapes. A *placed function* is a trace whose ops have been assigned to devices. It is
also keyed by the device scope and by the tensors' devices. So moving an argument to another device repeats the
placement, but does not run the Python again. With an `input_signature`, both keys hold the declared shapes in place of
the actual ones, so calls of different lengths share a trace and a placed function.

Two kinds of call bypass the placed function. Inside another trace, the Python function is simply called, which inlines
it. Under a gradient tape, the graph's ops are issued one by one, because the tape needs every intermediate result.
"""

from __future__ import annotations

import functools
import sys
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import numpy as np

from eagerly.functions import serialising
from eagerly.functions.calls import PlacedFunction, place_and_split
from eagerly.functions.control import replay
from eagerly.functions.explaining import Explanation
from eagerly.functions.signatures import Conform, InputSignature, generalise
from eagerly.functions.tracing import Trace, trace
from eagerly.runtime import caches
from eagerly.runtime.cancellation import token_instruction
from eagerly.runtime.dispatch import refuse_symbols
from eagerly.runtime.handles import Handle, TensorMeta
from eagerly.runtime.scopes import set_temporarily
from eagerly.runtime.state import CURRENT, TAPES, Scope
from eagerly.tensors.structures import flatten
from eagerly.tensors.tensor import Tensor, overwrite, root_of, stored_handle
from eagerly.xp.arguments import as_tensor
from eagerly_core.errors import InvalidArgumentError, InvalidTypeError
from eagerly_core.interrupts import WeakValues
from eagerly_core.ops.specs import Spec
from eagerly_core.trees import rebuild

P = ParamSpec("P")
R = TypeVar("R")

MAX_TRACES = 256
"""The number of traces that one function keeps. The least recently used trace is dropped first."""
MAX_PLACEMENTS = 1024
"""The number of placed functions that one function keeps."""
TRACES_BEFORE_WARNING = 10

_OMITTED: Any = ...

_live_functions: WeakValues[int, Function[..., Any]] = WeakValues()


class Function(Generic[P, R]):
    """A Python function that is traced once for each signature, and then runs as a graph on the tasks.

    Create one with the `function` decorator. Any number of threads may call it at once.

    Args:
        fn: The Python function to trace.
        input_signature: The shapes and dtypes that the arguments must have, as `function` describes.
    """

    def __init__(self, fn: Callable[P, R], input_signature: Sequence[Any] | None = None) -> None:
        functools.update_wrapper(self, fn, updated=())  # Copy the name and the docstring, but not `fn.__dict__`.
        self._fn: Callable[..., R] = fn
        self._input_signature = input_signature
        self._conform: Conform | None = None
        if input_signature is not None:
            self._conform = InputSignature(fn, input_signature, is_bound=False).conform
        self._instance: weakref.ref[object] | None = None  # For a method, the instance that it is bound to.
        # The lock guards `_traces` and `_trace_count`. It is held while tracing and placing, so that threads which make
        # the same first call share one trace. A call that finds its placed function takes no lock.
        self._lock = threading.RLock()
        self._trace_count = 0
        self._warns_of_retracing = True
        self._traces: dict[Hashable, Trace] = {}
        self._placed: caches.Cache[Hashable, PlacedFunction] = caches.Cache(MAX_PLACEMENTS)
        self._methods: dict[int, Function[..., R]] = {}  # The bound copy of this function for each instance's id.
        _live_functions.setdefault(id(self), self)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run the function, after tracing it if the signature is new.

        Args:
            *args: Tensors, variables and plain values, which may be nested in tuples, lists, dicts and dataclasses.
            **kwargs: Keyword arguments of the same types.

        Returns:
            The function's result. Its tensors may still be being computed, and reading one waits for it.

        Raises:
            InvalidArgumentError: An argument does not fit the `input_signature`.
        """
        scope = CURRENT.get()
        declared: Sequence[Spec | None] = ()
        if self._conform:
            args, kwargs, declared = self._conform(args, kwargs)
        if scope.trace is not None:
            return self._fn(*args, **kwargs) if self._instance is None else self._fn(self._instance(), *args, **kwargs)
        structure, leaves, handles = _flatten_arguments(args, kwargs, scope)
        metas = [handle.meta for handle in handles]
        key = structure, scope, *(generalise(metas, declared) if declared else metas)
        placed = self._placed.get(key)
        if placed is None or placed.trace.is_stale:
            placed = self._place(key, handles)
        output_specs: Sequence[Spec] = ()
        if declared:
            output_specs, needs_exact_trace = placed.infer_call(tuple([meta.spec for meta in metas]))
            if needs_exact_trace:
                placed = self._place((structure, scope, *metas), handles)
        placed.trace.bindings.check()
        if placed.trace.changed_arguments:
            _check_mutated_arguments(leaves, placed.trace)
        outputs = (
            _replay(placed.trace, handles, scope) if TAPES.get() else map(Tensor, placed.call(handles, output_specs))
        )
        result: R = rebuild(placed.trace.result, outputs)
        # The outputs that `rebuild` left over are the new values of the arguments that were changed in place.
        for index in placed.trace.changed_arguments:
            overwrite(leaves[index], next(outputs))
        return result

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> Explanation:
        """Describe what each task would do in a call with these arguments, in the current scope.

        The function is traced if necessary, but its graph is not run.

        Args:
            *args: The positional arguments of the call.
            **kwargs: The keyword arguments of the call.

        Returns:
            An `Explanation`. Print it, or read its `tasks`, `transfers` and `dot` attributes.
        """
        traced, _, metas = self._trace_arguments(args, kwargs)
        return Explanation(traced.graph, *place_and_split(traced, metas, CURRENT.get()))

    def to_bytes(self, *args: P.args, **kwargs: P.kwargs) -> bytes:
        """Serialise the function's trace, with the current values of the tensors that it captures.

        Args:
            *args: Example positional arguments, which fix the signature that the stored function accepts. A length
                that the `input_signature` leaves open stays open.
            **kwargs: Example keyword arguments.

        Returns:
            Versioned JSON for `Function.from_bytes`.

        Raises:
            FailedPreconditionError: The function captures a variable, or changes an argument in place.
            InvalidTypeError: The arguments or results hold something other than tensors, variables, numbers, strings,
                None, tuples, lists and dicts.

        Example:
            ```python
            data = eg.function(lambda x: x * 2).to_bytes(xp.ones(3))
            double = eg.Function.from_bytes(data)
            assert float(xp.sum(double(xp.ones(3)))) == 6
            ```
        """
        traced, structure, _ = self._trace_arguments(args, kwargs)
        return serialising.dump(traced, structure, self._fn.__doc__)

    @staticmethod
    def from_bytes(data: bytes) -> Function[..., Any]:
        """Load a serialised function. Loading runs no code, and does not need the Python that was traced.

        Args:
            data: The result of `to_bytes`.

        Returns:
            A function that accepts only the signature for which it was serialised.

        Raises:
            InvalidArgumentError: The bytes are not a serialised function.
            FailedPreconditionError: The bytes are in a newer format than this version can read.
        """
        fn, specs = serialising.load(data)
        loaded = Function(fn)
        if not all(spec.is_known for spec in specs):
            loaded._conform = lambda args, kwargs: (args, kwargs, specs)  # `fn` checks the arguments itself.
        return loaded

    def __get__(self, instance: object, _: type | None = None) -> Function[..., R]:
        """Bind the function as a method. Each instance has its own traces, which are dropped with the instance."""
        if instance is None:
            return self
        # This takes no lock. It also runs while another function is being traced and holds its own lock, so two threads
        # could take the two locks in opposite orders and deadlock.
        method = self._methods.get(id(instance))
        if method is None:
            method = Function(self._fn)
            if self._input_signature is not None:
                method._conform = InputSignature(self._fn, self._input_signature, is_bound=True).conform
            method._instance = _weak_reference(instance, functools.partial(self._methods.pop, id(instance)))
            method = self._methods.setdefault(id(instance), method)
        return _BoundMethod(instance, method)  # type: ignore[return-value]

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle the function by name if it can be imported, and otherwise as the Python function that it wraps.

        Pickle cannot find a decorated function's Python function by name, because that name refers to this object.
        """
        name = getattr(self, "__qualname__", "")
        module: Any = None if self.__module__ == "__main__" else sys.modules.get(self.__module__)
        is_named = (
            functools.reduce(lambda owner, attribute: getattr(owner, attribute, None), name.split("."), module) is self
        )
        return name if is_named else (Function, (self._fn, self._input_signature))

    def _place(self, key: tuple[Any, ...], handles: list[Handle]) -> PlacedFunction:
        """Return the placed function for a cache key, after tracing and registering it if no other thread has."""
        refuse_symbols(handles)
        structure, scope, *metas = key
        with self._lock:
            epoch = caches.epoch()  # `keep` does not cache the result if the caches are cleared after this point.
            placed = self._placed.get(key)
            if placed is None or placed.trace.is_stale:
                placed = PlacedFunction(self._trace(structure, metas, scope), metas, scope)
            return self._placed.keep(key, placed, epoch)

    def _trace_arguments(self, args: Any, kwargs: Any) -> tuple[Trace, Hashable, list[TensorMeta]]:
        """Return the trace for a call's arguments, with the arguments' structure and their tensors' metadata."""
        args, kwargs, declared = self._conform(args, kwargs) if self._conform else (args, kwargs, ())
        structure, _, handles = _flatten_arguments(args, kwargs, scope := CURRENT.get())
        refuse_symbols(handles)
        metas = generalise([handle.meta for handle in handles], declared)
        with self._lock:
            traced = self._trace(structure, metas, scope)
        traced.bindings.check()
        return traced, structure, metas

    def _trace(self, structure: Hashable, metas: Sequence[TensorMeta], scope: Scope) -> Trace:
        """Return the cached trace for a signature, or trace the function. The caller must hold `_lock`."""
        signature: Any = structure, scope.custom_device, *[(meta.spec, meta.is_resource) for meta in metas]
        traced = self._traces.pop(signature, None)  # Inserting it again below marks it as the most recently used.
        if traced is None or traced.is_stale or traced.is_orphaned:
            traced = trace(self._fn, self._instance, structure, metas, scope)
            self._count_trace()
        if not traced.saw_devices:  # A trace that asked for a tensor's device is valid for this placement only.
            self._traces[signature] = traced
        if len(self._traces) > MAX_TRACES:
            del self._traces[next(iter(self._traces))]
        return traced

    def _count_trace(self) -> None:
        self._trace_count += 1
        if self._trace_count == TRACES_BEFORE_WARNING and self._warns_of_retracing:
            warnings.warn(
                f"{getattr(self, '__name__', 'A function')} has been traced {TRACES_BEFORE_WARNING} times, which is "
                "slow. Every new shape, dtype or Python value traces it again: pass a changing number as a tensor, "
                "and declare a changing length as None in an input_signature.",
                RuntimeWarning,
                stacklevel=5,
            )


@overload
def function(fn: Callable[P, R], *, input_signature: Sequence[Any] | None = None) -> Function[P, R]: ...
@overload
def function(*, input_signature: Sequence[Any] | None) -> Callable[[Callable[P, R]], Function[P, R]]: ...
def function(fn: Any = _OMITTED, *, input_signature: Sequence[Any] | None = None) -> Any:
    """Compile a Python function into a graph that runs as one instruction on each task that it uses.

    The function is traced once for each signature. A signature consists of the dtypes and shapes of the tensor
    arguments, and the values of the other arguments. Python side effects, such as `print`, happen only during tracing.
    A traced tensor has no value, so use `cond` and `while_loop` to branch or loop on one.

    Globals, closure variables and attributes are read when the function is traced. If one of them is later rebound, the
    next call issues a `RuntimeWarning` and uses the old value.

    Args:
        fn: The function or method to trace. Omit it to get a decorator, as in `@eg.function(input_signature=...)`.
        input_signature: One entry for each of the leading positional parameters, not counting `self`. An entry is a
            `TensorSpec`, None for an argument that is not checked, or a tuple, list or dict of those. One trace then
            serves every length that a `TensorSpec` gives as None, and an argument that does not fit is refused.

    Returns:
        A `Function` that takes the same arguments as `fn`.

    Raises:
        InvalidTypeError: `fn` is not callable, or `input_signature` is malformed or has too many entries.

    Example:
        ```python
        @eg.function
        def squared_norm(x):
            return xp.sum(x * x)

        assert float(squared_norm(xp.ones(3))) == 3
        ```
    """
    if fn is _OMITTED:
        return functools.partial(function, input_signature=input_signature)
    if not callable(fn):
        raise InvalidTypeError(f"function() takes a callable, not {fn!r}. Use it as a decorator.")
    return Function(fn, input_signature)


def trace_for_each_shape(traced_function: Function[..., Any], conform: Conform) -> None:
    """Make a function convert its arguments with `conform`, and not warn when it is traced for many shapes."""
    traced_function._conform, traced_function._warns_of_retracing = conform, False


def count_registered_partitions() -> dict[str, int]:
    """Return how many partitions (per-task parts) each live function has registered, keyed by its name."""
    counts = Counter[str]()
    for traced_function in _live_functions.values():
        name = getattr(traced_function, "__name__", "function")
        counts[name] += sum(len(placed.partitions) for placed in list(traced_function._placed.values()))
    return dict(sorted(counts.items()))


def _flatten_arguments(args: Any, kwargs: Any, scope: Scope) -> tuple[Hashable, list[Any], list[Handle]]:
    """Return the structure of a call's arguments, the tensors and arrays among them, and a handle for each."""
    if scope.custom_device:
        with set_temporarily(CURRENT, scope.without_custom_device):
            return _flatten_arguments(args, kwargs, scope.without_custom_device)
    handles = [handle for arg in args if isinstance(arg, Tensor) and type(handle := stored_handle(arg)) is Handle]
    if len(handles) == len(args) and not kwargs:
        return _positional_structure(len(args)), list(args), handles
    leaves: list[Any] = []
    structure = flatten((args, kwargs), leaves)
    return structure, leaves, [stored_handle(as_tensor(leaf)) for leaf in leaves]


@functools.lru_cache(64)
def _positional_structure(count: int) -> Hashable:
    """Return the structure of the usual call, whose arguments are `count` tensors, so that it need not be walked."""
    leaf = np.empty(0)
    structure: Hashable = flatten(((leaf,) * count, {}), leaves=[])
    return structure


def _replay(traced: Trace, handles: list[Handle], scope: Scope) -> Iterator[Tensor]:
    """Issue a trace's ops one by one, so that the open tapes can record the result of every op."""
    token_instruction(streams=[])  # This raises if an enclosing cancellation token has been cancelled.
    with set_temporarily(CURRENT, scope.without_custom_device):
        inputs = [*map(Tensor, handles), *traced.captures]
        return iter(replay(traced.graph, dict(zip(traced.graph.inputs, inputs, strict=True))))


class _BoundMethod:
    """A traced method of one instance. It keeps the instance alive, which the instance's `Function` does not."""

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
    """Raise unless each argument that the function changes in place is a tensor that no other input aliases.

    A trace treats its inputs as independent, so a change to one input would not be visible through an alias.
    """
    root_ids = [id(root_of(tensor)) for tensor in (*leaves, *traced.captures)]
    for index in traced.changed_arguments:
        if not isinstance(leaves[index], Tensor) or root_ids.count(root_ids[index]) > 1:
            raise InvalidArgumentError(
                "This function changes an argument in place, so that argument must be a tensor which shares no data "
                "with the other inputs. Pass xp.asarray(x, copy=True), or write `x = x + y` for `x += y`."
            )
