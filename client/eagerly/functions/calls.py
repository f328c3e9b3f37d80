"""A trace that is placed and registered, so that calling it takes one instruction on each task."""

from collections.abc import Sequence
from typing import NamedTuple

from eagerly.functions.encoding import Encoder
from eagerly.functions.passes import prune
from eagerly.functions.placing import Placer
from eagerly.functions.splitting import Part, split
from eagerly.functions.tracing import Trace
from eagerly.runtime import limits
from eagerly.runtime.cancellation import cover
from eagerly.runtime.copies import bring
from eagerly.runtime.dispatch import finish, measure, unshared
from eagerly.runtime.handles import Handle, Kind
from eagerly.runtime.state import Scope
from eagerly.runtime.topology import Place
from eagerly.streams.sites import thread_tag
from eagerly.streams.stream import Lease, next_id
from eagerly.tensors.tensor import handle_of
from eagerly_core.execution.programs import CALL
from eagerly_core.interrupts import OptimisticLock, WeakValues

_alive: "WeakValues[int, PlacedFunction]" = WeakValues()
_call_order = OptimisticLock()
"""Engines need calls in the order of their ids, so a call takes its id and enters its streams under this lock."""


class _Registered(NamedTuple):
    place: Place
    lease: Lease
    weight: int
    inputs: list[int]  # Positions among the graph's inputs.
    outputs: list[Kind]


def lay_out(trace: Trace, kinds: Sequence[Kind], scope: Scope) -> tuple[Placer, list[Part]]:
    graph, placer = trace.graph, Placer(scope)
    placer.kinds.update(zip(graph.inputs, [*kinds, *(handle_of(it).kind for it in trace.captures)], strict=True))
    placer.place_graph(graph, graph.outputs)
    return placer, split(prune(graph, is_placed=True), placer)


class PlacedFunction:
    def __init__(self, trace: Trace, kinds: Sequence[Kind], scope: Scope) -> None:
        self.trace = trace
        graph, (placer, parts) = trace.graph, lay_out(trace, kinds, scope)
        values = [*graph.inputs, *(output for part in parts for output in part.outputs)]
        positions = {symbol: at for at, symbol in enumerate(values)}
        encoders = [Encoder(part, placer.topology) for part in parts]
        self._sizes_bytes = {
            part.place.stream: encoder.message.ByteSize() for part, encoder in zip(parts, encoders, strict=True)
        }
        others = _alive.values()
        for stream, size_bytes in self._sizes_bytes.items():
            registered_bytes = sum([other._sizes_bytes.get(stream, 0) for other in others])
            limits.check_part_size(graph.name, stream.label, size_bytes, registered_bytes)
        _alive.setdefault(id(self), self)
        self.parts = [
            _Registered(
                part.place,
                part.place.stream.register(encoder.message),
                encoder.weight,
                [positions[symbol] for symbol in part.inputs],
                [placer.kinds[symbol] for symbol in part.outputs],
            )
            for part, encoder in zip(parts, encoders, strict=True)
        ]
        self._streams = [part.place.stream for part in parts]
        self._outputs = [positions[symbol] for symbol in graph.outputs]
        self._is_sync = placer.topology.is_sync
        self._unmeasured = {positions[symbol] for symbol in graph.outputs if not symbol.kind.spec.is_known}

    def call(self, arguments: list[Handle]) -> list[Handle]:
        values = arguments + [handle_of(capture) for capture in self.trace.captures]
        values = [unshared(it) if it.kind.is_shared else it for it in values]
        operands = []
        for part in self.parts:
            part.place.stream.wait_for_credit()
            outputs = [Handle(kind, part.place.stream) for kind in part.outputs]
            operands.append([part.lease, *[bring(values[at], part.place) for at in part.inputs], *outputs])
            values += outputs
        tag = thread_tag() if self._is_sync else 0
        under, is_issued = cover(self._streams), False
        while not is_issued:
            version, call = _call_order.begin(), next_id()
            effects = [
                part.place.stream.enqueueing((*under, CALL, tag, call, len(ids), *ids), part.weight)
                for part, ids in zip(self.parts, [[ref.id for ref in refs] for refs in operands], strict=True)
            ]
            is_issued = _call_order.commit(version, *effects)
        for stream in self._streams:
            stream.note_work()
        if self._is_sync:
            finish(self._streams, tag)
        for at in self._unmeasured:
            measure(values[at])
        return [values[at] for at in self._outputs]
