"""Runs a function's Python once, on symbols, and records its ops."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from eagerly.functions import passes
from eagerly.functions.graph import Graph, Node, Symbol
from eagerly.functions.placing import Placer
from eagerly.functions.structures import flatten, rebuild
from eagerly.runtime.dispatch import refuse_symbols
from eagerly.runtime.handles import Handle, Kind, Reference, Snapshot
from eagerly.runtime.operations import Operation
from eagerly.runtime.scopes import CURRENT, Scope
from eagerly.runtime.topology import Place
from eagerly.streams.sites import caller_site
from eagerly.tensors.tensor import Tensor
from eagerly.tensors.variable import Variable, variable_over
from eagerly.xp.arguments import tensor
from eagerly_core.cluster.names import DeviceName
from eagerly_core.errors import FailedPreconditionError, ResourceExhaustedError
from eagerly_core.execution.programs import checked_literal
from eagerly_core.ops.specs import SCALAR_TYPES, Scalar

MAX_NODES = 200_000


@dataclass(frozen=True)
class Trace:
    """The graph's inputs are the arguments and then the captures.

    Its outputs are the results, and then the new values of the arguments that the function changed in place.
    """

    graph: Graph
    captures: list[Reference]  # Read afresh at every call, so a change in place is seen.
    result: Hashable
    changed_arguments: list[int]
    saw_devices: bool  # The Python asked where a tensor is, so the trace holds only for this placement.
    reads: list[tuple[Reference, int]]  # The captured tensors whose values the Python read, with their handles' ids.

    @property
    def is_stale(self) -> bool:
        return bool(self.reads) and any(it._handle.id != was or it._handle.kind.is_shared for it, was in self.reads)

    @property
    def is_orphaned(self) -> bool:
        """What it names on a task that is gone may have been made again, under the same Python name."""
        return any(isinstance(it._handle, Handle) and it._handle.stream.loss for it in self.captures) or any(
            node.topology and node.topology.is_closed for node in self.graph.nodes
        )


def trace(fn: Callable[..., Any], structure: Hashable, kinds: Sequence[Kind], scope: Scope) -> Trace:
    recorder = _Recorder(scope)
    symbols = [recorder.add_input(kind) for kind in kinds]
    arguments = list(map(Tensor, symbols))
    passed = [variable_over(it) if kind.is_anchored else it for it, kind in zip(arguments, kinds, strict=True)]
    results: list[Any] = []
    token = CURRENT.set(Scope(DeviceName(), None, recorder, None))
    try:
        args, kwargs = rebuild(structure, iter(passed))
        result = flatten(fn(*args, **kwargs), results)
        _check_containers((args, kwargs), structure, passed)
        changed = [at for at, argument in enumerate(arguments) if argument._handle is not symbols[at]]
        values = [it.read() if isinstance(it, Variable) else it for it in results] + [arguments[at] for at in changed]
        outputs = [recorder.symbol_for(tensor(it)) for it in values]
    finally:
        CURRENT.reset(token)
    graph = passes.simplify(Graph(recorder.inputs, recorder.nodes, outputs))
    return Trace(graph, recorder.captures, result, changed, recorder.saw_devices, recorder.reads)


def _check_containers(arguments: Any, structure: Hashable, passed: list[Tensor]) -> None:
    leaves: list[Any] = []
    if flatten(arguments, leaves) != structure or any(now is not was for now, was in zip(leaves, passed, strict=True)):
        raise FailedPreconditionError(
            "A traced function cannot change a list, dict or dataclass that it is given, since it gets a copy. "
            "Return the new values."
        )


class _Recorder:
    def __init__(self, scope: Scope) -> None:
        self.inputs: list[Symbol] = []
        self.nodes: list[Node] = []
        self.captures: list[Reference] = []
        self.saw_devices = False
        self.reads: list[tuple[Reference, int]] = []
        self._captured: dict[int, Symbol] = {}
        self._placer = Placer(scope)
        self._placed = 0

    def add_input(self, kind: Kind) -> Symbol:
        # A kind of its own, so that a symbol which leaks out of its trace matches no plan.
        symbol = Symbol(Kind(kind.spec, None, kind.is_anchored), self._locate)
        self.inputs.append(symbol)
        self._placer.kinds[symbol] = kind
        return symbol

    def record(self, operation: Operation, inputs: Sequence[Any], scope: Scope) -> Symbol:
        if len(self.nodes) >= MAX_NODES:
            raise ResourceExhaustedError(f"A function can have at most {MAX_NODES:,} ops. Move its outer loop outside.")
        operands: tuple[Symbol | Scalar, ...] = tuple(
            [checked_literal(it) if type(it) in SCALAR_TYPES else self.symbol_for(it) for it in inputs]
        )
        spec = operation.infer(operands)
        result = Symbol(Kind(spec, None, operation.anchors), self._locate)
        self.nodes.append(Node(operation, operands, result, scope.request, scope.topology, caller_site(0)))
        return result

    def note_read(self, value: Reference) -> None:
        self.reads.append((value, value._handle.id))

    def symbol_for(self, value: Any) -> Symbol:
        if not isinstance(value, Reference):
            return self.symbol_for(Tensor(value if type(value) is Snapshot else Snapshot(value)))
        handle = value._handle
        if isinstance(handle, Symbol) and handle.locator == self._locate:
            return handle
        refuse_symbols([handle])
        if id(value) not in self._captured:
            self._captured[id(value)] = self.add_input(handle.kind)
            self.captures.append(value)
        return self._captured[id(value)]

    def _locate(self, symbol: Symbol) -> Place:
        self.saw_devices = True
        for node in self.nodes[self._placed :]:
            self._placer.place(node)
        self._placed = len(self.nodes)
        return self._placer.place_of(symbol)
