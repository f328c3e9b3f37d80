"""Runs a function's Python once, on symbols, and records its ops."""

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
from eagerly.tensors.variable import variable_over
from eagerly.xp.arguments import as_tensor
from eagerly_core.cluster.names import DeviceName
from eagerly_core.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from eagerly_core.execution.programs import checked_literal
from eagerly_core.ops.specs import SCALAR_TYPES, Spec
from eagerly_core.trees import rebuild

MAX_NODES = 200_000


@dataclass(frozen=True)
class Trace:
    """The graph's inputs are the arguments and then the captures.

    Its outputs are the results, and then the new values of the arguments that the function changed in place.
    """

    graph: Graph
    captures: list[TensorBase]  # Read afresh at every call, so a change in place is seen.
    result: Hashable
    changed_arguments: list[int]
    saw_devices: bool  # The Python asked where a tensor is, so the trace holds only for this placement.
    reads: list[tuple[TensorBase, int]]  # The captured tensors whose values the Python read, with their handles' ids.
    bindings: Bindings

    @property
    def is_stale(self) -> bool:
        return bool(self.reads) and any(
            handle_of(tensor).id != traced_id or handle_of(tensor).meta.is_shared for tensor, traced_id in self.reads
        )

    @property
    def is_orphaned(self) -> bool:
        """What it names on a task that is gone may have been made again, under the same Python name."""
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
        kinds: The dtype, shape and device of each tensor among the arguments.
        scope: The device scope of the call.
    """
    recorder, name = Recorder(scope), getattr(fn, "__name__", "function")
    symbols = [recorder.add_input(meta) for meta in metas]
    arguments = list(map(Tensor, symbols))
    passed = [
        variable_over(argument) if meta.is_resource else argument
        for argument, meta in zip(arguments, metas, strict=True)
    ]
    results: list[Any] = []
    inner = Scope(DeviceName(), None, recorder, scope.root)
    with set_temporarily(CURRENT, inner), set_temporarily(TAPES, ()):
        with device_at(scope.custom) if scope.custom else contextlib.nullcontext():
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
    return Trace(graph, recorder.captures, result, changed, recorder.saw_devices, recorder.reads, bindings)


def _check_bodies(graph: Graph) -> None:
    try:
        check_graph(graph)
    except InvalidArgumentError as error:
        raise FailedPreconditionError(
            "A tensor that was made or changed inside cond or while_loop can leave it only by being returned. "
            f"In {graph.name}, {error}"
        ) from None


def _check_containers(arguments: Any, structure: Hashable, passed: list[Tensor]) -> None:
    leaves: list[Any] = []
    if flatten(arguments, leaves) != structure or any(
        leaf is not original for leaf, original in zip(leaves, passed, strict=True)
    ):
        raise FailedPreconditionError(
            "A traced function cannot change a list, dict, dataclass or parallel tensor that it is given, "
            "since it gets a copy. Return the new values."
        )


class Recorder:
    def __init__(self, scope: Scope) -> None:
        self.inputs: list[Symbol] = []
        self.nodes: list[Node] = []  # Those of the body that is being traced.
        self.body = object()
        self.depth = 0  # How many branches and loops enclose that body.
        self.captures: list[TensorBase] = []
        self.saw_devices = False
        self.reads: list[tuple[TensorBase, int]] = []
        self._captured: dict[int, Symbol] = {}
        self._placer = Placer(scope)
        self._unplaced: list[Node] = []  # They are placed now only if the Python asks where a tensor is.
        self._node_count = 0

    def new_symbol(self, spec: Spec, is_resource: bool = False) -> Symbol:
        # A kind of its own, so that a symbol which leaks out of its trace matches no plan.
        return Symbol(TensorMeta(spec, None, is_resource), self, self.body)

    def add_input(self, meta: TensorMeta) -> Symbol:
        self.inputs.append(symbol := self.new_symbol(meta.spec, meta.is_resource))
        self._placer.metas[symbol] = meta
        return symbol

    def add_loop_variable(self, initial: Symbol) -> Symbol:
        """For a loop's state, which is at first where it starts."""
        symbol = self.new_symbol(initial.meta.spec)
        self._unplaced.append(Node(COPY, (initial,), (symbol,), DeviceName(), None, initial, 0))
        return symbol

    def record(self, operation: Operation, operands: Sequence[Any], scope: Scope) -> Symbol:
        inputs = [checked_literal(operand) if type(operand) in SCALAR_TYPES else operand for operand in operands]
        result = self.new_symbol(operation.infer(inputs), operation.returns_resource)
        self.add(operation, inputs, [result] if operation.op.has_result else [], scope)
        return result

    def add(
        self, operation: Operation, inputs: Sequence[Any], outputs: Sequence[Symbol], scope: Scope, *bodies: Graph
    ) -> Node:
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
            caller_location(0),
            bodies,
        )
        self.nodes.append(node)
        self._unplaced.append(node)
        return node

    def note_read(self, value: TensorBase) -> None:
        self.reads.append((value, handle_of(value).id))

    def symbol_for(self, value: Any, handle: Any) -> Any:
        if getattr(handle, "trace", None) is self:
            return handle
        if type(handle) is CustomHandle:  # Its components are captured, so it must not change.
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
        self.saw_devices = True
        for node in self._unplaced:
            self._placer.place_node(node)
        self._unplaced.clear()
        return device_at(self._placer.device_of(symbol))
