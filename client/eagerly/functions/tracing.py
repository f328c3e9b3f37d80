"""Runs a Python function once on symbolic tensors, and records its ops as a graph.

While a `Recorder` is in the current scope, `dispatch` hands each op to it and sends nothing to a task. The recorder
infers the result's dtype and shape, appends a node, and returns a `Symbol`, a placeholder for the result. An eager op
would return a *handle*, which refers to real data on a task. A real tensor that the function uses without receiving it
as an argument is *captured*: it becomes an extra input of the graph.

A trace is normally independent of devices, so one trace serves many placements. `Trace` records the two exceptions to
its reuse: the function asked for a tensor's device, or it read a captured tensor's value.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from eagerly.functions import passes
from eagerly.functions.bindings import Bindings, BindingSearch
from eagerly.functions.checking import check_graph
from eagerly.functions.graph import Graph, Node, Symbol
from eagerly.functions.placing import Placer
from eagerly.runtime.dispatch import TensorBase, refuse_symbols, resolve
from eagerly.runtime.handles import CustomHandle, Handle, TensorMeta
from eagerly.runtime.limits import MAX_DEPTH
from eagerly.runtime.operations import COPY, Operation
from eagerly.runtime.scopes import Device, device_at, set_temporarily
from eagerly.runtime.state import CURRENT, TAPES, Scope
from eagerly.streams.locations import caller_location
from eagerly.tensors.structures import Mode, flatten
from eagerly.tensors.tensor import Tensor, handle_of
from eagerly.tensors.variable import variable_from_cell
from eagerly.xp.arguments import as_tensor
from eagerly_core.cluster.names import DeviceName
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from eagerly_core.execution.programs import checked_literal
from eagerly_core.ops.specs import SCALAR_TYPES, Spec
from eagerly_core.trees import rebuild

MAX_NODES = 200_000


@dataclass(frozen=True)
class Trace:
    """The result of tracing a function for one signature.

    Attributes:
        graph: The simplified graph. Its inputs are the tensor arguments and then the captures. Its outputs are the
            results and then the new values of the arguments that the function changed in place.
        captures: The captured tensors. Each call uses their current handles, so it sees changes made in place.
        result: The structure of the function's result, as `flatten` describes it.
        changed_arguments: The positions, among the tensor arguments, of those that the function changed in place.
        saw_devices: Whether the function asked for a tensor's device. If so, the trace is valid for one placement only.
        used_tape: Whether the function opened a gradient tape, so that the graph may compute gradients.
        reads: The captured tensors whose values the function read, each with the id of its handle at that time.
        bindings: The globals, closure variables and attributes to watch, so that a call can warn if one is rebound.
    """

    graph: Graph
    captures: list[TensorBase]
    result: Hashable
    changed_arguments: list[int]
    saw_devices: bool
    used_tape: bool
    reads: list[tuple[TensorBase, int]]
    bindings: Bindings

    @property
    def is_stale(self) -> bool:
        """Whether a tensor whose value was read during tracing may have changed, so the function must be retraced."""
        return bool(self.reads) and any(
            handle_of(tensor).id != traced_id or handle_of(tensor).meta.is_shared for tensor, traced_id in self.reads
        )

    @property
    def is_orphaned(self) -> bool:
        """Whether the trace refers to a lost task, or to a context (a cluster connection) that has been closed.

        The program may have recreated the lost tensors under the same Python names, and a new trace would find them.
        """
        return any(
            isinstance(handle_of(capture), Handle) and handle_of(capture).stream.failure for capture in self.captures
        ) or any(node.topology and node.topology.is_closed for node in self.graph.walk())


class TraceRecursionError(ResourceExhaustedError, RecursionError):
    """Calls, branches or loops nest too deeply to trace. Code that catches RecursionError catches this too."""


def trace(
    fn: Callable[..., Any],
    instance: Callable[[], Any] | None,
    structure: Hashable,
    metas: Sequence[TensorMeta],
    scope: Scope,
) -> Trace:
    """Run a function on symbols, and return its simplified graph.

    Args:
        fn: The Python function.
        instance: For a method, a weak reference to the instance, which is passed as the first argument.
        structure: The positional and keyword arguments, as `flatten` describes them.
        metas: The dtype, shape and device of each tensor among the arguments.
        scope: The device scope of the call.
    """
    recorder, name = Recorder(scope), getattr(fn, "__name__", "function")
    symbols = [recorder.add_input(meta) for meta in metas]
    arguments = list(map(Tensor, symbols))
    passed = [
        variable_from_cell(argument) if meta.is_resource else argument
        for argument, meta in zip(arguments, metas, strict=True)
    ]
    results: list[Any] = []
    inner = Scope(DeviceName(), topology=None, trace=recorder, outer=scope.root)
    with set_temporarily(CURRENT, inner), set_temporarily(TAPES, ()):
        with device_at(scope.custom_device) if scope.custom_device else contextlib.nullcontext():
            args, kwargs = rebuild(structure, iter(passed))
            search = BindingSearch(fn, instance, {f"args[{index}]": value for index, value in enumerate(args)} | kwargs)
            try:
                returned = fn(*args, **kwargs) if instance is None else fn(instance(), *args, **kwargs)
            except RecursionError as error:
                raise TraceRecursionError(
                    f"Tracing {name} exceeded Python's recursion limit, or {MAX_DEPTH} nested branches and loops. A "
                    "traced function that calls itself is expanded in place, and eg.cond traces both of its branches, "
                    "so only a Python value can end the recursion. Use eg.while_loop to repeat until a tensor meets "
                    "a condition."
                ) from error
            except (TypeError, ValueError) as error:
                if "None" in str(error) and not all(meta.spec.is_known for meta in metas):
                    error.add_note(
                        f"The input_signature of {name} leaves a length unknown, so it is None in `.shape`, and cannot "
                        "be computed with. Use -1 in reshape or a function like xp.zeros_like, or declare the length."
                    )
                raise
            result = flatten(returned, results, Mode.READ)
        _check_containers((args, kwargs), structure, passed)
        changed = [index for index, argument in enumerate(arguments) if handle_of(argument) is not symbols[index]]
        outputs = tuple(
            [resolve(as_tensor(value), inner) for value in results + [arguments[index] for index in changed]]
        )
    graph = Graph(tuple(recorder.inputs), tuple(recorder.nodes), outputs, name)
    if any(node.bodies for node in graph.nodes):
        _check_bodies(graph)
    bindings = search.finish(graph, [*recorder.captures, *(tensor for tensor, _ in recorder.reads)])
    graph = passes.run_passes(graph)
    return Trace(
        graph, recorder.captures, result, changed, recorder.saw_devices, recorder.used_tape, recorder.reads, bindings
    )


def _check_bodies(graph: Graph) -> None:
    """Raise if a value from the body of a branch or a loop is used outside that body."""
    try:
        check_graph(graph)
    except InvalidArgumentError as error:
        raise FailedPreconditionError(
            "A tensor that was made or changed inside cond or while_loop can leave it only by being returned. "
            f"In {graph.name}, {error}"
        ) from None


def _check_containers(arguments: Any, structure: Hashable, passed: list[Tensor]) -> None:
    """Raise if the function changed a container among its arguments, since the caller would not see the change."""
    leaves: list[Any] = []
    if flatten(arguments, leaves) != structure or any(
        leaf is not original for leaf, original in zip(leaves, passed, strict=True)
    ):
        raise FailedPreconditionError(
            "A traced function cannot change a list, dict, dataclass or parallel tensor that it is given, "
            "since it gets a copy. Return the new values."
        )


class Recorder:
    """Collects the nodes of one trace. Only the thread that is tracing uses it.

    Args:
        scope: The device scope of the call. It matters only if the function asks for a tensor's device.

    Attributes:
        inputs: The symbols of the tensor arguments, and then of the captures.
        nodes: The nodes of the graph that is being traced. `control.py` swaps this list while it traces a body.
        body: An object whose identity marks the function, branch or loop body that is being traced.
        depth: The number of branches and loops that enclose that body.
        captures: The real tensors that the function has used, in the order of their inputs.
        saw_devices: Whether the function has asked for a tensor's device.
        used_tape: Whether an op was recorded while a gradient tape was open.
        reads: The real tensors whose values the function has read, each with the id of its handle.
    """

    def __init__(self, scope: Scope) -> None:
        self.inputs: list[Symbol] = []
        self.nodes: list[Node] = []
        self.body = object()
        self.depth = 0
        self.captures: list[TensorBase] = []
        self.saw_devices = self.used_tape = False
        self.reads: list[tuple[TensorBase, int]] = []
        self._captured: dict[int, Symbol] = {}  # The input symbol for each captured tensor's id.
        self._placer = Placer(scope)
        self._unplaced: list[Node] = []  # The nodes that `locate` has yet to place.
        self._node_count = 0

    def new_symbol(self, spec: Spec, is_resource: bool = False) -> Symbol:
        """Create a symbol in the current body. `is_resource` says that it stands for a variable."""
        # Dispatch caches its decisions by the identity of each operand's `TensorMeta`, and checks operands only on a
        # cache miss. A new `TensorMeta` always misses, so a symbol that leaks out of its trace is checked and refused.
        return Symbol(TensorMeta(spec, device=None, is_resource=is_resource), trace=self, body=self.body)

    def add_input(self, meta: TensorMeta) -> Symbol:
        """Add an input to the graph, for an argument or a capture with this dtype, shape and device."""
        self.inputs.append(symbol := self.new_symbol(meta.spec, meta.is_resource))
        self._placer.metas[symbol] = meta
        return symbol

    def add_loop_variable(self, initial: Symbol) -> Symbol:
        """Create the symbol for a loop's state value. `locate` reports it on the device of its initial value."""
        symbol = self.new_symbol(initial.meta.spec)
        # This node is only for `locate` to place, and is not added to the graph.
        self._unplaced.append(
            Node(COPY, (initial,), (symbol,), DeviceName(), topology=None, colocate_with=initial, location=0)
        )
        return symbol

    def record(self, operation: Operation, operands: Sequence[Any], scope: Scope) -> Symbol:
        """Add an op to the graph, and return the symbol of its result. `dispatch` calls this for every op."""
        inputs = [checked_literal(operand) if type(operand) in SCALAR_TYPES else operand for operand in operands]
        result = self.new_symbol(operation.infer(inputs), operation.returns_resource)
        self.add(operation, inputs, [result] if operation.op.has_result else [], scope)
        return result

    def add(
        self, operation: Operation, inputs: Sequence[Any], outputs: Sequence[Symbol], scope: Scope, *bodies: Graph
    ) -> Node:
        """Append a node to the current body, with the scope's device request and the user's source location."""
        self.used_tape |= bool(TAPES.get())
        self._node_count += 1
        if self._node_count > MAX_NODES:
            raise ResourceExhaustedError(f"A function can have at most {MAX_NODES:,} ops. Use eg.while_loop.")
        node = Node(
            operation,
            tuple(inputs),
            tuple(outputs),
            scope.request,
            scope.topology,
            scope.colocate_with,
            caller_location(),
            bodies,
        )
        self.nodes.append(node)
        self._unplaced.append(node)
        return node

    def note_read(self, value: TensorBase) -> None:
        """Record that the trace depends on a real tensor's current value, and is stale once that value changes."""
        self.reads.append((value, handle_of(value).id))

    def symbol_for(self, value: Any, handle: Any) -> Any:
        """Return the operand to record for `value`, whose handle is `handle`. A real tensor or array is captured."""
        if getattr(handle, "trace", None) is self:
            return handle
        if type(handle) is CustomHandle:
            # A custom device's handle wraps ordinary tensors, and the trace captures those and not the wrapper. It
            # would miss a later change of the wrapper, so this counts as a read, which makes such a change retrace.
            if isinstance(value, TensorBase):
                self.note_read(value)
            return handle
        refuse_symbols([handle])
        source = value if isinstance(value, TensorBase) else Tensor(handle)
        if id(source) not in self._captured:
            self._captured[id(source)] = self.add_input(handle.meta)
            self.captures.append(source)
        return self._captured[id(source)]

    def locate(self, symbol: Symbol) -> Device:
        """Return the device that a value will be on, by placing the nodes that have been recorded so far."""
        self.saw_devices = True
        for node in self._unplaced:
            self._placer.place_node(node)
        self._unplaced.clear()
        return device_at(self._placer.device_of(symbol))
